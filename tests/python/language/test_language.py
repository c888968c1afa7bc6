"""Kernels written in Python compute what NumPy does, with exact shapes and no leak of padding."""

import math

import ml_dtypes
import numpy as np
import pytest
from tile_reference import check, data, small_integers

import zellige as zl


@zl.kernel
def matmul_centred(x, w):
    m, k = x.shape
    n = zl.static(w.shape[1])
    out = zl.empty((m, n), x.dtype)
    for rows in zl.grid(m, tile=64):
        acc = zl.zeros((rows, n), zl.float32)
        for depth in zl.tiles(k, tile=32):
            acc += x[rows, depth] @ w[depth, :]
        out[rows, :] = acc - acc.mean(axis=1, keepdims=True)
    return out


@pytest.mark.parametrize(("m", "k", "n"), [(70, 33, 3), (1, 1, 3), (0, 5, 3), (5, 0, 3), (65, 40, 200)])
def test_a_product_is_centred(m, k, n):
    x, w = data(m, k), data(k, n)
    product = x.astype(np.float64) @ w
    check(matmul_centred, (x, w), product - product.mean(1, keepdims=True), 2e-4)


def test_an_accumulating_product_is_one_operation_with_no_masks():
    text = matmul_centred.ir(data(70, 33), data(33, 3))
    (line,) = (line for line in text.splitlines() if " = dot " in line)
    assert line.count("%") == 4
    assert "select" not in text


@zl.kernel
def layer_norm(x, weight, eps):
    m, n = x.shape
    out, mean, rstd = zl.empty((m, n), x.dtype), zl.empty(m), zl.empty(m)
    for rows in zl.grid(m):
        tile = x[rows, :].astype(zl.float32)
        centre = tile.mean(1)
        centred = tile - centre[:, None]
        scale = zl.rsqrt((centred * centred).sum(1) / n + eps)
        out[rows, :] = centred * scale[:, None] * weight[:]
        mean[rows], rstd[rows] = centre, scale
    return out, mean, rstd


@pytest.mark.parametrize("width", [1, 3, 400, 10240])
def test_vector_results_stand_beside_matrices(width):
    x, weight = data(5, width, mean=100), data(width)
    exact = x.astype(np.float64)
    mean, rstd = exact.mean(1), (exact.var(1) + 1e-3) ** -0.5
    check(layer_norm, (x, weight, 1e-3), ((exact - mean[:, None]) * rstd[:, None] * weight, mean, rstd), 2e-4)
    assert "transpose" not in layer_norm.ir(x, weight, 1e-3)


@zl.kernel
def attention(q, k, v):
    heads, length, width = q.shape
    out = zl.empty(q.shape, q.dtype)
    for h, rows in zl.grid(heads, length, tile=(None, 16)):
        query = q[h, rows, :] * width**-0.5
        top, total = zl.full((rows,), -math.inf), zl.zeros((rows,))
        acc = zl.zeros((rows, width))
        for keys in zl.tiles(rows.stop, tile=8):
            scores = zl.where(keys.indices <= rows.indices[:, None], query @ k[h, keys, :].T, -math.inf)
            new_top = zl.maximum(top, scores.max(1))
            weights, shrink = zl.exp(scores - new_top[:, None]), zl.exp(top - new_top)
            total = total * shrink + weights.sum(1)
            acc = acc * shrink[:, None] + weights.astype(v.dtype) @ v[h, keys, :]
            top = new_top
        out[h, rows, :] = acc / total[:, None]
    return out


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (ml_dtypes.bfloat16, 2e-2)])
def test_flash_attention_needs_no_transposes(dtype, tolerance):
    q, k, v = (data(2, 37, 24, seed=seed, mean=0.5, dtype=dtype) for seed in range(3))
    scores = q.astype(np.float64) @ k.astype(np.float64).swapaxes(1, 2) / math.sqrt(24)
    weights = np.where(np.tri(37), np.exp(scores), 0)
    check(attention, (q, k, v), weights / weights.sum(2, keepdims=True) @ v.astype(np.float64), tolerance)
    assert "= transpose" not in attention.ir(q, k, v)


