"""Whether PyTorch is clearly faster on this machine, as it is with instructions that zellige does not use."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import zellige as zl

# Wide, so that noise seldom decides, and with it the last bits of a model's results.
MARGIN = 1.3
ROUNDS = 5


def _race(ours: Callable[[], Any], theirs: Callable[[], Any]) -> bool:
    best = [float("inf")] * 2
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for number in range(ROUNDS):
            for side, call in enumerate((ours, theirs)):
                start = time.perf_counter()
                call()
                best[side] = min(best[side], time.perf_counter() - start)
            if number and best[0] < best[1]:
                break
    return best[1] * MARGIN < best[0]


@functools.cache
def _measured(work: str, dtype: torch.dtype) -> bool:
    def filled(*shape: int) -> torch.Tensor:
        return torch.full(shape, 0.25, dtype=dtype, device="cpu")

    if work == "linear":
        x, weight = filled(512, 768), filled(768, 768)
        return _race(lambda: zl.linear(x, weight), lambda: functional.linear(x, weight))
    q = filled(1, 8, 512, 64)
    return _race(lambda: zl.attention(q, q, q), lambda: functional.scaled_dot_product_attention(q, q, q))


def pytorch_wins(work: str, dtype: torch.dtype) -> bool:
    """`work` is "linear" or "attention", on many rows. It is timed once in a process."""
    return _measured(work, dtype)


pytorch_wins._dynamo_marked_constant = True  # type: ignore[attr-defined]  # the public decorator imports all of Dynamo
