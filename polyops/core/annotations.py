"""The types in public signatures, for editors and type checkers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np


class _Shaped(Protocol):
    @property
    def shape(self) -> Any: ...


# The type of the first array, which results have too. A list or a number gives a NumPy array.
if TYPE_CHECKING:
    import typing_extensions  # every type checker has it, and `typing` takes a default only from Python 3.13

    Like = typing_extensions.TypeVar("Like", bound=_Shaped, default=np.ndarray)
else:
    Like = TypeVar("Like", bound=_Shaped)
Input: TypeAlias = Like | Sequence[Any] | float

Algorithm = Literal["accurate", "fast", "log"]
Reduction = Literal["mean", "sum", "none"]
Ties = Literal["split", "all"]
