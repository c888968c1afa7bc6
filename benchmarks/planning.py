"""Sparse masks that are new in each call, and how planning grows with the length."""

import functools
import itertools
import statistics
import tempfile

import numpy as np
from latency import in_new_process, rise_of_peak

import zellige as zl
from zellige._cli.bench.timing import speed_up, time_calls

BLOCK = 64


def chosen_blocks(length, options):
    """Each way to say that each block of queries sees a random eighth of the keys' blocks, as a multiple of dense."""
    import torch
    from torch.nn.attention.flex_attention import BlockMask

    from zellige.torch.flex_attention import flex_attention

    torch.manual_seed(options.seed)
    q, k, v = torch.randn(3, 1, 8, length, 64)
    blocks = length // BLOCK
    orders = [torch.rand(1, 8, blocks, blocks).argsort().int() for _ in range(4)]
    lists = itertools.cycle([order[..., : blocks // 8].contiguous() for order in orders])
    tables = itertools.cycle([order.argsort() < blocks // 8 for order in orders])
    counts, all_lists = torch.full((1, 8, blocks), blocks // 8, dtype=torch.int32), itertools.cycle(orders)

    def from_table():
        keep = next(tables)
        return zl.attention(q, k, v, lambda b, h, i, j: keep[b, h, i // BLOCK, j // BLOCK])

    def from_block_mask():
        mask = BlockMask.from_kv_blocks(counts, next(all_lists), BLOCK_SIZE=BLOCK, compute_q_blocks=False)
        return flex_attention(q, k, v, block_mask=mask)

    plan = zl.plan(zl.masks.blocks(next(lists), BLOCK), length, length, 1, 8)
    calls = {
        "dense": lambda: zl.attention(q, k, v),
        "masks.blocks": lambda: zl.attention(q, k, v, zl.masks.blocks(next(lists), BLOCK)),
        "a table": from_table,
        "a BlockMask": from_block_mask,
        "one plan for all calls": lambda: zl.attention(q, k, v, plan),
    }
    times = time_calls(calls, options.rounds)
    dense = times.pop("dense")
    ratios = {name: f"{speed_up(own, dense):.1f}x" for name, own in times.items()}
    return {"Tokens": f"{length:,}", "Dense, ms": f"{statistics.median(dense):.0f}", **ratios}


def low_band(length, options):
    import torch

    from zellige.torch import scaled_dot_product_attention

    q, k, v = torch.randn(3, 1, 8, length, 64)
    band = torch.ones(length, length, dtype=torch.bool).tril(127).triu(-127)
    biases = {"-inf": torch.where(band, 0, -torch.inf), "finfo.min": torch.where(band, 0, torch.finfo().min)}
    calls = {name: functools.partial(scaled_dot_product_attention, q, k, v, bias) for name, bias in biases.items()}
    times = time_calls(calls, options.rounds)
    return {"A band in a float mask": f"{length:,} tokens"} | {
        f"{name}, ms": f"{statistics.median(own):.1f}" for name, own in times.items()
    }


def documents(length, is_shuffled=False):
    ids = np.arange(length // 100, dtype=np.int32)
    return zl.masks.documents(np.repeat(np.random.default_rng(0).permutation(ids) if is_shuffled else ids, 100))


def eight_blocks(length):
    blocks = length // BLOCK
    return zl.masks.blocks(np.random.default_rng(0).integers(0, blocks, (blocks, 8), np.int32), BLOCK)


MASKS = {
    "documents of 100 tokens": documents,
    "the same, with shuffled ids": functools.partial(documents, is_shuffled=True),
    "abs(i - j) < 128": lambda length: lambda b, h, i, j: abs(i - j) < 128,
    "abs(i - j) < 128.0": lambda length: lambda b, h, i, j: abs(i - j) < 128.0,
    "8 listed blocks": eight_blocks,
}


def plan_of(mask, length):
    # Asking for the density builds the tables.
    return zl.plan(mask, length, length).density


def memory_of_planning(name, length):
    """In MiB, once its kernels have been compiled."""
    plan_of(MASKS[name](25_600), 25_600)
    return rise_of_peak(functools.partial(plan_of, MASKS[name](length), length))[0]


def growth(name, lengths, cache, options):
    calls = {length: functools.partial(plan_of, MASKS[name](length), length) for length in lengths}
    times = time_calls(calls, options.rounds)
    row = {"Mask": name} | {f"{length:,} tokens, ms": f"{statistics.median(times[length]):.3g}" for length in lengths}
    steps = [f"{speed_up(times[short], times[long]):.1f}x" for short, long in itertools.pairwise(lengths)]
    memory = [] if options.smoke else [in_new_process(cache, memory_of_planning, name, n) for n in lengths[-2:]]
    return row | {"Steps": ", ".join(steps), "MiB at the last two": ", ".join(f"{size:.1f}" for size in memory)}


def scratch_in_jax(lengths):
    import jax

    def scratch(length):
        q, ids = jax.ShapeDtypeStruct((1, 1, length, 64), "float32"), jax.ShapeDtypeStruct((length,), "int32")
        call = jax.jit(lambda q, ids: zl.attention(q, q, q, zl.masks.documents(ids)))
        return call.lower(q, ids).compile().memory_analysis().temp_size_in_bytes / 2**20

    return {"Scratch in JAX": "documents"} | {f"{length:,} tokens, MiB": f"{scratch(length):.1f}" for length in lengths}


def sparse_calls(options):
    """Attention on 8 heads of size 64 in float32, with planning included."""
    for length in (512,) if options.smoke else (2048, 4096, 8192):
        yield chosen_blocks(length, options)
    yield low_band(256 if options.smoke else 2048, options)


def long_plans(options):
    """Making a plan's tables on the host, and the scratch of a forward pass with one head in JAX."""
    lengths = (1600, 3200) if options.smoke else (40_000, 400_000, 4_000_000)
    with tempfile.TemporaryDirectory() as cache:
        for name in MASKS:
            yield growth(name, lengths, cache, options)
    yield scratch_in_jax(lengths)
