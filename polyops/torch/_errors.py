"""polyops' errors as `polyops.torch` raises them: also of PyTorch's types, and with its names for the parameters."""

import re

from polyops.core.errors import ArgumentError, ArgumentTypeError, AxisError, PolyopsError, named, naming


class TorchArgumentError(ArgumentError, RuntimeError):
    """A wrong value or shape."""


class TorchLabelError(TorchArgumentError, IndexError):
    """A label that is not one of the classes."""


class TorchTypeError(ArgumentTypeError, NotImplementedError):
    """A wrong type or dtype."""


class TorchAxisError(AxisError, RuntimeError):
    """A dimension that is out of range, or repeated."""


_TYPES = {ArgumentError: TorchArgumentError, ArgumentTypeError: TorchTypeError, AxisError: TorchAxisError}
_NAMES = {"x": "input", "labels": "target", "axis": "dim", "keepdims": "keepdim"}
_NAME = re.compile(r"(?<=: )(x|labels|axis|keepdims)\b|\baxis(?==)")


def as_pytorchs(error: PolyopsError) -> PolyopsError:
    if type(error) not in _TYPES:
        return error
    kind = TorchLabelError if "neither one of the" in str(error) else _TYPES[type(error)]
    return kind(_NAME.sub(lambda name: _NAMES[name[0]], str(error))).with_traceback(error.__traceback__)


class naming_as_pytorch(naming):
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, PolyopsError):
            raise as_pytorchs(named(self.op, error)) from None


def not_floats(op: str, name: str, dtype: object) -> TorchTypeError:
    return TorchTypeError(f"{op}: {name} has dtype {dtype}, but must hold floats")
