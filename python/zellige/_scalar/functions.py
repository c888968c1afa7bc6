"""Elementwise maths for kernels, masks and scores. Each function also works on numbers, NumPy arrays and JAX's."""

import math
import sys
from typing import Any

import numpy as np

from zellige import _arrays
from zellige._scalar.evaluation import apply
from zellige._scalar.lookup import TABLES, Table
from zellige._scalar.rows import Row
from zellige._scalar.sinks import tape_among
from zellige._scalar.terms import is_tracing
from zellige._scalar.unknowns import Scalar, Traced


def _traced(name: str, *operands: Any) -> Any:
    """None unless an operand is a function's scalar. These say nothing of which library it is written in."""
    if any(type(x) in (Scalar, Row) for x in operands):
        return apply(name, *operands)
    tape = tape_among(*operands)
    if tape is None:
        return apply(name, *operands) if is_tracing() and any(type(x) in TABLES for x in operands) else None
    return tape.apply(name, *operands)


def _apply(name: str, *operands: Any) -> Any:
    if (result := _traced(name, *operands)) is not None:
        return result
    operands = tuple(x.entries() if type(x) in TABLES else x for x in operands)
    uses_jax = any(map(_arrays.is_jax, operands)) and not any(isinstance(x, Traced) for x in operands)
    return getattr(sys.modules["jax"].numpy if uses_jax else np, name)(*operands)


def table(array: Any) -> Table:
    """Makes an array or a list indexable by the positions in a mask or score function.

    An array is not copied: each call reads what it then holds. A negative index counts from the end, and one beyond
    either end is refused if a result depends on it.
    """
    return array if isinstance(array, Table) else Table(_arrays.as_array(array, "[table] the array"))


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Takes the place of `if_true if condition else if_false`."""
    return _apply("where", condition, if_true, if_false)


def minimum(a: Any, b: Any) -> Any:
    return _apply("minimum", a, b)


def maximum(a: Any, b: Any) -> Any:
    return _apply("maximum", a, b)


def abs(x: Any) -> Any:
    return _apply("abs", x)


def sqrt(x: Any) -> Any:
    return _apply("sqrt", x)


def exp(x: Any) -> Any:
    return _apply("exp", x)


def log(x: Any) -> Any:
    return _apply("log", x)


def tanh(x: Any) -> Any:
    return _apply("tanh", x)


def exp2(x: Any) -> Any:
    return _apply("exp2", x)


def expm1(x: Any) -> Any:
    return _apply("expm1", x)


def log2(x: Any) -> Any:
    return _apply("log2", x)


def log1p(x: Any) -> Any:
    return _apply("log1p", x)


def sin(x: Any) -> Any:
    return _apply("sin", x)


def cos(x: Any) -> Any:
    return _apply("cos", x)


def floor(x: Any) -> Any:
    return _apply("floor", x)


def ceil(x: Any) -> Any:
    return _apply("ceil", x)


def round(x: Any) -> Any:
    return _apply("rint", x)


def trunc(x: Any) -> Any:
    return _apply("trunc", x)


def sign(x: Any) -> Any:
    return _apply("sign", x)


def isnan(x: Any) -> Any:
    return _apply("isnan", x)


def isinf(x: Any) -> Any:
    return _apply("isinf", x)


def isfinite(x: Any) -> Any:
    return _apply("isfinite", x)


def erf(x: Any) -> Any:
    if (result := _traced("erf", x)) is not None:
        return result
    if _arrays.is_jax(x):
        return sys.modules["jax"].lax.erf(x)
    return x.erf() if hasattr(x, "erf") else np.vectorize(math.erf, otypes=[float])(x)[()]


def rsqrt(x: Any) -> Any:
    return 1 / sqrt(x)


def sigmoid(x: Any) -> Any:
    if (result := _traced("sigmoid", x)) is not None:
        return result
    if _arrays.is_jax(x):
        return sys.modules["jax"].lax.logistic(1.0 * x)
    return x.sigmoid() if hasattr(x, "sigmoid") else 1 / (1 + exp(-1.0 * x))


def clip(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def cdiv(a: Any, b: Any) -> Any:
    """The quotient of integers, rounded up."""
    dtype = a.expr.dtype if isinstance(a, Traced) else getattr(a, "dtype", None)
    # The first form is one division, but neither an unsigned number nor a dtype's lowest can be negated.
    return -(-a // b) if dtype is None or str(dtype).rpartition(".")[2] == "int64" else a // b + (a % b != 0)
