"""Attention over a paged cache of keys and values."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, cast, overload

from zellige import _arrays, _core, _ops
from zellige._ops import Type
from zellige._ops.storage import stored_as

ArrayT = TypeVar("ArrayT")

_TABLES = ("kv_lens", "page_indices", "cu_q_lens", "num_seqs")


@overload
def paged_attention(
    q: ArrayT,
    kv_pages: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    num_seqs: Any,
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    sinks: Any = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    return_lse: Literal[False] = False,
) -> ArrayT: ...


@overload
def paged_attention(q: ArrayT, *arrays: Any, return_lse: Literal[True], **options: Any) -> tuple[ArrayT, ArrayT]: ...


@overload
def paged_attention(q: ArrayT, *arrays: Any, return_lse: bool, **options: Any) -> Any: ...


@_ops.entry  # type: ignore[misc]
def paged_attention(
    q: Any,
    kv_pages: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    num_seqs: Any,
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    sinks: Any = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Causal attention for a batch of prefills and decodes. A sequence's queries are the last of its positions.

    The tables are int32. Rows that no live sequence owns give 0. There is no gradient. Faulty tables raise ValueError;
    on a GPU and in JAX, the rows of a faulty sequence are NaN instead.

    Args:
        q: `[T, Hq, D]`, the queries of all sequences end to end, in float32, bfloat16 or float16.
        kv_pages: `[pages, page_size, 2 * Hkv, D]`, in any of those or fp8. Head `h` has its keys at `2h` and its values
            at `2h + 1`. Or a pair `(k_pages, v_pages)`, `[pages, page_size, Hkv, D]` and `[pages, page_size, Hkv, Dv]`,
            which gives a result of `[T, Hq, Dv]`.
        kv_lens: `[N]`. Each sequence's keys, those of its new tokens included.
        page_indices: `[N, pages_per_seq]`. Key `j` of sequence `s` is in page `[s, j // page_size]`.
        cu_q_lens: `[N + 1]`. Sequence `s` owns the rows `cu_q_lens[s] : cu_q_lens[s + 1]`.
        num_seqs: `[1]`. How many sequences are live.
        scale: `D ** -0.5` by default.
        sliding_window: How many keys a query sees, its own included.
        soft_cap: Makes each score `soft_cap * tanh(s / soft_cap)`.
        sinks: `[Hq]`. `exp(sinks[h])` joins the softmax's denominator.
        k_scale: The true keys are those in the cache times this.
        v_scale: Likewise for the values.
        return_lse: Also return the natural log of each softmax's denominator, as float32 `[T, Hq]`.
    """
    pages, *value_pages = _arrays_of(kv_pages, "paged_attention")
    op = _op(
        _AttendSeparate if value_pages else _Attend,
        _real(scale, "[paged_attention] scale"),
        _window(sliding_window, "[paged_attention] sliding_window"),
        _real(soft_cap, "[paged_attention] soft_cap"),
        _scales(k_scale, v_scale, "paged_attention"),
        bool(return_lse),
    )
    results = _ops.call(op, q, pages, kv_lens, page_indices, cu_q_lens, num_seqs, sinks, *value_pages)
    return tuple(results) if return_lse else results[0]


