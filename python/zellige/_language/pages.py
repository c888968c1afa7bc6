"""Loads through a table of pages."""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from zellige import _core
from zellige._core import CompileError, DType
from zellige._language import trace
from zellige._language.access import Access, Run
from zellige._language.array import Array
from zellige._language.tile import Tile
from zellige._language.values import scalar_of


class _PagedAccess(Access):
    array: "Pages"

    def read(self, indices: Sequence[_core.Index]) -> _core.Expr:
        return self.ref.load_pages(self.array.table.ref, indices[0], indices[1:])


class Pages(Array):
    """It has the shape of its positions, but the `ref` of the array that holds the pages."""

    def __init__(self, array: Array, table: Array) -> None:
        slots = operator.index(array.shape[1])
        if slots < 1:
            raise CompileError(f"the pages of {array.storage.name} have no slots")
        pinned = array.ref.slice(1, scalar_of(0), scalar_of(slots), 1)
        super().__init__(pinned, (table.shape[0] * slots, *array.shape[2:]), array.storage)
        self.table = table

    def __getitem__(self, key: Any) -> Tile:
        trace.inside_grid(f"reading {self.storage.name}")
        keys = key if isinstance(key, tuple) else (key,)
        if not any(isinstance(index, slice) and index.step not in (None, 1) for index in keys):
            access = _PagedAccess(self, key)
            if access.is_block and isinstance(access.indices[0], Run):
                return access.load()
        raise CompileError(
            "`zl.pages(x, table)[...]` takes a tile range or a slice first, and no steps or tiles of indices; for "
            "those, gather with `x[table[p // S], p % S]`"
        )

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise CompileError("`zl.pages(x, table)` can only be read; write to `x`, or take a view of it first")

    __setitem__ = transpose = reshape = tile = untile = swizzle = unswizzle = _refuse
    at = property(_refuse)


def pages(array: Any, table: Any) -> Pages:
    """Reads `array`, of shape `[pages, S, ...]`, as one of shape `[len(table) * S, ...]`.

    Position `p` is `array[table[p // S], p % S]`, or zero if there is no such page. Each `S` compiles the kernel.
    """
    if type(array) is not Array or array.ndim < 2:
        raise CompileError(f"`zl.pages` takes an array of shape [pages, slots, ...], not {array!r}")
    if type(table) is not Array or table.ndim != 1 or table.ref.dtype not in (DType.int32, DType.int64):
        raise CompileError(
            f"a table of pages is an array with one axis of int32 or int64, such as `tables.at[i]`, not {table!r}"
        )
    return Pages(array, table)
