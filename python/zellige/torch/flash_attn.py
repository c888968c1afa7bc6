"""Drop-ins for the functions of the `flash_attn` package, version 2. They run on a CPU too, and in float32.

Masks and ALiBi are aligned at the bottom right: the last query of a sequence stands at its last key.
"""

from typing import Any

import torch

import zellige as zl
from zellige.torch import _packed

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention for a batch of equal lengths. A query that sees no key gives 0.

    Args:
        q: `[B, Sq, Hq, D]`.
        k: `[B, Sk, Hkv, D]`, where `Hkv` divides `Hq`.
        v: `[B, Sk, Hkv, Dv]`.
        dropout_p: The share of weights that are dropped, whether or not the caller is training.
        softmax_scale: `D ** -0.5` by default.
        causal: Query `i` stands at `p = i + Sk - Sq`, and sees no later key.
        window_size: `(left, right)`: it sees the keys from `p - left` to `p + right`. A negative side has no limit.
        softcap: If positive, makes each score `softcap * tanh(s / softcap)`.
        alibi_slopes: `[Hq]` or `[B, Hq]`. The slope times `abs(p - j)` is taken off each capped score.
        deterministic: Makes the gradients' bits the same on every run.
        return_attn_probs: Gives `(out, lse, empty)`, with the log of each softmax's denominator as `[B, Hq, Sq]`.
    """
    op = "[flash_attn_func]"
    _packed.require_tensors(op, 4, "[B, S, H, D]", q=q, k=k, v=v)
    options = _options(op, q, q.shape[0], dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(q_offset=k.shape[1] - q.shape[1], deterministic=deterministic, return_lse=return_attn_probs)
    results = zl.attention(q, k, v, layout="bshd", **options)
    return _with_lse(*results) if return_attn_probs else results


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """`flash_attn_func` for `B` sequences that lie end to end, in `[T, H, D]`. The lse is `[Hq, Tq]`.

    The longest lengths are not needed. With `block_table`, `[B, pages]`, `k` and `v` are `[pages, page_size, Hkv, D]`.
    """
    op = "[flash_attn_varlen_func]"
    _packed.require_tensors(op, 3, "[T, H, D]", q=q)
    _packed.require_tensors(op, 1, "[B + 1]", cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    count = cu_seqlens_q.shape[0] - 1
    options = _options(op, q, count, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(deterministic=deterministic, return_lse=return_attn_probs)
    kv_lens = None if block_table is None else cu_seqlens_k.diff()
    results = _packed.attend(op, q, k, v, cu_seqlens_q, cu_seqlens_k, kv_lens, block_table, options)
    return _with_lse(*results) if return_attn_probs else results


def flash_attn_qkvpacked_func(qkv: torch.Tensor, *options: Any, **named: Any) -> Any:
    """`flash_attn_func` for `[B, S, 3, H, D]`."""
    return flash_attn_func(*_parts("qkv", qkv, 3, 5), *options, **named)


def flash_attn_kvpacked_func(q: torch.Tensor, kv: torch.Tensor, *options: Any, **named: Any) -> Any:
    """`flash_attn_func` for keys and values in `[B, Sk, 2, Hkv, D]`."""
    return flash_attn_func(q, *_parts("kv", kv, 2, 5), *options, **named)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor, cu_seqlens: torch.Tensor, max_seqlen: int, *options: Any, **named: Any
) -> Any:
    """`flash_attn_varlen_func` for `[T, 3, H, D]`."""
    q, k, v = _parts("qkv", qkv, 3, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **named)


def flash_attn_varlen_kvpacked_func(q: torch.Tensor, kv: torch.Tensor, *options: Any, **named: Any) -> Any:
    """`flash_attn_varlen_func` for keys and values in `[Tk, 2, Hkv, D]`."""
    return flash_attn_varlen_func(q, *_parts("kv", kv, 2, 4), *options, **named)


def _parts(name: str, stacked: torch.Tensor, count: int, rank: int) -> Any:
    axes = f"[{'B, S' if rank == 5 else 'T'}, {count}, H, D]"
    _packed.require_tensors("[flash_attn]", rank, axes, **{name: stacked})
    if stacked.shape[-3] != count:
        raise ValueError(f"[flash_attn] {name} must be {axes}, but has shape {tuple(stacked.shape)}")
    return stacked.unbind(-3)


def _options(
    op: str, q: Any, batch: int, dropout: float, scale: Any, causal: bool, window: Any, softcap: float, slopes: Any
) -> dict[str, Any]:
    return {
        "mask": _packed.window_mask(op, window, causal),
        "score": None if slopes is None else _alibi(op, slopes, batch, q.shape[-2]),
        "scale": scale,
        "soft_cap": None if softcap <= 0 else softcap,
        "dropout": dropout,
    }


def _alibi(op: str, slopes: torch.Tensor, batch: int, heads: int) -> Any:
    if not isinstance(slopes, torch.Tensor):
        raise TypeError(f"{op} alibi_slopes must be a tensor, but is a {type(slopes).__name__}")
    if slopes.shape != (heads,) and slopes.shape != (batch, heads):
        raise ValueError(f"{op} alibi_slopes must be [{heads}] or [{batch}, {heads}], not {list(slopes.shape)}")
    table = slopes.float().expand(batch, heads)
    return lambda s, b, h, i, j: s - table[b, h] * abs(i - j)


def _with_lse(out: torch.Tensor, lse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return out, lse.transpose(-1, -2).contiguous(), out.new_empty(0)
