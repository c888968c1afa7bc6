"""The names that the body of a traced loop or branch binds.

A body is a nested function that declares them `nonlocal`. We read and set them through its closure's cells. A name
that cannot be carried is unbound, so that only a use of it is an error, and nothing is lost in silence.
"""

from collections.abc import Callable, Sequence
from typing import Any

from zellige._core import CompileError
from zellige._language import exits, trace
from zellige._language.snapshot import MISSING, Snapshot, cell_value

Body = Callable[..., Any]
UNSET = object()  # the result of a function that has not yet returned


class Names:
    def __init__(self, body: Body, names: Sequence[str], construct: str) -> None:
        self._state = trace.current()
        self._construct = f"{construct} on line {self._state.mark_line()}"
        cells = dict(zip(body.__code__.co_freevars, body.__closure__ or (), strict=True))
        self._cells = {name: cells[name] for name in names}

    def read(self) -> dict[str, Any]:
        return {name: value for name, cell in self._cells.items() if (value := cell_value(cell)) is not MISSING}

    def write(self, values: dict[str, Any]) -> None:
        for name, cell in self._cells.items():
            cell.cell_contents = values.get(name)
            if name not in values:
                del cell.cell_contents

    def explain(self, name: str, reason: str, is_firm: bool = True) -> None:
        if is_firm:
            self._state.firm_reasons.add(name)
        if is_firm or name not in self._state.firm_reasons:
            subject = "the function's result" if name == exits.RESULT else f"`{name}`"
            self._state.unbound[name] = f"{subject} has no value here: " + reason.replace("{}", self._construct)

    def run(self, body: Body, *arguments: Any) -> Any:
        snapshot = Snapshot(body, ignored=list(self._cells.values()), enters_libraries=False)
        result = body(*arguments)
        if (change := snapshot.change()) is not None:
            raise CompileError(
                f"{self._construct} changes {change}. Its body is traced once, so Python's state cannot follow it. "
                "Only a local name that the body rebinds is carried; it may hold a tuple or list of tiles"
            )
        return result


def describe(value: Any) -> str:
    return repr(value) if len(repr(value)) < 200 else f"a {type(value).__name__}"
