"""Tables that JAX computes for a mask or score function, from a subscript that may be out of range.

In `x[ids][j]`, JAX computes `x[ids]` outside the kernel, and clamps. So beside that table goes one of the indices that
were out of range, with 0 for the others. Reading an entry probes its index, which the core then judges as any other.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zellige._scalar.derived import probe_at
from zellige.jax import _indexing, _modes
from zellige.jax._library import is_traced

Strays = dict[int, Any]  # by the size of the axis that was indexed: indices that broadcast to the table

_PICKING = ("dynamic_slice", "gather")
_JOINING = ("concatenate", "pad", "stack")
_MOVING = (*_JOINING, "broadcast_in_dim", "reshape", "rev", "slice", "split", "squeeze", "tile", "transpose", "unstack")
_ABSORBING = {"and": 0, "mul": 0, "or": True}  # the operand that settles the result by itself


@dataclasses.dataclass(eq=False)
class Suspect:
    value: Any
    strays: Strays

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    def checked(self, read: Callable[[Any], Any]) -> Any:
        """`read(table)`, of an entry."""
        probes = [probe_at(read(x), size) for size, x in self.strays.items()]
        return _indexing.depending_on(probes, read(self.value))

    def lazy(self) -> _indexing.Lazy:
        return _indexing.Lazy(
            self.value.shape, self.dtype, lambda index: self.checked(lambda x: _indexing.at(x, index))
        )


def plain(x: Any) -> Any:
    return x.value if isinstance(x, Suspect) else x


def _strays_of(x: Any) -> Strays:
    return x.strays if isinstance(x, Suspect) else {}


def _either(a: Any, b: Any) -> Any:
    return jnp.where(a != 0, a, b)


def _is_sound(x: Any) -> Any:
    return functools.reduce(_either, _strays_of(x).values(), 0) == 0


def _any(strays: Any, axes: Any = None) -> Any:
    return _either(jnp.max(strays, axes, initial=0), jnp.min(strays, axes, initial=0))


def _outside(index: Any, size: int) -> Any:
    """JAX has already counted a negative index from the end. None if it is known to be inside."""
    index, limit = _on_host(index), 2**30
    xp = jnp if isinstance(index, jax.Array) else np
    if xp is np and ((index >= 0) & (index < size)).all():
        return None
    if index.dtype.itemsize > 2:
        index = index.clip(max(np.iinfo(index.dtype).min, -limit), limit)
    index = index.astype(np.int32)
    return xp.where(index < 0, index - size, xp.where(index < size, 0, index)).astype(np.int32)


def _by_start(equation: Any, of_starts: Any) -> Any:
    """Gives what there is for each start of a gather the axes of its result."""
    offsets = equation.params["dimension_numbers"].offset_dims
    return of_starts.reshape(np.expand_dims(np.broadcast_to(0, of_starts.shape), offsets).shape)


def _new_strays(equation: Any, operands: Sequence[Any]) -> list[tuple[int, Any]]:
    """Of a subscript."""
    x, *starts = operands
    sizes = [size - taken + 1 for size, taken in zip(x.shape, equation.params["slice_sizes"], strict=True)]
    if equation.primitive.name == "dynamic_slice":
        found = [(size, _outside(start, size)) for size, start in zip(sizes, starts, strict=True)]
        return [(size, strays) for size, strays in found if strays is not None]
    axes = equation.params["dimension_numbers"].start_index_map
    found = [(sizes[axis], _outside(_on_host(starts[0])[..., n], sizes[axis])) for n, axis in enumerate(axes)]
    return [(size, _by_start(equation, strays)) for size, strays in found if strays is not None]


def _on_host(x: Any) -> Any:
    """Unless that would wait for a GPU."""
    is_near = isinstance(x, jax.Array) and not is_traced(x) and all(each.platform == "cpu" for each in x.devices())
    return np.asarray(x) if is_near else x


def _passed_on(equation: Any, given: Sequence[Any], size: int, is_elementwise: bool) -> list[Any]:
    """Each result's strays for that size. Where we have no rule, every element depends on all of the operands'."""
    name, params, operands = equation.primitive.name, equation.params, [*map(plain, given)]
    strays = [_strays_of(x).get(size, np.zeros((), np.int32)) for x in given]

    def in_full(number: int) -> Any:
        return jnp.broadcast_to(strays[number], operands[number].shape)

    def moved(*arrays: Any, **changes: Any) -> Any:
        return equation.primitive.bind(*arrays, **equation.primitive.get_bind_params(params | changes))

    if name == "select_n":
        cases = jnp.broadcast_arrays(operands[0], *strays[1:])
        return [_either(strays[0], lax.select_n(*cases))]
    if name in _ABSORBING and (name != "or" or operands[0].dtype == np.bool_):
        settles = [(plain(x) == _ABSORBING[name]) & _is_sound(x) for x in given]
        return [jnp.where(settles[0] | settles[1], 0, _either(*strays))]
    if is_elementwise or (name not in _JOINING and all(x.ndim == 0 for x in strays)):
        return [functools.reduce(_either, strays)] * len(equation.outvars)
    if name == "gather":
        own = moved(in_full(0), operands[1], fill_value=0)
        return [_either(_by_start(equation, _any(in_full(1), -1)), own)]
    if name == "dynamic_slice":
        return [functools.reduce(_either, strays[1:], moved(in_full(0), *operands[1:]))]
    if name in _MOVING:
        results = moved(*map(in_full, range(len(operands))))
        return list(results) if equation.primitive.multiple_results else [results]
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return [_any(in_full(0), params["axes"])]
    return [functools.reduce(_either, map(_any, strays))] * len(equation.outvars)


def follow(equation: Any, given: Sequence[Any], results: list[Any], is_elementwise: bool) -> list[Any]:
    """The results that JAX computed from these operands, each as a Suspect if it is one."""
    is_subscript = equation.primitive.name in _PICKING and _modes.is_subscript(equation)
    found: list[Strays] = [{} for _ in results]
    for size in {size for x in given for size in _strays_of(x)}:
        for own, passed in zip(found, _passed_on(equation, given, size, is_elementwise), strict=True):
            own[size] = passed
    for size, new in _new_strays(equation, [*map(plain, given)]) if is_subscript else ():
        found[0][size] = _either(found[0][size], new) if size in found[0] else new
    return [Suspect(x, own) if own else x for x, own in zip(results, found, strict=True)]


def follow_read(table: Any, indices: Sequence[Any], result: Any) -> Any:
    """The same for a read of a `zellige.table`, which counts a negative index from the end itself."""
    strays: Strays = {}
    for size, index in zip(table.shape, indices, strict=True):
        index = _on_host(index)
        if (new := _outside(index + size * (index < 0), size)) is not None:
            strays[size] = _either(strays[size], new) if size in strays else new
    return Suspect(result, strays) if strays else result
