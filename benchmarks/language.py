"""Kernels of one's own: the tutorial's beside the library's, the cost of a call, and how compile time grows."""

import functools
import itertools
import re
import runpy
import statistics
import tempfile
import timeit
from pathlib import Path

import jax
import numpy as np
import torch

import zellige as zl
from zellige._cli.bench.tables import columns, ratio
from zellige._cli.bench.timing import milliseconds, time_calls

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"


def tutorial_kernels(folder):
    kernels = re.findall(r"^@zl\.kernel\n.*?^    return .*?\n", TUTORIAL.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    path = Path(folder, "tutorial.py")
    path.write_text("\n".join(kernels), "utf-8")
    return runpy.run_path(str(path), {"zl": zl, "np": np})


def attention_row(attention, device, head_size, name, mask, options):
    on_gpu = device == "cuda"
    heads, length = (32, 8192) if on_gpu else (8, 256 if options.smoke else 2048)
    q, k, v = torch.randn(3, heads, length, head_size, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
    schedule = {"block": 128, "warpgroups": 2, "stages": 2} if on_gpu else {"block": 64}
    plan = zl.plan(mask, length, length)
    calls = {"tutorial": lambda: attention(q, k, v, plan, **schedule), "library": lambda: zl.attention(q, k, v, mask)}
    torch.testing.assert_close(calls["tutorial"](), calls["library"](), atol=2e-2 if on_gpu else 1e-5, rtol=0)
    times = time_calls(calls, options.rounds, device)
    return {"Device": device, "Mask": name, "Head size": head_size, **columns(times)}


@zl.kernel
def experts(x, weights, starts, *, block):
    out = zl.empty((len(x), weights.shape[2]), x.dtype)
    for group, n in zl.grid(len(weights), weights.shape[2], tile=(None, 128)):
        for m in zl.tiles(starts[group], starts[group + 1], tile=block):
            total = zl.zeros((m, n))
            for k in zl.tiles(x.shape[1], tile=128):
                total += x[m, k] @ weights[group, k, n]
            out[m, n] = total
    return out


def short_tile_rows(options):
    """Eight experts of 1024 x 1024, with so few rows each that the kernel's tile is short."""
    width = 64 if options.smoke else 1024
    weights = torch.randn(8, width, width)
    for count in (1,) if options.smoke else (1, 4, 20):
        x, starts = torch.randn(8 * count, width), torch.arange(9) * count
        blocks = {"tile of 64": 64, "tile that fits": count}
        calls = {name: functools.partial(experts, x, weights, starts, block=block) for name, block in blocks.items()}
        for call in calls.values():
            torch.testing.assert_close(call(), (x.view(8, count, -1) @ weights).flatten(0, 1), atol=1e-3, rtol=0)
        yield {"Live rows": count, **columns(time_calls(calls, options.rounds))}


def scaling_by(read):
    @zl.kernel
    def scale(x, y):
        out = zl.empty(x.shape, x.dtype)
        for r in zl.grid(len(x), tile=64):
            out[r] = x[r] * read() + y[r]
        return out

    return scale


def call_rows(options):
    """Each is the best of several bursts."""
    model = torch.nn.Sequential(torch.nn.LayerNorm(64))
    array, tensor, jax_array = np.ones(64, np.float32), torch.ones(64), jax.device_put(np.ones(64, np.float32))
    plain, jitted = scaling_by(lambda: 2.0), jax.jit(lambda x, y: x * 2 + y)
    of_attribute, of_weight = scaling_by(lambda: model[0].eps), scaling_by(lambda: model[0].weight[7].item())
    calls = {
        "NumPy": lambda: plain(array, array),
        "NumPy, reading `model[0].eps`": lambda: of_attribute(array, array),
        "NumPy, reading `model[0].weight[7]`": lambda: of_weight(array, array),
        "PyTorch": lambda: plain(tensor, tensor),
        "eager JAX": lambda: plain(jax_array, jax_array).block_until_ready(),
        "the same sum under `jax.jit`, without zellige": lambda: jitted(jax_array, jax_array).block_until_ready(),
    }
    burst = 2 if options.smoke else 1000
    for name, call in calls.items():
        call()
        yield {"A call on 64 elements": name, "µs": f"{min(timeit.repeat(call, number=burst)) / burst * 1e6:.1f}"}


@zl.function
def chain(x, rows, count):
    tile = x[rows, 0:16]
    for step in list(range(count // 2)):
        tile = zl.maximum(tile * (1 + 1 / (step + 2)), -step)
    return tile


@zl.function
def loads(x, rows, count):
    return sum(x[rows, step : step + 16] for step in range(count // 2))


@zl.function
def carried(x, rows, count):
    tiles = [zl.full((rows, 16), float(start)) for start in range(count // 2)]
    for step in range(x.shape[1]):
        part = x[rows, step : step + 16]
        tiles = [tile + part for tile in tiles]
    return sum(tiles)


@zl.function
def branches(x, rows, count):
    tiles = [zl.full((rows, 16), float(start)) for start in range(count // 4)]
    for step in range(x.shape[1]):
        tiles = [tile * 2 if x[0, step + number] > 0 else tile for number, tile in enumerate(tiles)]
    return sum(tiles)


def stage_times(body, count):
    """A listing runs the passes again, so their time is taken off."""
    salt = np.random.default_rng().random()  # which keeps the disk's cache out of it

    @zl.kernel
    def work(x):
        out = zl.empty((len(x), 16))
        for rows in zl.grid(len(x), tile=4):
            out[rows, :] = body(x, rows, count) + salt
        return out

    x = np.zeros((8, 2048), np.float32)
    first, passes = milliseconds(lambda: work.ir(x)), milliseconds(lambda: work.ir(x))
    cpu, cuda = milliseconds(lambda: work(x)), milliseconds(lambda: work.source(x, target="sm_90a"))
    return {"tracing": first - passes, "passes": passes, "CPU code": cpu - passes, "CUDA source": cuda - passes}


def growth_rows(options):
    """Each is the best of three."""
    counts, tries = ((4, 40), 1) if options.smoke else ((100, 1000), 3)
    for body in chain, loads, carried, branches:
        runs = [[stage_times(body, count) for _ in range(tries)] for count in counts]
        for stage in runs[0][0]:
            few, many = (min(times[stage] for times in each) for each in runs)
            by_count = {f"{count} operations, ms": f"{ms:.2f}" for count, ms in zip(counts, (few, many), strict=True)}
            yield {"Kernel": body.__name__, "Stage": stage, **by_count, "Growth": ratio(many / few)}


def rows(options):
    """The tutorial's attention and matmul, short tiles, small calls, and compile time at ten times the operations."""
    cases = [("cpu", 64), ("cpu", 128), *[("cuda", 128)] * torch.cuda.is_available()]
    with tempfile.TemporaryDirectory() as folder:
        kernels = tutorial_kernels(folder)
        for case, mask in itertools.product(cases, {"full": None, "causal": zl.masks.causal()}.items()):
            yield attention_row(kernels["attention"], *case, *mask, options)
        a = np.zeros((512, 512), np.float32)
        # Each new compile-time value traces again.
        times = [milliseconds(functools.partial(kernels["matmul"].ir, a, a, step=step)) for step in range(32, 53)]
    yield {"Work": "tracing and lowering the matmul", "ms": f"{statistics.median(times):.2f}"}
    yield from short_tile_rows(options)
    yield from call_rows(options)
    yield from growth_rows(options)
