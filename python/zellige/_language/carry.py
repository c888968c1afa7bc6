"""The values that pass through a traced loop or branch, and what they must have in common to do so."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from zellige import _core, _dtypes
from zellige._core import DType, Expr, Extent
from zellige._language.array import Array
from zellige._language.counters import Trend
from zellige._language.tile import Tile, filled
from zellige._language.values import COLUMN, ROW, expr_of, is_float, is_python_number, is_weak, operand

BOTH = (COLUMN, ROW)


class Form(NamedTuple):
    sides: tuple[int, ...]
    dtype: DType
    is_number: bool = False  # as Python's are


def _nests(x: Any) -> bool:
    return isinstance(x, tuple) or type(x) in (list, dict)


def _items(container: Any) -> Any:
    return container.values() if type(container) is dict else container


def leaves(value: Any) -> list[Any]:
    return [leaf for item in _items(value) for leaf in leaves(item)] if _nests(value) else [value]


def rebuild(like: Any, new: Iterator[Any]) -> Any:
    """`like` with other leaves. A container whose leaves all stay is itself kept, and so is what else refers to it."""
    if not _nests(like):
        return next(new)
    items = [rebuild(item, new) for item in _items(like)]
    if all(a is b for a, b in zip(_items(like), items, strict=True)):
        return like
    if type(like) is dict:
        return dict(zip(like, items, strict=True))
    return like._make(items) if hasattr(like, "_make") else type(like)(items)


def same_structure(a: Any, b: Any) -> bool:
    if not _nests(a) or not _nests(b):
        return not _nests(a) and not _nests(b)
    if type(a) is not type(b) or len(a) != len(b) or (type(a) is dict and list(a) != list(b)):
        return False
    return all(map(same_structure, _items(a), _items(b)))


def stand_in_for(value: Any) -> Any:
    """Something that grows into it. A function's result is that until the function returns."""
    return rebuild(value, (False if isinstance(leaf, Tile) or is_number(leaf) else leaf for leaf in leaves(value)))


def is_number(x: Any) -> bool:
    return isinstance(x, int | float | np.number | np.bool_)


def _kind(x: Any) -> int:
    return 2 if is_float(x) else 0 if expr_of(x).dtype is DType.bool else 1


def _fits(x: Any, dtype: DType) -> bool:
    if isinstance(x, Tile):
        return _kind(x) != 1 or not DType.int8.value <= dtype.value < DType.int64.value
    if not isinstance(x, int) or not DType.int8.value <= dtype.value <= DType.int64.value:
        return True
    limits = np.iinfo(_dtypes.numpy_dtype(dtype))
    return bool(limits.min <= x <= limits.max)


def common_form(a: Any, b: Any) -> Form | None:
    """A form that both can take and lose nothing. A number adapts to a tile, which may widen to 64 bits."""
    a, b = (x.as_operand() if isinstance(x, Array) and not x.shape else x for x in (a, b))
    if not all(isinstance(x, Tile) or is_number(x) for x in (a, b)):
        return None
    loose = [operand(x) for x in (a, b) if is_python_number(x)]
    firm = [x for x in (a, b) if not is_python_number(x)]
    if not firm:
        kind = max(map(_kind, loose))
        return Form((), (DType.bool, DType.int64, DType.float64)[kind], True)
    tile, dtype = firm[0], firm[0].expr.dtype
    if loose:
        if _kind(loose[0]) > _kind(tile):
            return Form(tile.sides, DType.float32 if is_weak(loose[0]) else DType.int64)
        return Form(tile.sides, dtype if _fits(loose[0], dtype) else DType.int64)
    if tile.sides != firm[1].sides:
        return None
    if dtype is firm[1].expr.dtype:
        return Form(tile.sides, dtype)
    if _kind(tile) == _kind(firm[1]) == 2 and DType.float64 in (dtype, firm[1].expr.dtype):
        return Form(tile.sides, DType.float64)
    return Form(tile.sides, DType.int64) if _kind(tile) == _kind(firm[1]) == 1 else None


def conform(x: Any, form: Form) -> Tile:
    x = operand(x)
    if not isinstance(x, Tile):
        x = Tile(_core.cast(expr_of(x), form.dtype))
    elif x.expr.dtype is not form.dtype:
        x = Tile.record(form.dtype, [x])
    return x if x.sides == form.sides else filled(form.sides, x)


def parts(tile: Tile) -> list[Expr]:
    """A vector passes in both forms. Dead code removal drops the one that no one uses, and its transposes."""
    if tile.ndim == 1:
        return [tile.along(axis) for axis in BOTH]
    return [_core.as_carried(tile.expr) if tile.ndim else _core.to_scalar(tile.expr)]


def assemble(form: Form, exprs: Iterator[Expr], axes: Sequence[int] = BOTH) -> Tile:
    """The inverse of `parts`. A vector offers only `axes`."""
    if len(form.sides) != 1:
        weak = form.is_number and form.dtype is DType.float64
        return Tile(next(exprs), len(form.sides), weak=weak, trend=Trend.MIXED if form.is_number and not weak else None)
    both = {axis: next(exprs) for axis in BOTH}
    return Tile.vector({axis: both[axis] for axis in axes})


def same_bounds(a: Tile, b: Tile) -> bool:
    return all(map(Extent.has_bounds_of, a.extents(), b.extents()))


def with_bounds(tile: Tile, extents: Sequence[Extent]) -> Tile:
    """It keeps the loops that its axes run along."""
    pairs = zip(extents, tile.extents(), strict=True)
    return tile.with_extents([Extent(new.first, new.end, new.length, own.axis) for new, own in pairs])
