"""JAX's arrays and transformations. It has no public names: `polyops.ops` and fused functions take JAX values."""
