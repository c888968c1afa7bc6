"""Arrays inside a mask or score function, as rules for their elements.

The core's functions are scalar. So a value that depends on the positions is a `Lazy`: a shape, and a function from an
index to one traced scalar. `ids[b][i]` slices a row and then an entry; neither slice is made, and asking the second for
its element asks the first, which reads `ids[b, i]`. Every index that is passed to a Lazy lies inside it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zellige._scalar.derived import probe_at, with_slope_of
from zellige._scalar.evaluation import apply
from zellige._scalar.faults import UnsupportedPrimitive
from zellige._scalar.lookup import Table
from zellige._scalar.unknowns import Traced, dtype_of, promoted, read
from zellige.jax._elementwise import where

Index = Sequence[Any]  # Python integers or traced ones
Element = Callable[[Index], Any]

MAX_REDUCED = 256  # a reduction is written out term by term


class Lazy:
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, element: Element) -> None:
        self.shape = shape
        self.dtype = dtype
        self._element = element
        self._seen: dict[tuple[Any, ...], tuple[Index, Any]] = {}
        if math.prod(shape) == 1:
            self.at([0] * len(shape))  # now, so that a long function does not become a deep recursion

    def at(self, index: Index) -> Any:
        key = tuple((id(position),) if isinstance(position, Traced) else position for position in index)
        if key not in self._seen:
            self._seen[key] = index, self._element(index)
        return self._seen[key][1]


def at(value: Any, index: Index) -> Any:
    """An element of a Lazy or of an array, which is broadcast if it is a scalar or has axes of size 1."""
    index = [0 if size == 1 else position for size, position in zip(value.shape, index, strict=False)]
    if isinstance(value, Lazy):
        return value.at(index)
    if isinstance(value, np.ndarray) and not any(isinstance(position, Traced) for position in index):
        return np.asarray(Table(value)[tuple(index)] if index else value).item()
    return read(value, index)


def read_table(table: Any, positions: Sequence[Any]) -> Element:
    """Of a `zellige.table`, whose rule for positions out of range is the core's."""
    if isinstance(table, Lazy):
        raise UnsupportedPrimitive("a `zl.table` cannot depend on a position; index that array directly")
    return lambda index: read(table, [at(position, index) for position in positions])


def _clamp(start: Any, last: int) -> Any:
    if last <= 0:
        return 0
    return apply("clip", apply("long", start), 0, last) if isinstance(start, Traced) else min(max(start, 0), last)


def _unclamped(start: Any, size: int) -> Any:
    """JAX has already counted a negative index from the end, so one that still is negative lies before the start."""
    return where(start < 0, start - size, start)


def _start(x: Any, axis: int, start: Any, taken: int, probes: list[Any] | None) -> Any:
    """JAX clamps a subscript only because it cannot raise, so one is left for the core to judge.

    `probes` is None for what is no subscript. Where the core would not see the index in a read of `x`, it gets a read
    of a stand-in that is as long.
    """
    size = x.shape[axis] - taken + 1  # how many starts there are
    if probes is not None and (isinstance(start, Traced) or not 0 <= start < size):
        position = _unclamped(apply("long", start) if isinstance(start, Traced) else start, size)
        if isinstance(start, Traced) and not isinstance(x, Lazy) and size > 1 and taken == 1:
            return position
        probes.append(probe_at(position, size))
    return _clamp(start, size - 1)


def depending_on(probes: list[Any] | None, value: Any) -> Any:
    """The core's check follows the choice, and its optimiser then drops it."""
    return functools.reduce(lambda chosen, probe: where(probe, chosen, chosen), probes or (), value)


def _add(start: Any, offset: Any) -> Any:
    return start if isinstance(offset, int) and offset == 0 else start + offset


def _broadcast(shape: Any, x: Any, /, *, broadcast_dimensions: Any, **params: Any) -> Element:
    return lambda index: at(x, [index[axis] for axis in broadcast_dimensions])


