"""Tiles of three and four axes, against NumPy. A tile of up to four planes is unrolled, so each case has both kinds."""

import numpy as np
import pytest
from emulator import on_emulator
from tile_reference import check, data, refused, small_integers

import zellige as zl

BATCH_TILES = [2, 6]


@zl.kernel
def batched_matmul(x, w, *, batch):
    count, m, k = x.shape
    out = zl.empty((count, m, w.shape[2]))
    for b, rows, cols in zl.grid(count, m, w.shape[2], tile=(batch, 16, 16)):
        acc = zl.zeros((b, rows, cols))
        for depth in zl.tiles(k, tile=16):
            acc += x[b, rows, depth] @ w[b, depth, cols]
        out[b, rows, cols] = acc
    return out


@pytest.mark.parametrize("batch", [1, *BATCH_TILES])
def test_batched_matmul(batch):
    x, w = data(7, 21, 37), data(7, 37, 19)
    check(batched_matmul, [x, w], x.astype(np.float64) @ w, batch=batch)


def test_default_tiles_take_few_planes():
    @zl.kernel
    def doubled(x):
        out = zl.empty(x.shape)
        for b, h, rows, cols in zl.grid(x.shape):
            out[b, h, rows, cols] = 2 * x[b, h, rows, cols]
        return out

    x = data(2, 3, 70, 130)
    check(doubled, [x], 2 * x)
    assert "scratch" not in doubled.ir(x)


@zl.kernel
def attention(q, k, v, *, heads):
    out = zl.empty(q.shape)
    for b, h, rows in zl.grid(*q.shape[:3], tile=(2, heads, 16)):
        queries = q[b, h, rows, :]
        peak = zl.full((b, h, rows, 1), -np.inf)
        total, acc = zl.zeros((b, h, rows, 1)), zl.zeros(queries.shape)
        for keys in zl.tiles(k.shape[2], tile=16):
            scores = queries @ k[b, h, keys, :].mT
            scores = zl.where(keys.indices <= rows.indices[:, None], scores, -np.inf)
            new_peak = zl.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, decay = zl.exp(scores - new_peak), zl.exp(peak - new_peak)
            total = total * decay + weights.sum(axis=-1, keepdims=True)
            acc = acc * decay + weights @ v[b, h, keys, :]
            peak = new_peak
        out[b, h, rows, :] = acc / total
    return out


@pytest.mark.parametrize("heads", [1, 3])
def test_attention_over_tiles_of_heads(heads):
    q, k, v = (data(3, 4, 21, 8, seed=seed, mean=0.5) for seed in range(3))
    weights = np.tril(np.exp(q.astype(np.float64) @ k.swapaxes(-1, -2)))
    check(attention, [q, k, v], weights / weights.sum(-1, keepdims=True) @ v, heads=heads)


@zl.kernel
def distances(a, b):
    out = zl.empty((len(a), len(b)))
    for rows, cols in zl.grid(len(a), len(b), tile=(8, 16)):
        out[rows, cols] = ((a[rows, None, :] - b[None, cols, :]) ** 2).sum(axis=2)
    return out


@zl.kernel
def shortest_paths(a, b):
    out = zl.empty((len(a), b.shape[1]))
    for rows, cols in zl.grid(len(a), b.shape[1], tile=(8, 16)):
        best = zl.full((rows, cols), np.inf)
        for via in zl.tiles(a.shape[1], tile=8):
            best = zl.minimum(best, (a[rows, via][:, :, None] + b[via, cols]).min(axis=1))
        out[rows, cols] = best
    return out


def test_pairwise_kernels():
    a, b = data(19, 11), data(23, 11, seed=1)
    check(distances, [a, b], ((a[:, None].astype(np.float64) - b) ** 2).sum(2))
    check(shortest_paths, [a, b.T], (a[:, :, None] + b.T).min(1))


@zl.kernel
def scaled_by_groups(x, *, group):
    out = zl.empty(x.shape)
    for rows in zl.grid(len(x), tile=8):
        groups = x[rows, :].reshape(rows.size, -1, group)
        out[rows, :] = (groups / zl.abs(groups).max(axis=-1, keepdims=True)).reshape(rows.size, -1)
    return out


