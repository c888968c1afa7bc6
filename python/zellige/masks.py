"""Common masks. They combine with each other, with functions and with bool arrays by `&`, `|` and `~`."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

import numpy as _np

from zellige import _arrays, _core
from zellige._ops.masking import Mask
from zellige._ops.masking import Recipe as _Recipe
from zellige._ops.masking import not_callable as _not_callable
from zellige._scalar import capturing, lookup, terms

__all__ = ["Mask", "blocks", "causal", "chunked", "documents", "prefix", "window"]


def _fixed(recipe: _Recipe, lower: _Callable[[], _core.Mask], predicate: _Callable[..., _Any]) -> Mask:
    """A mask of numbers alone is lowered once, unless one may vary, or Dynamo, which cannot follow that, is reading."""
    if _arrays.is_read_by_dynamo() or any(map(_arrays.is_symbolic, recipe[1])):
        return Mask(recipe, lower, predicate)
    core = lower()
    mask = Mask(recipe, lambda: core, predicate)
    mask._ops = {}
    return mask


def _checked(mask: Mask) -> Mask:
    if not _arrays.is_traced_by_torch():
        mask._lower()  # reports a bad array now
    return mask


def causal(offset: int = 0) -> Mask:
    """`j <= i + offset`."""
    offset = _arrays.size(offset, "[causal] offset")
    return _fixed((causal, (offset,)), lambda: _core.causal(offset), lambda b, h, i, j: j - i <= offset)


def window(left: int, right: int = 0) -> Mask:
    """`i - left <= j <= i + right`."""
    left, right = _arrays.size(left, "[window] left"), _arrays.size(right, "[window] right")
    return _fixed(
        (window, (left, right)),
        lambda: _core.window(left, right),
        lambda b, h, i, j: (i - j <= left) & (j - i <= right),
    )


def chunked(size: int) -> Mask:
    """`i` and `j` lie in the same chunk of `size` positions."""
    size = _arrays.size(size, "[chunked] size")
    return _fixed((chunked, (size,)), lambda: _core.chunked(size), lambda b, h, i, j: i // size == j // size)


def prefix(length: _Any) -> Mask:
    """`j < length`, for one length or `[B]` of them. `causal() | prefix(n)` is a prefix language model."""
    if not isinstance(length, (list, tuple)) and (
        isinstance(length, (int, _np.generic)) or not hasattr(length, "shape")
    ):
        length = _arrays.size(length, "[prefix] length")
        return _fixed((prefix, (length,)), lambda: _core.prefix(length), lambda b, h, i, j: j < length)
    lengths = _arrays.as_array(length, "[prefix] length")
    table = lookup.Table(lengths)
    mask = Mask(
        (prefix, (lengths,)),
        lambda: _core.prefix(capturing.capture(lengths, "[prefix] length")),
        lambda b, h, i, j: j < (table[b] if lengths.shape not in ((), (1,)) else lengths.reshape(())),
    )
    return _checked(mask)


def documents(ids: _Any) -> Mask:
    """`ids[i] == ids[j]`, for ids of shape `[S]` or `[B, S]`."""
    ids = _arrays.as_array(ids, "[documents] ids")
    table = lookup.Table(ids)

    def of(b: _Any, position: _Any) -> _Any:
        return table[position] if ids.ndim == 1 else table[b if len(ids) > 1 else 0, position]

    mask = Mask(
        (documents, (ids,)),
        lambda: _core.documents(capturing.capture(ids, "[documents] ids")),
        lambda b, h, i, j: of(b, i) == of(b, j),
    )
    return _checked(mask)


def blocks(indices: _Any, size: int | tuple[int, int]) -> Mask:
    """Each block of queries sees the blocks of keys that `indices` lists for it. It is planned where `indices` is.

    Args:
        indices: Integers, `[..., query blocks, k]`, whose leading axes broadcast to `[B, Hq]`. They may repeat and come
            in any order, and an entry of -1 is unused. The rows are the call's own: `q_offset` does not move them.
        size: How many tokens a block has: one number, or `(queries, keys)`.
    """
    sizes = size if isinstance(size, (list, tuple)) else (size, size)
    if len(sizes) != 2:
        raise ValueError(f"[blocks] size must be one number or (queries, keys), but has {len(sizes)} items")
    queries, keys = _arrays.size(sizes[0], "[blocks] size"), _arrays.size(sizes[1], "[blocks] size")
    indices = _arrays.as_array(indices, "[blocks] indices")

    def is_listed(b: _Any, h: _Any, i: _Any, j: _Any) -> _Any:
        if terms.is_tracing() or not all(isinstance(x, int | _np.integer) or _arrays.find_library(x) for x in (i, j)):
            return _not_callable(b, h, i, j)
        plane = [
            0 if count == 1 else at for count, at in zip(indices.shape[:-2], (b, h)[4 - indices.ndim :], strict=True)
        ]
        block = _np.asarray(j // keys) if isinstance(j, int | _np.integer) else j // keys
        return (indices[(*plane, i // queries)] == block[..., None]).any(-1)

    mask = Mask(
        (blocks, (indices, (queries, keys))),
        lambda: _core.blocks(capturing.capture(indices, "[blocks] indices"), queries, keys),
        is_listed,
    )
    return _checked(mask)
