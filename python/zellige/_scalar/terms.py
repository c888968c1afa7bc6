"""The arithmetic of a mask or score function, with the dtypes and the corners of the library that it is written in.

A mask is computed just as that library would. A score is a float32 in the end, so float32 and the quick `exp` and `log`
serve wherever they cost it only its last bits. NumPy's `s + (j - i) / 16` is float64, and here it is not. But a term
that was computed so keeps its recipe, and is computed again exactly if something would magnify the difference: a
comparison, a rounding, or a float64 sum that may cancel. The core drops whichever form goes unused.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from zellige import _core
from zellige._core import DType, Expr
from zellige._scalar import own_backward
from zellige._scalar.promotion import FLOATS, INTEGER_RANGES, JAX, NUMPY, TORCH, Kind, default_float, operand_dtype

BOOL, INT64, FLOAT32, FLOAT64 = DType.bool, DType.int64, DType.float32, DType.float64

_GIVE_BOOLS = frozenset(
    ("equal", "greater", "greater_equal", "isfinite", "isinf", "isnan", "less", "less_equal", "not_equal", "signbit")
)
_JUMPS = _GIVE_BOOLS | {"ceil", "floor", "floor_divide", "fmod", "remainder", "rint", "sign", "trunc", "trunc_divide"}
_BITWISE = frozenset(("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"))
_HAVE_NEAREST_FORM = frozenset(("exp", "exp2", "expm1", "log", "log2", "power", "sigmoid"))
_KEEP_A_FACTOR = ("multiply", "divide", "floor_divide")  # PyTorch does not round such a number to 16 bits first
_NEED_NO_CAST = ((INT64, INT64), (INT64, int), (int, INT64), (BOOL, BOOL), (INT64,), (BOOL,))
_SATURATE = frozenset(("arctan", "erf", "erfc", "sigmoid", "tanh"))
_MAGNIFY = frozenset(("arccos", "arccosh", "arcsin", "arctanh", "copysign", "cos", "sin", "tan"))  # an operand's error


class Trace:
    """What is known of the function that is being traced."""

    def __init__(self, caller: str = NUMPY, is_score: bool = False) -> None:
        self.is_score = is_score
        self.caller = caller  # the library of the call's arrays
        self.library = caller if is_score else NUMPY  # a mask means the same in a plan, which has no arrays
        self.is_named = False  # whether the function itself has shown its library
        self.is_settled = False
        self.watches_autograd = is_score and caller == TORCH and own_backward.is_recording()
        self.jax_scalars: list[Any] = []  # those that it has computed with
        self._relied_on: set[str] = set()
        self._made_fraction = False

    def note(self, library: str) -> None:
        """The function uses that library. PyTorch and JAX take NumPy's arrays in, and so come before it."""
        if not self.is_settled and not (self.is_named and library == NUMPY):
            self.library, self.is_named = library, True

    def must_run_again(self) -> bool:
        """Whether the function did arithmetic before it showed its library. That is settled from now on."""
        self.is_settled = True
        return bool(self._relied_on - {self.library}) or (self._made_fraction and not self.keeps_fractions)

    @contextlib.contextmanager
    def written_in(self, library: str | None) -> Iterator[None]:
        """For a part whose library is known beforehand. None is a part that shows none."""
        before = self.library, self.is_named, self.is_settled, self._relied_on, self._made_fraction
        self.library, self.is_named = library or (self.caller if self.is_score else NUMPY), library is not None
        self.is_settled, self._relied_on = True, set()
        try:
            yield
        finally:
            self.library, self.is_named, self.is_settled, self._relied_on, self._made_fraction = before

    def rely_on_library(self) -> str:
        self._relied_on.add(self.library)
        return self.library

    @property
    def keeps_fractions(self) -> bool:
        """`2 ** -h` is 0 in PyTorch and a fraction in Python. NumPy refuses it."""
        return not (self.library == TORCH and self.is_named)

    def note_fraction(self) -> None:
        self._made_fraction = True

    @property
    def has_torch_slopes(self) -> bool:
        return self.is_score and TORCH == (self.caller if self.rely_on_library() == NUMPY else self.library)


_outside = Trace()  # the core refuses whatever is done there
_outside.is_settled = True
current: contextvars.ContextVar[Trace] = contextvars.ContextVar("trace", default=_outside)


def is_tracing() -> bool:
    return current.get() is not _outside


class Typed(NamedTuple):
    """A number with a dtype, such as a NumPy scalar."""

    number: Any
    dtype: DType


class Step(NamedTuple):
    op: str
    operands: Sequence[Any]  # terms and numbers
    dtype: DType  # that they are converted to, but for a condition


class Fraction(NamedTuple):
    """What an integer that comes from a power stands for, wherever an exponent is negative."""

    value: "Term"
    least_exponent: "Term"


