"""Views of a kernel's arrays: their shapes, and the checks of a call's sizes, which point at the user's line.

The builder refuses whatever is wrong for all sizes.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from zellige import _core
from zellige._core import CompileError, DType, Extent
from zellige._language import access, trace
from zellige._language.ranges import TileRange
from zellige._language.tile import Length, Tile, is_whole
from zellige._language.values import Value, formula_of, integer, scalar_of, wrapped

if TYPE_CHECKING:
    from zellige._language.array import Array

MAX_STEP = 2**31 - 1


def _maximum(a: Any, b: Any) -> Any:
    return Tile.record("maximum", [a, b]) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)


def _minimum(a: Any, b: Any) -> Any:
    return Tile.record("minimum", [a, b]) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)


def _count(distance: Any, step: int) -> Any:
    return _maximum(distance if step == 1 else -(-distance // step), 0)


def _length(count: Any, capacity: int, start: Any = None, meant: Any = None) -> Length:
    """With `meant`, it is that of a slice from `start` on, which the array's edges may have cut."""
    end = _core.cast(scalar_of(_maximum(count, 0)), DType.int64)
    first = None if start is None else scalar_of(_maximum(-start, 0))
    return Length(end, capacity, Extent(first, end, end if meant is None else scalar_of(meant)))


def _require(holds: Callable[..., Any], message: Callable[..., str], *shapes: Sequence[Any]) -> None:
    """Both functions take the shapes as they are in a call. One that fails finds no trace, and so arrives here."""
    if not all(access.is_known(size) for shape in shapes for size in shape):
        raise CompileError(
            "the sizes of a reshape, a tiling or a swizzle must be known before the grid runs; give the slices under "
            "it a fixed length, as in `start : start + 64`"
        )
    state, formulas = trace.current(), [[formula_of(size) for size in shape] for shape in shapes]

    def actual(arguments: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [tuple(formula(arguments) for formula in shape) for shape in formulas]

    if not state.assume(lambda arguments: holds(*actual(arguments)), bool):
        raise CompileError(message(*actual(state.arguments)))


def _as_numpy_does(bound: Any, length: Any, step: int) -> Any:
    """Counts a negative bound from the end, and stops it at the ends."""
    if isinstance(bound, Value):
        bound = Tile.record("where", [bound < 0, bound + length, bound])
    elif bound >= 0:
        return _minimum(bound, length if step > 0 else length - 1)
    else:
        bound = bound + length
    return _minimum(_maximum(bound, 0), length) if step > 0 else _minimum(_maximum(bound, -1), length - 1)


def _capacity(length: Any, start: Any, stop: Any, step: int) -> int | None:
    """The size of a slice of an axis that may be short, if a shorter axis cannot give it more."""
    if not isinstance(length, Length) or isinstance(start, Value) or isinstance(stop, Value):
        return None
    low, high = (start, stop) if step > 0 else (stop, start)
    return (
        None
        if low is not None and high is not None and low < 0 <= high
        else len(range(length.capacity)[start:stop:step])
    )


def _span(part: slice, length: Any) -> tuple[Any, Any, int]:
    """The start, count and step of a slice."""
    start, stop = (x if x is None else integer(x, "a slice's bound") for x in (part.start, part.stop))
    step = 1 if part.step is None else operator.index(integer(part.step, "a slice's step"))
    if not 0 < abs(step) <= MAX_STEP:
        raise CompileError(f"a slice's step must be from -{MAX_STEP} to {MAX_STEP} and not 0, but is {step}")
    first, end = (0, length) if step > 0 else (length - 1, -1)
    if all(map(access.is_known, (start, stop))):
        capacity = _capacity(length, start, stop, step)
        stop = end if stop is None else _as_numpy_does(stop, length, step)
        # A start past the end gives no elements anyway, and a back end can see whether a plain one is aligned.
        is_plain = step > 0 and isinstance(start, int) and start >= 0
        start = first if start is None else start if is_plain else _as_numpy_does(start, length, step)
        count = _count(stop - start, step)
        return start, _length(count, capacity) if capacity else count, step

    start, stop = (x + length if isinstance(x, int) and x < 0 else x for x in (start, stop))
    given, start = start, first if start is None else wrapped(start, length)
    room = _count(end - start, step)
    if stop is None:
        return start, room, step
    distance = access.distance(start if given is None else given, stop)
    if distance is None:
        return start, _minimum(_count(stop - start, step), room), step
    capacity = _count(getattr(distance, "capacity", distance), step)
    meant = _count(distance, step)
    return start, _length(_minimum(meant, room), capacity, start if step == 1 else None, meant) if capacity else 0, step


def _over(array: "Array", ref: _core.Ref, shape: Sequence[Any]) -> "Array":
    return type(array)(ref, shape, array.storage)


def _slice(array: "Array", axis: int, start: Any, count: Any, step: int = 1) -> "Array":
    ref = array.ref.slice(axis, scalar_of(start), scalar_of(count), step)
    return _over(array, ref, (*array.shape[:axis], count, *array.shape[axis + 1 :]))


def index(array: "Array", key: Any) -> "Array":
    view, axis = array, 0
    for number, part in access.numbered_keys(array, key):
        if part is None:
            view = reshape(view, (*view.shape[:axis], 1, *view.shape[axis:]))
        else:
            length, where = array.shape[number], f"axis {number} of {array.storage.name}"
            if isinstance(part, TileRange):
                access.run_of_range(part, length, where)  # which checks their sizes
                size = Length(_core.cast(scalar_of(part.size), DType.int64), part.capacity, part.extent)
                view = _slice(view, axis, part.start, size if part.extent.end else part.capacity)
            elif isinstance(part, slice):
                view = view if is_whole(part) else _slice(view, axis, *_span(part, length))
            else:
                position = access.position(integer(part, "an index of a view"), length, where)
                view = _over(view, view.ref.pick(axis, scalar_of(position)), view.shape[:axis] + view.shape[axis + 1 :])
                continue
        axis += 1
    return _over(view, view.ref, view.shape)


def _padded(array: "Array", axes: range) -> "Array":
    """Those of these axes that may be short get their full length. What that adds is outside the array."""
    for axis in axes:
        if isinstance(array.shape[axis], Length):
            array = _slice(array, axis, 0, array.shape[axis].capacity)
    return array


def transpose(array: "Array", axes: Sequence[Any]) -> "Array":
    order = [axis + array.ndim if axis < 0 else axis for axis in map(operator.index, axes)]
    return _over(array, array.ref.transpose(order), [array.shape[axis] for axis in order])


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, Length) and isinstance(new, Length):
        return old.capacity == new.capacity
    return old is new or (isinstance(old, int) and isinstance(new, int) and old == new)


