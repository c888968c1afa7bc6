"""Traced loops and branches mean what Python's do."""

import collections
import math

import numpy as np
import pytest
from emulator import on_emulator
from tile_reference import check, data

import zellige as zl

Pair = collections.namedtuple("Pair", "low high")


def counts_and_sums(x, n):
    count, total, scale = 0, 0, 1.0
    for i in range(n):
        count += 1
        total = total + x[i] * scale
        scale *= 0.5
    return total + count


def passes_values_along(x, n):
    older = old = 0
    for i in range(n):
        older, old = old, i + older
    return older * 100 + old


def steps(x, n):
    total = 0
    for i in range(n - 1, 0, -2):
        for j in range(1, i, 3):
            total = total * 2 + j
    else:
        total += 1000
    return total


def branches(x, n):
    total, is_first = 0.0, True
    for i in range(n):
        if is_first:
            step = 100
            is_first = False
        elif x[i] > 0 and not i % 2:
            step = x[i]
        elif i == 1 or 3 <= i < 6:
            step = -1
        else:
            step = 7 if x[i] < -0.5 else x[i] * 2
        total += step
    return total


def nested_values(x, n):
    state = {"ends": Pair(math.inf, -math.inf), "sums": [0.0, 0.0], "name": "text"}
    for i in range(n):
        ends = Pair(zl.minimum(state["ends"].low, x[i]), zl.maximum(state["ends"].high, x[i]))
        state = {"ends": ends, "sums": [each + x[i] ** p for p, each in enumerate(state["sums"])], "name": "text"}
    return state["ends"].high - state["ends"].low + sum(state["sums"]) + len(state["name"]) if n else 0.0


def closures_see_carried_values(x, n):
    total: float = 1.0

    def doubled():
        return total * 2

    def longest(stop):
        best = 0
        for i in range(stop):
            best = i if x[i] > x[best] else best
        return best

    for i in range(n):
        total: float = doubled() + longest(i)
    return total


def python_loops_still_leave_early(x, n):
    total, unused = 0.0, "a string"
    for i in range(n):
        unused = x[i]
        for j in (1, 2, 3, 4):
            if j == 2:
                continue
            if j == 4:
                break
            total += unused * j
    while True:
        if (size := len("ab")) == 2:
            return total + size


def bounds_come_from_data(x, n):
    total = 0
    for i in range(n):
        for j in range(0 if i < 2 else (x[i] > 0) * 3, i):
            total += j
    return total


def breaks_and_continues(x, n):
    total, i = 0.0, -1
    for i in range(n):
        if x[i] < -0.5:
            continue
        for j in range(3):
            if x[j] > x[i]:
                break
            total += j
        else:
            total += 100
        if total > 150:
            break
        total += x[i]
    return total + i * 1000


def takes_collatz_steps(x, n):
    value, count = n * 3, 0
    while value > 1:
        value = value // 2 if value % 2 == 0 else 3 * value + 1
        count += 1
    return count


def searches(x, n):
    low, high = 0, n
    while True:
        if low >= high:
            return -low
        middle = (low + high) // 2
        if abs(x[middle]) < 0.3:
            return middle
        if x[middle] > 0:
            high = middle
        else:
            low = middle + 1


def returns_from_inner_loops(x, n):
    def first_rise():
        for i in range(n):
            for j in range(i + 1, n):
                if x[j] > x[i] + 1:
                    return i, x[j]
        return -1, 0.5

    if n == 3:
        return 7
    place, value = first_rise()
    return place * 10 + value


def runs_backwards(x, n):
    total = 0
    for i in reversed(range(1, n, 2)):
        total = total * 0.5 + x[i]
    for j in reversed(range(30)):
        if j < n:
            break
        total = total * 0.9 + j
    return total


@pytest.mark.parametrize(
    "function",
    [
        breaks_and_continues,
        takes_collatz_steps,
        searches,
        returns_from_inner_loops,
        runs_backwards,
        counts_and_sums,
        passes_values_along,
        steps,
        branches,
        nested_values,
        closures_see_carried_values,
        python_loops_still_leave_early,
        bounds_come_from_data,
    ],
)
def test_scalar_code_means_what_it_does_in_python(function):
    helper = zl.function(function)

    @zl.kernel
    def for_each_length(x):
        out = zl.empty(x.shape)
        for n in zl.grid(x.shape[0], tile=None):
            out[n] = helper(x, n)
        return out

    x = data(10, mean=0)
    expected = [function(x, n) for n in range(10)]
    assert [helper(x, n) for n in range(10)] == expected
    check(for_each_length, (x,), expected)


