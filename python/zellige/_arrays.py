"""Arrays as the C++ core sees them. PyTorch and JAX are touched only once an array of theirs is met."""

import contextlib
import numbers
import operator
import os
import sys
from collections.abc import Sequence
from typing import Any, Protocol, cast

import numpy as np

from zellige import _core, _dtypes, _frameworks

# Under `zellige precompile`, arrays on the CPU may stand for a GPU's.
IS_REHEARSAL = "ZELLIGE_REHEARSAL" in os.environ


class Library(Protocol):
    """An array library. `what` opens an error's message, as in "[attention] q"."""

    name: str

    def view(self, array: Any, what: str) -> _core.Array: ...

    def dtype(self, array: Any, what: str) -> _core.DType: ...

    def cast(self, array: Any, dtype: _core.DType) -> Any: ...

    def to_numpy(self, array: Any) -> np.ndarray:
        """On the host. It may share the array's memory."""

    def adopt(self, array: Any, what: str) -> Any:
        """An array of any library as one of this."""

    def integers(self, like: Any, values: int | list[int]) -> Any:
        """An array on the device of `like`."""

    def hold(self, array: Any, what: str, others: Sequence[Any]) -> tuple[Any, _core.Array]:
        """For an array that a mask or score function reads: what to pass to the op, and what to trace over."""

    def may_differentiate(self, arrays: Sequence[Any], reads_others: bool) -> bool: ...


def unsupported_dtype(what: str, dtype: object) -> TypeError:
    names = ", ".join(code.name for code in _core.DType)
    return TypeError(f"{what} has dtype {dtype}, which zellige cannot read; convert it (arrays may be {names})")


class _NumPy:
    name = "NumPy array"

    def view(self, array: np.ndarray, what: str) -> _core.Array:
        dtype = _dtypes.code_of(array.dtype)
        if dtype is None or not array.flags.aligned:
            dtype = self.dtype(array, what)
            array = self.cast(array, dtype)
        return _core.from_numpy(array, dtype)

    def dtype(self, array: np.ndarray, what: str) -> _core.DType:
        dtype = _dtypes.code_of(array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))
        if dtype is None:
            raise unsupported_dtype(what, array.dtype)
        return dtype

    def cast(self, array: np.ndarray, dtype: _core.DType) -> np.ndarray:
        return array.astype(_dtypes.numpy_dtype(dtype))

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return array

    def adopt(self, array: Any, what: str) -> np.ndarray:
        return library_of(array, what).to_numpy(array)

    def integers(self, like: np.ndarray, values: int | list[int]) -> np.ndarray:
        return np.array(values, np.int64)

    def hold(self, array: np.ndarray, what: str, others: Sequence[Any]) -> tuple[Any, _core.Array]:
        return array, self.view(array, what)

    def may_differentiate(self, arrays: Sequence[Any], reads_others: bool) -> bool:
        return False


NUMPY: Library = _NumPy()
_libraries: dict[type, Library] = {np.ndarray: NUMPY}


def find_library(value: object) -> Library | None:
    kind = type(value)
    if kind not in _libraries:
        # Reading a masked array's data would silently ignore its mask.
        if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
            _libraries[kind] = NUMPY
        elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            _libraries[kind] = _frameworks.torch.LIBRARY
        elif is_jax(value):
            _libraries[kind] = _frameworks.jax.LIBRARY
    return _libraries.get(kind)


def is_jax(value: object) -> bool:
    """Whether it is a JAX array, concrete or traced."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def library_of(array: object, what: str) -> Library:
    library = _libraries.get(type(array)) or find_library(array)
    if library is None:
        raise TypeError(
            f"{what} must be a NumPy array, a JAX array or a PyTorch tensor, but is a {type(array).__name__}"
        )
    return library


def view(array: object, what: str) -> _core.Array:
    return library_of(array, what).view(array, what)


def as_array(values: Any, what: str) -> Any:
    """An array as it is, and a list of numbers as a NumPy array."""
    if isinstance(values, list | tuple | range):
        values = np.asarray(values) if len(values) else np.zeros(0, np.int64)
    if not is_read_by_dynamo():
        library_of(values, what)
    return values


def snapshot(array: np.ndarray) -> np.ndarray:
    """A copy, in which the axes that were broadcast still are."""
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return np.broadcast_to(distinct.copy(), array.shape)


def to_numpy(array: _core.Array) -> np.ndarray:
    """Shares the memory of a dense bool array on the host."""
    return np.asarray(array).view(np.bool_)


def stream_of(array: _core.Array) -> _core.Stream | None:
    """PyTorch's current stream on the array's GPU, if it is on one."""
    return None if array.cuda_index < 0 else _core.torch_stream(array.cuda_index)


def allows_tf32(array: Any) -> bool:
    """Whether the settings of the array's framework let a GPU round the operands of float32 products to tf32."""
    if is_jax(array):
        return bool(_frameworks.jax.allows_tf32())
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(array, torch.Tensor) and _core.torch_allows_tf32())


def integer(value: Any, what: str) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = value if type(value) is int else operator.index(value)  # which would pin it for Dynamo
    except TypeError:
        raise TypeError(f"{what} must be an integer, but is {value!r}") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{what} is {number}, which does not fit in 64 bits with a sign")
    return number


def size(value: Any, what: str) -> int:
    """An integer, which stays symbolic if PyTorch is tracing it."""
    return cast(int, value) if type(value).__name__ == "SymInt" else integer(value, what)


def real(value: Any, what: str) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) or is_symbolic(value)):
        raise TypeError(f"{what} must be a Python or NumPy number, but is {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{what} is too large for a float") from None


def is_symbolic(value: object) -> bool:
    """Whether it is one of the numbers that torch.compile traces."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def is_read_by_dynamo() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def is_traced_by_torch() -> bool:
    """Whether tensors may have no values now, or be wrapped by a transform."""
    if sys.modules.get("torch") is None:
        return False
    return is_read_by_dynamo() or bool(_frameworks.torch.is_tracing())


def pinned(value: Any) -> Any:
    """With torch.compile's symbolic numbers, alone or in tuples, fixed to their present values."""
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(map(pinned, value))
    return (
        {"SymBool": bool, "SymInt": int, "SymFloat": float}[type(value).__name__](value)
        if is_symbolic(value)
        else value
    )


def dtype_named(value: Any, what: str) -> _core.DType:
    """The dtype that NumPy, JAX or PyTorch means by `value`."""
    with contextlib.suppress(TypeError):
        if (code := _dtypes.code_named(value)) is not None:
            return code
    raise TypeError(f"{what} is {value!r}, which is no dtype that zellige has")