def _reshape(shape: Any, x: Any, **params: Any) -> Element:
    long_axes = [size for size in x.shape if size != 1]
    if long_axes != [size for size in shape if size != 1] or (params.get("new_sizes") and params["dimensions"]):
        raise UnsupportedPrimitive("it may only add and remove axes of size 1; reshape the table before indexing it")

    def element(index: Index) -> Any:
        positions = (position for size, position in zip(shape, index, strict=True) if size != 1)
        return at(x, [0 if size == 1 else next(positions) for size in x.shape])

    return element


def _transpose(shape: Any, x: Any, *, permutation: Any) -> Element:
    return lambda index: at(x, [index[axis] for axis in np.argsort(permutation)])


def _slice(shape: Any, x: Any, *, start_indices: Any, strides: Any, **params: Any) -> Element:
    steps = strides or [1] * len(shape)
    return lambda index: at(x, [n * step + start for n, step, start in zip(index, steps, start_indices, strict=True)])


def _dynamic_slice(shape: Any, x: Any, *starts: Any, is_subscript: bool, **params: Any) -> Element:
    probes: list[Any] | None = [] if is_subscript else None
    first = [_start(x, axis, at(start, ()), shape[axis], probes) for axis, start in enumerate(starts)]
    return lambda index: depending_on(probes, at(x, list(map(_add, first, index))))


def _concatenate(shape: Any, *parts: Any, dimension: int) -> Element:
    def element(index: Index) -> Any:
        position, start, result = index[dimension], 0, None
        for part in parts:
            size = part.shape[dimension]
            if size and (isinstance(position, Traced) or start <= position < start + size):
                value = at(part, [*index[:dimension], _clamp(position - start, size - 1), *index[dimension + 1 :]])
                result = value if result is None else where(position >= start, value, result)
            start += size
        return result

    return element


def _stack(shape: Any, *parts: Any, axis: int, **params: Any) -> Element:
    def widened(part: Any) -> Lazy:
        wide = (*shape[:axis], 1, *shape[axis + 1 :])
        return Lazy(wide, part.dtype, _reshape(wide, part))

    return _concatenate(shape, *map(widened, parts), dimension=axis)


def _gather(shape: Any, x: Any, starts: Any, *, dimension_numbers: Any, slice_sizes: Any, **params: Any) -> Element:
    numbers = dimension_numbers
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(x.shape)) if axis not in dropped]
    is_subscript = params["is_subscript"]
    fills = params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP and not is_subscript

    def element(index: Index) -> Any:
        batch = [position for axis, position in enumerate(index) if axis not in numbers.offset_dims]
        source: list[Any] = [0] * len(x.shape)
        for axis, offset_axis in zip(kept, numbers.offset_dims, strict=True):
            source[axis] = index[offset_axis]
        for axis, batch_axis in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
            source[axis] = batch[batch_axis]
        inside: Any = True
        probes: list[Any] | None = [] if is_subscript else None
        for component, axis in enumerate(numbers.start_index_map):
            start, last = at(starts, [*batch, component]), x.shape[axis] - slice_sizes[axis]
            source[axis] = _add(_start(x, axis, start, slice_sizes[axis], probes), source[axis])
            if fills:
                inside = inside & (start >= 0) & (start <= last)
        value = depending_on(probes, at(x, source))
        return where(inside, value, np.asarray(params["fill_value"], x.dtype).item() if fills else None)

    return element


def _unstack(number: int, x: Any, *, axis: int, **params: Any) -> Element:
    return lambda index: at(x, [*index[:axis], number, *index[axis:]])


def _split(number: int, x: Any, *, axis: int, sizes: Any, **params: Any) -> Element:
    return lambda index: at(x, [*index[:axis], index[axis] + int(sum(sizes[:number])), *index[axis + 1 :]])


def _require_short(x: Any, axes: Any) -> None:
    if not 0 < math.prod(x.shape[axis] for axis in axes) <= MAX_REDUCED:
        raise UnsupportedPrimitive(f"it may combine 1 to {MAX_REDUCED} elements, and is given shape {x.shape}")


