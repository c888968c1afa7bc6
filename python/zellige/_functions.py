"""What a mask or score function may use besides operators. Each also works on numbers, NumPy arrays and JAX's."""

import sys
from typing import Any

import numpy as np

from zellige import _arrays
from zellige._tracing import Table, Traced


def _apply(name: str, *operands: Any) -> Any:
    uses_jax = any(map(_arrays.is_jax, operands)) and not any(isinstance(x, Traced) for x in operands)
    return getattr(sys.modules["jax"].numpy if uses_jax else np, name)(*operands)


def table(array: Any) -> Table:
    """Makes an array or a list indexable by the positions in a mask or score function.

    An array is not copied: each call reads what it then holds. A negative index counts from the end, and one beyond
    either end reads zero.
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
