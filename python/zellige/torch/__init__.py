"""Faster models, drop-ins for attention, and ops over many devices. `import zellige` does not import PyTorch."""

from zellige import _versions

_versions.require("torch")

from zellige._ring.order import from_balanced_order, to_balanced_order
from zellige.torch import _block_states, _dispatch, flash_attn  # noqa: F401  exported programs need the operators
from zellige.torch._accelerate import accelerate, acceleration_report
from zellige.torch._devices import all_gather_matmul, matmul_reduce_scatter, ring_attention, windowed_einsum
from zellige.torch._sdpa import scaled_dot_product_attention
from zellige.torch.varlen import varlen_attn

__all__ = [
    "accelerate",
    "acceleration_report",
    "all_gather_matmul",
    "flash_attn",
    "from_balanced_order",
    "matmul_reduce_scatter",
    "ring_attention",
    "scaled_dot_product_attention",
    "to_balanced_order",
    "varlen_attn",
    "windowed_einsum",
]
