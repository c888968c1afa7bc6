"""Views, against NumPy on the interpreter, the CPU and the GPU emulator. ZELLIGE_RANDOM_COUNT sets the seeds' count."""

import itertools
import math
import os
import re

import ml_dtypes
import numpy as np
import pytest
from emulator import on_emulator
from numpy.testing import assert_allclose, assert_array_equal
from view_stacks import random_stack

import zellige as zl

SEEDS = range(int(os.environ.get("ZELLIGE_RANDOM_COUNT", "16")))
SHAPES = [(4, 6, 8), (16, 16), (2, 3, 4, 16), (12, 32), (192,), (5, 7, 3), (2, 2, 8, 8)]


@zl.function
def copy(source, target, tile, adds=False):
    """In tiles of the last two axes, or by elements if there is no `tile`."""
    if source.ndim > 2:
        for i in range(source.shape[0] + zl.zeros((), zl.int64)):
            copy(source.at[i], target.at[i], tile, adds)
    elif source.ndim == 1:
        copy(source.at[None], target.at[None], tile, adds)
    else:
        for rows in zl.tiles(source.shape[0], tile=(tile or (4, 8))[0]):
            for cols in zl.tiles(source.shape[1], tile=(tile or (4, 8))[1]):
                key = (rows, cols) if tile else (rows.indices[:, None], cols.indices)
                if adds:
                    zl.atomic_add(target[key], source[key])
                else:
                    target[key] = source[key]


def laid_out(random, values):
    """The same values, dense or with any order of axes, steps and gaps."""
    if random.random() < 0.5:
        return values.copy()
    order, steps = random.permutation(values.ndim), random.choice([1, 1, 2, -1], values.ndim)
    memory = np.zeros([values.shape[axis] * abs(steps[axis]) for axis in order], values.dtype)
    array = memory.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    array[...] = values
    return array


def check_random_stacks(seed, interprets=False):
    """One kernel reads an argument, writes one, and passes data through both kinds of scratch, by different stacks."""
    random = np.random.default_rng(seed)
    shape = SHAPES[seed % len(SHAPES)]
    dtype = np.dtype([np.float32, np.int32, np.int16, np.float32, np.float64][seed % 5])
    tile = [(4, 8), (2, 4), (8, 16), None, (3, 5), (1, 8)][random.integers(6)]
    is_inside, pins = random.random(2) < [0.7, 0.5]
    adds = dtype.itemsize == 4 and random.random() < 0.4
    read, write, fill, drain = (random_stack(random, shape, dtype.itemsize, is_inside) for _ in range(4))

    places = np.arange(math.prod(shape)).reshape(shape)
    x = laid_out(random, (places + 1).astype(dtype))
    data = [1000 + np.arange(2 * n.size).reshape(2, *n.shape) for n in (s.in_numpy(places, 0) for s in (write, fill))]
    written, filling = (each.astype(dtype) for each in data)
    y = laid_out(random, np.full((2, *shape), 7, dtype))

    @zl.kernel
    def kernel(x, y, written, filling):
        zl.static(x.shape if pins else ())
        seen = zl.zeros((2, *read.in_numpy(places, 0).shape), dtype)
        drained = zl.zeros((2, 2, *drain.in_numpy(places, 0).shape), dtype)
        between = zl.zeros((2, *x.shape), dtype)
        outside = None if is_inside else read.in_kernel(x, 0)
        for i in zl.grid(2, tile=None):
            copy(read.in_kernel(x, i) if is_inside else outside, seen.at[i], tile)
            copy(written.at[i], write.in_kernel(y.at[i], i), tile, adds)
            own = zl.scratch(shape, dtype)
            copy(between.at[i], own, (8, 8))
            copy(filling.at[i], fill.in_kernel(own, i), tile)
            copy(drain.in_kernel(own, i), drained.at[0, i], tile)
        for i in zl.grid(2, tile=None):
            copy(filling.at[i], fill.in_kernel(between.at[i], i), tile)
            copy(drain.in_kernel(between.at[i], i), drained.at[1, i], tile)
        return seen, drained

    seen, drained = (kernel.interpret if interprets else kernel)(x, y, written, filling)
    for i in range(2):
        assert_array_equal(seen[i], read.in_numpy(x, i), f"seed {seed}: {read}")
        expected = np.full(places.size, 7, dtype)
        expected[write.in_numpy(places, i)] = written[i] + 7 * adds
        assert_array_equal(y[i], expected.reshape(shape), f"seed {seed}: {write}")
        buffer = np.zeros(places.size, dtype)
        buffer[fill.in_numpy(places, i)] = filling[i]
        for kind in range(2):
            assert_array_equal(drained[kind, i], buffer[drain.in_numpy(places, i)], f"seed {seed}: {fill}, {drain}")


