"""Views, against NumPy on the interpreter, the CPU and the GPU emulator. ZELLIGE_RANDOM_COUNT sets the seeds' count."""

import math
import os

import numpy as np
import pytest
from emulator import on_emulator
from numpy.testing import assert_array_equal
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
