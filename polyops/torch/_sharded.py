"""Losses whose class axis is sharded over a process group. Only per-row statistics travel."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from polyops.arrays import library_of
from polyops.core import shapes
from polyops.core.dtypes import INT64
from polyops.core.errors import ArgumentError, ArgumentTypeError
from polyops.core.problem import Problem
from polyops.dispatch.op import Arrays, Call, Op, Options, Plan
from polyops.dispatch.parts import in_steps
from polyops.masks import unsigned
from polyops.ops._labels import class_axis
from polyops.torch import _autograd
from polyops.torch._arrays import LIBRARY
from polyops.torch._class_range import ClassRange
from polyops.torch._errors import naming_as_pytorch
from polyops.torch._internals import hide_from_compiler
from polyops.torch._operands import beside, unlisted
from polyops.torch._serving import kernels_serve


@dataclass(frozen=True)
class Shard:
    """This rank's classes."""

    group: Any
    range: ClassRange
    is_even: bool
    knows_classes: bool  # if not, the range has a stand-in for their count

    @classmethod
    def of(cls, logits: Tensor, axis: int, weight: Any, group: Any, class_offset: Any) -> "Shard":
        if group is None:
            raise ArgumentError(f"class_offset={class_offset!r} has no meaning without a group")
        if not isinstance(group, dist.ProcessGroup):
            raise ArgumentTypeError(f"group must be a process group that this rank is in, not {group!r}")
        if not kernels_serve(logits):
            raise ArgumentTypeError("group= needs plain, dense tensors, with no transform, tangent or tracer")
        shape = LIBRARY.info(logits).shape
        axis = class_axis(tuple(max(size, 1) for size in shape), axis)  # a shard may be empty
        width, is_even = shape[axis], class_offset is None
        start = group.rank() * width if is_even else unsigned("class_offset", class_offset)
        if is_even:
            classes = group.size() * width
        elif weight is None:
            classes = max(start + width, 1)
        elif (classes := weight.numel()) < start + width:
            raise ArgumentError(
                f"weight must cover the classes of all ranks, but has {classes}, and this shard ends at {start + width}"
            )
        return cls(group, ClassRange(axis, start, start + width, classes), is_even, is_even or weight is not None)

    def combine(self, call: Call, arrays: Arrays, statistics: Arrays) -> tuple[Arrays, Arrays]:
        """`ClassRange.combine`, from this rank's own statistics. All ranks get the same."""
        gathered, bounds = self._gathered(statistics)
        return self.range.combine(call, arrays, gathered, self._counted(bounds))

    def check_labels(self, problem: Problem, labels: Any, classes: Tensor) -> None:
        """Raises on every rank alike, wherever that takes no wait for a GPU."""
        library = library_of(labels := library_of(labels).direct(labels))
        if problem.check and library.device(labels) == "cpu" and (classes.is_cpu or self.knows_classes):
            _, check, (name, _, ignore_index) = problem.check
            check(library.to_host(labels), name, int(classes) if classes.is_cpu else self.range.classes, ignore_index)

    def _gathered(self, statistics: Arrays) -> tuple[Arrays, Tensor]:
        """The one collective: the statistics, with ranks along the class axis, and each rank's bounds."""
        like, ranks = statistics[0], self.group.size()
        # Filled, since a copy from the host would wait for the GPU.
        bounds = [like.new_full((1,), bound, dtype=torch.int64) for bound in (self.range.start, self.range.stop)]
        own = torch.cat([value.view(like.dtype).ravel() for value in (*bounds, *statistics)])
        gathered = own.new_empty((ranks, len(own)))
        dist.all_gather(list(gathered.unbind()), own, group=self.group)

        head = 2 * INT64.itemsize // like.itemsize
        rows = shapes.reduced_shape(like.shape, (self.range.axis,))
        parts = gathered[:, head:].view(ranks, len(statistics), *rows).movedim(0, self.range.axis + 1)
        all_bounds = gathered[:, :head].flatten().view(torch.int64).view(ranks, 2)
        return parts.unbind(), all_bounds

    def _counted(self, bounds: Tensor) -> Tensor:
        """The number of classes. On a GPU, shards that do not fit together give 0, and so rows of NaN."""
        starts, stops = (bounds if self.is_even else bounds.sort(0).values).unbind(1)
        total = self.range.classes if self.knows_classes else stops[-1]
        # Each shard starts where another stops, and the first where the last does, less the total.
        gaps = starts - stops.roll(1)
        gaps[0].add_(total)
        fits = ~gaps.any() & (starts[0] == 0)
        if bounds.is_cpu and not fits:
            held = ", ".join(f"{start} to {stop}" for start, stop in bounds.tolist())
            cure = "pass class_offset= for uneven shards" if self.is_even else "check class_offset and weight"
            raise ArgumentError(f"the ranks must hold each of {int(total)} classes once, but hold {held}: {cure}")
        return stops[-1] * fits


@hide_from_compiler
def sharded(op: Op, given: Arrays, options: Options, axis: int, group: Any, class_offset: Any, overwrites: bool) -> Any:
    """A loss of logits, labels and other arrays, of which only the logits are sharded."""
    call = Call(op, options)
    found: list[Tensor] = []  # the forward pass leaves the number of classes and the statistics there

    def plan_forward(rows: Call) -> Plan:
        def forward(arrays: Arrays, out: None, scalars: Arrays) -> Any:
            results, found[:] = shard.combine(rows, arrays, shard.range.partial(rows, arrays))
            shard.check_labels(problem, labels, found[0])
            return unlisted(results)

        return forward

    def plan_epilogue(rows: Call) -> Plan:
        return lambda arrays, out, scalars: shard.range.gradient(rows, arrays, tuple(found), out)

    def plan_backward(gradient: Call) -> Plan:
        return lambda arrays, *rest: in_steps(gradient, shard.range.infos(arrays), plan_epilogue)(arrays, *rest)

    with naming_as_pytorch(op.name):
        _autograd.check_differentiable(call, given)
        arrays, labels = (given[0], *(beside(given[0], array) for array in given[1:])), given[1]
        shard = Shard.of(arrays[0], axis, dict(zip(op.arrays, arrays, strict=True)).get("weight"), group, class_offset)
        infos = shard.range.infos(arrays)
        problem, forward = op.problem(infos, options), in_steps(call, infos, plan_forward)
        return _autograd.record(call, arrays, forward, plan_backward, overwrites, is_sharded=True)(arrays, None, ())
