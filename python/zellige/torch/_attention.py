"""Attention while PyTorch traces or transforms it. Its functions are recorded, and cross Dynamo's graph as text."""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

from zellige import _ops
from zellige._ops.attention_op import Attention, VarlenAttention
from zellige._ops.functions import Recorded
from zellige.torch import _mask, _program


def attend_in_graph(
    flags: tuple[bool, ...],
    mask: Any,
    score: Callable[..., Any] | None,
    arguments: Sequence[Any],
    bounds: Sequence[Any] = (),
) -> list[Any]:
    """Dynamo reads this. A call on packed sequences has their `bounds`."""
    operands = _program.Operands()
    program = None if score is None else _program.record("score", score, _program.SCORE_ARGUMENTS, operands)
    tables = tuple(range(len(operands.values)))
    tree = None if mask is None else _mask.record(mask, operands)
    return _attend(repr((bool(bounds), tree, program, tables, *flags)), *arguments, *operands.values, *bounds)


@functools.cache
def _op_of(text: str) -> Attention:
    is_packed, mask, score, tables, *flags = ast.literal_eval(text)
    kind = VarlenAttention if is_packed else Attention
    return kind(None if mask is None and score is None else Recorded(mask, score, tables), *flags)


@_ops.entry
def _attend(text: str, *arguments: Any) -> list[Any]:
    return _ops.call(_op_of(text), *arguments)
