"""Layers and functions that are written out in small steps, recognised by the terms that they compute."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import functional
from torch.nn.modules import module as modules

from zellige import _ops
from zellige._ops import layers
from zellige._ops import linear as norms
from zellige.torch._accelerate import routes
from zellige.torch._accelerate.symbols import Sealed, Symbol, applied, concatenated, constants_in, is_same

T = TypeVar("T")
Settings = tuple[tuple[str, Any], ...]  # the attributes and methods that the forward pass read, with their values


def _in_every_dtype(recognise: Callable[[Sealed], T | None]) -> T | None:
    first, *others = (recognise(Sealed(dtype)) for dtype in routes.DTYPES)
    return first if all(other == first for other in others) else None


def _still_has(module: Any, settings: Settings) -> bool:
    return all(getattr(now := getattr(module, name), "__func__", now) == value for name, value in settings)


@dataclasses.dataclass(frozen=True)
class Norm:
    """A norm along the last axis. The strings name the layer's attributes."""

    is_centred: bool
    adds_one: bool  # to the weight
    eps: str | float
    weight: str | None
    bias: str | None
    settings: Settings

    @property
    def name(self) -> str:
        return "layer norm" if self.is_centred else "RMS norm"

    def term(self, run: Sealed, x: Symbol) -> Symbol:
        x = x - x.mean(-1, True) if self.is_centred else x
        y = x * (x.square().mean(-1, True) + (run.number(self.eps) if isinstance(self.eps, str) else self.eps)).rsqrt()
        if self.weight:
            y = y * (run.tensor(self.weight) + 1 if self.adds_one else run.tensor(self.weight))
        return y + run.tensor(self.bias) if self.bias else y

    def __call__(self, module: Any, x: Any) -> Any:
        """None leaves the call to the layer's own code."""
        weight, bias = (name and getattr(module, name) for name in (self.weight, self.bias))
        eps = getattr(module, self.eps) if isinstance(self.eps, str) else self.eps
        if not routes.takes_norm(x, weight, bias) or not _still_has(module, self.settings) or type(eps) is not float:
            return None
        if (self.weight and weight is None) or (self.bias and bias is None) or eps < 0:
            return None
        weight = weight.float() + 1 if self.adds_one else weight  # type: ignore[union-attr]
        if self.is_centred:
            return routes.in_memory_order(x, lambda rows: norms.layer_norm(rows, weight, bias, eps))
        return routes.in_memory_order(x, lambda rows: norms.rms_norm(rows, weight, eps))


def _norm_in(run: Sealed, result: Any, x: Symbol) -> Norm | None:
    if type(result) is not Symbol or len(run.tensors) > 2:
        return None
    small = sorted(each for each in constants_in(result.term) if type(each) is float and 0 < each < 1)
    candidates: list[Any] = [*run.numbers, *small]
    for is_centred, adds_one, eps, names in itertools.product(
        (False, True), (False, True), candidates, itertools.permutations(run.tensors)
    ):
        weight, bias = (*names, None, None)[:2]
        norm = Norm(is_centred, adds_one, eps, weight, bias, tuple(run.settings.items()))
        if (is_centred or not bias) and is_same(result, norm.term(run, x)):
            return norm
    return None


_ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@dataclasses.dataclass(frozen=True)
class _Activation:
    name: str
    kind: type | None = None
    settings: Settings = ()

    def describes(self, module: Any) -> bool:
        """And nothing would miss a call of it."""
        return type(module) is self.kind and not is_watched(module) and _still_has(module, self.settings)


def _activation_of(module: torch.nn.Module) -> _Activation | None:
    def recognise(run: Sealed) -> _Activation | None:
        x = run.argument("x")
        result = run.run_forward(module, x)
        names = [name for name in _ACTIVATIONS if is_same(result, applied(name, x))]
        return _Activation(names[0], type(module), tuple(run.settings.items())) if names else None

    return _in_every_dtype(recognise)


def is_watched(module: Any) -> bool:
    own = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(own) or "forward" in vars(module) or bool(modules._has_any_global_hook())


