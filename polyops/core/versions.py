"""The oldest release of each optional library that its front end works with."""

import re

from polyops.core.errors import BackendError

_OLDEST = {"PyTorch": (2, 8), "JAX": (0, 10), "transformers": (5, 17)}


def require(library: str, installed: str) -> None:
    """Comes before a front end's other imports, which would fail without naming the cause."""
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < (oldest := _OLDEST[library]):
        needed = ".".join(map(str, oldest))
        raise BackendError(
            f"polyops needs {library} {needed} or later, and {installed} is installed: upgrade {library}"
        )
