"""Attention on a GPU, in bfloat16: chosen cells of the sweep, beside their peers or beside other schedules."""

import functools
import itertools
import os
import random
import statistics
import sys

import torch
from latency import cold_and_warm

from zellige import _core
from zellige._cli.bench import cells, summary
from zellige._cli.bench.measure import measure, require_correct, times_of
from zellige._cli.bench.tables import Benchmark, columns, ratio, tables

DENSE, PASSES = ("full", "causal"), ("forward", "backward")


def cell_of(mask, direction, head_size=128, length=8192, grouping="equal"):
    return cells.Cell("bfloat16", str(length), str(head_size), grouping, mask, direction)


def name_of(cell):
    return f"{cell.mask} {cell.direction} {cell.head_size} x {cell.length}" + " grouped" * (cell.grouping == "grouped")


def checked(cell, peers, options, tokens=16384, flex_mode=None, rounds=None):
    """The sweep's row. Every form of zellige in it is right."""
    scale = cells.Scale("cuda", tokens, heads=16)
    if options.smoke:
        scale, peers = cells.Scale("cpu", 128, heads=4), [peer if "zellige" in peer else "sdpa" for peer in peers]
        cell = cell_of(cell.mask, cell.direction, 16, cell.length if cell.length == cells.DECODE else 64, cell.grouping)
    rounds = min(rounds or options.rounds, options.rounds)
    peers = list(dict.fromkeys(peers))
    row = measure(cell, scale, peers, rounds, flex_mode, in_sweep=True, before_timing=options.before_timing)
    require_correct(row, (name for name in row["results"] if name.startswith("zellige")))
    print(summary.describe_cell(row), file=sys.stderr)
    return row


def line_of(row):
    case = {"Pass": row["direction"], "Mask": row["mask"], "Head size": row["head_size"], "Length": row["length"]}
    return case | {"TFLOP/s": f"{row['results']['zellige']['gflops'] / 1e3:.0f}", **columns(times_of(row))}


def beside_peers(rows):
    lines = list(map(line_of, rows))
    for direction in PASSES:
        if mean := summary.mean(rows, {"mask": ["window", "documents"], "direction": [direction]}, "flex"):
            lines.append({"Window and documents": direction, "over flex": ratio(mean)})
    return f"{tables(lines)}\n{summary.describe_peers(rows)}"


def five_masks(options, passes=PASSES, also=()):
    """Five masks: bfloat16, 16 heads, 16,384 tokens in a batch. FlexAttention is autotuned for the sparse ones."""
    peers, chosen = ["cudnn", *options.flex, *also], {}
    # Autotuning takes up to 80 s, so FlexAttention gets it only where it is the peer to beat, and those come last.
    for masks, mode in (DENSE, None), (cells.MASKS[2:], "max-autotune-no-cudagraphs"):
        for direction, mask in itertools.product(passes, masks):
            cell = cell_of(mask, direction)
            chosen[name_of(cell)] = functools.partial(
                checked, cell, peers, options, flex_mode=options.flex_mode or mode
            )
    return Benchmark(chosen, beside_peers)


def dense_sweep(options):
    """The sweep's full and causal cells in bfloat16, beside cuDNN."""
    every = cells.every_cell({**cells.default_axes("cuda"), "dtype": ["bfloat16"], "mask": DENSE})
    random.Random(0).shuffle(every)  # so that a run that is cut short is a fair sample
    every = every[:4] if options.smoke else every
    run = functools.partial(checked, peers=["cudnn"], options=options, tokens=32768, rounds=3)
    return Benchmark({name_of(cell): functools.partial(run, cell) for cell in every}, summary.describe)


def mma_sync(options):
    """Attention by mma.sync, even on a Hopper, beside FlashAttention-2: bfloat16, 16 heads, 16,384 tokens."""
    if not options.smoke and torch.cuda.get_device_capability() == (9, 0):
        os.environ.setdefault("ZELLIGE_CUDA_TARGET", "sm_90")
    shapes = [(128, 8192), (128, 1024), (64, 8192), (256, 8192)][: 1 if options.smoke else None]
    every = [cell_of(mask, direction, *shape) for shape, direction, mask in itertools.product(shapes, PASSES, DENSE)]
    run = functools.partial(checked, peers=["sdpa-flash"], options=options)
    return Benchmark({name_of(cell): functools.partial(run, cell) for cell in every}, beside_peers)


def schedules(options):
    """The speed of each entry of the schedule table, as a multiple of the default's."""
    chosen = {}
    for length, (choice, direction, head_sizes) in itertools.product((8192, 2048), _core.gpu_schedule_choices()):
        for head_size, mask in itertools.product(head_sizes, (*DENSE, "window")):
            cell = cell_of(mask, direction, head_size, length)
            chosen[f"{choice} {name_of(cell)}"] = functools.partial(checked, cell, [f"zellige+{choice}"], options)

    def describe(rows):
        gains = {}
        for row in rows:
            key = row["best_peer"].removeprefix("zellige+"), row["direction"], row["head_size"], row["length"]
            gains.setdefault(key, {})[row["mask"]] = 1 / row["speed_up"]
        return tables(
            dict(zip(("ZELLIGE_GPU_SCHEDULE", "Pass", "Head size", "Length"), key, strict=True))
            | {"Geometric mean": f"{statistics.geometric_mean(by_mask.values()):.3f}x"}
            | {mask: f"{gain:.3f}x" for mask, gain in by_mask.items()}
            for key, by_mask in sorted(gains.items())
        )

    return Benchmark(dict(list(chosen.items())[:: 15 if options.smoke else 1]), describe)


def first_call(options):
    """A process's first call, on 2 heads of 256 tokens."""

    def row():
        (cold, _), (warm, _) = cold_and_warm(options.device)
        return {"Empty cache, ms": f"{cold:.0f}", "From the disk cache, ms": f"{warm:.0f}"}

    return Benchmark({"first call": row})
