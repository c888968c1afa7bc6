"""Slices, joins and gathers of tiles stay in registers, and the natural spellings that lead to them take fast paths."""

import re

import numpy as np
import pytest
from emulator import on_emulator
from tile_reference import check, data, small_integers

import zellige as zl


@zl.kernel
def rearranged(x, *, function):
    for rows in zl.grid(len(x), tile=16):
        x[rows, :] = function(x[rows, :])
    return x


def swap_neighbours(t):
    return t[:, zl.arange(t.shape[1]) ^ 1]


def swap_halves(t):
    return zl.concatenate(zl.split(t, 2, axis=1)[::-1], axis=1)


def riffle(t):
    return zl.interleave(zl.split(t, 2, axis=1))


def look_up(t):
    return zl.take_along_axis(t[:, :16], t.astype(zl.int32) + 4)


# Each with its meaning, and the paths that it takes on AVX-512 and on a GPU.
CASES = {
    swap_neighbours: (
        lambda x: x[:, np.arange(x.shape[1]) ^ 1],
        "shuffle instructions, in the loop that uses it",
        "moves within each thread",
    ),
    swap_halves: (lambda x: np.roll(x, x.shape[1] // 2, 1), "shuffle instructions", "moves within each thread"),
    riffle: (lambda x: np.stack(np.split(x, 2, 1), 2).reshape(x.shape), "shuffle instructions", "warp shuffles"),
    look_up: (lambda x: np.take_along_axis(x, x.astype(int) + 4, 1), "permute instructions", "warp shuffles"),
}


def check_cases(widths=(128, 38)):
    for function, (meaning, *_) in CASES.items():
        for width in widths:
            x = small_integers(21, width)
            np.testing.assert_array_equal(rearranged(x.copy(), function=function), meaning(x))


def test_rearranged_tiles_are_right_on_both_back_ends():
    check_cases()
    on_emulator(check_cases, [128])


@pytest.mark.parametrize("function", CASES)
def test_rearranged_tiles_stay_in_registers(function):
    for target, path in zip(("avx512", "sm_90a"), CASES[function][1:], strict=True):
        explanation = rearranged.explain(data(64, 128), function=function, target=target)
        assert path in explanation
        assert "scratch" not in explanation
        assert "through shared memory" not in explanation


@zl.kernel
def take_from_row(x, places, n):
    out = zl.empty(places.shape, x.dtype)
    for _ in zl.grid(1):
        out[:] = x[:][places[:]]
    for _ in zl.grid(1):  # with a value that the host works out after the first grid
        out[:] += 3 * n
    return out


def check_long_gathers():
    for size in (2000, 70_000):  # the second is too long for shared memory
        x, places = data(size), np.random.default_rng(0).integers(-9, size + 9, 500)
        np.testing.assert_array_equal(take_from_row(x, places, 5), np.pad(x, (0, 18))[places] + 15)


def test_a_gpu_takes_far_elements_through_shared_memory_or_scratch():
    places = np.zeros(500, int)
    assert "through shared memory, because" in take_from_row.explain(data(2000), places, 5, target="sm_90a")
    assert "in global memory" in take_from_row.explain(data(70_000), places, 5, target="sm_90a")
    check_long_gathers()
    on_emulator(check_long_gathers)


@zl.kernel
def rope_in_place(x, cos, sin):
    for head, r in zl.grid(x.shape[:2], tile=(None, 8)):
        a, b, c, s = x[head, r, 0::2], x[head, r, 1::2], cos[r, :], sin[r, :]
        x[head, r, 0::2] = a * c - b * s
        x[head, r, 1::2] = a * s + b * c
    return x


@pytest.mark.parametrize("width", [128, 46])
def test_steps_that_cover_a_row_are_one_access(width):
    x, angles = data(2, 19, width), data(19, width // 2)
    expected = (x.astype(float).view(complex) * np.exp(1j * angles.astype(float))).view(float)
    arguments = x, np.cos(angles), np.sin(angles)
    for target in ("avx2", "sm_90a"):
        explanation = rope_in_place.explain(*arguments, target=target)
        assert (explanation.count("load"), explanation.count("store")) == (3, 1)
    np.testing.assert_allclose(rope_in_place(*arguments), expected, atol=1e-5)


def by_index(w, k, n):
    return (w[k.indices // 2, n] >> k.indices[:, None] % 2 * 4) & 15


def by_interleaving(w, k, n):
    start = k.start // 2
    packed = w[start : start + 64, n]
    return zl.interleave([packed & 15, packed >> 4], axis=0)


@zl.kernel
def int4_linear(x, w, scales, *, unpack):
    out = zl.empty(w.shape[1])
    for n in zl.grid(w.shape[1], tile=32):
        total = zl.zeros(n)
        for k in zl.tiles(len(x), tile=128):
            total += x[k] @ ((unpack(w, k, n).astype(zl.float32) - 8) * scales[k.indices // 32, n])
        out[n] = total
    return out


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("unpack", [by_index, by_interleaving])
def test_packed_weights_are_unpacked_in_the_loop_that_multiplies_them(unpack, order):
    w = np.random.default_rng(0).integers(0, 16, (300, 45), np.uint8)
    x, scales = data(300), data(10, 45)
    arguments = x, np.asarray(w[0::2] | w[1::2] << 4, order=order), np.asarray(scales, order=order)
    check(int4_linear, arguments, x @ ((w - 8.0) * scales.repeat(32, 0)[:300]), unpack=unpack)
    explanation = int4_linear.explain(*arguments, unpack=unpack, target="avx2")
    assert "dot with a vector, at depth 64" in explanation
    assert "gather" not in explanation


@zl.kernel
def int8_linear(x, w, scales):
    out = zl.empty(len(w))
    for n in zl.grid(len(w), tile=16):
        total = zl.zeros(n)
        for k in zl.tiles(len(x), tile=128):
            total += x[k] @ (w[n, k].astype(zl.float32) * scales[n][:, None] + 1).T
        out[n] = total
    return out


def test_transposed_weights_are_scaled_in_the_loop_that_multiplies_them():
    x, w, scales = data(300), small_integers(45, 300, dtype=np.int8), data(45)
    check(int8_linear, (x, w, scales), (w * scales[:, None].astype(float) + 1) @ x)
    arena = re.search(r"needs (\d+) bytes of arena", int8_linear.explain(x, w, scales))
    assert int(arena[1]) < 16 * 128 * 4  # so no tile of weights is kept as float32


@zl.kernel
def stored_to_a_slice(x, starts, *, make, size, store):
    out = zl.full((1, len(x)), -1.0)
    for _ in zl.grid(1):
        start = starts[0]
        store(out, slice(start, start + size), make(x, start))
    return out


def by_a_block(out, part, tile):
    out[0, part] = tile


def by_a_scatter(out, part, tile):
    out[zl.arange(1), part] = tile


def by_planes(out, part, tile):
    out.at[:, None][:, :, part] = tile


# Each with its length, and what it means on the part of x[start : start + 8] that exists.
MADE = {
    "concatenate": (lambda x, s: zl.concatenate([x[s : s + 4], x[s + 4 : s + 8]]) * 2, 8, lambda part: part * 2),
    "top_k of all": (lambda x, s: zl.top_k(x[s : s + 8], 8)[0], 8, lambda part: np.sort(part)[::-1]),
    "top_k of some": (lambda x, s: zl.top_k(x[s : s + 8], 5)[0], 5, lambda part: np.sort(part)[::-1]),
}


@pytest.mark.parametrize("store", [by_a_block, by_a_scatter, by_planes])
@pytest.mark.parametrize("name", MADE)
def test_a_new_tile_fills_the_part_of_a_slice_that_exists(name, store):
    make, size, meaning = MADE[name]
    x = data(12)
    for start in (-9, -6, -3, 0, 2, 9):
        expected = np.full((1, 12), -1.0)
        target = expected[0, max(start, 0) : max(start + size, 0)]
        target[:] = meaning(x[max(start, 0) : max(start + 8, 0)])[: len(target)]
        check(stored_to_a_slice, (x, np.array([start])), expected, make=make, size=size, store=store)


def test_a_whole_concatenation_lines_up_with_a_slice_as_any_tile_does():
    def counting(x, start):
        return zl.concatenate([zl.arange(3), zl.arange(3, 8)])

    check(stored_to_a_slice, (data(6), np.array([-3])), [[3, 4, 5, 6, 7, -1]], make=counting, size=8, store=by_a_block)
