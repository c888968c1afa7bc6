"""Reads of a `zellige.table` at JAX's positions."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from zellige.jax import _library

# In the jaxpr of a mask or score function, it becomes the core's own read. A NumPy array is its
# parameter, which JAX neither copies nor narrows. A JAX array is its last operand.
read_p = Primitive("zellige_table")

_is_importing = contextvars.ContextVar("is_importing", default=False)


class Held:
    """An array that is hashed by its identity."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __call__(self) -> np.ndarray:
        """JAX's caches hold a primitive's parameter for good, unless it is callable."""
        return self._array


@read_p.def_abstract_eval  # type: ignore[untyped-decorator]
def _result(*operands: Any, table: Held | None) -> Any:
    source, indices = (table(), operands) if table else (operands[-1], operands[:-1])
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    return jax.core.ShapedArray(shape, source.dtype.newbyteorder("="))


def read_in_jax(*operands: Any, table: Held | None) -> Any:
    return _library.read(table(), operands) if table else _library.read(operands[-1], operands[:-1])


# JAX may keep the trace of a helper that is under `jit`, and run it later.
read_p.def_impl(read_in_jax)
mlir.register_lowering(read_p, mlir.lower_fun(read_in_jax, multiple_results=False))


@contextlib.contextmanager
def importing() -> Iterator[None]:
    token = _is_importing.set(True)
    try:
        yield
    finally:
        _is_importing.reset(token)


def read(table: Any, indices: tuple[Any, ...]) -> Any:
    if not _is_importing.get():
        return _library.read(table, indices)
    positions = jnp.broadcast_arrays(*map(jnp.asarray, indices))
    if isinstance(table, np.ndarray):
        return read_p.bind(*positions, table=Held(table))
    return read_p.bind(*positions, table, table=None)
