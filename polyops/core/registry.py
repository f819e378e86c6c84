"""The devices, and the kernels that each has for each op."""

import functools
import importlib.metadata
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from polyops.core import dtypes, loading, shapes, symbolic
from polyops.core.errors import ArgumentError, ArgumentTypeError, AxisError, BackendError, PolyopsError
from polyops.core.forks import register_at_fork
from polyops.core.problem import Problem

if TYPE_CHECKING:
    from polyops.arrays.library import Library
    from polyops.dispatch.op import Op

# Runs a prepared kernel, given the arrays of the problem's operands, and its scalars.
Launch = Callable[[Sequence[Any], Sequence[Any]], None]
Prepare = Callable[[Problem, "Library", str], Launch]

OPS: dict[str, "Op"] = {}  # the public ones
FUSED: dict[str, Any] = {}  # the users' own, from `polyops.fuse`
# The name that the kernels of all other steps share, such as a loss's total. They run wherever their data lives.
INTERNAL = "internal"


def _no_reason(*arguments: Any) -> None:
    return None


def _same(array: Any) -> Any:
    return array


@dataclass(frozen=True)
class Device:
    name: str
    why_absent: Callable[[], str | None] = _no_reason
    count: Callable[[], int] = lambda: 1
    why_unreachable: Callable[[], str | None] = _no_reason  # for operands that must first be moved there
    to_device: Callable[[np.ndarray], Any] = _same
    to_host: Callable[[Any], np.ndarray] = _same


@dataclass(frozen=True)
class Kernel:
    """One row of the registry. Among those that support a call, the highest priority runs."""

    op: str
    device: str
    backend: str
    dtypes: tuple[str, ...]
    priority: int
    prepare: Prepare = field(repr=False)
    last_axis_only: bool = False
    only_when_named: bool = field(default=False, repr=False)
    # It takes arrays of any library, by address. Otherwise it gets NumPy's, or CuPy's on CUDA.
    any_library: bool = field(default=True, repr=False)
    is_traced: bool = field(default=False, repr=False)  # `prepare` and `supports` can run on symbolic sizes
    why_unusable: Callable[[str], str | None] = field(default=_no_reason, repr=False)
    supports: Callable[[Problem], str | None] = field(default=_no_reason, repr=False)

    def refusal(self, problem: Problem, device: str) -> PolyopsError | None:
        """Why this kernel cannot run a problem, as the error to raise if it was named."""
        if not self.is_traced:
            symbolic.require_numbers(problem.threads)
        who = f"backend {self.backend!r} on {self.device}"
        if dtypes.name_of(problem.dtype) not in self.dtypes:
            taken = ", ".join(self.dtypes)
            return ArgumentTypeError(f"{who} does not take dtype {dtypes.name_of(problem.dtype)}, only {taken}")
        try:
            if self.last_axis_only:
                shapes.require_last_axis(who, problem.axes, problem.shape)
        except AxisError as error:
            return error
        if reason := self.supports(problem):
            return ArgumentError(f"{who} does not support this call: {reason}")
        if reason := _devices[self.device].why_absent() or self.why_unusable(device):
            return BackendError(f"{who} is unusable: {reason}")
        return None


_devices: dict[str, Device] = {}
_kernels: dict[tuple[str, str, str], Kernel] = {}
on_change: list[Callable[[], None]] = []


def forget_plans() -> None:
    for listener in on_change:
        listener()


# A child has lost its parent's CUDA context, and with it the kernels that plans refer to.
register_at_fork(after_in_child=forget_plans)


def add_device(device: Device) -> None:
    if not isinstance(device.name, str) or not device.name.isidentifier():
        raise ArgumentError(f"register_device: the name must be an identifier, not {device.name!r}")
    if device.name in _devices:
        raise ArgumentError(f"register_device: {device.name!r} is already registered")
    _devices[device.name] = device


def add_kernel(kernel: Kernel) -> None:
    op_name("register_kernel", kernel.op)
    key = (kernel.op, kernel.device, kernel.backend)
    if key in _kernels:
        raise ArgumentError("register_kernel: {!r} is already registered for device {!r}, backend {!r}".format(*key))
    _kernels[key] = kernel
    forget_plans()


def op_name(who: str, op: Any) -> str:
    """The name of an op, given that or a fused function."""
    name = getattr(op, "name", op)
    if name not in OPS and name not in FUSED and name != INTERNAL:
        raise ArgumentError(f"{who}: there is no op {op!r}; the ops are {', '.join([*OPS, *FUSED])}")
    return name


def function_of(op: str) -> Callable[..., Any]:
    return OPS[op].function if op in OPS else FUSED[op]


@functools.cache
def _load_plugins() -> None:
    entries = loading.protected(lambda: list(importlib.metadata.entry_points(group="polyops.backends")))
    # On this thread, which may itself be importing a plug-in. The lock makes a fork or another thread wait.
    with loading.lock:
        for entry in entries:
            if entry in _plugins_seen:
                continue
            _plugins_seen.add(entry)
            try:
                loaded = entry.load()  # a module registers as it is imported; a function, when called
                if callable(loaded):
                    loaded()
            except Exception as error:  # one broken package must not take the other devices with it
                plugin_errors[entry.name] = f"plug-in {entry.name!r} failed to load: {error!r}"
            except BaseException:
                _plugins_seen.remove(entry)
                raise


_plugins_seen: set[importlib.metadata.EntryPoint] = set()
plugin_errors: dict[str, str] = {}


def all_devices() -> list[Device]:
    _load_plugins()
    return list(_devices.values())


def devices() -> list[str]:
    """The names of the devices that can be used now, such as `["cpu", "cuda:0"]`.

    >>> polyops.devices()[0]
    'cpu'
    """
    present = [device for device in all_devices() if not device.why_absent()]
    return [
        f"cuda:{number}" if device.name == "cuda" else device.name
        for device in present
        for number in range(device.count())
    ]


def kernels(op: Any = None) -> list[Kernel]:
    """The registry's rows for one op, or for all, highest priority first. They include absent devices'.

    >>> [(kernel.device, kernel.backend) for kernel in polyops.kernels("logsumexp")][:2]
    [('cpu', 'numba'), ('cuda', 'numba')]
    """
    _load_plugins()
    op = op if op is None else op_name("kernels", op)
    rows = [kernel for kernel in tuple(_kernels.values()) if kernel.op == op or (op is None and kernel.op != INTERNAL)]
    return sorted(rows, key=lambda kernel: -kernel.priority)


def find_device(name: Any) -> Device:
    """The device that a name such as "cuda:1" refers to."""
    known = {device.name: device for device in all_devices()}
    parts = re.fullmatch(r"(\w+)(?::([0-9]+))?", name) if isinstance(name, str) else None
    if parts is None or parts[1] not in known:
        problems = "".join(f"; {error}" for error in plugin_errors.values())
        raise ArgumentError(f"device={name!r} is not registered; the devices are {', '.join(known)}{problems}")
    device = known[parts[1]]
    if parts[2] and not device.why_absent() and int(parts[2]) >= device.count():
        raise ArgumentError(f"device={name!r} does not exist: this machine has {device.count()} of that kind")
    return device


def check_backend(backend: Any) -> None:
    known = sorted({kernel.backend for kernel in kernels()})
    if backend not in known:
        raise ArgumentError(f"backend={backend!r} is not registered; the backends are {', '.join(known)}")
