"""The layers of a model that lie around its attention. Only `linear` is public; `accelerate` uses them all."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from zellige import _core, _ops
from zellige._ops import Type
from zellige._ops.linear import Backward, check_floats, shared_dtype, spread, sum_to
from zellige._ops.storage import stored_as

ArrayT = TypeVar("ArrayT")


@_ops.entry
def linear(x: ArrayT, weight: ArrayT, bias: ArrayT | None = None) -> ArrayT:
    """`x @ weight.T + bias` for `x` `[..., in]`, `weight` `[out, in]` and `bias` `[out]`, rounded once.

    Each array is float32, bfloat16 or float16, with any strides. The result has the dtype that they share, or else
    float32.
    """
    result: ArrayT = _ops.call(LINEAR, x, weight, bias)[0]
    return result


def _layer_axes(x: Type) -> tuple[str, str, str]:
    rows = _ops.leading(len(x.shape) - 1)
    return rows + ".", "n.", rows + "n"


@stored_as("linear")
@dataclasses.dataclass(frozen=True)
class _Linear(_ops.Op):
    name = "linear"
    parameters = ("x", "weight", "bias")
    autocast = (0, 1, 2)
    keeps_results = False

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        check_floats(self, arguments, required=2)
        x, weight, bias = arguments
        if len(weight.shape) != 2 or x.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"[linear] x must be [..., in] and weight [out, in], but they are {list(x.shape)} and "
                f"{list(weight.shape)}"
            )
        return [Type((*x.shape[:-1], weight.shape[0]), shared_dtype(x, weight, bias))]

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        x, weight, bias = arguments
        _core.linear(results[0], x, weight, bias, stream)

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        x, weight, out = _layer_axes(arguments[0])
        return _ops.Axes([x, weight, arguments[2] and "n"], [out])

    def unread_by_backward(self, wanted: Sequence[bool]) -> list[int]:
        return [number for number, is_read in enumerate((wanted[1], wanted[0], False)) if not is_read]

    def backward(self, arguments: Any, results: Any, cotangents: Any, wanted: Sequence[bool]) -> list[Any]:
        x, weight, bias = arguments
        factors = tuple(wanted[:2])
        gradients = _ops.call(_linear_backward(factors), x, weight, cotangents[0]) if any(factors) else []
        return [*spread(factors, gradients), sum_to(bias.shape, cotangents[0]) if wanted[2] else None]


@stored_as("linear_backward")
class _LinearBackward(Backward):
    name = "linear_backward"

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        (of_x, of_weight), (x, weight, cotangent) = spread(self.wanted, results), arguments
        _core.linear_backward(of_x, of_weight, x, weight, cotangent, stream)

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        axes = _layer_axes(arguments[0])
        return _ops.Axes(axes, list(itertools.compress(axes, self.wanted)))


@stored_as("gated_activation")
@dataclasses.dataclass(frozen=True)
class _Gated(_ops.Op):
    """`activation(gate) * up`"""

    activation: str

    name = "gated_activation"
    parameters = ("gate", "up")
    keeps_results = False

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        return [arguments[0]]

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        gate, up = arguments
        _core.gated_activation(results[0], gate, up, _core.Activation[self.activation], stream)

    def backward(self, arguments: Any, results: Any, cotangents: Any, wanted: Sequence[bool]) -> list[Any]:
        return _ops.call(_gated_backward((True, True), self.activation), *arguments, cotangents[0])


@stored_as("gated_activation_backward")
@dataclasses.dataclass(frozen=True)
class _GatedBackward(Backward):
    activation: str

    name = "gated_activation_backward"

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        (of_gate, of_up), (gate, up, cotangent) = results, arguments
        _core.gated_activation_backward(of_gate, of_up, gate, up, cotangent, _core.Activation[self.activation], stream)


@stored_as("rotate_halves")
@dataclasses.dataclass(frozen=True)
class _Rotation(_ops.Op):
    """Rotary embedding, or its transpose. Only `x` has a gradient."""

    is_transposed: bool

    name = "rotate_halves"
    parameters = ("x", "cos", "sin")
    keeps_results = False

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        return [arguments[0]]

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        x, cos, sin = arguments
        _core.rotate_halves(results[0], x, cos, sin, self.is_transposed, stream)

    def backward(self, arguments: Any, results: Any, cotangents: Any, wanted: Sequence[bool]) -> list[Any]:
        return [*_ops.call(rotation(not self.is_transposed), cotangents[0], *arguments[1:]), None, None]


LINEAR = _Linear()
gated = functools.cache(_Gated)
rotation = functools.cache(_Rotation)
_linear_backward = functools.cache(_LinearBackward)
_gated_backward = functools.cache(_GatedBackward)
