"""What `array[key]` means: a scalar, a tile that is one block of the array, or a gather."""

import dataclasses
import operator
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from zellige import _core
from zellige._core import Atomic, CompileError, DType, Expr, Extent
from zellige._language import launch, trace
from zellige._language.counters import Counter
from zellige._language.ranges import TileRange
from zellige._language.tile import (
    Length,
    Tile,
    is_gather,
    is_whole,
    lined_up,
    place_of_gathered_axes,
    positions,
    require_rank,
    spelled_out,
)
from zellige._language.values import (
    COLUMN,
    ROW,
    Value,
    broadcast,
    counts_from_end,
    expr_of,
    falls,
    formula_of,
    index_of,
    integer,
    operand,
    scalar_of,
    shared_forms,
    wrapped,
)

if TYPE_CHECKING:
    from zellige._language.array import Array


@dataclasses.dataclass(eq=False)
class Run:
    """Evenly spaced positions along one axis."""

    start: Any
    size: int
    extent: Extent = dataclasses.field(default_factory=Extent)
    may_be_cut: bool = False  # a slice that may cross an edge of the array, and then stops there
    ends_with_array: bool = False  # all that lie in the array are meant
    step: int = 1
    site: Hashable | None = None

    def index(self, tile_axis: int, ref: _core.Ref, axis: int) -> _core.Index:
        start = scalar_of(self.start)
        if self.may_be_cut:
            return _core.slice_index(tile_axis, start, self.size, self.extent.end)
        end = ref.size(axis) if self.ends_with_array and self.extent.end else None
        return _core.range_index(tile_axis, _core.TileRange(start, self.size, self.extent, end))

    def make_room_for(self, stored: Extent) -> None:
        """Before a scatter, as the core does before a store."""
        count = self.extent.end or scalar_of(self.size)
        skipped = _core.positions_skipped(scalar_of(self.start), count, stored, self.size)
        if skipped is not None:
            self.start, self.extent = self.start + Tile(skipped), Extent(end=(Tile(count) - Tile(skipped)).expr)

    def indices(self, length: Any) -> Tile:
        extent = self.extent
        if self.may_be_cut:
            part = _core.slice_index(ROW, scalar_of(self.start), self.size, extent.end)
            extent = _core.slice_extent(part, scalar_of(length))
        return Tile.record("add", [positions(self.size) * self.step, self.start]).with_extents([extent])


def axis_name(size: Any) -> str | None:
    """If it is the size of an argument's axis."""
    if isinstance(size, launch.PinnedSize):
        return size.axis
    return size.known.axis if isinstance(size, Value) and size.known else None


def is_known(size: Any) -> bool:
    return not isinstance(size, Value) or size.known is not None


def require(holds: Any, a: Any, b: Any, message: str) -> None:
    """A call that fails this finds no trace to serve it, and so arrives here, at the user's line."""
    state, first, second = trace.current(), formula_of(a), formula_of(b)
    key = (holds, *(x if isinstance(x, int) else id(x) for x in (a, b)))
    if key in state.checked:
        return
    if not state.assume(lambda arguments: holds(first(arguments), second(arguments)), bool):
        raise CompileError(message.format(first(state.arguments), second(state.arguments)))
    state.checked[key] = (a, b)  # which keeps their ids theirs


def _require_index(index: int, length: Any, where: str) -> None:
    """Later calls check only the furthest index of each axis."""
    state, size, reach = trace.current(), formula_of(length), max(index, ~index)
    key = length if isinstance(length, int) else size
    if reach > state.checked.get(key, -1):
        if not state.assume(lambda arguments: size(arguments) > reach, bool, key):
            raise CompileError(f"index {index} is outside {where}, which has size {size(state.arguments)}")
        state.checked[key] = reach


def run_of_range(span: TileRange, length: Any, where: str) -> Run:
    end, name = span.end, axis_name(span.end)
    is_all = end is length or (isinstance(end, int) and isinstance(length, int) and end == length)
    if not is_all and name and is_known(length):
        is_all = axis_name(length) is not None
        problem = f"a range over {name}, which is {{}}, indexes {where}, which has size {{}}"
        if is_all:
            require(operator.eq, end, length, problem + "; they must be equal (`x.at[:n]` takes part of an array)")
        else:
            require(operator.le, end, length, problem + "; it would run past the end")
    return Run(span.start, span.capacity, span.extent, ends_with_array=is_all, site=span.site)


