"""Attention at the sizes that people run, beside SDPA, ONNX Runtime and OpenVINO."""

import ctypes
import importlib.util
import itertools
import os
import statistics

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # so that PyTorch's buffers have huge pages, as zellige's have
if os.environ.get("ZELLIGE_CPU_TARGET") == "avx2":
    os.environ.update(ATEN_CPU_CAPABILITY="avx2", MKL_ENABLE_INSTRUCTIONS="AVX2", ONEDNN_MAX_CPU_ISA="AVX2")

from zellige._cli import reference
from zellige._cli.bench.cells import Cell, Scale, random_lengths
from zellige._cli.bench.measure import measure, prepare, require_correct
from zellige._cli.bench.problem import Problem
from zellige._cli.bench.tables import ratio
from zellige._cli.bench.timing import race

# The batch, heads, tokens, head size and mask. Llama's heads share their keys in fours.
MODELS = {
    "MiniLM": (64, 12, 40, 32, "full"),
    "Swin-T": (256, 3, 49, 32, "full"),
    "ViT-B/32": (16, 12, 50, 64, "full"),
    "BERT base": (8, 12, 128, 64, "full"),
    "ViT-B/16": (8, 12, 197, 64, "full"),
    "DINOv2 base": (4, 12, 257, 64, "full"),
    "SigLIP 400M": (1, 16, 729, 72, "full"),
    "Whisper base": (1, 8, 1500, 64, "full"),
    "CLIP text": (32, 8, 77, 64, "causal"),
    "Llama 3 8B": (1, 32, 300, 128, "causal"),
    "Phi-3 mini": (1, 32, 500, 96, "causal"),
    "GPT-2": (1, 12, 1024, 64, "causal"),
}
FIXED_LENGTHS = ("16", "17", "65", "129", "2048")  # the ends, and one more than a vector or a block holds
HEAD_SIZES = ("32", "64", "128")
ENGINES = {"onnxruntime": ("onnx", "onnxruntime"), "openvino": ("openvino",)}
if os.environ.get("ZELLIGE_CPU_TARGET") == "avx2":
    del ENGINES["onnxruntime"]  # it has no such switch


def keep_freed_memory():
    """The engines write to bound results. zellige and SDPA allocate theirs, and glibc may map those anew each time."""
    trim_threshold, mmap_threshold = -1, -3
    for setting, size in ((trim_threshold, 1 << 30), (mmap_threshold, 32 << 20)):
        ctypes.CDLL(None).mallopt(setting, size)


def measured(cell, scale, options):
    """The engines run only forward, and one that is not installed is left out."""
    keep_freed_memory()
    engines = [name for name, modules in ENGINES.items() if all(map(importlib.util.find_spec, modules))]
    peers = ["sdpa", *(engines if cell.direction == "forward" else ())]
    row = measure(cell, scale, peers, options.rounds, in_sweep=True)
    require_correct(row, ["zellige", *peers])
    return row


def models(options):
    """A layer of float32 attention in some encoders and decoders."""
    for name, (batch, heads, length, head_size, mask) in list(MODELS.items())[: 3 if options.smoke else None]:
        case = "float32", str(length), str(head_size), "grouped" if "Llama" in name else "equal", mask
        scale = Scale("cpu", batch * length, heads)
        forward, both = (measured(Cell(*case, direction), scale, options) for direction in ("forward", "both"))
        yield {
            "Model": name,
            "Shape": f"{batch} x {heads} x {length} x {head_size}, {mask}",
            "Forward, ms": f"{forward['results']['zellige']['ms']:.2f}",
            **{f"over {peer}": ratio(speed_up) for peer, speed_up in forward["speed_ups"].items()},
            "Both passes, over sdpa": ratio(both["speed_up"]),
        }


def frameworks(options):
    """The forward pass of three of those models by each way in, in ms. Under `jit`, arrays are `[B, S, H, D]`."""
    names = ["MiniLM"] if options.smoke else ["MiniLM", "ViT-B/16", "GPT-2"]
    for name, dtype in itertools.product(names, ("float32", "bfloat16", "float16")):
        batch, heads, length, head_size, mask = MODELS[name]
        shape = Cell(dtype, str(length), str(head_size), "equal", mask, "forward").shape(
            Scale("cpu", batch * length, heads)
        )
        contenders = {}
        for title, form in (("NumPy", "zellige"), ("PyTorch", "zellige"), ("JAX", "zellige-jax"), ("sdpa", "sdpa")):
            problem = Problem(shape, mask, "forward", as_tensors=title != "NumPy", samples_rows=True)
            contenders[title] = prepare(form, problem)
            reference.require(problem.error(contenders[title].check()), reference.TOLERANCES[dtype])
        times = race(contenders, options.rounds, in_sweep=True)
        yield {"Model": name, "dtype": dtype, **{title: f"{statistics.median(ms):.2f}" for title, ms in times.items()}}


def lengths(options, mask="full"):
    """Float32 attention over the best peer, on 8 heads and 2048 tokens in all, at fixed and at random lengths."""
    chosen = sorted({*FIXED_LENGTHS, *random_lengths(9, options.seed)}, key=int)[: 1 if options.smoke else None]
    columns = {f"{direction} {size}": [] for direction, size in itertools.product(("forward", "both"), HEAD_SIZES)}
    for length in chosen:
        for title, column in columns.items():
            direction, size = title.split()
            cell = Cell("float32", length, size, "equal", mask, direction)
            column.append(measured(cell, Scale("cpu", 2048, heads=8), options)["speed_up"])
        yield {"Length": length, **{title: ratio(column[-1]) for title, column in columns.items()}}
    for name, summarise in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        yield {"Length": name, **{title: ratio(summarise(column)) for title, column in columns.items()}}


def causal_lengths(options):
    """The same as `lengths`, with a causal mask."""
    yield from lengths(options, "causal")