def check_seeds(seeds):
    for seed in seeds:
        check_random_stacks(seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_stacks_match_numpy(seed):
    check_random_stacks(seed, interprets=True)
    check_random_stacks(seed)


def test_random_stacks_match_numpy_on_the_emulator():
    on_emulator(check_seeds, SEEDS[: len(SEEDS) // 4])


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_one_trace_slices_every_size_as_numpy_does(step):
    @zl.kernel
    def take(x, start, stop):
        part = x.at[start:stop:step]
        out = zl.empty(part.shape, x.dtype)
        for run in zl.grid(part.shape[0], tile=4):
            out[run] = part[run]
        return out

    for size in (0, 1, 6):
        x = np.arange(1, size + 1, dtype=np.int32)
        for start, stop in itertools.product(range(-8, 9, 2), range(-7, 9, 3)):
            assert_array_equal(take(x, start, stop), x[start:stop:step])


def test_a_view_of_a_short_range_is_short():
    @zl.kernel
    def means(x):
        out = zl.empty((3, 4, 6), x.dtype)
        for rows in zl.grid(x.shape[0], tile=8):
            block = rows.start // 8
            out[block, 0] = x.at[rows].T[:, :].mean(axis=1)
            out[block, 1] = x.at[rows.start : rows.start + 8][:, :].mean(axis=0)
            out[block, 2, :3] = x.at[rows.start : rows.stop].reshape(rows, 2, 3)[:, 0, :].mean(axis=0)
            out[block, 2, 3:] = x.at[rows].reshape(rows, 2, 3)[:, 1, :].mean(axis=0)
            out[block, 3] = x.at[rows].at[2:].tile(2, 6).at[1:].reshape(4, 6)[:, :].sum(axis=0)
        return out

    x = np.random.default_rng(0).normal(10, 1, (22, 6)).astype(np.float32)
    expected = [[*[block.mean(0)] * 3, block[4:].sum(0)] for block in np.split(x, [8, 16])]
    assert_allclose(means(x), expected, rtol=1e-6)
    assert_allclose(means.interpret(x), expected, rtol=1e-6)


def test_a_start_from_memory_reaches_nothing_outside():
    @zl.kernel
    def move(x, y, starts):
        for i in zl.grid(starts.shape[0], tile=None):
            start = starts[i]
            y.at[i, 2:6].at[start : start + 3][0:4] = x.at[1:7].at[start : start + 6 : 2][0:4] + 100

    starts = np.array([0, 2, -1, -3, 4, 2**63 - 2, -(2**63), 2**32])
    expected = np.zeros((8, 8), np.int32)
    expected[:3, 2:6] = [[102, 104, 106, 0], [0, 0, 104, 106], [103, 105, 0, 0]]
    for run in (move, move.interpret):
        y = np.zeros((8, 8), np.int32)
        run(np.arange(1, 9, dtype=np.int32), y, starts)
        assert_array_equal(y, expected)


@zl.kernel
def heads_apart(x, w):
    """`x` is [batch, length, width]. Every other row times `w`, with the result's columns as heads of 64."""
    rows_of_x = x.reshape(-1, x.shape[2]).at[::2]
    out = zl.empty((w.shape[0] // 64, rows_of_x.shape[0], 64), zl.float32)
    for rows, head in zl.grid(rows_of_x.shape[0], out.shape[0], tile=(64, None)):
        total = zl.zeros((rows, 64))
        for depth in zl.tiles(x.shape[2], tile=64):
            total += rows_of_x[rows, depth] @ w.reshape(-1, 64, w.shape[1]).at[head].T[depth, :]
        out[head, rows, :] = total
    return out


def heads_apart_case():
    random = np.random.default_rng(0)
    x, w = (random.integers(0, 4, shape).astype(ml_dtypes.bfloat16) for shape in [(3, 50, 72), (128, 72)])
    expected = x.reshape(150, 72)[::2].astype(np.float64) @ w.T.astype(np.float64)
    return x, w, expected.reshape(75, 2, 64).transpose(1, 0, 2)


def check_heads_apart():
    x, w, expected = heads_apart_case()
    assert_array_equal(heads_apart(x, w), expected)
    assert_array_equal(heads_apart(np.pad(x, [(0, 0), (0, 1), (0, 0)])[:, :-1], w), expected)


def test_strides_keep_tma_and_anything_else_is_gathered():
    check_heads_apart()
    on_emulator(check_heads_apart)
    x, w, _ = heads_apart_case()
    assert heads_apart.explain(x, w, target="sm_90a").count("TMA, by the producer") == 2
    assert "gather" not in heads_apart.ir(x, w)
    assert re.search(r"line \d+: load .*: not simplified.*reshape joins", heads_apart.explain(x[:, :49], w))


def test_a_step_in_an_index_is_no_gather():
    @zl.kernel
    def odd_rows(x):
        out = zl.empty((4, 16), x.dtype)
        for _ in zl.grid(1, tile=None):
            out[::-1] = x[1::2]
        return out

    x = np.arange(128, dtype=np.float32).reshape(8, 16)
    assert_array_equal(odd_rows(x), x[1::2][::-1])
    assert not re.search("gather|scatter", odd_rows.ir(x))


def test_views_are_mapped_by_vmap():
    import jax

    x, w, expected = heads_apart_case()
    mapped = jax.jit(jax.vmap(heads_apart, (0, None)))(np.stack([x, 2 * x]), w)
    assert_array_equal(mapped, [expected, 2 * expected])


@pytest.mark.parametrize(
    ("view", "words"),
    [
        (lambda x: x.reshape(7, -1), r"sizes \(6, 10\) cannot be reshaped to \(7, -1\)"),
        (lambda x: x.reshape(-6, -10), "cannot be reshaped"),
        (lambda x: x.reshape(-1, -1), "only one size"),
        (lambda x: x.reshape(*[1] * 8, 60), "at most 8 axes"),
        (lambda x: x.tile(3, 4), r"tiles of \(3, 4\) do not divide .* \(6, 10\)"),
        (lambda x: x.tile(1, 1, 1), "3 axes or more, not 2"),
        (lambda x: x.untile(5), r"\(10,\), are not tiles of \(5,\)"),
        (lambda x: x.swizzle(32), "last axis of 8 float32 elements, not 10"),
        (lambda x: x.swizzle(40), "32, 64 or 128"),
        (lambda x: x.transpose(0, 0), "each of the array's 2 axes once"),
        (lambda x: x.at[::0], "not 0"),
        (lambda x: x.at[6], "index 6 is outside axis 0"),
        (lambda x: x.at[0, 0, 0], "is given 3 indices"),
        (lambda x: x.at[zl.arange(2)], "integer scalar"),
        (lambda x: x.at[x[0, 0].astype(zl.int32) :].tile(2, 2), "checked before the grid runs"),
    ],
)
def test_a_view_that_cannot_work_is_refused_at_its_line(view, words):
    @zl.kernel
    def kernel(x):
        for _ in zl.grid(1, tile=None):
            view(x)

    with pytest.raises(zl.CompileError, match=f"(?s){words}.*test_views.py"):
        kernel(np.zeros((6, 10), np.float32))


def test_a_later_call_is_checked_too():
    x, w, _ = heads_apart_case()
    heads_apart(x, w)
    with pytest.raises(zl.CompileError, match=r"\(100,\) cannot be reshaped to \(-1, 64\)"):
        heads_apart(x, w[:100])
