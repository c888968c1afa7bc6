"""The index of a `for` over `range`, which means the same whether the loop is rolled or unrolled."""

import enum
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

MOST_UNROLLED_BY_CHOICE = 16  # copies of a body, those of the loops around it included
MOST_UNROLLED = 4096


class Trend(enum.Enum):
    """How an integer that is computed from loops' indices moves with them. `w[-1 - j]` falls."""

    RISES = 1
    FALLS = -1
    MIXED = 0


def trend_of(op: Any, operands: Sequence[Any]) -> Trend:
    signs = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,), "invert": (-1,)}.get(op)
    factors = [x for x in operands if not hasattr(x, "trend")]
    if op == "multiply" and factors:
        signs = (1 if factors[0] >= 0 else -1,) * 2
    trends = [(x.trend or Trend.MIXED).value if hasattr(x, "trend") else None for x in operands]
    if signs is None:
        return Trend.MIXED if 0 in trends else Trend.RISES
    found = {trend * sign for trend, sign in zip(trends, signs, strict=True) if trend is not None}
    return Trend(found.pop()) if len(found) == 1 else Trend.MIXED


class Counter(int):
    """An unrolled loop's index, or arithmetic on it. To Python it is an int, and to tiles what a rolled one is."""

    trend = Trend.RISES

    def __neg__(self) -> "Counter":
        return _counter(-int(self), trend_of("negative", [self]))

    def __invert__(self) -> "Counter":
        return _counter(~int(self), trend_of("invert", [self]))

    def __abs__(self) -> "Counter":
        return _counter(abs(int(self)), trend_of("absolute", [self]))

    def __pos__(self) -> "Counter":
        return self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other


def _counter(value: int, trend: Trend) -> Counter:
    counter = Counter(value)
    counter.trend = trend
    return counter


def _operator(name: str, is_reflected: bool) -> Callable[[Counter, Any], Any]:
    function: Any = pow if name == "pow" else getattr(operator, f"__{name}__")
    op = {"sub": "subtract", "mul": "multiply"}.get(name, name)

    def method(self: Counter, other: Any, *modulus: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        value = function(*map(int, operands), *modulus)
        if name == "pow" and (type(value) is not int or value.bit_length() > 63):
            return value
        return _counter(value, trend_of(op, operands))

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(Counter, f"__{_name}__", _operator(_name, False))
    setattr(Counter, f"__r{_name}__", _operator(_name, True))


class Rolling:
    """Which loops with constant bounds stay rolled: a guess, which a trace that fails then corrects."""

    def __init__(self) -> None:
        self._unrolled: set[Hashable] = set()
        self.start()

    def start(self) -> None:
        self.copies = 1  # of the body that is being traced
        self.depth = 0  # of the guesses around it
        self.culprit: Hashable | None = None  # the innermost guess that an error passed through
        self.unbound: dict[str, Hashable] = {}  # by the guess that left the name without a value
        self._guesses: list[Hashable] = []

    @property
    def can_unroll(self) -> bool:
        """Whether an error here leads to another trace, with a loop unrolled."""
        return bool(self.depth and self._guesses)

    def stays_rolled(self, site: Hashable, steps: int) -> bool:
        if steps > MOST_UNROLLED:
            return True
        if site in self._unrolled or steps <= 2 or steps * self.copies <= MOST_UNROLLED_BY_CHOICE:
            return False
        self._guesses.append(site)
        return True

    def unroll_one(self, missing_name: str | None) -> bool:
        """After a trace has failed. Whether a guess may be to blame, so that another trace is worth making."""
        suspects = [self.unbound.get(missing_name or ""), self.culprit, *reversed(self._guesses)]
        site = next((site for site in suspects if site in self._guesses), None)
        self._unrolled.add(site)
        return site is not None
