"""The steps that the core has no op for, or whose slope depends on the library, in terms of its ops."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zellige import _arrays, _core
from zellige._scalar import own_backward, rows, terms
from zellige._scalar.promotion import FLOATS, NUMPY
from zellige._scalar.rows import Row
from zellige._scalar.terms import Term
from zellige._scalar.unknowns import Scalar, Traced, cast, dtype_code, dtype_of, record, to_expr


def _native(op: str, *operands: Any) -> Traced:
    return record(op, operands)


def _is_float(x: Any) -> bool:
    return isinstance(x, Traced) and dtype_of(x) in FLOATS


def _is_written_in(library: str, x: Any) -> bool:
    return isinstance(x, Scalar) and terms.current.get().rely_on_library() == library


def _has_torch_slopes(value: Any) -> bool:
    return isinstance(value, Scalar) and _is_float(value) and terms.current.get().has_torch_slopes


def with_slope_of(value: Any, other: Any) -> Traced:
    return record("with_slope_of", [value, other])


def detach(x: Any) -> Any:
    return record("stop_gradient", [x]) if _is_float(x) else x


def _absolute(x: Any) -> Traced:
    value = record("absolute", [x])
    return with_slope_of(value, x * _native("sign", x)) if _has_torch_slopes(value) else value


def _copy_sign(x: Any, sign: Any) -> Traced:
    value = record("copysign", [x, sign])
    return with_slope_of(value, _native("where", x == 0, 0, value)) if _has_torch_slopes(value) else value


def _reciprocal(x: Any) -> Any:
    return _native("trunc_divide" if not _is_float(x) and _is_written_in(NUMPY, x) else "divide", 1, x)


def _square(x: Any) -> Any:
    if isinstance(x, Scalar) and x.term.dtype is _core.DType.bool:
        return cast(x, np.int8 if _is_written_in(NUMPY, x) else np.int64)
    return x * x


def _truth(x: Any) -> Traced:
    return cast(x, bool)


def _clip(x: Any, min: Any = None, max: Any = None) -> Any:
    if type(min) is int and min < 0 and isinstance(x, Traced) and dtype_of(x).name.startswith("uint"):
        min = None  # which would widen x
    value = x if min is None else _native("maximum", x, min)
    value = value if max is None else _native("minimum", value, max)
    if not _has_torch_slopes(value) or not isinstance(x, Scalar):
        return value
    is_tensor = not all(isinstance(bound, int | float | None) for bound in (min, max))
    share = own_backward.slope_at_a_bound(is_tensor)
    chosen: Traced = x
    for bound, is_beyond in (min, "less"), (max, "greater"):
        if bound is not None:
            within = _native("where", x == bound, share * x + (1 - share) * bound, chosen)
            chosen = _native("where", _native(is_beyond, chosen, bound), bound, within)
    if is_tensor and min is not None and max is not None:
        chosen = _native("where", (x == min) & (x == max), x, chosen)
    return with_slope_of(value, chosen)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    return _native({None: "divide", "floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode], a, b)


def _to(x: Any, target: Any = None, *, dtype: Any = None, device: Any = None) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(target, str):
        torch.device(target)  # refuses a dtype's name, which would be ignored
    is_dtype = isinstance(target, Traced | type | np.dtype | (torch.dtype if torch else str))
    dtype = target if is_dtype else getattr(target, "dtype", dtype)
    return x if dtype is None else cast(x, dtype)


def _new_scalar(value: int, x: Any, size: Any, *, dtype: Any = None, device: Any = None) -> Any:
    """FlexAttention's `and_masks`, `or_masks` and `noop_mask` start from one."""
    scalar = _full_like(x.first if type(x) is Row else x, value, dtype=dtype)
    return scalar if size == () else rows.made((size,) if type(size) is int else size, lambda index: scalar)


def _full_like(x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return cast(fill_value, x if dtype is None else dtype)


def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    """Unlike `where`, it keeps x's dtype."""
    dtype = dtype_of(x) if isinstance(x, Traced) else dtype_code(x.dtype)
    if "float" not in dtype.name and not isinstance(value, int):
        value = record(dtype, [value])  # or x would pass through float32
    return record(dtype, [record("where", [mask, value, x])])


@functools.lru_cache(16)
def _stand_in(size: int) -> _core.Array:
    return _arrays.view(np.ones(size, np.bool_), "a row")


def probe_at(position: Any, size: int) -> Scalar:
    """A read of a table that long. If a result seems to depend on it, the core judges the position as any table's."""
    return Scalar(Term(_core.read(_stand_in(size), [to_expr(position)])))


def _choose(position: Any, values: Sequence[Any]) -> Any:
    probe = probe_at(position, len(values))
    place, chosen = _native("where", position < 0, cast(position, np.int64) + len(values), position), values[0]
    for number, value in enumerate(values[1:], 1):
        chosen = _native("where", place == number, value, chosen)
    return _native("where", probe, chosen, chosen)


def subscript(x: Any, key: Any) -> Any:
    if type(x) is Scalar:  # as in `i[..., None]`
        return subscript(rows.made([1], lambda index: x), (0, *(key if type(key) is tuple else (key,))))
    return rows.subscript(x, key, _choose) if type(x) is Row else x[key]


# Each receives traced values or numbers.
STEPS: dict[str, Callable[..., Any]] = {
    "absolute": _absolute,
    "astype": cast,
    "bfloat16": lambda x: record(_core.DType.bfloat16, [x]),
    "bool": _truth,
    "clamp_max": lambda x, max: _clip(x, max=max),
    "clamp_min": _clip,
    "clip": _clip,
    "copysign": _copy_sign,
    "detach": detach,
    "div": _divide,
    "divmod": lambda a, b: (_native("floor_divide", a, b), _native("remainder", a, b)),
    "double": lambda x: cast(x, np.float64),
    "float": lambda x: cast(x, np.float32),
    "full_like": _full_like,
    "half": lambda x: cast(x, np.float16),
    "int": lambda x: cast(x, np.int32),
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_not": lambda x: ~_truth(x),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
    "long": lambda x: cast(x, np.int64),
    "masked_fill": _masked_fill,
    "new_ones": functools.partial(_new_scalar, 1),
    "new_zeros": functools.partial(_new_scalar, 0),
    "ones_like": functools.partial(_full_like, fill_value=1),
    "positive": lambda x: x,
    "reciprocal": _reciprocal,
    "relu": lambda x, inplace=False: _native("where", _native("less_equal", x, 0), 0, x),  # whose slope at 0 is 0
    "round": lambda x: record("rint", [x]) if _is_float(x) else x,
    "rsqrt": lambda x: 1 / _native("sqrt", x),
    "square": _square,
    "to": _to,
    "type_as": _to,
    "where": lambda condition, a, b: record("where", [condition, a, b]),
    "zeros_like": functools.partial(_full_like, fill_value=0),
}