@pytest.mark.parametrize("group", [2, 6, 18])
def test_a_short_tile_is_cut_into_groups_and_joined_again(group):
    x = data(13, 36)
    groups = x.reshape(13, -1, group)
    check(scaled_by_groups, [x], (groups / np.abs(groups).max(-1, keepdims=True)).reshape(13, -1), group=group)


def test_a_short_axis_is_flattened_and_cut_again():
    @zl.kernel
    def linear(x, w):
        out = zl.empty((len(x), 9, 6))
        for b in zl.grid(len(x), tile=4):
            out[b] = (x[b].reshape(-1, 5) @ w[:, :]).reshape(b, 9, 6)
        return out

    x, w = data(7, 9, 5), data(5, 6)
    check(linear, [x, w], x.astype(np.float64) @ w)


def test_a_range_is_cut_into_groups_that_divide_its_loop():
    @zl.kernel
    def least_group(x):
        out = zl.empty(x.shape)
        for r, c in zl.grid(x.shape, tile=(4, 48)):
            groups = x[r, c].reshape(r, -1, 8)
            out[r, c] = (groups - groups.sum(2, keepdims=True).min(1, keepdims=True)).reshape(r, -1)
        return out

    x = data(5, 64)
    parts = [part - part.reshape(5, -1, 8).sum(2).min(1, keepdims=True) for part in (x[:, :48], x[:, 48:])]
    check(least_group, [x], np.hstack(parts))
    with pytest.raises(ValueError, match="range over 60 positions into groups of 8"):
        least_group(data(5, 60))


def cases(xp):
    """Each takes a tile whose first axis may be short, and keeps that axis first."""
    return {
        "sums": lambda t: t.sum(1, keepdims=True) + t.sum(2, keepdims=True) + t.sum(axis=(1, 2), keepdims=True),
        "extremes": lambda t: t.max(1)[:, None] - t.min(-1)[..., None] + t.mean((1, 2))[:, None, None],
        "places": lambda t: t.argmax(1)[:, None, :] + t.argmin(2)[:, :, None],
        "scans": lambda t: t.cumsum(1) + t.cumsum(2),
        "sorts": lambda t: xp.sort(t, 1) + 2 * xp.sort(t, 2),
        "transposes": lambda t: t.transpose(2, 0, 1).sum(0)[:, None, :] * t.swapaxes(1, 2),
        "picks": lambda t: t[:, 1][:, None, :] + t[..., -1][:, :, None] + t[:, 2, 3][:, None, None],
        "slices": lambda t: t[:, 1:4, ::2] + t[:, :3, 1::2],
        "joins": lambda t: xp.concatenate([xp.concatenate([t, t + 1], 1), xp.concatenate([t * 2, t], 1)], 2),
        "stacks": lambda t: xp.stack([t.sum(1), t.max(1), t.min(1)], 1) + xp.stack([t[:, 0]] * 6, 2)[:, None, :, 5],
        "pairs": lambda t: xp.stack([-t[:, 0, 1::2], t[:, 0, ::2]], -1).reshape(t.shape[0], 1, -1),
        "gathers": lambda t: t[:, xp.arange(3) * 2 % 5] + t[:, :3, xp.arange(6) * 5 % 6],
        "along": lambda t: xp.take_along_axis(t, (t + 4).astype(np.int32) % 5, 1),
        "reshapes": lambda t: t.reshape(t.shape[0], 6, 5) + t.reshape(t.shape[0], 2, 3, 5).max(1).sum(1)[:, None],
        "four axes": lambda t: (t[:, :, None] * t[:, None]).sum(3) + (t[..., None] - t[:, :, None]).max(1)[:, 1:, :5],
        "products": lambda t: t @ t.mT + (t @ t[:, 0, :, None]) + (t @ xp.arange(6).astype(np.float32))[:, None],
        "integer products": lambda t: sum(t.astype(dtype) @ t.astype(dtype).mT for dtype in (np.int8, np.int32)),
        "choices": lambda t: xp.where(t > t[:, :1], t, 0.5) + (t > 0).any(1, keepdims=True) + t**0,
    }  # fmt: skip


