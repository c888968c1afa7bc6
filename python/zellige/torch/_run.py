"""Runs an op on real tensors, and makes it a node of the autograd graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from zellige import _arrays, _core, _ops
from zellige.torch._library import TORCH, TORCH_DTYPES, refuse_tangent

_MOST_LEVELS = 64
Runner = Callable[[_ops.Op, Sequence[Any], Sequence[int]], Sequence[Any]]


def needs_gradient(op: _ops.Op, arguments: Sequence[Any], places: Sequence[int]) -> bool:
    """Raises where a derivative would be lost."""
    if forward_ad._current_level >= 0:
        for number in places:
            refuse_tangent(arguments[number], op.label(number))
    for number in places:
        if arguments[number].requires_grad and torch.is_grad_enabled():
            if op.written:
                raise NotImplementedError(
                    f"{op.label(op.written[0])} is written in place, so the call has no gradient; "
                    "make it under torch.no_grad(), or detach its arguments"
                )
            return True
    return False


def allocate(types: Sequence[_ops.Type], like: Any) -> list[Any]:
    # PyTorch parses sizes sooner than a tuple of them.
    return [like.new_empty(*shape or [()], dtype=TORCH_DTYPES[dtype]) for shape, dtype in types]


def run(op: _ops.Op, results: Sequence[Any], arguments: Sequence[Any], places: Sequence[int]) -> None:
    views = list(op.prepare(results, arguments) if op.prepare else arguments)
    for number in places:
        views[number] = TORCH.view_primal(views[number], op.label(number))
    for number in op.written:
        if arguments[number].is_neg() or arguments[number].data_ptr() % arguments[number].element_size():
            raise ValueError(f"{op.label(number)} is written in place, but is misaligned or lazily negated; clone it")
    outputs = [TORCH.view_primal(result, "a result") for result in results]
    for output in outputs:
        _core.ask_for_huge_pages(output)
    index = views[places[0]].cuda_index
    stream = _ops.HOST if index < 0 else _core.torch_stream(index)
    if index >= 0 or _arrays.IS_REHEARSAL:
        _core.with_tf32(_arrays.allows_tf32(arguments[places[0]]), op.run, outputs, views, stream)
    else:
        op.run(outputs, views, stream)
    for number in op.written:
        torch.autograd.graph.increment_version(arguments[number])


def run_directly(op: _ops.Op, arguments: Sequence[Any], places: Sequence[int]) -> list[Any]:
    results = allocate(_ops.result_types(op, TORCH, arguments, places), arguments[places[0]])
    run(op, results, arguments, places)
    return results


def remember(
    ctx: Any,
    op: _ops.Op,
    places: Sequence[int],
    arguments: Sequence[Any],
    results: Sequence[Any],
    wanted: Sequence[bool] = (),
) -> None:
    """With `wanted`, it keeps only what those gradients need."""
    numbers = list(arguments)
    for number in places:
        numbers[number] = None
    count = len(results) - op.residuals
    types, constants = [], list(results[count:])
    for result in results[:count]:
        types.append((result.shape, dtype := result.dtype))
        if not dtype.is_floating_point:
            constants.append(result)
    ctx.remembered = op, places, numbers, types
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*constants)
    unread = op.unread_by_backward(wanted) if wanted else ()
    saved = [_of_its_type(arguments[number]) if number in unread else arguments[number] for number in places]
    ctx.save_for_backward(*saved, *_ops.kept(op, results))


def _of_its_type(tensor: Any) -> Any:
    """It holds no memory, and the tensor may then be changed in place."""
    return tensor.new_empty(()).expand(tensor.shape)


def _is_batched(tensor: Any) -> bool:
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)


def _for_each_of_a_batch(backward: Callable[..., Sequence[Any]], cotangents: Sequence[Any]) -> tuple[Any, ...]:
    """`is_grads_batched` uses PyTorch's older vmap, for which an operator of a library can have no rule."""
    batched = next(filter(_is_batched, cotangents))
    # At a level that is not its own, a tensor gains an axis of the size that is asked for.
    sizes = ((level, len(torch._remove_batch_dim(batched, level, 0, 0))) for level in range(1, _MOST_LEVELS))
    level, size = next((pair for pair in sizes if pair[1]), (1, 0))
    if size == 0:
        raise ValueError("is_grads_batched needs at least one cotangent in the batch")
    plain = [x if x is None else torch._remove_batch_dim(x, level, size, 0) for x in cotangents]
    gradients = zip(*(backward(*(x if x is None else x[n] for x in plain)) for n in range(size)), strict=True)
    return tuple(None if each[0] is None else torch._add_batch_dim(torch.stack(each), 0, level) for each in gradients)


class Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, op: _ops.Op, places: Sequence[int], runner: Runner, *arguments: Any) -> tuple[Any, ...]:
        results = runner(op, arguments, places)
        remember(ctx, op, places, arguments, results, ctx.needs_input_grad[3:])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        some = None
        for cotangent in cotangents:
            if cotangent is not None:
                some = cotangent
                if _is_batched(cotangent):
                    return _for_each_of_a_batch(functools.partial(Node.backward, ctx), cotangents)
        if some is None:
            return (None,) * len(ctx.needs_input_grad)

        op, places, numbers, types = ctx.remembered
        given = list(cotangents[: len(types)])
        for number, cotangent in enumerate(given):
            if cotangent is None:
                shape, dtype = types[number]
                given[number] = some.new_zeros(shape, dtype=dtype) if dtype.is_floating_point else None
            elif cotangent.stride()[-1:] == (0,):  # as for a sum. It would cost a compile and the fast loads
                given[number] = cotangent.contiguous()
        # The function that torch.func.vjp returns finds these still wrapped.
        saved = [x if x is None else torch._C._functorch.unwrap_if_dead(x) for x in ctx.saved_tensors]
        arguments = _ops.with_arrays(numbers, places, saved[: len(places)])
        gradients = _ops.gradients(op, arguments, saved[len(places) :], given, ctx.needs_input_grad[3:])
        for number in places:
            # A table on the host may serve a call on a GPU.
            if (gradient := gradients[number]) is not None and gradient.is_cpu != arguments[number].is_cpu:
                gradients[number] = gradient.to(arguments[number].device)
        return None, None, None, *gradients


# What `Node.apply` comes to once it has looked for torch.func's transforms and wrappers.
_apply_to_ordinary = vars(torch._C._FunctionBase)["apply"].__get__(None, Node)


def record(op: _ops.Op, arguments: Sequence[Any], places: Sequence[int], results: Sequence[Any]) -> list[Any]:
    """Makes a call on ordinary tensors, which has run, a node of the graph."""
    return _ops.without_residuals(op, _apply_to_ordinary(op, places, lambda *unused: results, *arguments))
