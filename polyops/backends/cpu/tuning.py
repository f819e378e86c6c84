"""The sizes that the CPU schedules and their kernels agree on."""

from polyops.codegen.formula import Formula
from polyops.core.shapes import ceil_div

# LLVM splits these vectors to fit AVX2 or NEON, so sums run in the same order on each.
VECTOR_BYTES = 64
LINE_BYTES = 64
SHORT_ROW = 64  # only shorter rows may get a lane each
BATCH_ELEMENTS = 1024  # rows go through each pass together, if two or more fit in this
SEGMENT = 4096  # columns that stay in the first-level cache
LONGEST_RESIDENT_ROW = 1 << 16  # columns that stay in the second-level cache between rounds
TILE_BYTES = 256 << 10  # a tile of rows that stays in the second-level cache between passes
PANEL_COLUMNS = 16  # transposed at once, and so the fewest that a panel may have

SCRATCH_BYTES = 4 << 20  # each thread's
KEPT_EXPS_BYTES = 1 << 20  # the most exponentials kept for one row; beyond that they are computed twice
SLOTS_BYTES = 1 << 19  # the start of the scratch memory, where a kernel has tiles
PANEL_BYTES = 5 << 19  # the end of the scratch memory, where a kernel runs on panels


def lanes_of(formula: Formula) -> int:
    return VECTOR_BYTES // formula.dtype.itemsize


def record_bytes(formula: Formula) -> int:
    """Room for one row's maxima, sums and gathered element in any round, in whole cache lines."""
    count = max(one.max_count + one.sum_count + one.gathers for one in (*formula.earlier_rounds, formula))
    return ceil_div(8 * count, LINE_BYTES) * LINE_BYTES


def slot_bytes(formula: Formula, operands: int) -> int:
    """Room for a vector of rows in a tile: each operand and statistic twice, and 16 more values from `finish`."""
    return 2 * VECTOR_BYTES * (2 * (operands + formula.max_count + formula.sum_count) + 16)


def power_of_two_within(count: int, most: int) -> int:
    """`most`, a power of two, halved until it is no more than `count` or is 1."""
    while most > 1 and most > count:
        most //= 2
    return most


def transpose_block(itemsize: int, available: int) -> int:
    """How many values side by side to transpose at once. Within 16 bytes, shuffles are cheap."""
    return power_of_two_within(available, min(16 // itemsize, 8))


def odd(count: int) -> int:
    """Rounds up. Rows that lie an odd number of lines apart fall in different sets of the cache."""
    return count // 2 * 2 + 1
