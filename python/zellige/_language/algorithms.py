"""Joins, scans, sorting and random numbers: NumPy's ranks and axes over the core's zellige/algorithms.h."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from zellige import _core
from zellige._core import CompileError, DType, Expr
from zellige._language import trace
from zellige._language.tile import Tile, may_be_short
from zellige._language.values import ROW, expr_of, operand, shared_forms


class _Lines:
    """Tiles of one rank as the core takes them, and the core's axis for the given one."""

    def __init__(self, what: str, tiles: Any, axis: int) -> None:
        trace.inside_grid(f"`zl.{what}`")
        self.is_tuple = isinstance(tiles, tuple | list)
        self.tiles = [operand(x) for x in (tiles if self.is_tuple else [tiles])]
        ranks = {getattr(x, "ndim", 0) for x in self.tiles}
        if len(ranks) != 1 or 0 in ranks:
            raise CompileError(f"`zl.{what}` takes tiles of one rank, and no scalars, unlike {tiles!r}")
        self.ndim, (axis,) = ranks.pop(), self.tiles[0].axes_named(operator.index(axis))
        self.axis = axis if self.ndim > 1 else shared_forms(self.tiles)[-1]
        self.exprs = [x.along(self.axis) for x in self.tiles]

    def tile(self, expr: Expr) -> Tile:
        """An operator gets the planes of a tile of more than two axes."""
        return Tile(expr, len(expr.sides)) if self.ndim > 1 else Tile.vector({self.axis: expr})

    def packed(self, tiles: Sequence[Tile]) -> Any:
        return tuple(tiles) if self.is_tuple else tiles[0]

    def operator(self, combine: Callable[[Any, Any], Any]) -> Callable[[list[Expr], list[Expr]], list[Expr]]:
        def on_exprs(*sides: list[Expr]) -> list[Expr]:
            result = combine(*(self.packed([*map(self.tile, side)]) for side in sides))
            parts = result if isinstance(result, tuple | list) else [result]
            return [expr_of(operand(x), min(self.axis, ROW)) for x in parts]

        return on_exprs


def concatenate(tiles: Sequence[Any], axis: int = 0) -> Tile:
    """A short tile is followed at once by the next."""
    if isinstance(axis, Tile) and axis.ndim:
        raise CompileError("`zl.concatenate` takes its tiles as one list, and then an axis")
    lines = _Lines("concatenate", tiles, axis)
    return lines.tile(_core.concatenate(lines.exprs, lines.axis))


def stack(tiles: Sequence[Any], axis: int = 0) -> Tile:
    """Along a new axis."""
    given = [x if isinstance(x, Tile) else Tile(expr_of(x)) for x in map(operand, tiles)]
    if len({x.sides for x in given}) != 1:
        raise CompileError(f"`zl.stack` takes tiles of one shape, unlike {tiles!r}")
    if not -given[0].ndim - 1 <= operator.index(axis) <= given[0].ndim:
        raise CompileError(f"`zl.stack` cannot give {tiles!r} a new axis {axis}")
    place = axis % (given[0].ndim + 1)
    return concatenate([x[(slice(None),) * place + (None,)] for x in given], place)


def interleave(tiles: Sequence[Any], axis: int = -1) -> Tile:
    """The first position of each tile along the axis, then the second of each, and so on."""
    lines = _Lines("interleave", tiles, axis)
    return lines.tile(_core.interleave(lines.exprs, lines.axis))


def split(tile: Any, parts: int, axis: int = 0) -> list[Tile]:
    """Into equal parts."""
    lines, parts = _Lines("split", [tile], axis), operator.index(parts)
    side, extent = lines.tiles[0].sides[axis], lines.tiles[0].extents()[axis]
    if parts < 1 or side % parts or may_be_short(extent):
        raise CompileError(
            f"an axis of {'up to ' * may_be_short(extent)}{side} positions cannot be split into {parts} equal parts; "
            "slice the tile instead" + ", since its last step may be short" * may_be_short(extent)
        )
    size = side // parts
    return [lines.tile(_core.slice_tile(lines.exprs[0], lines.axis, part * size, size, 1)) for part in range(parts)]


