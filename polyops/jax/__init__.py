"""JAX's arrays and transformations. It has no public names: `polyops.ops` and fused functions take JAX values."""

import jax

from polyops.core import versions

versions.require("JAX", jax.__version__)
