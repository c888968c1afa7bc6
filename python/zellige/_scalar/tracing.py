"""Runs a mask or score function on stand-ins that record its arithmetic in the C++ language."""

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from zellige import _core, _frameworks
from zellige._scalar import faults, terms
from zellige._scalar.capturing import library_of
from zellige._scalar.faults import Untraceable
from zellige._scalar.lookup import ARRAYS
from zellige._scalar.promotion import FLOATS
from zellige._scalar.sinks import symbol_of, tape_among
from zellige._scalar.terms import Term
from zellige._scalar.unknowns import Scalar, cast, to_expr

Made = TypeVar("Made")

POSITIONS = (np.int64,) * 4  # b, h, i and j, as a function that uses JAX gets them

_may_turn_to_jax = contextvars.ContextVar("may_turn_to_jax", default=False)


class _ComputesInJax(Exception):
    """The function made a JAX scalar, as `x[7]` does. Only its jaxpr shows whether an index was out of range."""


def note_among(arguments: Sequence[Any], library: str) -> None:
    """The function that is given these arguments is written in that library."""
    if (tape := tape_among(*arguments)) is not None:
        tape.note(library)
    elif any(type(x) is Scalar for x in arguments):
        Scalar.sink.note(library)


def one_value(result: Any) -> Any:
    """What a function returns may have axes of size 1."""
    symbol = symbol_of(result)
    shape = result.shape if type(result) in ARRAYS else () if symbol is None else symbol.shape
    if math.prod(shape) != 1:
        raise Untraceable(f"it must return one value for each position, but returns an array of shape {shape}")
    return result[(0,) * len(shape)] if shape else result


def body(function: Callable[..., Any], q: Any = None) -> Callable[..., _core.Expr]:
    """The function over the core's values. A score function that shows no library of its own follows `q`'s."""

    def run(*arguments: _core.Expr) -> _core.Expr:
        given = [Term(x) for x in arguments]
        is_score = given[0].is_rough = given[0].dtype in FLOATS
        state = terms.Trace(library_of(q), is_score)
        token = terms.current.set(state)
        try:
            result = function(*map(Scalar, given))
            first, state.jax_scalars = state.jax_scalars if _may_turn_to_jax.get() else [], []
            if state.must_run_again() or first:
                result = function(*map(Scalar, given))
            if any(a is not b for a, b in zip(first, state.jax_scalars, strict=False)):
                raise _ComputesInJax
            if type(result) is not Scalar:
                result = one_value(result)
            if is_score and isinstance(result, Scalar) and result.term.fraction:
                result = cast(result, np.float32)
            return to_expr(result)
        finally:
            terms.current.reset(token)

    return run


def trace(function: Callable[..., Any], dtypes: Sequence[type], make: Callable[[Callable[..., Any]], Made]) -> Made:
    """`make(function)`, where `make` calls it on traced scalars. If it needs JAX's own, JAX traces it on `dtypes`."""
    token = _may_turn_to_jax.set(True)
    try:
        return make(function)
    except _ComputesInJax:
        first_error, needs_jax = None, False
    except Exception as error:
        # `i.dtype` and `jnp.any(i == array)` fail before they reach JAX, which has no trouble with them.
        needs_jax = faults.comes_from_jax(error)
        if not needs_jax and (isinstance(error, _core.CompileError) or not faults.passed_code_that_imports_jax(error)):
            raise
        first_error = error
    finally:
        _may_turn_to_jax.reset(token)
    try:
        imported = _frameworks.jax.imported(function, dtypes)
    except Exception:
        if needs_jax:
            raise
        if first_error is None:
            return make(function)
        raise first_error from None
    finally:
        del first_error  # or its traceback keeps this frame, and the function's tables, until a full collection
    return make(imported)