@zl.kernel
def applied(x, *, function, shape, batch):
    out = zl.empty((len(x), *shape))
    for b in zl.grid(len(x), tile=batch):
        out[b] = function(x[b]).astype(zl.float32)
    return out


@pytest.mark.parametrize("name", cases(np))
@pytest.mark.parametrize("batch", BATCH_TILES)
def test_an_operation_gives_what_numpy_does(name, batch):
    x = small_integers(9, 5, 6)
    expected = cases(np)[name](x)
    check(applied, [x], expected, function=cases(zl)[name], shape=expected.shape[1:], batch=batch)


@pytest.mark.parametrize("batch", BATCH_TILES)
@pytest.mark.parametrize("start", [-2, 4])
def test_reductions_leave_out_the_planes_that_a_slice_lacks(batch, start):
    @zl.kernel
    def summary(x, start):
        out = zl.empty((6, *x.shape[1:]))
        for _ in zl.grid(1):
            first = start[0]
            part = x[first : first + batch + 1] + 1
            out[0], out[1], out[2] = part.sum(0), part.min(0), part.mean(0)
            out[3], out[4] = part.cumsum(0).max(0), zl.reduce(zl.minimum, part, 0)
            out[5] = zl.top_k(part, 1, 0)[0][0]
        return out

    x = data(6, 5, 7)
    part = x[max(start, 0) : start + batch + 1] + 1
    expected = [part.sum(0), part.min(0), part.mean(0), part.cumsum(0).max(0), part.min(0), part.max(0)]
    check(summary, [x, np.array([start])], np.stack(expected))


@pytest.mark.parametrize("batch", BATCH_TILES)
def test_a_stencil_along_every_axis(batch):
    @zl.kernel
    def stencil(x):
        out = zl.empty(x.shape)
        for i, j, k in zl.grid(x.shape, tile=(batch, 8, 8)):
            out[i, j, k] = x[i - 1, j, k] + x[i + 1, j, k] + x[i, j - 1, k + 1] + 1
        return out

    x = data(7, 10, 11)
    wide = np.pad(x, 1)
    check(stencil, [x], wide[:-2, 1:-1, 1:-1] + wide[2:, 1:-1, 1:-1] + wide[1:-1, :-2, 2:] + 1)


@pytest.mark.parametrize("batch", BATCH_TILES)
def test_a_short_step_updates_only_its_planes(batch):
    @zl.kernel
    def by_remainder(x):
        carried, stored = zl.empty((batch, *x.shape[1:])), zl.zeros((batch, *x.shape[1:]))
        for _ in zl.grid(1):
            acc = zl.full((batch, *x.shape[1:]), 1.0)
            for b in zl.tiles(len(x), tile=batch):
                acc += x[b] + 1
                stored[:batch] += x[b] + 1
            carried[:] = acc
        return carried, stored

    x = data(2 * batch + 1, 5, 7)
    sums = np.stack([(x[i::batch] + 1).sum(0) for i in range(batch)])
    check(by_remainder, [x], (sums + 1, sums))


@pytest.mark.parametrize("batch", BATCH_TILES)
def test_a_tile_keeps_what_it_loaded_when_the_array_changes(batch):
    @zl.kernel
    def shuffle(x):
        out = zl.zeros(x.shape)
        for _ in zl.grid(1):
            before, reversed_ = x[:], x[batch - 1 - zl.arange(batch)]
            for step in range(20):
                out[:] += before + reversed_
                x[1:] = x[:-1] + step
        return out

    x = small_integers(batch, 5, 7)
    expected, changed = 20 * (x + x[::-1]), x.copy()
    for step in range(20):
        changed[1:] = changed[:-1] + step
    np.testing.assert_array_equal(shuffle(x), expected)
    np.testing.assert_array_equal(x, changed)


@pytest.mark.parametrize("batch", BATCH_TILES)
def test_branches_and_loops_swap_tiles(batch):
    @zl.kernel
    def fibonacci(x, steps):
        out = zl.empty(x.shape)
        for b in zl.grid(len(x), tile=batch):
            low, high = x[b], x[b].mT
            for step in range(steps):
                low, high = high, low.mT + high
                if step % 2:
                    high = high - low[:, :1]
            out[b] = high
        return out

    x = small_integers(7, 5, 5)
    low, high = x, x.mT
    for step in range(6):
        low, high = high, low.mT + high
        high = high - low[:, :1] if step % 2 else high
    check(fibonacci, [x, 6], high)