class Term:
    __slots__ = ("dtype", "exact", "expr", "fraction", "is_rough", "is_weak", "recipe")

    def __init__(self, expr: Expr, dtype: DType | None = None) -> None:
        self.expr = expr
        self.dtype = dtype or expr.dtype  # its library's; `expr` may be a float32 in place of a float64
        self.exact: Expr | None = expr
        self.recipe: Step | None = None  # for the exact form, if `expr` is not that
        self.is_rough = False  # it carries the score's own rounding error, so float32 loses nothing more
        self.is_weak = False  # JAX's float that comes from Python numbers and integers alone
        self.fraction: Fraction | None = None


Operand = Term | Typed | bool | int | float


def _emit(step: Step, form: Callable[[Term], Expr], is_nearest: bool = False) -> Expr:
    op, operands, dtype = step
    exprs: list[Expr] = []
    first, is_traced = int(op == "where"), False
    for x in operands:
        if type(x) is not Term:
            exprs.append(Expr(x))
        elif len(exprs) < first:
            exprs.append(form(x))
        else:
            exprs.append(_core.cast(form(x), dtype))
            is_traced = True
    if not is_traced and first < len(exprs):  # by themselves, numbers would be taken for int64 or float32
        exprs[first] = _core.coerce(exprs[first], dtype)
    if op == "cast":
        return exprs[0]
    if is_nearest and op in _HAVE_NEAREST_FORM:
        op = f"nearest_{op}"
    result = _core.apply(op, exprs)
    return _core.cast(result, dtype) if op.startswith(("nearest", "power")) else result  # they may be wider


def _quick(term: Term) -> Expr:
    return term.expr


def _exact(term: Term) -> Expr:
    pending = [term]  # a long function must not become a deep recursion
    while term.exact is None:
        last = pending[-1]
        assert last.recipe
        if missing := [x for x in last.recipe.operands if type(x) is Term and x.exact is None]:
            pending.append(missing[0])
        else:
            pending.pop().exact = _emit(last.recipe, _exact, is_nearest=True)
    return term.exact


def _may_exceed_float32(x: Any) -> bool:
    if type(x) is Term:
        return x.expr.dtype is FLOAT64
    return bool(x and math.isfinite(x) and not 1e-37 < abs(x) < 3e38)


def _of_floats_in_score(step: Step) -> Term:
    if step.op in _JUMPS:
        return Term(_emit(step, _exact))
    terms = [x for x in step.operands if type(x) is Term]
    is_rough, is_sum = any(x.is_rough for x in terms), step.op in ("add", "subtract")
    if step.dtype is not FLOAT64:
        term = Term(_emit(step, _quick))
        term.is_rough = is_rough
        if not is_rough and (step.op in _HAVE_NEAREST_FORM or any(x.exact is not x.expr for x in terms)):
            term.exact, term.recipe = None, step
    elif step.op not in _SATURATE and any(map(_may_exceed_float32, step.operands)):
        term = Term(_emit(step, _exact))
    elif step.op in _MAGNIFY or (is_sum and not is_rough):
        term = Term(_emit(step, _exact))
        term.expr = _core.cast(term.expr, FLOAT32)
    else:
        term = Term(_emit(Step(step.op, step.operands, FLOAT32), _quick), FLOAT64)
        term.is_rough = is_rough and not is_sum  # a further term may cancel this one
        term.exact, term.recipe = None, step
    return term


def _run(trace: Trace, step: Step) -> Term:
    if step.dtype not in FLOATS:
        return Term(_emit(step, _exact))
    if not trace.is_score:
        return Term(_emit(step, _exact, is_nearest=True))
    return watched(_of_floats_in_score(step), trace)


def watched(term: Term, trace: Trace) -> Term:
    """The term, without a gradient if it was made under `torch.no_grad`."""
    if trace.watches_autograd and term.dtype in FLOATS and own_backward.is_stopped():
        return _of_floats_in_score(Step("stop_gradient", [term], term.dtype))
    return term


def _power_of_integers(trace: Trace, base: Any, exponent: Any, dtype: DType) -> Term:
    term = _run(trace, Step("integer_power", [base, exponent], dtype))
    if type(exponent) is Term and trace.keeps_fractions:
        trace.note_fraction()
        real = _core.apply("power", [base.expr if type(base) is Term else Expr(base), exponent.expr])
        value = Term(_core.cast(real, default_float(trace.library)))
        if trace.is_score:
            value.expr = _core.cast(real, FLOAT32)
        term.fraction = Fraction(value, exponent)
    return term


def _with_fractions(compute_one: Callable[[list[Any]], Term], operands: Sequence[Any]) -> Term:
    fractions = [x.fraction if type(x) is Term else None for x in operands]
    whole = compute_one([Term(x.expr) if fraction else x for x, fraction in zip(operands, fractions, strict=True)])
    real = compute_one([fraction.value if fraction else x for x, fraction in zip(operands, fractions, strict=True)])
    exponents = [fraction.least_exponent for fraction in (*fractions, whole.fraction) if fraction]
    least = functools.reduce(lambda a, b: compute("minimum", [a, b]), exponents)
    if whole.dtype in INTEGER_RANGES:
        whole.fraction = Fraction(real, least)
        return whole
    # Either serves for an exponent of 0. Taking the fraction there lets the optimiser drop the integer of `2 ** -h`.
    test = "less_equal" if whole.dtype in FLOATS and current.get().is_score else "less"
    return compute("where", [compute(test, [least, 0]), real, whole])


