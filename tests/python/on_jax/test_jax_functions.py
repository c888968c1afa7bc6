"""Masks and score functions that are written with jnp and lax, against what JAX itself makes of them."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax
from jax_reference import assert_trees_close, dense, on_every_pair, qkv, with_gradients
from reference import compiles

import zellige as zl
from zellige.jax._jaxpr import as_tile

N = 40
RANDOM = np.random.default_rng(0)
ROW, GRID = RANDOM.integers(-50, 50, 13, np.int32), RANDOM.integers(-50, 50, (5, 7), np.int32)


def assert_same_integers(functions):
    """Each gives an integer for x and y from -N/2 on. One mask compares them all with JAX's, a head for each."""
    positions = np.arange(N, dtype=np.int32) - N // 2

    def values(x, y):
        return [jnp.asarray(function(x, y)).reshape(()).astype(np.int32) for function in functions]

    expected = jax.jit(jax.vmap(jax.vmap(values, (None, 0)), (0, None)))(positions, positions)
    table = zl.table(np.stack(expected))

    def mask(b, h, i, j):
        return lax.select_n(h, *values(i - N // 2, j - N // 2)) == table[h, i, j]

    agrees = zl.plan(mask, N, N, heads=len(functions)).to_dense()[0].all(axis=(1, 2))
    assert [inspect.getsource(f).strip() for f, right in zip(functions, agrees, strict=True) if not right] == []


def test_integer_arithmetic_is_jaxs():
    assert_same_integers(
        [
            lambda x, y: x % y,
            lambda x, y: x // y,
            lambda x, y: lax.rem(x, y),
            lambda x, y: lax.div(x, y),
            lambda x, y: lax.rem(x, 0) + lax.div(y, 0) + x % 0,
            lambda x, y: x % -7 + 100 * (y // 6),
            lambda x, y: x * 2**30 + y,
            lambda x, y: x.astype(np.int8) * y.astype(np.int8) // 3,
            lambda x, y: x.astype(np.uint32) // y.astype(np.uint32),
            lambda x, y: (x.astype(np.uint32) * np.uint32(2654435761) ^ y.astype(np.uint32)) >> 13,
            lambda x, y: (x.astype(np.uint8) - y.astype(np.uint8)) < 100,
            lambda x, y: (x << y) ^ (x >> y),
            lambda x, y: lax.shift_right_logical(x.astype(np.int32), y.astype(np.int32)),
            lambda x, y: lax.shift_right_arithmetic(x.astype(np.uint8), y.astype(np.uint8)),
            lambda x, y: x**7 + y**67,
            lambda x, y: jnp.sign(x) * jnp.abs(y) + jnp.clip(x, -3, y) + lax.clamp(-2, x, 5) - ~y,
            lambda x, y: ((x > 0) != (y > 0)) | ((x > 5) < (y > 5)) & ~(x == y),
            lambda x, y: lax.cond(x > y, lambda: x * y, lambda: 3) + lax.switch(x, [jnp.negative, jnp.square], y),
            lambda x, y: jnp.round(x / 4) + 100 * lax.round(y / 4) + jnp.ceil(x / 8) * jnp.floor(y / 8),
            lambda x, y: 8 * lax.rem(x / 2, y / 4) + jnp.isfinite(x / y),
            lambda x, y: 8.5 * zl.sin(x / 4) + 8.5 * jnp.cos(y / 4) + 8.5 * zl.sigmoid(x - y),
            lambda x, y: (x * 13.7).astype(jnp.bfloat16) * 8,
        ]
    )


def test_indexing_is_jaxs():
    row, grid = jnp.asarray(ROW), jnp.asarray(GRID)
    assert_same_integers(
        [
            lambda x, y: row[x // 2],
            lambda x, y: jnp.take(row, x, fill_value=0) + jnp.take(row, y, mode="wrap") + row.at[x].get(mode="clip"),
            lambda x, y: row.take(x, fill_value=3) + row.at[y].get(mode=lax.GatherScatterMode.CLIP),
            lambda x, y: row.at[x // 2].get() + jnp.take(row, y // 2) + row.at[x].get(mode="fill"),
            lambda x, y: jnp.take_along_axis(row, y[None], axis=0, fill_value=-1) + row.take(x, mode="clip"),
            lambda x, y: sum(row.at[x].get(mode=mode) for mode in ("clip", "fill")) + row.at[y].get(mode="clip"),
            lambda x, y: jax.vmap(jax.jit(lambda r: r.at[x].get(mode="clip") + lax.dynamic_slice(r, [y], [1])))(grid)[
                2
            ],
            lambda x, y: grid[x // 4, y // 3],
            lambda x, y: grid[x // 4][y // 3] + grid[:, y // 3][2] + grid.T[x // 3, 1],
            lambda x, y: grid.at[x, y].get(mode="fill", fill_value=99),
            lambda x, y: row[as_tile(x // 2)] + grid[as_tile(x // 4), as_tile(y // 3)],
            lambda x, y: row[x.astype(np.uint8) % 13],
            lambda x, y: lax.dynamic_slice(row, (x,), (4,))[y % 4] + lax.dynamic_index_in_dim(row, x),
            lambda x, y: jnp.take_along_axis(grid[x // 4], y[None] // 3, axis=0),
            lambda x, y: jnp.sum(x >= row) + jnp.any(y == ROW) + jnp.max(grid[x // 4] * y),
            lambda x, y: jnp.stack([x, y, x + y])[y % 3],
            lambda x, y: jnp.cumsum(row)[x // 2] + (jnp.arange(9) ** 2)[y // 3] + jnp.array([4, 5, 6])[x // 7],
            lambda x, y: jax.jit(lambda z: jnp.asarray(ROW)[z])(x // 2),
            lambda x, y: zl.where(x > y, zl.table(GRID)[x // 4, y // 3], zl.maximum(zl.table(row)[y // 2], -9)),
        ]
    )


READS = {
    "subscript": lambda row, j: row[j],
    "array subscript": lambda row, j: row[as_tile(j)][0, 0],
    "table": lambda row, j: zl.table(ROW)[jnp.positive(j)],
    "get": lambda row, j: row.at[j].get(),
    "get of an array": lambda row, j: row.at[j[None]].get()[0],
    "get with a promise": lambda row, j: row.at[j].get(mode="promise_in_bounds"),
    "get around a clip": lambda row, j: row.at[j + 0 * row.at[j].get(mode="clip")].get(),
    "get beside a clip": lambda row, j: 0 * row.at[j].get(mode="clip") + row.at[j].get(),
    "get under jit": lambda row, j: jax.jit(lambda x, n: x.at[n].get())(row, j),
    "get with no mode after all": lambda row, j: row.at[j].get(mode="clip" if row.ndim > 1 else None),
    "get with a filler that JAX ignores": lambda row, j: row.at[j].get(fill_value=0),
    "vmap over arrays": lambda row, j: jax.vmap(lambda x: x[j])(jnp.stack([row, row]))[1],
    "vmap over indices": lambda row, j: jax.vmap(lambda n: row[n])(j + jnp.zeros(2, j.dtype))[1],
    "vmap over jit": lambda row, j: jax.vmap(jax.jit(lambda x: x[j]))(jnp.stack([row, row]))[1],
    "take with no filler after all": lambda row, j: jnp.take(row, j, fill_value=None),
    "take of floats": lambda row, j: jnp.take(row / 2, j),
    "take of bools": lambda row, j: jnp.take(row > 0, j),
    "take of unsigned integers": lambda row, j: jnp.take((row > 0).astype(np.uint8), j),
    "take": lambda row, j: jnp.take(row, j),
    "take as a method": lambda row, j: row.take(j),
    "take_along_axis": lambda row, j: jnp.take_along_axis(row, j[None], axis=0)[0],
}


@pytest.mark.parametrize("form", READS)
@pytest.mark.parametrize("shift", [-14, 1])
def test_a_subscript_beyond_an_array_is_refused_unless_nothing_depends_on_it(shift, form):
    read = functools.partial(READS[form], jnp.asarray(ROW))
    with pytest.raises(ValueError, match="the mask reads index"):
        zl.plan(lambda b, h, i, j: read(j + shift) > 0, 1, 13).to_dense()
    found = zl.plan(lambda b, h, i, j: (j % 12 == 0) | (read(j + shift) > 0), 1, 13).to_dense().ravel()
    np.testing.assert_array_equal(found[1:12], ROW[np.arange(1, 12) + shift] > 0)


PREPARED = {
    "subscript": lambda row, ids: row[ids],
    "take": lambda row, ids: jnp.take(row, ids),
    "arithmetic": lambda row, ids: jnp.minimum(row[ids] * 2, 999) // 2,
    "moved": lambda row, ids: jnp.concatenate([row, row[ids][::-1]])[13:][::-1],
    "rows": lambda row, ids: jnp.stack([row, 0 * row], 1)[ids].sum(1),
    "columns": lambda row, ids: jnp.stack([row, row])[:, ids].T[:, 1],
    "as an index": lambda row, ids: row[jnp.arange(13)[ids]],
    "gathered again": lambda row, ids: row[ids][jnp.arange(4)],
    "table": lambda row, ids: zl.table(row)[ids],
    "made a table": lambda row, ids: zl.table(row[ids]),
}


@pytest.mark.parametrize("form", PREPARED)
def test_a_subscript_that_depends_on_no_position_is_judged_too(form):
    def visible(ids, guard=lambda j: False):
        def mask(b, h, i, j):
            return guard(j) | (PREPARED[form](jnp.asarray(ROW), jnp.asarray(ids))[jnp.positive(j)] > 0)

        return zl.plan(mask, 1, 4).to_dense().ravel().tolist()

    assert visible([3, -1, 12, 0]) == (ROW[[3, -1, 12, 0]] > 0).tolist()
    for stray in (13, -14):
        with pytest.raises(ValueError, match=f"the mask reads index {stray}"):
            visible([3, -1, stray, 0])
    assert visible([3, -1, 13, 0], lambda j: j == 2) == [ROW[3] > 0, ROW[-1] > 0, True, ROW[0] > 0]


@pytest.mark.parametrize(
    ("bias", "expected"),
    [
        (lambda x, ids, i: x[ids][i], [1, np.nan, 1]),
        (lambda x, ids, i: x[ids[1]], [np.nan] * 3),
        (lambda x, ids, i: x[ids[0]] + x[-4], [1, 1, 1]),
        (lambda x, ids, i: jnp.sort(x[ids])[i], [np.nan] * 3),
        (lambda x, ids, i: jnp.where(ids < 4, x[ids], 0)[i], [1, 1, 1]),
        (lambda x, ids, i: (x[ids] * (ids < 4))[i], [1, 1, 1]),
        (lambda x, ids, i: jax.nn.relu(jnp.pad(x[ids], (1, 0)))[i], [1, 1, np.nan]),
        (lambda x, ids, i: ((ids < 4) & (x[ids] > 0))[i], [1, 1, 1]),
        (lambda x, ids, i: x.at[ids].get(mode="clip")[i], [1, 1, 1]),
    ],
)
def test_such_a_subscript_gives_nan_rows_if_it_is_traced(bias, expected):
    def attend(q, ids, x):
        return zl.attention(q, q, q, score=lambda s, b, h, i, j: s + bias(x, ids, i) * j)

    out = jax.jit(attend)(np.ones((1, 3, 16), np.float32), np.int32([0, 4, -4]), np.float32([1, 2, 3, 4]))
    np.testing.assert_allclose(out[0, :, 0], expected, rtol=1e-6)


def test_a_table_from_a_subscript_keeps_its_gradient_under_vmap():
    q = jnp.asarray(RANDOM.standard_normal((1, 3, 16), np.float32))

    def loss(x, ids, take):
        def score(s, b, h, i, j):
            return s + jax.nn.softplus(take(x, ids))[j] * take(x, ids[0])

        return zl.attention(q, q[:, ::-1], q, score=score).sum()

    x, ids = np.float32([1, 2, 3, 4]), np.int32([[0, 3, -2], [2, 2, 1]])
    found, expected = (
        jax.jit(jax.vmap(jax.grad(functools.partial(loss, take=take)), (None, 0)))(x, ids)
        for take in (lambda x, ids: x[ids], lambda x, ids: x.at[ids].get(mode="clip"))
    )
    assert abs(expected).max() > 0.01
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_a_constant_subscript_is_judged_in_a_function_that_needs_no_jaxpr():
    row = jnp.asarray(ROW)
    assert zl.plan(lambda b, h, i, j: j > row[12], 1, 60).to_dense().sum() == (np.arange(60) > ROW[12]).sum()
    with pytest.raises(ValueError, match="the mask reads index 13"):
        zl.plan(lambda b, h, i, j: j > row[13], 1, 60).to_dense()


@pytest.mark.skipif(not hasattr(jax, "ds"), reason="needs jax.ds")
def test_a_slice_that_runs_past_an_array_is_refused():
    def mask(b, h, i, j):
        return jnp.asarray(ROW)[jax.ds(j, 3)].sum() > 0

    np.testing.assert_array_equal(zl.plan(mask, 1, 11).to_dense().ravel(), np.convolve(ROW, [1, 1, 1], "valid") > 0)
    with pytest.raises(ValueError, match="the mask reads index 11"):
        zl.plan(mask, 1, 12).to_dense()


def test_a_traced_index_beyond_an_array_gives_nan_rows():
    def attend(q, places, bias):
        return zl.attention(q, q, q, score=lambda s, b, h, i, j: s + bias.at[places[i]].get() * j)

    places = np.int32([0, 3, 4, -4, -5, 1])
    out = jax.jit(attend)(np.ones((1, 6, 16), np.float32), places, np.float32([1, 2, 3, 4]))
    np.testing.assert_allclose(out[0, :, 0], [1, 1, np.nan, 1, np.nan, 1], rtol=1e-6)


def test_a_negative_index_counts_from_the_end_in_either_kind_of_function():
    expected = np.concatenate([ROW, ROW]) > 0
    for table in (zl.table(ROW), zl.table(jnp.asarray(ROW))):
        for subtract in (np.subtract, jnp.subtract):
            plan = zl.plan(lambda b, h, i, j, table=table, subtract=subtract: table[subtract(j, 13)] > 0, 1, 26)
            np.testing.assert_array_equal(plan.to_dense().ravel(), expected)


def test_a_function_goes_to_jax_even_if_it_fails_before_calling_it():
    for mask in (lambda b, h, i, j: jnp.any(j == ROW), lambda b, h, i, j: jnp.any(j.astype(i.dtype) == ROW)):
        np.testing.assert_array_equal(zl.plan(mask, 1, N).to_dense().ravel(), np.isin(np.arange(N), ROW))


def test_x64_keeps_jaxs_wide_values():
    with jax.enable_x64():
        assert_same_integers(
            [
                lambda x, y: x.astype(np.int64) * 2**40 // (2**33 + y.astype(np.int64)),
                lambda x, y: lax.shift_right_logical(x.astype(np.int64), 3 * y.astype(np.int64) + 9) % 1000003,
                lambda x, y: jnp.mod(x, jnp.uint32(7)),
                lambda x, y: (jnp.where(x > y, 0.1, 0.3) - 0.1) * 1e9,
            ]
        )


def test_float_functions_and_their_gradients_are_jaxs():
    functions = [
        lambda s, w: jnp.tanh(s * w) + jnp.exp(-jnp.square(s)) + jnp.exp2(w) * jax.scipy.special.erf(s),
        lambda s, w: jnp.log1p(s * s / 50) * 50 + jnp.expm1(s / 40 + w) * 20,
        lambda s, w: jnp.log(2 + s * s) + jnp.sqrt(1 + s**4) + lax.rsqrt(2 + w) * s + (2 + w) ** s * (3 + w) ** -2,
        lambda s, w: jax.nn.sigmoid(100 * s + w) + jax.nn.gelu(s) + jax.nn.silu(s + w),
        lambda s, w: s * (jax.nn.softplus(w) + jax.nn.relu(w)) + jnp.logaddexp(s, w) + jnp.clip(s, -1, w),
        lambda s, w: lax.cond(s > 0, lambda: w * jnp.sqrt(s + 1), lambda: jnp.log(1 - s) * w),
    ]

    def use(attention, q, k, v, weights, scale):
        def score(s, b, h, i, j):
            w = (weights * jnp.cos(scale))[j % 3] + lax.stop_gradient(weights)[0]
            return lax.select_n(h, *(function(s, w) for function in functions)) * scale

        return attention(q, k, v, score=score)

    arguments = *qkv(30, heads=len(functions)), jnp.array([0, 0.5, -0.4]), jnp.float32(0.7)
    found, expected = (jax.jit(with_gradients(functools.partial(use, f)))(*arguments) for f in (zl.attention, dense))
    assert_trees_close(found, expected, 1e-4)


def test_numpy_arrays_and_tensors_take_such_functions_too(attention):
    ids, slopes = jnp.arange(N) // 15, jnp.array([0.1, 0.3])
    functions = {
        "mask": lambda b, h, i, j: jnp.logical_and(ids[i] == ids[j], j <= i),
        "score": lambda s, b, h, i, j: s - slopes[h] * jnp.abs(i - j),
    }
    arrays = reference.random_qkv(N, heads=2)
    with jax.default_matmul_precision("highest"):  # or a GPU rounds the reference to tf32
        expected = jax.jit(functools.partial(dense, **functions))(*arrays)
    assert_trees_close(attention(*arrays, **functions), expected)


def test_new_numbers_and_tables_are_seen_and_compile_nothing():
    arrays, counts = reference.random_qkv(N), set()

    def mask(b, h, i, j):
        return jnp.where(ids[i] == ids[j], jnp.abs(i - j) <= width, j < limit)

    for width, limit, length in [(3, 0, 10), (0, 1, 25), (17, jnp.int32(9), 7)]:  # noqa: B007
        ids = jnp.arange(N) // length
        visible = on_every_pair(mask, 0, 0, np.arange(N)[:, None], np.arange(N))
        assert_trees_close(zl.attention(*arrays, mask), reference.dense(*arrays, np.asarray(visible))[0])
        counts.add(compiles())
    assert len(counts) == 1


def test_an_unsupported_primitive_is_named_with_the_users_line():
    def score(s, b, h, i, j):
        wave = lax.lgamma(s)
        return s + wave

    def attend(edges):
        return zl.attention(*qkv(N), lambda b, h, i, j: jnp.searchsorted(edges, i) >= j)

    key = jax.random.key(0)
    with pytest.raises(zl.CompileError, match=r"(?s)\[score\] the JAX primitive `lgamma`.*wave = lax.lgamma\(s\)"):
        zl.attention(*qkv(N), score=score)
    with pytest.raises(zl.CompileError, match="the JAX primitive `random_fold_in`"):
        zl.attention(*qkv(N), score=lambda s, b, h, i, j: s + jax.random.normal(jax.random.fold_in(key, i)))
    with pytest.raises(
        zl.CompileError, match=r"(?s)\[mask\] the JAX primitive `(scan|SearchSorted)`.*jnp.searchsorted"
    ):
        jax.jit(attend)(jnp.arange(4))


def test_a_mask_that_captures_no_tracer_falls_back_to_the_host():
    def mask(b, h, i, j):
        return lax.lgamma(i - j + 0.5) >= 0

    with pytest.warns(UserWarning, match="evaluated on the host.*`lgamma`"):
        found = jax.jit(with_gradients(lambda *arrays: zl.attention(*arrays, mask)))(*qkv(N))
    assert_trees_close(found, jax.jit(with_gradients(lambda *arrays: dense(*arrays, mask)))(*qkv(N)))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvps(lambda tangent, result, x: tangent)


@pytest.mark.parametrize(
    ("role", "function", "message"),
    [
        ("mask", lambda b, h, i, j: jnp.abs(i - j) < 3 and j < 5, r"Write `\(a\) & \(b\)`"),
        ("mask", lambda b, h, i, j: jnp.abs(i - j), "must return a boolean, but returns int64"),
        ("mask", lambda b, h, i, j: jnp.arange(3) < i, r"one value for each position, but returns bool\[3\]"),
        ("score", lambda s, b, h, i, j: jnp.tanh(s) + ROW[j], r"wrap tables in `zl.table\(...\)`"),
        ("score", lambda s, b, h, i, j: jnp.tanh(s) + undefined, "NameError"),  # noqa: F821
        ("score", lambda s, b, h, i, j: straight_through(s), "`straight_through` has a derivative of its own"),
        ("score", lambda s, b, h, i, j: jnp.sum(s * jnp.ones(300)), "`reduce_sum`.*1 to 256 elements"),
        ("score", lambda s, b, h, i, j: jnp.asarray(s).astype(jnp.float8_e5m2fnuz) + 1, "gives float8_e5m2fnuz"),
    ],
)
def test_faults_are_explained_with_their_line(role, function, message):
    with pytest.raises(zl.CompileError, match=f'(?s){message}.*test_jax_functions.py", line'):
        zl.attention(*qkv(8), **{role: function})
