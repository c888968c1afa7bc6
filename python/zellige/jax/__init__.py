"""What zellige adds for JAX. `zellige.attention` itself takes JAX arrays."""

from zellige import _versions

_versions.require("jax")

from zellige._ring.order import from_balanced_order, to_balanced_order
from zellige.jax import ragged_paged_attention, splash_attention
from zellige.jax._devices import all_gather_matmul, matmul_reduce_scatter, ring_attention, windowed_einsum
from zellige.jax._dot_product import dot_product_attention
from zellige.jax._flax import flax_attention
from zellige.jax._primitives import residual_p
from zellige.jax._ragged_dot import ragged_dot

__all__ = [
    "all_gather_matmul",
    "dot_product_attention",
    "flax_attention",
    "from_balanced_order",
    "matmul_reduce_scatter",
    "ragged_dot",
    "ragged_paged_attention",
    "residual_p",
    "ring_attention",
    "splash_attention",
    "to_balanced_order",
    "windowed_einsum",
]