def _respelled(library: str, op: str, operands: list[Any], dtype: DType) -> Term | None:
    """Where a library computes an operation on floats by way of others, and so has their corners and rounding."""
    if len(operands) != (1 if op == "sign" else 2):
        return None
    a, b = operands[0], operands[-1]
    if library == JAX:
        if op == "divide" and dtype is FLOAT32 and type(b) in (int, float) and 1e-37 < abs(b) < 1e37:
            return compute("multiply", [a, 1 / float(np.float32(b))])  # as XLA rewrites it
        return None
    if op == "sign" and library == TORCH:
        return compute("where", [compute("isnan", [a]), 0, _run(current.get(), Step(op, [a], dtype))])
    if op == "divide" and library == TORCH and type(a) in (int, float) and a != 1:
        return compute("multiply", [compute("divide", [1, b]), a])
    if op == "power" and type(b) in (int, float):
        x = convert(a, dtype)
        if b == 0.5:
            return compute("sqrt", [x])
        if b == -1 or (library == TORCH and b in (-0.5, -2)):
            value = compute("divide", [1, compute("power", [x, -b])])
            if b == -2 and current.get().is_score:  # the formula's slope overflows sooner
                return compute("with_slope_of", [value, compute("power", [compute("divide", [1, x]), 2])])
            return value
        if b == 3 and library == TORCH:
            return compute("multiply", [compute("multiply", [x, x]), x])
    return None


def _fitted(library: str, numbers: list[Any], dtype: DType) -> DType:
    """An integer that the dtype cannot hold wraps in PyTorch. The others refuse it, or compare it as it is."""
    held = INTEGER_RANGES[dtype]
    for place, x in enumerate(numbers):
        if type(x) is int and x not in held:
            if library != TORCH:
                return INT64
            numbers[place] = (x - held.start) % len(held) + held.start
    return dtype


def compute(op: str, given: Sequence[Operand]) -> Term:
    """One of the core's elementwise operations."""
    operands: list[Any] = list(given)
    all_kinds: list[Kind] = []
    for place, x in enumerate(given):  # written out, since each call of a function comes through here for each op
        if type(x) is Term:
            if x.fraction and op not in _BITWISE:
                return _with_fractions(functools.partial(compute, op), given)
            all_kinds.append(float if x.is_weak else x.dtype)
        elif type(x) is Typed:
            operands[place] = x.number
            all_kinds.append(x.dtype)
        else:
            all_kinds.append(BOOL if type(x) is bool else type(x))
    trace = current.get()
    library, kinds = trace.library, tuple(all_kinds[op == "where" :])
    if op == "power" and len(kinds) == 2 and type(operands[1]) is int and operands[1] < 0:
        kinds = kinds[0], float  # no library has such a power of integers, but Python does
    dtype = operand_dtype(library, op, kinds, FLOAT32)
    if dtype is BOOL or (dtype is INT64 and op != "power"):
        if op != "where" and kinds in _NEED_NO_CAST:
            return Term(_core.apply(op, [x.expr if type(x) is Term else Expr(x) for x in operands]))
        return Term(_emit(Step(op, operands, dtype), _exact))

    dtype = operand_dtype(trace.rely_on_library(), op, kinds, default_float(library))
    if dtype not in FLOATS:
        dtype = _fitted(library, operands, dtype)
        if op == "power" and len(operands) == 2:
            return _power_of_integers(trace, operands[0], operands[1], dtype)
        return _run(trace, Step(op, operands, dtype))
    if op in ("divide", "power", "sign") and (term := _respelled(library, op, list(given), dtype)):
        return term
    if op == "multiply" and isinstance(kinds[0], type):
        kinds = kinds[::-1]
    if library == TORCH and dtype.value < FLOAT32.value and op in _KEEP_A_FACTOR and kinds[-1] in (int, float):
        operands = [convert(x, dtype) if type(x) is Term else x for x in operands]
        return convert(_run(trace, Step(op, operands, FLOAT32)), dtype)
    term = _run(trace, Step(op, operands, dtype))
    term.is_weak = library == JAX and term.dtype is dtype and float in kinds and FLOATS.isdisjoint(kinds)
    return term


def convert(x: Operand, dtype: DType, is_asked_for: bool = False) -> Term:
    """A float64 that is asked for stays one in a score function. A number is compiled in."""
    if not isinstance(x, Term):
        return Term(_core.cast(Expr(x.number if isinstance(x, Typed) else x), dtype))
    if x.fraction and dtype not in INTEGER_RANGES:
        return _with_fractions(lambda operands: convert(operands[0], dtype, is_asked_for), [x])
    if is_asked_for and dtype is FLOAT64:
        return watched(Term(_core.cast(_exact(x), dtype)), current.get())
    if x.dtype is dtype and not x.is_weak:
        return x
    return _run(current.get(), Step("cast", [x], dtype))