@zl.kernel
def over_one_short_tile(x, *, function):
    out = zl.zeros((8, 8), zl.float64)
    for rows, cols in zl.grid(x.shape, tile=8):
        result = function(x[rows, cols])
        out[(*map(slice, result.sides), 0, 0)[:2]] = result
    return out


ON_A_TILE = {
    "sum": lambda t: (t + 1).sum(),
    "sum of columns": lambda t: (t + 1).sum(0),
    "mean": lambda t: t.mean(),
    "mean of rows": lambda t: t.mean(-1, keepdims=True),
    "variance": lambda t: ((t - t.mean()) ** 2).mean(),
    "sum over the shape": lambda t: t.sum(0) / t.shape[0] + t.size,
    "numpy's functions": lambda t: np.mean(t, axis=1) + np.max(t),
    "max": lambda t: (-t).max(axis=(0, 1), keepdims=True),
    "min": lambda t: t.min(1),
    "argmax": lambda t: (-t).argmax(),
    "argmin": lambda t: t.argmin(0),
    "argmax of a vector": lambda t: (-t.sum(1)).argmax(),
    "cumsum": lambda t: t.cumsum(1) + t.cumsum(0),
    "cumsum of a vector": lambda t: t.sum(0).cumsum(),
    "any and all": lambda t: (t < 1).any(1) * 2 + (t > 1).all(),
    "transposed product": lambda t: (t + 1).T @ (t + 2),
    "vector products": lambda t: (t @ t.max(0)) @ t + t.min(0) @ t.max(0),
    "outer product": lambda t: t.sum(1)[:, None] * t.sum(0)[None],
    "mixed vectors": lambda t: (t @ t.T).sum(0) - (t @ t.T).max(1),
    "a column": lambda t: (t + 1)[:, 2],
    "an element": lambda t: t[1, 2],
    "a part": lambda t: ((t + 1)[1:, 1::2] + 1).sum(),
    "arithmetic": lambda t: (t * 7).astype(np.int32) % 5 + np.sin(t) * np.sign(t - 5) + np.rint(t) + abs(-t) // 2,
}


@pytest.mark.parametrize("function", ON_A_TILE.values(), ids=ON_A_TILE)
def test_a_short_tile_acts_as_the_array_that_it_holds(function):
    x = data(5, 6)
    result = np.asarray(function(x.astype(np.float64)))
    expected = np.zeros((8, 8))
    expected[(*map(slice, result.shape), 0, 0)[:2]] = result
    check(over_one_short_tile, (x,), expected, function=function)


def test_new_tiles_and_scratch_are_short_where_their_range_is():
    @zl.kernel
    def count(x):
        out = zl.empty(5)
        for rows in zl.grid(x.shape[0], tile=16):
            tile = x[rows, :]
            buffer = zl.scratch((rows, 3))
            buffer[:, :] = tile
            out[0] = (zl.zeros((rows, 3)) + 1).sum()
            out[1] = zl.full(tile.shape, 2.0).sum()
            out[2] = rows.indices.sum() + zl.arange(rows.size).max() + zl.arange(2, 9, 3).sum()
            out[3] = (buffer[:, :] + 1).sum()
            out[4] = x[rows.start : rows.stop, 0].mean()
        return out

    x = data(5, 3)
    check(count, (x,), [15, 30, 10 + 4 + 15, x.sum() + 15, x[:, 0].mean()])


def test_the_maths_agrees_with_numpy():
    names = "exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tanh erf sigmoid floor ceil round trunc sign abs isnan"
    functions = [getattr(zl, name) for name in names.split()] + [lambda x: zl.clip(x, 1, 2), zl.isfinite, zl.isinf]

    @zl.kernel
    def apply_each(x):
        out = zl.empty((len(functions), x.shape[0]))
        for cols in zl.grid(x.shape[0], tile=8):
            for row, function in enumerate(functions):
                out[row, cols] = function(x[cols])
        return out

    x = np.linspace(0.25, 3, 12, dtype=np.float32)
    check(apply_each, (x,), [function(x.astype(np.float64)) for function in functions], 1e-6)