def _shared(old: Sequence[Any], new: Sequence[Any]) -> int:
    return next(
        (i for i, pair in enumerate(zip(old, new, strict=False)) if not _is_same(*pair)), min(len(old), len(new))
    )


def reshape(array: "Array", shape: Sequence[Any]) -> "Array":
    given = [size.size if isinstance(size, TileRange) else integer(size, "a size") for size in shape]
    before = _shared(array.shape, given)
    after = _shared(array.shape[before:][::-1], given[before:][::-1])
    end = array.ndim - after
    array = _padded(array, range(before, end))
    old = array.shape[before:end]
    new = [getattr(size, "capacity", size) for size in given[before : len(given) - after]]
    sizes = list(new)
    open_axes = [axis for axis, size in enumerate(new) if isinstance(size, int) and size == -1]
    if len(open_axes) > 1:
        raise CompileError("a reshape can work out only one size, given as -1")
    for axis in open_axes:
        others = math.prod(new[:axis] + new[axis + 1 :])
        sizes[axis] = math.prod(old) // _maximum(others, 1)

    _require(
        lambda old, new, sizes: math.prod(old) == math.prod(sizes) and all(size >= 0 for size in sizes),
        lambda old, new, _: f"axes of {array.storage.name} of the sizes {old} cannot be reshaped to {new}",
        old,
        new,
        sizes,
    )
    # The builder knows the axes that stay by their own sizes.
    kept = [array.ref.size(axis) for axis in range(array.ndim)]
    ref = array.ref.reshape([*kept[:before], *map(scalar_of, sizes), *kept[end:]])
    return _over(array, ref, [*array.shape[:before], *sizes, *array.shape[end:]])


def _last_axes(array: "Array", sizes: Sequence[Any], axes_each: int) -> tuple["Array", list[int], int]:
    """The array with those axes padded, the sizes as numbers, and how many axes come before."""
    numbers = [operator.index(integer(size, "a tile's size")) for size in sizes]
    if any(abs(number) > MAX_STEP for number in numbers):
        raise CompileError(f"a tile's size may be at most {MAX_STEP}, unlike those of {tuple(numbers)}")
    first = max(array.ndim - axes_each * len(numbers), 0)
    return _padded(array, range(first, array.ndim)), numbers, first


def tile(array: "Array", sizes: Sequence[Any]) -> "Array":
    array, sizes, first = _last_axes(array, sizes, 1)
    ref, lengths = array.ref.tile(sizes), array.shape[first:]
    _require(
        lambda lengths: all(length % size == 0 for length, size in zip(lengths, sizes, strict=True)),
        lambda lengths: f"tiles of {tuple(sizes)} do not divide the last axes of {array.storage.name}, {lengths}",
        lengths,
    )
    return _over(array, ref, [*array.shape[:first], *map(operator.floordiv, lengths, sizes), *sizes])


def untile(array: "Array", sizes: Sequence[Any]) -> "Array":
    array, sizes, first = _last_axes(array, sizes, 2)
    ref = array.ref.untile(sizes)
    _require(
        lambda lengths: list(lengths) == sizes,
        lambda lengths: f"the last axes of {array.storage.name}, {lengths}, are not tiles of {tuple(sizes)}",
        array.shape[-len(sizes) :],
    )
    return _over(array, ref, [*array.shape[:first], *map(operator.mul, array.shape[first:], sizes)])


def swizzle(array: "Array", span: Any) -> "Array":
    array, span = _padded(array, range(array.ndim)), operator.index(integer(span, "a swizzle's span"))
    ref, elements = array.ref.swizzle(span), span // array.dtype.itemsize
    _require(
        lambda last: last[0] == elements,
        lambda last: f"a swizzle of {span} bytes needs a last axis of {elements} {array.dtype} elements, not {last[0]}",
        array.shape[-1:],
    )
    return _over(array, ref, [*array.shape[:-1], elements])