def _fold(name: str, terms: list[Any]) -> Any:
    value = functools.reduce(functools.partial(apply, name), terms)
    if name not in ("max", "min") or len(terms) < 3 or "float" not in dtype_of(value).name:
        return value
    ties = [term == value for term in terms]  # which share the slope equally
    total = _fold("add", [where(is_tie, term, 0.0) for is_tie, term in zip(ties, terms, strict=True)])
    return with_slope_of(value, total / _fold("add", [where(is_tie, 1.0, 0.0) for is_tie in ties]))


def _place_of_extreme(is_beyond: str, terms: list[Any]) -> Any:
    """Of the first. A NaN beats any number."""
    best, place = terms[0], 0
    for number, term in enumerate(terms[1:], 1):
        wins = apply(is_beyond, term, best) | (apply("isnan", term) & (best == best))
        best, place = where(wins, term, best), where(wins, number, place)
    return place


def _reverse(shape: Any, x: Any, *, dimensions: Any) -> Element:
    return lambda index: at(x, [shape[axis] - 1 - n if axis in dimensions else n for axis, n in enumerate(index)])


def _running_sum(shape: Any, x: Any, *, axis: int, reverse: bool) -> Element:
    _require_short(x, [axis])

    def element(index: Index) -> Any:
        places = [(n, n >= index[axis] if reverse else n <= index[axis]) for n in range(shape[axis])]
        taken = [(n, counts) for n, counts in places if counts is not False]
        return _fold("add", [where(counts, at(x, [*index[:axis], n, *index[axis + 1 :]]), 0) for n, counts in taken])

    return element


def _dot(shape: Any, a: Any, b: Any, *, dimension_numbers: Any, preferred_element_type: Any, **params: Any) -> Element:
    summed, batched = dimension_numbers
    _require_short(a, summed[0])
    is_narrow = jnp.issubdtype(a.dtype, jnp.floating) and a.dtype.itemsize < 4
    dtype = np.float32 if is_narrow else np.promote_types(a.dtype, b.dtype)
    if preferred_element_type is not None and jnp.issubdtype(preferred_element_type, jnp.integer):
        dtype = preferred_element_type

    def element(index: Index) -> Any:
        products = []
        for term in itertools.product(*(range(a.shape[axis]) for axis in summed[0])):
            free, factors = iter(index[len(batched[0]) :]), []
            for x, own_summed, own_batched in zip((a, b), summed, batched, strict=True):
                fixed = dict(zip((*own_summed, *own_batched), (*term, *index), strict=False))
                factor = at(x, [fixed[axis] if axis in fixed else next(free) for axis in range(len(x.shape))])
                factors.append(promoted(factor, dtype) if isinstance(factor, Traced) else factor)
            products.append(apply("multiply", *factors))
        return _fold("add", products)

    return element


def _reduce(combine: Callable[[list[Any]], Any], shape: Any, x: Any, *, axes: Any, **params: Any) -> Element:
    _require_short(x, axes)

    def element(index: Index) -> Any:
        outer = iter(index)
        choices = [range(size) if axis in axes else [next(outer)] for axis, size in enumerate(x.shape)]
        return combine([at(x, term) for term in itertools.product(*choices)])

    return element


_REDUCTIONS = {"and": "and", "max": "max", "min": "min", "or": "or", "prod": "multiply", "sum": "add"}

# Each gets the result's shape, the operands and the primitive's parameters.
RULES: dict[str, Callable[..., Element]] = {
    "argmax": functools.partial(_reduce, functools.partial(_place_of_extreme, "greater")),
    "argmin": functools.partial(_reduce, functools.partial(_place_of_extreme, "less")),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "cumsum": _running_sum,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    **{f"reduce_{name}": functools.partial(_reduce, functools.partial(_fold, op)) for name, op in _REDUCTIONS.items()},
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": _transpose,
}

# These have several results, and get the number of one in place of its shape.
PARTS: dict[str, Callable[..., Element]] = {"split": _split, "unstack": _unstack}
