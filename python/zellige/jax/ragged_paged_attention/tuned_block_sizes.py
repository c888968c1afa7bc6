"""zellige chooses its own blocks, so these only give values that `ragged_paged_attention` accepts."""

from typing import Any


def get_tuned_block_sizes(
    q_dtype: Any,
    kv_dtype: Any,
    num_q_heads_per_blk: int,
    num_kv_heads_per_blk: int,
    head_dim: int,
    page_size: int,
    max_num_batched_tokens: int,
    pages_per_seq: int,
) -> tuple[int, int]:
    """`(num_kv_pages_per_block, num_queries_per_block)`."""
    return min(pages_per_seq, -(-128 // page_size)), min(max_num_batched_tokens, 64)


def get_min_page_size(max_model_len: int, min_page_size: int = 16) -> int:
    """A long table costs zellige nothing, so a longer model needs no larger page."""
    return min_page_size
