"""`@zl.kernel`."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from zellige import _arrays, _ops
from zellige._core import DType
from zellige._language import inspection, library_state, plan_call, rewrite, trace, tuning
from zellige._language.plans import PlanKind
from zellige._language.specialization import SCALARS, Specialization
from zellige._ops.planning import Plan

Function = TypeVar("Function", bound=Callable[..., Any])

TRACES_KEPT = 64  # for each signature, and that many signatures

_codes: dict[tuple[type, Any], DType] = {}  # by an array's class and its library's dtype


def _frozen(value: Any) -> Any:
    """Tells apart values that Python calls equal, such as 1 and 1.0."""
    if isinstance(value, tuple):
        return type(value), tuple(map(_frozen, value))
    return type(value), repr(value) if isinstance(value, float) else value


def _key_of(options: dict[str, Any]) -> Hashable:
    return tuple([(name, _frozen(value)) for name, value in options.items()])


class Kernel:
    """A function over tiles, which is traced and compiled when first called. See docs/language.md."""

    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = rewrite.function(function)
        functools.update_wrapper(self, self._function)
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._defaults = {
            p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is not p.empty
        }
        self._frozen_defaults = _key_of(self._defaults)
        self._traces: dict[Hashable, list[Specialization]] = {}
        self._backward: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return f"<zellige kernel {self.__name__}{self._signature}>"

    def __reduce__(self) -> str:
        """As a function is, it is pickled by name and never copied."""
        return self._function.__qualname__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self, *args, **kwargs)

    def backward(self, function: Function) -> Function:
        """A decorator that makes a kernel, or any function of arrays, this kernel's backward pass.

        It is called with the positional arguments, the results, and a cotangent for each result of a float dtype. A
        keyword-only parameter that both have gets this kernel's value. It returns the arguments' gradients in order,
        with None for those that have none; those at the end may be left out.
        """
        if not callable(function):
            raise TypeError(f"[{self.__name__}] a backward pass must be a kernel or a function, but is {function!r}")
        self._backward, self._traces = function, {}
        return function

    def interpret(self, *args: Any, **kwargs: Any) -> Any:
        """Runs it slowly and checked, with `zl.print` and `zl.record` at work.

        If the kernel records anything, this returns its result and a dict of the stacked records.
        """
        return inspection.interpret(*self._specialize(args, kwargs))

    def ir(self, *args: Any, **kwargs: Any) -> str:
        """The optimised IR for such arguments."""
        traced, arguments = self._specialize(args, kwargs)
        return traced.kernel.ir(inspection.stand_ins(traced, arguments))

    def source(self, *args: Any, target: str | None = None, **kwargs: Any) -> str:
        """LLVM IR for "avx2", "avx512" or "baseline"; CUDA C++ for a GPU such as "sm_90a", which may be absent."""
        traced, arguments = self._specialize(args, kwargs)
        return inspection.listed(traced.kernel.source, traced, arguments, target)

    def explain(self, *args: Any, target: str | None = None, **kwargs: Any) -> str:
        """In plain words, how it would run on the target: by default, the arguments' device."""
        traced, arguments = self._specialize(args, kwargs)
        return inspection.listed(traced.kernel.explain, traced, arguments, target)

    def tune(self, *args: Any, **kwargs: Any) -> tuning.Schedule:
        """Times values of the keyword-only parameters, and returns the fastest that give the defaults' result.

        A list gives the values to try. With none, each parameter that is a tile size is tried halved and doubled; on
        a GPU, `warpgroups` at 1 and 2, and `stages` from 2 to 4. The arguments are left as they are.
        """
        return tuning.tune(self.__name__, functools.partial(self._specialize, args), self._defaults, kwargs)

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The run-time arguments, and the compile-time ones."""
        code = self._function.__code__
        has_defaults = len(self._defaults) == code.co_kwonlyargcount
        if has_defaults and len(args) == len(self._positional) and kwargs.keys() <= self._defaults.keys():
            return list(args), self._defaults | kwargs  # inspect would take longer than the rest of the call
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"[{self.__name__}] {error}") from None
        bound.apply_defaults()
        return list(bound.args), bound.kwargs

    def _name_of(self, number: int) -> str:
        return self._positional[number] if number < len(self._positional) else f"argument {number}"

    def _label(self, number: int) -> str:
        return f"[{self.__name__}] {self._name_of(number)}"

    def _kind_of(self, number: int, argument: Any) -> Any:
        kind = type(argument)
        if kind is float or (kind is int and argument.bit_length() < 64):
            return kind
        if library := _arrays.find_library(argument):
            if (code := _codes.get((kind, argument.dtype))) is None:
                code = _codes[kind, argument.dtype] = library.dtype(argument, self._label(number))
            return code, argument.ndim
        if argument is None:
            return None
        if isinstance(argument, Plan):
            return PlanKind(*(size is not None for size in argument._template.sizes[2:]))
        if not _ops.is_number(argument):
            raise TypeError(
                f"{self._label(number)} must be an array, a number, a plan or None, but is a "
                f"{type(argument).__name__}; a keyword-only parameter, after `*`, may be any compile-time value"
            )
        if isinstance(argument, int) and not isinstance(argument, bool):
            _arrays.integer(argument, self._label(number))
        symbolic = {"SymBool": bool, "SymInt": int, "SymFloat": float}.get(type(argument).__name__)
        return symbolic or next(kind for kind in SCALARS if isinstance(argument, kind))

    def _specialize(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Specialization, list[Any]]:
        arguments, options = self._bind(args, kwargs)
        frozen = self._frozen_defaults
        if kwargs:
            options = {name: _arrays.pinned(value) for name, value in options.items()}
            frozen = _key_of(options)
        arguments = [each.item() if isinstance(each, np.generic) else each for each in arguments]
        kinds = tuple([self._kind_of(number, argument) for number, argument in enumerate(arguments)])
        key = kinds, frozen
        try:
            traces = self._traces.get(key, [])
        except TypeError as error:
            raise TypeError(f"[{self.__name__}] a compile-time argument must be hashable; {error}") from None
        for traced in traces:
            if traced.serves(arguments):
                return plan_call.flatten(traced, arguments)
        names = [*map(self._name_of, range(len(kinds)))]
        traced = Specialization(self._function, names, kinds, arguments, options, self._backward)
        if traced.snapshot.is_volatile:  # it serves one call, and hands its compiled code on
            library_state.refuse_in_a_graph(self.__name__)
            traced.kernel = next(
                (each.kernel for each in traces if each.kernel.text == traced.kernel.text), traced.kernel
            )
            traces = [each for each in traces if each.kernel is not traced.kernel]
        # Replaced whole, so that another thread never sees one half changed. At worst a trace is made twice.
        others = [item for item in self._traces.items() if item[0] != key][1 - TRACES_KEPT :]
        self._traces = dict([*others, (key, [traced, *traces[: TRACES_KEPT - 1]])])
        return plan_call.flatten(traced, arguments)


@_ops.entry
def _call(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    if trace.active.get() is not None:
        return kernel._function(*args, **kwargs)
    traced, arguments = kernel._specialize(args, kwargs)
    if traced.unreturned and any(map(_arrays.is_jax, arguments)):
        raise ValueError(
            f"{traced.label(traced.unreturned[0])} is written in place, but a JAX array never changes; return it from "
            "the kernel, and use what the call gives"
        )
    return traced.pack(_ops.call(traced, *arguments), arguments)


def kernel(function: Callable[..., Any]) -> Kernel:
    """Makes a kernel of a function over tiles. Its keyword-only parameters are compile-time values."""
    return Kernel(function)