@_ops.entry
def append_kv(
    k: Any,
    v: Any,
    kv_pages: ArrayT,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    num_seqs: Any,
    *,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> ArrayT:
    """Writes the new tokens' keys `[T, Hkv, D]` and values `[T, Hkv, Dv]` into their pages, and returns the cache.

    The other arguments are those that `paged_attention` then takes, so `kv_lens` counts the new tokens. What is stored
    is `k / k_scale` and `v / v_scale`, which an fp8 cache saturates. NumPy and PyTorch caches are written in place. A
    JAX cache is donated: use the result from then on.

    Faulty tables raise ValueError, and nothing is written. On a GPU and in JAX, nothing of a faulty sequence is
    written, and `paged_attention` then gives it NaN. Tokens that go to one slot leave NaN wherever they differ.
    """
    pages, *value_pages = _arrays_of(kv_pages, "append_kv")
    op = _op(_AppendSeparate if value_pages else _Append, _scales(k_scale, v_scale, "append_kv"))
    written = _ops.call(op, k, v, pages, kv_lens, page_indices, cu_q_lens, num_seqs, *value_pages)
    return cast(ArrayT, tuple(written) if value_pages else written[0])


def validate_pages(
    q: Any,
    kv_pages: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    num_seqs: Any,
    *,
    sliding_window: int | None = None,
) -> None:
    """Raises ValueError at the first fault in the tables of a `paged_attention` call, such as a page out of range.

    It reads them on the host, so it waits for a GPU and cannot be traced.
    """

    def stand_in(array: Any, name: str) -> _core.Array:
        shape, dtype = _ops.type_of(array, f"[validate_pages] {name}")
        return _core.abstract_array(dtype, shape)

    queries = stand_in(q, "q")
    cache = [stand_in(array, "kv_pages") for array in _arrays_of(kv_pages, "validate_pages")]
    named = zip(_TABLES, (kv_lens, page_indices, cu_q_lens, num_seqs), strict=True)
    tables = [_arrays.view(table, f"[validate_pages] {name}") for name, table in named]
    window = _window(sliding_window, "[validate_pages] sliding_window")
    _core.validate_pages(queries, cache, tables, window, _arrays.stream_of(tables[0]) or _ops.HOST)


def _arrays_of(cache: Any, call: str) -> Sequence[Any]:
    if not isinstance(cache, tuple | list):
        return (cache,)
    if len(cache) != 2:
        raise ValueError(
            f"[{call}] kv_pages must be one array or a pair (k_pages, v_pages), but has {len(cache)} parts"
        )
    return cache


def _real(value: Any, what: str) -> float | None:
    return None if value is None else _arrays.real(value, what)


def _window(value: Any, what: str) -> int | None:
    return None if value is None else _arrays.integer(value, what)


def _scales(k: Any, v: Any, call: str) -> tuple[float, float]:
    return (
        1.0 if k is None else _arrays.real(k, f"[{call}] k_scale"),
        1.0 if v is None else _arrays.real(v, f"[{call}] v_scale"),
    )


@stored_as("paged_attention")
@dataclasses.dataclass(frozen=True)
class _Attend(_ops.Op):
    scale: float | None
    window: int | None
    soft_cap: float | None
    scales: tuple[float, float]
    has_lse: bool

    name = "paged_attention"
    parameters = ("q", "kv_pages", *_TABLES, "sinks")

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        q, _, _, _, _, _, sinks, *value_pages = arguments
        self.require_arrays([*arguments[:6], q if sinks is None else sinks, *value_pages])
        out = Type(q.shape[:-1] + value_pages[0].shape[-1:], q.dtype) if value_pages else q
        return [out, Type(q.shape[:-1], _core.DType.float32)] if self.has_lse else [out]

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        lse = results[1] if self.has_lse else None
        q, cache, tables, sinks = arguments[0], [arguments[1], *arguments[7:]], arguments[2:6], arguments[6]
        _core.paged_attention(
            results[0], lse, q, cache, tables, sinks, self.scale, self.window, self.soft_cap, *self.scales, stream
        )

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        value_pages = arguments[7:]
        kv_heads = arguments[1].shape[2] // (1 if value_pages else 2)
        pages, parts = ("..h.", (("h", kv_heads),)) if kv_heads > 1 else ("....", ())
        given = [".h.", pages, *[None] * len(_TABLES), "h", *[pages] * len(value_pages)]
        return _ops.Axes(given, [".h.", ".h"][: 1 + self.has_lse], parts)

    def backward(self, *unused: Any) -> list[Any]:
        raise NotImplementedError("[paged_attention] there is no gradient; train with zellige.attention")


@stored_as("paged_attention_separate")
class _AttendSeparate(_Attend):
    parameters = ("q", "k_pages", *_TABLES, "sinks", "v_pages")  # type: ignore[assignment]


@stored_as("append_kv")
@dataclasses.dataclass(frozen=True)
class _Append(_ops.Op):
    scales: tuple[float, float]

    name = "append_kv"
    parameters = ("k", "v", "kv_pages", *_TABLES)
    written = (2,)
    donates = True

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        self.require_arrays(arguments)
        return []

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        cache = [arguments[number] for number in self.written]
        _core.append_kv(arguments[0], arguments[1], cache, arguments[3:7], *self.scales, stream)

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        given = [".h.", ".h.", "..h.", *[None] * len(_TABLES), "..h."]
        return _ops.Axes(given[: len(arguments)], [], (("h", arguments[0].shape[1]),))


@stored_as("append_kv_separate")
class _AppendSeparate(_Append):
    parameters = ("k", "v", "k_pages", *_TABLES, "v_pages")  # type: ignore[assignment]
    written = (2, 7)  # type: ignore[assignment]


@functools.lru_cache(maxsize=512)
def _op(kind: Callable[..., _ops.Op], *options: Any) -> _ops.Op:
    return kind(*options)
