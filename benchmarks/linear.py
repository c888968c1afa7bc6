"""Matmul and layer norm on the cores that this process may use, beside PyTorch. Both allocate their results."""

import functools
import itertools
import os

# PyTorch reads this as it loads. Without huge pages, its large results would mostly time page faults.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"

import torch

import zellige as zl
from zellige._cli.bench.tables import columns
from zellige._cli.bench.timing import time_calls


def torch_layer_norm(x, weight, bias):
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias)


def torch_fused(x, w, weight, bias):
    return torch_layer_norm(x @ w, weight, bias)


def with_gradients(function):
    def both_passes(cotangent, *inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*inputs), inputs, cotangent)

    return both_passes


def cases(shrink):
    """(name, zellige's function, PyTorch's, the arguments' shapes)"""
    side, m, k, rows, width = 2048 // shrink, 1000 // shrink, 1024 // shrink, 4096 // shrink, 10240 // shrink
    norm = [(rows, width), (width,), (width,)]
    both = with_gradients(zl.layer_norm), with_gradients(torch_layer_norm), [norm[0], *norm]
    fused = zl.matmul_layer_norm, torch_fused, [(k, k), (k, 400), (400,), (400,)]
    return [
        (f"matmul, {side} x {side} x {side}", zl.matmul, torch.matmul, [(side, side), (side, side)]),
        (f"matmul, {m} x {k} x 400", zl.matmul, torch.matmul, [(m, k), (k, 400)]),
        (f"layer norm, {rows} x {width}", zl.layer_norm, torch_layer_norm, norm),
        ("the same, with its backward pass", *both),
        (f"matmul and layer norm, {k} x {k} x 400", *fused),
        *(
            (f"matmul, {m} x {k} x {n}", zl.matmul, torch.matmul, [(m, k), (k, n)])
            for m, k, n in ((1, rows, rows), (4, rows, rows), (16, side, side), (32, width, 32), (64, 64, 64))
        ),
    ]


def bfloat16_row(m, k, n, rounds):
    x, weight = torch.randn(m, k).bfloat16(), torch.randn(n, k).bfloat16()
    calls = {
        "zellige": functools.partial(zl.matmul, x, weight.T),
        "float32": functools.partial(torch.nn.functional.linear, x.float(), weight.float()),
        "bfloat16": functools.partial(torch.nn.functional.linear, x, weight),
    }
    torch.testing.assert_close(calls["zellige"]().float(), calls["float32"](), atol=2e-3, rtol=2**-8)
    return {"bfloat16, beside PyTorch's dtypes": f"{m} x {k} x {n}", **columns(time_calls(calls, rounds))}


def one_row(k, n, dtype, total_bytes, rounds):
    """It goes through layers that together are larger than the caches."""
    x, first = torch.randn(1, k).to(dtype), torch.randn(n, k).to(dtype)
    weights = list(first.repeat(max(total_bytes // first.nbytes, 1), 1, 1))
    calls = {
        "zellige": lambda: [zl.linear(x, weight) for weight in weights],
        "torch": lambda: [torch.nn.functional.linear(x, weight) for weight in weights],
    }
    torch.testing.assert_close(calls["zellige"]()[-1].double(), x.double() @ first.double().T, atol=2e-3, rtol=2**-8)
    return {"One row, by [out, in]": f"{n} x {k}", "Dtype": dtype, **columns(time_calls(calls, rounds))}


def rows(options):
    """Matmul and layer norm, on float32 tensors unless a table says otherwise. PyTorch has `THP_MEM_ALLOC_ENABLE=1`."""
    shrink = 8 if options.smoke else 1
    for name, ours, theirs, shapes in cases(shrink):
        arguments = [torch.randn(shape) for shape in shapes]
        calls = {"zellige": functools.partial(ours, *arguments), "torch": functools.partial(theirs, *arguments)}
        torch.testing.assert_close(calls["zellige"](), calls["torch"](), atol=2e-3, rtol=1e-4)
        yield {"Work": name, **columns(time_calls(calls, options.rounds))}
    for sizes in (256, 2048, 5632), (777, 1280, 960), (2048, 2048, 2048):
        yield bfloat16_row(*(size // shrink for size in sizes), options.rounds)
    layers = (960, 960), (2048, 5632), (3584, 1152)
    for (k, n), dtype in itertools.product(layers, (torch.float32, torch.bfloat16, torch.float16)):
        yield one_row(k // shrink, n // shrink, dtype, (256 << 20) // shrink**3, options.rounds)
