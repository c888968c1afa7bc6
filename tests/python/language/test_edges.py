"""Both edges of an array behave alike, a store writes all of its range, and axes must belong together."""

import numpy as np
import pytest
from emulator import on_emulator
from tile_reference import check, data, refused, small_integers

import zellige as zl

NEIGHBOURS = {
    "range": lambda x, r, by: x[r + by],
    "gather": lambda x, r, by: x[r.indices + by],
    "slice": lambda x, r, by: x[r.start + by : r.start + by + 4],
    "slice of the range": lambda x, r, by: x[r.start + by : r.stop + by],
    "view of a range": lambda x, r, by: x.at[r + by][:],
    "view of a slice": lambda x, r, by: x.at[r.start + by : r.start + by + 4][:],
}


@pytest.mark.parametrize("load", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_a_stencil_writes_every_element(load):
    @zl.kernel
    def blur(x):
        out, ahead = zl.empty(x.shape), zl.empty(x.shape)
        for r in zl.grid(len(x), tile=4):
            out[r] = load(x, r, -1) + load(x, r, 0) + load(x, r, 1)
            ahead[r] = load(x, r, 2) + 1
        return out, ahead

    for length in (3, 8, 9):
        x = data(length)
        check(blur, (x,), (np.convolve(x, [1, 1, 1], "same"), np.append(x[2:], [0, 0]) + 1))


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 16), (np.int8, 5), (np.float64, 1)])
def test_many_loads_and_stores_keep_to_the_edges(dtype, width):
    """Those of a long kernel share their code on a CPU."""

    @zl.kernel
    def smear(x, counts):
        out = zl.empty(x.shape, x.dtype)
        for b, r, c in zl.grid(*x.shape, tile=(None, 4, width)):
            out[b, r, c] = sum(x[b + n % 2, r + (n % 7 - 3), c + (n - 20)] for n in range(40))
        for zero in zl.grid(1, tile=None):
            for n in list(range(40)):
                row, col = zero + n - 2, zero + 20 - n
                counts[row : row + 3, col : col + width] += 1
        return out

    x = np.random.default_rng(0).integers(0, 3, (2, 9, 37)).astype(dtype)
    padded, counts, expected = np.pad(x, [(0, 1), (3, 3), (20, 20)]), np.zeros((30, 18), dtype), np.zeros((30, 18))
    found = smear(x, counts)
    for n in range(40):
        expected[max(n - 2, 0) : n + 1, max(20 - n, 0) : max(20 - n + width, 0)] += 1
    np.testing.assert_array_equal(found, sum(padded[n % 2 :, n % 7 :, n:][:2, :9, :37] for n in range(40)))
    np.testing.assert_array_equal(counts, expected)


def test_a_convolution_of_two_axes():
    @zl.kernel
    def convolve(x, w):
        out = zl.empty(x.shape)
        for r, c in zl.grid(x.shape, tile=(8, 16)):
            out[r, c] = sum(w[i, j] * x[r + i - 1, c + j - 1] for i in range(3) for j in range(3))
        return out

    x, w = small_integers(16, 21), small_integers(3, 3)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), (3, 3))
    check(convolve, (x, w), (windows * w).sum((2, 3)), 0)


def test_a_range_counts_zeros_at_both_edges_and_a_slice_at_neither():
    @zl.kernel
    def pool(x):
        out = zl.empty((8, len(x)))
        for i in zl.grid(len(x), tile=None):
            for window in zl.tiles(i - 2, i + 3, tile=8):
                out[0, i], out[1, i] = x[window].max(), x[window].mean()
            part = x[i - 2 : i + 3]
            out[2, i], out[3, i], out[4, i] = part.max(), part.mean(), (part + 1) @ (part + 1)
            out[5, i], out[6, i] = (part + 1).cumsum().min(), x.at[i - 2 : i + 3][:].max() + part.shape[0]
            out[7, i] = (part + 1)[::2].sum()
        return out

    x = data(7, mean=-5)
    padded, parts = [np.pad(x, 2)[i : i + 5] for i in range(7)], [x[max(i - 2, 0) : i + 3] for i in range(7)]
    expected = [
        [
            w.max(),
            w.mean(),
            p.max(),
            p.mean(),
            (p + 1) @ (p + 1),
            (p + 1).sum(),
            p.max() + len(p),
            np.pad(x + 1, 2)[i : i + 5 : 2].sum(),
        ]
        for i, (w, p) in enumerate(zip(padded, parts, strict=True))
    ]
    check(pool, (x,), np.transpose(expected))


