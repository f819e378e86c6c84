"""What a CUDA kernel is compiled for."""

from dataclasses import dataclass

from polyops.backends.spec import Layout

WARP = 32
BLOCK_THREADS = 256
MOST_THREADS = 1024  # in a block
ACCESS_BYTES = 16
SECTOR_BYTES = 32  # the least that memory moves
LINE_BYTES = 128
HANDED_BYTES = 32  # that a thread hands to another at once
DISGUISED_USES = ("keys", "terms", "output")  # see CudaJob.disguised


@dataclass(frozen=True)
class Team:
    """The threads that work together: `width * depth` in each of one or more warps.

    Side by side, `width` threads take different rows. The threads below each take turns along the columns,
    `pieces` vectors each. A team takes `turns` rows at once where one gives too few loads.
    """

    depth: int
    pieces: int
    sure_pieces: int = 0  # the first pieces, which lie inside the row for every thread and need no check
    width: int = 1
    turns: int = 1
    # If not 0, a vector is made of runs this long, each beside the next thread's, which suits any alignment.
    interleaved: int = 0
    most_warps: int = 1  # in a block
    most_blocks: int = 1  # in a cluster
    strands: int = 1  # the warps whose work each warp does
    keeps_loads: bool = False  # a thread reduces what it loads for its partner, and hands over only the state
    unpacks: bool = False  # its registers hold the values decoded, and then their weights, between the passes
    resident_threads: int = 1024  # in a multiprocessor, which sets the registers that each may use

    @property
    def many_warps(self) -> bool:
        return self.most_warps > 1

    @property
    def many_blocks(self) -> bool:
        return self.most_blocks > 1

    @property
    def is_spread(self) -> bool:
        """Whether it may have more than one warp."""
        return self.many_warps or self.many_blocks


@dataclass(frozen=True)
class CudaSpec:
    kernel: str
    layout: Layout
    team: Team
    ragged: bool  # the row may end inside a vector
    capability: tuple[int, int]
    block_teams: int = 1  # that share a block for each other's sake
    crossed: tuple[str, ...] = ()  # the operands that they move together, along the first row dimension
    stretch_bytes: int = 0  # if not 0, a block's rows are one stretch of the output, and are stored as one
    prefetches: bool = False

    @property
    def most_threads(self) -> int:
        """In a block."""
        team = self.team
        return max(team.width * team.depth * team.most_warps * self.block_teams, BLOCK_THREADS)

    @property
    def overlaps_launch(self) -> bool:
        return self.capability >= (9, 0)
