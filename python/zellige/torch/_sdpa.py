"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

import zellige as zl
from zellige import _arrays
from zellige.torch import _low_bias

_OP = "[scaled_dot_product_attention]"
CAUSAL = zl.masks.causal()


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`. A query that sees no key gives 0.

    Args:
        query: `[..., Hq, Sq, D]`. The axes before the last two broadcast among query, key and value, and are optional.
        key: `[..., Hk, Sk, D]`.
        value: `[..., Hv, Sk, Dv]`.
        attn_mask: Broadcasts to `[..., Hq, Sq, Sk]`. A bool mask selects, and a float mask is added to the scaled
            scores. `causal_lower_right` and `causal_upper_left` of `torch.nn.attention.bias` are never made dense.
        dropout_p: The share of weights that are dropped, whether or not the caller is training.
        is_causal: Hides the keys with `j > i`, besides those that `attn_mask` hides.
        scale: `D ** -0.5` by default.
        enable_gqa: Lets `Hk` and `Hv` be divisors of `Hq`.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _require_tensor(tensor, name)
        if tensor.ndim < 2:
            raise ValueError(f"{_OP} {name} has shape {tuple(tensor.shape)}, but needs the axes [..., length, size]")
    q, k, v, leading = broadcast_inputs(query, key, value, enable_gqa)
    q_len, kv_len = q.shape[2], k.shape[2]

    mask: Any = CAUSAL if is_causal else None
    options: dict[str, Any] = {"scale": as_number(scale, _OP), "dropout": dropout_p}
    bias = None
    if attn_mask is not None and (offset := _causal_offset(attn_mask, q_len, kv_len)) is not None:
        mask, options["q_offset"] = CAUSAL, min(offset, 0) if is_causal else offset
    elif attn_mask is not None:
        given = over_pairs(attn_mask, f"{_OP} attn_mask", (*leading, q_len, kv_len))
        mask, bias = (_both(mask, given), None) if given.dtype == torch.bool else (mask, given)

    out = attend_in_order(q, k, v, mask, **options) if bias is None else _attend_with_bias(q, k, v, mask, bias, options)
    return out if len(leading) == 2 else out.reshape(*leading, q_len, v.shape[3])


def _attend_with_bias(q: Any, k: Any, v: Any, mask: Any, bias: Any, options: dict[str, Any]) -> Any:
    # Looking for blocks to skip reads the whole bias once more, which pays if the heads share it.
    if bias.shape[1] >= q.shape[1]:
        return attend_in_order(q, k, v, mask, score=adding(bias), **options)
    lowest = _low_bias.lowest_of(bias, q, k) if mask is None and not options["dropout"] else 0
    visible = None if -math.inf < lowest < 0 else ~bias.isneginf()
    if visible is not None and only_hides(bias, visible):
        return attend_in_order(q, k, v, _both(mask, visible), **options)

    def in_full(q: Any, k: Any, v: Any) -> Any:
        return attend_in_order(q, k, v, _both(mask, visible), score=adding(bias), **options)

    if lowest == 0 or (weighty := _low_bias.weighty_keys(bias, q, k, v, options["scale"])) is None:
        return in_full(q, k, v)
    score = None if only_hides(bias, weighty) else adding(bias)
    return _low_bias.guarded(attend_in_order(q, k, v, weighty, score=score, **options), in_full, q, k, v)


def _both(mask: Any, other: Any) -> Any:
    return other if mask is None else mask if other is None else mask & other


def attend_in_order(q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
    """`zl.attention`, with its result's axes in the same order in memory as those of `q`."""
    order = None if q.is_contiguous() else _memory_order(q)
    if order is None or order == [0, 1, 2, 3]:
        return zl.attention(q, k, v, mask, **options)
    is_bshd = order == [0, 2, 1, 3]  # which needs no copy
    if is_bshd:
        q, k, v, options["layout"] = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), "bshd"
    results = zl.attention(q, k, v, mask, **options)
    out, lse = results if options.get("return_lse") else (results, None)
    out = (out if is_bshd else out.permute(order).contiguous()).permute([order.index(axis) for axis in range(4)])
    return out if lse is None else (out, lse.transpose(1, 2).contiguous() if is_bshd else lse)


def _memory_order(x: Any) -> list[int]:
    """The axes, outermost first. One of size 1, or one that is expanded, stays in its place."""
    moving = [axis for axis in range(4) if x.shape[axis] > 1 and x.stride(axis) > 0]
    order = [0, 1, 2, 3]
    for axis in moving:
        outer = [a for a in moving if x.stride(a) > x.stride(axis) or (a < axis and x.stride(a) == x.stride(axis))]
        order[moving[len(outer)]] = axis
    return order


def as_number(scale: Any, op: str) -> Any:
    if not isinstance(scale, torch.Tensor):
        return scale
    if scale.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{op} scale would get no gradient; multiply the query by it, and pass scale=1")
    return scale.item()


def broadcast_inputs(q: Any, k: Any, v: Any, grouped: bool) -> tuple[Any, Any, Any, tuple[int, ...]]:
    """q, k and v as `zl.attention` takes them, and the result's axes before its last two."""
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if len(q_shape) == len(k_shape) == len(v_shape) == 4:
        batch, heads, kv_heads = q_shape[0], q_shape[1], k_shape[1]
        if batch == k_shape[0] == v_shape[0] and kv_heads == v_shape[1] and (grouped or heads == kv_heads):
            return q, k, v, (batch, heads)

    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (x[(None,) * (max(rank, 4) - x.ndim)] for x in (q, k, v))
    heads, k_heads, v_heads = (x.shape[-3] for x in (q, k, v))
    is_grouped = grouped and all(count and heads % count == 0 for count in (k_heads, v_heads))
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        if is_grouped:
            kv_heads = math.lcm(k_heads, v_heads)
            k, v = (
                x if x.shape[-3] in (1, kv_heads) else x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (k, v)
            )
        else:
            (kv_heads,) = torch.broadcast_shapes((k_heads,), (v_heads,))
            (heads,) = torch.broadcast_shapes((heads,), (kv_heads,))
    except RuntimeError:
        raise ValueError(
            f"{_OP} query {tuple(q_shape)}, key {tuple(k_shape)} and value {tuple(v_shape)} do not broadcast before "
            "their last two axes; with enable_gqa=True, the heads of key and value need only divide those of query"
        ) from None
    q, k, v = _one_batch_axis(q, batch, heads), _one_batch_axis(k, batch, kv_heads), _one_batch_axis(v, batch, kv_heads)
    return q, k, v, (*batch, heads)[max(4 - rank, 0) :]


def over_pairs(values: Any, what: str, pairs: Sequence[int]) -> Any:
    """A mask or a bias that broadcasts to `pairs`, as one that broadcasts to `[B, Hq, Sq, Sk]`."""
    if not isinstance(values, torch.Tensor):
        raise TypeError(f"{what} must be a tensor, but is a {type(values).__name__}")
    if values.dtype != torch.bool and not values.is_floating_point():
        raise TypeError(f"{what} is {values.dtype}; make it bool to select keys, or float to add it to the scores")
    sizes = zip(values.shape[::-1], pairs[::-1], strict=False)
    if values.ndim > len(pairs) or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(f"{what} has shape {tuple(values.shape)}, which does not broadcast to {tuple(pairs)}")
    if values.ndim == len(pairs) == 4:
        return values
    values = values[(None,) * (max(len(pairs), 4) - values.ndim)]
    is_shared = math.prod(values.shape[:-3]) == 1
    return _one_batch_axis(values, values.shape[:-3] if is_shared else pairs[:-3], values.shape[-3])


def only_hides(bias: Any, visible: Any) -> bool:
    """Whether a bias is known to be 0 wherever it leaves a key visible. Adding it would nearly double a CPU's work."""
    if _arrays.is_traced_by_torch() or type(bias) is not torch.Tensor or not bias.is_cpu or bias.requires_grad:
        return False
    return not (bias.bool() & visible).count_nonzero()


def adding(*biases: Any) -> Callable[..., Any]:
    """The score function that adds what `over_pairs` gave. No bias is expanded, so neither is its gradient."""

    def score(s: Any, *positions: Any) -> Any:
        for bias in biases:
            s = s + bias[tuple(0 if size == 1 else at for size, at in zip(bias.shape, positions, strict=True))].float()
        return s

    return score


def _one_batch_axis(x: Any, batch: Sequence[int], heads: int) -> Any:
    return x.expand(*batch, heads, -1, -1).reshape(math.prod(batch), heads, *x.shape[-2:])


def _require_tensor(value: Any, name: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{_OP} {name} must be a tensor, but is a {type(value).__name__}")
    if value.is_nested:
        raise TypeError(f"{_OP} {name} is nested; pack its sequences into one, and give zl.attention `segment_ids`")


def _causal_offset(mask: Any, q_len: int, kv_len: int) -> int | None:
    """How far right of the diagonal a `CausalBias` sees, or None for any other mask."""
    module = sys.modules.get("torch.nn.attention.bias")  # importing it would import Dynamo, which takes seconds
    if module is None or not isinstance(mask, module.CausalBias):
        return None
    if (mask.seq_len_q, mask.seq_len_kv) != (q_len, kv_len):
        raise ValueError(
            f"{_OP} attn_mask is for {mask.seq_len_q} queries and {mask.seq_len_kv} keys, not {q_len} and {kv_len}"
        )
    return kv_len - q_len if mask.variant == module.CausalVariant.LOWER_RIGHT else 0