def test_a_short_tile_is_filled_up_unless_it_updates_its_array():
    @zl.kernel
    def write(x):
        out = zl.full((4, 8), 7.0)
        for r in zl.grid(len(x), tile=8):
            out[0, :] = x[r] + 1
            out[1, :8] += x[r] + 1
            zl.atomic_add(out[2, :], x[r] + 1)
            out[3, r] = x[r] + 1
        return out

    check(write, (np.ones(5, np.float32),), np.repeat([[2, 0], [9, 7], [9, 7], [2, 7]], [5, 3], axis=1), 0)


def run_edges():
    test_a_stencil_writes_every_element(NEIGHBOURS["slice"])
    test_a_convolution_of_two_axes()
    test_a_range_counts_zeros_at_both_edges_and_a_slice_at_neither()
    test_a_short_tile_is_filled_up_unless_it_updates_its_array()


def test_the_edges_hold_on_the_emulator():
    on_emulator(run_edges)


def test_ranges_of_different_loops_do_not_line_up():
    square = data(8, 8)

    @refused("do not line up.*range of the loop on line .* range of the loop on line", square)
    def stray_transpose(x):
        for r, c in zl.grid(x.shape, tile=4):
            for k in zl.tiles(len(x), tile=4):
                x[r, k] @ x[k, c].T  # here

    @refused("do not line up.*another range", square)
    def missing_transpose(x):
        out = zl.empty(x.shape)
        for r, c in zl.grid(x.shape, tile=4):
            out[c, r] = x[r, c]  # here

    @refused("do not line up", square)
    def missing_keepdims(x):
        for r, c in zl.grid(8, 8, tile=4):
            x[r, c] - x[r, c].sum(1)  # here

    @refused("do not line up", square)
    def after_a_loop(x):
        for r, c in zl.grid(x.shape, tile=4):
            acc = zl.zeros((4, 4))
            for k in zl.tiles(len(x), tile=4):
                acc += x[r, k] @ x[k, c]
            x[r, c] = acc.T  # here

    @refused("do not line up", square)
    def scatters(x):
        for r, c in zl.grid(x.shape, tile=4):
            x[0, r.indices] = x[0, c]  # here


def test_a_range_lines_up_with_a_whole_axis_only_if_numpy_would_take_the_arrays():
    @zl.kernel
    def scale(x, w, *, key):
        out = zl.empty(x.shape)
        for r in zl.grid(len(x), tile=4):
            out[r] = x[r] * w[key]
        return out

    w = data(4)
    check(scale, (w, w), w * w, key=...)
    with pytest.raises(ValueError, match="range over 8 positions meets a whole axis of 4 on line .* load it as `:4`"):
        scale(data(8), w, key=...)
    assert np.allclose(zl.kernel(lambda x, w: scale(x, w, key=np.s_[:4]))(data(8), w), data(8) * np.tile(w, 2))


