"""Packed attention as dense float64 attention on each sequence, in PyTorch for its gradients."""

import itertools

import numpy as np
import torch


def bounds_of(lengths, first=0):
    return np.cumsum([first, *lengths]).astype(np.int32)


def packed_qkv(q_total, kv_total=None, *, heads=4, kv_heads=2, size=24, v_size=None, dtype=torch.float32):
    """The values' mean is far from zero, so that a neighbour's key counted by mistake shows."""
    generator = torch.Generator().manual_seed(q_total)
    kv = (q_total if kv_total is None else kv_total, kv_heads)
    shapes = (q_total, heads, size), (*kv, size), (*kv, v_size or size)
    return [(torch.randn(s, generator=generator) + m).to(dtype) for m, s in zip((0.3, -0.2, 2), shapes, strict=True)]


def dense(q, k, v, cu_q, cu_kv=None, mask=None, *, score=None, scale=None, soft_cap=None, sinks=None, q_offset=0,
          kv_lens=None, weigh=None):  # fmt: skip
    """(out, lse). The functions are called on tensors of positions. `weigh(b, weights)` stands for dropout."""
    q, k, v = (x.double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    sink = torch.full(q.shape[1:2], -torch.inf).double() if sinks is None else sinks.double()
    out, lse = q.new_zeros(*q.shape[:2], v.shape[2]), sink.repeat(len(q), 1)
    spans = (itertools.pairwise(np.asarray(cu).tolist()) for cu in (cu_q, cu_q if cu_kv is None else cu_kv))
    for b, ((first, end), (first_key, end_key)) in enumerate(zip(*spans, strict=True)):
        keys = slice(first_key, end_key if kv_lens is None else first_key + int(kv_lens[b]))
        s = torch.einsum("ihd,jhd->hij", q[first:end], k[keys]) * (scale or q.shape[2] ** -0.5)
        if not s.numel():
            continue
        h, i, j = torch.meshgrid(*map(torch.arange, s.shape), indexing="ij")
        at = torch.tensor(b), h, i + int(q_offset if np.ndim(q_offset) == 0 else q_offset[b]), j
        s = s if soft_cap is None else soft_cap * torch.tanh(s / soft_cap)
        s = s if score is None else score(s, *at)
        s = s if mask is None else s.masked_fill(~mask(*at), -torch.inf)
        s = torch.cat([s, sink[:, None, None].expand(-1, end - first, 1)], 2)
        is_empty = s.isneginf().all(2, keepdim=True)
        s = s.masked_fill(is_empty, 0)
        weights = s.softmax(2).masked_fill(is_empty, 0)[..., :-1]
        out[first:end] = torch.einsum("hij,jhd->ihd", weights if weigh is None else weigh(b, weights), v[keys])
        lse[first:end] = s.logsumexp(2).masked_fill(is_empty[..., 0], -torch.inf).T
    return out, lse


def assert_near(got, expected, tolerance=2e-5):
    got = torch.as_tensor(np.array(got)) if not isinstance(got, torch.Tensor) else got.detach().cpu()
    largest = max([1e-3, *expected[expected.isfinite()].abs().tolist()])
    torch.testing.assert_close(got.double(), expected.detach().double(), rtol=0, atol=tolerance * largest)


def loss_of(out, lse):
    """Of any framework's arrays."""
    return (out * out).sum() + 0.3 * lse.clip(-1e3, None).sum()


def assert_trains(attend, expected, arrays, tolerance=2e-5):
    """Both take the arrays, and give (out, lse)."""

    def run(function, leaves):
        out, lse = function(*leaves)
        return out, lse, *torch.autograd.grad(loss_of(out.double(), lse), leaves)

    got = run(attend, [x.detach().requires_grad_() for x in arrays])
    exact = run(expected, [x.double().requires_grad_() for x in arrays])
    for one, other in zip(got, exact, strict=True):
        assert_near(one, other, tolerance)