@pytest.mark.parametrize(
    ("x", "expected"), [(np.uint8([0, 1, 4, 5, 255]), [0, 1, 1, 2, 64]), (np.int8([-128, -5, 127]), [-32, -1, 32])]
)
def test_quotients_of_narrow_integers_round_up(x, expected):
    @zl.kernel
    def quarters(x):
        out = zl.empty(x.shape, x.dtype)
        for part in zl.grid(x.shape[0], tile=8):
            out[part] = zl.cdiv(x[part], 4)
        return out

    check(quarters, (x,), expected)
    assert zl.cdiv(x, 4).tolist() == expected


def test_the_sigmoid_of_an_unsigned_array():
    np.testing.assert_allclose(zl.sigmoid(np.uint8([0, 1])), [0.5, 1 / (1 + 1 / math.e)])


def test_floats_divide_and_take_powers_as_in_numpy():
    functions = [np.floor_divide, np.remainder, np.fmod, np.power]

    @zl.kernel
    def apply_each(x, y):
        out = zl.empty((len(functions), x.shape[0]))
        for cols in zl.grid(x.shape[0], tile=8):
            for row, function in enumerate(functions):
                out[row, cols] = function(x[cols], y[cols])
        return out

    x, y = (
        each.ravel() for each in np.meshgrid([0, 1, -1, 2.5, -7, np.nan], [0, 1, -3, 0.75, np.inf, -np.inf, np.nan])
    )
    with np.errstate(all="ignore"):
        expected = [function(x, y) for function in functions]
    check(apply_each, (x.astype(np.float32), y.astype(np.float32)), expected, 1e-6)


KEYS = {
    "whole rows": np.s_[1, 2],
    "from the end": np.s_[-1, :, -2],
    "slices": np.s_[0, 1:3, -4:],
    "steps": np.s_[1, ::2, ::-1],
    "new axis": np.s_[0, :, None, 3],
    "ellipsis": np.s_[..., 1],
    "element": np.s_[1, 2, 3],
    "element as a matrix": np.s_[None, 1, 2, 3, None],
    "gathered rows": (0, "i", slice(None)),
    "gathered columns": (slice(None), 1, "i"),
    "gathers apart": ("i % 2", slice(None), "i"),
    "paired gathers": (0, "i", "i"),
    "a matrix of indices": (1, "i[:, None]", "i"),
    "a gather and a new axis": (None, 1, 0, "i"),
}


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_indexing_means_what_it_does_in_numpy(key):
    def with_indices(i):
        return tuple(
            {"i": i, "i % 2": i % 2, "i[:, None]": i[:, None]}[part] if isinstance(part, str) else part for part in key
        )

    x, indices = data(2, 5, 6), np.array([4, 0, 2], np.int32)
    part = x[with_indices(indices)]

    @zl.kernel
    def move(x, indices):
        read, total, written = zl.empty(part.shape), zl.empty(()), zl.zeros(x.shape)
        for _ in zl.grid(1):
            tile = x[with_indices(indices[:])]
            read[...] = tile
            total[()] = (tile + 1).sum()
            written[with_indices(indices[:])] = tile + 1
        return read, total, written

    written = np.zeros_like(x)
    written[with_indices(indices)] = part + 1
    check(move, (x, indices), (part, (part + 1).sum(), written))


