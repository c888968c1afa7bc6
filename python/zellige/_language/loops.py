"""What a rewritten `for` calls: it rolls or unrolls the loop, and finds what that carries."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from zellige import _core
from zellige._core import CompileError, Expr, Extent, is_same
from zellige._language import carry, ranges, trace
from zellige._language.carry import Form
from zellige._language.counters import MOST_UNROLLED, MOST_UNROLLED_BY_CHOICE, Counter
from zellige._language.names import UNSET, Body, Names, describe
from zellige._language.snapshot import MISSING
from zellige._language.tile import Tile

MOST_PASSES = 16
FOREVER = object()  # what a `while` runs over


@dataclasses.dataclass
class _Slot:
    """One leaf of a name that a loop rebinds."""

    initial: Any
    form: Form | None = None  # None while it is thought to stay as it is
    has_fixed_extents: bool = True
    axes: Sequence[int] = carry.BOTH


class _Steps:
    """Traces a loop's body until what it assumed of the carried values holds. Usually the first pass does."""

    def __init__(self, loop: ranges.Loop, body: Body, names: Names, targets: Sequence[str], stop: str) -> None:
        self.loop, self.body, self.names, self.stop = loop, body, names, stop
        self.before = {name: value for name, value in names.read().items() if name not in targets}
        self.slots = {name: [self._slot(leaf) for leaf in carry.leaves(value)] for name, value in self.before.items()}
        self.initial: list[Tile] = []

    def _slot(self, leaf: Any) -> _Slot:
        is_carried = self.loop.hints is None and isinstance(leaf, Tile) and leaf.known is None
        return _Slot(leaf, carry.common_form(leaf, leaf) if is_carried else None)

    def _carried(self) -> list[tuple[_Slot, Form]]:
        return [(slot, slot.form) for slots in self.slots.values() for slot in slots if slot.form]

    def _parts(self, tiles: Sequence[Tile]) -> list[Expr]:
        # An extent that no step changes stays outside the loop, where the back ends can reason about it.
        pairs = zip(self._carried(), tiles, strict=True)
        bare = (
            carry.with_bounds(tile, [Extent()] * tile.ndim) if slot.has_fixed_extents else tile
            for (slot, _), tile in pairs
        )
        return [part for tile in bare for part in carry.parts(tile)]

    def _place_of_stop(self) -> int:
        places = itertools.accumulate((1 + (tile.ndim == 1) for tile in self.initial), initial=0)
        stop = self.slots[self.stop][0] if self.stop else None
        return next((place for place, (slot, _) in zip(places, self._carried(), strict=False) if slot is stop), -1)

    def _bind(self, exprs: Sequence[Expr], is_last: bool = False) -> dict[str, Any]:
        parts, initial = iter(exprs), iter(self.initial)

        def leaf(slot: _Slot) -> Any:
            if slot.form is None:
                return slot.initial
            tile, first = carry.assemble(slot.form, parts, slot.axes if is_last else carry.BOTH), next(initial)
            tile.is_guess = self.loop.is_a_guess and isinstance(slot.initial, int)
            return carry.with_bounds(tile, first.extents()) if slot.has_fixed_extents else tile

        values = {
            name: carry.rebuild(self.before[name], iter([*map(leaf, slots)])) for name, slots in self.slots.items()
        }
        self.names.write(values)
        return values

    def _step(self, number: Any, exprs: Sequence[Expr] = ()) -> list[Expr]:
        if self.loop.hints is None:
            trace.current().integers.note_loop(number, self.loop.steps, self.loop.is_a_guess)
        values = self._bind(exprs)
        if self.stop:  # the core runs no step once it holds
            self.names.write(values | {self.stop: False})
        self.names.run(self.body, self.loop.item(number))
        after, holds = self.names.read(), True
        for name in list(self.slots):
            holds &= self._review(name, after.get(name, MISSING))
        if not holds:
            raise trace.Retrace
        leaves = (pair for x, slots in self.slots.items() for pair in zip(slots, carry.leaves(after[x]), strict=True))
        tiles = [carry.conform(leaf, slot.form) for slot, leaf in leaves if slot.form]
        for (slot, _), first, tile in zip(self._carried(), self.initial, tiles, strict=True):
            slot.axes = list(tile.forms)
            if slot.has_fixed_extents and not carry.same_bounds(first, tile):
                slot.has_fixed_extents = holds = False
        if not holds:
            raise trace.Retrace
        return self._parts(tiles)

    def _review(self, name: str, after: Any) -> bool:
        """Whether the pass assumed the right thing of this name. If not, the next pass will."""
        before, holds = self.before[name], True
        if before is UNSET and after is not UNSET and after is not MISSING:
            self.before[name] = carry.stand_in_for(after)
            self.slots[name] = [self._slot(leaf) for leaf in carry.leaves(self.before[name])]
            self._review(name, after)
            return False
        if after is MISSING or not carry.same_structure(before, after):
            return self._give_up(name, before, after)
        for slot, leaf in zip(self.slots[name], carry.leaves(after), strict=True):
            if slot.form is None and is_same(slot.initial, leaf):
                continue
            form = carry.common_form(slot.initial, leaf) if self.loop.hints is None else None
            if form is None:
                return self._give_up(name, slot.initial, leaf)
            holds &= form == slot.form
            slot.form = form
        return holds

    def _give_up(self, name: str, before: Any, after: Any) -> bool:
        del self.slots[name]
        if self.loop.hints is not None:
            reason = "{} rebinds it, but a grid's steps run in parallel and hand nothing on; use `zl.atomic_add`"
        elif after is MISSING:
            reason = "{} unbinds it"
        else:
            reason = (
                f"{{}} changes it from {describe(before)} to {describe(after)}. A loop carries tiles and numbers, "
                "and a tile must keep its shape and dtype"
            )
        self.names.explain(name, reason, is_firm=after is not MISSING)
        return False

    def trace(self) -> None:
        for _ in range(MOST_PASSES):
            with contextlib.suppress(trace.Retrace):
                if self.loop.hints is not None:
                    _run_grid(self.loop, self._step)
                    self._bind([])
                    return
                self.initial = [carry.conform(slot.initial, form) for slot, form in self._carried()]
                parts = _core.loop(self.loop.steps, self._parts(self.initial), self._step, self._place_of_stop())
                self._bind(parts, is_last=True)
                return
        raise CompileError(
            "the values that this loop carries change their dtypes at every step; start them with `zl.full`"
        )


