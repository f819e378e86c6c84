"""For each op, what its backward pass keeps and how it calls the op's `_grad` kernel."""

import copy
from collections.abc import Callable
from typing import Any

from polyops.inference import dropout, losses, reductions, softmax
from polyops.request import Request

Arrays = tuple[Any, ...]


class Rule:
    """The gradient of one kind of call with respect to its first array.

    By default the `_grad` kernel takes that array, dy, and the call's other arrays.
    """

    is_twice_differentiable = False

    def __init__(self, request: Request, infer: Callable[..., Any], x: Any) -> None:
        self.op = request.op
        op = request.op.removesuffix("_grad") + "_grad"
        self.backward = (op, infer, self.options(request), request.device, request.backend)

    def options(self, request: Request) -> tuple[Any, ...]:
        # The last is always the result's dtype.
        return (*copy.deepcopy(request.options[:-1]), None)

    def needs(self, arrays: Arrays, result: Any) -> Arrays:
        return arrays

    def operands(self, kept: Arrays, upstream: Arrays) -> Arrays:
        return (kept[0], *upstream, *kept[1:])


class _Softmax(Rule):
    def needs(self, arrays: Arrays, result: Any) -> Arrays:
        return (result, *arrays[1:])


class _Extremum(Rule):
    def options(self, request: Request) -> tuple[Any, ...]:
        return (*super().options(request)[:2], "split", None)


class _Total(Rule):
    """A sum's gradient needs only the shape of x, so x may be freed or changed."""

    def __init__(self, request: Request, infer: Callable[..., Any], x: Any) -> None:
        super().__init__(request, infer, x)
        self.shape, self.dtype = x.shape, x.dtype

    def needs(self, arrays: Arrays, result: Any) -> Arrays:
        return ()

    def operands(self, kept: Arrays, upstream: Arrays) -> Arrays:
        (dy,) = upstream
        return dy.new_empty_strided(self.shape, (0,) * len(self.shape), dtype=self.dtype), dy


class _Dropout(Rule):
    """Dropout is its own gradient, to any order."""

    is_twice_differentiable = True

    def needs(self, arrays: Arrays, result: Any) -> Arrays:
        return arrays[1:]

    def operands(self, kept: Arrays, upstream: Arrays) -> Arrays:
        return (*upstream, *kept)


class _SoftmaxDropout(Rule):
    def operands(self, kept: Arrays, upstream: Arrays) -> Arrays:
        return (kept[0], *upstream, *kept[2:])


class _TokenLogprobs(Rule):
    def options(self, request: Request) -> tuple[Any, ...]:
        return (*super().options(request)[:2], None)

    def operands(self, kept: Arrays, upstream: Arrays) -> Arrays:
        dlogprob = upstream[-1].new_zeros(()) if upstream[0] is None else upstream[0]
        return (*kept, dlogprob, upstream[1] if len(upstream) > 1 else None)


class _WeightedLogSumExp(Rule):
    """The sign, if it was asked for, is constant almost everywhere."""

    def operands(self, kept: Arrays, upstream: Arrays) -> Arrays:
        return (kept[0], upstream[-1].new_zeros(()) if upstream[0] is None else upstream[0], *kept[1:])


# By op and inference: the rule, and the inference of the gradient.
RULES: dict[tuple[str, Any], tuple[type[Rule], Callable[..., Any]]] = {
    ("softmax", softmax.softmax): (_Softmax, softmax.softmax_grad),
    ("log_softmax", softmax.softmax): (_Softmax, softmax.softmax_grad),
    ("logsumexp", softmax.logsumexp): (Rule, softmax.logsumexp_grad),
    ("logsumexp", softmax.weighted_logsumexp): (_WeightedLogSumExp, softmax.weighted_logsumexp_grad),
    ("sum", reductions.reduction): (_Total, reductions.reduction_grad),
    ("mean", reductions.reduction): (_Total, reductions.reduction_grad),
    ("sum_squares", reductions.reduction): (Rule, reductions.reduction_grad),
    ("max", reductions.reduction): (_Extremum, reductions.reduction_grad),
    ("min", reductions.reduction): (_Extremum, reductions.reduction_grad),
    ("dropout", dropout.dropout): (_Dropout, dropout.dropout),
    ("dropout", dropout.copy): (_Dropout, dropout.copy),
    ("dropout_grad", dropout.dropout): (_Dropout, dropout.dropout),
    ("dropout_grad", dropout.copy): (_Dropout, dropout.copy),
    ("softmax_dropout", dropout.softmax_dropout): (_SoftmaxDropout, dropout.softmax_dropout),
    ("softmax_dropout", dropout.softmax_alone): (_Softmax, dropout.softmax_alone_grad),
    ("token_logprobs", losses.token_logprobs): (_TokenLogprobs, losses.token_logprobs_grad),
}
