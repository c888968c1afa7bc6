"""Products in which each group of rows has its own matrix."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from zellige import _arrays, _core, _ops
from zellige._ops import Type
from zellige._ops.linear import Backward, check_floats, check_out_dtype, shared_dtype, spread
from zellige._ops.storage import stored_as

ArrayT = TypeVar("ArrayT")

_AXES = "..", "..n", None, ".n"  # of x, w, the sizes and the product


@_ops.entry
def grouped_matmul(x: ArrayT, w: ArrayT, group_sizes: Any, out_dtype: Any = None) -> ArrayT:
    """`[T, N]`: the first `group_sizes[0]` rows of `x` times `w[0]`, the next `group_sizes[1]` times `w[1]`, and so on.

    Rows past the last group give zeros. A size that is negative, or runs past `x`, raises ValueError; on a GPU and in
    JAX, the whole result is NaN instead.

    Args:
        x: `[T, K]`, in float32, bfloat16 or float16, with any strides.
        w: `[G, K, N]`, likewise.
        group_sizes: `[G]`, in int32 or int64.
        out_dtype: By default the dtype that `x` and `w` share, or else float32.
    """
    dtype = None if out_dtype is None else _arrays.dtype_named(out_dtype, "[grouped_matmul] out_dtype")
    result: ArrayT = _ops.call(_grouped(dtype), x, w, group_sizes)[0]
    return result


@stored_as("grouped_matmul")
@dataclasses.dataclass(frozen=True)
class _Grouped(_ops.Op):
    dtype: _core.DType | None

    name = "grouped_matmul"
    parameters = ("x", "w", "group_sizes")
    autocast = (0, 1)
    keeps_results = False

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        self.require_arrays(arguments)
        check_floats(self, arguments[:2], required=2)
        x, w, sizes = arguments
        if len(x.shape) != 2 or len(w.shape) != 3 or x.shape[1] != w.shape[1] or sizes.shape != w.shape[:1]:
            raise ValueError(
                "[grouped_matmul] x must be [T, K], w [G, K, N] and group_sizes [G], but they are "
                f"{list(x.shape)}, {list(w.shape)} and {list(sizes.shape)}"
            )
        return [Type((x.shape[0], w.shape[2]), self.dtype or shared_dtype(x, w))]

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        x, w, sizes = arguments
        _core.grouped_matmul(results[0], x, w, sizes, stream)

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        return _ops.Axes(_AXES[:3], _AXES[3:])

    def backward(self, arguments: Any, results: Any, cotangents: Any, wanted: Sequence[bool]) -> list[Any]:
        factors = tuple(wanted[:2])
        return [*spread(factors, _ops.call(_grouped_backward(factors), *arguments, cotangents[0])), None]


@stored_as("grouped_matmul_without_autocast")
class _WithoutAutocast(_Grouped):
    """As PyTorch's own grouped product is."""

    autocast = ()  # type: ignore[assignment]


@stored_as("grouped_matmul_backward")
class _GroupedBackward(Backward):
    name = "grouped_matmul_backward"

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        x, w, sizes, cotangent = arguments
        _core.grouped_matmul_backward(spread(self.wanted, results), cotangent, x, w, sizes, stream)

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        return _ops.Axes(_AXES, list(itertools.compress(_AXES[:2], self.wanted)))


WITHOUT_AUTOCAST = _WithoutAutocast(None)
_grouped_backward = functools.cache(_GroupedBackward)


@functools.cache
def _grouped(dtype: _core.DType | None) -> _Grouped:
    check_out_dtype("grouped_matmul", dtype)
    return _Grouped(dtype)
