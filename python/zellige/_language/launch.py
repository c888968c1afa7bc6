"""Values that are known at launch: sizes, number arguments, and arithmetic on them.

Each has a formula beside its IR. The formulas give the shapes of the results, and tell whether a trace serves a call.
They are plain Python arithmetic, so that torch.compile's symbolic sizes pass through.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from zellige._language.trace import Formula

Table = dict[str, Callable[..., Any]]  # by the op's name


@dataclasses.dataclass(slots=True)
class Known:
    formula: Formula
    axis: str | None = None  # such as "x.shape[0]", if it is just that
    pinned: int | None = None


class PinnedSize(int):
    """What `zl.static` makes of an argument's size. It remembers whose it is, so that it is still checked."""

    axis: str


def _divide(a: Any, b: Any) -> Any:
    return a / b if b != 0 else a * math.copysign(math.inf, b)


def _floor_divide(a: Any, b: Any) -> Any:
    return a // b if b != 0 else 0


def _remainder(a: Any, b: Any) -> Any:
    return a % b if b != 0 else 0


_ON_ANY: Table = {
    "absolute": abs, "add": operator.add, "divide": _divide, "equal": operator.eq, "greater": operator.gt,
    "greater_equal": operator.ge, "less": operator.lt, "less_equal": operator.le, "multiply": operator.mul,
    "negative": operator.neg, "not_equal": operator.ne, "subtract": operator.sub,
    "where": lambda condition, a, b: a if condition else b,
}  # fmt: skip
_ON_INTEGERS: Table = _ON_ANY | {
    "bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor,
    "floor_divide": _floor_divide, "maximum": max, "minimum": min, "power": pow, "remainder": _remainder,
    "left_shift": lambda a, b: a << b if 0 <= b < 64 else 0, "right_shift": lambda a, b: a >> (b if b >= 0 else 64),
}  # fmt: skip
_ON_BOOLS: Table = {
    name: _ON_INTEGERS[name] for name in _ON_INTEGERS if name.startswith("bitwise") or "equal" in name
} | {
    "bool": lambda x: x != 0,
    "greater": operator.gt,
    "less": operator.lt,
    "invert": lambda x: x ^ True,
    "where": _ON_ANY["where"],
}
_BY_RESULT: dict[str, Table] = {
    "bool": _ON_BOOLS,
    "int64": _ON_INTEGERS,
    "float64": _ON_ANY,
}


def constant(number: Any) -> Formula:
    return lambda _: number


def derive(op: str, dtype: str, operands: Sequence[Formula]) -> Known | None:
    """None unless Python's arithmetic gives what the kernel's does."""
    function = _BY_RESULT.get(dtype, {}).get(op)
    if function is None:
        return None
    if dtype == "bool":  # PyTorch's symbolic bools differ from every number, so they must not travel on
        return Known(lambda arguments: bool(function(*[operand(arguments) for operand in operands])))
    if len(operands) == 2:
        a, b = operands
        return Known(lambda arguments: function(a(arguments), b(arguments)))
    return Known(lambda arguments: function(*(operand(arguments) for operand in operands)))
