"""Joins, gathers, scans, sorting, random numbers, constants, and products of other dtypes."""

import math

import ml_dtypes
import numpy as np
import pytest
from emulator import on_emulator
from tile_reference import check, data, refused, small_integers

import zellige as zl


@zl.kernel
def on_a_short_tile(x, *, function):
    out = zl.zeros((24, 24), zl.float64)
    for rows, cols in zl.grid(x.shape, tile=(7, 11)):
        result = function(x[rows, cols])
        out[(*map(slice, result.sides), 0, 0)[:2]] = result
    return out


def recur(a, b):
    return a[0] * b[0], a[1] * b[0] + b[1]


def recurrence(decay, x):
    h = np.zeros_like(x)
    for t in range(len(x)):
        h[t] = decay[t] * h[t - 1] + x[t]
    return h


def places(t):
    return abs(t * 7).astype(np.int32) % 5


# Each with what it means on the array that the tile holds.
CASES = {
    "concatenate rows": (lambda t: zl.concatenate([t, t + 1, t[:2]]), lambda t: np.concatenate([t, t + 1, t[:2]])),
    "concatenate columns": (lambda t: zl.concatenate([t + 1, t], 1).min(1), lambda t: t.min(1)),
    "concatenate vectors": (
        lambda t: zl.concatenate([t.sum(0), t.sum(1), zl.arange(2)]),
        lambda t: np.concatenate([t.sum(0), t.sum(1), [0, 1]]),
    ),
    "interleave": (lambda t: zl.interleave([t, -t]) + 1, lambda t: np.stack([t, -t], 2).reshape(5, -1) + 1),
    "interleave rows": (
        lambda t: zl.interleave([t, t * 2, t], 0),
        lambda t: np.stack([t, t * 2, t], 1).reshape(15, -1),
    ),
    "gather rows": (lambda t: t[zl.arange(3) * 2], lambda t: t[[0, 2, 4]]),
    "gather columns": (lambda t: (t + 1)[1:, zl.arange(4) * 3], lambda t: np.pad(t + 1, (0, 1))[1:5, [0, 3, 6, 9]]),
    "gather from a vector": (lambda t: t[0][places(t)], lambda t: t[0][places(t)]),
    "take along rows": (lambda t: zl.take_along_axis(t, places(t), 0), lambda t: np.take_along_axis(t, places(t), 0)),
    "take along columns": (lambda t: zl.take_along_axis(t, places(t)), lambda t: np.take_along_axis(t, places(t), 1)),
    "scan": (lambda t: zl.associative_scan(zl.minimum, t, 1), lambda t: np.minimum.accumulate(t, 1)),
    "recurrence": (lambda t: zl.associative_scan(recur, (t / 9, t))[1], lambda t: recurrence(t / 9, t)),
    "recurrence backwards": (
        lambda t: zl.associative_scan(recur, (t / 9, t), reverse=True)[1],
        lambda t: recurrence(t[::-1] / 9, t[::-1])[::-1],
    ),
    "reduce in order": (lambda t: zl.reduce(recur, (t / 9, t), 1)[1], lambda t: recurrence(t.T / 9, t.T)[-1]),
    "reduce a vector": (lambda t: zl.reduce(lambda a, b: a * b, t[:, 0]), lambda t: t[:, 0].prod()),
    "sort": (zl.sort, np.sort),
    "sort rows": (lambda t: zl.sort(-t, 0, descending=True), lambda t: -np.sort(t, 0)),
    "argsort with ties": (lambda t: zl.argsort(zl.floor(t)), lambda t: np.argsort(np.floor(t), stable=True)),
    "top_k": (lambda t: zl.top_k(-t, 3)[0], lambda t: -np.sort(t)[:, :3]),
    "top_k of too few": (lambda t: zl.top_k(t[:, 1], 6)[1] + 1, lambda t: np.argsort(-t[:, 1]) + 1),
    "float64 product": (lambda t: (t + 1).astype(zl.float64) @ t.T, lambda t: (t + 1) @ t.T),
}


@pytest.mark.parametrize("name", CASES)
def test_an_algorithm_on_a_short_tile(name):
    function, reference = CASES[name]
    x, expected = data(5, 9), np.zeros((24, 24))
    result = np.asarray(reference(x))
    expected[(*map(slice, result.shape), 0, 0)[:2]] = result
    check(on_a_short_tile, (x,), expected, function=function)


