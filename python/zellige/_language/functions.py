"""The functions of the tile language that are no methods, loops or elementwise arithmetic."""

import builtins
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from zellige import _arrays, _core, _dtypes
from zellige._core import Atomic, CompileError, DType, Extent
from zellige._language import access, launch, loops, ranges, trace
from zellige._language.array import Array, Storage
from zellige._language.tile import Axes, Length, Tile, filled, positions, require_rank, side_of
from zellige._language.values import Value, expr_of, integer, is_float, operand, scalar_of
from zellige._scalar import unknowns

bool_, int8, uint8, int16, uint16 = map(np.dtype, ("bool", "int8", "uint8", "int16", "uint16"))
int32, uint32, int64 = map(np.dtype, ("int32", "uint32", "int64"))
float16, float32, float64 = map(np.dtype, ("float16", "float32", "float64"))


def static(value: Any) -> Any:
    """A size, a number argument or arithmetic on them as a Python number. Each new value of it compiles the kernel."""
    if isinstance(value, tuple):
        return tuple(map(static, value))
    value = operand(value)
    if not isinstance(value, Value):
        return value
    if value.known is None:
        raise CompileError("`zl.static` takes sizes, number arguments and arithmetic on them; this is known only later")
    if value.known.axis is None:
        return float(value) if is_float(value) else bool(value) if value.expr.dtype is DType.bool else int(value)
    size = launch.PinnedSize(int(value))
    size.axis = value.known.axis
    return size


def _sizes(shape: Any) -> Sequence[Any]:
    return shape if isinstance(shape, tuple | list) else [shape]


def _allocate(shape: Any, dtype: Any, what: str) -> Array:
    state = trace.current(what)
    name = f"the array made on line {state.mark_line()}"
    if state.in_grid:
        sizes: list[Any] = [side_of(size) for size in _sizes(shape)]
    else:
        sizes = [integer(size, "an array's size") for size in _sizes(shape)]
    for size in sizes:
        if isinstance(size, Value) and size.known is None:
            raise CompileError(
                "an array's size must be known at launch: it must come from sizes and Python integers, by integer "
                "arithmetic. Under jax.jit, make such an argument static"
            )
        if not (isinstance(size, Value) and size.known and size.known.axis) and size < 0:
            raise CompileError(f"an array's size must not be negative, but is {int(size)}")
    ref = _core.scratch(unknowns.dtype_code(dtype), [_core.cast(scalar_of(size), DType.int64) for size in sizes])
    # Scratch as long as a short tile is short too, so that its unwritten end stays padding.
    for axis, size in enumerate(_sizes(shape)):
        if isinstance(length := size.size if isinstance(size, ranges.TileRange) else size, Length):
            ref, sizes[axis] = ref.slice(axis, expr_of(0), length.extent.end or expr_of(length.capacity), 1), length
    return Array(ref, sizes, Storage(name, is_local=state.in_grid))


def scratch(shape: Any, dtype: Any = float32) -> Array:
    """Uninitialised memory: inside a grid, that step's own; outside, memory that one grid hands to the next."""
    return _allocate(shape, dtype, "`zl.scratch`")


def empty(shape: Any, dtype: Any = float32) -> Any:
    """Outside a grid, an uninitialised array, which the kernel may return. Inside one, a tile."""
    return zeros(shape, dtype) if trace.current("`zl.empty`").in_grid else _allocate(shape, dtype, "`zl.empty`")


def zeros(shape: Any, dtype: Any = float32) -> Any:
    """Outside a grid, an array, which the kernel may return. Inside one, a tile, whose shape may hold tile ranges."""
    return full(shape, 0, dtype)


def full(shape: Any, value: Any, dtype: Any = None) -> Any:
    """As `zeros`, with a scalar. The dtype is the scalar's: for a plain number, float32, int64 or bool."""
    state, value = trace.current("`zl.zeros` or `zl.full`"), operand(value)
    if isinstance(value, Value) and value.ndim:
        raise CompileError(f"`zl.full` takes a scalar, not {value!r}; add the tile to `zl.zeros` instead")
    if dtype is None:
        dtype = float32 if isinstance(value, Value) and value.weak else expr_of(value).dtype.name
    scalar: Tile = Tile.record(unknowns.dtype_code(dtype), [value])
    if not state.in_grid:
        array = _allocate(shape, dtype, "`zl.full`")
        _fill(array, scalar)
        return array
    sizes = _sizes(shape)
    sides = [side_of(size) for size in sizes]
    if builtins.min(sides, default=1) < 1:
        raise CompileError(f"a tile is not empty, so it cannot have shape {tuple(sides)}")
    require_rank(sides)
    state.default_tiles.note([(getattr(size, "site", None), side) for size, side in zip(sizes, sides, strict=True)])
    state.mark_line()
    return filled(sides, scalar).with_extents([*map(_extent_of, sizes)]) if sides else scalar


def _extent_of(size: Any) -> Extent:
    return getattr(size, "extent", None) or (Extent(axis=Extent.WHOLE_AXIS) if access.axis_name(size) else Extent())


