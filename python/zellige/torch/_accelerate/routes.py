"""PyTorch's functions, with their own signatures. Each calls zellige where that is safe and pays, and else PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import functional

from zellige import _ops
from zellige._ops import grouped, layers
from zellige._ops import linear as norms
from zellige.torch import _sdpa
from zellige.torch._accelerate.speed import pytorch_wins
from zellige.torch._library import ORDINARY, is_tracing, narrowed

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Below these, the call itself costs more than zellige saves.
FEWEST_PRODUCTS, FEWEST_ELEMENTS = 1 << 16, 1 << 14
FEW_ROWS = 16  # up to which memory is the limit, whatever the instructions
WIDEST_HEAD = 512


def is_plain_call() -> bool:
    """Tracers, transforms and forward mode get PyTorch's own ops, for which they have rules."""
    return not (torch.compiler.is_compiling() or is_tracing() or forward_ad._current_level >= 0)


def are_plain(first: Any, *others: Any) -> bool:
    """Dense tensors on the CPU, of one of the three dtypes. Any but the first may be None."""
    for x in (first, *others):
        if type(x) in ORDINARY:
            if x.dtype is not first.dtype or not x.is_cpu or x.layout is not torch.strided or x.is_nested:
                return False
        elif x is not None or x is first:
            return False
    return first.dtype in DTYPES and first.ndim <= 8


def _autocast(*tensors: Any) -> tuple[Any, ...]:
    return tuple(narrowed(x) if type(x) in ORDINARY and x.is_cpu else x for x in tensors)


def _takes_linear(x: Any, weight: Any, bias: Any) -> bool:
    if not are_plain(x, weight, bias) or weight.ndim != 2 or not x.ndim or x.shape[-1] != weight.shape[1]:
        return False
    if (bias is not None and bias.shape != weight.shape[:1]) or x.numel() * len(weight) < FEWEST_PRODUCTS:
        return False
    return x.numel() <= FEW_ROWS * x.shape[-1] or not pytorch_wins("linear", x.dtype)


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    is_compiled = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    if is_compiled or is_plain_call():
        given = input, weight, bias
        if torch.is_autocast_enabled("cpu") and type(input) in ORDINARY and input.shape[:-1].numel() > FEW_ROWS:
            given = _autocast(*given)  # for few rows PyTorch wins, since it keeps the narrowed weights
        if _takes_linear(*given):
            return layers.linear(*given) if is_compiled else _ops.call(layers.LINEAR, *given)[0]
    return functional.linear(input, weight, bias)


def addmm(*arguments: Any, **options: Any) -> Any:
    if len(arguments) == 3 and not options and all(type(x) in ORDINARY for x in arguments):
        bias, x, weight = arguments
        if x.ndim == weight.ndim == 2 and bias.shape == weight.shape[1:] and weight.layout is torch.strided:
            return linear(x, weight.T, bias)
    return torch.addmm(*arguments, **options)


def _takes_groups(x: Any, weights: Any, ends: Any) -> bool:
    """Rows in groups, by a matrix for each group."""
    if weights is None or not are_plain(x, weights) or x.ndim != 2 or weights.ndim != 3:
        return False
    if type(ends) not in ORDINARY or not ends.is_cpu or ends.dtype is not torch.int32:
        return False
    if (*ends.shape, x.shape[1]) != weights.shape[:2] or x.numel() * weights.shape[2] < FEWEST_PRODUCTS:
        return False
    return len(x) <= FEW_ROWS * len(ends) or not pytorch_wins("linear", x.dtype)


def grouped_mm(input: Any, mat2: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """`torch._grouped_mm`, which `functional.grouped_mm` calls."""
    if is_plain_call() and bias is None and _takes_groups(input, mat2, offs) and out_dtype in (None, input.dtype):
        sizes = offs.diff(prepend=offs.new_zeros(1))
        return _ops.call(grouped.WITHOUT_AUTOCAST, input, mat2, sizes)[0]
    return torch._grouped_mm(input, mat2, offs, bias, out_dtype)


def _functional_grouped_mm(mat_a: Any, mat_b: Any, *, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    return grouped_mm(mat_a, mat_b, offs, bias, out_dtype)


def takes_norm(x: Any, weight: Any, bias: Any = None) -> bool:
    if not is_plain_call() or not are_plain(x, weight, bias) or not x.ndim or not x.numel():
        return False
    return (weight is None or weight.shape == x.shape[-1:]) and (bias is None or bias.shape == x.shape[-1:])


def in_memory_order(x: Any, along_rows: Callable[[Any], Any]) -> Any:
    """So that the result's axes lie as those of `x` do, as after elementwise ops. None if its rows are not dense."""
    if x.is_contiguous():
        return along_rows(x)
    if x.stride(-1) != 1:
        return None
    order = [*sorted(range(x.ndim - 1), key=lambda axis: -x.stride(axis)), x.ndim - 1]
    return along_rows(x.permute(order)).permute([order.index(axis) for axis in range(x.ndim)])


def layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    is_large = takes_norm(input, weight, bias) and input.numel() >= FEWEST_ELEMENTS
    if is_large and normalized_shape in (input.shape[-1:], [input.shape[-1]]):
        return norms.layer_norm(input, weight, bias, eps)
    return functional.layer_norm(input, normalized_shape, weight, bias, eps)


def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    if takes_norm(input, weight) and normalized_shape in (input.shape[-1:], [input.shape[-1]]) and eps is not None:
        result = in_memory_order(input, lambda rows: norms.rms_norm(rows, weight, eps))
        if result is not None:
            return result
    return functional.rms_norm(input, normalized_shape, weight, eps)


def _takes_attention(q: Any, k: Any, v: Any, mask: Any, is_causal: Any) -> bool:
    if not are_plain(q, k, v) or k is None or v is None or not 3 <= q.ndim == k.ndim == v.ndim <= 5:
        return False
    if not q.numel() or not v.numel() or max(q.shape[-1], v.shape[-1]) > WIDEST_HEAD:
        return False
    if mask is not None:
        is_dense = type(mask) in ORDINARY and mask.is_cpu and mask.layout is torch.strided and not mask.is_nested
        if is_causal or not is_dense or mask.dtype not in (torch.bool, torch.float32, q.dtype):
            return False
    return q.shape[-2] <= FEW_ROWS or not pytorch_wins("attention", q.dtype)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    attend: Callable[..., Any] = functional.scaled_dot_product_attention
    if is_plain_call() and 0 <= dropout_p < 1:
        if torch.is_autocast_enabled("cpu"):
            query, key, value, attn_mask = _autocast(query, key, value, attn_mask)
        if _takes_attention(query, key, value, attn_mask, is_causal):
            attend = _sdpa.scaled_dot_product_attention
    return attend(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


# Each with its name for the report.
ROUTES: dict[Any, tuple[Callable[..., Any], str]] = {
    functional.linear: (linear, "linear"),
    torch.addmm: (addmm, "linear"),
    torch._grouped_mm: (grouped_mm, "experts"),
    functional.grouped_mm: (_functional_grouped_mm, "experts"),
    functional.layer_norm: (layer_norm, "layer norm"),
    functional.rms_norm: (rms_norm, "RMS norm"),
    functional.scaled_dot_product_attention: (scaled_dot_product_attention, "attention"),
    torch.backends.mha.get_fastpath_enabled: (lambda: False, "its parts in place of PyTorch's fused path"),
}
