"""A drop-in for `jax.experimental.pallas.ops.tpu.ragged_paged_attention`, for CPUs and GPUs."""

from zellige.jax.ragged_paged_attention import kernel, tuned_block_sizes
from zellige.jax.ragged_paged_attention.kernel import (
    dynamic_validate_inputs,
    ragged_paged_attention,
    ref_ragged_paged_attention,
    static_validate_inputs,
)
from zellige.jax.ragged_paged_attention.tuned_block_sizes import get_tuned_block_sizes

__all__ = [
    "dynamic_validate_inputs",
    "get_tuned_block_sizes",
    "kernel",
    "ragged_paged_attention",
    "ref_ragged_paged_attention",
    "static_validate_inputs",
    "tuned_block_sizes",
]
