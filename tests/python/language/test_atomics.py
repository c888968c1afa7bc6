"""Atomic extremes, and an atomic's old value."""

import jax
import ml_dtypes
import numpy as np
import pytest
from emulator import on_emulator
from tile_reference import check, data, refused, small_integers

import zellige as zl


@zl.kernel
def extremes(x, ids, high, low):
    for r, c in zl.grid(x.shape, tile=(8, 16)):
        zl.atomic_max(high[ids[r], c], x[r, c])
        zl.atomic_min(low[0, c], x[r, c].min(0))
        zl.atomic_min(low.reshape(-1).at[::-1][0], x[r, c].min())
        zl.atomic_max(low[1, :4], x[r.start, c.start : c.start + 4])


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int64])
def test_extremes_of_either_sign(dtype):
    x, ids = (data(300, 18, mean=-3) * 100).astype(dtype), np.arange(300) % 5
    if dtype == np.float32:
        x[8, 2] = np.nan
    for run in (extremes, extremes.interpret):
        high, low = np.full((4, 18), -9999, dtype), np.repeat(dtype([[9999], [-9999], [9999]]), 18, 1)
        run(x, ids, high, low)
        np.testing.assert_array_equal(high, [x[i::5].max(0) for i in range(4)])
        np.testing.assert_array_equal(low[0], x.min(0))
        np.testing.assert_array_equal(low[1, :4], np.maximum(x[::8, :4].max(0), [*x[::8, 16:].max(0), -9999, -9999]))
        np.testing.assert_array_equal(low[2, -1], x.min())


@zl.kernel
def positives(x, *, tile):
    kept, count = zl.zeros(x.shape), zl.zeros((), zl.int64)
    for r in zl.grid(len(x), tile=tile):
        if tile is None:
            if x[r] > 0:
                kept[zl.atomic_add(count, 1)] = x[r]
        else:
            is_kept = x[r] > 0
            kept[zl.where(is_kept, zl.atomic_add(count, is_kept.sum()) + is_kept.cumsum() - 1, -1)] = x[r]
    return kept, count


@pytest.mark.parametrize("tile", [None, 64])
def test_the_old_value_reserves_slots(tile):
    x = data(3000, mean=0)
    for run in (positives, positives.interpret):
        kept, count = run(x, tile=tile)
        np.testing.assert_array_equal(np.sort(kept[:count]), np.sort(x[x > 0]))


@zl.kernel
def in_order(x):
    cell, out = zl.full((2, 2), 5.0), zl.empty(7)
    for _ in zl.grid(1):
        before = cell[0, zl.arange(2)] + 1
        out[0] = zl.atomic_add(cell[0, 0], x[0])
        zl.atomic_add(cell[0, :], 10)
        out[1] = zl.atomic_max(cell[0, 0], 100)
        out[2] = zl.atomic_min(cell.T.reshape(-1)[0], 3) + zl.atomic_add(
            cell.T.reshape(-1)[x[0].astype(zl.int32) + 9], 1
        )
        out[3:5], out[5:] = before, cell[0, :]
    return out


def test_a_step_sees_its_atomics_in_order():
    check(in_order, (np.float32([2]),), [5, 17, 100, 6, 6, 3, 15], 0)


def test_an_old_value_under_vmap():
    assert jax.vmap(in_order)(jax.numpy.float32([[2], [4]]))[:, 1].tolist() == [17, 19]


@zl.kernel
def from_a_queue(a, b):
    out, taken = zl.empty((len(a), 64)), zl.zeros((), zl.int32)
    for _ in zl.grid(3, tile=None):
        while (start := 64 * zl.atomic_add(taken, 1)) < len(a):
            acc = zl.zeros((64, 64))
            for k in zl.tiles(len(b), tile=64):
                acc += a[start : start + 64, k] @ b[k, :]
            out[start : start + 64, :] = acc
    return out


def test_products_that_are_drawn_from_a_queue():
    a, b = small_integers(300, 128), small_integers(128, 64)
    check(from_a_queue, [x.astype(ml_dtypes.bfloat16) for x in (a, b)], a @ b, 0)


def test_a_gpus_explanation_lists_gathers_and_atomics():
    text = positives.explain(data(9), tile=64, target="sm_90a")
    assert "an atomic sum for each element, whose old value is waited for" in text
    assert "scatter of" in text
    text = extremes.explain(data(9, 18), np.arange(9), data(4, 18), data(3, 18), target="sm_90a")
    assert "an atomic max for each element, by compare and swap" in text
    assert "waited for" not in text
    assert "= gather float32[1x2]" in in_order.explain(data(1), target="sm_80")


def test_scratch_takes_only_additions():
    @refused("own scratch takes no atomic but a plain addition")
    def faulty(x):
        for _ in zl.grid(1):
            zl.atomic_max(zl.scratch(4)[0], 1)  # here


def run_atomics():
    for dtype in (np.float32, np.int64):
        test_extremes_of_either_sign(dtype)
    for tile in (None, 64):
        test_the_old_value_reserves_slots(tile)
    test_a_step_sees_its_atomics_in_order()
    test_products_that_are_drawn_from_a_queue()


def test_the_atomics_hold_on_the_emulator():
    on_emulator(run_atomics)
