"""What the rewritten `for`, `if` and the like call.

A body is a nested function that declares the names that it binds `nonlocal`. We read and set them through its closure's
cells. A name that cannot be carried is unbound, so that only a use of it is an error, and nothing is lost in silence.
"""

import collections
import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from zellige import _core
from zellige._core import CompileError, DType, Expr, Extent
from zellige._language import carry, exits, ranges, trace
from zellige._language.array import Array
from zellige._language.carry import Form
from zellige._language.counters import MOST_UNROLLED, Counter
from zellige._language.snapshot import MISSING, Snapshot, cell_value, is_same
from zellige._language.tile import Tile, dot
from zellige._language.values import NEEDS_A_VALUE, Value, is_python_number, operand, scalar_of, widened

Body = Callable[..., Any]
MOST_PASSES = 16
FOREVER, UNSET = object(), object()  # what a `while` runs over; the result of a function that has not yet returned


class _Names:
    def __init__(self, body: Body, names: Sequence[str], construct: str) -> None:
        self._state = trace.current()
        self._construct = f"{construct} on line {self._state.mark_line()}"
        cells = dict(zip(body.__code__.co_freevars, body.__closure__ or (), strict=True))
        self._cells = {name: cells[name] for name in names}

    def read(self) -> dict[str, Any]:
        return {name: value for name, cell in self._cells.items() if (value := cell_value(cell)) is not MISSING}

    def write(self, values: dict[str, Any]) -> None:
        for name, cell in self._cells.items():
            cell.cell_contents = values.get(name)
            if name not in values:
                del cell.cell_contents

    def explain(self, name: str, reason: str, is_firm: bool = True) -> None:
        if is_firm:
            self._state.firm_reasons.add(name)
        if is_firm or name not in self._state.firm_reasons:
            subject = "the function's result" if name == exits.RESULT else f"`{name}`"
            self._state.unbound[name] = f"{subject} has no value here: " + reason.replace("{}", self._construct)

    def run(self, body: Body, *arguments: Any) -> Any:
        snapshot = Snapshot(body, ignored=list(self._cells.values()))
        result = body(*arguments)
        if (change := snapshot.change()) is not None:
            raise CompileError(
                f"{self._construct} changes {change}. Its body is traced once, so Python's state cannot follow it. "
                "Only a local name that the body rebinds is carried; it may hold a tuple or list of tiles"
            )
        return result


def _describe(value: Any) -> str:
    return repr(value) if len(repr(value)) < 200 else f"a {type(value).__name__}"


@dataclasses.dataclass
class _Slot:
    """One leaf of a name that a loop rebinds."""

    initial: Any
    form: Form | None = None  # None while it is thought to stay as it is
    has_fixed_extents: bool = True
    axes: Sequence[int] = carry.BOTH


class _Steps:
    """Traces a loop's body until what it assumed of the carried values holds. Usually the first pass does."""

    def __init__(self, loop: ranges.Loop, body: Body, names: _Names, targets: Sequence[str], stop: str) -> None:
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
            return carry.with_bounds(tile, first.extents()) if slot.has_fixed_extents else tile

        values = {
            name: carry.rebuild(self.before[name], iter([*map(leaf, slots)])) for name, slots in self.slots.items()
        }
        self.names.write(values)
        return values

    def _step(self, number: Any, exprs: Sequence[Expr] = ()) -> list[Expr]:
        values = self._bind(exprs)
        if self.stop:  # the core runs no step once it holds
            self.names.write(values | {self.stop: False})
        self.names.run(self.body, self.loop.item(number))
        after, holds = self.names.read(), True
        for name in list(self.slots):
            holds &= self._review(name, after.get(name, MISSING))
        if not holds:
            raise trace.Retrace
        if self.loop.is_a_guess:
            pairs = (zip(carry.leaves(after[x]), carry.leaves(values[x]), strict=True) for x in self.slots)
            if any(isinstance(a, Tile) and carry.may_outgrow_int64(a, b) for a, b in itertools.chain(*pairs)):
                raise CompileError("this loop needs Python's own integers")
        leaves = [
            pair for name, slots in self.slots.items() for pair in zip(slots, carry.leaves(after[name]), strict=True)
        ]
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
                f"{{}} changes it from {_describe(before)} to {_describe(after)}. A loop carries tiles and numbers, "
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
    elif type(iterable) is range and iterable:
        _count(state, iterable, body, bound, targets, stop)
    else:
        _unroll(_until(stop, body, iterable), body, bound)
        if iterable is FOREVER and _flag(stop, body) is not True:
            _roll(ranges.Loop(Expr(2**63 - 1), lambda _: None), body, bound, targets, stop)


