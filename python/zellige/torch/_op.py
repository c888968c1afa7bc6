"""Ops on PyTorch tensors: called directly while nothing traces, and through the dispatcher otherwise."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from zellige import _arrays, _core, _ops
from zellige.torch._dispatch import dispatch
from zellige.torch._library import DTYPES, ORDINARY, TORCH, is_tracing, narrowed
from zellige.torch._run import Node, allocate, needs_gradient, record, run, run_directly

R = TypeVar("R")


def call(op: _ops.Op, arguments: Sequence[Any], places: Sequence[int]) -> list[Any]:
    if op.autocast and torch._C._is_any_autocast_enabled():
        arguments = [narrowed(x) if n in op.autocast and n in places else x for n, x in enumerate(arguments)]
    for number in places:
        # As in PyTorch's own ops, a tensor of no axes on the host may join those on a GPU.
        if not arguments[number].ndim and arguments[number].is_cpu and number not in op.written:
            device = next((arguments[n].device for n in places if not arguments[n].is_cpu), "cpu")
            arguments = _ops.with_arrays(arguments, [number], [arguments[number].to(device)])
    for number in places:
        if arguments[number].requires_grad and not op.has_slope_in(number):
            arguments = _ops.with_arrays(arguments, [number], [arguments[number].detach()])
    differentiates = needs_gradient(op, arguments, places)
    if _is_watched(arguments, places):
        results = _ops.without_residuals(op, dispatch(op, arguments, places))
    elif differentiates:
        results = _ops.without_residuals(op, Node.apply(op, places, run_directly, *arguments))
    else:
        types = _ops.without_residuals(op, _ops.result_types(op, TORCH, arguments, places))
        results = allocate(types, arguments[places[0]])
        run(op, results, arguments, places)
    return results + [arguments[number] for number in op.written] if op.written else results


_direct = _core.DirectCall(ORDINARY, DTYPES, _ops.Type, allocate, record)


def _call_directly(op: _ops.Op, arguments: tuple[Any, ...]) -> list[Any] | None:
    if is_tracing() or forward_ad._current_level >= 0 or _arrays.IS_REHEARSAL:
        return None
    if torch._C._is_any_autocast_enabled() and op.autocast:
        return None
    results = _direct(op, arguments, torch.is_grad_enabled())
    for number in op.written if results else ():
        torch.autograd.graph.increment_version(arguments[number])
    return results


_ops.direct_calls.update(dict.fromkeys(ORDINARY, _call_directly))


def _is_watched(arguments: Sequence[Any], places: Sequence[int]) -> bool:
    """Whether a tracer, a transform, a mode or a kind of tensor needs to see the call in PyTorch's dispatcher."""
    if is_tracing():
        return True
    for number in places:
        if type(arguments[number]) not in ORDINARY:
            return True
    return bool(arguments[places[0]].is_meta)


def call_unseen(function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    from zellige.torch import _dynamo  # which imports all of Dynamo

    return _dynamo.call_unseen(function, args, kwargs)
