"""What an integer of a rolled loop may be, if unrolling would make it Python's own. That tells where the two differ."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from zellige._language.counters import MOST_UNROLLED, Counter, Trend

Span = tuple[int, int]  # the least and the greatest

_CARRIED = 2**44  # assumed of a carried integer, and true if it starts within half of that and takes short strides
_STRIDE = _CARRIED // 2 // MOST_UNROLLED
_AT_CORNERS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "left_shift": lambda a, b: a << min(max(b, 0), 64),
    "right_shift": lambda a, b: a >> max(b, 0),
}


class Bounds(NamedTuple):
    values: Span
    plain: Span | None = None  # of those that, like a plain int, would count from an array's end


def _hull(spans: Iterable[Sequence[int]]) -> Span:
    ends = [end for span in spans for end in span]
    return min(ends), max(ends)


def _size(span: Span) -> int:
    return max(-span[0], span[1])


def of(x: Any) -> Bounds | None:
    if not isinstance(x, int):
        return getattr(x, "bounds", None)
    span = int(x), int(x)
    return Bounds(span, None if isinstance(x, Counter) else span)


def _span(op: str, spans: Sequence[Span]) -> Span:
    a, b = spans[0], spans[-1]
    if op in _AT_CORNERS:
        return _hull([[_AT_CORNERS[op](*corner) for corner in itertools.product(a, b)]])
    if op == "floor_divide" and b[0] > 0:
        return _hull([[x // y for x in a for y in b]])
    if op == "power":
        size = _size(a) ** min(max(b[1], 0), 64)
        return 0 if a[0] >= 0 else -size, size
    if op == "remainder":
        return min(b[0] + 1, 0), max(b[1] - 1, 0)
    if op in ("negative", "invert"):
        return -a[1] - (op == "invert"), -a[0] - (op == "invert")
    if op == "bitwise_and" and max(a[0], b[0]) >= 0:
        return 0, min(high for low, high in spans if low >= 0)
    size = _size(_hull(spans))
    if op.startswith("bitwise"):
        size = 2 ** size.bit_length() - 1
    return 0 if op == "absolute" or _hull(spans)[0] >= 0 else -size - 1, size


def derive(op: Any, operands: Sequence[Any], is_bool: bool) -> Bounds | None:
    found = [bounds for x in operands if (bounds := of(x))]
    if len(found) < len(operands):
        return None
    if is_bool:
        return Bounds((0, 1), (0, 1))
    plain = [bounds.plain for bounds in found if bounds.plain]
    return Bounds(_span(op, [x.values for x in found]), _span(op, plain) if len(plain) == len(found) else None)


def either(*sides: Any) -> Bounds | None:
    """Of what an `if` on an index chooses."""
    found = [bounds for x in sides if (bounds := of(x))]
    if len(found) < len(sides):
        return None
    pairs = zip(sides, found, strict=True)
    plain = [span for x, own in pairs if (span := own.values if getattr(x, "trend", 0) is Trend.FALLS else own.plain)]
    return Bounds(_hull(x.values for x in found), _hull(plain) if plain else None)


def carried(initial: Any, stays_pythons: bool) -> Bounds | None:
    if not (bounds := of(initial)):
        return None
    size = max(_CARRIED, _size(bounds.values) + _CARRIED // 2)
    return Bounds((-size, size), bounds.plain and ((-size, size) if stays_pythons else bounds.plain))


def is_plain(x: Any) -> bool:
    """Whether it would count from an array's end whenever it is negative."""
    own = either(x)
    return bool(own and own.plain == own.values)


def grows_quickly(after: Any, before: Any) -> bool:
    """Whether a step may take a carried integer beyond what was assumed of it."""
    new, old = of(after), of(before)
    return bool(new and old and _size(new.values) > _size(old.values) + _STRIDE)


def may_overflow(bounds: Bounds | None) -> bool:
    return bool(bounds and _size(bounds.values) >= 2**63)


def may_count_from_end(x: Any) -> bool:
    return bool((bounds := of(x)) and bounds.plain and bounds.plain[0] < 0)
