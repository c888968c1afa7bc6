"""Float masks that hide keys with a very low number, such as `finfo.min`, in place of `-inf`.

Such a key is not hidden: a NaN in it shows, and a row of nothing else attends to all its keys. But where bounds on the
data prove that its weight is exactly zero, attention may skip it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from zellige import _arrays

_LEAST_DEPTH = 1024.0  # a quarter of it is well past where float32's exp gives zero
_LARGEST_PRODUCT = 1e30  # below it nothing overflows
_FEWEST_QUERIES, _FEWEST_KEYS = 128, 256  # with fewer, reading the data once more costs what skipping could save


def lowest_of(bias: Any, q: Any, k: Any) -> float:
    """The bias's least entry, if that can be seen now and might be worth acting on. Otherwise 0."""
    is_known = not _arrays.is_traced_by_torch() and all(type(x) is torch.Tensor and x.is_cpu for x in (bias, q, k))
    if not is_known or bias.requires_grad or q.shape[2] < _FEWEST_QUERIES or k.shape[2] < _FEWEST_KEYS:
        return 0
    lowest = float(bias.amin()) if bias.numel() and q.numel() else 0
    return lowest if lowest <= -_LEAST_DEPTH else 0


def weighty_keys(bias: Any, q: Any, k: Any, v: Any, scale: float | None) -> Any:
    """False where a key's weight must be zero. None if the data allows no proof."""
    gain = q.shape[3] ** -0.5 if scale is None else abs(scale)
    products = _longest_row(q) * _longest_row(k)
    if not (products * max(gain, 1) < _LARGEST_PRODUCT and _longest_row(v) < _LARGEST_PRODUCT):
        return None
    # No score passes an eighth of the depth, so those at that depth trail one at half of it by a quarter or more.
    depth = _LEAST_DEPTH + 8 * gain * products
    top = bias.amax(3, keepdim=True).double()
    floors = torch.where((top >= -depth / 2) & (top < _LARGEST_PRODUCT), -depth, -math.inf)
    return (bias <= floors.to(bias.dtype)).logical_not_()


def guarded(out: Any, in_full: Callable[..., Any], *qkv: Any) -> Any:
    """`out`, whose gradients are those of `in_full(*qkv)`, which skips nothing."""
    return _Guard.apply(out, in_full, *qkv) if out.requires_grad else out


def _longest_row(x: Any) -> float:
    return float(torch.linalg.vector_norm(x.detach(), dim=3, dtype=torch.float32).amax()) if x.numel() else 0


class _Guard(torch.autograd.Function):  # type: ignore[misc]
    """A weight of zero does not stop a cotangent that is not finite."""

    @staticmethod
    def forward(ctx: Any, out: Any, in_full: Callable[..., Any], *qkv: Any) -> Any:
        ctx.in_full = in_full
        ctx.save_for_backward(*qkv)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> tuple[Any, ...]:
        qkv = ctx.saved_tensors
        is_batched = torch._C._functorch.is_legacy_batchedtensor(cotangent) or _arrays.is_traced_by_torch()
        if not is_batched and _longest_row(cotangent) * _longest_row(qkv[2]) < _LARGEST_PRODUCT:
            return cotangent, None, None, None, None
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in qkv]
            return torch.zeros_like(cotangent), None, *torch.autograd.grad(ctx.in_full(*leaves), leaves, cotangent)
