"""Packed sequences on a CPU, beside the two ways to run them in PyTorch."""

import itertools
import os

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # so that PyTorch's buffers have huge pages, as zellige's have

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from zellige._cli.bench.tables import columns
from zellige._cli.bench.timing import time_calls
from zellige.torch.flash_attn import flash_attn_varlen_func

# Sequences, their least and greatest length, query heads, key heads, head size, and whether they are causal.
BATCHES = [
    (8, 4, 32, 12, 12, 32, False),
    (256, 8, 64, 12, 12, 32, False),
    (128, 8, 128, 9, 3, 64, True),
    (16, 64, 512, 12, 12, 64, False),
    (6, 256, 2048, 9, 3, 64, True),
]
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 4e-2}  # of the largest value


def contenders(lengths, is_causal, tensors):
    """Each gives its results, its inputs, and a way to pack a result. The peers' inputs are laid out beforehand."""
    cu, longest = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), max(lengths)
    options = {"is_causal": is_causal, "enable_gqa": True}
    parts = [[part.transpose(0, 1).contiguous()[None] for part in x.split(lengths)] for x in tensors]
    padded = [torch.nn.utils.rnn.pad_sequence(x.split(lengths), True).transpose(1, 2).contiguous() for x in tensors]
    is_token = torch.arange(longest) < torch.tensor(lengths)[:, None]
    visible = None if is_causal else is_token[:, None, None]  # a causal query sees no padding anyway
    return {
        "zellige": (
            lambda: [flash_attn_varlen_func(*tensors, cu, cu, longest, longest, causal=is_causal)],
            tensors,
            lambda outs: outs[0],
        ),
        "loop of SDPA": (
            lambda: [sdpa(*qkv, **options) for qkv in zip(*parts, strict=True)],
            [*itertools.chain(*parts)],
            lambda outs: torch.cat(outs, 2)[0].transpose(0, 1),
        ),
        "padded SDPA": (
            lambda: [sdpa(*padded, visible, **options)],
            padded,
            lambda outs: outs[0].transpose(1, 2)[is_token],
        ),
    }


def training_step(forward, inputs):
    for tensor in inputs:
        tensor.requires_grad_()
    cotangents = [torch.randn_like(out) for out in forward()]
    return lambda: torch.autograd.grad(forward(), inputs, cotangents)


def row(batch, dtype, trains, options):
    count, shortest, longest, heads, kv_heads, size, is_causal = batch
    torch.manual_seed(options.seed)
    lengths = torch.randint(shortest, longest + 1, (2 if options.smoke else count,)).tolist()
    tensors = [torch.randn(sum(lengths), n, size).to(dtype) for n in (heads, kv_heads, kv_heads)]
    sides = contenders(lengths, is_causal, tensors)
    ours, *others = (pack(forward()) for forward, _, pack in sides.values())
    for other in others:
        torch.testing.assert_close(ours, other, rtol=0, atol=TOLERANCES[dtype] * float(other.abs().max()))
    calls = {
        name: training_step(forward, inputs) if trains else forward for name, (forward, inputs, _) in sides.items()
    }
    return {
        "Sequences": f"{len(lengths)} of {shortest} to {longest:,}{', causal' * is_causal}",
        "Heads": f"{heads} over {kv_heads} of {size}",
        "Dtype": dtype,
        "Passes": "both" if trains else "forward",
        **columns(time_calls(calls, options.rounds)),
    }


def rows(options):
    """Packed sequences of uniformly random lengths. The time to split, pad or join them is not counted against SDPA."""
    for dtype, trains, batch in itertools.product(TOLERANCES, (False, True), BATCHES):
        if not options.smoke or (batch is BATCHES[2] and dtype is torch.float32) or (batch is BATCHES[0]):
            yield row(batch, dtype, trains, options)