def _fill(array: Array, scalar: Tile) -> None:
    def store(key: Any) -> None:
        array[key[: array.ndim]] = scalar

    last = array.shape[-1] if array.shape else 1
    width = builtins.min(builtins.max(last, 1), 256) if isinstance(last, int) else 256
    tile = [*[None] * (array.ndim - 2), 4096 // width, width] if array.ndim > 1 else [4096]
    # These tiles say nothing about the sizes that suit the user's loops.
    defaults = trace.current().default_tiles
    had_matrices = defaults.has_matrices
    loops.run_grid(ranges.grid(array.shape or (1,), tile=tile), store)
    defaults.has_matrices = had_matrices


def constant(values: Any, dtype: Any = None) -> Array:
    """Outside a grid, an array of up to 4,096 elements that are compiled in. Python's floats give float32."""
    state = trace.current("`zl.constant`")
    table = np.array(values, None if dtype is None else _dtypes.numpy_dtype(unknowns.dtype_code(dtype)))
    if dtype is None and table.dtype == float64 and not isinstance(values, np.ndarray):
        table = table.astype(float32)
    name = f"the constant made on line {state.mark_line()}"
    return Array(_core.constant_array(_arrays.view(table, name)), table.shape, Storage(name))


def arange(start: Any, stop: Any = None, step: int = 1, dtype: Any = int64) -> Tile:
    """A vector of evenly spaced integers. Its length must be known when the kernel is compiled."""
    trace.inside_grid("`zl.arange`")
    if stop is None and step == 1 and hasattr(start, "capacity"):
        result = positions(start.capacity).with_extents([start.extent])
    else:
        first, end = map(operator.index, (0, start) if stop is None else (start, stop))
        span = range(first, end, step)
        if not span:
            raise CompileError(f"`zl.arange` would be empty, and a tile cannot be: {span}")
        result = positions(len(span)) * span.step + span.start
    return Tile.record(unknowns.dtype_code(dtype), [result])


def _update(atomic: Atomic, place: Any, value: Any) -> Any:
    name, verb = f"zl.atomic_{atomic.name}", "adds to" if atomic is Atomic.add else "updates"
    trace.inside_grid(f"`{name}`")
    target = (place[()] if isinstance(place, Array) else place).place if isinstance(place, Array | Tile) else None
    if target is None:
        raise CompileError(f"`{name}` {verb} part of an array, as in `{name}(out[rows, :], tile)`")
    if target.array.ref.dtype not in (DType.float32, DType.int32, DType.int64):
        raise CompileError(f"`{name}` {verb} int64, float32 or int32 arrays, not {target.array.dtype}")
    return target.write(value, atomic)


def atomic_add(place: Any, value: Any) -> Any:
    """`zl.atomic_add(out[rows, :], tile)` is `out[rows, :] += tile` where other steps may add to the same elements.

    For one element, unless it is a step's own scratch, it returns the old value.
    """
    return _update(Atomic.add, place, value)


def atomic_max(place: Any, value: Any) -> Any:
    """As `atomic_add`, but keeps the greater, or a NaN."""
    return _update(Atomic.max, place, value)


def atomic_min(place: Any, value: Any) -> Any:
    """As `atomic_add`, but keeps the lesser, or a NaN."""
    return _update(Atomic.min, place, value)


def _observe(action: str, name: str, value: Any) -> None:
    state, value = trace.inside_grid(f"`zl.{action}`"), operand(value)
    ndim = value.ndim if isinstance(value, Value) else 0
    if ndim > 2:  # the core shows only matrices, so the shape goes ahead
        for side, extent in zip(value.sides, value.extents(), strict=True):
            _observe("side", name, side)
            _observe("end", name, Tile(extent.end) if extent.end else side)
        value = value.with_extents([Extent()] * ndim).reshape(-1, value.sides[-1])
    _core.observe(str(len(state.observed)), expr_of(value))
    state.observed.append((action, name, ndim))


def print(*values: Any) -> None:
    """Under `.interpret()`, shows the values each time that it is reached. Compiled code leaves it out."""
    label: list[str] = []
    for value in values:
        if isinstance(value, Value | ranges.TileRange):
            _observe("print", " ".join(label), value.indices if isinstance(value, ranges.TileRange) else value)
            label.clear()
        else:
            label.append(str(value))
    trace.inside_grid("`zl.print`")
    _observe("end line", " ".join(label), 0)


def record(name: str, value: Any) -> None:
    """Under `.interpret()`, appends the value to the record of that name. Compiled code leaves it out."""
    if not isinstance(name, str):
        raise CompileError("`zl.record` takes a name, and then a value")
    _observe("record", name, value)


def _tile(x: Any) -> Tile:
    x = operand(x)
    return x if isinstance(x, Tile) else Tile(expr_of(x))


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tile:
    return _tile(x).sum(axis, keepdims)


def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Tile:
    return _tile(x).mean(axis, keepdims)


def max(x: Any, axis: Axes = None, keepdims: bool = False) -> Tile:
    return _tile(x).max(axis, keepdims)


def min(x: Any, axis: Axes = None, keepdims: bool = False) -> Tile:
    return _tile(x).min(axis, keepdims)


def argmax(x: Any, axis: Axes = None, keepdims: bool = False) -> Tile:
    return _tile(x).argmax(axis, keepdims)


def argmin(x: Any, axis: Axes = None, keepdims: bool = False) -> Tile:
    return _tile(x).argmin(axis, keepdims)


def cumsum(x: Any, axis: int | None = None) -> Tile:
    return _tile(x).cumsum(axis)