def _run_grid(loop: ranges.Loop, step: Callable[[Any], Any]) -> None:
    state = trace.current()
    if state.in_grid:
        raise CompileError("grids do not nest; give one grid several axes, as in `zl.grid(m, n)`, or use `zl.tiles`")
    assert loop.hints
    line = state.mark_line()

    def body(spans: list[_core.TileRange]) -> None:
        step(spans)
        _core.set_line(line)

    state.in_grid = True
    try:
        _core.grid(loop.steps, body, *loop.hints)
    finally:
        state.in_grid = False


def run_grid(loop: ranges.Loop, body: Body) -> None:
    """For a body of our own, which binds no names."""
    _run_grid(loop, lambda spans: body(loop.item(spans)))


def loop(iterable: Any, body: Body, bound: Sequence[str], targets: Sequence[str], stop: str) -> None:
    """`stop` is the name of the flag that ends it, if it has one."""
    state = trace.active.get()
    if isinstance(iterable, ranges.Loop):
        _roll(iterable, body, bound, targets, stop)
    elif state is None or not state.in_grid:
        for item in _until(stop, body, iterable):
            body(item)
    elif iterable is FOREVER:
        _repeat(state, body, bound, stop)
    elif type(iterable) is range and iterable:
        _count(state, iterable, body, bound, targets, stop)
    else:
        _unroll(_until(stop, body, iterable), body, bound)


def _repeat(state: trace.Trace, body: Body, bound: Sequence[str], stop: str) -> None:
    """A `while`. Its first steps are unrolled, for as long as Python can decide whether it goes on."""

    def steps() -> Iterator[None]:
        for number in itertools.count(1):
            yield
            if _flag(stop, body) is not False:
                return
            if number == MOST_UNROLLED_BY_CHOICE and state.rolling.stays_rolled(body.__code__, MOST_UNROLLED):
                return

    _unroll(steps(), body, bound)
    if (flag := _flag(stop, body)) is False:
        _guess(state, ranges.Loop(Expr(2**63 - 1), lambda _: None, is_a_guess=True), body, bound, (), stop)
    elif flag is not True:
        _roll(ranges.Loop(Expr(2**63 - 1), lambda _: None), body, bound, (), stop)


