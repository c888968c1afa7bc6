"""The loops to which transformers' recurrent layers fall back, as calls of zellige's kernels.

Symbols cannot follow a loop over tokens. So a function is taken only if it has the parameters of one of those below,
and gives the same results on random trials with its options on and off.
"""

import contextlib
import dis
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import zellige as zl
from zellige.torch._accelerate import routes
from zellige.torch._library import ORDINARY

Random = Callable[..., Any]


def _chunked_delta_rule(
    query: Any, key: Any, value: Any, g: Any, beta: Any, chunk_size: int = 64, initial_state: Any = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
) -> Any:  # fmt: skip
    return _delta_rule(query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel)


def _delta_rule(
    query: Any, key: Any, value: Any, g: Any, beta: Any, initial_state: Any = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
) -> Any:  # fmt: skip
    out, state = zl.gated_delta_rule(
        query, key, value, g, beta, normalize_qk=use_qk_l2norm_in_kernel, initial_state=initial_state
    )
    return out.to(query.dtype), state if output_final_state else None


def _delta_rule_trial(random: Random, is_on: bool) -> dict[str, Any]:
    given = {"query": random(2, 9, 2, 8) / 4, "key": random(2, 9, 2, 8) / 4, "value": random(2, 9, 2, 6)}
    given |= {"g": -random(2, 9, 2).abs(), "beta": random(2, 9, 2).sigmoid()}
    return given | (
        {"initial_state": random(2, 2, 8, 6), "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        if is_on
        else {}
    )


def _convolution(
    hidden_states: Any, weight: Any, bias: Any = None, activation: str | None = None, dilation: int = 1
) -> Any:
    return zl.causal_conv1d(hidden_states.mT, weight, bias, activation=activation, dilation=dilation)[0].mT


def _convolution_step(
    hidden_states: Any, conv_state: Any, weight: Any, bias: Any = None, activation: str | None = None
) -> Any:
    history = conv_state[..., conv_state.shape[-1] - weight.shape[-1] + 1 :]
    out = zl.causal_conv1d(hidden_states.mT, weight, bias, activation=activation, initial_state=history)[0]
    conv_state.copy_(torch.cat([conv_state, hidden_states], -1)[..., -conv_state.shape[-1] :])
    return out.mT


def _convolution_trial(random: Random, is_on: bool) -> dict[str, Any]:
    given = {"hidden_states": random(2, 5, 9), "weight": random(5, 4), "conv_state": random(2, 5, 4)}
    return given | ({"bias": random(5), "activation": "silu", "dilation": 2} if is_on else {})


def _scan(
    hidden_states: Any, dt: Any, A: Any, B: Any, C: Any, D: Any = None, z: Any = None, delta_bias: Any = None,
    delta_softplus: bool = False, return_last_state: bool = False, use_mambapy: bool = False,
    use_associative_scan: bool = False,
) -> Any:  # fmt: skip
    gate = None if z is None else z.mT
    out, state = zl.selective_scan(
        hidden_states.mT, dt.mT, A, B.mT, C.mT, D=D, z=gate, dt_bias=delta_bias, dt_softplus=delta_softplus
    )
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in (hidden_states, D, z) if x is not None])
    return (out.mT.to(dtype), state) if return_last_state else out.mT.to(dtype)


def _scan_trial(random: Random, is_on: bool) -> dict[str, Any]:
    given = {"hidden_states": random(2, 5, 9), "dt": random(2, 5, 9).abs(), "A": -random(5, 4).abs()}
    given |= {"B": random(2, 4, 9), "C": random(2, 4, 9)}
    options = {"D": random(5), "z": random(2, 5, 9), "delta_bias": random(5)}
    return given | (options | {"delta_softplus": True, "return_last_state": True} if is_on else {})


def _ssd(
    hidden_states: Any, dt: Any, A: Any, B: Any, C: Any, chunk_size: int, D: Any = None, dt_bias: Any = None,
    initial_states: Any = None, dt_softplus: bool = False, dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
) -> Any:  # fmt: skip
    low, high = dt_limit
    out, state = zl.ssd(
        hidden_states, dt, A, B, C, D=D, dt_bias=dt_bias, dt_softplus=dt_softplus, dt_limit=(low, high),
        initial_state=initial_states, out_dtype=torch.float32,
    )  # fmt: skip
    return (out, state) if return_final_states else out


def _ssd_trial(random: Random, is_on: bool) -> dict[str, Any]:
    given = {"hidden_states": random(2, 9, 4, 3), "dt": random(2, 9, 4), "A": -random(4).abs(), "chunk_size": 4}
    given |= {"B": random(2, 9, 2, 5), "C": random(2, 9, 2, 5)}
    options = {"D": random(4), "dt_bias": random(4), "initial_states": random(2, 4, 3, 5), "dt_limit": (0.3, 1.2)}
    return given | (options | {"dt_softplus": True, "return_final_states": True} if is_on else {})


