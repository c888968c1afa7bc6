"""Common masks. They combine with each other, with functions and with bool arrays by `&`, `|` and `~`."""

from typing import Any as _Any

from zellige import _arrays, _core, _tracing
from zellige._mask import Mask

__all__ = ["Mask", "causal", "chunked", "documents", "prefix", "window"]


def causal(offset: int = 0) -> Mask:
    """`j <= i + offset`."""
    offset = _arrays.integer(offset, "[causal] offset")
    core = _core.causal(offset)
    return Mask((causal, (offset,)), lambda: core, lambda b, h, i, j: j - i <= offset)


def window(left: int, right: int = 0) -> Mask:
    """`i - left <= j <= i + right`."""
    left, right = _arrays.integer(left, "[window] left"), _arrays.integer(right, "[window] right")
    core = _core.window(left, right)
    return Mask((window, (left, right)), lambda: core, lambda b, h, i, j: (i - j <= left) & (j - i <= right))


def chunked(size: int) -> Mask:
    """`i` and `j` lie in the same chunk of `size` positions."""
    size = _arrays.integer(size, "[chunked] size")
    core = _core.chunked(size)
    return Mask((chunked, (size,)), lambda: core, lambda b, h, i, j: i // size == j // size)


def prefix(length: _Any) -> Mask:
    """`j < length`, for one length or `[B]` of them. `causal() | prefix(n)` is a prefix language model."""
    if not isinstance(length, list | tuple) and not _arrays.find_library(length):
        length = _arrays.integer(length, "[prefix] length")
        core = _core.prefix(length)
        return Mask((prefix, (length,)), lambda: core, lambda b, h, i, j: j < length)
    lengths = _arrays.as_array(length, "[prefix] length")
    table = _tracing.Table(lengths)
    mask = Mask(
        (prefix, (lengths,)),
        lambda: _core.prefix(_tracing.capture(lengths, "[prefix] length")),
        lambda b, h, i, j: j < (table[b] if lengths.shape not in ((), (1,)) else lengths.reshape(())),
    )
    mask._lower()  # reports a bad array now
    return mask


def documents(ids: _Any) -> Mask:
    """`ids[i] == ids[j]`, for ids of shape `[S]` or `[B, S]`."""
    ids = _arrays.as_array(ids, "[documents] ids")
    table = _tracing.Table(ids)

    def of(b: _Any, position: _Any) -> _Any:
        return table[position] if ids.ndim == 1 else table[b if len(ids) > 1 else 0, position]

    mask = Mask(
        (documents, (ids,)),
        lambda: _core.documents(_tracing.capture(ids, "[documents] ids")),
        lambda b, h, i, j: of(b, i) == of(b, j),
    )
    mask._lower()  # reports a bad array now
    return mask
