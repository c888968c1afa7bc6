"""What a call costs besides its arithmetic: compiling, planning, Python and memory."""

import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from tables import table, verdict

import zellige as zl


def in_new_process(cache, function, *arguments):
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, ZELLIGE_CACHE_DIR=cache), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(function, *arguments).result()


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def random_qkv(heads, length, head_size):
    return np.random.default_rng(0).standard_normal((3, 1, heads, length, head_size), np.float32)


def first_calls(device):
    """The seconds of a process's first call, and of its first call with a second mask."""
    qkv = random_qkv(2, 256, 64)
    if device == "cuda":
        import torch

        qkv = torch.tensor(qkv).to(device, torch.bfloat16)
        torch.cuda.synchronize()
    masks = zl.masks.causal(), lambda b, h, i, j: (j <= i) & ((i - j < 100) | (j % 16 == 0))
    return [seconds(lambda mask=mask: zl.attention(*qkv, mask)) for mask in masks]


def compiles_by_half(calls):
    """Compiles in the first and in the second half of a run of calls, each with a new length and a new offset."""
    q, k, v = random_qkv(1, 1024, 64)
    random, counts = np.random.default_rng(0), [zl.stats()["compiles"]]
    for _ in range(2):
        for q_len, kv_len, t in random.integers(1, 1024, (calls // 2, 3)).tolist():
            kv = k[:, :, :kv_len], v[:, :, :kv_len]
            zl.attention(q[:, :, :q_len], *kv, lambda b, h, i, j, t=t: j <= i + t, q_offset=kv_len - q_len)
        counts.append(zl.stats()["compiles"])
    return np.diff(counts).tolist()


def planning(mask, length, rounds):
    # Asking for the density builds the tables. The first round also compiles the mask.
    return statistics.median([seconds(lambda: zl.plan(mask, length, length).density) for _ in range(rounds + 1)][1:])


def small_call(qkv, rounds):
    q, k, v = qkv
    plan = zl.plan(zl.masks.causal(), q.shape[2], k.shape[2])
    zl.attention(q, k, v, plan)
    return statistics.median(timeit.repeat(lambda: zl.attention(q, k, v, plan), number=2000, repeat=rounds)) / 2000


def peak_mebibytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def extra_memory(length):
    """How far one causal call raises the process's peak, less its result. The plan's tables are included."""
    q, k, v = random_qkv(1, length, 64)
    zl.attention(q[:, :, :1024], k[:, :, :1024], v[:, :, :1024], zl.masks.causal())
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_mebibytes()
    out = zl.attention(q, k, v, zl.masks.causal())
    return peak_mebibytes() - before - out.nbytes / 2**20


def main(options):
    import torch

    def timed(work, target, value, unit="ms"):
        value *= {"ms": 1e3, "µs": 1e6}[unit]
        return [work, f"{target} {unit}", f"{value:.1f} {unit}", verdict(value <= target)]

    cold, warm = [], []
    for _ in range(min(options.rounds, 5)):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(in_new_process(cache, first_calls, "cpu"))
            warm.append(in_new_process(cache, first_calls, "cpu"))
    (first, second_mask), (from_disk, _) = np.median(cold, axis=0), np.median(warm, axis=0)

    calls, long, longest = (20, 4096, 8192) if options.smoke else (400, 65536, 131072)
    with tempfile.TemporaryDirectory() as cache:
        early, late = in_new_process(cache, compiles_by_half, calls)
        memory = in_new_process(cache, extra_memory, long)
    limit = long**2 / 8 / 2**20 / 16

    small = random_qkv(1, 4, 16)
    print("\n### Compiling, planning, overhead and memory")
    table(
        ["Work", "Target", "Measured", ""],
        [
            timed("first call, empty cache", 300, first),
            timed("first call, from the disk cache", 30, from_disk),
            timed("first call with another mask, planning included", 30, second_mask),
            [
                f"compiles over {calls} new lengths and offsets",
                "stop growing",
                f"{early} in the first half, {late} in the second",
                verdict(late == 0),
            ],
            timed(f"planning causal, {longest:,} tokens", 50, planning(zl.masks.causal(), longest, options.rounds)),
            timed(
                f"planning a window, {longest:,} tokens", 50, planning(zl.masks.window(255), longest, options.rounds)
            ),
            timed("a small call with a plan, NumPy", 20, small_call(small, options.rounds), "µs"),
            timed("a small call with a plan, PyTorch", 20, small_call(torch.tensor(small), options.rounds), "µs"),
            [
                f"memory beyond inputs and output, causal, {long:,} tokens",
                f"far below a bit a pair ({limit * 16:.0f} MiB)",
                f"{memory:.1f} MiB",
                verdict(memory <= limit),
            ],
        ],
    )
