"""Recurrent layers: the gated delta rule, the two Mambas and the causal convolution."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from zellige import _arrays, _core, _ops
from zellige._ops import Type
from zellige._ops.linear import DTYPES, check_out_dtype
from zellige._ops.storage import stored_as

ArrayT = TypeVar("ArrayT")

_MOST_HISTORY = 128  # kMaxConvolutionHistory, which must hold before the state is allocated


@_ops.entry
def gated_delta_rule(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: ArrayT,
    beta: ArrayT,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: ArrayT | None = None,
    cu_seqlens: Any = None,
) -> tuple[ArrayT, ArrayT]:
    """For each token, `S *= exp(g)`, then `S += outer(k, beta * (v - k @ S))`, and `out = scale * q @ S`.

    Returns `out`, in `v`'s shape and dtype, and the final state in float32.

    Args:
        q: `[batch, T, G, K]`. Each of the `G` serves `H / G` neighbouring heads.
        k: As `q`.
        v: `[batch, T, H, V]`.
        g: `[batch, T, H]`, the logarithm of the decay.
        beta: `[batch, T, H]`.
        scale: `K ** -0.5` by default.
        normalize_qk: First divide each `q` and `k` by `sqrt(its sum of squares + 1e-6)`.
        initial_state: `[sequences, H, K, V]`; zeros by default.
        cu_seqlens: `[sequences + 1]`, where the sequences begin and end in a batch of 1.
    """
    options = None if scale is None else _arrays.real(scale, "[gated_delta_rule] scale"), bool(normalize_qk)
    out, state = _ops.call(_forward("gated_delta_rule", options), q, k, v, g, beta, initial_state, cu_seqlens)
    return out, state


@_ops.entry
def selective_scan(
    x: ArrayT,
    dt: ArrayT,
    A: ArrayT,
    B: ArrayT,
    C: ArrayT,
    *,
    D: ArrayT | None = None,
    z: ArrayT | None = None,
    dt_bias: ArrayT | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    initial_state: ArrayT | None = None,
    cu_seqlens: Any = None,
) -> tuple[ArrayT, ArrayT]:
    """Mamba 1. For each token and channel, `h = exp(dt * A) * h + dt * x * B`, and `out = (h @ C + D * x) * silu(z)`.

    Returns `out`, in `x`'s shape and dtype, and the final state in float32.

    Args:
        x: `[batch, T, channels]`.
        dt: As `x`.
        A: `[channels, N]`.
        B: `[batch, T, N]`.
        C: As `B`.
        D: `[channels]`.
        z: As `x`. Without it there is no gate.
        dt_bias: `[channels]`, added to `dt`.
        dt_softplus: Then apply softplus to `dt`.
        dt_limit: Then clamp it to `(low, high)`.
        initial_state: `[sequences, channels, N]`; zeros by default.
        cu_seqlens: `[sequences + 1]`, where the sequences begin and end in a batch of 1.
    """
    op = _forward("selective_scan", _step_options("selective_scan", dt_softplus, dt_limit))
    out, state = _ops.call(op, x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens)
    return out, state


@_ops.entry
def ssd(
    x: ArrayT,
    dt: ArrayT,
    A: ArrayT,
    B: ArrayT,
    C: ArrayT,
    *,
    D: ArrayT | None = None,
    z: ArrayT | None = None,
    dt_bias: ArrayT | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    initial_state: ArrayT | None = None,
    cu_seqlens: Any = None,
    out_dtype: Any = None,
) -> tuple[ArrayT, ArrayT]:
    """Mamba 2: `selective_scan` with one `dt` and one `A` for all the channels of a head.

    Returns `out`, in `x`'s shape, and the final state in float32.

    Args:
        x: `[batch, T, H, P]`.
        dt: `[batch, T, H]`.
        A: `[H]`.
        B: `[batch, T, G, N]`. Each of the `G` serves `H / G` neighbouring heads.
        C: As `B`.
        D: `[H]`.
        z: As `x`. Without it there is no gate.
        dt_bias: `[H]`, added to `dt`.
        dt_softplus: Then apply softplus to `dt`.
        dt_limit: Then clamp it to `(low, high)`.
        initial_state: `[sequences, H, P, N]`; zeros by default.
        cu_seqlens: `[sequences + 1]`, where the sequences begin and end in a batch of 1.
        out_dtype: That of `x` by default.
    """
    dtype = None if out_dtype is None else _arrays.dtype_named(out_dtype, "[ssd] out_dtype")
    check_out_dtype("ssd", dtype)
    op = _forward("ssd", _step_options("ssd", dt_softplus, dt_limit), dtype)
    out, state = _ops.call(op, x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens)
    return out, state


@_ops.entry
def causal_conv1d(
    x: ArrayT,
    weight: ArrayT,
    bias: ArrayT | None = None,
    *,
    activation: str | None = None,
    dilation: int = 1,
    initial_state: ArrayT | None = None,
    cu_seqlens: Any = None,
) -> tuple[ArrayT, ArrayT]:
    """For each channel, `out[t] = activation(bias + sum(weight[j] * x[t - (W - 1 - j) * dilation] for j in range(W)))`.

    Returns `out`, in `x`'s shape and dtype, and the final state, in the dtype of the initial one or else of `x`.

    Args:
        x: `[batch, T, channels]`.
        weight: `[channels, W]`.
        bias: `[channels]`.
        activation: None, or "silu", which is also called "swish".
        dilation: How many tokens apart the taps are.
        initial_state: `[sequences, channels, (W - 1) * dilation]`: the values of `x` before the first, the oldest
            first. Zeros by default.
        cu_seqlens: `[sequences + 1]`, where the sequences begin and end in a batch of 1.
    """
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"[causal_conv1d] activation must be None or 'silu', not {activation!r}")
    dilation = _arrays.integer(dilation, "[causal_conv1d] dilation")
    if not 1 <= dilation <= _MOST_HISTORY:
        raise ValueError(f"[causal_conv1d] dilation must be from 1 to {_MOST_HISTORY}, not {dilation}")
    op = _forward("causal_conv1d", (activation is not None, dilation))
    out, state = _ops.call(op, x, weight, bias, initial_state, cu_seqlens)
    return out, state


def _step_options(call: str, softplus: bool, limit: Any) -> tuple[bool, float, float]:
    if limit is None:
        return bool(softplus), -math.inf, math.inf
    if not isinstance(limit, tuple | list) or len(limit) != 2:
        raise TypeError(f"[{call}] dt_limit must be a pair (low, high), not {limit!r}")
    low, high = (_arrays.real(bound, f"[{call}] dt_limit") for bound in limit)
    return bool(softplus), low, high


class _Layer(NamedTuple):
    axes: dict[str, tuple[str, ...]]  # of each array of floats, in order. The initial state is the last
    required: int  # how many of them
    values: str  # the one whose shape the output has


def _layer(required: int, values: str, **axes: str) -> _Layer:
    return _Layer({name: tuple(each.split()) for name, each in axes.items()}, required, values)


_LAYERS = {
    "gated_delta_rule": _layer(
        5,
        "v",
        q="batch T G K",
        k="batch T G K",
        v="batch T H V",
        g="batch T H",
        beta="batch T H",
        initial_state="sequences H K V",
    ),
    "selective_scan": _layer(
        5,
        "x",
        x="batch T channels",
        dt="batch T channels",
        A="channels N",
        B="batch T N",
        C="batch T N",
        D="channels",
        z="batch T channels",
        dt_bias="channels",
        initial_state="sequences channels N",
    ),
    "ssd": _layer(
        5,
        "x",
        x="batch T H P",
        dt="batch T H",
        A="H",
        B="batch T G N",
        C="batch T G N",
        D="H",
        z="batch T H P",
        dt_bias="H",
        initial_state="sequences H P N",
    ),
    "causal_conv1d": _layer(
        2, "x", x="batch T channels", weight="channels W", bias="channels", initial_state="sequences channels history"
    ),
}


@dataclasses.dataclass(frozen=True)
class _Pass(_ops.Op):
    """Its arguments begin with the layer's arrays and cu_seqlens."""

    layer: str
    options: tuple[Any, ...]  # the numbers that the layer's binding takes

    @functools.cached_property
    def parameters(self) -> Sequence[str]:  # type: ignore[override]
        return (*_LAYERS[self.layer].axes, "cu_seqlens")

    def letters(self, arguments: Sequence[Any]) -> tuple[list[str | None], list[str]]:
        """How the layer's arguments and its two results may be cut into shards."""
        axes, _, values = _LAYERS[self.layer]
        letter_of = {"H": "h", "G": "h", "channels": "h"}
        if arguments[len(axes)] is None:
            letter_of |= {"batch": "b", "sequences": "b"}
        cuts = {name: "".join(letter_of.get(axis, ".") for axis in each) for name, each in axes.items()}
        given = [None if argument is None else cut for argument, cut in zip(arguments, cuts.values(), strict=False)]
        return [*given, None], [cuts[values], cuts["initial_state"]]


