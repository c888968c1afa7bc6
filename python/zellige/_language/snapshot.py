"""The Python state that a function can reach, so that a change to it is noticed.

It follows closures, the globals and attributes that the code names, containers, and the functions among all those.
It stops at the modules, classes and functions of libraries: Python's own, and the installed packages but its own.
library_state.py goes on from there.
"""

import array
import collections
import contextlib
import ctypes
import dis
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from zellige import _arrays, _core

MISSING: Any = object()

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"zellige"}
# Libraries whose functions give the same for the same arguments.
STATELESS = frozenset((
    "abc", "_abc", "builtins", "cmath", "collections", "_collections", "contextlib", "copy", "dataclasses", "enum",
    "fractions", "functools", "_functools", "itertools", "math", "ml_dtypes", "numbers", "numpy", "operator",
    "_operator", "re", "types", "typing", "zellige",
))  # fmt: skip
_ATOMS = frozenset((int, float, bool, complex, str, bytes, type(None), range, slice))
_CONTAINERS = (list, dict, set, collections.deque, bytearray, types.MappingProxyType)
_WRAPPERS = (collections.ChainMap, collections.UserDict, collections.UserList, collections.UserString)
_SMALL_TENSOR = 256  # of a larger one, only the elements that the trace reads are watched
_IMPORT = dis.opmap["IMPORT_NAME"]
_GLOBAL_OPS = {dis.opmap["LOAD_GLOBAL"]: 1, dis.opmap["STORE_GLOBAL"]: 0}  # how far each shifts its name's number


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code uses, and what may be the names of attributes."""
    used, extension = set(), 0
    raw = code.co_code  # dis.get_instructions would take longer than the whole trace
    for op, argument in zip(raw[::2], raw[1::2], strict=True):
        if op in _GLOBAL_OPS:
            used.add(code.co_names[(extension | argument) >> _GLOBAL_OPS[op]])
        extension = (extension | argument) << 8 if op == dis.EXTENDED_ARG else 0
    attributes = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            used, attributes = used | _names_in(inner)[0], attributes | _names_in(inner)[1]
    return frozenset(used), frozenset(attributes)


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    module = sys.modules.get(package)
    place = str(vars(module).get("__file__") or vars(module).get("__path__")) if module else ""
    return package in _LIBRARIES or "/site-packages/" in place or "/dist-packages/" in place


def _home_of(value: Any) -> Any:
    """The name of the module that it, or its class, comes from."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    return value.__module__ if isinstance(value, type | types.FunctionType) else type(value).__module__


def _elements(tensor: Any) -> Callable[[], Any]:
    """It is called only once the tensor is known to lie where it did."""
    if tensor.is_cpu and tensor.is_contiguous():
        return functools.partial(ctypes.string_at, tensor.data_ptr(), tensor.nbytes)
    return lambda: tuple(tensor.flatten().tolist())


def _slot(owner: Any, descriptor: Any) -> Any:
    with contextlib.suppress(AttributeError):
        return descriptor.__get__(owner)
    return MISSING


def _progress(iterator: Any) -> Any:
    """Something that changes as the iterator advances."""
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return frame and (frame.f_lasti, *frame.f_locals.values())
    return operator.length_hint(iterator), repr(iterator)


