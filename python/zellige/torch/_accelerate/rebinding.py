"""A copy of a function that runs the same code, but finds zellige's routes where it looks for PyTorch's functions.

Only the copy's view of its globals differs, so nothing else in the process changes. The view is live: a name that is
rebound later is seen.
"""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from zellige.torch._accelerate import patterns, recurrent
from zellige.torch._accelerate.routes import ROUTES

# How far to look: a few calls deep, each through a few decorators, which count 1.
CALL, DEEPEST = 4, 18
_CALLABLES = (types.FunctionType, types.BuiltinFunctionType)


class Rebound(NamedTuple):
    value: Any
    routes: frozenset[str]  # the names of those that it can reach


def _global_paths(code: types.CodeType) -> Iterator[list[str]]:
    """Each global that the code reads, with the attributes that it then takes, as in `torch.nn.functional.linear`."""
    path: list[str] = []
    for instruction in dis.get_instructions(code):
        if path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            if path:
                yield path
            path = [instruction.argval] if instruction.opname == "LOAD_GLOBAL" else []
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_paths(constant)


def _changes_its_scope(code: types.CodeType) -> bool:
    if "globals" in code.co_names or any(
        x.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for x in dis.get_instructions(code)
    ):
        return True
    return any(_changes_its_scope(x) for x in code.co_consts if isinstance(x, types.CodeType))


Swaps = dict[str, tuple[Any, Any]]  # what a name held, and what stands for that


def _swapped(swaps: Swaps, name: str, value: Any) -> Any:
    swap = swaps.get(name)
    return swap[1] if swap is not None and swap[0] is value else value


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any], swaps: Swaps) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self._real, self._swaps = real, swaps

    def __missing__(self, name: str) -> Any:
        return _swapped(self._swaps, name, self._real[name])


class _Namespace:
    """A Python module, such as `torch.nn.functional`."""

    def __init__(self, module: Any) -> None:
        self._zellige_module = module
        self._zellige_swaps: Swaps = {}

    def __getattr__(self, name: str) -> Any:
        return _swapped(self._zellige_swaps, name, getattr(self._zellige_module, name))


class _Registry:
    """One of transformers' tables of implementations, such as `ALL_ATTENTION_FUNCTIONS`."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __getitem__(self, key: str) -> Any:
        return with_routes(self._table[key])

    def __contains__(self, key: str) -> bool:
        return key in self._table

    def get_interface(self, *arguments: Any, **options: Any) -> Any:
        return with_routes(self._table.get_interface(*arguments, **options))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)


def _function_in(value: Any) -> Any:
    """The package `kernels` wraps some of transformers' functions in layers, so that it can swap in GPU kernels."""
    if isinstance(value, torch.nn.Module) and type(value).forward.__module__.startswith("kernels."):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value


def _rebound_registry(value: Any) -> Rebound | None:
    kind = getattr(sys.modules.get("transformers.utils.generic"), "GeneralInterface", ())
    if not isinstance(value, kind):
        return None
    # The others need a GPU.
    found = [rebound(value[key], CALL) for key in ("sdpa", "grouped_mm") if key in value]
    routes = frozenset().union(*(each.routes for each in found if each))
    return Rebound(_Registry(value), routes) if routes else None


def _rebound_function(function: types.FunctionType, depth: int) -> Rebound | None:
    if _changes_its_scope(function.__code__):
        return None
    routes: set[str] = set()
    swaps: Swaps = {}

    def replacement(value: Any, its_depth: int) -> Any:
        if value is not function and (found := rebound(value, its_depth)):
            routes.update(found.routes)
            return found.value
        return None

    for name, *attributes in _global_paths(function.__code__):
        steps = [(name, function.__globals__.get(name))]
        for attribute in attributes:
            if not isinstance(steps[-1][1], types.ModuleType):
                break
            steps.append((attribute, vars(steps[-1][1]).get(attribute)))
        if (new := replacement(steps[-1][1], depth + CALL)) is not None:
            scope = swaps
            for step, module in steps[:-1]:
                scope = scope.setdefault(step, (module, _Namespace(module)))[1]._zellige_swaps
            scope[steps[-1][0]] = steps[-1][1], new

    def cell(old: Any) -> Any:
        """A decorator holds its function in one."""
        is_empty = old == types.CellType()
        return old if is_empty or (new := replacement(old.cell_contents, depth + 1)) is None else types.CellType(new)

    closure = function.__closure__ and tuple(map(cell, function.__closure__))
    if not routes:
        return None
    scope = _Globals(function.__globals__, swaps) if swaps else function.__globals__
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return Rebound(functools.update_wrapper(copy, function), frozenset(routes))


@functools.lru_cache(4096)
def _route_for(function: Any) -> tuple[Callable[..., Any], str] | None:
    return patterns.rotary_route(function) or recurrent.route(function)


@functools.lru_cache(4096)
def _rebound_callable(function: Any, depth: int) -> Rebound | None:
    is_python = isinstance(function, types.FunctionType)
    if route := ROUTES.get(function) or (_route_for(function) if is_python else None):
        return Rebound(route[0], frozenset([route[1]]))
    is_ours = (function.__module__ or "").startswith("zellige")
    return _rebound_function(function, depth) if is_python and depth <= DEEPEST and not is_ours else None


def rebound(value: Any, depth: int) -> Rebound | None:
    """None if it can reach no route. A layer's method has depth 0."""
    value = _function_in(value)
    return _rebound_callable(value, depth) if isinstance(value, _CALLABLES) else _rebound_registry(value)


def with_routes(function: Any) -> Any:
    found = rebound(function, CALL)
    return found.value if found else function