def _add_terms(x: Any, factor: int, terms: dict[int, tuple[Any, int]]) -> int:
    """Expands `factor * x` into multiples of scalars, and returns the constant that is left."""
    if not isinstance(x, Value):
        return int(x) * factor
    op, operands = x.terms or ("", ())
    if op in ("add", "subtract"):
        return _add_terms(operands[0], factor, terms) + _add_terms(
            operands[1], factor * (1 if op == "add" else -1), terms
        )
    if op == "negative":
        return _add_terms(operands[0], -factor, terms)
    if op == "multiply":
        # An int is the better multiplier, since a size would have to be pinned.
        other, multiplier = sorted(operands, key=lambda each: (is_known(each), isinstance(each, int)))
        if isinstance(multiplier, int) or (is_known(multiplier) and not is_known(other)):
            return _add_terms(other, factor * int(multiplier), terms)
    terms[id(x)] = (x, terms.get(id(x), (x, 0))[1] + factor)
    return 0


def distance(start: Any, stop: Any) -> int | Length | None:
    """`stop - start`, if all that is traced cancels or can be pinned."""
    terms: dict[int, tuple[Any, int]] = {}
    constant = _add_terms(stop, 1, terms) + _add_terms(start, -1, terms)
    left = [(x, factor) for x, factor in terms.values() if factor]
    if len(left) == 1 and isinstance(length := left[0][0], Length) and (left[0][1], constant) == (1, 0):
        return length
    return constant + sum(int(x) * factor for x, factor in left) if all(x.known for x, _ in left) else None


def _run_of_slice(part: slice, length: Any, where: str) -> Run:
    if isinstance(length, Length) and is_whole(part):
        return Run(0, length.capacity, length.extent, ends_with_array=True, site=length.site)
    start, stop, step = (x if x is None else integer(x, "a slice's bound") for x in (part.start, part.stop, part.step))
    step = 1 if step is None else operator.index(step)
    is_traced = not (is_known(start) and is_known(stop))
    needs_length = stop is None or any(map(counts_from_end, (start, stop)))
    is_traced |= any(isinstance(bound, Counter) and bound < 0 and not falls(bound) for bound in (start, stop))
    if is_traced and (needs_length or step != 1):
        size = None
    elif needs_length or step != 1 or (isinstance(length, int) and not is_traced and not isinstance(start, Value)):
        if not is_known(length):
            raise CompileError(f"the size of {where} is known only inside the grid, so it cannot be pinned")
        span = range(operator.index(length))[start:stop:step]
        return _nonempty(Run(span.start, len(span), step=step), where)
    else:
        start = 0 if start is None else start
        size = distance(start, stop)
        for bound in (start, stop):
            if isinstance(bound, Value) and bound.known:
                require(operator.ge, bound, 0, "a computed bound of a slice must not be negative, but is {}")
    if size is None:
        raise CompileError(
            f"the length of this slice of {where} must be known when it is compiled; write `start : start + 64`, or "
            "loop over `zl.tiles(start, stop)`"
        )
    start = wrapped(start, length)
    if isinstance(size, Length):
        return Run(start, size.capacity, Extent(end=size.expr), may_be_cut=True)
    return _nonempty(Run(start, size, may_be_cut=True), where)


def _nonempty(run: Run, where: str) -> Run:
    if run.size < 1:
        raise CompileError(f"this slice of {where} is empty, and a tile cannot be; return early, or use `zl.tiles`")
    return run


def position(index: Any, length: Any, where: str) -> Any:
    """A scalar, or a tile of positions."""
    index = index_of(index, "an index")
    # Under a traced `if`, the access may never run.
    if type(index) is int and is_known(length) and not trace.current().open_branches:
        _require_index(index, length, where)
    return wrapped(index, length)


def _gives_axis(entry: Any) -> bool:
    return entry is None or isinstance(entry, Run)


def numbered_keys(array: "Array", key: Any) -> list[tuple[int, Any]]:
    """An index for each of the array's axes and a None for each new one, with the number of the axis at hand."""
    keys = spelled_out(key, array.ndim, array.storage.name)
    return [(sum(index is not None for index in keys[:i]), index) for i, index in enumerate(keys)]


