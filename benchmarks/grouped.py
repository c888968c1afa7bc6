"""Grouped products over 32 experts, beside PyTorch and JAX."""

import functools
import itertools
import os

# PyTorch reads this as it loads. Without huge pages, its large results would mostly time page faults.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"

import jax
import numpy as np
import torch
from linear import with_gradients

import zellige as zl
import zellige.jax
from zellige._cli.bench.tables import columns
from zellige._cli.bench.timing import time_calls

EXPERTS = 32


def loop_of_matmuls(x, w, sizes):
    out = x.new_empty(len(x), w.shape[2])
    for rows, matrix, own in zip(x.split(sizes), w, out.split(sizes), strict=True):
        if len(rows):
            torch.mm(rows, matrix, out=own)
    return out


def torch_calls(x, w, sizes, is_training):
    counts = torch.from_numpy(sizes)
    calls = {
        "zellige": functools.partial(zl.grouped_matmul, group_sizes=counts),
        "grouped_mm": functools.partial(torch.nn.functional.grouped_mm, offs=counts.cumsum(0).int()),
    }
    if is_training:
        cotangent = torch.randn(len(x), w.shape[2]).to(x.dtype)
        return {name: functools.partial(with_gradients(call), cotangent, x, w) for name, call in calls.items()}
    calls["a loop"] = functools.partial(loop_of_matmuls, sizes=sizes.tolist())
    return {name: functools.partial(call, x, w) for name, call in calls.items()}


def jax_calls(x, w, sizes):
    arrays = [*(jax.numpy.asarray(a.float().numpy(), str(a.dtype).removeprefix("torch.")) for a in (x, w)), sizes]
    sides = {"zellige": jax.jit(zellige.jax.ragged_dot), "ragged_dot": jax.jit(jax.lax.ragged_dot)}
    return {name: lambda call=call: call(*arrays).block_until_ready() for name, call in sides.items()}


def rows(options):
    """32 matrices of 1,024 x 512, with each row sent to a random one. PyTorch has `THP_MEM_ALLOC_ENABLE=1`."""
    k, n = (32, 16) if options.smoke else (1024, 512)
    random = np.random.default_rng(options.seed)
    for dtype, count in itertools.product((torch.float32, torch.bfloat16), (16,) if options.smoke else (16, 256, 4096)):
        sizes = random.multinomial(count, [1 / EXPERTS] * EXPERTS).astype(np.int32)
        x, w = torch.randn(count, k).to(dtype), (torch.randn(EXPERTS, n, k) / k**0.5).to(dtype).mT
        for title, work, calls in (
            ("PyTorch", "[G, N, K]", torch_calls(x, w, sizes, False)),
            ("PyTorch", "[G, K, N]", torch_calls(x, w.contiguous(), sizes, False)),
            ("PyTorch", "[G, N, K], with gradients", torch_calls(x, w, sizes, True)),
            ("JAX", "[G, K, N]", jax_calls(x, w, sizes)),
        ):
            ours, theirs = (jax.tree.map(torch.from_dlpack, call()) for call in list(calls.values())[:2])
            torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4 if dtype == torch.float32 else 2e-2)
            yield {title: f"{count} rows, {dtype}, {work}", **columns(time_calls(calls, options.rounds))}
