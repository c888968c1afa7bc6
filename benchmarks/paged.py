"""Paged attention on a CPU: decode beside its two ceilings and SDPA, and prefill beside contiguous attention."""

import ctypes
import functools
import itertools
import statistics

import torch
from cpu import compiled, fma_loop

import zellige as zl
from zellige._cli import reference
from zellige._cli.bench.tables import columns
from zellige._cli.bench.timing import speed_up, time_calls

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 1e-2}  # of the largest value


class Batch:
    """Sequences that each have `queries` new tokens, in the shuffled pages of a cache that has none to spare."""

    def __init__(self, lengths, queries, device="cpu", dtype=torch.bfloat16, page_size=16):
        torch.manual_seed(0)
        self.lengths, self.queries = lengths, queries
        counts = [-(-length // page_size) for length in lengths]
        self.pages = torch.randperm(sum(counts), device=device).split(counts)
        self.q = torch.randn(queries * len(lengths), HEADS, HEAD_SIZE, device=device)
        self.q = self.q if dtype == torch.float32 else self.q.bfloat16()
        drawn = 251 if device == "cpu" else sum(counts)  # there, drawing a gigabyte would take most of the run
        noise = torch.randn(drawn, page_size, 2 * KV_HEADS, HEAD_SIZE, device=device).to(dtype)
        self.cache = noise[torch.arange(sum(counts)) % drawn] if device == "cpu" else noise
        entries = torch.nn.utils.rnn.pad_sequence(self.pages, batch_first=True)
        tables = lengths, entries, range(0, len(self.q) + 1, queries), [len(lengths)]
        self.tables = [torch.as_tensor(each, device=device).int() for each in tables]
        self.live_bytes = sum(lengths) * self.cache[0, 0].nbytes

    def attend(self):
        return zl.paged_attention(self.q, self.cache, *self.tables)

    def gathered(self, s):
        """The q, k and v of one sequence, as [H, S, D]."""
        cache = self.cache.view(torch.uint8) if self.cache.itemsize == 1 else self.cache  # few ops take 8-bit floats
        pages = cache.index_select(0, self.pages[s]).view(self.cache.dtype)
        cached, q = pages.flatten(0, 1)[: self.lengths[s]], self.q[s * self.queries : (s + 1) * self.queries]
        return [x.transpose(0, 1).to(q.dtype) for x in (q, cached[:, 0::2], cached[:, 1::2])]

    def contiguous(self):
        """Those of all sequences, which have one length."""
        sequences = map(self.gathered, range(len(self.lengths)))
        return [torch.stack(each).contiguous() for each in zip(*sequences, strict=True)]

    def check(self, tolerance, *outs):
        """Each sequence's last query against float64."""
        for s in range(len(self.lengths)):
            q, k, v = self.gathered(s)
            groups = zip(q[:, -1].chunk(KV_HEADS), k, v, strict=True)
            expected = torch.cat([reference.attention(*map(reference.wide, group)) for group in groups])
            for out in outs:
                reference.require(reference.error_of([out[(s + 1) * self.queries - 1]], [expected]), tolerance)


def gather_and_sdpa(batch):
    """A head group goes in as the queries of one head, which is faster than `enable_gqa`."""
    attend = torch.nn.functional.scaled_dot_product_attention
    sequences = map(batch.gathered, range(len(batch.lengths)))
    outs = [attend(q.reshape(1, KV_HEADS, -1, HEAD_SIZE), k[None], v[None]) for q, k, v in sequences]
    return torch.cat(outs).reshape(batch.q.shape)


def decode_row(lengths, dtype, read_all, fma, rounds):
    batch = Batch(lengths, 1, dtype=dtype)
    calls, size = {"zellige": batch.attend, "sdpa": lambda: gather_and_sdpa(batch)}, batch.cache.nbytes
    batch.check(TOLERANCES[batch.q.dtype], *(call() for call in calls.values()))
    reads = {f"read {n}": functools.partial(read_all, batch.cache.data_ptr(), size, n) for n in (1, 2, 4)}
    times = time_calls({**calls, **reads, "fma": fma}, rounds)
    ours, read = times["zellige"], min((times[each] for each in reads), key=statistics.median)
    return {
        "Decode": f"{len(lengths)} of up to {lengths[-1]:,} keys",
        "Dtype": dtype,
        **columns({name: times[name] for name in calls}),
        "GB/s": f"{batch.live_bytes / statistics.median(ours) / 1e6:.1f}",
        "Plain reads, GB/s": f"{size / statistics.median(read) / 1e6:.1f}",
        "Share of them": f"{speed_up(ours, read) * batch.live_bytes / size:.0%}",
        "Of the FMA peak": f"{speed_up(ours, times['fma']) * 4 * sum(lengths) * HEADS * HEAD_SIZE / fma():.0%}",
    }


def prefill_row(length, dtype, rounds):
    batch, plan = Batch([length], length, dtype=dtype), zl.plan(zl.masks.causal(), length, length)
    calls = {"paged": batch.attend, "contiguous": functools.partial(zl.attention, *batch.contiguous(), plan)}
    tolerance = TOLERANCES[dtype] * 2
    torch.testing.assert_close(batch.attend(), calls["contiguous"]()[0].transpose(0, 1), atol=tolerance, rtol=tolerance)
    return {"Prefill, tokens": length, "Dtype": dtype, **columns(time_calls(calls, rounds))}


def rows(options):
    """Paged attention: 32 query heads over 8, of size 128, in shuffled pages of 16. SDPA's time includes a gather."""
    shrink = 32 if options.smoke else 1
    read_all, fma = compiled("read_peak").read_all, fma_loop()
    read_all.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int]
    batches = [256 * n // shrink for n in range(1, 33)], [131072 // shrink]
    for lengths, dtype in itertools.product(batches, [*TOLERANCES, torch.float8_e4m3fn]):
        yield decode_row(lengths, dtype, read_all, fma, options.rounds)
    for dtype in TOLERANCES:
        yield prefill_row(2048 // shrink, dtype, options.rounds)
