"""Every private function of PyTorch's that polyops calls. Their public twins are missing, or slower than a small op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch import pyfunctorch
from torch.utils import _python_dispatch

from polyops.core import versions
from polyops.dispatch.op import Function

versions.require("PyTorch", torch.__version__)

_C = torch._C
_guards, _eval_frame, _Mode = _C._dynamo.guards, _C._dynamo.eval_frame, _C._TorchDispatchModeKey
_forward_ad = torch.autograd.forward_ad
mode_count, _is_jit_tracing = _C._len_torch_dispatch_stack, _C._is_tracing
_TRACING_MODES = (_Mode.FAKE, _Mode.PROXY, _Mode.FUNCTIONAL)
_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# What torch.compile's own code calls. A build without CUDA lacks some.
empty_on_cpu, empty_on_cuda = _guards._empty_strided_cpu, _guards._empty_strided_cuda
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
storage_address, storage_use_count = _C._storage_address, _C._storage_Use_Count
without_dispatch_modes = _C._DisableTorchDispatch
_is_transforming = _C._are_functorch_transforms_active
without_transforms = pyfunctorch.temporarily_clear_interpreter_stack
has_storage = _C._has_storage
is_batched_gradient = _C._functorch.is_legacy_batchedtensor
suggest_memory_format = torch._prims_common.suggest_memory_format
BroadcastingList1: Any = torch._jit_internal.BroadcastingList1  # in TorchScript, one int or a sequence of them
is_zero_tensor = torch.Tensor._is_zerotensor
FakeTensor = torch._subclasses.FakeTensor
EXTENSION_PATH = _C.__file__  # the shared object that links all the rest of PyTorch


def is_watched() -> bool:
    """Whether a mode, transform or tracer may want to see what is done with plain tensors."""
    return (
        mode_count() > 0
        or _is_transforming()
        or _forward_ad._current_level >= 0
        or _is_jit_tracing()
        or _python_dispatch._is_in_torch_dispatch_mode  # the count leaves out modes that run before dispatch
    )


def is_tracing() -> bool:
    """Whether this call is being recorded, to be run again without its Python code."""
    return (
        _is_jit_tracing()
        or (mode_count() > 0 and any(map(_C._get_dispatch_mode, _TRACING_MODES)))
        or torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0
    )


def is_exporting() -> bool:
    """Under torch.compile, the public function is always true in some of the versions that have this flag."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting()


def is_checkpointing_selectively() -> bool:
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def is_transformed(tensors: Sequence[Any]) -> bool:
    """Whether torch.func is at work, or one of these tensors has a tangent."""
    return _is_transforming() or (
        _forward_ad._current_level >= 0
        and any(one is not None and _forward_ad.unpack_dual(one).tangent is not None for one in tensors)
    )


def is_recomputing_under_vmap(tensors: Sequence[Any]) -> bool:
    """Whether vmap batches a backward pass that runs this call, as a checkpoint's does, but none of these tensors."""
    kinds = {interpreter.key() for interpreter in _C._functorch.get_interpreter_stack() or ()}
    is_batched = any(map(_C._functorch.is_functorch_wrapped_tensor, tensors))
    return kinds == {_C._functorch.TransformType.Vmap} and _C._current_graph_task_id() >= 0 and not is_batched


def has_saved_tensor_hooks() -> bool:
    return bool(_C._autograd._top_saved_tensors_default_hooks(True))


def quick_apply(function: Any) -> Any:
    """An autograd function's `apply`, less its microseconds of care for torch.func, which dispatch has refused."""
    return super(torch.autograd.Function, function).apply


def hide_from_compiler(function: Function) -> Function:
    """What `torch.compiler.disable` does, with no wrapper and without importing the compiler."""
    skip = _eval_frame._FrameAction.SKIP
    _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    message = "polyops.ops runs eagerly; polyops.torch can be compiled"
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=message)
    return function
