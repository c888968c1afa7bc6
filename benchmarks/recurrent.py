"""The recurrent layers at the widths of real models, beside the functions that transformers falls back on."""

import functools
import inspect
import os

# PyTorch reads this as it loads. Without huge pages, its large results would mostly time page faults.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"

import torch
from transformers.models.mamba import modeling_mamba
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_next import modeling_qwen3_next

import zellige as zl
from zellige._cli.bench.tables import columns
from zellige._cli.bench.timing import time_calls

# Each gives zellige's function, the fallback, and arguments that are laid out as in the model.


def delta_rule(tokens, shrink):
    """The delta rule of Qwen3-Next-80B"""
    groups, heads, size = 16 // shrink, 32 // shrink, 128
    fallback = inspect.unwrap(modeling_qwen3_next.torch_chunk_gated_delta_rule)
    arguments = [torch.randn(1, tokens, count, size) for count in (groups, groups, heads)]
    return (
        lambda *given: zl.gated_delta_rule(*given, normalize_qk=True)[0],
        lambda *given: fallback(*given, use_qk_l2norm_in_kernel=True)[0],
        [*arguments, -0.1 * torch.rand(1, tokens, heads), torch.rand(1, tokens, heads)],
    )


def convolution(tokens, shrink):
    """Its convolution"""
    channels, fallback = 8192 // shrink, inspect.unwrap(modeling_qwen3_next.causal_conv1d_fn)
    return (
        lambda x, weight: zl.causal_conv1d(x, weight, activation="silu")[0],
        lambda x, weight: fallback(x.mT, weight, activation="silu").mT,
        [torch.randn(1, tokens, channels), torch.randn(channels, 4)],
    )


def ssd(tokens, shrink):
    """SSD of Mamba2-130M"""
    heads, fallback = 24 // shrink, inspect.unwrap(modeling_mamba2.mamba2_chunk_scan)
    arguments = [torch.randn(1, tokens, heads, 64), torch.randn(1, tokens, heads), -torch.rand(heads)]
    return (
        lambda *given: zl.ssd(*given[:5], D=given[5], dt_bias=given[6], dt_softplus=True)[0],
        lambda *given: fallback(*given[:5], 256, D=given[5], dt_bias=given[6], dt_softplus=True),
        [*arguments, *torch.randn(2, 1, tokens, 1, 128), torch.randn(heads), torch.full((heads,), -4.0)],
    )


def selective_scan(tokens, shrink):
    """The selective scan of Mamba-130M"""
    channels, fallback = 1536 // shrink, inspect.unwrap(modeling_mamba.mamba_selective_scan)

    def ours(x, dt, A, B, C, D, z, bias):
        return zl.selective_scan(x.mT, dt.mT, A, B, C, D=D, z=z, dt_bias=bias, dt_softplus=True)[0].mT

    def theirs(x, dt, A, B, C, D, z, bias):
        return fallback(x, dt, A, B.mT, C.mT, D, z.mT, bias, delta_softplus=True, use_associative_scan=True)

    arguments = [*torch.randn(2, 1, channels, tokens), -16 * torch.rand(channels, 16), *torch.randn(2, 1, tokens, 16)]
    rest = [torch.randn(channels), torch.randn(1, tokens, channels), torch.full((channels,), -4.0)]
    return ours, theirs, arguments + rest


def with_gradients(function, cotangent):
    def both_passes(*inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*inputs), inputs, cotangent)

    return both_passes


def row(name, functions, arguments, rounds):
    calls = {side: functools.partial(function, *arguments) for side, function in functions.items()}
    found = {side: torch.utils._pytree.tree_leaves(call()) for side, call in calls.items()}
    for ours, theirs in zip(found["zellige"], found["transformers"], strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-3 * theirs.abs().max().item(), rtol=0)
    return {"Work": name, **columns(time_calls(calls, rounds))}


def rows(options):
    """Recurrent layers on 2,048 tokens of float32. PyTorch has `THP_MEM_ALLOC_ENABLE=1`."""
    tokens, shrink = (70, 8) if options.smoke else (2048, 1)
    for case in delta_rule, convolution, ssd, selective_scan:
        ours, theirs, arguments = case(tokens, shrink)
        functions = {"zellige": ours, "transformers": theirs}
        yield row(case.__doc__, functions, arguments, options.rounds)
        if case is selective_scan and not options.smoke:
            # The fallback's backward pass takes time that grows with the square of the length: minutes for 2,048.
            ours, theirs, arguments = case(256, shrink)
        cotangent = torch.randn(ours(*arguments).shape)
        functions = {side: with_gradients(function, cotangent) for side, function in functions.items()}
        name = "with its backward pass" + ", at 256 tokens" * (case is selective_scan)
        yield row(name, functions, arguments, options.rounds)