def test_loops_over_tiles_run_backwards_and_end_early():
    @zl.kernel
    def run(x, limit):
        sums, roots = zl.zeros(x.shape), zl.zeros(x.shape)
        for i in zl.grid(len(x), tile=None):
            if i == 1:
                continue
            total = 0
            for part in reversed(zl.tiles(x.shape[1], tile=4)):
                total += x[i, part].sum()
                if total > limit:
                    break
                sums[i, part] = total
            for part in zl.tiles(x.shape[1], tile=4):
                root = x[i, part]
                while abs(root * root - x[i, part]).max() > 1e-4:
                    root = (root + x[i, part] / root) / 2
                roots[i, part] = root
        return sums, roots

    x = np.arange(1, 31, dtype=np.float32).reshape(3, 10)
    sums = [[55] * 4 + [45] * 4 + [19] * 2, [0] * 10, [0] * 8 + [59] * 2]
    check(run, (x, 100), (sums, np.sqrt(x) * [[1], [0], [1]]))


def test_a_loop_that_ends_early_does_not_idle_through_its_steps():
    @zl.kernel
    def first_positive(x):
        out = zl.empty((), zl.int64)
        for _ in zl.grid(1):
            for i in range(2**60):
                if x[i] > 0:
                    out[()] = i
                    break
        return out

    check(first_positive, (np.arange(100.0) - 70,), 71, 0)


def test_a_while_on_sizes_is_unrolled():
    @zl.kernel
    def padded(x):
        out = zl.empty(())
        for _ in zl.grid(1):
            size = 1
            while size < len(x):
                size *= 2
            out[()] = zl.full(size, 1.0).sum()
        return out

    assert [padded(data(n)) for n in (5, 9)] == [8, 16]


def run_exits():
    for function in (breaks_and_continues, searches):
        test_scalar_code_means_what_it_does_in_python(function)
    test_loops_over_tiles_run_backwards_and_end_early()


def test_the_exits_hold_on_the_emulator():
    on_emulator(run_exits)


def test_numbers_grow_into_tiles_and_indices_widen():
    @zl.kernel
    def argmax(x):
        top, place = zl.empty(x.shape[0]), zl.empty(x.shape[0], zl.int32)
        for rows in zl.grid(x.shape[0], tile=4):
            best, where = -math.inf, zl.zeros(rows, zl.int32)
            for cols in zl.tiles(x.shape[1], tile=8):
                tile = x[rows, cols]
                where = zl.where(tile.max(1) > best, tile.argmax(1) + cols.start, where)
                best = zl.maximum(best, tile.max(1))
            top[rows], place[rows] = best, where
        return top, place

    x = data(7, 21, mean=-9)
    check(argmax, (x,), (x.max(1), x.argmax(1)), 0)


def test_padding_is_carried_with_its_tile():
    @zl.kernel
    def last_mean(x, skips):
        out = zl.empty(())
        for _ in zl.grid(1):
            last = zl.zeros((4, 3))
            for rows in zl.tiles(2, x.shape[0], tile=4):
                if rows.start < 6 or not skips:
                    last = x[rows, :] + 1
            out[()] = last.mean()
        return out

    x = data(9, 3)
    check(last_mean, (x, False), x[6:].mean() + 1)
    check(last_mean, (x, True), x[2:6].mean() + 1)


def test_only_the_side_taken_writes():
    @zl.kernel
    def positive_rows(x):
        out = zl.full(x.shape, -1.0)
        for i in zl.grid(x.shape[0], tile=None):
            row = x[i, :]
            if row.sum() > 0:
                out[i, :] = row
            elif x.shape[0] > 100:
                out[i, :] = x[100, :]
        return out

    x = data(9, 3, mean=0)
    check(positive_rows, (x,), np.where(x.sum(1, keepdims=True) > 0, x, -1), 0)


def test_a_name_may_be_reused_for_another_shape():
    @zl.kernel
    def reuse(x):
        out = zl.zeros(())
        tile = "no tile yet"
        for rows in zl.grid(x.shape[0], tile=4):
            tile = x[rows, :]
            total = tile.sum()
            for cols in zl.tiles(x.shape[1], tile=2):
                tile = x[rows, cols]
                total += tile.sum()
            zl.atomic_add(out, total)
        return out

    check(reuse, (data(6, 5),), 2 * data(6, 5).sum())


def test_a_grid_has_any_number_of_axes():
    @zl.kernel
    def number(a, b, c):
        out = zl.full((zl.maximum(a, 1), zl.maximum(b, 1), c), -1)
        for i, j, part in zl.grid((a, b, c), tile=(None, None, 4), dynamic=True):
            out[i, j, part] = (i * b + j) * c + part.indices
        return out

    check(number, (2, 3, 5), np.arange(30).reshape(2, 3, 5), 0)
    check(number, (-2, -3, 5), -np.ones((1, 1, 5)), 0)


def test_a_grid_too_large_is_refused_and_does_not_wrap():
    @zl.kernel
    def huge(x, n):
        for _ in zl.grid(n, n, tile=None):
            x[0] = 1

    with pytest.raises(ValueError, match="a grid may have at most"):
        huge(data(1), 2**32)


def test_a_kernel_given_with_dash_c_finds_its_source(python):
    program = python("""
        import zellige as zl
        @zl.kernel
        def count(n):
            out = zl.empty(n, zl.int32)
            for part in zl.grid(n):
                out[part] = part.indices
            return out
        print(count(3))
    """)
    assert program.communicate() == ("[0 1 2]\n", "")
