"""Everything that may be passed as a mask, lowered to the core's one type."""

import operator
import sys
from collections.abc import Callable
from typing import Any

from zellige import _arrays, _core
from zellige._ops import host
from zellige._scalar import capturing, faults, tracing, unknowns

# The call that makes a mask, by which it is printed, copied and pickled.
Recipe = tuple[Callable[..., Any], tuple[Any, ...]]

_MOST_NESTED = 150  # printing, copying and lowering a mask recurse
_MOST_UNBALANCED = 12
_ASKS_OF_ANY_CALLEE = "InstructionTranslatorBase.call_function"  # in an older Dynamo


class Mask:
    """Says which keys each query may see.

    It combines with masks, functions and bool arrays by `&`, `|` and `~`, and can be called inside a mask function.
    """

    __array_ufunc__ = None  # makes `array & mask` ours
    _depth = 0  # of its operators
    _ops: dict[Any, Any] | None = None  # if it can never change: attention with it, by the op's other fields

    def __init__(self, recipe: Recipe, lower: Callable[[], _core.Mask], predicate: Callable[..., Any]) -> None:
        self._recipe = recipe
        self._lower = lower  # runs on each use, since what a function captures may have changed
        self._predicate = predicate

    def __call__(self, b: Any, h: Any, i: Any, j: Any) -> Any:
        return self._predicate(b, h, i, j)

    def __reduce__(self) -> Recipe:
        return self._recipe

    def __repr__(self) -> str:
        maker, arguments = self._recipe
        names = ["array" if _arrays.find_library(x) else getattr(x, "__name__", None) or repr(x) for x in arguments]
        return _SPELLINGS[maker].format(*names) if maker in _SPELLINGS else f"{maker.__name__}({', '.join(names)})"

    def __and__(self, other: Any) -> "Mask":
        return _combine(operator.and_, self, as_mask(other))

    def __or__(self, other: Any) -> "Mask":
        return _combine(operator.or_, self, as_mask(other))

    def __rand__(self, other: Any) -> "Mask":
        return as_mask(other) & self

    def __ror__(self, other: Any) -> "Mask":
        return as_mask(other) | self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Dynamo takes any operator that has a tensor on one side for the tensor's."""
        name = function.__name__.strip("_").removeprefix("bitwise_")
        if name not in ("and", "rand", "or", "ror"):
            return NotImplemented
        return _combine(operator.and_ if name.endswith("and") else operator.or_, as_mask(args[0]), as_mask(args[1]))

    def __invert__(self) -> "Mask":
        # `^ True` is "not" for a Python bool too, which `~` turns into a negative number.
        mask = Mask((operator.invert, (self,)), lambda: ~self._lower(), lambda b, h, i, j: self(b, h, i, j) ^ True)
        return _nested(mask, self._depth)

    def __bool__(self) -> bool:
        if not _arrays.is_read_by_dynamo() and sys._getframe(1).f_code.co_qualname == _ASKS_OF_ANY_CALLEE:
            return True
        raise _core.CompileError("masks do not combine with Python's `and`, `or` and `not`; write `&`, `|` and `~`")


def _nested(mask: Mask, inner_depth: int) -> Mask:
    if inner_depth >= _MOST_NESTED:
        raise ValueError(
            f"[mask] `&`, `|` and `~` may alternate at most {_MOST_NESTED} deep; a run of `&` or `|` may be longer"
        )
    mask._depth = inner_depth + 1
    return mask


def _combine(op: Callable[[Any, Any], Any], left: Mask, right: Mask) -> Mask:
    # A long run of one operator is regrouped as it grows, so that it stays shallow.
    if left._depth > max(right._depth, _MOST_UNBALANCED) and left._recipe[0] is op:
        outer, inner = left._recipe[1]
        if inner._depth < outer._depth:
            left, right = outer, _combine(op, inner, right)
    elif right._depth > max(left._depth, _MOST_UNBALANCED) and right._recipe[0] is op:
        inner, outer = right._recipe[1]
        if inner._depth < outer._depth:
            left, right = _combine(op, left, inner), outer
    mask = Mask(
        (op, (left, right)),
        lambda: op(left._lower(), right._lower()),
        lambda b, h, i, j: op(left(b, h, i, j), right(b, h, i, j)),
    )
    return _nested(mask, max(left._depth, right._depth))


def not_callable(b: Any, h: Any, i: Any, j: Any) -> Any:
    raise _core.CompileError(
        "a plan or a bool array cannot be called inside a function, nor can `blocks`; combine them with `&` or `|`"
    )


def traced(scalar: Callable[..., Any]) -> _core.Mask:
    def boolean(*positions: unknowns.Traced) -> Any:
        result = scalar(*positions)
        if type(result) is unknowns.Scalar and result.expr.dtype is _core.DType.bool:
            return result
        if result is None or isinstance(result, tuple | list | str | Mask):
            raise faults.not_boolean(repr(result))
        if (dtype := unknowns.to_expr(result).dtype.name) != "bool":
            raise faults.not_boolean(dtype)
        return result

    return _core.traced_mask(tracing.body(boolean))


def _lower_function(function: Callable[..., Any]) -> _core.Mask:
    reason: Exception
    try:
        return tracing.trace(function, tracing.POSITIONS, traced)
    except faults.UnsupportedPrimitive as error:
        reason = error
    except _core.CompileError as error:
        raise faults.blame("mask", error, function) from error
    except Exception as error:
        reason = error
    return host.lower(function, reason)


def as_mask(mask: Any) -> Mask:
    if isinstance(mask, Mask):
        return mask
    if callable(mask):
        if not _arrays.is_read_by_dynamo() and getattr(mask, "__module__", None) == "zellige.masks":
            raise TypeError(f"`{mask.__name__}` makes a mask, and is not one itself; write `{mask.__name__}(...)`")
        return Mask((as_mask, (mask,)), lambda: _lower_function(mask), mask)
    if (_arrays.is_read_by_dynamo() and hasattr(mask, "shape")) or _arrays.find_library(mask):
        return Mask((as_mask, (mask,)), lambda: _core.dense_mask(capturing.capture(mask, "the mask")), not_callable)
    raise TypeError(
        "a mask is a function of (b, h, i, j), one of zellige.masks, a bool array or a plan, "
        f"but this is a {type(mask).__name__}"
    )


_SPELLINGS: dict[Any, str] = {
    operator.and_: "({} & {})",
    operator.or_: "({} | {})",
    operator.invert: "~{}",
    as_mask: "{}",
}


def lower(mask: Any) -> _core.Mask:
    return _core.Mask() if mask is None else as_mask(mask)._lower()