def test_they_leave_out_both_ends_of_a_slice():
    @zl.kernel
    def windows(x):
        out = zl.empty((4, len(x)))
        for i in zl.grid(len(x), tile=None):
            part = x[i - 3 : i + 4]
            out[0, i] = zl.sort(part)[part.shape[0] // 2]
            out[1, i] = zl.reduce(zl.minimum, part)
            out[2, i] = zl.associative_scan(zl.minimum, part).max()
            out[3, i] = zl.concatenate([part, part + 1]).mean()
        return out

    x = data(9)
    parts = [x[max(i - 3, 0) : i + 4] for i in range(9)]
    check(windows, (x,), np.transpose([[np.sort(p)[len(p) // 2], p.min(), p[0], p.mean() + 0.5] for p in parts]))


def test_what_is_sorted_or_scanned_lines_up_with_its_slice():
    @zl.kernel
    def blocks(x):
        out = zl.empty((7, len(x)))
        for i in zl.grid(3, tile=None):
            s = 8 * i - 3
            part = x[s : s + 8]
            out[0, s : s + 8] = zl.sort(part)
            out[1, s : s + 8] = zl.take_along_axis(part, zl.argsort(part))
            out[2, s + zl.arange(8)] = zl.sort(part) - part
            out[3, s : s + 8] = zl.sort(part).cumsum()
            out[4, s : s + 8] = zl.associative_scan(zl.minimum, part)
            out[5, s : s + 8] = zl.associative_scan(zl.minimum, part, reverse=True)
            out[6, s : s + 8] = zl.sort(part * zl.full((2, 8), 1.0)).max(axis=0)
        return out

    def expected(p):
        least = np.minimum.accumulate
        return [np.sort(p), np.sort(p), np.sort(p) - p, np.sort(p).cumsum(), least(p), least(p[::-1])[::-1], np.sort(p)]

    x = data(19)
    check(blocks, (x,), np.hstack([expected(part) for part in np.split(x, [5, 13])]))


def test_places_in_a_sorted_slice_count_from_its_first_element():
    @zl.kernel
    def windows(x):
        out = zl.empty((5, len(x)))
        for i in zl.grid(len(x), tile=None):
            part = x[i - 3 : i + 4]
            ordered, (values, places) = zl.sort(part), zl.top_k(part, 2)
            out[0, i], out[1, i], out[2, i] = (ordered * 2)[:2].sum(), values[1], part[places[0]]
            out[3, i], out[4, i] = ordered[ordered.argmax()], ordered[zl.argsort(ordered)[1]]
        return out

    x = data(9)
    parts = [np.sort(x[max(i - 3, 0) : i + 4]) for i in range(9)]
    check(windows, (x,), np.transpose([[2 * p[:2].sum(), p[-2], p[-1], p[-1], p[1]] for p in parts]))

    @refused("cannot index a sorted slice")
    def gathers(x):
        for i in zl.grid(3, tile=None):
            zl.sort(x[i - 3 : i + 4, 0])[zl.arange(2)]  # here


def test_blocks_that_cross_an_edge_are_sorted_through_ranges():
    @zl.kernel
    def blocks(x):
        out = zl.empty(x.shape)
        for i in zl.grid(3, tile=None):
            for r in zl.tiles(zl.maximum(8 * i - 4, 0), zl.minimum(8 * i + 4, len(x)), tile=8):
                out[r] = zl.sort(x[r])
        return out

    x = data(19)
    check(blocks, (x,), np.concatenate([np.sort(part) for part in np.split(x, [4, 12])]))


@pytest.mark.parametrize(("length", "dtype"), [(1, np.int8), (2, bool), (37, ml_dtypes.bfloat16), (300, np.float32)])
def test_sorting_is_stable_and_takes_nan_as_the_greatest(length, dtype):
    @zl.kernel
    def order(x):
        out = zl.empty((2, len(x)), zl.int32)
        for _ in zl.grid(1):
            out[0, :], out[1, :] = zl.argsort(x[:]), zl.argsort(x[:], descending=True)
        return out

    x = small_integers(length)
    x[3::7], x[4::9] = np.nan, np.inf
    ranks = np.nan_to_num(x.astype(dtype).astype(np.float32), nan=99, posinf=98)
    check(order, (x.astype(dtype),), [np.argsort(ranks, stable=True), np.argsort(-ranks, stable=True)], 0)


def test_rotary_embeddings_in_both_layouts():
    @zl.kernel
    def rotate(x, angles):
        out = zl.empty((2, *x.shape))
        for r in zl.grid(len(x), tile=4):
            tile, cos, sin = x[r, :], zl.cos(angles[r, :]), zl.sin(angles[r, :])
            a, b = tile[:, ::2], tile[:, 1::2]
            out[0, r, :] = zl.interleave([a * cos - b * sin, a * sin + b * cos])
            a, b = zl.split(tile, 2, axis=1)
            out[1, r, :] = zl.concatenate([a * cos - b * sin, a * sin + b * cos], axis=1)
        return out

    x, angles = data(6, 10), data(6, 5)
    pairs, halves = ((a + 1j * b) * np.exp(1j * angles) for a, b in [(x[:, ::2], x[:, 1::2]), (x[:, :5], x[:, 5:])])
    check(rotate, (x, angles), [pairs.view(np.float32), np.hstack([halves.real, halves.imag])])


@zl.kernel
def matmul(a, b, *, step):
    out = zl.empty((len(a), b.shape[1]), zl.float64 if a.dtype == zl.float64 else zl.int64)
    for r, c in zl.grid(out.shape, tile=16):
        acc = 0
        for k in zl.tiles(len(b), tile=step):
            acc += a[r, k] @ b[k, c]
        out[r, c] = acc
    return out


@pytest.mark.parametrize(
    ("dtype", "step", "uses_dot"),
    [(np.int8, 1024, True), (np.int8, 2048, False), (np.uint8, 256, True), (np.int64, 64, False)],
)
def test_products_of_integers_are_exact(dtype, step, uses_dot):
    top = min(np.iinfo(dtype).max, 2**20)
    a, b = (
        np.random.default_rng(0).integers(top - 2, top + 1, shape).astype(dtype) for shape in [(3, 2100), (2100, 18)]
    )
    np.testing.assert_array_equal(matmul(a, b, step=step), a.astype(np.int64) @ b)
    assert (" dot " in matmul.ir(a, b, step=step)) == uses_dot


def test_a_product_of_float64_is_float64():
    a, b = data(19, 21, dtype=np.float64), data(21, 5, dtype=np.float64)
    check(matmul, (a, b), a @ b, 1e-15, step=8)


@zl.kernel
def reinterpret(x, *, dtype):
    out = zl.empty(x.shape, dtype)
    for r in zl.grid(len(x), tile=256):
        out[r] = x[r].view(dtype)
    return out


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_bit_cast_keeps_every_bit_of_a_number(dtype):
    size = np.dtype(dtype).itemsize
    bits = np.arange(2**16, dtype=np.uint16)
    bits = (bits if size == 2 else np.random.default_rng(0).permutation(bits)).view(f"i{size}")
    bits[:2] = 0, 1
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(bits.view(dtype))
        for run in (reinterpret, reinterpret.interpret):
            floats, back = run(bits, dtype=dtype), run(bits.view(dtype), dtype=bits.dtype)
            for result in (floats.view(bits.dtype), back):
                np.testing.assert_array_equal(result[~is_nan], bits[~is_nan])
                assert np.isnan(result.view(dtype)[is_nan]).all()


def test_a_small_int64_is_not_narrowed_before_its_bit_cast():
    @zl.kernel
    def tiny():
        out = zl.empty(4, zl.float64)
        for r in zl.grid(4, tile=4):
            out[r] = r.indices.view(zl.float64)
        return out

    assert tiny().tolist() == np.arange(4).view(np.float64).tolist()


def mixed(x):
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        x = (x ^ x >> shift) * factor % 2**64
    return x ^ x >> 31


@zl.kernel
def draw(seed, m, n, *, tile):
    bits, uniform, normal = zl.empty(n, zl.uint32), zl.empty((m, n)), zl.empty((m, n))
    for r, c in zl.grid(m, n, tile=tile):
        bits[c] = zl.random_bits(seed, c.indices)
        uniform[r, c] = zl.random_uniform(seed, r.indices[:, None], c.indices)
        normal[r, c] = zl.random_normal(seed, r.indices[:, None], c.indices)
    return bits, uniform, normal


def test_random_numbers_depend_only_on_the_seed_and_the_counters():
    bits, uniform, normal = draw(0, 200, 300, tile=32)
    assert bits[0] == 0xE220A8397B1DCDAF >> 32  # SplitMix64's published first output
    assert draw(5, 1, 9, tile=32)[0].tolist() == [
        mixed((mixed(5) + i * 0x9E3779B97F4A7C15) % 2**64) >> 32 for i in range(1, 10)
    ]
    np.testing.assert_array_equal(draw.interpret(0, 9, 11, tile=5)[1], uniform[:9, :11])
    # Kolmogorov's test at a level of about 1e-3, and no correlation between neighbours.
    for x, cdf in [(uniform, lambda x: x), (normal, lambda x: (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2)]:
        assert abs(cdf(np.sort(x, None)) - np.arange(x.size) / x.size).max() < 2 / x.size**0.5
        for a, b in [(x[1:], x[:-1]), (x[:, 1:], x[:, :-1]), (x[:, :200], np.roll(x[:, :200].T, 1, 0))]:
            assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02


def test_the_kinds_of_random_numbers_are_independent():
    @zl.kernel
    def kinds(n):
        out = zl.empty((3, n))
        for r in zl.grid(n):
            out[0, r], out[1, r] = zl.random_bits(3, r.indices), zl.random_uniform(3, r.indices)
            out[2, r] = zl.random_normal(3, r.indices) ** 2
        return out

    assert abs(np.corrcoef(kinds(40000)) - np.eye(3)).max() < 0.02


def test_a_constant_table():
    levels = np.linspace(-1, 1, 16) ** 3

    @zl.kernel
    def decode(codes):
        table, signs = zl.constant(levels), zl.constant(np.int8([[1, -1], [2, 3]]).T)
        out = zl.empty(codes.shape, zl.float64)
        for r in zl.grid(len(codes), tile=8):
            out[r] = table[codes[r] & 15] * signs[1, 0]
        return out

    codes = np.arange(21, dtype=np.uint8) * 11
    check(decode, (codes,), -levels[codes & 15], 0)
    levels *= 2
    check(decode, (codes,), -levels[codes & 15], 0)


@zl.kernel
def on_rows(x, *, function):
    for rows in zl.grid(len(x), tile=4):
        function(x[rows, :])


def test_mistakes_are_named():
    @refused("at most 4096 elements, not 5000")
    def large(x):
        zl.constant(np.zeros(5000))  # here

    faults = {
        "up to 4 positions cannot be split": lambda t: zl.split(t, 2),
        "6 and 4 positions across the axis": lambda t: zl.concatenate([t, t.T]),
        "takes tiles of one rank": lambda t: zl.interleave([t, t[0]]),
        "a k from 1 to 6, not 7": lambda t: zl.top_k(t, 7),
        "takes float32, but gives bool": lambda t: zl.reduce(lambda a, b: a < b, t),
        "elements of 2 parts, but gives 1": lambda t: zl.associative_scan(lambda a, b: a[0], (t, t)),
        "one size, .* unlike float32 and int16": lambda t: t.view(zl.int16),
        "has no axis 2": lambda t: zl.sort(t, 2),
        "a counter must be an integer": lambda t: zl.random_uniform(0, t),
    }
    for message, fault in faults.items():
        with pytest.raises(zl.CompileError, match=f"(?s){message}.*line {fault.__code__.co_firstlineno}\n"):
            on_rows(data(10, 6), function=fault)


def run_algorithms():
    for name in (
        "concatenate rows",
        "interleave",
        "recurrence backwards",
        "reduce in order",
        "top_k",
        "float64 product",
    ):
        test_an_algorithm_on_a_short_tile(name)
    test_products_of_integers_are_exact(np.uint8, 256, True)
    test_a_constant_table()
    for dtype in (np.float16, np.float64):
        test_a_bit_cast_keeps_every_bit_of_a_number(dtype)
    np.testing.assert_array_equal(draw(3, 9, 11, tile=8)[1], draw.interpret(3, 9, 11, tile=8)[1])


def test_the_algorithms_hold_on_the_emulator():
    on_emulator(run_algorithms)
