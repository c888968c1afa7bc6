"""Whether a function asked for what JAX does with an index out of range, or only got it by default.

`x[i]`, `x.at[i].get(mode="clip")` and `lax.dynamic_slice` all give the same equation. They differ in the functions that
its traceback went through, once a `get` that is given a mode goes through one more.
"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.lax import GatherScatterMode

JAX_FOLDER = f"{Path(jax.__file__).parent}/"


def is_subscript(equation: Any) -> bool:
    """Whether the indices of a `gather` or a `dynamic_slice` must be in range."""
    mode, functions = equation.params.get("mode"), set(_library_functions(equation))
    if _get_as_asked.__name__ in functions:
        return False
    if mode == GatherScatterMode.FILL_OR_DROP:
        return _is_default_filler(equation.params["fill_value"], equation.outvars[0].aval.dtype)
    return mode == GatherScatterMode.PROMISE_IN_BOUNDS or "rewriting_take" in functions


def _is_default_filler(value: Any, dtype: Any) -> bool:
    if jnp.issubdtype(dtype, jnp.integer):
        return bool(value == (jnp.iinfo(dtype).min or jnp.iinfo(dtype).max))
    return bool(value if dtype == np.bool_ else value != value)


def _library_functions(equation: Any) -> Iterator[str]:
    """Those between the equation and the user's call."""
    traceback = equation.source_info.traceback
    for code in traceback.raw_frames()[0] if traceback else ():
        if not code.co_filename.startswith((JAX_FOLDER, __file__)):
            return
        yield code.co_name


def _get_as_asked(get: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return get(*args, **options)


def _mark_modes(x: Any) -> None:
    """It changes no result. It stays, since JAX keeps the traces of helpers that are under `jit`."""
    place = type(x.at[()])
    plain = place.get

    @functools.wraps(plain)
    def get(*args: Any, **options: Any) -> Any:
        if options.get("mode") in (None, "promise_in_bounds", GatherScatterMode.PROMISE_IN_BOUNDS):
            return plain(*args, **options)
        return _get_as_asked(plain, *args, **options)

    place.get = get


source_info_util.register_exclusion(__file__)  # so that JAX still names the user's line
jax.eval_shape(_mark_modes, jax.ShapeDtypeStruct((), np.int32))
