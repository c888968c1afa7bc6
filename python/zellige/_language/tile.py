"""Tiles: their shapes, reductions and products."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

from zellige import _core
from zellige._core import CompileError, DType, Expr, Extent
from zellige._language import trace
from zellige._language.counters import Trend
from zellige._language.values import (
    COLUMN,
    ROW,
    Value,
    counts_from_end,
    expr_of,
    falls,
    index_of,
    is_float,
    operand,
    scalar_of,
    wrapped,
)
from zellige._scalar import functions, unknowns


class Tile(Value):
    """A scalar, a vector or a matrix inside a kernel. It never changes: `t += 1` binds `t` to a new one."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        """An axis that may be short has a traced length."""
        pairs = zip(self.sides, self.extents(), strict=True)
        return tuple(
            Length(extent.count(side), side, extent) if may_be_short(extent) else side for side, extent in pairs
        )

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def T(self) -> "Tile":
        return Tile(_core.transpose(self.expr), 2) if self.ndim == 2 else self

    def view(self, dtype: Any) -> "Tile":
        """The same bits as another dtype of that size."""
        trace.current().mark_line()
        return Tile.combine([self], lambda exprs: _core.bit_cast(exprs[0], unknowns.dtype_code(dtype)))

    def reshape(self, *shape: Any) -> "Tile":
        trace.inside_grid("`reshape`").default_tiles.has_matrices = True
        given = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        sides = [side_of(size) for size in given]
        elements = math.prod(self.sides)
        if sides.count(-1) == 1 and 0 not in sides:
            sides[sides.index(-1)] = elements // -math.prod(sides)
        if len(sides) > 2 or math.prod(sides) != elements or min(sides, default=1) < 1:
            raise CompileError(
                f"a tile of shape {self.sides} cannot become {tuple(sides)}; tiles have at most two axes"
            )
        if len(sides) == 2:
            return Tile(_core.reshape(self.along(COLUMN if sides[1] == 1 else ROW), *sides), 2)
        if len(sides) == self.ndim:
            return self
        if not sides:
            return Tile(self.expr)
        return Tile.vector({COLUMN: self.expr} if elements == self.expr.rows > 1 else {ROW: self.reshape(1, -1).expr})

    def __getitem__(self, key: Any) -> "Tile":
        keys = spelled_out(key, self.ndim, f"a tile of shape {self.sides}")
        given = [index for index in keys if index is not None]
        part = self if all(map(is_whole, given)) else self._part(given)
        if len(given) == len(keys):
            return part
        if any(isinstance(index, Tile) and index.ndim for index in given):
            raise CompileError("a tile takes a tile of indices or a new axis, not both at once")
        sides = iter(part.sides)
        return part.reshape([1 if x is None else next(sides) for x in keys if x is None or isinstance(x, slice)])

    def positions(self, axis: int) -> "Tile":
        return positions(self.sides[axis]).with_extents([self.extents()[axis]])

    def _part(self, keys: Sequence[Any]) -> "Tile":
        trace.inside_grid("indexing a tile")
        axes = (0, 1) if self.ndim == 2 else (ROW if ROW in self.forms else COLUMN,)
        expr, indices = self.expr, {}
        for axis, key, side, extent in zip(axes, keys, self.sides, self.extents(), strict=True):
            if isinstance(key, slice):
                expr = _core.slice_tile(expr, axis, *_span_of(key, side, may_be_short(extent)))
            else:
                indices[axis] = _position_in(key, side, may_be_short(extent))
        if any(getattr(index, "ndim", 0) for index in indices.values()):
            if self.ndim == 2 and len(indices) == 1:
                ((axis, index),) = indices.items()
                across = Tile(expr, 2).positions(1 - axis)
                indices = {0: index[:, None], 1: across} if axis == 0 else {0: across[:, None], 1: index}
            return Tile.combine([indices.get(0, 0), indices.get(1, 0)], lambda at: _core.gather_tile(expr, *at))
        for axis, index in indices.items():
            expr = _core.pick_tile(expr, axis, scalar_of(index))
        left = [axis for axis in axes if axis not in indices]
        return Tile.vector({left[0]: expr}) if len(left) == 1 else Tile(expr, len(left))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise CompileError(
            "a tile cannot be changed. To write an array, index it once, as in `out[i, rows] = ...`; to change part of "
            "a tile, use `zl.where` or a `zl.scratch` buffer"
        )

    def __iter__(self) -> NoReturn:
        raise CompileError("a tile cannot be iterated over; use a reduction, or index it")

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function.__name__ in ("all", "any", "argmax", "argmin", "cumsum", "max", "mean", "min", "reshape", "sum"):
            return getattr(self, function.__name__)(*args[1:], **kwargs)
        return super().__array_function__(function, types, args, kwargs)

    def __matmul__(self, other: Any) -> "Tile":
        return dot(self, other)

    def __rmatmul__(self, other: Any) -> "Tile":
        return dot(other, self)

    __imatmul__ = __matmul__

    def sum(self, axis: int | None = None, keepdims: bool = False) -> "Tile":
        """Integers and bools are summed in int64, and narrow floats in float32."""
        return self._reduce(_core.sum, axis, keepdims)

    def mean(self, axis: int | None = None, keepdims: bool = False) -> "Tile":
        return self._reduce(_core.mean, axis, keepdims)

    def max(self, axis: int | None = None, keepdims: bool = False) -> "Tile":
        return self._reduce(_core.max, axis, keepdims)

    def min(self, axis: int | None = None, keepdims: bool = False) -> "Tile":
        return self._reduce(_core.min, axis, keepdims)

    def any(self, axis: int | None = None, keepdims: bool = False) -> "Tile":
        return Tile.record(DType.bool, [self]).max(axis, keepdims)

    def all(self, axis: int | None = None, keepdims: bool = False) -> "Tile":
        return Tile.record(DType.bool, [self]).min(axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> "Tile":
        """The first place of the greatest element, or of a NaN, counted from the tile's start."""
        return self._locate(_core.argmax, Tile.max, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> "Tile":
        return self._locate(_core.argmin, Tile.min, axis, keepdims)

    def cumsum(self, axis: int | None = None) -> "Tile":
        trace.inside_grid("`cumsum`")
        axes = self.axes_named(axis)
        if len(axes) != 1:
            raise CompileError(f"`cumsum` of a tile of shape {self.sides} needs one axis")
        if self.ndim == 2:
            return Tile(_core.cumsum(self.expr, axes[0]), 2)
        return Tile.vector({along: _core.cumsum(form, along) for along, form in self.forms.items()})

    def axes_named(self, axis: int | Sequence[int] | None) -> list[int]:
        given = range(self.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        if not all(-self.ndim <= operator.index(each) < self.ndim for each in given):
            raise CompileError(f"a tile of shape {self.sides} has no axis {axis}")
        return sorted({each % self.ndim for each in given})

    def _reduce(self, reduce: Callable[[Expr, int], Expr], axis: int | None, keepdims: bool) -> "Tile":
        trace.inside_grid("a reduction")
        axes = self.axes_named(axis)
        if not axes:
            return self
        if self.ndim == 1:
            expr = reduce(self.expr, ROW if ROW in self.forms else COLUMN)
            return Tile.vector({COLUMN: expr, ROW: expr}) if keepdims else Tile(expr)
        expr = reduce(self.expr, axes[0])
        if len(axes) == 2:
            return Tile(reduce(expr, 1), 2 if keepdims else 0)
        return Tile(expr, 2) if keepdims else Tile.vector({1 - axes[0]: expr})

    def _locate(
        self, locate: Callable[[Expr, int], Expr], extreme: Callable[..., "Tile"], axis: int | None, keepdims: bool
    ) -> "Tile":
        axes = self.axes_named(axis)
        if not axes:
            raise CompileError("a scalar has no place of an extreme")
        if len(axes) == 1:
            return self._reduce(locate, axis, keepdims)
        row = extreme(self, 1)._reduce(locate, 0, False)
        cols = self._reduce(locate, 1, False)
        col = functions.where(positions(self.sides[0]) == row, cols, 0).sum()
        return Tile(Tile.record(DType.int32, [row * self.shape[1] + col]).expr, 2 if keepdims else 0)


class Length(Tile):
    """The length of a tile's axis that may be short. In a shape, it gives a new tile the same padding."""

    __slots__ = ("capacity", "extent", "site")

    def __init__(self, expr: Expr, capacity: int, extent: Extent, site: Hashable | None = None) -> None:
        super().__init__(expr, trend=Trend.MIXED)
        self.capacity = capacity
        self.extent = extent
        self.site = site  # of the loop, if its tile size is a default

    @classmethod
    def record(cls, op: str | DType, operands: Sequence[Any]) -> Any:
        return Tile.record(op, operands)


def may_be_short(extent: Extent) -> bool:
    return extent.end is not None or extent.first is not None


def _span_of(key: slice, side: int, is_short: bool) -> tuple[int, int, int]:
    span = range(side)[key]
    if not span:
        raise CompileError("this slice of the tile is empty, and a tile cannot be")
    if is_short and (span.step < 0 or min(operator.index(key.start or 0), operator.index(key.stop or 0)) < 0):
        raise CompileError("this axis of the tile may be short, so a slice of it cannot count from the end")
    return span.start, len(span), span.step


def _position_in(key: Any, side: int, is_short: bool) -> Any:
    index = index_of(key, "a tile's index")
    if is_short and (falls(index) or counts_from_end(index)):
        raise CompileError("this axis of the tile may be short; its last element is at `shape[axis] - 1`")
    if type(index) is int and not -side <= index < side and not trace.current().open_branches:
        raise CompileError(f"index {index} is outside an axis of a tile, which has size {side}")
    return wrapped(index, side)


def spelled_out(key: Any, ndim: int, what: str) -> list[Any]:
    """An index for each axis, among the key's Nones."""
    keys = list(key) if isinstance(key, tuple) else [key]
    taken = sum(index is not None and index is not ... for index in keys)
    if taken > ndim:
        raise CompileError(f"{what} has {ndim} axes, but is given {taken} indices")
    at = next((i for i, index in enumerate(keys) if index is ...), len(keys))
    keys[at : at + 1] = [slice(None)] * (ndim - taken)
    return keys


def is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index.start is None and index.stop is None and index.step is None


def side_of(size: Any) -> int:
    """The side of a tile that holds `size` elements. A size that is known at launch is pinned."""
    if hasattr(size, "capacity"):
        return int(size.capacity)
    if isinstance(size, Value) and size.known is None:
        raise CompileError(
            "a tile's size must be known when it is compiled: a number, an array's size, a tile range or part of a "
            "tile's `shape`"
        )
    return operator.index(size)


def positions(count: int) -> Tile:
    return Tile.vector({COLUMN: _core.row_indices(count), ROW: _core.col_indices(count)})


def filled(sides: Sequence[int], value: Any) -> Tile:
    """`value`, broadcast."""
    if len(sides) == 2:
        return Tile(_core.full(sides[0], sides[1], expr_of(value)), 2)
    shapes = {COLUMN: (sides[0], 1), ROW: (1, sides[0])}
    axes = value.forms if isinstance(value, Value) and value.ndim else shapes
    return Tile.vector({axis: _core.full(*shapes[axis], expr_of(value, axis)) for axis in axes})


def dot(a: Any, b: Any, acc: Any = None) -> Tile:
    """`a @ b`, or `acc + a @ b` as one operation. The result is float32, unless they are float64 or integers."""
    a, b = operand(a), operand(b)
    trace.inside_grid("`@`").default_tiles.has_products = True
    for x in (a, b):
        if not isinstance(x, Tile) or x.ndim == 0:
            raise CompileError("`@` needs tiles; to scale one, use `*`")
    for x, other in ((a, b), (b, a)):
        if x.expr.dtype.name.startswith(("bool", "float8")) or is_float(x) < is_float(other):
            raise CompileError(
                f"`@` takes float32, bfloat16 or float16, not {x.dtype}, or else float64 or two tiles of integers; "
                "convert it with `.astype`"
            )
    if a.sides[-1] != b.sides[0]:
        raise CompileError(f"`@` cannot multiply tiles of shapes {a.sides} and {b.sides}: the inner sizes differ")
    left, right = a.along(ROW), b.along(COLUMN)
    if a.ndim == b.ndim == 2:
        if isinstance(acc, Tile) and acc.sides == (left.rows, right.cols) and acc.expr.dtype is DType.float32:
            return Tile(_core.dot_add(left, right, acc.expr), 2)
        product = Tile(_core.dot(left, right), 2)
    elif a.ndim == b.ndim:
        product = Tile(_core.dot(left, right))
    else:
        product = Tile.vector({COLUMN if b.ndim == 1 else ROW: _core.dot(left, right)})
    return product if acc is None else Tile.record("add", [acc, product])
