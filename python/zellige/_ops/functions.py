"""A call's mask and score function, as one immutable value over operands.

`Traced` holds the core's IR. Dynamo cannot follow a call into the core, so a graph holds a `Recorded`, which is plain
data, and is traced once for each signature of its operands.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zellige import _arrays, _core
from zellige._ops import masking, planning, sorting
from zellige._ops.storage import Local, stored_as
from zellige._scalar import capturing, faults, tracing
from zellige._scalar.program import Program, replay
from zellige._scalar.promotion import TORCH, default_float

Tree = tuple[Any, ...]  # a mask: its kind, and then subtrees, programs or the places of operands

OPERATORS = ("and_", "or_", "invert")
_READY_MADE = ("blocks", "causal", "chunked", "dense_mask", "documents", "prefix", "window")
_NEED_VALUES = ("ticket", "planned", "shortcut")
_SIGNATURES_KEPT = 64


class Captures:
    """Gathers the arrays that functions read, so that a later pass will see the same values.

    Those of the call's own library become operands. Nothing would notice a change to a NumPy array, so that is copied.
    """

    def __init__(self, library: _arrays.Library) -> None:
        self.arrays: list[Any] = []
        self.views: list[_core.Array] = []
        self._library = library
        self._seen: dict[int, tuple[Any, _core.Array]] = {}

    def view(self, array: Any, what: str) -> _core.Array:
        if id(array) not in self._seen:
            self._seen[id(array)] = array, self._first_view(array, what)
        return self._seen[id(array)][1]

    def _first_view(self, array: Any, what: str) -> _core.Array:
        if _arrays.library_of(array, what) is _arrays.NUMPY:
            return _arrays.view(_arrays.snapshot(array), what)
        held, view = self._library.hold(self._library.adopt(array, what), what, self.arrays)
        self.arrays.append(held)
        self.views.append(view)
        return view


@dataclasses.dataclass(slots=True, eq=False)
class Traced:
    options: _core.Options  # with nothing but the mask and the score function
    has_score: bool
    views: Sequence[Any] = ()  # of each operand: a stand-in, or the array's own memory

    @property
    def tables(self) -> tuple[int, ...]:
        """The operands that the score function reads."""
        return tuple(place for place, view in enumerate(self.views) if self.options.score_reads(view))

    def over(self, operands: Sequence[Any], stream: _core.Stream) -> _core.Options:
        return _core.rebind(self.options, self.views, operands) if self.views else self.options

    def view_of(self, place: int, operands: Sequence[Any]) -> Any:
        """That operand, as `over` makes the functions read it."""
        return operands[place] if self.views[place].is_abstract else self.views[place]


def trace(mask: Any, score: Callable[..., Any] | None, q: Any) -> _core.Options:
    options = _core.Options()
    if mask is not None:
        options.mask = masking.lower(mask)
    if score is not None:
        try:
            tracing.trace(
                score, (np.float32, *tracing.POSITIONS), lambda scalar: options.trace_score(tracing.body(scalar, q))
            )
        except Exception as error:
            raise faults.blame("score", error, score) from error
    return options


@stored_as("functions")
@dataclasses.dataclass(frozen=True)
class Recorded:
    mask: Tree | None
    score: Program | None
    tables: tuple[int, ...]  # the operands that the score function may read

    @property
    def has_score(self) -> bool:
        return self.score is not None

    @functools.cached_property
    def _traces(self) -> dict[Any, tuple[Traced, Tree | None]]:
        return {}

    def over(self, operands: Sequence[Any], stream: _core.Stream) -> _core.Options:
        signature = _core.signature_of(operands), default_float(TORCH)
        if (found := self._traces.get(signature)) is None:
            if len(self._traces) >= _SIGNATURES_KEPT:
                self._traces.clear()
            found = self._traces[signature] = self._trace(_core.stand_ins_for(operands))
        traced, rest = found
        options = _core.rebind(traced.options, traced.views, operands)
        if rest is not None:
            with capturing.viewing(_as_it_is):
                options.mask = lower(rest, operands, stream)
        return options

    def view_of(self, place: int, operands: Sequence[Any]) -> Any:
        return operands[place]

    def stored(self) -> "Recorded | Local":
        return Local(repr(self)) if self.mask is not None and _has_kind(self.mask, ("ticket",)) else self

    def _trace(self, stand_ins: Sequence[Any]) -> tuple[Traced, Tree | None]:
        """Also gives what is left of the mask, if that needs its operands' values."""
        options, rest = _core.Options(), None
        with capturing.viewing(_as_it_is):
            if self.mask is not None and _has_kind(self.mask, _NEED_VALUES):
                rest = _traced_ahead(self.mask, stand_ins)
            elif self.mask is not None:
                options.mask = lower(self.mask, stand_ins, None)
            if self.score is not None:
                try:
                    options.trace_score(tracing.body(functools.partial(replay, self.score, stand_ins)))
                except (faults.Untraceable, _core.CompileError) as error:
                    raise _core.CompileError(f"[score] {error}") from None
        return Traced(options, self.has_score, stand_ins), rest


