"""Attention's two passes as ops."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from zellige import _core, _frameworks, _ops
from zellige._ops import Type
from zellige._ops.functions import Recorded, Traced
from zellige._ops.storage import stored_as

SETTINGS = ("scale", "soft_cap", "sinks", "segment_ids", "segment_ids", "q_offset", "kv_lens", "dropout", "seed")
_SINKS, _OPERANDS = 3 + SETTINGS.index("sinks"), 3 + len(SETTINGS)
_GIVEN = 6  # the arguments of the backward pass before those of the forward pass
_FLOAT32 = _core.DType.float32
_PLAIN = _core.Options()
_LARGE = 2**26
# Each backward call makes an op of its own, so these outlast it. They are by `AttentionBackward.others`.
_known_gradients: dict[tuple[int, ...], dict[bytes, list[Type]]] = {}


@stored_as("attention")
@dataclasses.dataclass(unsafe_hash=True)
class Attention(_ops.Op):
    """Its arguments are q, k, v, the settings, and the functions' operands.

    The keys' ids are None if the queries' serve. Its results are out, lse and, with a score function, what float32
    rounded off the lse.
    """

    functions: Traced | Recorded | None
    is_bshd: bool
    deterministic: bool
    return_lse: bool

    name = "attention"
    parameters = ("q", "k", "v", *SETTINGS)
    autocast = (0, 1, 2)
    is_once_differentiable = True

    def __post_init__(self) -> None:
        self.has_score = self.functions is not None and self.functions.has_score
        self.residuals = self.has_score + (not self.return_lse)
        self.is_transient = type(self.functions) is Traced
        self.known_results = {}

    @property
    def tables(self) -> tuple[int, ...]:
        """The arguments that the score function may read."""
        return tuple(_OPERANDS + place for place in self.functions.tables) if self.functions and self.has_score else ()

    def has_slope_in(self, number: int) -> bool:
        return number < 3 or number == _SINKS or number in self.tables

    def label(self, number: int) -> str:
        return f"[{self.name}] {self.parameters[number] if number < _OPERANDS else 'a captured array'}"

    def options(self, arguments: Sequence[Any], stream: _core.Stream, deterministic: bool = False) -> _core.Options:
        functions = _PLAIN if self.functions is None else self.functions.over(arguments[_OPERANDS:], stream)
        return functions.for_call(stream, self.is_bshd, deterministic, *arguments[3:_OPERANDS])

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        rows, dtype = arguments[0].shape[:-1], arguments[0].dtype
        shape = rows + arguments[2].shape[-1:]
        if type(size := math.prod(shape)) is int and size > _LARGE:  # a fault must not show as a lack of memory
            q, k, v = (_core.abstract_array(x.dtype, x.shape) for x in arguments[:3])
            _core.attention_shape(q, k, v, self.is_bshd)
        return [Type(shape, dtype), *[Type(rows, _FLOAT32)] * (1 + self.has_score)]

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        lse, remainder = results[1] if len(results) > 1 else None, results[2] if len(results) > 2 else None
        options = self.options(arguments, stream, self.deterministic)
        _core.attention_into(results[0], lse, remainder, arguments[0], arguments[1], arguments[2], options)

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        rows = ("b.h" if self.is_bshd else "bh.")[4 - len(arguments[0].shape) :]
        by_sample = {"sinks": {1: "h"}, "segment_ids": {1: ".", 2: "b."}, "q_offset": {1: "b"}, "kv_lens": {1: "b"}}
        pairs = zip(SETTINGS, arguments[3:], strict=False)
        settings = [by_sample.get(name, {}).get(len(x.shape)) if type(x) is Type else None for name, x in pairs]
        tables = []
        if isinstance(self.functions, Traced):
            sizes = dict(zip(rows, arguments[0].shape, strict=False))
            for view, table in zip(self.functions.views, arguments[_OPERANDS:], strict=True):
                read = _core.axes_read(self.functions.options, view)
                fits = (sizes.get(x) == size and read.count(x) == 1 for x, size in zip(read, table.shape, strict=True))
                tables.append("".join(x if is_cut else "*" for x, is_cut in zip(read, fits, strict=True)))
        return _ops.Axes([*[rows + "."] * 3, *settings, *tables], [rows + ".", *[rows] * (1 + self.has_score)])

    def on_shard(self, arguments: Sequence[Any], shard: _ops.Shard) -> tuple["Attention", Sequence[Any]]:
        *_, dropout, seed = arguments[:_OPERANDS]
        if not (shard.counts.keys() & {"b", "h"} and (self.functions or dropout)):
            return self, arguments
        shape = (1, *arguments[0].shape)[-4:]
        sizes = {"b": shape[0], "h": shape[2 if self.is_bshd else 1]}
        starts = [shard.numbers.get(letter, 0) * size for letter, size in sizes.items()]
        lasts = tuple((shard.counts.get(letter, 1) - 1) * size for letter, size in sizes.items())
        place = shard.xp.stack([*seed_words(seed), 0, 0, *starts]).astype(np.int32)
        return _OnShard(self.functions, self.is_bshd, self.deterministic, self.return_lse, lasts), [*arguments, place]

    def backward(self, arguments: Any, results: Any, cotangents: Any, wanted: Sequence[bool]) -> list[Any]:
        others = tuple([number for number in (_SINKS, *self.tables) if wanted[number]]) if any(wanted[3:]) else ()
        d_lse = cotangents[1] if self.return_lse else None
        op = AttentionBackward(self, others)
        parts = _ops.call(op, cotangents[0], d_lse, *[*results, None][:3], self.deterministic, *arguments)
        return _ops.with_arrays([None] * len(arguments), (0, 1, 2, *others), parts)


@dataclasses.dataclass(unsafe_hash=True)
class _OnShard(Attention):
    """Its last argument is the seed's two words, and then the shard's first query, key, sample and head."""

    lasts: tuple[int, ...]  # the first sample and head of the last shard

    def options(self, arguments: Sequence[Any], stream: _core.Stream, deterministic: bool = False) -> _core.Options:
        traced = self.functions or Traced(_PLAIN, False)
        assert isinstance(traced, Traced)
        whole = traced.options.for_call(stream, self.is_bshd, deterministic, *arguments[3:_OPERANDS])
        return _core.on_shard(whole, traced.views, arguments[_OPERANDS:-1], arguments[-1], *self.lasts)


@stored_as("varlen_attention")
@dataclasses.dataclass(unsafe_hash=True)
class VarlenAttention(Attention):
    """Its last two arguments are cu_q_lens and cu_kv_lens, which may be None."""

    name = "varlen_attention"

    def options(self, arguments: Sequence[Any], stream: _core.Stream, deterministic: bool = False) -> _core.Options:
        return super().options(arguments[:-2], stream, deterministic).packed(*arguments[-2:])

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        """Only the heads can be cut."""
        inputs, results, _ = super().axes(arguments[:-2])
        return _ops.Axes([letters and letters.replace("b", "*") for letters in inputs], results)

    def on_shard(self, arguments: Sequence[Any], shard: _ops.Shard) -> tuple[Attention, Sequence[Any]]:
        op, given = super().on_shard(arguments[:-2], shard)
        if not isinstance(op, _OnShard):
            return self, arguments
        return _VarlenOnShard(*(getattr(op, field.name) for field in dataclasses.fields(op))), [*arguments, given[-1]]


@dataclasses.dataclass(unsafe_hash=True)
class _VarlenOnShard(_OnShard):
    name = VarlenAttention.name

    def options(self, arguments: Sequence[Any], stream: _core.Stream, deterministic: bool = False) -> _core.Options:
        *given, cu_q_lens, cu_kv_lens, place = arguments
        return super().options([*given, place], stream, deterministic).packed(cu_q_lens, cu_kv_lens)


def seed_words(seed: Any) -> Sequence[Any]:
    """Its high and low half, as int32."""
    if _ops.is_number(seed):
        return list(np.array([seed >> 32, seed]).astype(np.int32))
    words = seed.reshape(-1)
    # Two shifts, since one by a whole word is undefined.
    halves = (words[0] >> 16 >> 16, words[0]) if len(words) == 1 else (words[0], words[1])
    return [_ops.cast(half, _core.DType.int32) for half in halves]


@stored_as("attention_backward")
@dataclasses.dataclass(unsafe_hash=True)
class AttentionBackward(_ops.Op):
    """Its arguments are d_out, d_lse, out, lse, the lse's remainder, `deterministic`, and those of the forward pass."""

    forward: Attention
    others: tuple[int, ...]  # the forward pass's arguments whose gradients follow dq, dk and dv

    name = "attention_backward"
    is_backward = True

    def __post_init__(self) -> None:
        self.is_transient = self.forward.is_transient
        self.tables = [number for number in self.others if number != _SINKS]
        self.direct = 3 + len(self.others) - len(self.tables)  # how many results come before the tables'
        self.known_results = _known_gradients.setdefault(self.others, {})

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        given = arguments[_GIVEN:]
        direct = [given[number] for number in (0, 1, 2, *self.others)[: self.direct]]
        return [*direct, *(Type(given[number].shape, _FLOAT32) for number in self.tables)]

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        inputs, (out, rows, *_), _ = self.forward.axes(arguments[_GIVEN:])
        gradients = [inputs[number] or "" for number in (0, 1, 2, *self.others)]
        return _ops.Axes([out, rows, out, rows, rows, None, *inputs], gradients)

    def on_shard(self, arguments: Sequence[Any], shard: _ops.Shard) -> tuple[_ops.Op, Sequence[Any]]:
        forward, given = self.forward.on_shard(arguments[_GIVEN:], shard)
        return AttentionBackward(forward, self.others), [*arguments[:_GIVEN], *given]

    def prepare(self, results: Sequence[Any], arguments: Sequence[Any]) -> Sequence[Any]:
        for gradient in results[self.direct :]:
            gradient.zero_()  # the score may not depend on all that it reads
        prepared, seen = list(arguments), set()
        # Other strides would cost a compile and fast loads.
        prepared[:2] = [x if x is None or x.stride(-1) == 1 else x.contiguous() for x in arguments[:2]]
        prepared[_GIVEN - 1] |= _frameworks.torch.wants_determinism()
        # The core takes tensors in one place for one table, but `t` and `t.detach()` must not share a gradient.
        for number in self.forward.tables if self.tables else ():
            table = arguments[_GIVEN + number]
            if not _ops.is_number(table) and table.is_floating_point():
                prepared[_GIVEN + number] = table.clone() if table.data_ptr() in seen else table
                seen.add(table.data_ptr())
        return prepared

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        given, functions = arguments[_GIVEN:], self.forward.functions
        options = self.forward.options(given, stream, arguments[_GIVEN - 1])
        tables = [functions.view_of(number - _OPERANDS, given[_OPERANDS:]) for number in self.tables if functions]
        read = [pair for pair in zip(tables, results[self.direct :], strict=True) if options.score_reads(pair[0])]
        direct = [*results[: self.direct], None][:4]
        _core.attention_backward_into(direct, read, arguments[:2], arguments[2:5], given[:3], options)

    def backward(self, *unused: Any) -> list[Any]:
        raise NotImplementedError("[attention] zellige has no second derivatives")
