"""rms_norm and layer_norm, and their modules, with PyTorch's signatures."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from polyops.dispatch.op import Op
from polyops.ops._norms import LAYER_NORM, RMS_NORM
from polyops.torch import _composites
from polyops.torch._errors import TorchArgumentError, not_floats
from polyops.torch._functions import autocast_dtype
from polyops.torch._internals import suggest_memory_format
from polyops.torch._operands import plain
from polyops.torch._paths import run, scripted_as
from polyops.torch._serving import COMPOSITE, OPERATORS, path_of


def _is_composite(path: str, normalized_shape: Sequence[int], eps: float | None) -> bool:
    """PyTorch allows an eps that the ops refuse, and sizes whose values its compiler cannot see, such as NumPy's."""
    if path is OPERATORS and not all(isinstance(size, int) for size in normalized_shape):
        return True
    return path is COMPOSITE or not (eps is None or eps >= 0)


def _axes(op: Op, x: Tensor, normalized_shape: Sequence[int]) -> tuple[int, ...]:
    shape = tuple(normalized_shape)
    if not x.dtype.is_floating_point:
        raise not_floats(op.name, "input", x.dtype)
    if not shape or x.shape[-len(shape) :] != shape:
        raise TorchArgumentError(f"{op.name}: input has shape {tuple(x.shape)}, which does not end in {shape}")
    return (-1,) if len(shape) == 1 else tuple(range(-len(shape), 0))


@scripted_as(_composites.rms_norm)
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """x / sqrt(mean(x**2) + eps) * weight over the last axes, in place of `torch.nn.functional.rms_norm`.

    `eps=None` is the machine epsilon of float64 for that dtype, and of float32 for any other.

    >>> import torch, polyops.torch
    >>> polyops.torch.rms_norm(torch.tensor([1.0, -7.0]), (2,))
    tensor([ 0.2000, -1.4000])
    """
    eps = eps if eps is None or type(eps) is float else plain(eps)
    if _is_composite(path := path_of("rms_norm", input, weight), normalized_shape, eps):
        return _composites.rms_norm(input, plain(normalized_shape), weight, eps)
    if eps is None:
        eps = 2.0**-52 if input.dtype == torch.float64 else 2.0**-23
    y = run(path, RMS_NORM, (input, weight, None), (_axes(RMS_NORM, input, normalized_shape), eps, 0.0, None))
    # PyTorch's result stays channels-last.
    return y if input.is_contiguous() else y.contiguous(memory_format=suggest_memory_format(input))


@scripted_as(_composites.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, in place of `torch.nn.functional.layer_norm`.

    >>> import torch, polyops.torch
    >>> polyops.torch.layer_norm(torch.tensor([1000.0, 1004.0]), (2,))
    tensor([-1.0000,  1.0000])
    """
    eps = eps if type(eps) is float else plain(eps)
    if _is_composite(path := path_of("layer_norm", input, weight, bias), normalized_shape, eps):
        return _composites.layer_norm(input, plain(normalized_shape), weight, bias, eps)
    options = _axes(LAYER_NORM, input, normalized_shape), eps, autocast_dtype(input)
    return run(path, LAYER_NORM, (input, weight, bias, None), options)


class RMSNorm(nn.RMSNorm):
    """`rms_norm` as a module, in place of `torch.nn.RMSNorm`.

    >>> import torch, polyops.torch
    >>> polyops.torch.RMSNorm(2)(torch.tensor([1.0, -7.0])).detach()
    tensor([ 0.2000, -1.4000])
    """

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    """`layer_norm` as a module, in place of `torch.nn.LayerNorm`.

    >>> import torch, polyops.torch
    >>> polyops.torch.LayerNorm(2)(torch.tensor([1000.0, 1004.0])).detach()
    tensor([-1.0000,  1.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
