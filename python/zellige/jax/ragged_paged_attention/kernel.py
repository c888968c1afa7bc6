"""The kernel, its oracle and its validators, under upstream's names."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import zellige as zl
from zellige.jax.ragged_paged_attention.tuned_block_sizes import get_tuned_block_sizes as get_tuned_block_sizes
from zellige.jax.splash_attention.splash_attention_kernel import DEFAULT_MASK_VALUE as DEFAULT_MASK_VALUE
from zellige.jax.splash_attention.splash_attention_kernel import HIDING_MASK_VALUE


def ragged_paged_attention(
    q: Any,
    kv_pages: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    num_seqs: Any,
    *,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = DEFAULT_MASK_VALUE,
    k_scale: float | None = None,
    v_scale: float | None = None,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
) -> Any:
    """`zellige.paged_attention`, with a scale of 1 by default. The last three keywords change nothing."""
    arrays = q, kv_pages, kv_lens, page_indices, cu_q_lens, num_seqs
    static_validate_inputs(
        *arrays,
        sliding_window=sliding_window,
        soft_cap=soft_cap,
        num_kv_pages_per_block=num_kv_pages_per_block,
        num_queries_per_block=num_queries_per_block,
        vmem_limit_bytes=vmem_limit_bytes,
    )
    if mask_value is not None and not mask_value <= HIDING_MASK_VALUE:
        raise _refusal(f"{mask_value=} would let hidden keys count, but they are never read; leave it out")
    cap = None if soft_cap is None else abs(soft_cap)  # its sign cancels
    options: dict[str, Any] = {"sliding_window": sliding_window, "k_scale": k_scale, "v_scale": v_scale}
    return zl.paged_attention(jnp.asarray(q), *arrays[1:], scale=sm_scale, soft_cap=cap, **options)


def ref_ragged_paged_attention(
    queries: Any,
    kv_pages: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    num_seqs: Any,
    *,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = DEFAULT_MASK_VALUE,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Any:
    """The live rows of the result, in plain JAX. The tables must be concrete."""
    tables = kv_lens, page_indices, cu_q_lens, num_seqs
    static_validate_inputs(queries, kv_pages, *tables, sliding_window=sliding_window, soft_cap=soft_cap)
    lengths, pages, rows, live = map(np.asarray, tables)
    _, page_size, combined_heads, width = kv_pages.shape
    kv_heads, dtype = combined_heads // 2, queries.dtype

    def dequantised(x: Any, scale: float | None) -> Any:
        return (x if scale is None else (x.astype(jnp.float32) * scale).astype(dtype)).astype(jnp.float32)

    results = [jnp.zeros((0, *queries.shape[1:]), dtype)]
    for s in range(live[0]):
        q = jnp.asarray(queries[rows[s] : rows[s + 1]], jnp.float32)
        j = np.arange(lengths[s])
        cached = jnp.asarray(kv_pages[pages[s, j // page_size], j % page_size])
        k, v = dequantised(cached[:, 0::2], k_scale), dequantised(cached[:, 1::2], v_scale)
        groups = q.reshape(len(q), kv_heads, q.shape[1] // kv_heads, width)
        scores = sm_scale * jnp.einsum("ihgd,jhd->hgij", groups, k, precision="highest")
        if soft_cap is not None:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        age = np.arange(len(j) - len(q), len(j))[:, None] - j
        visible = (age >= 0) & (age < (sliding_window or len(j)))
        scores += jnp.where(visible, 0.0, DEFAULT_MASK_VALUE if mask_value is None else mask_value)
        out = jnp.einsum("hgij,jhd->ihgd", jax.nn.softmax(scores), v, precision="highest")
        results.append(out.reshape(q.shape).astype(dtype))
    return jnp.concatenate(results)


def static_validate_inputs(
    q: Any,
    kv_pages: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    num_seqs: Any,
    *,
    sm_scale: float | None = None,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
) -> None:
    """Raises ValueError for a fault in the shapes, the tables' dtypes or the keywords."""
    shapes = f"q is {q.shape}, kv_pages is {kv_pages.shape} and page_indices is {page_indices.shape}"
    if (q.ndim, kv_pages.ndim, page_indices.ndim) != (3, 4, 2):
        raise _refusal(f"{shapes}, but they must have 3, 4 and 2 axes")
    if q.shape[2] != kv_pages.shape[3]:
        raise _refusal(f"{shapes}, but q and kv_pages must have the same head size")
    kv_heads, is_odd = divmod(kv_pages.shape[2], 2)
    if is_odd or not kv_heads or q.shape[1] % kv_heads:
        raise _refusal(f"{shapes}, but axis 2 of kv_pages must be twice a divisor of the query heads")
    sequences, pages_per_seq = page_indices.shape
    for name, table, shape in (
        ("kv_lens", kv_lens, (sequences,)),
        ("page_indices", page_indices, page_indices.shape),
        ("cu_q_lens", cu_q_lens, (sequences + 1,)),
        ("num_seqs", num_seqs, (1,)),
    ):
        if table.shape != shape or table.dtype != np.int32:
            raise _refusal(f"{name} must be int32 of shape {shape}, but is {table.dtype} of shape {table.shape}")
    for name, value in (
        ("sliding_window", sliding_window),
        ("num_queries_per_block", num_queries_per_block),
        ("vmem_limit_bytes", vmem_limit_bytes),
    ):
        if value is not None and value <= 0:
            raise _refusal(f"{name} must be positive, but is {value}")
    if soft_cap == 0:
        raise _refusal("soft_cap must not be 0.0; leave it out for no cap")
    if num_kv_pages_per_block is not None and not 1 <= num_kv_pages_per_block <= pages_per_seq:
        raise _refusal(f"num_kv_pages_per_block must be from 1 to {pages_per_seq}, but is {num_kv_pages_per_block}")


def dynamic_validate_inputs(
    q: Any, kv_pages: Any, kv_lens: Any, page_indices: Any, cu_q_lens: Any, num_seqs: Any, **keywords: Any
) -> None:
    """`static_validate_inputs`, with its keywords, and then `zellige.validate_pages`. The tables must be concrete."""
    arrays = q, kv_pages, kv_lens, page_indices, cu_q_lens, num_seqs
    static_validate_inputs(*arrays, **keywords)
    zl.validate_pages(*arrays, sliding_window=keywords.get("sliding_window"))
    # Upstream holds even the lengths of dead sequences to this.
    longest, room = np.asarray(kv_lens).max(initial=0), page_indices.shape[1] * kv_pages.shape[1]
    if longest > room:
        raise _refusal(f"kv_lens holds {longest}, but page_indices has room for {room} keys; widen it")


def _refusal(fault: str) -> ValueError:
    return ValueError(f"[ragged_paged_attention] {fault}")
