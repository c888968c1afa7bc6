"""A drop-in for `torch.nn.attention.varlen`, which runs on a CPU too, and in float32."""

from typing import Any, NamedTuple

import torch

from zellige.torch import _packed

__all__ = ["AuxRequest", "varlen_attn", "varlen_attn_out"]

_OP = "[varlen_attn]"


class AuxRequest(NamedTuple):
    """What to return beside the result. PyTorch's own class serves too."""

    lse: bool = False


def varlen_attn(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seq_q: torch.Tensor,
    cu_seq_k: torch.Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: AuxRequest | None = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """Attention within each of `B` sequences that lie end to end. A query that sees no key gives 0.

    Args:
        query: `[Tq, Hq, D]`.
        key: `[Tk, Hkv, D]`, or `[pages, page_size, Hkv, D]` with `block_table`.
        value: Likewise.
        cu_seq_q: `[B + 1]`. Sequence `b` owns the queries `cu_seq_q[b] : cu_seq_q[b + 1]`.
        cu_seq_k: The same for the keys. It is not read with `block_table`.
        max_q: Not needed.
        max_k: Not needed.
        return_aux: With `lse`, gives `(out, lse)`, where the log of each softmax's denominator is `[Hq, Tq]`.
        scale: `D ** -0.5` by default.
        window_size: `(left, right)`, where -1 is no limit, so `(-1, 0)` is causal. A sequence's last query stands at
            its last key.
        enable_gqa: Lets `Hkv` be a divisor of `Hq`.
        seqused_k: `[B]`. How many of each sequence's first keys count.
        block_table: `[B, pages]`, each sequence's pages in order. It needs `seqused_k`.
        num_splits: Ignored. The keys are never split.
    """
    _packed.require_tensors(_OP, 3, "[T, H, D]", query=query)
    _packed.require_tensors(_OP, 1, "[B + 1]", cu_seq_q=cu_seq_q)
    if block_table is None:
        _packed.require_tensors(_OP, 3, "[T, H, D]", key=key, value=value)
        _packed.require_tensors(_OP, 1, "[B + 1]", cu_seq_k=cu_seq_k)
    elif seqused_k is None:
        raise ValueError(f"{_OP} block_table needs seqused_k")
    if seqused_k is not None:
        _packed.require_tensors(_OP, 1, "[B]", seqused_k=seqused_k)
    if not enable_gqa and query.shape[1] != key.shape[-2]:
        raise ValueError(f"{_OP} query has {query.shape[1]} heads and key has {key.shape[-2]}; pass enable_gqa=True")
    wants_lse = return_aux is not None and return_aux.lse
    options = {"mask": _packed.window_mask(_OP, window_size, False), "scale": scale, "return_lse": wants_lse}
    results = _packed.attend(_OP, query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table, options)
    return (results[0], results[1].T.contiguous()) if wants_lse else results


def varlen_attn_out(out: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    """`varlen_attn`, whose result is then copied into `out`."""
    results = varlen_attn(*arguments, **options)
    result, *lse = results if isinstance(results, tuple) else (results,)
    if out.shape != result.shape:
        raise ValueError(f"[varlen_attn_out] out must have shape {tuple(result.shape)}, not {tuple(out.shape)}")
    out.copy_(result)
    return (out, *lse) if lse else out