class Snapshot:
    def __init__(
        self, function: Any, *others: Any, ignored: Sequence[types.CellType] = (), enters_libraries: bool = True
    ) -> None:
        self._package = package_of(function.__globals__.get("__name__"))
        self._enters_libraries = enters_libraries and self._package not in STATELESS
        self.reaches_libraries = False  # any that may have state
        self.is_volatile = False  # the function read state that cannot be watched
        self._watched: dict[Any, Any] = {}  # by the owner's id and the part
        self._checks: list[tuple[Callable[[], Any], Any, str]] = []
        self._seen: dict[int, Any] = {}
        self._ignored = {id(cell) for cell in ignored}
        self._attributes: set[str] = set()
        self._owners: list[tuple[Any, str, set[str]]] = []  # each with the attributes already watched
        for root in (function, *others):
            self._visit(root, "an argument")
        self._close()

    def follow(self, value: Any, name: str) -> None:
        """Also watches what the function can reach through this."""
        self._visit(value, name)
        self._close()

    def watch_frame(self, frame: types.FrameType) -> None:
        """Watches the globals that a library's function names, and such attributes of its first argument."""
        code = frame.f_code
        used, attributes = _names_in(code)
        own = getattr(frame.f_locals.get(code.co_varnames[0]), "__dict__", {}) if code.co_argcount else {}
        for scope, names in ((frame.f_globals, used), (own, attributes)):
            for name in names & scope.keys():
                if self._is_new(scope, name):
                    self._watch_contents(self._watch(functools.partial(scope.get, name, MISSING), f"`{name}`"))

    def _watch_contents(self, value: Any) -> None:
        """Unlike `_visit`, it stops at objects: those that matter have their own methods run, or are returned."""
        if isinstance(value, np.ndarray):
            self._watch(value.tobytes, "an array")
        elif isinstance(value, (*_CONTAINERS, tuple)) and self._is_new(value, "items"):
            for item in self._watch_items(value, "a container"):
                self._watch_contents(item)

    def watch_tensor(self, tensor: Any, with_elements: bool) -> None:
        if self._is_new(tensor, "layout"):
            self._watch(lambda: (tensor.data_ptr(), tensor.dtype, *tensor.shape, *tensor.stride()), "a tensor")
        if with_elements and self._is_new(tensor, "elements"):
            self._watch(_elements(tensor), "a tensor")

    def _is_new(self, owner: Any, part: str) -> bool:
        is_new = (id(owner), part) not in self._watched
        self._watched[id(owner), part] = owner
        return is_new

    def _close(self) -> None:
        # A function that an attribute holds may name further attributes.
        while any([self._watch_attributes(*owner) for owner in self._owners]):  # noqa: C419 (all must run)
            pass

    def change(self) -> str | None:
        """What has changed, if anything."""
        return _core.first_change(self._checks) or ("a library's state" if self.is_volatile else None)

    def is_library(self, module: Any) -> bool:
        return (package := package_of(module)) != self._package and _is_installed(package)

    def _is_stateful_library(self, value: Any) -> bool:
        home = _home_of(value)
        return isinstance(value, _WRAPPERS) or (package_of(home) not in STATELESS and self.is_library(home))

    def _watch(self, read: Callable[[], Any], label: str) -> Any:
        value = read()
        self._checks.append((read, value, label))
        return value

    def _watch_items(self, container: Any, label: str) -> list[Any]:
        parts = (container, container.values()) if hasattr(container, "values") else (container,)
        return [item for part in parts for item in self._watch(functools.partial(tuple, part), label)]

    def _visit(self, value: Any, name: str) -> None:
        if type(value) in _ATOMS or value is MISSING or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        may_have_state = self._enters_libraries and self._is_stateful_library(value)
        self.reaches_libraries |= may_have_state
        if isinstance(value, types.FunctionType):
            self._visit_function(value, name)
        elif isinstance(value, types.ModuleType | type):
            if not self.is_library(_home_of(value)) or (may_have_state and isinstance(value, types.ModuleType)):
                self._owners.append((value, name, set()))
                for base in getattr(value, "__bases__", ()):
                    self._visit(base, name)
        elif isinstance(value, tuple | frozenset):
            self._visit_all([*value, type(value)], name)
        elif isinstance(value, _CONTAINERS):
            self._visit_all(self._watch_items(value, f"the {type(value).__name__} `{name}`"), name)
        elif isinstance(value, array.array | memoryview):
            self._watch(value.tobytes, f"the array `{name}`")
        elif isinstance(value, functools.partial):
            self._visit_all([value.func, value.args, value.keywords], name)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._visit_all([value.__self__, getattr(value, "__func__", None)], name)
        elif isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            self._visit_all([getattr(value, part, None) for part in ("fget", "func", "__func__")], name)
        elif isinstance(value, np.ndarray):
            self._watch(value.tobytes, f"the array `{name}`")
        elif hasattr(type(value), "bit_generator"):
            self._watch(lambda: repr(value.bit_generator.state), f"the random generator `{name}`")
        elif _arrays.find_library(value):
            if not _arrays.is_jax(value):
                self.watch_tensor(value, with_elements=value.numel() <= _SMALL_TENSOR)
        elif isinstance(value, Iterator) and self.is_library(type(value).__module__):
            self._watch(functools.partial(_progress, value), f"the iterator `{name}`")
        elif type(value).__module__.startswith("zellige."):
            self._visit(getattr(value, "__dict__", {}).get("__wrapped__"), name)
        else:
            self._owners.append((value, name, set()))
            self._visit(type(value), name)

    def _visit_all(self, values: Sequence[Any], name: str) -> None:
        for value in values:
            self._visit(value, name)

    def _visit_function(self, function: types.FunctionType, name: str) -> None:
        code, scope = function.__code__, function.__globals__
        is_ours = not self.is_library(scope.get("__name__"))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) in self._ignored:
                self._visit(cell_value(cell), variable)
            elif is_ours and variable != "_zl":
                self._visit(self._watch(functools.partial(cell_value, cell), f"the outer name `{variable}`"), variable)
            elif isinstance(held := cell_value(cell), types.FunctionType):  # a library's wrapper of the user's function
                self._visit(held, variable)
        if not is_ours:
            return
        used, attributes = _names_in(code)
        self._attributes |= attributes
        self.reaches_libraries |= bool(used & {"open", "input"}) or _IMPORT in code.co_code[::2]
        self._owners.append((function, name, set()))
        for each in used:
            self._visit(self._watch(functools.partial(scope.get, each, MISSING), f"the global `{each}`"), each)
        self._visit_all([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()], name)

    def _watch_attributes(self, owner: Any, name: str, watched: set[str]) -> bool:
        """Whether it found any new ones."""
        own = getattr(owner, "__dict__", {})
        if not watched:
            watched.add("")
            if not self.is_library(_home_of(owner)) or not isinstance(owner, types.ModuleType):
                self._watch(own.__len__, f"the attributes of `{name}`")
            special = (each for each in own if each.startswith("__") and isinstance(own[each], types.FunctionType))
            self._visit_all([own[each] for each in special if each != "__init__"], name)
        names = self._attributes - watched
        watched |= names
        for each in names & own.keys():
            label = f"{name}.{each}"
            self._visit(self._watch(functools.partial(own.get, each, MISSING), f"the attribute `{label}`"), label)
        for kind in type(owner).__mro__:
            for each in names & vars(kind).keys() if "__slots__" in vars(kind) else ():
                if isinstance(descriptor := vars(kind)[each], types.MemberDescriptorType):
                    label = f"{name}.{each}"
                    self._visit(
                        self._watch(functools.partial(_slot, owner, descriptor), f"the attribute `{label}`"), label
                    )
        return bool(names)
