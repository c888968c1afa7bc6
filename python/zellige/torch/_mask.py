"""Records any mask as a tree of plain data over tensors and numbers, which a graph can hold."""

import functools
from typing import Any

import torch

from zellige import _core
from zellige._ops import masking, planning, sorting
from zellige._ops.functions import OPERATORS, Tree, lower, replayed
from zellige.torch import _program
from zellige.torch._library import as_tensor
from zellige.torch._program import Operands


def shortcut(is_safe: Any, simple: Any, mask: masking.Mask) -> masking.Mask:
    """The mask. A run that finds `is_safe` true on the host takes the simple one, which then equals it."""
    return masking.Mask((shortcut, (is_safe, simple, mask)), mask._lower, mask)


def record(mask: Any, operands: Operands) -> Tree:
    if isinstance(mask, RecordedPlan):
        places = tuple([operands.add(value) for value in mask._values])
        return "planned", mask._tree, places, tuple([operands.add(size) for size in mask._sizes]), mask._keys
    if isinstance(mask, planning.Plan):
        if mask._template.ticket is None:
            raise TypeError("[attention] the plan reads JAX arrays, which cannot join PyTorch tensors")
        if torch.compiler.is_exporting():
            from zellige.torch import _dynamo

            if _dynamo.is_exporting():
                return "stored", _dynamo.stored_plan(mask._template.name)
        ticket = torch.as_tensor(mask._template.ticket)
        operands.add(ticket)
        return "ticket", operands.add(ticket.shape[0])
    if isinstance(mask, torch.Tensor):
        return "dense_mask", operands.add(mask)
    maker, arguments = masking.as_mask(mask)._recipe
    if maker.__name__ in OPERATORS:
        return maker.__name__, *[record(argument, operands) for argument in arguments]
    if maker is shortcut:
        return "shortcut", record(arguments[1], operands), record(arguments[2], operands), operands.add(arguments[0])
    if maker is masking.as_mask and callable(arguments[0]):
        return "function", _program.record("mask", arguments[0], _program.MASK_ARGUMENTS, operands)
    flat = [part for x in arguments for part in (x if type(x) is tuple else (x,))]  # the two sizes of `blocks`
    values = [x if isinstance(x, int | torch.SymInt) else as_tensor(x, "the mask") for x in flat]
    return "dense_mask" if maker is masking.as_mask else maker.__name__, *[operands.add(value) for value in values]


class RecordedPlan(planning.Plan):
    """A plan made while PyTorch traces, when its tensors have no values. In a graph, each call plans for itself."""

    def __init__(self, mask: Any, sizes: planning.Sizes, keys: tuple[sorting.Key, ...] | None) -> None:
        operands = Operands()
        self._tree = record(_everything if mask is None else mask, operands)
        arguments = _program.MASK_ARGUMENTS[:3]
        self._keys = (
            None if keys is None else tuple([_program.record("sort_by", key, arguments, operands) for key in keys])
        )
        # A ticket's bytes are all one, and its memory is what keeps its plan.
        self._values = [
            x.detach().clone() if isinstance(x, torch.Tensor) and not _is_ticket(x) else x for x in operands.values
        ]
        self._sizes = sizes
        self._tables = ()
        self._recipe = planning.plan, sizes[:2]
        self._predicate = masking.not_callable

    def _lower(self) -> _core.Mask:
        return self._core.mask

    @functools.cached_property
    def _template(self) -> Any:  # type: ignore[override]
        keys = replayed(self._keys, self._values)
        return planning.planned(lambda: lower(self._tree, self._values, None), self._sizes, keys)._template


def _everything(b: Any, h: Any, i: Any, j: Any) -> bool:
    return True


def _is_ticket(tensor: Any) -> bool:
    return bool(tensor.dtype is torch.uint8 and tensor.stride() == (0,))
