"""The function that a model's attention layers call. Each keyword is applied, refused, or known to change nothing."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

import zellige as zl
from zellige import _arrays
from zellige._ops import attention, masking
from zellige.torch import _block_mask, _sdpa
from zellige.transformers import _batching, _models, _packing, _restarts
from zellige.transformers._masks import PlannedMask, holds_plan
from zellige.transformers._restarts import OP

_BIDIRECTIONAL = "create_bidirectional_mask", "create_bidirectional_sliding_window_mask", "bidirectional_mask_function"
_KEYS_AT_ONCE = 128  # whose weights one call gives


def attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Any = None,
    *,
    softcap: float | None = None,
    sliding_window: Any = None,
    s_aux: Any = None,
    sinks: Any = None,
    indices: Any = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    seq_idx: Any = None,
    position_ids: Any = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Any, Any]:
    """From `[B, H, S, D]` to `[B, Sq, Hq, Dv]`, and the weights if they are asked for."""
    if _batching.PROBE in others:
        others.pop(_batching.PROBE).extend((key, value))
    is_batching = _batching.is_step(others)
    for name, given in others.items():
        if not (is_batching and name in _batching.KEYWORDS) and not _models.is_idle(module, name, given):
            raise ValueError(
                f"{OP} {type(module).__name__} passes `{name}`, which zellige cannot apply, and which might change the "
                'result; leave it out of the model\'s inputs, or use "eager"'
            )
    if is_batching:
        _batching.refuse(module, attention_mask=attention_mask, position_bias=position_bias, indices=indices)
        _batching.refuse(module, sinks=sinks, dropout=dropout or None, output_attentions=output_attentions or None)
        arrays = query, key, value, cu_seq_lens_q, cu_seq_lens_k
        return _batching.attend(module, *arrays, others, scale=scaling, soft_cap=softcap, sinks=s_aux), None
    q, k, v, (batch, heads) = _sdpa.broadcast_inputs(query, key, value, grouped=True)
    pairs = batch, heads, q.shape[2], k.shape[2]
    biases = [] if position_bias is None else [_sdpa.over_pairs(position_bias, f"{OP} position_bias", pairs)]
    is_packed = cu_seq_lens_q is not None or cu_seq_lens_k is not None

    # A mask has the last word on causality and on the window. So has the None that stands for an empty one.
    if attention_mask is None:
        if _skips_empty_masks(type(module).__module__):
            is_causal, sliding_window = bool(is_causal), None
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = _sdpa.CAUSAL if is_causal and pairs[2] > 1 and not is_packed else None
        if sliding_window is not None:
            mask = _both(mask, _window(sliding_window, pairs))
    elif holds_plan(attention_mask, pairs):
        mask = attention_mask.zellige_plan
    elif isinstance(attention_mask, BlockMask):
        mask = _block_mask.mask_of(attention_mask, q, k)
    else:
        mask = _sdpa.over_pairs(attention_mask, f"{OP} attention_mask", pairs)
        if isinstance(mask, PlannedMask):
            mask = mask.dense
        if mask.dtype != torch.bool:
            bias, mask = mask, ~(mask <= torch.finfo(mask.dtype).min)  # which is how transformers hides a key
            biases += [] if _sdpa.only_hides(bias, mask) else [bias]

    fits, step = None, getattr(attention_mask, "zellige_step", None)
    is_faulty = False if step is None else step.is_faulty
    if is_packed:
        is_causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
        kind = q.device, is_causal, attention_mask is not None, attention_mask is None and mask is not None
        mask, fits = _packed(mask, attention_mask, pairs, _packing.within_bounds, cu_seq_lens_q, cu_seq_lens_k, *kind)
    elif seq_idx is not None:
        mask, fits = _packed(mask, attention_mask, pairs, _packing.within_ids, seq_idx)
    elif position_ids is not None and pairs[2] > 1 and _models.ignores_positions(module):
        mask, fits = _packed(mask, attention_mask, pairs, _packing.never_packed, position_ids)
    elif position_ids is not None and step is not None and step.awaits_positions:
        mixing = _models.mixing_layers(module)
        mask, fits = _packed(mask, attention_mask, pairs, _packing.within_restarts, position_ids, step, mixing)
    elif step is not None and step.is_packed is not False:
        is_faulty = _restarts.refuse_mixing(step.is_packed, _models.mixing_layers(module))
    if indices is not None:
        mask = _both(mask, _selected(indices, pairs))

    options: dict[str, Any] = {
        "score": _sdpa.adding(*biases) if biases else None,
        "scale": scaling,
        "soft_cap": softcap,
        "sinks": s_aux,
        "dropout": dropout,
        "deterministic": bool(deterministic),
    }
    if output_attentions and dropout:
        options["seed"] = attention.draw_seed("attention", q)
    out = _weighted_sum(q, k, v, mask, sinks, options)
    is_faulty = _restarts.either(is_faulty, fits is not None and ~fits)
    if is_faulty is not False:  # there is no raising from a GPU or a graph
        out = torch.where(is_faulty, torch.nan, out)
    return out, _weights(q, k, v, mask, sinks, options) if output_attentions else None


def _weighted_sum(q: Any, k: Any, v: Any, mask: Any, sinks: Any, options: dict[str, Any]) -> Any:
    """`[B, Sq, Hq, Dv]`. `sinks` has one more logit for each query, whose value is zero."""
    if sinks is not None:
        sinks = _sdpa.over_pairs(sinks, f"{OP} sinks", (*q.shape[:3], 1))
        out, lse = zl.attention(q, k, v, mask, return_lse=True, **options)
        return (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype).transpose(1, 2).contiguous()
    if q.shape[2] == 1:  # the result is dense either way, and each view costs microseconds
        return zl.attention(q, k, v, mask, **options).transpose(1, 2)
    return zl.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, layout="bshd", **options)


def _weights(q: Any, k: Any, v: Any, mask: Any, sinks: Any, options: dict[str, Any]) -> Any:
    """`[B, Hq, Sq, Sk]`: the results for values that are the rows of an identity matrix."""
    keys, parts = torch.arange(k.shape[2], device=k.device), []
    for first in range(0, k.shape[2], _KEYS_AT_ONCE):
        identity = (keys[:, None] == torch.arange(first, first + _KEYS_AT_ONCE, device=k.device)).to(v.dtype)
        parts.append(_weighted_sum(q, k, identity.expand(*v.shape[:3], -1), mask, sinks, options).transpose(1, 2))
    return torch.cat(parts, 3)[..., : k.shape[2]].contiguous()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _skips_empty_masks(file: str) -> bool:
    """A bidirectional mask is None if all keys are visible, even for layers that claim to be causal or windowed."""
    names = getattr(sys.modules.get(file), "__dict__", ())
    return any(name in names for name in _BIDIRECTIONAL)


def _window(size: Any, pairs: tuple[int, ...]) -> Any:
    """As transformers gives it to FlashAttention: the last query is level with the last key, and -1 is no bound."""
    q_len, kv_len = pairs[2:]
    left, right = size if isinstance(size, tuple) else (size - 1, size - 1)
    left, right = kv_len if left < 0 else left, q_len if right < 0 else right
    if left >= kv_len - 1 and right >= q_len - 1:
        return None
    return zl.masks.window(left - (kv_len - q_len), right + (kv_len - q_len))


def _packed(mask: Any, given: Any, pairs: tuple[int, ...], within: Callable[..., Any], *arguments: Any) -> Any:
    """The mask within each sequence, and whether their bounds fit. The layers of a step share its plan."""
    is_shared = not _arrays.is_traced_by_torch() and holds_plan(given, pairs)
    identity = [within, *map(_identity, arguments)] if is_shared else None
    if is_shared and given.packed is not None and given.packed[0] == identity:
        return given.packed[1]
    visible, fits = within(pairs, *arguments)
    mask = _both(mask, visible)
    if is_shared:
        mask = mask if visible is None else zl.plan(mask, pairs[2], pairs[3], pairs[0])
        given.packed = identity, (mask, fits), arguments  # holding them keeps their ids from being reused
    return mask, fits


def _identity(argument: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    if argument.is_cpu:
        return argument.dtype, argument.tolist()
    return id(argument), None if argument.is_inference() else argument._version


def _selected(indices: Any, pairs: tuple[int, ...]) -> Any:
    """Sparse attention lists each query's keys as `[B, Sq, k]` or `[B, H, Sq, k]`. Other numbers are unused."""
    kv_len, indices = pairs[3], indices[:, None] if indices.ndim == 3 else indices
    places = torch.where((indices >= 0) & (indices < kv_len), indices.long(), kv_len)
    selected = torch.zeros((*indices.shape[:-1], kv_len + 1), dtype=torch.bool, device=indices.device)
    return _sdpa.over_pairs(selected.scatter(-1, places, True)[..., :kv_len], f"{OP} the mask of `indices`", pairs)


def _both(mask: Any, other: Any) -> Any:
    if mask is None or other is None:
        return other if mask is None else mask
    return masking.as_mask(mask) & masking.as_mask(other)