def _as_it_is(array: Any, what: str) -> Any:
    return array


def _has_kind(tree: Tree, kinds: tuple[str, ...]) -> bool:
    parts = tree[1:] if tree[0] in OPERATORS else tree[1 : {"planned": 2, "shortcut": 3}.get(tree[0], 1)]
    return tree[0] in kinds or any(_has_kind(part, kinds) for part in parts)


def _traced_ahead(tree: Tree, stand_ins: Sequence[Any]) -> Tree:
    """The tree, with all traced that needs no operand's values."""
    kind, *parts = tree
    if not _has_kind(tree, _NEED_VALUES):
        options = _core.Options()
        options.mask = lower(tree, stand_ins, None)
        return "traced", Traced(options, False, stand_ins)
    if kind == "planned":
        return kind, _traced_ahead(parts[0], [stand_ins[place] for place in parts[1]]), *parts[1:]
    if kind == "shortcut":
        return kind, *(_traced_ahead(part, stand_ins) for part in parts[:2]), parts[2]
    return tree if kind == "ticket" else (kind, *(_traced_ahead(part, stand_ins) for part in parts))


def lower(tree: Tree, values: Sequence[Any], stream: _core.Stream | None) -> _core.Mask:
    """The values are numbers, and arrays for `capturing.capture`."""
    kind, *parts = tree
    mask: _core.Mask
    if kind == "ticket":
        mask = planning.redeem(values[parts[0]]).mask
    elif kind == "stored":
        mask = planning.load(parts[0]).mask
    elif kind == "shortcut":
        is_safe = capturing.capture(values[parts[2]], "the mask")
        is_known = is_safe.cuda_index < 0 and not is_safe.is_abstract
        mask = lower(parts[0] if is_known and _arrays.to_numpy(is_safe) else parts[1], values, stream)
    elif kind == "traced":
        mask = _core.rebind(parts[0].options, parts[0].views, values).mask
    elif kind == "planned":
        inner, places, sizes, keys = parts
        own = [values[number] for number in places]
        q_len, kv_len, batch, heads = (values[number] for number in sizes)
        sort_by = sorting.lower(replayed(keys, own))
        mask = _core.plan(lower(inner, own, stream), q_len, kv_len, batch, heads, stream, sort_by).mask
    elif kind == "function":
        try:
            mask = masking.traced(functools.partial(replay, parts[0], values))
        except (faults.Untraceable, _core.CompileError) as error:
            raise _core.CompileError(f"[mask] {error}") from None
    elif kind in OPERATORS:
        mask = getattr(operator, kind)(*(lower(part, values, stream) for part in parts))
    elif kind in _READY_MADE:
        given = [values[number] for number in parts]
        mask = getattr(_core, kind)(*(x if isinstance(x, int) else capturing.capture(x, "the mask") for x in given))
    else:
        raise ValueError(f"a mask of the kind {kind!r} was stored by a newer zellige; upgrade zellige")
    return mask


def replayed(keys: tuple[Program, ...] | None, values: Sequence[Any]) -> tuple[sorting.Key, ...] | None:
    return None if keys is None else tuple(functools.partial(replay, key, values) for key in keys)