def _flag(name: str, body: Body) -> Any:
    return dict(zip(body.__code__.co_freevars, body.__closure__ or (), strict=True))[name].cell_contents


def _until(stop: str, body: Body, items: Any) -> Iterator[Any]:
    for item in itertools.repeat(None) if items is FOREVER else items:
        yield item
        if stop and _flag(stop, body) is True:
            return


def _count(
    state: trace.Trace, span: range, body: Body, bound: Sequence[str], targets: Sequence[str], stop: str
) -> None:
    """A loop with constant bounds. If all its indices are negative, they count from an array's end."""
    rolling, sign = state.rolling, -1 if max(span[0], span[-1]) < 0 else 1
    span, site, copies = range(sign * span.start, sign * span.stop, sign * span.step), body.__code__, rolling.copies
    length = (span[-1] - span[0]) // span.step + 1
    if not rolling.stays_rolled(site, length):
        rolling.copies *= length
        try:
            _unroll(_until(stop, body, (Counter(index) * sign for index in span)), body, bound)
        finally:
            rolling.copies = copies
        return
    steps = ranges.steps([span.start, span.stop, span.step])

    def index(number: Expr) -> Any:
        item = steps.item(number)
        item.is_guess = True
        return item * sign

    try:
        _guess(state, ranges.Loop(steps.steps, index, is_a_guess=True), body, bound, targets, stop)
    except CompileError as error:
        if length > MOST_UNROLLED:
            error.args = (f"{error} (A loop of more than {MOST_UNROLLED} steps is never unrolled.)",)
        raise


def _guess(
    state: trace.Trace, rolled: ranges.Loop, body: Body, bound: Sequence[str], targets: Sequence[str], stop: str
) -> None:
    """Rolls a loop that Python could run, and notes what a failed trace may blame on it."""
    rolling, site = state.rolling, body.__code__
    rolling.depth += 1
    try:
        _roll(rolled, body, bound, targets, stop)
    except Exception:
        rolling.culprit = rolling.culprit or site
        raise
    finally:
        rolling.depth -= 1
    rolling.unbound |= dict.fromkeys(set(bound) - Names(body, bound, "").read().keys(), site)


def _unroll(items: Iterable[Any], body: Body, bound: Sequence[str]) -> None:
    names = Names(body, bound, "the loop")
    tiles: dict[tuple[str, int, int], _core.UnrolledTile] = collections.defaultdict(_core.UnrolledTile)

    def after_step(place: tuple[str, int], before: Any, after: Any) -> Any:
        if not (isinstance(before, Tile) and isinstance(after, Tile) and after.ndim and before.sides == after.sides):
            return after
        if before is after or carry.same_bounds(before, after):
            return after
        return after.mapped(lambda axis, expr: tiles[*place, axis].after_step(before.along(axis), expr))

    def after_loop(place: tuple[str, int], _: Any, tile: Any) -> Any:
        if not isinstance(tile, Tile) or not tile.ndim or all((*place, axis) not in tiles for axis in carry.BOTH):
            return tile
        return tile.mapped(lambda axis, expr: tiles[*place, axis].after_loop(expr))

    def revise(before: dict[str, Any], change: Callable[..., Any]) -> dict[str, Any]:
        values = names.read()
        for name, value in values.items():
            if name in before and carry.same_structure(before[name], value):
                pairs = enumerate(zip(carry.leaves(before[name]), carry.leaves(value), strict=True))
                values[name] = carry.rebuild(value, iter([change((name, i), *pair) for i, pair in pairs]))
        names.write(values)
        return values

    values = names.read()
    for item in items:
        body(item)
        values = revise(values, after_step)
    revise(values, after_loop)


def _roll(iterable: ranges.Loop, body: Body, bound: Sequence[str], targets: Sequence[str], stop: str) -> None:
    if stop and iterable.hints is not None:
        raise CompileError(
            "a grid's steps run in parallel, so it cannot hold `break` or `return`; `continue` ends a step"
        )
    names = Names(body, bound, "the loop" if iterable.hints is None else "the grid")
    steps = _Steps(iterable, body, names, targets, stop)
    for name in bound:
        if name not in steps.before:
            names.explain(name, "it is bound only inside {}, for one step; give it a value before the loop", False)
    steps.trace()
