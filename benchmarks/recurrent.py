"""The recurrent layers at the widths of real models, beside the functions that transformers falls back on."""

import functools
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
    fallback = modeling_qwen3_next.torch_chunk_gated_delta_rule
    arguments = [torch.randn(1, tokens, count, size) for count in (groups, groups, heads)]
    return (
        lambda *given: zl.gated_delta_rule(*given, normalize_qk=True)[0],
        lambda *given: fallback(*given, use_qk_l2norm_in_kernel=True)[0],
        [*arguments, -0.1 * torch.rand(1, tokens, heads), torch.rand(1, tokens, heads)],
    )


def convolution(tokens, shrink):
    """The convolution of Qwen3-Next-80B"""
    channels, fallback = 8192 // shrink, modeling_qwen3_next.causal_conv1d_fn
    return (
        lambda x, weight: zl.causal_conv1d(x, weight, activation="silu")[0],
        lambda x, weight: fallback(x.mT, weight, activation="silu").mT,
        [torch.randn(1, tokens, channels), torch.randn(channels, 4)],
    )


def ssd(tokens, shrink):
    """SSD of Mamba2-130M"""
    heads, fallback = 24 // shrink, modeling_mamba2.mamba2_chunk_scan
    arguments = [torch.randn(1, tokens, heads, 64), torch.randn(1, tokens, heads), -torch.rand(heads)]
    return (
        lambda *given: zl.ssd(*given[:5], D=given[5], dt_bias=given[6], dt_softplus=True)[0],
        lambda *given: fallback(*given[:5], 256, D=given[5], dt_bias=given[6], dt_softplus=True),
        [*arguments, *torch.randn(2, 1, tokens, 1, 128), torch.randn(heads), torch.full((heads,), -4.0)],
    )


def selective_scan(tokens, shrink):
    """The selective scan of Mamba-130M"""
    channels, fallback = 1536 // shrink, modeling_mamba.mamba_selective_scan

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


def row(case, tokens, shrink, trains, peers, rounds):
    ours, theirs, arguments = case(tokens, shrink)
    versions = {"transformers": theirs, "compiled": torch.compile(theirs, fullgraph=True, dynamic=False)}
    functions = {"zellige": ours, **{peer: versions[peer] for peer in peers}}
    if trains:
        cotangent = torch.randn(ours(*arguments).shape)
        functions = {side: with_gradients(function, cotangent) for side, function in functions.items()}
    calls = {side: functools.partial(function, *arguments) for side, function in functions.items()}
    for peer in peers:
        for own, other in zip(calls["zellige"](), calls[peer](), strict=True):
            torch.testing.assert_close(own, other, atol=1e-3 * other.abs().max().item(), rtol=0)
    work = {"Work": case.__doc__, "Tokens": str(tokens), "Passes": "both" if trains else "forward"}
    return work | columns(time_calls(calls, rounds))


def rows(options):
    """Recurrent layers in float32, beside transformers and its `torch.compile`. Both have `THP_MEM_ALLOC_ENABLE=1`."""
    tokens, shrink = (70, 8) if options.smoke else (2048, 1)
    compiled = [] if options.smoke else ["compiled"]
    for case in delta_rule, convolution, ssd, selective_scan:
        for trains in False, True:
            # That fallback's backward pass takes time that grows with the square of the length, unless compiled.
            is_slow = case is selective_scan and trains and not options.smoke
            yield row(case, tokens, shrink, trains, ["transformers"] * (not is_slow) + compiled, options.rounds)
            if is_slow:
                yield row(case, 256, shrink, trains, ["transformers"], options.rounds)