@pytest.mark.parametrize("batch", BATCH_TILES)
def test_gathers_scatters_atomics_and_pages(batch):
    @zl.kernel
    def moved(x, order, table):
        taken, added, paged = zl.empty(x.shape), zl.zeros(x.shape), zl.empty(x.shape)
        total = zl.zeros((1, *x.shape[1:]))
        for b in zl.grid(len(x), tile=batch):
            taken[b] = x[b, order[:]]
            zl.atomic_add(added[table[b] // 2], x[b])
            zl.atomic_add(total[0 * b.indices], x[b])
            paged[b] = zl.pages(x.at[:, None], table)[b]
        return taken, added, paged, total

    x, order, table = small_integers(7, 5, 6), np.array([3, 0, 0, 4, 1]), np.array([6, 2, 3, 0, 0, 5, 1])
    added = np.zeros_like(x)
    np.add.at(added, table // 2, x)
    check(moved, [x, order, table], (x[:, order], added, x[table], x.sum(0, keepdims=True)))


def test_a_long_recipe_and_a_scan_with_an_operator():
    @zl.kernel
    def recurrence(decay, x):
        out = zl.empty(x.shape)
        for cols in zl.grid(x.shape[2], tile=8):
            tile = x[:, :, cols]
            for _ in [None] * 300:
                tile = tile + 1
            steps = decay[:, :, None] + zl.zeros(tile.shape), tile - 300
            _, out[:, :, cols] = zl.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), steps, axis=0)
        return out

    decay, x = data(9, 6, mean=0) / 3, small_integers(9, 6, 11)
    expected = x.astype(np.float64)
    for t in range(1, 9):
        expected[t] += decay[t, :, None] * expected[t - 1]
    check(recurrence, [decay, x], expected)


def test_a_record_has_the_shape_of_the_tile():
    @zl.kernel
    def recorded(x):
        for b in zl.grid(len(x), tile=4):
            zl.record("tile", x[b] * 2)

    x = data(6, 3, 5)
    tiles = recorded.interpret(x)[1]["tile"]
    np.testing.assert_array_equal(tiles.reshape(8, 3, 5)[:6], 2 * x)
    assert tiles.mask[1, 2:].all()


def test_what_is_refused():
    x = data(6, 6, 6)

    @refused("at most four axes", x)
    def five_axes(x):
        for b in zl.grid(len(x), tile=2):
            x[b][..., None, None]  # here

    @refused("`.mT`", x)
    def ambiguous(x):
        for b in zl.grid(len(x), tile=2):
            x[b] = x[b].T  # here

    @refused("do not line up", x)
    def turned(x):
        for b, r in zl.grid(len(x), x.shape[1], tile=4):
            x[b, r] = x[r, b]  # here

    @refused("do not line up", x)
    def turned_with_default_tiles(x):
        for a, b in zl.grid(x.shape[:2]):
            x[a, b] = x[b, a]  # here

    @refused("do not broadcast", x)
    def batches_differ(x):
        for _ in zl.grid(1):
            x[:2] @ x[:3]  # here

    @refused("no rectangle", x)
    def short_inside(x):
        for r in zl.grid(x.shape[1], tile=4):
            x[:, r].reshape(-1, 6)  # here

    @refused("use smaller tiles", data(200, 200))
    def too_large_to_keep(x):
        for _ in zl.grid(1):
            (x[:, :][:, None] + x[:, :][:, :, None]).cumsum(0)  # here


def on_a_gpu():
    for batch in BATCH_TILES:
        test_batched_matmul(batch)
    test_attention_over_tiles_of_heads(3)
    test_pairwise_kernels()
    test_a_short_tile_is_cut_into_groups_and_joined_again(6)
    test_gathers_scatters_atomics_and_pages(6)


def test_on_the_emulator():
    on_emulator(on_a_gpu)
