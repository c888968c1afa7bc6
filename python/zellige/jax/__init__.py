"""What zellige adds for JAX. `zellige.attention` itself takes JAX arrays."""

from zellige.jax._primitives import residual_p

__all__ = ["residual_p"]