def _flag(name: str, body: Body) -> Any:
    return dict(zip(body.__code__.co_freevars, body.__closure__ or (), strict=True))[name].cell_contents


def _until(stop: str, body: Body, items: Any) -> Iterator[Any]:
    """A `while` is unrolled for as long as Python can decide whether it goes on."""
    for item in itertools.repeat(None) if items is FOREVER else items:
        yield item
        if stop and ((flag := _flag(stop, body)) is True or (items is FOREVER and flag is not False)):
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
    rolling.depth += 1
    try:
        rolled = ranges.Loop(steps.steps, lambda number: steps.item(number) * sign, is_a_guess=length <= MOST_UNROLLED)
        _roll(rolled, body, bound, targets, stop)
    except Exception as error:
        rolling.culprit = rolling.culprit or site
        if length > MOST_UNROLLED and isinstance(error, CompileError):
            error.args = (f"{error} (A loop of more than {MOST_UNROLLED} steps is never unrolled.)",)
        raise
    finally:
        rolling.depth -= 1
    rolling.unbound |= dict.fromkeys(set(bound) - _Names(body, bound, "").read().keys(), site)


def _unroll(items: Iterable[Any], body: Body, bound: Sequence[str]) -> None:
    names = _Names(body, bound, "the loop")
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
    names = _Names(body, bound, "the loop" if iterable.hints is None else "the grid")
    steps = _Steps(iterable, body, names, targets, stop)
    for name in bound:
        if name not in steps.before:
            names.explain(name, "it is bound only inside {}, for one step; give it a value before the loop", False)
    steps.trace()


def call_range(function: Any, *bounds: Any) -> Any:
    state = trace.active.get()
    if function is range and state and state.in_grid and any(isinstance(bound, Value | Array) for bound in bounds):
        return ranges.steps(bounds)
    return function(*bounds)


def call_isinstance(function: Any, x: Any, kinds: Any) -> Any:
    if isinstance(x, Value) and x.trend and trace.current().rolling.depth:
        raise CompileError(NEEDS_A_VALUE)
    return function(x, kinds)


def call_reversed(function: Any, items: Any) -> Any:
    return items[::-1] if function is reversed and type(items) is range else function(items)


def decided(test: Any) -> Any:
    """The condition of an exit. If it tests sizes, each outcome has its own trace."""
    return bool(test) if isinstance(test, Value) and test.known else test


def call_len(function: Any, x: Any) -> Any:
    """Python's own would need an int, and so pin the size."""
    if function is len and isinstance(x, ranges.TileRange):
        return x.size
    return x.shape[0] if function is len and isinstance(x, Array | Tile) and x.ndim else function(x)


def untraced_loop(iterable: Any, statement: str) -> Any:
    if isinstance(iterable, ranges.Loop):
        raise CompileError(
            f"a traced loop cannot hold `{statement}` in a function that yields, that leaves a `try` or a `match`, or "
            "that has a `while` with an `else`"
        )
    return iterable


def _traced_condition(test: Any) -> Expr | None:
    """None if Python can decide. Outside a grid it decides on sizes too, and each outcome has its own trace."""
    if not isinstance(test, Value | Array):
        return None
    test = operand(test)
    if test.ndim or not trace.current().in_grid:
        return None
    return _core.cast(scalar_of(test), DType.bool)


def untraced_test(test: Any, statement: str) -> Any:
    if isinstance(test, Value) and test.known is None and test.ndim == 0:
        raise CompileError(
            f"this condition is known only when the kernel runs, so it cannot decide on `{statement}`; put the code "
            "that would be skipped under the `if`"
        )
    return test