@stored_as("recurrent")
@dataclasses.dataclass(frozen=True)
class _Forward(_Pass):
    out_dtype: _core.DType | None = None

    keeps_results = False
    is_once_differentiable = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.layer

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        layer = _LAYERS[self.layer]
        *_, initial, cu_seqlens = arguments
        sizes = self._sizes(arguments)
        values = arguments[self.parameters.index(layer.values)]
        sizes["sequences"] = values.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        state_dtype = _core.DType.float32
        if self.layer == "causal_conv1d":
            sizes["history"] = max(sizes["W"] - 1, 0) * self.options[1]
            state_dtype = (values if initial is None else initial).dtype
        state = Type(tuple(sizes[axis] for axis in layer.axes["initial_state"]), state_dtype)
        return [Type(values.shape, self.out_dtype or values.dtype), state]

    def _sizes(self, arguments: Sequence[Any]) -> dict[str, int]:
        """Checks what it takes to state the results' types. C++ checks the rest, but cannot read a symbolic size."""
        layer, sizes = _LAYERS[self.layer], dict[str, int]()
        for number, argument in enumerate(arguments):
            if argument is None and number >= layer.required:
                continue
            label, axes = self.label(number), layer.axes.get(self.parameters[number])
            if type(argument) is not Type:
                raise TypeError(f"{label} must be an array, but is {argument!r}")
            if axes is None:
                if len(argument.shape) != 1 or argument.shape[0] == 0:
                    raise ValueError(f"{label} must be [sequences + 1], but is {list(argument.shape)}")
            elif argument.dtype not in DTYPES:
                raise TypeError(f"{label} is {argument.dtype.name}; convert it to float32, bfloat16 or float16")
            elif len(argument.shape) != len(axes):
                raise ValueError(f"{label} must be [{', '.join(axes)}], but is {list(argument.shape)}")
            else:
                sizes = dict(zip(axes, argument.shape, strict=True)) | sizes
        return sizes

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        getattr(_core, self.layer)(results, arguments, None, stream, *self.options)

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        return _ops.Axes(*self.letters(arguments))

    def backward(self, arguments: Any, results: Any, cotangents: Any, wanted: Sequence[bool]) -> list[Any]:
        op = _backward(self.layer, self.options, tuple(wanted[:-1]))
        return [*op.spread(_ops.call(op, *arguments, *cotangents)), None]


@stored_as("recurrent_backward")
@dataclasses.dataclass(frozen=True)
class _Backward(_Pass):
    """Its last arguments are the two cotangents, and its results are the gradients that are wanted."""

    wanted: tuple[bool, ...]

    is_backward = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.layer}_backward"

    def spread(self, gradients: Sequence[Any]) -> list[Any]:
        rest = iter(gradients)
        return [next(rest) if is_wanted else None for is_wanted in self.wanted]

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        return list(itertools.compress(arguments, self.wanted))

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        getattr(_core, self.layer)(arguments[-2:], arguments[:-2], self.spread(results), stream, *self.options)

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        given, cotangents = self.letters(arguments)
        return _ops.Axes([*given, *cotangents], [cut for cut in itertools.compress(given, self.wanted) if cut])

    def backward(self, *unused: Any) -> list[Any]:
        raise NotImplementedError(f"[{self.name}] zellige has no second derivatives")


_forward = functools.lru_cache(maxsize=64)(_Forward)
_backward = functools.lru_cache(maxsize=64)(_Backward)
