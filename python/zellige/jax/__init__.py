"""What zellige adds for JAX. `zellige.attention` itself takes JAX arrays."""

from zellige.jax import ragged_paged_attention, splash_attention
from zellige.jax._dot_product import dot_product_attention
from zellige.jax._primitives import residual_p

__all__ = ["dot_product_attention", "ragged_paged_attention", "residual_p", "splash_attention"]
