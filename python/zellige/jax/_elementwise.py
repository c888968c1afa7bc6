"""JAX's elementwise primitives in the core's arithmetic, with XLA's answers where the two differ.

Each rule gets the operands' dtype, then traced scalars or Python numbers. Its result is cast to JAX's result dtype.
Numbers are handed on as numbers, so that the core decides which of them to compile in.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from zellige._scalar.derived import with_slope_of
from zellige._scalar.evaluation import apply
from zellige._scalar.unknowns import Traced, promoted

Rule = Callable[..., Any]


def _native(name: str) -> Rule:
    return lambda dtype, *operands: apply(name, *operands)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, Traced):
        return apply("where", condition, if_true, if_false)
    return if_true if condition else if_false


def _select(dtype: np.dtype, which: Any, *cases: Any) -> Any:
    if dtype == np.bool_:
        return where(which, cases[-1], cases[0])
    return functools.reduce(lambda chosen, n: where(which >= n, cases[n], chosen), range(1, len(cases)), cases[0])


def _divide(dtype: np.dtype, a: Any, b: Any) -> Any:
    if dtype.kind not in "iu":
        return apply("divide", a, b)
    return where(b == 0, -1, apply("trunc_divide", a, b))


def _remainder(dtype: np.dtype, a: Any, b: Any) -> Any:
    rest = apply("fmod", a, b)
    return where(b == 0, a, rest) if dtype.kind in "iu" else rest


def _shift_right(kind: str, dtype: np.dtype, x: Any, amount: Any) -> Any:
    if (kind, dtype.itemsize) == ("u", 8):  # the core has no uint64
        return where(amount == 0, x, where(amount < 0, 0, (apply("right_shift", x, 1) & (2**63 - 1)) >> (amount - 1)))
    return apply("right_shift", apply("astype", x, np.dtype(f"{kind}{dtype.itemsize}")), amount)


def _integer_power(dtype: np.dtype, x: Any, *, y: int) -> Any:
    """By JAX's own products, so that it rounds alike."""
    power: Any = None
    square = x
    for bit in range(abs(y).bit_length()):
        square = square * square if bit else square
        if abs(y) >> bit & 1:
            power = square if power is None else power * square
    if y < -1:  # the formula's slope overflows sooner
        return with_slope_of(1 / power, _integer_power(dtype, 1 / x, y=-y))
    return 1 if power is None else power if y > 0 else 1 / power


def _clamp(dtype: np.dtype, low: Any, x: Any, high: Any) -> Any:
    """Unlike `jnp.clip`, it has no slope at a bound."""
    value = apply("minimum", apply("maximum", x, low), high)
    if dtype.kind in "biu":
        return value
    beyond = where(high < x, high, where((x < low) & (low < high), low, 0))
    return with_slope_of(value, where((low < x) & (x < high), x, beyond))


def _round(dtype: np.dtype, x: Any, *, rounding_method: int) -> Any:
    size = abs(x)
    whole = apply("floor", size)
    half_goes_up = whole % 2 == 1 if rounding_method else True  # 1 is to the nearest even
    rounded = where((size - whole > 0.5) | ((size - whole == 0.5) & half_goes_up), whole + 1, whole)
    return where(x < 0, -rounded, rounded)


def _log_add_exp(dtype: np.dtype, a: Any, b: Any) -> Any:
    high, low = where(a >= b, a, b), where(a >= b, b, a)
    gap = low - high
    return where(gap != gap, a + b, high + apply("log1p", apply("exp", gap)))


def _load_exponent(dtype: np.dtype, x: Any, exponent: Any) -> Any:
    """In two steps, since the power alone may overflow."""
    half, wide = exponent // 2, np.promote_types(dtype, np.float32)
    first, second = (apply("exp2", promoted(n, wide)) for n in (half, exponent - half))
    product = x * first * second
    return with_slope_of(where((x == 0) | (abs(x) == np.inf), x, product), product)


def _polynomial(dtype: np.dtype, x: Any, *coefficients: Any) -> Any:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


_SAME = (
    "abs", "acos", "acosh", "add", "and", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "cos", "cosh",
    "eq", "erf", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt", "le", "log", "log1p", "log2", "lt", "max", "min",
    "mul", "ne", "neg", "or", "pow", "rsqrt", "sign", "sin", "sinh", "sqrt", "square", "sub", "tan", "tanh", "xor",
)  # fmt: skip

RULES: dict[str, Rule] = {
    **{name: _native(name) for name in _SAME},
    "add_any": _native("add"),
    "clamp": _clamp,
    "convert_element_type": lambda dtype, x: x,
    "div": _divide,
    "integer_pow": _integer_power,
    "is_finite": lambda dtype, x: abs(x) < np.inf,
    "logistic": _native("sigmoid"),
    "not": _native("invert"),
    "one_minus_square": lambda dtype, x: (1 + x) * (1 - x),
    "polynomial": _polynomial,
    "rem": _remainder,
    "round": _round,
    "select_n": _select,
    "shift_left": _native("left_shift"),
    "shift_right_arithmetic": functools.partial(_shift_right, "i"),
    "shift_right_logical": functools.partial(_shift_right, "u"),
    "stop_gradient": _native("detach"),
}

# JAX's functions that work on a float's bits, which mask and score functions cannot reach.
ON_BITS: dict[str, Rule] = {"ldexp": _load_exponent, "signbit": _native("signbit")}

# The commonest of JAX's functions with a custom derivative, written so that the plain one agrees with it at 0 too. The
# others have theirs traced, which takes longer.
CUSTOM_RULES: dict[str, Rule] = {"logaddexp": _log_add_exp, "relu": _native("relu")}

ALL_RULES = RULES | ON_BITS | CUSTOM_RULES | {"with_slope_of": lambda dtype, *pair: with_slope_of(*pair)}

# The parameters that a rule is given. The others change no value.
PARAMETERS = {"integer_pow": ("y",), "round": ("rounding_method",)}
