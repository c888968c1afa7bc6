"""Tiles: their shapes, reductions and products."""

import functools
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
    MOST_AXES,
    ROW,
    Value,
    broadcast,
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

Axes = int | Sequence[int] | None

_NUMPY_METHODS = frozenset(
    ("all", "any", "argmax", "argmin", "cumsum", "max", "mean", "min", "reshape", "sum", "swapaxes", "transpose")
)


class Tile(Value):
    """A scalar, or up to four axes of elements, inside a kernel. It never changes: `t += 1` binds `t` to a new one."""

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
        if self.ndim > 2:
            raise CompileError(
                f"`.T` of a tile of shape {self.sides} could mean two things; write `.mT` to swap the last two axes, "
                "or `.transpose` with all of them"
            )
        return self.transpose()

    @property
    def mT(self) -> "Tile":
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: Any) -> "Tile":
        """Axis `i` of the result is axis `axes[i]`; by default, the axes are reversed."""
        given = unpacked(axes) or range(self.ndim)[::-1]
        if len(given) != self.ndim or len(self.axes_named(given)) != self.ndim:
            raise CompileError(
                f"`transpose` takes each axis of a tile of shape {self.sides} once, as NumPy's does, unlike "
                f"{tuple(given)}; to swap two, use `swapaxes`"
            )
        return self.with_axes([operator.index(axis) % self.ndim for axis in given])

    permute = transpose

    def swapaxes(self, first: int, second: int) -> "Tile":
        (a,), (b,) = self.axes_named(first), self.axes_named(second)
        return self.with_axes([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    def with_axes(self, order: Sequence[int | None]) -> "Tile":
        """None is a new side of 1, and sides of 1 may be left out."""
        if list(order) == list(range(self.ndim)):
            return self
        require_rank([1 if axis is None else self.sides[axis] for axis in order])
        if len(order) > 1:
            trace.inside_grid("a tile").default_tiles.has_matrices = True
        if not self.ndim:
            return filled([1] * len(order), self)
        if self.ndim == 1:
            if not order:
                return Tile(self.expr)
            form = ROW if order[-1] == 0 else COLUMN
            expr, order = self.along(form), [axis if axis is None else form for axis in order]
        else:
            expr = self.expr
        if len(order) > 1:
            return Tile(_core.permute(expr, [-1 if axis is None else axis for axis in order]), len(order))
        axis = order[0] if order and order[0] is not None else -1
        form = ROW if axis == self.ndim - 1 else COLUMN
        expr = _core.permute(expr, [-1, axis] if form == ROW else [axis, -1])
        return Tile.vector({form: expr}) if order else Tile(expr)

    def dropping(self, axes: Sequence[int]) -> "Tile":
        return self.with_axes([axis for axis in range(self.ndim) if axis not in axes])

    def followed_by(self, count: int) -> "Tile":
        """So many new axes."""
        return self.with_axes([*range(self.ndim), *[None] * count])

    def view(self, dtype: Any) -> "Tile":
        """The same bits as another dtype of that size."""
        trace.current().mark_line()
        return Tile.combine([self], lambda exprs: _core.bit_cast(exprs[0], unknowns.dtype_code(dtype)))

    def reshape(self, *shape: Any) -> "Tile":
        trace.inside_grid("`reshape`").default_tiles.has_matrices = True
        sides = [side_of(size) for size in unpacked(shape)]
        elements = math.prod(self.sides)
        if sides.count(-1) == 1 and 0 not in sides:
            sides[sides.index(-1)] = elements // -math.prod(sides)
        if math.prod(sides) != elements or min(sides, default=1) < 1:
            raise CompileError(f"a tile of shape {self.sides} cannot become {tuple(sides)}")
        require_rank(sides)
        if len(sides) > 1:
            return Tile(_core.reshape(self.along(COLUMN if sides[-1] == 1 else ROW), sides), len(sides))
        if self.ndim and elements in self.sides:
            return self.with_axes([self.sides.index(elements)][: len(sides)])
        return Tile.vector({ROW: self.reshape(1, -1).expr}) if sides else self

    def __getitem__(self, key: Any) -> "Tile":
        keys = spelled_out(key, self.ndim, f"a tile of shape {self.sides}")
        given = [index for index in keys if index is not None]
        part = self if all(map(is_whole, given)) else self._part(given)
        if len(given) == len(keys):
            return part
        if any(map(is_gather, given)):
            raise CompileError("a tile takes a tile of indices or a new axis, not both at once")
        axes = iter(range(part.ndim))
        return part.with_axes([x if x is None else next(axes) for x in keys if x is None or isinstance(x, slice)])

    def positions(self, axis: int) -> "Tile":
        return positions(self.sides[axis]).with_extents([self.extents()[axis]])

    def _part(self, keys: Sequence[Any]) -> "Tile":
        trace.inside_grid("indexing a tile")
        expr, indices = self.expr, {}
        for axis, key, side, extent in zip(self.core_axes, keys, self.sides, self.extents(), strict=True):
            if not isinstance(key, slice):
                indices[axis] = _position_in(key, side, extent)
            elif not is_whole(key):
                expr = _core.slice_tile(expr, axis, *_span_of(key, side, may_be_short(extent)))
        if any(map(is_gather, indices.values())):
            if self.ndim == 1:
                elements = [indices.get(0, 0), indices.get(1, 0)]
            else:
                sliced = Tile(expr, self.ndim)
                elements = lined_up([indices.get(axis) for axis in self.core_axes], sliced.positions)
            return Tile.combine(elements, lambda at: _core.gather_tile(expr, at))
        for axis, index in indices.items():
            expr = _core.pick_tile(expr, axis, scalar_of(index))
        if self.ndim == 1:
            return Tile(expr) if indices else Tile.vector({self.core_axes[0]: expr})
        return Tile(expr, self.ndim).dropping(list(indices))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise CompileError(
            "a tile cannot be changed. To write an array, index it once, as in `out[i, rows] = ...`; to change part of "
            "a tile, use `zl.where` or a `zl.scratch` buffer"
        )

    def __iter__(self) -> NoReturn:
        raise CompileError("a tile cannot be iterated over; use a reduction, or index it")

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function.__name__ in _NUMPY_METHODS:
            return getattr(self, function.__name__)(*args[1:], **kwargs)
        return super().__array_function__(function, types, args, kwargs)

    def __matmul__(self, other: Any) -> "Tile":
        return dot(self, other)

    def __rmatmul__(self, other: Any) -> "Tile":
        return dot(other, self)

    __imatmul__ = __matmul__

    def sum(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        """Integers and bools are summed in int64, and narrow floats in float32."""
        return self._reduce(_core.sum, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        return self._reduce(_core.mean, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        return self._reduce(_core.max, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        return self._reduce(_core.min, axis, keepdims)

    def any(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        return Tile.record(DType.bool, [self]).max(axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        return Tile.record(DType.bool, [self]).min(axis, keepdims)

    def argmax(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        """The first place of the greatest element, or of a NaN, counted from the tile's start."""
        return self._locate(_core.argmax, Tile.max, axis, keepdims)

    def argmin(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        return self._locate(_core.argmin, Tile.min, axis, keepdims)

    def cumsum(self, axis: int | None = None) -> "Tile":
        trace.inside_grid("`cumsum`")
        axes = self.axes_named(axis)
        if len(axes) != 1:
            raise CompileError(f"`cumsum` of a tile of shape {self.sides} needs one axis")
        if self.ndim > 1:
            return Tile(_core.cumsum(self.expr, axes[0]), self.ndim)
        return Tile.vector({along: _core.cumsum(form, along) for along, form in self.forms.items()})

    def axes_named(self, axis: Axes) -> list[int]:
        given = range(self.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        if not all(-self.ndim <= operator.index(each) < self.ndim for each in given):
            raise CompileError(f"a tile of shape {self.sides} has no axis {axis}")
        return sorted({each % self.ndim for each in given})

    def _reduce(self, reduce: Callable[[Expr, int], Expr], axis: Axes, keepdims: bool) -> "Tile":
        trace.inside_grid("a reduction")
        axes = self.axes_named(axis)
        if not axes:
            return self
        if self.ndim == 1:
            expr = reduce(self.expr, ROW if ROW in self.forms else COLUMN)
            return Tile.vector({COLUMN: expr, ROW: expr}) if keepdims else Tile(expr)
        tile = Tile(functools.reduce(reduce, axes, self.expr), self.ndim)
        return tile if keepdims else tile.dropping(axes)

    def _locate(
        self, locate: Callable[[Expr, int], Expr], extreme: Callable[..., "Tile"], axis: Axes, keepdims: bool
    ) -> "Tile":
        axes = self.axes_named(axis)
        if not axes:
            raise CompileError("a scalar has no place of an extreme")
        if len(axes) == 1:
            return self._reduce(locate, axis, keepdims)
        first, rest = axes[0], axes[1:]
        outer = extreme(self, rest, True)._reduce(locate, first, True)
        places = self._locate(locate, extreme, rest, True)
        is_chosen = positions(self.sides[first]).followed_by(self.ndim - 1 - first) == outer
        inner = functions.where(is_chosen, places, 0).sum(first, True)
        place = Tile.record(DType.int32, [outer * math.prod(self.shape[axis] for axis in rest) + inner])
        return place if keepdims else place.dropping(axes)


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


def _position_in(key: Any, side: int, extent: Extent) -> Any:
    if hasattr(key, "capacity") and not isinstance(key, Tile):
        raise CompileError("a tile range indexes an array, not a tile; index the array once, as in `x[b, rows]`")
    index = index_of(key, "a tile's index")
    if type(index) is int and not -side <= index < side and not trace.current().open_branches:
        raise CompileError(f"index {index} is outside an axis of a tile, which has size {side}")
    if not may_be_short(extent) or not (falls(index) or counts_from_end(index)):
        return wrapped(index, side)
    end = extent.count(side) if extent.axis == Extent.SORTED_AXIS else extent.end
    return wrapped(index, side if end is None else Tile(end))


def spelled_out(key: Any, ndim: int, what: str) -> list[Any]:
    """An index for each axis, among the key's Nones."""
    keys = list(key) if isinstance(key, tuple) else [key]
    taken = sum(index is not None and index is not ... for index in keys)
    if taken > ndim:
        raise CompileError(f"{what} has {ndim} axes, but is given {taken} indices")
    at = next((i for i, index in enumerate(keys) if index is ...), len(keys))
    keys[at : at + 1] = [slice(None)] * (ndim - taken)
    return keys


def unpacked(sizes: tuple[Any, ...]) -> Sequence[Any]:
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


def require_rank(sides: Sequence[int]) -> None:
    if len(sides) > MOST_AXES:
        raise CompileError(
            f"this would be a tile of shape {tuple(sides)}, but tiles have at most four axes; give the others one "
            "index each, such as a grid's axis with `tile=None`"
        )


def is_gather(index: Any) -> bool:
    return isinstance(index, Value) and index.ndim > 0


def place_of_gathered_axes(indices: Sequence[Any]) -> int:
    """How many axes of the result come before those of the tiles among the indices. None is an axis that stays."""

    def place(entries: Sequence[Any]) -> int:
        places = [i for i, x in enumerate(entries) if x is not None]
        return places[0] if places[-1] - places[0] == len(places) - 1 else 0

    # They come first if a slice parts their indices. To NumPy a single index is one of those, and not to PyTorch.
    if place(indices) != place([x for x in indices if x is None or is_gather(x)]):
        raise CompileError(
            "NumPy and PyTorch order the axes of this tile differently, because a slice or a range stands "
            "between a single index and a tile of them; take the single one first, as in `x.at[i][rows, order]`"
        )
    return place(indices)


def lined_up(indices: Sequence[Any], vector_at: Callable[[int], Any]) -> list[Any]:
    """The indices, so that they broadcast to NumPy's result. Each None gives it an axis, of `vector_at(its place)`."""
    gathered = broadcast([(), *(x.sides for x in indices if is_gather(x))])
    first = place_of_gathered_axes(indices) if gathered else 0
    kept = [place for place, x in enumerate(indices) if x is None]
    result = [x.followed_by(len(kept) - first) if is_gather(x) else x for x in indices]
    for number, place in enumerate(kept):
        if (vector := vector_at(place)) is not None:
            result[place] = vector.followed_by(len(kept) - 1 - number + len(gathered) * (number < first))
    return result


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
    if len(sides) > 1:
        return Tile(_core.broadcast_to(expr_of(value), sides), len(sides))
    shapes = {COLUMN: (sides[0], 1), ROW: (1, sides[0])}
    axes = value.forms if isinstance(value, Value) and value.ndim else shapes
    return Tile.vector({axis: _core.broadcast_to(expr_of(value, axis), shapes[axis]) for axis in axes})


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
    if a.sides[-1] != b.sides[-min(b.ndim, 2)]:
        raise CompileError(f"`@` cannot multiply tiles of shapes {a.sides} and {b.sides}: the inner sizes differ")
    left, right = a.along(ROW), b.along(COLUMN)
    sides = (*broadcast([a.sides[:-2], b.sides[:-2]]), left.rows, right.cols)
    vectors = [axis for axis, x in enumerate((a, b), len(sides) - 2) if x.ndim == 1]
    if not vectors and isinstance(acc, Tile) and acc.sides == sides and acc.expr.dtype is DType.float32:
        return Tile(_core.dot_add(left, right, acc.expr), len(sides))
    product = Tile(_core.dot(left, right), len(sides)).dropping(vectors)
    return product if acc is None else Tile.record("add", [acc, product])
