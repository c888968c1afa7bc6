"""Arrays inside a kernel: its arguments, its results and its scratch."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from zellige import _core, _dtypes
from zellige._core import CompileError
from zellige._language import trace, views
from zellige._language.access import Access
from zellige._language.tile import Tile, unpacked
from zellige._language.values import operand
from zellige._scalar import evaluation


@dataclasses.dataclass(eq=False)
class Storage:
    """The memory under an array and its views."""

    name: str
    argument: int | None = None  # its number, if it is one
    is_local: bool = False  # to one step of a grid
    is_written: bool = False
    whole: "Array | None" = None  # the first array over it


class _Slicer:
    def __init__(self, array: "Array") -> None:
        self._array = array

    def __getitem__(self, key: Any) -> "Array":
        return views.index(self._array, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise CompileError("`x.at[...]` gives a view; to write, leave out the `.at`, or index the view")


class Array(NDArrayOperatorsMixin):
    """Indexing it inside a grid loads a tile, and assigning to that stores one."""

    def __init__(self, ref: _core.Ref, shape: Sequence[Any], storage: Storage) -> None:
        self.ref = ref
        self.shape = tuple(shape)  # each an int or a traced scalar
        self.storage = storage
        if storage.whole is None:
            storage.whole = self

    @property
    def dtype(self) -> np.dtype:
        return _dtypes.numpy_dtype(self.ref.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def at(self) -> _Slicer:
        """`x.at[key]` is a view of what `x[key]` would load. It may have any rank and any size. See docs/views.md."""
        return _Slicer(self)

    @property
    def T(self) -> "Array":
        return self.transpose()

    def transpose(self, *axes: Any) -> "Array":
        """A view whose axis `i` is axis `axes[i]`; by default, with the axes in reverse."""
        return views.transpose(self, unpacked(axes) or range(self.ndim)[::-1])

    def reshape(self, *shape: Any) -> "Array":
        """A view of the same elements in row-major order, whatever the strides. One size may be -1."""
        return views.reshape(self, unpacked(shape))

    def tile(self, *sizes: Any) -> "Array":
        """With sizes `(a, b)`, a view of `[..., M, N]` as `[..., M // a, N // b, a, b]`."""
        return views.tile(self, unpacked(sizes))

    def untile(self, *sizes: Any) -> "Array":
        """The inverse of `tile`."""
        return views.untile(self, unpacked(sizes))

    def swizzle(self, span: int) -> "Array":
        """A view with each line's 16-byte chunks shuffled as TMA does. A line spans 32, 64 or 128 bytes."""
        return views.swizzle(self, span)

    def unswizzle(self, span: int) -> "Array":
        """The inverse of `swizzle`, which is the same."""
        return views.swizzle(self, span)

    def __repr__(self) -> str:
        return f"<{self.dtype} array {self.storage.name}, of rank {self.ndim}>"

    def __getitem__(self, key: Any) -> Any:
        trace.inside_grid(f"reading {self.storage.name}")
        access = Access(self, key)
        tile = access.load()
        tile.place = access
        return tile

    def __setitem__(self, key: Any, value: Any) -> None:
        trace.inside_grid(f"writing {self.storage.name}")
        Access(self, key).write(value)

    def as_operand(self) -> Tile:
        """An array of no axes, which is what `jax.jit` makes of a number, serves as a scalar."""
        if self.shape:
            raise CompileError(
                f"{self.storage.name} is a whole array, and arithmetic takes tiles; index it inside a grid, as in "
                "`x[rows, :]`. Outside a grid, `zl.zeros` and `zl.full` make arrays too"
            )
        if not trace.current().in_grid:
            return Tile(self.ref.at([]))  # each grid that needs it will read it
        scalar: Tile = self[()]
        return scalar

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return evaluation.apply(ufunc.__name__, *map(operand, inputs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return function(*(x.as_operand() if isinstance(x, Array) else x for x in args), **kwargs)

    def astype(self, dtype: Any) -> Any:
        return self.as_operand().astype(dtype)

    def __bool__(self) -> bool:
        return bool(self.as_operand())

    def __iter__(self) -> NoReturn:
        raise CompileError(
            f"{self.storage.name} cannot be iterated over; loop over `zl.tiles` or `range`, and index it"
        )
