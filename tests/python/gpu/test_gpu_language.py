"""The language's edges, exits and algorithms on a GPU, against NumPy."""

import numpy as np
from gpu_places import Torch, assert_near, everywhere, normal

import zellige as zl


@zl.kernel
def filtered(x, w):
    out = zl.empty(x.shape)
    for r, c in zl.grid(x.shape, tile=64):
        acc = 0
        for j in range(40):
            acc += w[-1 - j] * x[r - 1, c + j - 20]
        out[r, c] = acc
    return out


@everywhere()
def test_a_filter_reads_zeros_at_every_edge(place):
    x, w = normal((130, 200), (40,), dtype=np.float32, mean=3)
    expected = [np.convolve(row, w)[19:219] for row in np.pad(x.astype(np.float64), [(1, 0), (0, 0)])[:-1]]
    assert_near(place.call(filtered, x, w), np.array(expected), 1e-5)


@zl.kernel
def rearranged(x):
    m, n = x.shape
    out, best = zl.empty((4, m, n)), zl.empty((m, 8), zl.int32)
    for r in zl.grid(m, tile=32):
        tile = x[r, :]
        out[0, r, :], best[r, :] = zl.sort(tile), zl.top_k(tile, 8)[1]
        out[1, r, :] = zl.interleave([tile[:, 1::2], tile[:, ::2]])
        out[2, r, :] = zl.associative_scan(zl.maximum, tile, 1) - zl.reduce(zl.minimum, tile, 1, keepdims=True)
        out[3, r, :] = (tile.view(zl.int32) & -65536).view(zl.float32)
    return out, best


@everywhere()
def test_tiles_are_sorted_scanned_and_interleaved(place):
    (x,) = normal((100, 50), dtype=np.float32)
    out, best = place.call(rearranged, x)
    swapped, truncated = x.reshape(100, 25, 2)[..., ::-1].reshape(x.shape), (x.view(np.int32) & -65536).view(x.dtype)
    expected = [np.sort(x), swapped, np.maximum.accumulate(x, 1) - x.min(1, keepdims=True), truncated]
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(best, np.argsort(-x)[:, :8])


@zl.kernel
def product_up_to(a, b, ends):
    out = zl.empty((len(a), b.shape[1]), zl.int32)
    for r, c in zl.grid(out.shape, tile=64):
        acc = zl.zeros((r, c), zl.int32)
        for k in zl.tiles(len(b), tile=128):
            if k.start >= ends[0]:
                break
            acc += a[r, k] @ b[k, c]
        out[r, c] = acc
    return out


@everywhere()
def test_a_product_of_int8_is_exact_and_can_end_early(place):
    a, b = (np.random.default_rng(0).integers(100, 128, shape, np.int8) for shape in [(70, 2048), (2048, 80)])
    expected = a[:, :1664].astype(np.int64) @ b[:1664]
    np.testing.assert_array_equal(place.call(product_up_to, a, b, np.int32([1600])), expected)


@zl.kernel
def extremes_and_positives(x, ids):
    high, low = zl.full(7, -np.inf), zl.full(7, 2**50, zl.int64)
    kept, count = zl.zeros(x.shape), zl.zeros((), zl.int32)
    for r in zl.grid(len(x), tile=128):
        zl.atomic_max(high[ids[r]], x[r])
        zl.atomic_min(low[ids[r]], r.indices)
        is_kept = x[r] > 0
        first = zl.atomic_add(count, is_kept.sum())
        kept[zl.where(is_kept, first + is_kept.cumsum() - 1, -1)] = x[r]
    return high, low, kept, count


@everywhere(kinds=(Torch,))
def test_atomics_keep_extremes_and_reserve_slots(place):
    (x,), ids = normal((50_000,), dtype=np.float32, mean=-1), np.random.default_rng(0).integers(0, 7, 50_000)
    high, low, kept, count = place.call(extremes_and_positives, x, ids)
    assert high.tolist() == [x[ids == i].max() for i in range(7)]
    assert low.tolist() == [np.argmax(ids == i) for i in range(7)]
    np.testing.assert_array_equal(np.sort(kept[:count]), np.sort(x[x > 0]))
