"""What a traced `for` runs over: `zl.grid`, `zl.tiles` and `range`."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

from zellige import _core
from zellige._core import CompileError, DType, Expr, Extent
from zellige._language import trace
from zellige._language.counters import Trend
from zellige._language.default_tiles import LARGEST
from zellige._language.tile import Length, Tile, positions
from zellige._language.values import integer, scalar_of

DEFAULT: Any = type("Default", (), {"__repr__": lambda _: "<default>"})()


@dataclasses.dataclass(frozen=True, eq=False)
class TileRange:
    """One step's run of positions. It indexes an array as a slice does, and sizes an axis of a new tile."""

    start: Any
    capacity: int
    extent: Extent
    end: Any  # of the whole loop; None once shifted
    site: Hashable | None = None
    starts_at_multiple: bool = False  # of its capacity

    @property
    def size(self) -> Any:
        """How many positions it has: the tile size, or fewer in the last step."""
        count = self.extent.end
        return self.capacity if count is None else Length(count, self.capacity, self.extent, self.site)

    @property
    def stop(self) -> Any:
        return self.start + self.size

    @property
    def indices(self) -> Tile:
        """The positions, as an int64 vector."""
        return Tile.record("add", [positions(self.capacity), self.start]).with_extents([self.extent])

    def __add__(self, shift: Any) -> "TileRange":
        return TileRange(self.start + integer(shift, "a range's shift"), self.capacity, self.extent, None, self.site)

    def __sub__(self, shift: Any) -> "TileRange":
        return self.__add__(-shift)

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"<tile range of {self.capacity}>"

    def as_operand(self) -> NoReturn:
        raise CompileError("a tile range is no number; use its `.indices`, `.start` or `.size`")

    def _refuse(self, other: Any) -> NoReturn:
        self.as_operand()

    __mul__ = __rmul__ = __floordiv__ = __mod__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __iter__(self) -> NoReturn:
        raise CompileError("a tile range cannot be unpacked or iterated over; this loop has one axis")


@dataclasses.dataclass
class Loop:
    steps: Any  # how many; or of a grid, the tiling of each axis
    item: Callable[[Any], Any]  # from the step's number; or from a grid's ranges
    hints: tuple[bool, int, int] | None = None  # only a grid has them
    is_a_guess: bool = False  # Python could run it, so it means what it would if it were unrolled

    def __reversed__(self) -> "Loop":
        if self.hints is not None:
            raise CompileError("a grid's steps run in parallel, so it cannot be reversed")
        return Loop(self.steps, lambda step: self.item(_apply("subtract", _apply("subtract", self.steps, 1), step)))

    def __iter__(self) -> Iterator[Any]:
        raise CompileError(
            "a tile loop must be the whole iterable of a `for` statement, in a `@zl.kernel` or a `@zl.function` whose "
            "source Python can find. Mark a helper with `@zl.function`; comprehensions, `enumerate` and `zip` cannot "
            "take one, nor can code typed at the plain prompt or piped in"
        )


def _apply(op: str, *operands: Any) -> Expr:
    return _core.apply(op, [x if isinstance(x, Expr) else scalar_of(x) for x in operands])


class _Axis:
    def __init__(self, begin: Any, end: Any, tile: Any, site: Hashable, tiled_axes: int) -> None:
        state = trace.current()
        state.hints.append(("tile", tile))
        state.mark_line()
        begin, self.end = integer(begin, "a loop's start"), integer(end, "a loop's size")
        self.site = site if tile is DEFAULT else None
        self.tile = tile if tile is None else self._tile_size(state, tile, tiled_axes)
        self.is_shifted = not (isinstance(begin, int) and begin == 0)
        self.tiling = _core.Tiling(scalar_of(begin), scalar_of(self.end), self.tile or 1)

    def _tile_size(self, state: trace.Trace, tile: Any, tiled_axes: int) -> int:
        if tile is DEFAULT:
            return state.default_tiles.size(self.site, tiled_axes)
        size = operator.index(integer(tile, "`tile`"))
        if not 1 <= size <= LARGEST:
            raise CompileError(f"`tile` must be at least 1 and at most {LARGEST}, but is {size}")
        return size

    def item(self, span: _core.TileRange) -> Any:
        start = Tile(span.start, trend=Trend.MIXED)
        if self.tile is None:
            trace.current().ends[_core.value_id(start.expr)] = None if self.is_shifted else self.end
            return start
        return TileRange(start, self.tile, span.extent, self.end, self.site, not self.is_shifted)


def _site() -> Hashable:
    caller = sys._getframe(2)
    return caller.f_code, caller.f_lasti


def grid(*sizes: Any, tile: Any = DEFAULT, dynamic: bool = False, warpgroups: int = 0, stages: int = 0) -> Loop:
    """A parallel loop, over one axis or several. Each axis gives a tile range; with `tile=None`, a plain index.

    `tile` is one size for all axes or a tuple. The other options are hints, which never change a result: `dynamic`
    hands steps out as workers come free; on a GPU, `warpgroups` share a step's tiles, and `stages` steps of a loop are
    loaded at once.
    """
    state, site = trace.current("`zl.grid`"), _site()
    is_packed = len(sizes) == 1 and isinstance(sizes[0], tuple | list)
    sizes = tuple(sizes[0]) if is_packed else sizes
    tiles = tile if isinstance(tile, tuple | list) else [tile] * len(sizes)
    if not sizes or len(tiles) != len(sizes):
        raise CompileError(f"`zl.grid` has {len(sizes)} sizes and {len(tiles)} tile sizes; give each axis one of each")
    state.hints += [("warpgroups", warpgroups), ("stages", stages)]
    axes = [_Axis(0, size, tiles[i], (site, i), len(sizes)) for i, size in enumerate(sizes)]

    def item(spans: Sequence[_core.TileRange]) -> Any:
        items = tuple(map(_Axis.item, axes, spans))
        return items if is_packed or len(items) > 1 else items[0]

    return Loop(
        [axis.tiling for axis in axes], item, (bool(dynamic), operator.index(warpgroups), operator.index(stages))
    )


def tiles(start: Any, stop: Any = None, /, *, tile: Any = DEFAULT) -> Loop:
    """A sequential loop inside a grid, over `[0, start)` or `[start, stop)`. The bounds may be traced."""
    trace.inside_grid("`zl.tiles`")
    begin, end = (0, start) if stop is None else (start, stop)
    axis = _Axis(begin, end, tile, _site(), 1)
    return Loop(axis.tiling.steps, lambda number: axis.item(axis.tiling.at(number)))


def steps(bounds: Sequence[Any]) -> Loop:
    """`range(*bounds)`, rolled."""
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    start, stop, step = (integer(bound, "a bound of `range`") for bound in (start, stop, step))
    if isinstance(step, int) and step == 0:
        raise CompileError("the step of `range` must not be zero")
    first, is_plain = _core.cast(scalar_of(start), DType.int64), isinstance(step, int) and step == 1
    if is_plain:
        count = _apply("subtract", stop, first)
    else:
        count = _apply("negative", _apply("floor_divide", _apply("subtract", first, stop), step))

    def item(number: Expr) -> Tile:
        apply = trace.current().integers.apply
        moved = number if is_plain else apply("multiply", [number, scalar_of(step)])
        return Tile(apply("add", [moved, first]), trend=Trend.RISES)

    return Loop(count, item)
