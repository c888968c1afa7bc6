"""Attention as a node of PyTorch's autograd graph."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from zellige import _arrays, _core, _tracing
from zellige._torch import TORCH


class _Captures:
    """Views the arrays that a call reads so that its backward pass will see the same values.

    Autograd notices a tensor that was changed in between. Nothing would notice for a NumPy array, so that is copied.
    """

    def __init__(self) -> None:
        self.tensors: list[tuple[torch.Tensor, _core.Array]] = []
        self._views: dict[int, tuple[Any, _core.Array]] = {}
        self._places: set[int] = set()

    def view(self, array: Any, what: str) -> _core.Array:
        if id(array) not in self._views:
            self._views[id(array)] = array, self._first_view(array, what)
        return self._views[id(array)][1]

    def _first_view(self, array: Any, what: str) -> _core.Array:
        view = _arrays.view(array, what)
        if isinstance(array, np.ndarray):
            return _arrays.view(_arrays.snapshot(array), what)
        if _arrays.is_jax(array):
            return view  # it never changes
        # The core takes tensors in one place for one table, but `t` and `t.detach()` must not share a gradient.
        if array.data_ptr() in self._places or array.is_inference():
            array = array.clone()
            view = TORCH.view(array, what)
        self._places.add(array.data_ptr())
        self.tensors.append((array, view))
        return view


@dataclasses.dataclass
class _Call:
    shape: Sequence[int]
    options: _core.Options
    has_score: bool
    sinks: _core.Array | None
    captures: list[_core.Array]


def _views(*tensors: torch.Tensor | None) -> list[Any]:
    return [None if tensor is None else TORCH.view(tensor, "[attention] a saved tensor") for tensor in tensors]


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: _Call, q: Any, k: Any, v: Any, *captured: Any) -> tuple[Any, Any]:
        out, lse = q.new_empty(call.shape), TORCH.empty(q, call.shape[:-1], float32=True)
        remainder = torch.empty_like(lse) if call.has_score else None
        _core.attention_into(*_views(out, lse, remainder, q, k, v), call.options)  # type: ignore[call-arg]
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, remainder, q, k, v, *captured)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any) -> tuple[Any, ...]:
        return None, *_Backward.apply(ctx.call, ctx.needs_input_grad[4:], d_out, d_lse, *ctx.saved_tensors)


class _Backward(torch.autograd.Function):  # type: ignore[misc]
    """A node of its own, so that a second derivative through any of its inputs is refused, never taken for zero."""

    @staticmethod
    def forward(ctx: Any, call: _Call, wanted: Sequence[bool], d_out: Any, d_lse: Any, *saved: Any) -> tuple[Any, ...]:
        out, lse, remainder, q, k, v, *captured = saved
        # The gradient of a sum has strides of 0, which would cost a compile and, on a GPU, the fast loads.
        d_out = torch.zeros_like(out) if d_out is None else d_out if d_out.stride(-1) == 1 else d_out.contiguous()
        gradients = [x.new_empty(x.shape) for x in (q, k, v)]
        d_sinks, tables, others = None, [], []
        for tensor, view, is_wanted in zip(captured, call.captures, wanted, strict=True):
            parts = []
            if is_wanted and view is call.sinks:
                parts.append(d_sinks := tensor.new_empty(tensor.shape))
            if is_wanted and call.options.score_reads(view):
                parts.append(TORCH.empty(q, tensor.shape, float32=True))
                tables.append((view, TORCH.view(parts[-1], "a gradient")))
            others.append(parts)

        inputs = _views(q, k, v)
        if stream := _arrays.stream_of(inputs[0]):
            call.options.stream = stream
        _core.attention_backward_into(
            _views(*gradients, d_sinks), tables, _views(d_out, d_lse), _views(out, lse, remainder), inputs, call.options
        )
        for tensor, parts in zip(captured, others, strict=True):
            gradients.append(sum(parts[1:], parts[0]).to(tensor) if parts else None)
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise NotImplementedError("[attention] zellige has no second derivatives")


def attention(
    q: Any,
    k: Any,
    v: Any,
    sinks: Any,
    shape: Sequence[int],
    options: _core.Options,
    fill_options: Callable[[], None],
    has_score: bool,
) -> Any:
    """`(out, lse)`, differentiable in q, k, v, the sinks and the tensors that the score function reads."""
    captures = _Captures()
    with _tracing.viewing(captures.view):
        fill_options()
    _core.evaluate_host_masks(*_views(q, k, v), options)  # type: ignore[call-arg]
    sinks_view = None if sinks is None else captures.view(sinks, "[attention] sinks")
    call = _Call(shape, options, has_score, sinks_view, [view for _, view in captures.tensors])
    return _Attention.apply(call, q, k, v, *(tensor for tensor, _ in captures.tensors))
