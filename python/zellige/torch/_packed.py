"""What the drop-ins for `flash_attn` and `torch.nn.attention.varlen` share: windows, alignment and pages."""

import functools
from typing import Any

import torch

import zellige as zl
from zellige import _arrays
from zellige.torch._sdpa import CAUSAL

_NO_LIMIT = 2**30  # beyond any distance
_kept_window = functools.lru_cache(64)(zl.masks.window)


def require_tensors(op: str, rank: int, axes: str, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{op} {name} must be a tensor, but is a {type(tensor).__name__}")
        if tensor.ndim != rank:
            raise ValueError(f"{op} {name} must be {axes}, but has shape {tuple(tensor.shape)}")


def window_mask(op: str, window_size: Any, is_causal: bool) -> Any:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ValueError(f"{op} window_size must be (left, right), but is {window_size!r}")
    left = _arrays.size(window_size[0], f"{op} window_size")
    right = 0 if is_causal else _arrays.size(window_size[1], f"{op} window_size")
    if left < 0 and right <= 0:
        return None if right < 0 else CAUSAL
    window = zl.masks.window if _arrays.is_traced_by_torch() else _kept_window
    return window(_NO_LIMIT if left < 0 else left, _NO_LIMIT if right < 0 else right)


def attend(op: str, q: Any, k: Any, v: Any, cu_q: Any, cu_k: Any, kv_lens: Any, table: Any, options: Any) -> Any:
    """Each sequence's last query stands at its last key. With a `table` of pages, only `kv_lens` counts the keys."""
    count = cu_q.shape[0] - 1
    if table is None and cu_k.shape[0] != count + 1:
        raise ValueError(f"{op} the bounds are for {count} sequences of queries, but {cu_k.shape[0] - 1} of keys")
    if kv_lens is not None and kv_lens.shape[0] != count:
        raise ValueError(f"{op} there are {count} sequences of queries, but {kv_lens.shape[0]} lengths of keys")
    if table is not None:
        k, v, cu_k = _gathered(op, k, v, table, kv_lens)
    reads_positions = options["mask"] is not None or options.get("score") is not None
    q_offset = 0
    if reads_positions and (cu_k is not cu_q or kv_lens is not None):
        q_offset = (cu_k - cu_q).diff() if kv_lens is None else kv_lens - cu_q.diff()
    return zl.varlen_attention(q, k, v, cu_q, cu_k, q_offset=q_offset, kv_lens=kv_lens, **options)


def _gathered(op: str, k: Any, v: Any, table: Any, kv_lens: Any) -> tuple[Any, Any, Any]:
    """Each sequence's pages end to end, and the bounds of the sequences."""
    require_tensors(op, 4, "[pages, page_size, Hkv, D] with a block_table", k=k, v=v)
    require_tensors(op, 2, "[B, pages]", block_table=table)
    (count, width), page_size = table.shape, k.shape[1]
    if count != kv_lens.shape[0]:
        raise ValueError(f"{op} block_table has {count} rows, but there are {kv_lens.shape[0]} sequences")
    is_live = torch.arange(width, device=table.device) * page_size < kv_lens[:, None]
    is_faulty = is_live & ((table < 0) | (table >= k.shape[0]))
    if table.is_cpu and not _arrays.is_traced_by_torch() and is_faulty.any():
        raise ValueError(f"{op} block_table names page {int(table[is_faulty][0])}, but there are {k.shape[0]} pages")
    pages = table.clamp(0, k.shape[0] - 1).flatten()
    keys = k.index_select(0, pages).masked_fill_(is_faulty.view(-1, 1, 1, 1), torch.nan)
    bounds = torch.arange(count + 1, device=table.device) * (width * page_size)
    return keys.flatten(0, 1), v.index_select(0, pages).flatten(0, 1), bounds
