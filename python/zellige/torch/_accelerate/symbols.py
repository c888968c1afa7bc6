"""Runs a function on symbols, to learn exactly what it computes.

The function is sealed: its globals, its built-ins and its `self` are all stand-ins, so it can read nothing else and
change nothing. A branch on a value or a size fails. A term that comes out therefore holds for every input.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn import functional

Term = tuple[Any, ...]


class Unknown(Exception):
    """The function does something that symbols cannot follow."""


class Symbol:
    """A tensor, or with no dtype a Python number. Terms ignore rounding, and the order of sums and products."""

    def __init__(self, term: Term, dtype: torch.dtype | None = None, own: torch.dtype | None = None) -> None:
        self.term, self.dtype = term, dtype
        self.own = own  # the dtype of the tensors that it comes from

    def __bool__(self) -> NoReturn:
        raise Unknown

    def __eq__(self, other: object) -> NoReturn:
        raise Unknown

    __hash__ = None  # type: ignore[assignment]

    def __add__(self, other: Any) -> "Symbol":
        return _commuting("sum", self, other)

    def __mul__(self, other: Any) -> "Symbol":
        return _commuting("product", self, other)

    __radd__, __rmul__, add, mul = __add__, __mul__, __add__, __mul__

    def __iadd__(self, other: Any) -> NoReturn:
        raise Unknown  # it may write to an argument

    __imul__ = __isub__ = __itruediv__ = __ipow__ = __iadd__

    def __neg__(self) -> "Symbol":
        return self * -1

    def __sub__(self, other: Any) -> "Symbol":
        return self + -_symbol(other)

    def __truediv__(self, other: Any) -> "Symbol":
        return self * _symbol(other) ** -1

    def __floordiv__(self, other: Any) -> "Symbol":
        return applied("floor of quotient", self, other)

    def __pow__(self, exponent: Any) -> "Symbol":
        if type(exponent) not in (int, float):
            raise Unknown
        if exponent == 2:
            return self * self
        if self.term[0] == "power" and exponent == -1:
            return Symbol(("power", self.term[1], -self.term[2]), self.dtype, self.own)
        return Symbol(("power", self.term, float(exponent)), self.dtype, self.own)

    pow = __pow__

    def square(self) -> "Symbol":
        return self * self

    def sqrt(self) -> "Symbol":
        return self**0.5

    def rsqrt(self) -> "Symbol":
        return self**-0.5

    def mean(self, dim: Any, keepdim: bool) -> "Symbol":
        return applied("mean", self, dim, keepdim)

    def var(self, dim: Any, *, keepdim: bool, unbiased: bool = True, correction: int = 1) -> "Symbol":
        if unbiased and correction:
            raise Unknown
        return (self - self.mean(dim, True)).square().mean(dim, keepdim)

    def unsqueeze(self, dim: Any) -> "Symbol":
        return applied("unsqueeze", self, dim)

    @property
    def shape(self) -> dict[int, "Symbol"]:
        return {-1: Symbol(("width", self.term))}

    def __getitem__(self, key: Any) -> "Symbol":
        if type(key) is not tuple or len(key) != 2 or key[0] is not ... or type(key[1]) is not slice:
            raise Unknown
        return applied("columns", self, key[1].start, key[1].stop, key[1].step)

    def to(self, dtype: Any) -> "Symbol":
        if dtype is not torch.float32 and dtype is not self.own:
            raise Unknown  # that rounding would matter
        return Symbol(self.term, dtype, self.own)

    def type_as(self, other: "Symbol") -> "Symbol":
        return self.to(other.dtype)

    def float(self) -> "Symbol":
        return self.to(torch.float32)


def _symbol(x: Any) -> Symbol:
    if type(x) is Symbol:
        return x
    if x is None or type(x) in (bool, int, float, str):
        return Symbol(("constant", float(x) if type(x) is int else x))
    raise Unknown


def _result(term: Term, operands: list[Symbol]) -> Symbol:
    tensors = [x for x in operands if x.dtype is not None]
    if not tensors:
        return Symbol(term)
    return Symbol(term, functools.reduce(torch.promote_types, [x.dtype for x in tensors]), tensors[0].own)


def applied(name: str, *operands: Any) -> Symbol:
    symbols = [*map(_symbol, operands)]
    return _result((name, *(x.term for x in symbols)), symbols)


def _commuting(name: str, *operands: Any) -> Symbol:
    symbols = [*map(_symbol, operands)]
    terms = [part for x in symbols for part in (x.term[1:] if x.term[0] == name else [x.term])]
    return _result((name, *sorted(terms, key=repr)), symbols)


def concatenated(tensors: Any, dim: Any) -> Symbol:
    return applied("concatenation", dim, *tensors)


def silu(x: Symbol, inplace: bool = False) -> Symbol:
    if inplace:
        raise Unknown
    return applied("silu", x)


def gelu(x: Symbol, approximate: str = "none") -> Symbol:
    return applied({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


_FUNCTIONS: dict[Any, Callable[..., Symbol]] = {
    **{
        getattr(torch, name): getattr(Symbol, name) for name in ("add", "mean", "mul", "pow", "rsqrt", "sqrt", "square")
    },
    torch.cat: concatenated,
    functional.silu: silu,
    functional.gelu: gelu,
}


class _Attributes:
    def __init__(self, read: Callable[[str], Any]) -> None:
        object.__setattr__(self, "read", read)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "read")(name)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Unknown


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self._real = real

    def __missing__(self, name: str) -> Any:
        if name not in self._real:
            raise Unknown
        return _stand_in(self._real[name])


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return value
    if isinstance(value, types.ModuleType):
        return _Attributes(lambda name: _stand_in(vars(value)[name]))
    if isinstance(value, functools.partial):
        return functools.partial(_stand_in(value.func), *value.args, **value.keywords)
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType) and value in _FUNCTIONS:
        return _FUNCTIONS[value]
    if not isinstance(value, types.FunctionType) or value.__closure__ or value.__kwdefaults__:
        raise Unknown
    return types.FunctionType(value.__code__, _Globals(value.__globals__), None, value.__defaults__)


class Sealed:
    """One run, in which every tensor has this dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.tensors: list[str] = []  # the attributes of `self` that it read, by kind
        self.numbers: list[str] = []
        self.children: list[str] = []
        self.settings: dict[str, Any] = {}

    def argument(self, name: str) -> Symbol:
        return Symbol(("argument", name), self.dtype, self.dtype)

    def tensor(self, name: str) -> Symbol:
        return Symbol(("attribute", name), self.dtype, self.dtype)

    def number(self, name: str) -> Symbol:
        return Symbol(("attribute", name))

    def child(self, name: str) -> Callable[[Symbol], Symbol]:
        return lambda x: applied("call", name, x)

    def run(self, function: Any, *arguments: Any) -> Any:
        """None if symbols cannot follow it."""
        try:
            return _stand_in(function)(*arguments)
        except Exception:  # a stand-in lacks most of what a tensor has, so any error may come
            return None

    def run_forward(self, module: torch.nn.Module, x: Symbol) -> Any:
        def read(name: str) -> Any:
            value = getattr(module, name)
            for kind, names, symbol in (
                (torch.Tensor, self.tensors, self.tensor),
                (float, self.numbers, self.number),
                (torch.nn.Module, self.children, self.child),
            ):
                if isinstance(value, kind):
                    names += [name] * (name not in names)
                    return symbol(name)
            if isinstance(value, types.MethodType) and value.__self__ is module:
                self.settings[name] = value.__func__
                return functools.partial(_stand_in(value.__func__), own)
            self.settings[name] = value
            return value if value is None or type(value) in (bool, int, str) else _stand_in(value)

        own = _Attributes(read)
        return self.run(type(module).forward, own, x)


def constants_in(term: Term) -> set[Any]:
    if term[0] == "constant":
        return {term[1]}
    return set().union(*(constants_in(part) for part in term if type(part) is tuple))


def is_same(a: Any, b: Symbol) -> bool:
    return type(a) is Symbol and a.term == b.term and a.dtype is b.dtype
