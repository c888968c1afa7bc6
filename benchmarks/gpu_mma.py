"""Attention by mma.sync, beside FlashAttention-2. A Hopper is told to take that path."""

import os

import torch
from tables import milliseconds, require_correct, table, verdict

import zellige as zl
from zellige import _bench

TARGET = 0.9
SHAPES = [(128, 8192), (128, 1024), (64, 8192), (256, 8192)]  # head size and length


def compare(options, passes, head_size, length, masked):
    mask = zl.masks.causal() if masked else None
    case = _bench.Case(mask, 16384 // length, 2048 // head_size, length, head_size, "bfloat16", "cuda", passes)
    results = _bench.measure(case, ["flash"], options.rounds)
    name = f"{'causal' if masked else 'full'}, {head_size}, {length}"
    require_correct(name, results)
    ours, flash = results["zellige"], results["flash"]
    row = [name, milliseconds(ours, 3), milliseconds(flash, 3), f"{ours.gflops / 1e3:.0f}"]
    if flash.skipped:
        return [*row, "", ""]
    return [*row, f"{flash.median / ours.median:.2f}x", verdict(flash.median >= TARGET * ours.median)]


def main(options):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        print("\n### mma.sync\n\nNot measured: this machine has no GPU of compute capability 8.0 or newer.")
        return
    if torch.cuda.get_device_capability() == (9, 0):
        os.environ.setdefault("ZELLIGE_CUDA_TARGET", "sm_90")
    print(f"\n### mma.sync on {torch.cuda.get_device_name()}\n\nbfloat16, 16,384 tokens of 2,048 channels.")
    for passes in ("forward", "backward"):
        rows = [compare(options, passes, *shape, masked) for shape in SHAPES for masked in (False, True)]
        columns = ["zellige, ms", "FlashAttention-2, ms", "zellige, TFLOP/s", "Speed", f"{TARGET}x"]
        table([f"Mask, head size and length, {passes}", *columns], rows)
