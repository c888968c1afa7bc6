"""Ragged batches with NaN or nonsense in all their dead data, and their results in float64."""

import dataclasses

import numpy as np
from reference import dense


@dataclasses.dataclass
class Sequence:
    q: np.ndarray  # [q_len, Hq, D]
    kv: np.ndarray  # [kv_len, 2 * Hkv, D]


def sequences(lengths, *, heads=4, kv_heads=2, size=16, dtype=np.float32, cache_dtype=None, seed=0):
    """For each (q_len, kv_len). The values' mean is far from zero, so that padding counted by mistake shows."""
    random = np.random.default_rng(seed)
    means = np.tile([[-0.2], [2]], (kv_heads, 1))
    return [
        Sequence(
            random.normal(0.3, 1, (q_len, heads, size)).astype(dtype),
            random.normal(means, 1, (kv_len, 2 * kv_heads, size)).astype(cache_dtype or dtype),
        )
        for q_len, kv_len in lengths
    ]


def pack(batch, page_size=16, *, window=None, spare=(3, 2, 1), seed=0):
    """The six arrays. `spare` adds that many rows of q, sequences and table entries."""
    random = np.random.default_rng(seed)
    needs = [-(-len(x.kv) // page_size) for x in batch]
    count, pages = len(batch), sum(needs) + 1
    q = np.concatenate([*(x.q for x in batch), np.full((spare[0], *batch[0].q.shape[1:]), np.nan, batch[0].q.dtype)])
    cache = np.full((pages, page_size, *batch[0].kv.shape[1:]), np.nan, batch[0].kv.dtype)

    def nonsense(*shape):
        return random.choice([-(2**31), -1, 0, 1, pages - 1, pages, 2**31 - 1], shape).astype(np.int32)

    kv_lens, rows = nonsense(count + spare[1]), nonsense(count + spare[1] + 1)
    table = nonsense(count + spare[1], max(needs) + spare[2])
    kv_lens[:count] = [len(x.kv) for x in batch]
    rows[: count + 1] = np.cumsum([0, *(len(x.q) for x in batch)])
    for s, (x, own) in enumerate(zip(batch, np.split(random.permutation(pages), np.cumsum(needs)), strict=False)):
        first = max(len(x.kv) - len(x.q) + 1 - window, 0) if window else 0
        j = np.arange(first, len(x.kv) if len(x.q) else 0)
        table[s, j // page_size] = own[j // page_size]
        cache[own[j // page_size], j % page_size] = x.kv[j]
    return q, cache, kv_lens, table, rows, np.array([count], np.int32)


def expected(batch, *, sliding_window=None, k_scale=1, v_scale=1, **options):
    """(out, lse) of the live rows."""
    results = []
    for x in batch:
        q, kv = (array.astype(np.float64).swapaxes(0, 1)[None] for array in (x.q, x.kv))
        age = np.arange(len(x.kv) - len(x.q), len(x.kv))[:, None] - np.arange(len(x.kv))
        mask = (age >= 0) & (age < (sliding_window or np.inf))
        results.append(dense(q, kv[:, 0::2] * k_scale, kv[:, 1::2] * v_scale, mask, **options))
    return tuple(np.concatenate([result[n][0].swapaxes(0, 1) for result in results]) for n in (0, 1))
