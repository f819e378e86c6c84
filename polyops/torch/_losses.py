"""cross_entropy with PyTorch's signature, token_logprobs and kl_divergence."""

import warnings
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Proxy

from polyops.core.annotations import Reduction
from polyops.dispatch.op import Arrays, Call, Op, Options
from polyops.ops._cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_AND_GRAD
from polyops.ops._kl_divergence import KL_DIVERGENCE, KL_DIVERGENCE_AND_GRAD
from polyops.ops._token_logprobs import TOKEN_LOGPROBS, call_of
from polyops.torch import _composite_losses
from polyops.torch._autograd import records_gradient, refuse_lost_gradients
from polyops.torch._errors import TorchArgumentError, TorchTypeError, not_floats
from polyops.torch._overwriting import may_overwrite, overwriting
from polyops.torch._paths import as_node, run, scripted_as
from polyops.torch._serving import COMPOSITE, OPERATORS, path_of
from polyops.torch._sharded import sharded


def _legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    reduction = "mean" if size_average is None or bool(size_average) else "sum"
    reduction = reduction if reduce is None or bool(reduce) else "none"
    if torch.jit.is_scripting() or not torch.compiler.is_compiling():
        message = f"cross_entropy: size_average and reduce are deprecated: pass reduction='{reduction}'"
        warnings.warn(message, stacklevel=3)
    return reduction


def _composite(op: Op, arrays: Arrays, options: Options, differentiable: int = 1) -> Any:
    """Only the first few arrays are `differentiable`, on every path alike."""
    refuse_lost_gradients(op.name, (*op.arrays, *op.options)[differentiable:], (*arrays, *options)[differentiable:])
    return _composite_losses.composite_loss(op, arrays, options)


def _kernel_takes_probabilities(logits: Tensor, target: Tensor, weight: Any) -> bool:
    """It has only the logits' gradient, and computes in their precision."""
    is_wider = target.dtype == torch.float64 and logits.dtype != torch.float64
    return not (records_gradient(target) or records_gradient(weight) or is_wider)


def _of_one_row(target: Tensor) -> Tensor:
    """Its label may have the shape (1,)."""
    return target.squeeze(0) if target.dim() == 1 and not target.is_floating_point() else target


def _scripted_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    overwrite_logits: bool = False,
    group: None = None,
    class_offset: None = None,
) -> Tensor:
    """TorchScript allows no default for a keyword-only parameter."""
    if not input.is_floating_point():
        raise TorchTypeError("cross_entropy: input must hold floats")
    if size_average is not None or reduce is not None:
        reduction = _legacy_reduction(size_average, reduce)
    target, axis = (target, 1) if input.dim() > 1 else (_of_one_row(target), 0)
    return _composite_losses.cross_entropy(
        input, target, weight, axis, ignore_index, label_smoothing, softcap, z_loss, reduction
    )


@scripted_as(_scripted_cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
    overwrite_logits: bool = False,
    group: Any = None,
    class_offset: int | None = None,
) -> Tensor:
    """-sum(weight * t * log_softmax(input)), in place of `torch.nn.functional.cross_entropy`.

    Classes are on dimension 1, or 0 for a single row. `target` holds class indices, or probabilities of
    the input's shape; t is that distribution after `label_smoothing`. Losses of 16-bit logits are float32.
    A mean over only ignored labels is 0. A label out of range raises on the CPU; on a GPU its row is NaN.

    `softcap=c` first replaces the logits by c * tanh(logits / c). `z_loss=a` adds a * logsumexp(logits)**2, of the
    capped logits, to each row that is not ignored.

    `overwrite_logits=True` allows the gradient to take the logits' memory, after which their values are
    undefined. With a process `group`, each rank holds the classes that start at its `class_offset`.

    >>> import torch, polyops.torch
    >>> polyops.torch.cross_entropy(torch.tensor([[1.0, 3.0]]).log(), torch.tensor([1]))
    tensor(0.2877)
    """
    if isinstance(input, Proxy):
        return as_node(cross_entropy, locals())
    path = path_of("cross_entropy", input, target, weight)
    if not input.dtype.is_floating_point:
        raise not_floats("cross_entropy", "input", input.dtype)
    if size_average is not None or reduce is not None:
        reduction = cast(Reduction, _legacy_reduction(size_average, reduce))
    axis = 1 if input.ndim > 1 else 0
    if not axis and isinstance(target, Tensor):
        target = _of_one_row(target)
    is_soft = isinstance(target, Tensor) and target.dtype.is_floating_point
    overwrites = overwrite_logits is not False and may_overwrite(CROSS_ENTROPY, input, overwrite_logits, path)
    arrays, options = (input, target, weight), (axis, ignore_index, label_smoothing, softcap, z_loss, reduction, None)
    if group is not None or class_offset is not None:
        if is_soft and group is not None:
            raise TorchArgumentError(f"cross_entropy: with a group, target must hold indices, not {target.dtype}")
        return sharded(CROSS_ENTROPY, arrays, options, axis, group, class_offset, overwrites)
    if path is OPERATORS and not isinstance(ignore_index, int):  # the compiler cannot see the value of NumPy's
        path = COMPOSITE
    # The op needs at least one class.
    if path is COMPOSITE or input.numel() == 0 or (is_soft and not _kernel_takes_probabilities(*arrays)):
        return _composite(CROSS_ENTROPY, arrays, options, differentiable=3 if is_soft else 1)
    if overwrites:
        return overwriting(Call(CROSS_ENTROPY, options), arrays, CROSS_ENTROPY_AND_GRAD, checks_labels=True)
    return run(path, CROSS_ENTROPY, arrays, options)


