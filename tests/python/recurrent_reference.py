"""The recurrent layers token by token, in float64 under PyTorch's autograd, and inputs for them."""

import functools
import itertools

import numpy as np
import torch
import torch.nn.functional as F

# Each takes one sequence, with no axis for the batch, and gives its outputs as a list, and its last state.


def gated_delta_rule(state, q, k, v, g, beta, scale=None, normalize_qk=False):
    if normalize_qk:
        q, k = (x / torch.sqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    outputs = []
    for query, key, value, decay, rate in zip(q, k, v, g.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        error = value - (key[:, :, None] * state).sum(1)
        state = state + key[:, :, None] * (rate[:, None] * error)[:, None, :]
        outputs.append((query[:, :, None] * state).sum(1) * (q.shape[-1] ** -0.5 if scale is None else scale))
    return outputs, state


def mamba(state, x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False, dt_limit=None):
    dt = dt if dt_bias is None else dt + dt_bias
    dt = F.softplus(dt, threshold=50) if dt_softplus else dt
    dt = dt.clamp(*dt_limit) if dt_limit else dt
    if x.ndim == 3:
        B, C = (each.repeat_interleave(x.shape[1] // each.shape[1], 1)[:, :, None] for each in (B, C))
        dt, A, D = dt[..., None], A[:, None, None], None if D is None else D[:, None]
    outputs = []
    for t, (value, step, b, c) in enumerate(zip(x, dt, B, C, strict=True)):
        state = torch.exp(step[..., None] * A) * state + (step * value)[..., None] * b
        y = (state * c).sum(-1) + (0 if D is None else D * value)
        outputs.append(y if z is None else y * F.silu(z[t]))
    return outputs, state


def causal_conv1d(state, x, weight, bias=None, activation=None, dilation=1):
    outputs = []
    for value in x:
        window = torch.cat([state, value[:, None]], 1)
        y = (window[:, ::dilation] * weight).sum(1) + (0 if bias is None else bias)
        outputs.append(F.silu(y) if activation else y)
        state = window[:, 1:]
    return outputs, state


LOOPS = {"gated_delta_rule": gated_delta_rule, "selective_scan": mamba, "ssd": mamba, "causal_conv1d": causal_conv1d}
PER_TOKEN = {"q", "k", "v", "g", "beta", "x", "dt", "B", "C", "z"}


def exact(layer, arrays, cotangents, cu_seqlens=None, **options):
    """The two results, and the gradient of each of `arrays`, all by name."""
    leaves = {name: torch.tensor(array.astype(np.float64), requires_grad=True) for name, array in arrays.items()}
    d_out, d_state = (torch.tensor(each.astype(np.float64)) for each in cotangents)
    out, states = torch.zeros_like(d_out), torch.zeros_like(d_state)
    places = [(row, slice(None)) for row in range(len(out))]
    if cu_seqlens is not None:
        places = [(0, slice(*ends)) for ends in itertools.pairwise(cu_seqlens.tolist())]
    for number, place in enumerate(places):
        own = {name: leaf[place] if name in PER_TOKEN else leaf for name, leaf in leaves.items()}
        initial = own.pop("initial_state", torch.zeros_like(d_state))[number]
        outputs, states[number] = LOOPS[layer](initial, **own, **options)
        if outputs:
            out[place] = torch.stack(outputs)
    loss = (out * d_out).sum() + (states * d_state).sum() + 0 * next(iter(leaves.values())).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    found = {"out": out, "final_state": states} | dict(zip(leaves, gradients, strict=True))
    return {name: each.detach().numpy() for name, each in found.items()}


def make_case(layer, batch, length, sequences=None, heads=4, groups=2, width=20, size=12, channels=70, taps=4):
    """Every array that the layer takes, far from zero mean; cotangents; and the options that models use."""
    random = np.random.default_rng([batch, length])

    def normal(*shape, mean=1.0):
        return random.normal(mean, 1, shape).astype(np.float32)

    def uniform(low, high, *shape):
        return random.uniform(low, high, shape).astype(np.float32)

    tokens = functools.partial(normal, batch, length)
    if layer == "gated_delta_rule":
        arrays = {"q": tokens(groups, size), "k": tokens(groups, size), "v": tokens(heads, width, mean=3)}
        arrays |= {"g": uniform(-0.05, 0, batch, length, heads), "beta": uniform(0, 1, batch, length, heads)}
        out, state, options = arrays["v"].shape, (heads, size, width), {"normalize_qk": True}
    elif layer == "causal_conv1d":
        arrays = {"x": tokens(channels), "weight": normal(channels, taps, mean=0.3), "bias": normal(channels)}
        out, state, options = arrays["x"].shape, (channels, taps - 1), {"activation": "silu"}
    else:
        x, keys, rates = (
            ((heads, width), (groups, size), (heads,)) if layer == "ssd" else ((channels,), (size,), (channels, size))
        )
        arrays = {"x": tokens(*x, mean=3), "dt": tokens(x[0], mean=-3), "A": uniform(-1, -0.01, *rates)}
        arrays |= {"B": tokens(*keys), "C": tokens(*keys), "D": normal(x[0]), "z": tokens(*x), "dt_bias": normal(x[0])}
        out, state, options = arrays["x"].shape, (*x, size), {"dt_softplus": True}
    state = (batch if sequences is None else sequences, *state)
    return arrays | {"initial_state": normal(*state)}, (normal(*out), normal(*state)), options
