"""The operators. All take these keywords, and return the input's array type, where the input lives.

- `device`: where to compute, such as "cpu", "cuda" or "cuda:1". The default is where the input lives.
  A device that cannot run the call falls back to the CPU with a `FallbackWarning`.
- `backend`: "numba", "cudnn" or a plug-in's. A named backend runs or raises.
- `out`: where to write the result. It may be the input itself.
- `dtype`: the result's dtype: the input's, or float32.

A `_grad` op takes its forward op's keywords, with the same values.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from polyops.core import registry

# Each file here registers its own ops, so a new one needs no line elsewhere.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
globals().update({name: op.function for name, op in registry.OPS.items()})
__all__ = sorted(registry.OPS)

if TYPE_CHECKING:  # for editors and type checkers, which run no code
    from polyops.ops._argmax import *  # noqa: F403
    from polyops.ops._cross_entropy import *  # noqa: F403
    from polyops.ops._dropout import *  # noqa: F403
    from polyops.ops._extrema import *  # noqa: F403
    from polyops.ops._kl_divergence import *  # noqa: F403
    from polyops.ops._logsumexp import *  # noqa: F403
    from polyops.ops._norms import *  # noqa: F403
    from polyops.ops._rope import *  # noqa: F403
    from polyops.ops._sampling import *  # noqa: F403
    from polyops.ops._softmax import *  # noqa: F403
    from polyops.ops._sums import *  # noqa: F403
    from polyops.ops._swiglu import *  # noqa: F403
    from polyops.ops._token_logprobs import *  # noqa: F403
    from polyops.ops._top_k import *  # noqa: F403
