"""Calls over many devices, for either framework, with what PyTorch makes of the whole arrays in float64."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch

import zellige as zl
from zellige.masks import blocks, causal, documents, prefix, window


@dataclasses.dataclass
class Case:
    call: Callable  # of zellige.jax or zellige.torch, the axis or the group, and the shards. It gives a tuple
    whole: Callable  # of the whole arrays
    inputs: list
    in_axes: list  # along which each is sharded. With None it is shared, and gets the sum of the devices' gradients
    out_axes: list
    dtype: str = "float32"

    @functools.cached_property
    def expected(self):
        """The results, cotangents for them, and the float inputs' gradients."""
        inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in self.inputs]
        results = self.whole(*inputs)
        cotangents = [numbers(x.shape, seed=9) for x in results]
        gradients = torch.autograd.grad(results, inputs, [torch.tensor(x).double() for x in cotangents])
        return [x.detach().numpy() for x in results], cotangents, [x.numpy() for x in gradients]

    def compare(self, found, expected):
        tolerance = {"float32": 3e-5, "bfloat16": 1.5e-2}[self.dtype]
        for x, y in zip(found, expected, strict=True):
            assert x.shape == y.shape
            bound = tolerance * max(np.abs(y[np.abs(y) < 1e20]).max(initial=0), 1)
            np.testing.assert_allclose(np.asarray(x, np.float64), y, rtol=1e-7, atol=bound, equal_nan=False)


def numbers(shape, seed):
    """Eighths are exact in every dtype. Their mean is not zero."""
    return (np.random.default_rng([seed, *shape]).integers(-6, 10, shape) / 8).astype(np.float32)


def arrays(*shapes):
    return [numbers(shape, seed) for seed, shape in enumerate(shapes)]


def gather(devices, axis, x_batch=(), w_batch=(), return_gathered=True, dtype="float32"):
    def call(zd, ring, x, w):
        results = zd.all_gather_matmul(x, w, ring, gather_axis=axis, return_gathered=return_gathered)
        return results if return_gathered else (results,)

    def whole(x, w):
        return (x @ w, torch.cat([x] * devices))[: 1 + return_gathered]

    inputs = arrays((*x_batch, 5 * devices, 19 * devices), (*w_batch, 19 * devices, 7 * devices))
    return Case(call, whole, inputs, [axis - 2, -1], [-1, 0][: 1 + return_gathered], dtype)


def scatter(devices, x_batch=(), w_batch=(), dtype="float32"):
    inputs = arrays((*x_batch, 5 * devices, 19 * devices), (*w_batch, 19 * devices, 7))
    call, whole = lambda zd, ring, x, w: (zd.matmul_reduce_scatter(x, w, ring),), lambda x, w: (x @ w,)
    return Case(call, whole, inputs, [-1, -2], [-2], dtype)


def einsum(devices, spec, divided, **options):
    """`divided` has the label that is sharded in x, in w and in the result."""
    terms = spec.replace("->", ",").replace("...", "yz").split(",")
    sizes = {"b": 2, "y": 3, "z": 2, "s": 2 * devices, "h": 3 * devices, "d": 5, "e": 7 * devices}
    axes = [term.index(label) for term, label in zip(terms, divided, strict=True)]
    inputs = arrays(*([sizes[label] for label in term] for term in terms[:2]))

    def call(zd, ring, x, w):
        results = zd.windowed_einsum(spec, x, w, ring, **options)
        return results if "return_gathered" in options else (results,)

    def whole(x, w):
        return torch.einsum(spec, x, w), *[torch.cat([x] * devices)] * ("return_gathered" in options)

    return Case(call, whole, inputs, axes[:2], [axes[2], *[0] * ("return_gathered" in options)])


def products(devices):
    """M, K and N all differ, and so do their shards."""
    return {"rows": gather(devices, 0), "contracting": gather(devices, 1), "scatter": scatter(devices)}


def more_products(devices):
    return {
        "rows, batched": gather(devices, 0, (2, 3), return_gathered=False),
        "contracting, batched both ways": gather(devices, 1, (2, 1), (3,)),
        "scatter, batched both ways": scatter(devices, (2, 1), (3,)),
        "contracting, bfloat16": gather(devices, 1, dtype="bfloat16"),
        "einsum, rows": einsum(devices, "bse,ehd->bhsd", "shh", sharded="s", return_gathered=True),
        "einsum, the weight's rows": einsum(devices, "...sd,ed->...se", "ses", sharded="e"),
        "einsum, contracting": einsum(devices, "bdhs,ehbd->seb", "hee", sharded="h", return_gathered=True),
        "einsum, scatter": einsum(devices, "bhsd,hde->bse", "hhs", sharded="h"),
        "einsum, scatter the columns": einsum(devices, "bhsd,hde->bse", "hhe", sharded="h", scatter="e"),
    }