def _merge(
    condition: Expr,
    sides: Sequence[_core.Branch],
    outcomes: Sequence[dict[str, Any]],
    lose: Callable[[str, Any, Any], None],
) -> dict[str, Any]:
    """Ends a branch. Gives the names that both sides leave with values of one form."""
    for own, other in (outcomes, outcomes[::-1]):
        if own.get(exits.RESULT) is UNSET and exits.RESULT in other:
            own[exits.RESULT] = carry.stand_in_for(other[exits.RESULT])
    plans: dict[str, list[Form | None]] = {}  # None for a leaf that is the same on both sides
    for name in {**outcomes[0], **outcomes[1]}:
        a, b = (outcome.get(name, MISSING) for outcome in outcomes)
        if a is not MISSING and b is not MISSING and carry.same_structure(a, b):
            pairs = list(zip(carry.leaves(a), carry.leaves(b), strict=True))
            if all(is_same(*pair) or carry.common_form(*pair) for pair in pairs):
                plans[name] = [None if is_same(*pair) else carry.common_form(*pair) for pair in pairs]
                continue
        lose(name, a, b)

    tiles: list[list[Tile]] = [[], []]
    exprs: list[list[Expr]] = [[], []]
    for number, side in enumerate(sides):

        def conclude(number: int = number) -> None:
            for name, forms in plans.items():
                leaves = zip(carry.leaves(outcomes[number][name]), forms, strict=True)
                tiles[number] += [carry.conform(leaf, form) for leaf, form in leaves if form]
            exprs[number] = [part for tile in tiles[number] for part in carry.parts(tile)]

        side.extend(conclude)
    parts, pairs_of_tiles = (
        iter(_core.when(condition, sides[0], exprs[0], sides[1], exprs[1])),
        zip(*tiles, strict=True),
    )

    def result(leaf: Any, form: Form | None) -> Any:
        if form is None:
            return leaf
        a, b = next(pairs_of_tiles)
        return carry.assemble(form, parts, [axis for axis in a.forms if axis in b.forms] or carry.BOTH)

    first = outcomes[0]
    return {
        name: carry.rebuild(first[name], iter([*map(result, carry.leaves(first[name]), forms)]))
        for name, forms in plans.items()
    }


def _trace_sides(*bodies: Callable[[], dict[str, Any]]) -> Iterator[tuple[_core.Branch, dict[str, Any]]]:
    state = trace.current()
    for body in bodies:
        side, outcome = _core.Branch(), {}
        state.open_branches += 1
        try:
            side.extend(lambda: outcome.update(body()))  # noqa: B023 (it is called at once)
        finally:
            state.open_branches -= 1
        yield side, outcome


def branch(test: Any, then: Body, otherwise: Body, bound: Sequence[str]) -> None:
    condition = _traced_condition(test)
    if condition is None:
        (then if test else otherwise)()
        return
    names = _Names(then, bound, "the `if`")
    before = names.read()

    def run(body: Body) -> dict[str, Any]:
        names.write(before)
        names.run(body)
        return names.read()

    def lose(name: str, a: Any, b: Any) -> None:
        if a is MISSING or b is MISSING:
            names.explain(name, "only one side of {} binds it; give it a value before the `if`", False)
        else:
            names.explain(name, f"{{}} makes it {_describe(a)} on one side and {_describe(b)} on the other")

    sides, outcomes = zip(*_trace_sides(lambda: run(then), lambda: run(otherwise)), strict=True)
    names.write(_merge(condition, sides, outcomes, lose))


def choose(test: Any, if_true: Body, if_false: Body) -> Any:
    condition = _traced_condition(test)
    if condition is None:
        return if_true() if test else if_false()
    names = _Names(if_true, (), "the condition")

    def lose(_: str, a: Any, b: Any) -> None:
        raise CompileError(f"a traced condition cannot choose between {_describe(a)} and {_describe(b)}")

    traced = _trace_sides(lambda: {"": names.run(if_true)}, lambda: {"": names.run(if_false)})
    sides, outcomes = zip(*traced, strict=True)
    return _merge(condition, sides, outcomes, lose)[""]


def both(first: Any, second: Body) -> Any:
    return choose(first, second, lambda: first)


def either(first: Any, second: Body) -> Any:
    return choose(first, lambda: first, second)


def negation(test: Any) -> Any:
    return not test if _traced_condition(test) is None else operand(test) == 0


def term(total: Any, x: Any) -> Any:
    """The `x` of `total += x`. A sum that starts from a number is wide."""
    is_start = carry.is_number(total) or (isinstance(total, Value) and is_python_number(total))
    return widened(x) if is_start and isinstance(x, Value) else x


def add_product(acc: Any, a: Any, b: Any, add: Callable[[Any, Any], Any] = operator.add) -> Any:
    """`acc + a @ b`"""
    return dot(a, b, operand(acc)) if isinstance(a, Tile) else add(acc, a @ b)


def add_product_in_place(acc: Any, a: Any, b: Any) -> Any:
    return add_product(acc, a, b, operator.iadd)


def add_to_product(a: Any, b: Any, acc: Any) -> Any:
    return add_product(acc, a, b, lambda acc, product: product + acc)
