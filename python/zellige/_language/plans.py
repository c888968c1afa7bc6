"""Attention's plans as arguments of a kernel."""

import dataclasses
import operator
from typing import Any

from zellige import _core
from zellige._core import CompileError
from zellige._language import access, launch, trace
from zellige._language.ranges import Loop, TileRange
from zellige._language.tile import Tile
from zellige._language.values import expr_of, integer, operand, scalar_of


@dataclasses.dataclass(frozen=True)
class PlanKind:
    """All that a trace depends on. Another mask or other lengths compile nothing."""

    has_batch: bool
    has_heads: bool


class PlanParameter:
    """What a kernel's body gets for a plan."""

    def __init__(self, name: str, number: int, kind: PlanKind) -> None:
        self.name, self.number, self.kind = name, number, kind

    def __repr__(self) -> str:
        return f"<plan `{self.name}`>"

    def visits(self, queries: int, keys: int) -> "Visits":
        """Outside any grid: the plan in blocks of so many queries and keys."""
        state = trace.current("a plan")
        if state.in_grid:
            raise CompileError(f"`{self.name}.visits` must stand outside any grid")
        shape = operator.index(queries), operator.index(keys)
        state.hints += [("tile", queries), ("tile", keys)]
        state.visits.append((self.number, *shape))
        return Visits(self, *shape)


class Visits:
    def __init__(self, plan: PlanParameter, queries: int, keys: int) -> None:
        self._plan, self._queries, self._keys = plan, queries, keys
        self._core = _core.Visits(queries, keys)

    def of(self, queries: Any, b: Any = None, h: Any = None) -> Loop:
        """A loop over the blocks of keys that any of these queries can see."""
        state, plan = trace.inside_grid("a plan's visits"), self._plan
        if not isinstance(queries, TileRange) or queries.capacity != self._queries or not queries.starts_at_multiple:
            raise CompileError(f"these visits take a range of `zl.grid(q_len, tile={self._queries})`, not {queries!r}")
        self._require_size(2, queries.end)
        indices = []
        for axis, (index, is_read) in enumerate([(b, plan.kind.has_batch), (h, plan.kind.has_heads)]):
            if index is None and is_read:
                raise CompileError(f"`{plan.name}` was planned with `{('batch', 'heads')[axis]}`; pass `{'bh'[axis]}`")
            indices.append(scalar_of(integer(0 if index is None else index, "`b` or `h`")))
            if is_read:
                self._require_size(axis, state.ends.get(_core.value_id(indices[-1])))
        row = self._core.row(indices[0], indices[1], scalar_of(queries.start // self._queries))
        kv_len = Tile(self._core.kv_len(), known=self._size(3))

        def item(number: _core.Expr) -> Visit:
            visit = self._core.visit(row, number)
            span = _core.Tiling(visit.first_key, kv_len.expr, self._keys).at(_core.Expr(0))
            keys = TileRange(Tile(span.start), self._keys, span.extent, kv_len)
            return Visit(keys, self._core, visit)

        return Loop(row.count, item)

    def _size(self, axis: int) -> launch.Known:
        number = self._plan.number
        return launch.Known(lambda arguments: arguments[number].shape[axis], f"{self._plan.name}.shape[{axis}]")

    def _require_size(self, axis: int, end: Any) -> None:
        if isinstance(end, int) or (isinstance(end, Tile) and end.known):
            what = ("samples", "heads", "queries")[axis]
            planned = Tile(_core.Expr(0), known=self._size(axis))
            problem = f"`{self._plan.name}` was planned for {{}} {what}, but the loop runs over {{}}"
            access.require(operator.eq, planned, end, problem)


class Visit:
    """One block of keys."""

    def __init__(self, keys: TileRange, visits: _core.Visits, visit: _core.Visit) -> None:
        self.keys = keys
        self._visits, self._visit = visits, visit

    def hide(self, scores: Any, filler: Any = float("-inf")) -> Tile:
        """Puts `filler` where the mask hides a pair of this [queries, keys] tile. A whole block costs nothing."""
        trace.inside_grid("`hide`")
        scores = operand(scores)
        if not isinstance(scores, Tile) or scores.ndim != 2:
            raise CompileError(f"`hide` takes a tile of queries by keys, not {scores!r}")
        hidden = Tile(self._visits.hide(self._visit, scores.expr, expr_of(operand(filler))), 2)
        rows, cols = scores.extents()
        is_usual = cols.has_bounds_of(_core.Extent()) or cols.has_bounds_of(self.keys.extent)
        return hidden.with_extents([rows, self.keys.extent if is_usual else hidden.extents()[1]])