def test_slices_may_start_at_traced_places():
    @zl.kernel
    def windows(x, starts, width):
        out = zl.empty((starts.shape[0], 3))
        for i in zl.grid(starts.shape[0], tile=None):
            start = starts[i]
            out[i, 0] = (x[start : start + 4] + 1).sum()
            out[i, 1] = x[i * width : (i + 1) * width].max()
            out[i, 2] = x[: x.shape[0] // 2].sum()
        return out

    x, starts = data(10), np.array([0, 3, 8], np.int32)
    expected = [[(x[s : s + 4] + 1).sum(), x[i * 3 : i * 3 + 3].max(), x[:5].sum()] for i, s in enumerate(starts)]
    check(windows, (x, starts, 3), expected)


def test_ranges_shift():
    @zl.kernel
    def join(a, b):
        out = zl.empty(a.shape[0] + b.shape[0])
        for part in zl.grid(b.shape[0], tile=4):
            out[part + a.shape[0]] = b[part]
        for part in zl.grid(a.shape[0], tile=4):
            out[part] = a[part]
        return out

    check(join, (data(5), data(7)), np.concatenate([data(5), data(7)]), 0)


def test_no_index_leaves_its_array():
    @zl.kernel
    def embed(table, ids):
        out = zl.empty((ids.shape[0], table.shape[1]))
        counts = zl.zeros(table.shape[0], zl.int32)
        for rows in zl.grid(ids.shape[0], tile=4):
            out[rows, :] = table[ids[rows], :]
            zl.atomic_add(counts[ids[rows]], 1)
        return out, counts

    table, ids = data(4, 3), np.array([3, 0, -1, 4, 2**40, 3])
    expected = np.where(((ids >= 0) & (ids < 4))[:, None], table[ids % 4], 0)
    check(embed, (table, ids), (expected, [1, 0, 0, 2]), 0)


def test_atomic_adds_go_into_filled_results():
    @zl.kernel
    def totals(x):
        columns, everything = zl.full(x.shape[1], 0.5), zl.zeros(())
        for rows, cols in zl.grid(x.shape, tile=(8, 16)):
            zl.atomic_add(columns[cols], x[rows, cols].sum(0))
            zl.atomic_add(everything, (x[rows, cols] + 1).sum())
        return {"columns": columns, "total": [everything, None]}

    x = small_integers(50, 21)
    result = totals(x)
    np.testing.assert_array_equal(result["columns"], x.sum(0) + 0.5)
    assert result["total"] == [(x + 1).sum(), None]


def test_an_argument_is_written_in_place():
    @zl.kernel
    def axpy(y, x, alpha=2.0):
        for part in zl.grid(y.shape[0]):
            y[part] += alpha * x[part]

    memory, x = small_integers(20), small_integers(10, seed=1)
    expected = memory.copy()
    expected[::2] += 5 * x
    assert axpy(memory[::2], x) is None
    axpy.interpret(x=x, y=memory[::2], alpha=3.0)
    np.testing.assert_array_equal(memory, expected)
    with pytest.raises(ValueError, match="read-only"):
        axpy(np.broadcast_to(x, (10,)), memory[:10])
    with pytest.raises(ValueError, match="overlaps"):
        axpy(x, x)


def test_one_grid_hands_on_to_the_next_and_kernels_call_kernels():
    @zl.kernel
    def partial_sums(x):
        sums = zl.scratch(zl.cdiv(x.shape[0], 16))
        for part in zl.grid(x.shape[0], tile=16):
            sums[part.start // 16] = x[part].sum()
        return sums

    @zl.kernel
    def total(x):
        out = zl.zeros(())
        sums = partial_sums(x)
        for part in zl.grid(sums.shape[0], tile=4):
            zl.atomic_add(out[()], sums[part].sum())
        return out

    check(total, (small_integers(99),), small_integers(99).sum(), 0)


@zl.kernel
def scaled(x, alpha, shift):
    out, rest = zl.empty(x.shape, x.dtype), 1 - alpha
    for part in zl.grid(x.shape[0], tile=4):
        result = x[part] * rest + shift
        assert result.dtype == x.dtype
        out[part] = result
    return out


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_float_argument_takes_the_dtype_of_what_it_meets(dtype):
    x = data(7, dtype=dtype)
    np.testing.assert_array_equal(scaled(x, 0.1, 3), x * (1 - 0.1) + 3)


def test_an_array_of_no_axes_serves_as_a_number():
    x = data(7)
    check(scaled, (x, np.array(0.25, np.float32), np.array(3, np.int32)), x * 0.75 + 3)