class Access:
    def __init__(self, array: "Array", key: Any) -> None:
        self.array, self.ref = array, array.ref
        self.indices: list[Any] = []  # for each of the array's axes: a Run, a scalar or a tile
        entries = []  # the same, with a None for each new axis
        for axis, index in numbered_keys(array, key):
            if index is not None:
                read: Any = {TileRange: run_of_range, slice: _run_of_slice}.get(type(index), position)
                self.indices.append(read(index, array.shape[axis], f"axis {axis} of {array.storage.name}"))
                if is_whole(index) and not array.storage.is_local and not isinstance(array.shape[axis], Length):
                    self.indices[-1].extent = Extent(axis=Extent.WHOLE_AXIS)
            entries.append(None if index is None else self.indices[-1])

        self._entries = entries
        self.axes: list[Any] = [x for x in entries if _gives_axis(x)]  # of the tile; an int is gathered
        gathers = [x.sides for x in self.indices if is_gather(x)]
        if gathers:
            first = place_of_gathered_axes([None if _gives_axis(x) else x for x in entries])
            self.axes[first:first] = broadcast(gathers)
        self.sides = tuple(1 if x is None else x if isinstance(x, int) else x.size for x in self.axes)
        require_rank(self.sides)
        runs = [x for x in self.axes if isinstance(x, Run)]
        self.is_block = bool(runs) and not gathers
        for axis, run in enumerate(self.indices):
            if self.is_block and isinstance(run, Run) and run.step != 1:  # through a view, it is still a block
                self.ref = self.ref.slice(axis, scalar_of(run.start), scalar_of(run.size), run.step)
                run.start, run.step = 0, 1
        sites = [x.site if isinstance(x, Run) else None for x in self.axes]
        trace.current().default_tiles.note(list(zip(sites, self.sides, strict=True)))

    def read(self, indices: Sequence[_core.Index]) -> Expr:
        return self.ref.load(indices)

    def load(self) -> Tile:
        ref = self.ref
        if not self.is_block:
            elements = self._elements()
            tile = Tile.combine(elements, ref.at) if elements else Tile(ref.at([]))
            return tile if tile.sides == self.sides else tile.reshape(self.sides)
        rank = len(self._block_axes())
        if rank > 1:
            tile = Tile(self.read(self._block(range(rank))), rank)
        else:
            tile = Tile.vector({axis: self.read(self._block((axis,))) for axis in (COLUMN, ROW)})
        loaded = iter(range(rank))
        return tile if rank == len(self.axes) else tile.with_axes([x and next(loaded) for x in self.axes])

    def write(self, value: Any, atomic: Atomic | None = None) -> Tile | None:
        """An atomic on one element gives its old value."""
        ref, value = self.ref, operand(value)
        sides = value.sides if isinstance(value, Value) else ()
        if len(sides) > len(self.sides) or any(
            a not in (1, b) for a, b in zip(sides[::-1], self.sides[::-1], strict=False)
        ):
            raise CompileError(
                f"a tile of shape {sides} cannot be written to part of {self.array.storage.name} of shape {self.sides}"
            )
        self.array.storage.is_written = True
        if atomic and not self.sides and not self.array.storage.is_local:
            return Tile(ref.fetch_and_update(atomic, [*map(scalar_of, self.indices)], scalar_of(value)))
        if self.is_block and (atomic is None or (atomic is Atomic.add and ref.dtype is not DType.int64)):
            for run in filter(None, self.axes):
                run.may_be_cut = False  # a store writes all of a slice, as of a range
            rank = len(self._block_axes())
            if rank < len(self.axes) and sides:
                value = value.dropping([i for i, x in enumerate(self.axes[-len(sides) :]) if x is None])
            axes = range(rank) if rank > 1 else shared_forms([value])[-1:]
            (ref.atomic_add if atomic else ref.store)(self._block(axes), expr_of(value, ROW if rank > 1 else axes[0]))
        else:
            self._scatter(value, atomic)
        return None

    def _scatter(self, value: Any, atomic: Atomic | None) -> None:
        ref, is_extreme = self.ref, atomic in (Atomic.min, Atomic.max)
        if isinstance(value, Tile):
            for run, side, extent in zip(self.axes[::-1], value.sides[::-1], value.extents()[::-1], strict=False):
                if isinstance(run, Run) and run.may_be_cut and run.size == side:
                    run.make_room_for(extent)
        if self.sides and getattr(value, "sides", ()) == self.sides and not is_extreme:
            # Along a run, as in a block, what a slice left out is written.
            pairs = zip(self.axes, value.extents(), strict=True)
            value = value.with_extents(
                [Extent(None, x.length, x.length, x.axis) if isinstance(run, Run) else x for run, x in pairs]
            )
        operands = [*self._elements(), value]
        axis = shared_forms(operands)[-1] if len(self.sides) == 1 else ROW
        *indices, expr = (expr_of(x, axis) if self.sides else scalar_of(x) for x in operands)
        if atomic and is_extreme:
            ref.update_at(atomic, indices, expr)
        else:
            (ref.add_at if atomic else ref.set)(indices, expr)

    def _block_axes(self) -> list[Any]:
        """Those of the tile that the core loads or stores. It has no new axes, but for a matrix's."""
        return self.axes if len(self.axes) == 2 else [x for x in self.axes if x is not None]

    def _block(self, tile_axes: Sequence[int]) -> list[_core.Index]:
        axes = self._block_axes()
        return [
            x.index(tile_axes[axes.index(x)], self.ref, axis) if isinstance(x, Run) else _core.Index(scalar_of(x))
            for axis, x in enumerate(self.indices)
        ]

    def _elements(self) -> list[Any]:
        """The indices as scalars and tiles that broadcast to the tile's shape."""

        def vector_at(place: int) -> Tile | None:
            run, axis = self._entries[place], sum(x is not None for x in self._entries[:place])
            return None if run is None else run.indices(self.array.shape[axis])

        indices = lined_up([None if _gives_axis(x) else x for x in self._entries], vector_at)
        return [x for x in indices if x is not None]