def token_logprobs(
    logits: Tensor,
    ids: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    group: Any = None,
    class_offset: int | None = None,
) -> Any:
    """log_softmax(logits / temperature) at `ids` on the last dimension, with no tensor of the logits' size.

    With `return_entropy` it returns that and each row's entropy; both are differentiable. Results of 16-bit
    logits are float32. An ignored row gives 0. An id out of range raises on the CPU; on a GPU its row is NaN.
    `softcap=c` first replaces the logits by c * tanh(logits / c). `temperature` may have a value for each id.
    With a process `group`, each rank holds the classes that start at its `class_offset`.

    >>> import torch, polyops.torch
    >>> polyops.torch.token_logprobs(torch.zeros(2, 4), torch.tensor([3, -100]))
    tensor([-1.3863,  0.0000])
    """
    if isinstance(logits, Proxy):
        return as_node(token_logprobs, locals())
    options, arrays = call_of(logits, ids, temperature, softcap, ignore_index, return_entropy)
    path = path_of("token_logprobs", logits, ids, None if type(temperature) is float else temperature)
    if not logits.dtype.is_floating_point:
        raise not_floats("token_logprobs", "logits", logits.dtype)
    if group is not None or class_offset is not None:
        return sharded(TOKEN_LOGPROBS, arrays, options, -1, group, class_offset, False)
    if path is not COMPOSITE:
        return run(path, TOKEN_LOGPROBS, arrays, options)
    if isinstance(temperature, Tensor) and not temperature.ndim:  # under vmap it may have a value for each sample
        options, arrays = (1.0, *options[1:]), (logits, ids, temperature.expand(logits.shape[:-1]))
    return _composite(TOKEN_LOGPROBS, arrays, options)


def kl_divergence(
    logits: Tensor,
    target_logits: Tensor,
    dim: int = -1,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    target_softcap: float | None = None,
    row_mask: Tensor | None = None,
    reduction: Reduction = "mean",
    overwrite_logits: bool = False,
) -> Tensor:
    """KL(p, q) for p = softmax(target_logits) and q = softmax(logits), with no tensor of probabilities.

    `beta=1` gives KL(q, p), and a value between gives beta * KL(p, m) + (1 - beta) * KL(q, m), for
    m = beta * p + (1 - beta) * q. Each side is capped as in `cross_entropy`, and then divided by `temperature`.
    `row_mask` keeps the rows that are True, and a mean is over those. Losses of 16-bit logits are float32.

    Only `logits` have a gradient, so a target that requires grad is refused. `overwrite_logits=True` allows the
    gradient to take their memory.

    >>> import torch, polyops.torch
    >>> polyops.torch.kl_divergence(torch.tensor([[1.0, 3.0]]).log(), torch.zeros(1, 2))
    tensor(0.1438)
    """
    if isinstance(logits, Proxy):
        return as_node(kl_divergence, locals())
    path = path_of("kl_divergence", logits, target_logits, row_mask)
    if not logits.dtype.is_floating_point:
        raise not_floats("kl_divergence", "logits", logits.dtype)
    arrays = (logits, target_logits, row_mask)
    options = (dim, beta, temperature, softcap, target_softcap, reduction, None)
    if overwrite_logits is not False and may_overwrite(KL_DIVERGENCE, logits, overwrite_logits, path):
        return overwriting(Call(KL_DIVERGENCE, options), arrays, KL_DIVERGENCE_AND_GRAD)
    return (
        _composite(KL_DIVERGENCE, arrays, options) if path is COMPOSITE else run(path, KL_DIVERGENCE, arrays, options)
    )
