"""The state of the kernel that this thread is tracing."""

import contextvars
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

from zellige import _core
from zellige._language.counters import Rolling
from zellige._language.default_tiles import DefaultTiles

# A value, from a call's arguments. Each of those is a number, or has a `shape`.
Formula = Callable[[Sequence[Any]], Any]


class Retrace(BaseException):
    """Abandons a loop's body, which now knows better what it carries. No `except Exception` of the user's stops it."""


@dataclasses.dataclass
class Trace:
    arguments: Sequence[Any]  # of the call that caused the trace
    file: str
    default_tiles: DefaultTiles
    rolling: Rolling
    integers: _core.ExactIntegers
    in_grid: bool = False
    open_branches: int = 0
    guards: dict[Any, tuple[Formula, Any]] = dataclasses.field(default_factory=dict)
    unbound: dict[str, str] = dataclasses.field(default_factory=dict)  # why each name has no value
    observed: list[tuple[str, str, int]] = dataclasses.field(default_factory=list)  # action, name, rank
    hints: list[tuple[str, Any]] = dataclasses.field(default_factory=list)  # each `tile=` and the like, for tuning
    firm_reasons: set[str] = dataclasses.field(default_factory=set)  # the names whose reason a vaguer one leaves
    checked: dict[Any, Any] = dataclasses.field(default_factory=dict)  # so that a call checks two sizes only once
    visits: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)  # a plan's number, and a block shape
    ends: dict[int, Any] = dataclasses.field(default_factory=dict)  # of the loop that gives each plain index, by its id

    def assume(self, formula: Formula, kind: type, key: Any = None) -> Any:
        """The formula's value in this call. The trace then serves only calls that give the same.

        It takes the place of an earlier one with that key, which it must imply.
        """
        value = kind(formula(self.arguments))
        self.guards[object() if key is None else key] = formula, value
        return value

    def mark_line(self) -> int:
        """Gives the ops to come the innermost line that is running in the kernel's file."""
        frame: Any = sys._getframe(2)
        while frame is not None and frame.f_code.co_filename != self.file:
            frame = frame.f_back
        line = frame.f_lineno if frame is not None else 0
        _core.set_line(line)
        return line


active: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


def current(what: str = "a tile") -> Trace:
    trace = active.get()
    if trace is None:
        raise _core.CompileError(f"{what} can be used only while a `@zl.kernel` is traced")
    return trace


def inside_grid(what: str) -> Trace:
    trace = current(what)
    if not trace.in_grid:
        raise _core.CompileError(f"{what} must stand inside a `for ... in zl.grid(...)`")
    trace.mark_line()
    return trace