@pytest.mark.parametrize(
    "value",
    [
        lambda x, r: x[r, :] - x[r, :].sum(1),
        lambda x, r: x[r, :].sum(1),
        lambda x, r: x[r, :].T,
        lambda x, r: zl.zeros((r, x.shape[1])) + x[r, 0],
    ],
)
def test_a_tile_as_tall_as_it_is_wide_hides_no_mistake(value):
    @zl.kernel
    def write(x):
        out = zl.empty(x.shape)
        for r in zl.grid(len(x), tile=4):
            out[r, :] = x[r, :] @ x[r, :].T  # a block of the diagonal
            out[r, :] = value(x, r)
        return out

    assert write(data(4, 4)).shape == (4, 4)
    with pytest.raises(ValueError, match="over 5 positions meets a whole axis of 4"):
        write(data(5, 4))


def test_an_index_that_numpy_and_pytorch_read_differently_is_refused():
    w, order = data(2, 4, 4), np.array([1, 0, 3, 2])

    @refused("NumPy and PyTorch order the axes", w, order)
    def ambiguous(w, order):
        for e, rows in zl.grid(w.shape[:2], tile=(None, 4)):
            w[e, rows, order[:]]  # here

    @zl.kernel
    def permute_columns(w, order):
        out = zl.empty(w.shape)
        for e, rows in zl.grid(w.shape[:2], tile=(None, 4)):
            out[e, rows, :] = w.at[e][rows, order[:]]
        return out

    check(permute_columns, (w, order), w[:, :, order], 0)


def test_the_interpreter_reports_an_element_that_nothing_wrote():
    @zl.kernel
    def lower(x, *, adds):
        out = zl.empty(x.shape)
        for i, j in zl.grid(x.shape, tile=None):
            if adds:
                zl.atomic_add(out[i, j], 1)
            elif j <= i:
                out.T[j, i] = x[i, j]
        return out

    with pytest.raises(ValueError, match=r"nothing wrote element \[0, 1\] of the array made on line .*3 of its 9"):
        lower.interpret(data(3, 3), adds=False)
    with pytest.raises(ValueError, match="9 of its 9"):
        lower.interpret(data(3, 3), adds=True)


def test_the_interpreter_reports_steps_that_race():
    @zl.kernel
    def run(x, out, *, step):
        for r in zl.grid(len(x), tile=2):
            step(out, r, x[r].sum())

    def adds_plainly(out, r, value):
        out[1] += value

    def clears_and_adds(out, r, value):
        out[1] = 0
        zl.atomic_add(out[1], value * 0)

    def sets_a_flag(out, r, value):
        out[1] = 1

    for step in (adds_plainly, clears_and_adds):
        with pytest.raises(ValueError, match=r"two steps of grid 0 write element \[1\] of `out` on line"):
            run.interpret(data(4), data(2), step=step)
    run.interpret(data(4), out := np.zeros(2, np.float32), step=sets_a_flag)
    run.interpret(np.ones(4, np.float32), out, step=lambda out, r, value: zl.atomic_add(out[0], value))
    assert out.tolist() == [4, 1]


def test_a_negative_index_counts_from_the_end_of_a_short_tile():
    @zl.kernel
    def running(x, start):
        out, ends = zl.empty(x.shape), zl.empty((2, 3))
        for _ in zl.grid(1):
            last = 0
            for t in zl.tiles(len(x), tile=8):
                sums = x[t, :].cumsum(0) + last
                out[t, :], last = sums, sums[-1]
            first = start[0]
            part = x[first : first + 8, :]
            ends[0, :], ends[1, :] = part[-2], zl.sort(part, 0)[-1]
        return out, ends

    x = data(19, 3)
    for start in -3, 15:
        part = x[max(start, 0) : start + 8]
        check(running, [x, np.array([start])], (x.cumsum(0), np.stack([part[-2], part.max(0)])))


def test_top_k_of_a_short_slice_invents_no_value():
    @zl.kernel
    def nearest(x):
        out = zl.empty((2, 3))
        for i in zl.grid(2, tile=None):
            out[i, :] = zl.top_k(10 - x[3 * i : 3 * i + 4], 3)[0]
        return out

    check(nearest, [np.arange(1, 6, dtype=np.float32)], [[9, 8, 7], [6, 5, 0]])
