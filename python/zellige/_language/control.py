"""What rewritten code calls, as `_zl`: branches, sums and built-in functions here, and loops in loops.py."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zellige import _core
from zellige._core import CompileError, DType, Expr, is_same
from zellige._language import carry, exits, ranges, trace
from zellige._language.array import Array
from zellige._language.carry import Form
from zellige._language.loops import FOREVER, loop  # noqa: F401
from zellige._language.names import UNSET, Body, Names, describe
from zellige._language.snapshot import MISSING
from zellige._language.tile import Tile, dot
from zellige._language.values import NEEDS_A_VALUE, Value, is_python_number, operand, scalar_of, widened


def call_range(function: Any, *ends: Any) -> Any:
    state = trace.active.get()
    if function is range and state and state.in_grid and any(isinstance(end, Value | Array) for end in ends):
        return ranges.steps(ends)
    return function(*ends)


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
    test: Any,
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

    def result(leaf: Any, other: Any, form: Form | None) -> Any:
        if form is None:
            return leaf
        a, b = next(pairs_of_tiles)
        tile = carry.assemble(form, parts, [axis for axis in a.forms if axis in b.forms] or carry.BOTH)
        tile.is_guess = all(getattr(x, "is_guess", isinstance(x, int)) for x in (test, leaf, other))
        return tile

    first, second = outcomes
    return {
        name: carry.rebuild(
            first[name], iter([*map(result, carry.leaves(first[name]), carry.leaves(second[name]), forms)])
        )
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
    names = Names(then, bound, "the `if`")
    before = names.read()

    def run(body: Body) -> dict[str, Any]:
        names.write(before)
        names.run(body)
        return names.read()

    def lose(name: str, a: Any, b: Any) -> None:
        if a is MISSING or b is MISSING:
            names.explain(name, "only one side of {} binds it; give it a value before the `if`", False)
        else:
            names.explain(name, f"{{}} makes it {describe(a)} on one side and {describe(b)} on the other")

    sides, outcomes = zip(*_trace_sides(lambda: run(then), lambda: run(otherwise)), strict=True)
    names.write(_merge(test, condition, sides, outcomes, lose))


def choose(test: Any, if_true: Body, if_false: Body) -> Any:
    condition = _traced_condition(test)
    if condition is None:
        return if_true() if test else if_false()
    names = Names(if_true, (), "the condition")

    def lose(_: str, a: Any, b: Any) -> None:
        raise CompileError(f"a traced condition cannot choose between {describe(a)} and {describe(b)}")

    traced = _trace_sides(lambda: {"": names.run(if_true)}, lambda: {"": names.run(if_false)})
    sides, outcomes = zip(*traced, strict=True)
    return _merge(test, condition, sides, outcomes, lose)[""]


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
