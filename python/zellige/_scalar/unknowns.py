"""The core's values as a function sees them, and what else may be an operand beside them."""

import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from zellige import _arrays, _core, _dtypes
from zellige._scalar import borrowed, own_backward, rows, terms
from zellige._scalar.capturing import capture_in_function, is_known_integer, is_learned, library_of
from zellige._scalar.faults import Untraceable
from zellige._scalar.front import StandIn, no_attribute
from zellige._scalar.promotion import FLOATS, TORCH
from zellige._scalar.rows import Row
from zellige._scalar.sinks import Indexed, Sink
from zellige._scalar.terms import Term
from zellige._scalar.vocabulary import METHODS


class Traced(NDArrayOperatorsMixin, StandIn):
    """A value of the core's: a function's scalar, or a kernel's scalar or tile."""

    __slots__ = ("expr",)
    expr: _core.Expr
    __array_ufunc__ = StandIn.__array_ufunc__  # in which the mixin's operators end

    @classmethod
    def record(cls, op: str | _core.DType, operands: Sequence[Any]) -> "Traced":
        """An elementwise op of the core's, or a cast."""
        raise NotImplementedError

    @classmethod
    def sink_among(cls, arguments: Sequence[Any]) -> Sink:
        return cls.sink

    def __index__(self) -> NoReturn:
        raise Untraceable(
            "a position is used as a Python number; wrap lists in `zl.table(...)`, and use `zl.exp` and the like in "
            "place of the `math` module"
        )


class Scalar(Traced, own_backward.Watched):
    """One scalar of a mask or score function, such as the position `i`. evaluation.py gives it its sink."""

    __slots__ = ("__weakref__", "term")

    def __init__(self, term: Term) -> None:
        self.term = term
        self.expr = term.expr

    @classmethod
    def record(cls, op: str | _core.DType, operands: Sequence[Any]) -> "Scalar":
        given = [operand_of(x) for x in operands]
        return Scalar(terms.compute(op, given) if isinstance(op, str) else terms.convert(given[0], op, True))

    def may_have_gradient(self) -> bool:
        return self.term.dtype in FLOATS and terms.current.get().watches_autograd

    def __repr__(self) -> str:
        return f"<traced {self.term.dtype.name}>"

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            return self.method(name, self)
        # What NumPy's arrays have too may be meant for JAX's, which then traces the function. See tracing.py.
        if name in borrowed.NUMPY_ATTRIBUTES and terms.current.get().library != TORCH:
            raise no_attribute(name)
        if name in ("dtype", "ndim", "shape"):
            return self.library_dtype() if name == "dtype" else 0 if name == "ndim" else ()
        return self.method(name, self)

    __iter__ = None

    def library_dtype(self) -> Any:
        if terms.current.get().rely_on_library() == TORCH:
            return getattr(sys.modules["torch"], self.term.dtype.name)
        return _dtypes.numpy_dtype(self.term.dtype)


def operand_of(value: Any) -> terms.Operand:
    if type(value) is Scalar:
        return value.term
    if type(value) in (float, bool, terms.Typed) or (type(value) is int and -(2**63) <= value < 2**63):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Traced):
        return Term(value.expr)
    if issubclass(type(value), (Row, Indexed)):
        raise Untraceable(f"an array of shape {value.shape} is used where one value is needed")
    if isinstance(value, np.generic) or _arrays.find_library(value):
        return _operand_of_array(value)
    if isinstance(value, int):
        return int(_arrays.integer(value, "a number"))
    if isinstance(value, float):
        return float(value)
    raise Untraceable(f"a {type(value).__name__} is used as a number")


def _operand_of_array(value: Any) -> terms.Operand:
    if value.ndim:
        raise Untraceable(f"an array of shape {tuple(value.shape)} is used without an index for each axis")
    if not isinstance(value, np.generic | np.ndarray):
        terms.current.get().note(library_of(value))
        if _arrays.is_jax(value):
            terms.current.get().jax_scalars.append(value)
            if not is_known_integer(value):
                return read(value, ()).term
        elif capture_in_function(value).cuda_index >= 0 or is_learned(value):
            return read(value, ()).term  # .item() would wait for the GPU, or lose the gradient
    return typed(value.item(), value.dtype)


def typed(number: Any, dtype: Any) -> terms.Typed:
    """A scalar such as `lengths[0]` is taken as a number, but must not wrap or round in a narrower value's dtype."""
    plain = operand_of(number)
    code = _dtypes.code_named(dtype) or (_core.DType.int64 if type(plain) is int else _core.DType.float64)
    return terms.Typed(plain, code)


def to_expr(value: Any) -> _core.Expr:
    if isinstance(value, Traced):
        return value.expr
    x = operand_of(value)
    return x.expr if isinstance(x, Term) else _core.Expr(x.number if isinstance(x, terms.Typed) else x)


def read(array: Any, indices: Sequence[Any]) -> Scalar:
    trace = terms.current.get()
    trace.note(library_of(array))
    term = Term(_core.read(capture_in_function(array), [to_expr(index) for index in indices]))
    return Scalar(terms.watched(term, trace))


def read_entries(array: Any, indices: Sequence[Any]) -> Any:
    """A row, with an axis for each index that is a range."""

    def entry(place: Sequence[int]) -> Scalar:
        rest = iter(place)
        return read(array, [x[next(rest)] if type(x) is range else x for x in indices])

    return rows.made([len(x) for x in indices if type(x) is range], entry)


def dtype_code(dtype: Any) -> _core.DType:
    code = _dtypes.code_named(dtype)
    if code is None:
        raise Untraceable(f"nothing can be converted to {dtype}")
    return code


def dtype_of(x: Traced) -> _core.DType:
    return x.term.dtype if isinstance(x, Scalar) else x.expr.dtype


def record(op: str | _core.DType, operands: Sequence[Any]) -> Traced:
    """A kernel's tiles record in their own way."""
    for x in operands:
        if type(x) is not Scalar and isinstance(x, Traced):
            return x.record(op, operands)
    return Scalar.record(op, operands)


def cast(x: Any, dtype: Any) -> Traced:
    """To a dtype, or to that of a traced value."""
    return record(dtype_of(dtype) if isinstance(dtype, Traced) else dtype_code(dtype), [x])


def promoted(x: Any, dtype: Any) -> Scalar:
    """A cast that a library makes by itself."""
    return Scalar(terms.convert(operand_of(x), dtype_code(dtype)))
