"""Paged attention on a GPU: decode beside a device copy, and prefill beside attention on contiguous arrays."""

import torch
from paged import Batch

import zellige as zl
from zellige._cli.bench.tables import Benchmark, columns
from zellige._cli.bench.timing import time_calls

TOLERANCE = 2**-6  # of the largest element


def as_graph(call, device):
    """A server replays its decodes, so that Python's time does not count. Also gives the result of a first run."""
    out = call()
    if device == "cpu":
        return call, out
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    graph.replay()
    return graph.replay, out


def compare(work, batch, peer, theirs, options):
    ours, out = as_graph(batch.attend, options.device)
    batch.check(TOLERANCE, out)
    replay, _ = as_graph(theirs, options.device)
    times = time_calls({"zellige": ours, "peer": replay}, options.rounds, options.device)
    return {"Work": work, "Peer": peer, **columns(times)}


def decode(work, lengths, options, **cache):
    batch = Batch(lengths, 1, options.device, **cache)
    # A copy reads and writes each byte, so half as many make the same traffic. In a graph it is a fifth slower unless
    # its size is round.
    unit = 1 if options.smoke else 2**20
    half = torch.empty(batch.live_bytes // 2 // unit * unit, dtype=torch.uint8, device=options.device)
    return compare(work, batch, "device copy", half.clone, options)


def prefill(length, options):
    batch = Batch([length] * 2, length, options.device)
    q, k, v = batch.contiguous()
    work = f"prefill, 2 sequences of {length}"
    return compare(work, batch, "zl.attention", lambda: zl.attention(q, k, v, zl.masks.causal()), options)


def benchmark(options):
    """32 query heads over 8, of size 128, in CUDA graphs; bfloat16 and pages of 16, unless a row differs."""
    shortest, count = (16, 4) if options.smoke else (256, 32)
    lengths = [shortest, *(shortest * n - n for n in range(2, count)), count * shortest]  # most end within a page
    work, long = f"decode, {count} sequences of {lengths[0]} to {lengths[-1]}", 16 * lengths[-1]
    cells = {
        "decode": lambda: decode(work, lengths, options),
        "decode, one sequence": lambda: decode(f"decode, one sequence of {long}", [long], options),
        "decode, fp8": lambda: decode(f"{work}, float8_e4m3fn", lengths, options, dtype=torch.float8_e4m3fn),
        "decode, pages of 1": lambda: decode(f"{work}, pages of 1", lengths, options, page_size=1),
        "prefill": lambda: prefill(lengths[-1], options),
    }
    return Benchmark(cells)