def dense_attention(q, k, v, visible, score=None, sinks=None, soft_cap=None, kept=1.0, q_offset=0):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    s = q @ k.mT * q.shape[-1] ** -0.5
    s = s if soft_cap is None else soft_cap * torch.tanh(s / soft_cap)
    b, h, i, j = map(torch.tensor, np.ix_(*map(np.arange, s.shape)))
    s = s if score is None else score(s, b, h, i + q_offset, j)
    visible = torch.tensor(np.broadcast_to(visible, s.shape))
    sees = visible.any(-1, keepdim=True) | (sinks is not None)
    s = s.masked_fill(~visible & sees, -torch.inf)
    s = s if sinks is None else torch.cat([s, sinks[:, None, None].expand(*s.shape[:3], 1)], -1)
    out = (s.softmax(-1)[..., : k.shape[2]] * kept) @ v
    peak = s.detach().amax(-1)  # or the gradient of a huge lse would be wrong
    lse = (s - peak[..., None]).logsumexp(-1) + peak
    return out * sees, lse.masked_fill(~sees[..., 0], -torch.inf)


def attention(devices, mask, *, visible=None, order="contiguous", shard=70, kv_shard=None, dtype="float32", more=None):
    """`more(lengths)` gives further inputs, and a function of them that gives options for the ring and the reference.

    The inputs and the results are in the order of the shards.
    """
    lengths = shard * devices, (kv_shard or shard) * devices
    inputs = arrays((2, 4, lengths[0], 16), (2, 2, lengths[1], 16), (2, 2, lengths[1], 8))
    if visible is None:
        visible = True if mask is None else mask(*np.ix_(range(2), range(4), *map(range, lengths)))
    others, options = more(lengths) if more else ([], lambda: ({}, {}))

    def call(zd, ring, q, k, v, *others):
        return zd.ring_attention(q, k, v, ring, mask, order=order, return_lse=True, **options(*others)[0])

    def whole(q, k, v, *others):
        q_order, k_order = (positions(length, devices, order) for length in lengths)
        q, k, v = q[:, :, q_order.argsort()], k[:, :, k_order.argsort()], v[:, :, k_order.argsort()]
        return tuple(x[:, :, q_order] for x in dense_attention(q, k, v, visible, **options(*others)[1]))

    return Case(call, whole, inputs + others, [2, 2, 2, *[None] * len(others)], [2, 2], dtype)


def positions(length, devices, order):
    chunks = np.arange(length).reshape(2 * devices, -1) if order == "balanced" else None
    return np.arange(length) if chunks is None else np.stack([chunks[:devices], chunks[::-1][:devices]], 1).ravel()


def every_option(devices, sort_by=None):
    length, offset = 44 * devices, 3
    ids = np.searchsorted([10, length // 2 + 3], np.arange(length) + np.array([[0], [7]])).astype(np.int32)
    kv_lens = [length - 5, 30]
    b, _, i, j = np.ix_(range(2), range(4), range(length), range(length))
    visible = (j <= i + offset) & (ids[b, i] == ids[b, j]) & (j < np.array(kv_lens)[b])
    # With equal scores and an identity for v, one device's output shows which weights dropout keeps.
    zeros, eye = np.zeros((2, 4, length, 16), np.float32), np.eye(length, dtype=np.float32)
    dropout = {"dropout": 0.25, "seed": -(2**40) - 7, "q_offset": offset}
    kept = torch.tensor(zl.attention(zeros, zeros, np.broadcast_to(eye, (2, 4, *eye.shape)), **dropout) != 0) / 0.75

    def options(bias, sinks):
        both = {"score": lambda s, b, h, i, j: s + bias[h, (i + 2 * j) % 7], "sinks": sinks, "soft_cap": 3.0}
        ours = {"segment_ids": ids, "kv_lens": kv_lens, **dropout}
        return both | ours, both | {"kept": kept, "q_offset": offset}

    def more(lengths):
        return arrays((4, 7), (4,)), options

    plan = zl.plan(causal(), length, length, sort_by=sort_by)
    return attention(devices, plan, visible=visible, order="balanced", shard=44, more=more)


def huge_bias(lengths):
    """All the scores are equal, and float32 cannot hold their lse. Some devices have more keys than others."""
    both = {"score": lambda s, b, h, i, j: s - 1e30}
    return [], lambda: (both, both)


def attentions(devices):
    length = 70 * devices
    scattered = numbers((2, 1, length, length), 3) > 0.9
    scattered[:, :, 5] = False  # a query that sees nothing
    scattered[:, :, 70:, :70] = False
    packed = causal() & documents(np.arange(length) // 100)
    listed = blocks(np.random.default_rng(0).integers(-1, -(-length // 48), (4, -(-length // 32), 2)), (32, 48))
    return {
        "lists of blocks": lambda: attention(devices, listed),
        "no mask, more keys than queries": lambda: attention(devices, None, shard=33, kv_shard=70),
        "causal": lambda: attention(devices, causal()),
        "causal, balanced, bfloat16": lambda: attention(devices, causal(), order="balanced", dtype="bfloat16"),
        "a window on both sides": lambda: attention(devices, window(80, 9)),
        "documents and a prefix, balanced": lambda: attention(devices, packed | prefix(3), order="balanced"),
        "a function": lambda: attention(devices, lambda b, h, i, j: (i % 48 < j % 48) & (j // 70 != h)),
        "a bool array": lambda: attention(devices, scattered, visible=scattered),
        "a plan": lambda: attention(
            devices, zl.plan(packed, length, length), visible=packed(*np.ix_(*[[0]] * 2, *[range(length)] * 2))
        ),
        "every option": lambda: every_option(devices),
        "every option, sorted": lambda: every_option(devices, lambda b, h, position: position % 3),
        "a huge bias": lambda: attention(devices, causal(), more=huge_bias),
    }