@dataclasses.dataclass(frozen=True)
class GatedLayer:
    """`down(activation(gate(x)) * up(x))`. The three layers are still called, so they may be anything."""

    gate: str
    act: str | None  # None if the layer calls the function itself
    up: str
    down: str
    activation: _Activation
    settings: Settings

    name = "gated activation"

    def __call__(self, module: Any, x: Any) -> Any:
        if not routes.is_plain_call() or not _still_has(module, self.settings):
            return None
        act = getattr(module, self.act) if self.act else _ACTIVATIONS[self.activation.name]
        if self.act and not self.activation.describes(act):
            return None
        gate, up = getattr(module, self.gate)(x), getattr(module, self.up)(x)
        is_plain = up is not None and routes.are_plain(gate, up) and gate.shape == up.shape
        if is_plain and gate.is_contiguous() and gate.numel() >= routes.FEWEST_ELEMENTS:
            return getattr(module, self.down)(_ops.call(layers.gated(self.activation.name), gate, up)[0])
        return getattr(module, self.down)(act(gate) * up)


def _gated_layer_in(run: Sealed, result: Any, x: Symbol, module: torch.nn.Module) -> GatedLayer | None:
    for gate, act, up, down in itertools.permutations(run.children) if len(run.children) == 4 else ():
        wanted = run.child(down)(run.child(act)(run.child(gate)(x)) * run.child(up)(x))
        if is_same(result, wanted) and (activation := _activation_of(getattr(module, act))):
            return GatedLayer(gate, act, up, down, activation, tuple(run.settings.items()))
    for gate, up, down in itertools.permutations(run.children) if len(run.children) == 3 else ():
        for name in _ACTIVATIONS:
            if is_same(result, run.child(down)(applied(name, run.child(gate)(x)) * run.child(up)(x))):
                return GatedLayer(gate, None, up, down, _Activation(name), tuple(run.settings.items()))
    return None


def pattern_of(module: torch.nn.Module) -> Norm | GatedLayer | None:
    def recognise(run: Sealed) -> Norm | GatedLayer | None:
        x = run.argument("x")
        result = run.run_forward(module, x)
        return (result is not None and (_norm_in(run, result, x) or _gated_layer_in(run, result, x, module))) or None

    return _in_every_dtype(recognise)


def _rotates_halves(function: Any, run: Sealed) -> bool:
    q, k, cos, sin = map(run.argument, ("q", "k", "cos", "sin"))
    axis = run.number("axis")

    def rotated(x: Symbol) -> Symbol:
        half = x.shape[-1] // 2
        return x * cos.unsqueeze(axis) + concatenated((-x[..., half:], x[..., :half]), -1) * sin.unsqueeze(axis)

    result = run.run(function, q, k, cos, sin, axis)
    return type(result) is tuple and len(result) == 2 and all(map(is_same, result, (rotated(q), rotated(k))))


def _can_rotate(x: Any, cos: Any) -> bool:
    if x.ndim != 4 or cos.ndim != 4 or x.shape[3] % 2 or x.shape[3] != cos.shape[3] or x.shape[3] > routes.WIDEST_HEAD:
        return False
    return all(size in (1, wanted) for size, wanted in zip(cos.shape, x.shape, strict=True))


def _rotated(x: Any, cos: Any, sin: Any) -> Any:
    """The result keeps the order in memory of the heads and the tokens, as PyTorch's does."""
    if x.stride(1) >= x.stride(2) or 1 in x.shape[1:3]:
        return _ops.call(layers.rotation(False), x, cos, sin)[0]
    return _rotated(x.transpose(1, 2), cos.transpose(1, 2), sin.transpose(1, 2)).transpose(1, 2)


def rotary_route(function: Any) -> tuple[Callable[..., Any], str] | None:
    """For a function of `(q, k, cos, sin, axis)` that gives q and k their rotary embedding."""
    if function.__code__.co_argcount != 5 or not all(_rotates_halves(function, Sealed(x)) for x in routes.DTYPES):
        return None
    last = list(inspect.signature(function).parameters.values())[4]

    @functools.wraps(function)
    def rotate(*arguments: Any, **options: Any) -> Any:
        axes = [*arguments[4:], *options.values()] or [last.default]
        is_usual = len(arguments) >= 4 and options.keys() <= {last.name} and axes in ([1], [2])
        if is_usual and routes.is_plain_call() and all(x is not None for x in arguments[:4]):
            q, k, cos, sin = arguments[:4]
            if routes.are_plain(q, k, cos, sin) and cos.ndim == 3 and cos.shape == sin.shape:
                cos, sin = cos.unsqueeze(axes[0]), sin.unsqueeze(axes[0])
                if _can_rotate(q, cos) and _can_rotate(k, cos) and not (cos.requires_grad or sin.requires_grad):
                    return _rotated(q, cos, sin), _rotated(k, cos, sin)
        return function(*arguments, **options)

    return rotate, "rotary embedding"