def take_along_axis(tile: Any, indices: Any, axis: int = -1) -> Tile:
    """As NumPy's, but an index outside the tile, a negative one included, gives zero."""
    lines = _Lines("take_along_axis", [tile, indices], axis)
    tile, indices = lines.tiles
    if lines.ndim == 1:
        return tile[indices]  # type: ignore[no-any-return]
    key = [tile.positions(each).followed_by(lines.ndim - 1 - each) for each in range(lines.ndim)]
    key[lines.axis] = indices
    return tile[tuple(key)]  # type: ignore[no-any-return]


def associative_scan(combine: Callable[[Any, Any], Any], tiles: Any, axis: int = 0, reverse: bool = False) -> Any:
    """Each element combined with all before it. `tiles` is a tile or a tuple of them, as are `combine`'s arguments."""
    lines = _Lines("associative_scan", tiles, axis)
    return lines.packed([*map(lines.tile, _core.scan(lines.exprs, lines.axis, lines.operator(combine), bool(reverse)))])


def reduce(combine: Callable[[Any, Any], Any], tiles: Any, axis: int = 0, keepdims: bool = False) -> Any:
    """All elements along the axis combined, in order, by an associative function. Of none, it gives zero."""
    lines = _Lines("reduce", tiles, axis)

    def dropped(expr: Expr) -> Tile:
        return Tile(expr) if lines.ndim == 1 else lines.tile(expr).dropping([lines.axis])

    reduced = _core.reduce(lines.exprs, lines.axis, lines.operator(combine))
    return lines.packed([*map(lines.tile if keepdims else dropped, reduced)])


def sort(tile: Any, axis: int = -1, descending: bool = False) -> Tile:
    """NaN counts as the greatest."""
    lines = _Lines("sort", [tile], axis)
    return lines.tile(_core.sort(lines.exprs[0], lines.axis, bool(descending))[0])


def argsort(tile: Any, axis: int = -1, descending: bool = False) -> Tile:
    """The int32 places, counted from the tile's start. Equal elements keep their order."""
    lines = _Lines("argsort", [tile], axis)
    return lines.tile(_core.sort(lines.exprs[0], lines.axis, bool(descending))[1])


def top_k(tile: Any, k: int, axis: int = -1) -> tuple[Tile, Tile]:
    """The `k` greatest elements, from the greatest on, and their int32 places."""
    lines = _Lines("top_k", [tile], axis)
    values, places = map(lines.tile, _core.top_k(lines.exprs[0], lines.axis, operator.index(k)))
    return values, places


def _random(draw: Callable[[Expr, Sequence[Expr]], Expr], seed: Any, counters: Sequence[Any]) -> Tile:
    trace.inside_grid("a random number")
    if any(isinstance(x, tuple | list) for x in counters):
        raise CompileError("a random number takes counters, not a shape, as in `(seed, r.indices[:, None], c.indices)`")
    return Tile.combine([operand(x) for x in (seed, *counters)], lambda exprs: draw(exprs[0], exprs[1:]))


def random_bits(seed: Any, *counters: Any) -> Tile:
    """uint32 that depend only on the seed and the counters: integers that broadcast, such as `rows.indices`."""
    return Tile.record(DType.uint32, [_random(_core.random_bits, seed, counters) >> 32])


def random_uniform(seed: Any, *counters: Any) -> Tile:
    """As `random_bits`, but float32 in [0, 1)."""
    return _random(_core.random_uniform, seed, counters)


def random_normal(seed: Any, *counters: Any) -> Tile:
    """As `random_bits`, but float32 of mean 0 and variance 1."""
    return _random(_core.random_normal, seed, counters)
