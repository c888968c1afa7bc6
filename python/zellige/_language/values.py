"""What scalars and tiles share: ranks, broadcasting and elementwise arithmetic.

The core has no vectors. One is held as a column, as a row, or as both where both come for free, as
from a load. Its uses take the form that lines up, and the other is dead code. So vectors seldom cost a transpose.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from zellige import _arrays, _core, _dtypes
from zellige._core import CompileError, DType, Expr, Extent
from zellige._language import launch, trace
from zellige._language.counters import Counter, Trend, trend_of
from zellige._scalar import evaluation, unknowns, vocabulary

MOST_AXES = 4
COLUMN, ROW = 0, 1  # the IR's axis along which a vector runs
COUNTING = frozenset(("add", "subtract", "negative", "floor_divide", "remainder", "left_shift", "right_shift"))
MIXING = frozenset(("bitwise_and", "bitwise_or", "bitwise_xor", "floor_divide", "remainder"))
CHOOSING = frozenset(("where", "minimum", "maximum", "clip"))

NEEDS_A_VALUE = (
    "Python needs this value now, but it is known only when the kernel runs. A `@zl.kernel` or `@zl.function` may use "
    "it in `if`, `while`, `and`, `or`, `not` and `range`. In place of `min` and `max`, write `zl.minimum` and "
    "`zl.maximum`; and in place of the `math` module, `zl.exp` and the like"
)


class Value(unknowns.Traced):
    __slots__ = ("forms", "is_guess", "known", "ndim", "place", "terms", "trend", "weak")
    sink = evaluation.Core()

    def __init__(
        self,
        expr: Expr,
        ndim: int = 0,
        known: launch.Known | None = None,
        weak: bool = False,
        trend: Trend | None = None,
    ) -> None:
        self.expr = expr
        self.ndim = ndim  # of rank 0, `expr` may be 1 x 1
        self.known = known
        self.weak = weak  # a Python float in all but name: it takes the dtype of what it meets
        self.trend = trend  # only of a Python int or bool in all but name, such as a loop's index
        self.is_guess = False  # it would be Python's own with its loops unrolled
        self.forms: dict[int, Expr] = {}  # of a vector
        self.terms: tuple[str, Sequence[Any]] | None = None  # how a scalar was computed
        self.place: Any = None  # where it was just loaded from

    @classmethod
    def vector(cls, forms: dict[int, Expr]) -> Self:
        value = cls(forms[ROW if ROW in forms else COLUMN], 1)
        value.forms = forms
        return value

    @property
    def dtype(self) -> np.dtype:
        return _dtypes.numpy_dtype(self.expr.dtype)

    @property
    def sides(self) -> tuple[int, ...]:
        """The shape, padding included."""
        if self.ndim > 1:
            return tuple(self.expr.sides or (1, 1))
        return (self.expr.rows * self.expr.cols,) if self.ndim else ()

    @property
    def core_axes(self) -> Sequence[int]:
        """Those of `expr`, for each of its own."""
        return (ROW if ROW in self.forms else COLUMN,) if self.ndim == 1 else range(self.ndim)

    def __repr__(self) -> str:
        if self.known and (state := trace.active.get()):
            return f"<{self.known.formula(state.arguments)} in this call>"
        return f"<{self.dtype} tile of shape {self.sides}>" if self.ndim else f"<traced {self.dtype}>"

    def __str__(self) -> str:
        if self.trend and (state := trace.active.get()) and state.rolling.depth:
            raise CompileError(NEEDS_A_VALUE)
        return repr(self)

    def along(self, axis: int) -> Expr:
        """As it is, unless it is a vector."""
        if self.ndim != 1:
            return self.expr
        return self.forms.get(axis) or _core.transpose(self.expr)

    def mapped(self, change: Callable[[int, Expr], Expr]) -> Self:
        """`change(axis, expr)` of each form of a vector, or of any other tile."""
        if self.ndim == 1:
            return self.vector({axis: change(axis, form) for axis, form in self.forms.items()})
        return type(self)(change(ROW, self.expr), self.ndim)

    def extents(self) -> list[Extent]:
        """How much of each axis is real."""
        return [_core.extent_of(self.expr, axis) for axis in self.core_axes]

    def with_extents(self, extents: Sequence[Extent]) -> Self:
        if self.ndim == 1:
            return self.mapped(lambda axis, form: _core.with_extent(form, axis, extents[0]))
        if self.ndim == 0:
            return self
        expr = self.expr
        for axis, extent in enumerate(extents):
            expr = _core.with_extent(expr, axis, extent)
        return type(self)(expr, self.ndim)

    @classmethod
    def combine(cls, operands: Sequence[Any], build: Callable[[list[Expr]], Expr]) -> Self:
        """`build` on operands that are lined up as NumPy would."""
        ndim = max(x.ndim if isinstance(x, Value) else 0 for x in operands)
        if ndim != 1:
            return cls(build([expr_of(x) for x in operands]), ndim)
        return cls.vector({axis: build([expr_of(x, axis) for x in operands]) for axis in shared_forms(operands)})

    @classmethod
    def record(cls, op: str | DType, operands: Sequence[Any]) -> Self:
        trace.current().mark_line()
        operands = given = [operand(x) for x in operands]
        values = [x for x in operands if isinstance(x, Value)]
        are_numbers = all(map(is_python_number, values))
        if isinstance(op, DType):
            result = cls.combine(operands, lambda exprs: _core.cast(exprs[0], op))
            are_numbers = are_numbers and op is DType.bool
        else:
            if trace.current().rolling.can_unroll and _differs_unrolled(op, operands):
                raise CompileError(NEEDS_A_VALUE)
            if are_numbers and (op in ("divide", "sqrt") or any(map(is_weak, operands))):
                operands = [_as_float64(x) for x in operands]
            else:
                operands = _as_integers(op, operands) if are_numbers else _beside_tiles(op, operands)
            apply = trace.current().integers.apply if are_numbers else _core.apply
            try:
                result = cls.combine(operands, lambda exprs: apply(op, exprs))
            except CompileError:
                broadcast([x.sides for x in values])
                raise
            if are_numbers and result.expr.dtype is DType.float32:  # such as the logarithm of an integer
                result = cls(_core.apply(op, [expr_of(_as_float64(x)) for x in operands]))
        if result.ndim == 0 and isinstance(op, str):
            result.terms = (str(op), given)
        if are_numbers:
            if all(x.known for x in values):
                name = op.name if isinstance(op, DType) else op
                result.known = launch.derive(name, result.expr.dtype.name, [formula_of(x) for x in given])
            if is_float(result):
                result.expr, result.weak = _core.cast(result.expr, DType.float64), True
            elif result.known is None:
                result.trend, result.is_guess = trend_of(op, given), all(x.is_guess for x in values)
                if falls(result):
                    trace.current().integers.note_from_end(result.expr)
        return result

    def _assume(self, kind: type) -> Any:
        if self.known is None:
            if self.ndim and kind is bool:
                raise CompileError(
                    f"a tile of shape {self.sides} is no condition; choose its elements with `zl.where`, combine it "
                    "with `&`, `|` and `~`, or reduce it with `.any()` or `.all()`"
                )
            raise CompileError(NEEDS_A_VALUE)
        if self.known.pinned is not None:
            return kind(self.known.pinned)
        if kind is bool:
            formula = self.known.formula
            return trace.current().assume(lambda arguments: formula(arguments) != 0, bool)
        if is_float(self):
            return kind(trace.current().assume(self.known.formula, float))
        self.known.pinned = trace.current().assume(self.known.formula, int)
        return kind(self.known.pinned)

    def __bool__(self) -> bool:  # type: ignore[override]
        return bool(self._assume(bool))

    def __float__(self) -> float:
        return float(self._assume(float))

    def __int__(self) -> int:
        return int(self._assume(int))

    def __index__(self) -> int:  # type: ignore[override]
        if is_float(self):
            raise CompileError("a float is used where an integer is needed; divide sizes with `//`")
        return int(self._assume(int))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CompileError("a traced value indexes a NumPy array or is made into one; pass the array as an argument")

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in vocabulary.METHODS:
                raise AttributeError(f"a tile has no attribute `{name}`")
            return functools.partial(evaluation.apply, name, self)


def operand(x: Any) -> Any:
    """A Value, or a plain number."""
    if isinstance(x, Value) or type(x) in (int, float, bool, Counter):
        return x
    if hasattr(x, "as_operand"):
        return x.as_operand()
    if isinstance(x, np.generic) or _arrays.find_library(x):
        if x.ndim:
            raise CompileError(
                f"an array of shape {tuple(x.shape)} is captured; pass it to the kernel as an argument, or use "
                "`zl.arange` or `zl.constant`"
            )
        return x.item()
    if isinstance(x, int | float):
        return int(x) if isinstance(x, int) else float(x)
    raise CompileError(f"a {type(x).__name__} is used where a tile or a number is needed")


def expr_of(x: Any, axis: int = ROW) -> Expr:
    return x.along(axis) if isinstance(x, Value) else unknowns.to_expr(x)


def formula_of(x: Any) -> trace.Formula:
    if not isinstance(x, Value):
        return launch.constant(x)
    assert x.known
    return x.known.formula


def is_float(x: Any) -> bool:
    return x.expr.dtype.value >= DType.float8_e4m3fn.value if isinstance(x, Value) else isinstance(x, float)


def is_weak(x: Any) -> bool:
    return x.weak if isinstance(x, Value) else isinstance(x, float)


def is_python_number(x: Any) -> bool:
    """It is one, or would be if sizes were pinned and loops unrolled."""
    return not isinstance(x, Value) or x.weak or x.known is not None or x.trend is not None


def falls(x: Any) -> bool:
    return isinstance(x, Value | Counter) and x.trend is Trend.FALLS


def counts_from_end(index: Any) -> bool:
    return isinstance(index, int) and index < 0 and (falls(index) or not isinstance(index, Counter))


def wrapped(index: Any, length: Any) -> Any:
    """Of the positions that come from a loop's index, only those such as `-1 - j` count from the end."""
    if isinstance(index, Value) and falls(index):
        return index.record("where", [index < 0, index + length, index])
    if isinstance(index, Value) and index.trend:
        trace.current().integers.note_position(index.expr)
    return length + index if counts_from_end(index) else index


