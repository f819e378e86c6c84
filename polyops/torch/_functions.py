"""softmax, log_softmax, logsumexp and dropout, with PyTorch's signatures."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from polyops.dispatch.cache import dispatch, dispatching
from polyops.dispatch.op import Arrays, Call, Op
from polyops.ops._dropout import DROPOUT
from polyops.ops._logsumexp import LOGSUMEXP
from polyops.ops._softmax import LOG_SOFTMAX, SOFTMAX
from polyops.torch import _composites
from polyops.torch._arrays import LIBRARY
from polyops.torch._autograd import record, records_gradient
from polyops.torch._errors import TorchArgumentError, TorchTypeError, not_floats
from polyops.torch._internals import is_checkpointing_selectively, is_tracing
from polyops.torch._operands import plain
from polyops.torch._paths import run, scripted_as
from polyops.torch._refusals import out_error
from polyops.torch._serving import COMPOSITE, KERNELS, OPERATORS, path_of

_HALVES = (torch.float16, torch.bfloat16)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """CUDA's autocast gives the softmax family and LayerNorm in float32. The CPU's leaves them alone."""
    return torch.float32 if x.is_cuda and x.dtype in _HALVES and torch.is_autocast_enabled("cuda") else None


def _implicit_dim(op: str, x: Tensor, stacklevel: int) -> int:
    dim = 0 if x.ndim in (0, 1, 3) else 1
    if not is_dynamo_compiling():
        warnings.warn(f"{op}: dim=None is deprecated in PyTorch: pass dim={dim}", stacklevel=stacklevel + 1)
    return dim


def _normalise(
    op: Op, x: Tensor, dim: int | None, options: tuple[Any, ...], stacklevel: int, dtype: torch.dtype | None
) -> Tensor:
    """`options` are those between the op's axis and its dtype."""
    if (path := path_of(op.name, x)) is COMPOSITE:
        return getattr(F, op.name)(x, plain(dim), stacklevel + 2, dtype)
    if dim is None:
        dim = _implicit_dim(op.name, x, stacklevel)
    if dtype is None:
        if x.dtype is not torch.float32:
            if not x.is_floating_point():
                raise not_floats(op.name, "input", x.dtype)
            dtype = autocast_dtype(x)
    elif not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TorchTypeError(f"{op.name}: dtype must be one of PyTorch's floating-point dtypes, not {dtype!r}")
    elif dtype != torch.float32 or x.dtype not in _HALVES:  # the kernel itself widens 16 bits to 32
        x = x.to(dtype)
    return run(path, op, (x, None), (dim, *options, dtype))


