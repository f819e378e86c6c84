"""What a CUDA kernel is compiled for."""

from dataclasses import dataclass

from polyops.backends.spec import Layout

WARP = 32
BLOCK_THREADS = 256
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
    many_warps: bool = False
    most_threads: int = BLOCK_THREADS  # in a block
    most_blocks: int = 1  # in a cluster
    resident_threads: int = 1024  # in a multiprocessor, which sets the registers that each may use

    @property
    def many_blocks(self) -> bool:
        return self.most_blocks > 1


@dataclass(frozen=True)
class CudaSpec:
    kernel: str
    layout: Layout
    team: Team
    ragged: bool  # the row may end inside a vector
    capability: tuple[int, int]
    load_hint: str

    @property
    def overlaps_launch(self) -> bool:
        return self.capability >= (9, 0)
