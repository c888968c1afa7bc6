"""Drop-ins for PyTorch's attention functions. `import zellige` does not import this, or PyTorch."""

from zellige.torch._sdpa import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
