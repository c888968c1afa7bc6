"""Dropout in attention: one pattern for a seed, in every framework and in both passes."""

import jax
import numpy as np
import pytest
import torch
from torch.utils import checkpoint

import zellige as zl

LENGTH, SHARE = 70, 0.3
CAUSAL = zl.masks.causal()
ZEROS = np.zeros((1, 2, LENGTH, 16), np.float32)
IDENTITY = np.tile(np.eye(LENGTH, dtype=np.float32), (1, 2, 1, 1))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    return request.param


def kept(convert=np.asarray, **options):
    """With equal scores and an identity for v, the output shows which weights are kept."""
    return zl.attention(convert(ZEROS), convert(ZEROS), convert(IDENTITY), dropout=SHARE, **options) != 0


def test_a_seed_gives_one_pattern_in_every_framework():
    expected = kept(seed=7)
    assert abs(expected.mean() - (1 - SHARE)) < 0.02
    assert (expected != kept(seed=8)).any()
    for seed in 7, torch.tensor(7), np.array(7):
        assert (kept(torch.tensor, seed=seed).numpy() == expected).all()
    assert (kept(seed=np.int64(7)) == expected).all()
    for key in 7, jax.random.key(7), jax.random.PRNGKey(7):
        assert (jax.jit(lambda key: kept(jax.numpy.asarray, seed=key))(key) == expected).all()
    mapped = jax.vmap(lambda key: kept(jax.numpy.asarray, seed=key))(jax.vmap(jax.random.key)(np.array([8, 7])))
    assert (mapped[1] == expected).all()


def test_gradients_see_the_same_pattern(device):
    arrays = np.random.default_rng(0).normal(0.5, 1, (3, *ZEROS.shape)).astype(np.float32)
    q, k, v = (torch.tensor(x, device=device, requires_grad=True) for x in arrays)
    scores = (q.double() @ k.double().mT / 4).masked_fill(
        torch.ones(LENGTH, LENGTH, device=device).triu(1) > 0, -np.inf
    )
    expected = (scores.softmax(3) * torch.tensor(kept(seed=7), device=device) / (1 - SHARE)) @ v.double()
    wanted = torch.autograd.grad(expected.sin().sum(), (q, k, v))

    def loss(q, k, v, seed):
        out = zl.attention(q, k, v, CAUSAL, dropout=SHARE, seed=seed)
        return (out.sin() if isinstance(out, torch.Tensor) else jax.numpy.sin(out)).sum()

    with jax.default_matmul_precision("highest"):  # or a GPU rounds to tf32
        in_jax = jax.grad(loss, (0, 1, 2))(*map(jax.numpy.asarray, arrays), jax.random.key(7))
    for got in torch.autograd.grad(loss(q, k, v, 7), (q, k, v)), [torch.tensor(np.array(x)).to(device) for x in in_jax]:
        torch.testing.assert_close(tuple(got), wanted, atol=1e-4, rtol=1e-4)


def test_without_a_seed_it_follows_pytorchs_generator(device):
    q, v = torch.tensor(ZEROS, device=device), torch.tensor(IDENTITY, device=device, requires_grad=True)

    def plain(v):
        return zl.attention(q, q, v, dropout=SHARE)

    def checkpointed(v):
        return checkpoint.checkpoint(plain, v, use_reentrant=False)

    torch.manual_seed(3)
    expected = plain(v)
    for function in plain, checkpointed, torch.compile(checkpointed, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(3)
        first, second = function(v), function(v)
        # On a GPU, PyTorch gives a compiled checkpoint a generator of its own.
        if device == "cpu" or function in (plain, checkpointed):
            assert torch.equal(first, expected)
        assert not torch.equal(first, second)
        torch.testing.assert_close(torch.autograd.grad(first.sum(), v)[0][..., 0], first.sum(2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout": 0.1}, ValueError, "dropout needs a seed"),
        ({"dropout": 1.5, "seed": 0}, ValueError, "dropout"),
        ({"dropout": "0.1", "seed": 0}, TypeError, "dropout must be a Python or NumPy number"),
        ({"dropout": 0.1, "seed": 0.5}, TypeError, "seed must be an integer"),
        ({"dropout": 0.1, "seed": np.zeros(4, np.int32)}, ValueError, r"shape \[\], \[1\] or \[2\], not int32\[4\]"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        zl.attention(ZEROS, ZEROS, ZEROS, **options)