@scripted_as(F.softmax)
def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`, in place of `torch.nn.functional.softmax`.

    `dtype` converts the input first. -inf gives exactly 0. A row holding NaN or +inf, or only -inf, is NaN.

    >>> import torch, polyops.torch
    >>> polyops.torch.softmax(torch.tensor([0.0, 0.0, -torch.inf]), dim=0)
    tensor([0.5000, 0.5000, 0.0000])
    """
    return _normalise(SOFTMAX, input, dim, ("accurate", 1.0, False), _stacklevel, dtype)


@scripted_as(F.log_softmax)
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """x - log(sum(exp(x))) along `dim`, in place of `torch.nn.functional.log_softmax`.

    Results near 0 keep their relative precision. The other edge cases are those of `softmax`.

    >>> import torch, polyops.torch
    >>> polyops.torch.log_softmax(torch.tensor([0.0, -18.0, -18.0]), dim=0)[0]
    tensor(-3.0460e-08)
    """
    return _normalise(LOG_SOFTMAX, input, dim, (1.0, False), _stacklevel, dtype)


@scripted_as(_composites.logsumexp)
def logsumexp(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
) -> Tensor:
    """log(sum(exp(x))) over `dim`, without overflow, in place of `torch.logsumexp`.

    Of nothing, or of only -inf, it is -inf with a zero gradient. Integers give PyTorch's default dtype.
    `axis` and `keepdims` are NumPy's names for `dim` and `keepdim`.

    >>> import torch, polyops.torch
    >>> polyops.torch.logsumexp(torch.tensor([[1000.0, 1000.0]]), dim=1)
    tensor([1000.6932])
    """
    if (dim is None) == (axis is None):
        raise TorchTypeError("logsumexp: it needs dim or axis, and not both")
    axes: Any = axis if dim is None else dim
    if (path := path_of("logsumexp", input)) is COMPOSITE:
        result = _composites.logsumexp(input, plain(axes), plain(keepdim or keepdims))
    else:
        if not input.is_floating_point():
            input = input.to(torch.get_default_dtype() if out is None else out.dtype)
        if isinstance(axes, (tuple, list)):
            axes = tuple(axes) or None
        result = run(path, LOGSUMEXP, (input, None, None), (axes, keepdim or keepdims, False, autocast_dtype(input)))
    if out is None:
        return result
    if result.requires_grad or records_gradient(out):
        raise out_error("logsumexp")
    if not (out.is_floating_point() or out.is_complex()) or not torch.can_cast(result.dtype, out.dtype):
        raise TorchTypeError(f"logsumexp: out has dtype {out.dtype}, which cannot hold the result")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def seed_tensor(x: Tensor) -> Tensor:
    """The seed that an eager call would draw, since a checkpoint may run only one of its two passes under a mode."""
    if is_dynamo_compiling() or not x.is_cuda or is_tracing():
        return torch.randint(2**63 - 1, (), device=x.device)
    seed = LIBRARY.fresh_seed(x)
    return seed if isinstance(seed, Tensor) else torch.full((), seed - (seed >> 63 << 64), device=x.device)


def _dropped_by_kernel(x: Tensor, p: float, inplace: bool) -> Tensor:
    seed = LIBRARY.fresh_seed(x)
    arrays, scalars = ((x, None), (seed, 0)) if type(seed) is int else ((x, seed), (0,))
    if x.is_contiguous() and not inplace:
        return run(KERNELS, DROPOUT, arrays, (p, None), None, scalars)
    if not records_gradient(x):
        return run(KERNELS, DROPOUT, arrays, (p, None), x if inplace else torch.empty_like(x), scalars)
    call = Call(DROPOUT, (p, None))

    def in_its_layout(arrays: Arrays, out: None, scalars: Arrays) -> Tensor:
        return dispatch(call, arrays, torch.empty_like(arrays[0]), scalars)

    result = record(call, arrays, in_its_layout, dispatching)(arrays, None, scalars)
    return x.copy_(result) if inplace else result


def _dropped_by_operator(x: Tensor, p: float) -> Tensor:
    """With its seed as an operand it is a pure function, which a compiler may move or repeat."""
    arrays = x, seed_tensor(x)
    # Both passes of a selective checkpoint use the operator, and it refuses the hooks below.
    if is_dynamo_compiling() or is_checkpointing_selectively():
        return run(OPERATORS, DROPOUT, arrays, (p, None))
    # A checkpoint must not see the seed being saved, since its other pass may call the kernel, which saves no tensor.
    with torch.autograd.graph.saved_tensors_hooks(lambda seed: seed, lambda seed: seed):
        return run(OPERATORS, DROPOUT, arrays, (p, None))


@scripted_as(_composites.dropout)
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p` and scales the rest by 1 / (1 - p), in place of
    `torch.nn.functional.dropout`.

    The seed comes from PyTorch's generator, though the pattern is not PyTorch's. No mask is stored.
    A dropped element is exactly 0, even if it was NaN. `p=1` gives zeros. With `p=0` or `training=False`
    the input itself is returned.

    >>> import torch, polyops.torch
    >>> polyops.torch.dropout(torch.ones(1000), p=0.75).unique()
    tensor([0., 4.])
    """
    p = p if type(p) is float else plain(p)
    if not 0 <= p <= 1:
        raise TorchArgumentError(f"dropout: p must be between 0 and 1, not {p!r}")
    if not training or p == 0:
        return input
    if (path := path_of("dropout", input)) is COMPOSITE or p == 1:
        is_dense = not isinstance(input, Tensor) or (input.layout == torch.strided and not input.is_nested)
        return (_composites.dropout if is_dense else F.dropout)(input, p, True, inplace)
    if not input.is_floating_point():
        raise not_floats("dropout", "input", input.dtype)
    if path is KERNELS:
        return _dropped_by_kernel(input, float(p), inplace)
    result = _dropped_by_operator(input, float(p))
    if inplace:
        return input.copy_(result)
    return result if input.is_contiguous() else torch.empty_like(input).copy_(result)
