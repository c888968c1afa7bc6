"""A drop-in for `jax.lax.ragged_dot`."""

from typing import Any

import jax
import jax.numpy as jnp

from zellige._ops.grouped import grouped_matmul


def ragged_dot(
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    group_offset: Any = None,
    out_sharding: Any = None,
    *,
    reduction_order: Any = None,
) -> jax.Array:
    """`zellige.grouped_matmul` with JAX's signature. Sums are float32 at every `precision`."""
    if group_offset is not None:
        raise NotImplementedError("[ragged_dot] group_offset is not supported, as in JAX; slice rhs and group_sizes")
    if reduction_order is not None:
        raise NotImplementedError("[ragged_dot] reduction_order is not supported; leave it out")
    for level in precision if isinstance(precision, tuple | list) and len(precision) == 2 else [precision]:
        try:
            jax.lax.Precision(level)
        except ValueError:
            raise ValueError(f"[ragged_dot] precision must name a jax.lax.Precision, not {precision!r}") from None
    sizes = jnp.asarray(group_sizes)
    if jnp.issubdtype(sizes.dtype, jnp.integer) and sizes.dtype != jnp.int64:
        # A size too large for the signed type turns negative, and so is still a fault.
        sizes = sizes.astype(jnp.int64 if sizes.dtype == jnp.uint64 else jnp.int32)
    out: jax.Array = grouped_matmul(jnp.asarray(lhs), jnp.asarray(rhs), sizes, preferred_element_type)
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)