def _step(
    state: Any, hidden_states: Any, dt: Any, A: Any, B: Any, C: Any, D: Any = None, dt_bias: Any = None,
    dt_softplus: bool = False, z: Any = None,
) -> Any:  # fmt: skip
    """Mamba 2 passes what its heads share as expanded arrays."""
    scan: Callable[..., Any] = zl.selective_scan
    if hidden_states.ndim == 3:
        scan = zl.ssd
        dt, A, D, dt_bias = _shared(dt), _shared(_shared(A)), _shared(D), _shared(dt_bias)
    x, dt, B, C, z = (each if each is None else each[:, None] for each in (hidden_states, dt, B, C, z))
    out, last = scan(x, dt, A, B, C, D=D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus, initial_state=state)
    state.copy_(last)
    return out[:, 0]


def _shared(x: Any) -> Any:
    if x is not None and x.stride(-1) and x.shape[-1] > 1:
        raise ValueError
    return x if x is None else x[..., 0]


def _scan_step_trial(random: Random, is_on: bool) -> dict[str, Any]:
    given = {"state": random(2, 5, 4), "hidden_states": random(2, 5), "dt": random(2, 5), "A": -random(5, 4).abs()}
    given |= {"B": random(2, 4), "C": random(2, 4)}
    return given | ({"D": random(5), "dt_bias": random(5), "dt_softplus": True, "z": random(2, 5)} if is_on else {})


def _ssd_step_trial(random: Random, is_on: bool) -> dict[str, Any]:
    given = {"state": random(2, 4, 3, 5), "hidden_states": random(2, 4, 3), "B": random(2, 2, 5), "C": random(2, 2, 5)}
    given |= {"dt": random(2, 4, 1).expand(2, 4, 3), "A": (-random(4, 1, 1).abs()).expand(4, 3, 5)}
    options = {"D": random(4, 1).expand(4, 3), "dt_bias": random(4, 1).expand(4, 3), "z": random(2, 4, 3)}
    return given | (options | {"dt_softplus": True} if is_on else {})


Trial = Callable[[Random, bool], dict[str, Any]]
_CANDIDATES: list[tuple[Callable[..., Any], Trial, str]] = [
    (_chunked_delta_rule, _delta_rule_trial, "gated delta rule"),
    (_delta_rule, _delta_rule_trial, "gated delta rule"),
    (_convolution, _convolution_trial, "causal convolution"),
    (_convolution_step, _convolution_trial, "causal convolution"),
    (_scan, _scan_trial, "selective scan"),
    (_ssd, _ssd_trial, "SSD"),
    (_step, _scan_step_trial, "selective scan"),
    (_step, _ssd_step_trial, "SSD"),
]


def _parameters(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    given = inspect.signature(function).parameters.values()
    return [(x.name, x.default) for x in given if x.kind is not x.VAR_KEYWORD]


def _outcome(function: Callable[..., Any], trial: Trial, is_on: bool) -> list[Any]:
    """Its results, and its arguments afterwards."""
    dice = torch.Generator("cpu").manual_seed(0)
    given = trial(lambda *shape: torch.randn(shape, generator=dice, dtype=torch.float32, device="cpu"), is_on)
    results = function(**{name: given[name] for name, _ in _parameters(function) if name in given})
    return [results, given]


def _agrees(theirs: Callable[..., Any], ours: Callable[..., Any], trial: Trial) -> bool:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for is_on in False, True:
                wanted, got = _outcome(theirs, trial, is_on), _outcome(ours, trial, is_on)
                for side in wanted, got:
                    side[1].pop("activation", None)
                torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    except Exception:  # a function that takes other shapes may raise anything
        return False
    return True


def _takes(values: Sequence[Any], options: dict[str, Any], writes_state: bool) -> bool:
    """A packed call is left to be refused, since the model's other parts may not keep its sequences apart."""
    if not routes.is_plain_call() or options.get("cu_seqlens") is not None or options.get("seq_idx") is not None:
        return False
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    if writes_state and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return False
    return all(type(x) in ORDINARY and routes.are_plain(x) and x.numel() for x in tensors)


def route(function: Any) -> tuple[Callable[..., Any], str] | None:
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner) or not (inner.__module__ or "").startswith("transformers.models."):
        return None
    parameters = _parameters(inner)
    candidates = (each for each in _CANDIDATES if _parameters(each[0]) == parameters)
    ours, _, name = next((each for each in candidates if _agrees(inner, *each[:2])), (None, None, ""))
    reads_others = any("kwargs" in str(step.argval) for step in dis.get_instructions(inner))
    if ours is None or reads_others:
        return None
    names = {name for name, _ in parameters}

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        own = {key: value for key, value in options.items() if key in names}
        if _takes([*arguments, *own.values()], options, ours in (_step, _convolution_step)):
            with contextlib.suppress(TypeError, ValueError):  # past a limit of the kernel's, and before any write
                return ours(*arguments, **own)
        return function(*arguments, **options)

    return run, name