def index_of(x: Any, what: str) -> Any:
    """An int, an integer scalar, or a tile of integers."""
    index = operand(x)
    if not isinstance(index, Value) or not index.ndim:
        return integer(index, what)
    if is_float(index) or index.expr.dtype is DType.bool:
        raise CompileError(f"{what} must hold integers, not {index.dtype}; to mask, use `zl.where`")
    return index


def widened(x: Any) -> Any:
    """As the term of a sum."""
    if is_python_number(x) or x.expr.dtype in (DType.int64, DType.float32, DType.float64):
        return x
    return x.record(DType.float32 if is_float(x) else DType.int64, [x])


def integer(x: Any, what: str) -> Any:
    """An int, or an integer scalar."""
    given, x = x, operand(x)
    if not isinstance(x, Value):
        if type(x) not in (int, Counter):
            raise CompileError(f"{what} must be an integer, not {x!r}")
        return given if isinstance(given, launch.PinnedSize) else x
    if x.ndim or is_float(x) or x.expr.dtype is DType.bool:
        raise CompileError(f"{what} must be an integer scalar, not {x!r}")
    return x


def scalar_of(x: Any) -> Expr:
    return _core.to_scalar(x.expr) if isinstance(x, Value) else unknowns.to_expr(x)


def shared_forms(operands: Sequence[Any]) -> Sequence[int]:
    """The forms that all the vectors have; failing that, one for which the others are transposed."""
    vectors = [x.forms for x in operands if isinstance(x, Value) and x.ndim == 1]
    shared = [axis for axis in (COLUMN, ROW) if all(axis in forms for forms in vectors)]
    return shared or next(list(forms) for forms in vectors if len(forms) == 1)


def broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if all(shape in ((), shapes[0]) for shape in shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise CompileError(
            f"tiles of shapes {' and '.join(map(str, shapes))} do not broadcast; a vector lines up with the last axis, "
            "and `keepdims=True` or an index such as `v[:, None]` with an earlier one"
        ) from None


def _as_float64(x: Any) -> Any:
    is_integer = isinstance(x, Value) and x.expr.dtype in (DType.int64, DType.bool)
    return Value(_core.cast(x.expr, DType.float64)) if is_integer else x


def _differs_unrolled(op: str, operands: Sequence[Any]) -> bool:
    """A traced exponent makes a power of integers a float, and a traced index widens the word that it is mixed into."""
    indices = [isinstance(x, Value) and x.trend is not None for x in operands]
    if op == "power":
        return indices[1] and not is_float(operands[0])
    if op in CHOOSING:
        operands = operands[op == "where" :]
        indices = [isinstance(x, Value) and x.is_guess for x in operands]
    if op not in MIXING | CHOOSING or not any(indices):
        return False
    dtypes = {x.expr.dtype for x in operands if isinstance(x, Value) and not is_float(x)}
    return DType.int64 in dtypes and bool(dtypes - {DType.int64, DType.bool})


def _as_integers(op: str, operands: Sequence[Any]) -> Sequence[Any]:
    """Python counts with its bools."""
    if op not in COUNTING:
        return operands
    return [
        Value(_core.cast(x.expr, DType.int64)) if isinstance(x, Value) and x.expr.dtype is DType.bool else x
        for x in operands
    ]


def _beside_tiles(op: str, operands: Sequence[Any]) -> Sequence[Any]:
    """Gives the numbers among the operands their dtypes."""
    a, b = operands[0], operands[-1]
    if op == "add" and type(a) in (int, float) and a == 0:
        return [a, widened(b)]
    if op in ("left_shift", "right_shift") and isinstance(b, Value) and b.trend and a.expr.dtype is not DType.bool:
        return [a, b.record(a.expr.dtype, [b.clip(-1, 64)])]
    if op in ("add", "subtract", "multiply") and Counter in (type(a), type(b)):
        return [Value(_core.cast(expr_of(x), DType.int64)) if type(x) is Counter else x for x in operands]
    return _settle_weak(operands) if any(isinstance(x, Value) and x.weak for x in operands) else operands


def _settle_weak(operands: Sequence[Any]) -> list[Any]:
    floats = {x.expr.dtype for x in operands if isinstance(x, Value) and not x.weak and is_float(x)}
    dtype = floats.pop() if len(floats) == 1 else DType.float32
    return [Value(_core.cast(x.expr, dtype)) if isinstance(x, Value) and x.weak else x for x in operands]
