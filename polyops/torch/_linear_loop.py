"""The one loop of the linear losses. PyTorch makes a chunk's logits, and the loss turns them into their gradient."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyops import ops
from polyops.core.problem import Role
from polyops.dispatch import launching
from polyops.dispatch.cache import dispatch
from polyops.dispatch.op import Arrays, Call, Op
from polyops.dispatch.parts import in_steps
from polyops.torch._class_range import ClassRange
from polyops.torch._linear_chunks import ALIGNMENT, Chunks, Costs, chunks_for, padded
from polyops.torch._operands import beside, listed, torch_dtype, unlisted
from polyops.torch._sharded import Shard

Rows = Any  # tokens, counted in C order: a slice, or a tensor of their numbers
Wanted = Sequence[bool]  # which of the first head's input, weight and bias need a gradient

_USUAL_TOKENS = {"cuda": 2048, "cpu": 512}
_WIDENED_CLASSES = 512  # at once, where the device has no 16-bit product with a float32 result
_STATISTICS_BYTES = 64  # the most that a loss keeps for a token


class Head(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None

    def stand_in(self, dtype: torch.dtype) -> Tensor:
        """Has the shape of the logits, and no memory."""
        return self.input.new_empty((), dtype=dtype).expand(*self.input.shape[:-1], self.weight.shape[0])


def _taken(array: Tensor, tokens: Sequence[int], rows: Rows) -> Tensor:
    """Some tokens' entries. Reshaping an array such as `hidden[:, :-1]` would copy all of it."""
    try:
        return array.view(math.prod(tokens), *array.shape[len(tokens) :])[rows]
    except RuntimeError:
        numbers = torch.arange(rows.start, rows.stop, device=array.device) if isinstance(rows, slice) else rows
        return array[tuple(numbers // math.prod(tokens[d + 1 :]) % size for d, size in enumerate(tokens))]


def _class_slices(logits: Tensor) -> list[slice]:
    """Those that each get a matrix product. The last few classes go apart if that aligns all the others."""
    classes = logits.shape[1]
    aligned = classes // ALIGNMENT * ALIGNMENT
    if 0 < aligned < classes and logits.stride(0) % ALIGNMENT == 0:
        return [slice(aligned, classes), slice(aligned)]
    return [slice(classes)]


def _make_logits(head: Head, inputs: Tensor, out: Tensor) -> None:
    if head.bias is not None:
        torch.addmm(head.bias, inputs, head.weight.T, out=out)
        return
    for classes in _class_slices(out):
        torch.mm(inputs, head.weight[classes].T, out=out[:, classes])


def _input_gradient(dlogits: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    first, *later = _class_slices(dlogits)
    torch.mm(dlogits[:, first], weight[first], out=out)
    for classes in later:
        out.addmm_(dlogits[:, classes], weight[classes])
    return out


def _add_weight_gradient(total: Tensor, dlogits: Tensor, inputs: Tensor, is_first: bool) -> None:
    beta = int(not is_first)
    if total.dtype != dlogits.dtype and not total.is_cuda:
        inputs = inputs.float()
        for part, own in zip(total.split(_WIDENED_CLASSES), dlogits.split(_WIDENED_CLASSES, 1), strict=True):
            part.addmm_(own.float().T, inputs, beta=beta)
        return
    widening = {} if total.dtype == dlogits.dtype else {"out_dtype": total.dtype}
    for classes in _class_slices(dlogits):
        torch.addmm(total[classes], dlogits[:, classes].T, inputs, beta=beta, **widening, out=total[classes])


class LinearLoss:
    """`call` is the loss, whose first arrays are the logits of the `heads`, and whose others are `others`.

    The logits have `dtype`. If `kept` is on the host, only the tokens where it is true are computed.
    """

    def __init__(
        self,
        call: Call,
        heads: Sequence[Head],
        others: Arrays,
        kept: Tensor | None,
        dtype: torch.dtype,
        max_bytes: int | None,
        shard: Shard | None = None,
    ) -> None:
        self.call, self.heads, self.dtype, self.max_bytes, self.shard = call, heads, dtype, max_bytes, shard
        self.tokens, self.classes = heads[0].input.shape[:-1], len(heads[0].weight)
        self.range = replace(shard.range, axis=1) if shard else ClassRange(1, 0, self.classes, self.classes, len(heads))
        self.whole_range = replace(self.range, axis=len(self.tokens))
        self.given = (*(head.stand_in(dtype) for head in heads), *others)
        self.problem = call.op.problem(self.whole_range.infos(self.given), call.options)
        self.tables = {operand.source for operand in self.problem.inputs if operand.role is Role.TABLE}
        self.arrays = (*self.given[: len(heads)], *(beside(heads[0].input, array) for array in others))
        skips = kept is not None and kept.is_cpu and not kept.all()
        self.kept = beside(heads[0].input, kept.flatten().nonzero()[:, 0]) if kept is not None and skips else None
        self.count = math.prod(self.tokens) if self.kept is None else len(self.kept)
        self.found: list[Tensor] = []  # by `ClassRange`, for all tokens

    def forward(self, wanted: Wanted) -> Arrays:
        """The loss's results. `wanted` is only checked, so that a later backward pass has room."""
        chunks = self._chunks(wanted)
        self._check_values()
        losses = self._sharded_losses if self.shard else self._losses
        return tuple(listed(self._in_steps(self.call, self.arrays, partial(losses, chunks))))

    def forward_and_backward(self, fused: Op, wanted: Wanted) -> Arrays:
        """A reduced loss, and its gradients for dy = 1, from one product less than the two passes take."""
        self._check_values()
        dy = self.heads[0].input.new_ones((), dtype=torch_dtype(self.problem.compute))
        loss, gradients = self._differentiated(fused, (dy,), wanted)
        return loss, *gradients

    def backward(self, upstream: Arrays, wanted: Wanted) -> Arrays:
        """The gradients that are wanted. The weight's and the bias's may be wider than those are."""
        return tuple(self._differentiated(self.call.op.backward.gradient.op, upstream, wanted))

    def _check_values(self) -> None:
        if not self.shard:
            launching.checking_values(self.problem, self.given, lambda *_: None)(self.given, None, ())

    def _in_steps(self, call: Call, arrays: Arrays, rows: Callable[[Call, Arrays], Any]) -> Any:
        """With `rows` in place of the op's own kernel, between the divisor and the total of a reduced loss."""
        plan = in_steps(call, self.whole_range.infos(arrays), lambda step: lambda given, *_: rows(step, given))
        return plan(arrays, None, ())

    def _differentiated(self, op: Op, upstream: Arrays, wanted: Wanted) -> Any:
        backward = self.call.op.backward
        arrays = backward.arrays(backward.saved(self.arrays, ()), upstream, tuple)
        call = backward.call(self.call)._replace(op=op)
        return self._in_steps(call, arrays, lambda step, given: self._gradients(step, given, wanted))

    def _chunks(self, wanted: Wanted) -> Chunks:
        (inputs, weight, _), size = self.heads[0], self.dtype.itemsize
        wide_class = 4 * weight.shape[1] * (wanted[1] and weight.itemsize < 4)
        token = _STATISTICS_BYTES * 4 + sum(h.input.shape[-1] * (h.input.itemsize + 2 * size) for h in self.heads)
        token += 4 * (weight.shape[1] + _WIDENED_CLASSES) * (inputs.is_cpu and size < 4)
        keeps = self.shard.group.size() + 2 if self.shard else bool(wide_class)
        fixed = math.prod(self.tokens) * (8 + 9 * (self.kept is not None) + _STATISTICS_BYTES * keeps)
        fixed += sum(size * head.weight.numel() for head in self.heads if head.weight.dtype != self.dtype)
        fixed += 16 * self.classes * (wanted[2] or self.heads[0].bias is not None)
        costs = Costs(fixed, size * len(self.heads), token, wide_class)
        return chunks_for(self.count, self.classes, costs, _USUAL_TOKENS[inputs.device.type], self.max_bytes)

    def _cast(self, classes: slice = slice(None)) -> list[Head]:
        """The heads with only those classes, and their parameters in the dtype of the logits."""
        return [
            Head(inputs, weight[classes].to(self.dtype), None if bias is None else bias[classes].to(self.dtype))
            for inputs, weight, bias in self.heads
        ]

    def _tiles(
        self, arrays: Arrays, heads: list[Head], size: int, stride: int
    ) -> Iterator[tuple[Rows, Tensor, Arrays]]:
        """For each chunk: its rows, the first head's inputs, and its arrays. The next one overwrites its logits."""
        is_per_token = [
            array is not None and position not in self.tables and array.ndim >= len(self.tokens)
            for position, array in enumerate(arrays)
        ]
        classes = len(heads[0].weight)
        memory = [head.input.new_empty(size * stride, dtype=self.dtype) for head in heads]
        for start in range(0, self.count, size):
            stop = min(start + size, self.count)
            rows = slice(start, stop) if self.kept is None else self.kept[start:stop]
            own = [_taken(head.input, self.tokens, rows).to(self.dtype) for head in heads]
            # Only into contiguous logits does PyTorch add a bias before it rounds, on every shape alike.
            steps = [stride if head.bias is None else classes for head in heads]
            logits = [
                one.as_strided((stop - start, classes), (step, 1)) for one, step in zip(memory, steps, strict=True)
            ]
            for head, x, out in zip(heads, own, logits, strict=True):
                _make_logits(head, x, out)
            pairs = list(zip(arrays, is_per_token, strict=True))[len(heads) :]
            others = (_taken(array, self.tokens, rows) if is_cut else array for array, is_cut in pairs)
            yield rows, own[0], (*logits, *others)

    def _store(self, totals: list[Tensor], rows: Rows, values: Sequence[Tensor]) -> None:
        """Puts a chunk's values among those of all tokens. A token that is skipped has zeros."""
        totals[:] = totals or [v.new_zeros((math.prod(self.tokens), *v.shape[1:])) if v.ndim else v for v in values]
        for total, value in zip(totals, values, strict=True):
            if value.ndim:
                total[rows] = value

    def _row_results(self) -> list[Tensor]:
        """Zeros for each token, in place of each of the loss's results."""
        inputs = self.heads[0].input
        return [inputs.new_zeros(self.tokens, dtype=torch_dtype(result.dtype)) for result in self.problem.results]

    def _whole_rows(self, arrays: Arrays, chunks: Chunks) -> Iterator[tuple[Rows, Tensor, Arrays]]:
        return self._tiles(arrays, self._cast(), chunks.tokens, padded(self.classes))

    def _losses(self, chunks: Chunks, call: Call, arrays: Arrays) -> Any:
        results = self._row_results()
        for rows, _, own in self._whole_rows(arrays, chunks):
            self._store([one.view(-1) for one in results], rows, listed(dispatch(call, own)))
        return unlisted(results)

    def _sharded_losses(self, chunks: Chunks, call: Call, arrays: Arrays) -> Any:
        """One collective follows all the chunks, since ranks may cut their tokens differently."""
        assert self.shard
        totals: list[Tensor] = []
        for rows, _, own in self._whole_rows(arrays, chunks):
            self._store(totals, rows, self.range.partial(call, own))
        if not totals:  # every token is skipped, on every rank
            return unlisted(self._row_results())
        results, found = self.shard.combine(call, arrays, tuple(one.view(*self.tokens, 1) for one in totals))
        self.shard.check_labels(self.problem, self.given[1], found[0])
        self.found = [found[0], *(one.view(-1, 1) for one in found[1:])]
        return unlisted(results)

    def _found_at(self, rows: Rows) -> Arrays:
        return tuple(one[rows] if one.ndim else one for one in self.found)

    def _gradients(self, call: Call, arrays: Arrays, wanted: Wanted) -> Any:
        """What the call gives, with a list of the head's gradients in place of that of the logits."""
        (inputs, weight, _), chunks = self.heads[0], self._chunks(wanted)
        losses = [] if call.op is self.call.op.backward.gradient.op else self._row_results()
        wide = torch.promote_types(self.dtype, torch.float32)
        is_narrow = chunks.block_classes or (chunks.tokens >= self.count and weight.dtype == self.dtype)
        allocate = inputs.new_empty if self.count else inputs.new_zeros
        gradients = [
            (allocate if self.kept is None else inputs.new_zeros)(inputs.shape) if wanted[0] else None,
            allocate(weight.shape, dtype=weight.dtype if is_narrow else wide) if wanted[1] else None,
            inputs.new_zeros(self.classes, dtype=wide) if wanted[2] else None,
        ]
        self._in_chunks(call, arrays, chunks, losses, *gradients)
        if chunks.block_classes and self.count and (dweight := gradients[1]) is not None:
            call = call._replace(op=self.call.op.backward.gradient.op)
            for start in range(0, self.classes, chunks.block_classes):
                block = slice(start, min(start + chunks.block_classes, self.classes))
                dweight[block] = self._of_block(call, arrays, chunks, block)
        present = [one for one in gradients if one is not None]
        return (*losses, present) if losses else present

    def _in_chunks(
        self, call: Call, arrays: Arrays, chunks: Chunks, losses: list[Tensor], dinput: Any, dweight: Any, dbias: Any
    ) -> None:
        heads = self._cast()
        tiles = self._tiles(arrays, heads, chunks.tokens, padded(self.classes))
        for number, (rows, inputs, own) in enumerate(tiles):
            dlogits = own[0]
            if self.shard:
                self.range.gradient(call, own, self._found_at(rows), dlogits)
            else:
                if chunks.block_classes:
                    self._store(self.found, rows, self.range.find(call, own))
                results = dispatch(call, own, dlogits)
                self._store([one.view(-1) for one in losses], rows, results[:-1] if losses else ())
            if dinput is not None:
                flat = dinput.view(math.prod(self.tokens), -1)
                if isinstance(rows, slice) and dinput.dtype == self.dtype:
                    _input_gradient(dlogits, heads[0].weight, flat[rows])
                else:
                    flat[rows] = _input_gradient(dlogits, heads[0].weight, inputs.new_empty(inputs.shape)).to(
                        flat.dtype
                    )
            if dweight is not None and not chunks.block_classes:
                _add_weight_gradient(dweight, dlogits, inputs, number == 0)
            if dbias is not None:
                dbias += ops.sum(dlogits, 0, dtype=dbias.dtype)

    def _of_block(self, call: Call, arrays: Arrays, chunks: Chunks, block: slice) -> Tensor:
        """The weight's gradient for some classes, from their logits and what was found of the whole rows."""
        heads, first = self._cast(block), self.range.start
        classes = replace(self.range, start=first + block.start, stop=first + block.stop)
        total = heads[0].weight.new_empty(heads[0].weight.shape, dtype=torch.float32)
        tiles = self._tiles(arrays, heads, chunks.block_tokens, chunks.block_classes)
        for number, (rows, inputs, own) in enumerate(tiles):
            _add_weight_gradient(total, classes.gradient(call, own, self._found_at(rows), own[0]), inputs, number == 0)
        return total
