"""The sizes that the CPU schedules and their kernels agree on."""

# LLVM splits these vectors to fit AVX2 or NEON, so sums run in the same order on each.
VECTOR_BYTES = 64
LINE_BYTES = 64
SHORT_ROW = 64  # shorter rows get a lane each
BATCH_ELEMENTS = 1024  # rows go through each pass together, if two or more fit in this
SEGMENT = 4096  # columns that stay in the first-level cache
MOST_WOVEN = 64  # rows abreast; more fill vectors of their own nearly as well
TILE_BYTES = 256 << 10  # a tile of rows that stays in the second-level cache between passes

SCRATCH_BYTES = 4 << 20  # each thread's
KEPT_WEIGHTS_BYTES = 1 << 20  # the most weights kept for one task; beyond that they are computed twice
RECORD_BYTES = 64  # the statistics of a segment
SLOTS_BYTES = 1 << 19  # the state of a tile's rows
PANEL_BYTES = 5 << 19  # the end of the scratch memory, where a pass has panels


def block_for(itemsize: int, available: int) -> int:
    """How many values side by side to transpose at once. Within 16 bytes, shuffles are cheap."""
    return min(16 // itemsize, 8, 1 << max(available, 1).bit_length() - 1)
