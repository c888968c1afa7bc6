"""Plans two masks, draws them, runs attention under each, checks it against float64 and prints the speed."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import zellige as zl

HEADS, HEAD_SIZE = 8, 64
# A title, the mask, and how many tokens show its shape in a terminal.
MASKS = {
    "modulo": ("i % 48 <= j % 48", lambda b, h, i, j: i % 48 <= j % 48, 144),
    "window": ("a sliding window of 256", zl.masks.window(255), 1536),
}


def in_float64(q, k, v, visible):
    scores = np.where(visible, q.astype(np.float64) @ k.T / np.sqrt(HEAD_SIZE), -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights @ v / weights.sum(axis=1, keepdims=True)


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def show(mask, length, picture):
    plan = zl.plan(mask, length, length)
    plan.save_image(picture)
    print(f"  {HEADS} heads of {length} tokens, head size {HEAD_SIZE}, float32")
    print(f"  {plan.density:.0%} of the blocks are visited; the whole picture is in {picture}")

    q, k, v = np.random.default_rng(0).standard_normal((3, HEADS, length, HEAD_SIZE), np.float32)
    out, first = timed(zl.attention, q, k, v, plan)
    best = min(timed(zl.attention, q, k, v, plan)[1] for _ in range(5))

    visible = mask(0, 0, np.arange(length)[:, None], np.arange(length))
    error = np.max([np.abs(out[h] - in_float64(q[h], k[h], v[h], visible)).max() for h in range(HEADS)])
    gflops = 4 * HEADS * HEAD_SIZE * visible.sum() / best / 1e9
    print(f"  largest error against float64: {error:.1e}")
    print(f"  first call {first * 1e3:.0f} ms, then {best * 1e3:.1f} ms ({gflops:.0f} GFLOP/s on visible pairs)\n")
    return error < 1e-4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the pictures go")
    parser.add_argument("--length", type=int, default=2048)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, (title, mask, drawn) in MASKS.items():
        print(f"{title}, over its first {drawn} tokens:\n{zl.plan(mask, drawn, drawn)}")
        if not show(mask, options.length, options.folder / f"{name}.png"):
            sys.exit("The result is wrong.")


if __name__ == "__main__":
    main()
