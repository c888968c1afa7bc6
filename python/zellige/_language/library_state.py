"""The state that a kernel reads through a library's code, such as `model[0].eps`, `settings["gain"]` or `os.getenv`.

A snapshot does not read libraries' code. So a kernel that can reach any is watched while it is traced: each of their
functions that it runs adds the state that it names to the snapshot. Compiled code shows nothing of its state, so a
kernel that calls any that may have some is traced again for each call.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from zellige._core import CompileError
from zellige._language.snapshot import STATELESS, Snapshot, package_of

_UNWATCHED = STATELESS | {"importlib", "_frozen_importlib", "logging", "warnings"}
_PLAIN_OWNERS = (str, bytes, int, float, tuple, list, dict, set, frozenset, range, type, np.ndarray, np.generic)
_READ_NO_ELEMENT = frozenset(("__get__", "__len__", "size", "dim", "numel", "stride", "element_size", "detach"))


def _has_no_state(function: Any) -> bool:
    """Of a function in C. The owners that it allows are watched as any others are."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, types.ModuleType):
        return package_of(owner.__name__) in STATELESS and function.__name__ not in ("open", "input")
    return (
        owner is None
        or isinstance(owner, _PLAIN_OWNERS)
        or package_of(type(owner).__module__) in (*STATELESS, "torch")
        or hasattr(owner, "__torch_function__")
    )


class _Watcher:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def _is_users(self, frame: types.FrameType | None) -> bool:
        return frame is not None and not self._snapshot.is_library(frame.f_globals.get("__name__"))

    def _runs_for_user(self, frame: types.FrameType | None) -> bool:
        while frame is not None and not self._is_users(frame):
            if package_of(frame.f_globals.get("__name__")) in _UNWATCHED - {"collections"}:
                return False
            frame = frame.f_back
        return frame is not None

    def on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event not in ("call", "return", "c_call") or not self._runs_for_user(frame):
            return
        if event == "c_call":
            self._snapshot.is_volatile |= not _has_no_state(argument)
        elif self._is_users(frame):
            pass
        elif event == "call":
            self._snapshot.watch_frame(frame)
        elif self._is_users(frame.f_back):
            self._snapshot.follow(argument, frame.f_code.co_name)

    def on_tensors(self, function: Any, operands: Any, result: Any) -> None:
        """A view's elements are watched only once they are read, so one element of a large tensor costs little."""
        torch = sys.modules["torch"]
        for tensor in torch.utils._pytree.tree_leaves(operands):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                is_view = isinstance(result, torch.Tensor) and result._base is not None
                self._snapshot.watch_tensor(tensor, not is_view and function.__name__ not in _READ_NO_ELEMENT)


@functools.cache
def _tensor_mode() -> Any:
    class TensorMode(sys.modules["torch"].overrides.TorchFunctionMode):  # type: ignore[misc]
        watcher: _Watcher

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            self.watcher.on_tensors(function, (args, kwargs), result)
            return result

    return TensorMode


@contextlib.contextmanager
def watching(snapshot: Snapshot) -> Iterator[None]:
    if not snapshot.reaches_libraries:
        yield
        return
    profiler: Any = sys.getprofile()
    watcher = _Watcher(snapshot)
    with contextlib.ExitStack() as stack:
        if sys.modules.get("torch") is not None:
            stack.enter_context(_tensor_mode()()).watcher = watcher
        stack.callback(getattr(profiler, "enable", None) or functools.partial(sys.setprofile, profiler))
        sys.setprofile(watcher.on_event)
        yield


def refuse_in_a_graph(name: str) -> None:
    guards = sys.modules.get("torch._guards")
    if guards is not None and guards.TracingContext.try_get() is not None:
        raise CompileError(
            f"[{name}] it reads state that cannot be watched, such as a file or the clock, so a compiled graph would "
            "keep a stale value; read that outside the kernel, and pass it in"
        )
