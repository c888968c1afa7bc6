"""Sequences that lie end to end in a batch, as `cu_seq_lens_q` and `cu_seq_lens_k`, `seq_idx` or positions give them.

Each function gives a mask that keeps them apart, and a bool tensor of whether they fit, or None if they surely do.
"""

from collections.abc import Callable
from typing import Any

import torch

from zellige import _arrays
from zellige.transformers import _restarts
from zellige.transformers._restarts import OP

Packing = tuple[Callable[..., Any] | None, Any]


def within_bounds(
    pairs: tuple[int, ...], q_bounds: Any, k_bounds: Any, device: Any, is_causal: bool, has_mask: bool, has_window: bool
) -> Packing:
    """As in FlashAttention, the bounds count through all the rows, and a sequence's last query sees its last key."""
    _check_bounds(q_bounds, k_bounds)
    batch, _, q_len, kv_len = pairs
    q_ids, q_ends, q_fits = _sequences(q_bounds, batch, q_len, device)
    k_ids, _, k_fits = _sequences(k_bounds, batch, kv_len, device)
    k_bounds, rows = k_bounds.to(device), torch.arange(batch, device=device)[:, None]
    k_ends = k_bounds[q_ids + 1] - rows * kv_len
    fits = q_fits & k_fits & ((k_bounds[q_ids] >= rows * kv_len) & (k_ends <= kv_len)).all()
    reach = k_ends - q_ends
    if (is_causal and has_mask) or has_window:  # these have one diagonal for all the sequences
        fits = fits & (reach == kv_len - q_len).all()

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        is_same = q_ids[b, i] == k_ids[b, j]
        return is_same & (j <= i + reach[b, i]) if is_causal and not has_mask else is_same

    if not fits.is_cpu or _arrays.is_traced_by_torch():
        return visible, fits
    if not fits:
        raise ValueError(
            f"{OP} cu_seq_lens_q {q_bounds.tolist()} and cu_seq_lens_k {k_bounds.tolist()} do not fit a layer with "
            f"{batch} x {q_len} queries and {batch} x {kv_len} keys. Each must rise from 0 to the number of tokens, "
            "with no sequence in two rows; under a causal mask or a window, their queries and keys must line up"
        )
    return visible, None


def within_ids(pairs: tuple[int, ...], ids: Any) -> Packing:
    batch, _, q_len, kv_len = pairs
    if ids.shape != (batch, q_len) or q_len != kv_len:
        raise ValueError(
            f"{OP} seq_idx has shape {tuple(ids.shape)}, which does not fit a layer with {batch} x {q_len} queries "
            f"and {batch} x {kv_len} keys"
        )
    return (lambda b, h, i, j: ids[b, i] == ids[b, j]), None


def within_restarts(pairs: tuple[int, ...], positions: Any, step: _restarts.Step, mixing: str | None) -> Packing:
    is_packed, is_faulty = step.read(positions)
    is_faulty = _restarts.either(is_faulty, _restarts.refuse_mixing(is_packed, mixing))
    fits = None if is_faulty is False else ~is_faulty
    if is_packed is False or pairs[2] != pairs[3]:
        return None, fits
    return within_ids(pairs, _restarts.sequence_ids(positions, is_packed, pairs[0]))[0], fits


def never_packed(pairs: tuple[int, ...], positions: Any) -> Packing:
    is_faulty = _restarts.refuse_ignored(positions)
    return None, None if is_faulty is False else ~is_faulty


def _check_bounds(q_bounds: Any, k_bounds: Any) -> None:
    for name, bounds in ("cu_seq_lens_q", q_bounds), ("cu_seq_lens_k", k_bounds):
        if not isinstance(bounds, torch.Tensor) or bounds.dtype not in (torch.int32, torch.int64):
            kind = bounds.dtype if isinstance(bounds, torch.Tensor) else type(bounds).__name__
            raise TypeError(f"{OP} packed sequences need {name} as a tensor of int32 or int64, but it is {kind}")
    if q_bounds.ndim != 1 or q_bounds.shape != k_bounds.shape or q_bounds.shape[0] < 2:
        raise ValueError(
            f"{OP} cu_seq_lens_q and cu_seq_lens_k must both be [sequences + 1], but have the shapes "
            f"{tuple(q_bounds.shape)} and {tuple(k_bounds.shape)}"
        )


def _sequences(bounds: Any, batch: int, length: int, device: Any) -> tuple[Any, Any, Any]:
    """For each token its sequence, and where in its row that ends; and whether the bounds fit."""
    bounds = bounds.to(device, torch.int64)
    tokens = torch.arange(batch * length, device=device).view(batch, length)
    ids = torch.searchsorted(bounds[1:].contiguous(), tokens, right=True).clamp(max=bounds.shape[0] - 2)
    ends = bounds[ids + 1] - tokens[:, :1]
    fits = (bounds[0] == 0) & (bounds[-1] == batch * length) & (bounds.diff() >= 0).all() & (ends <= length).all()
    return ids, ends, fits
