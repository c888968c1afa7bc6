import hashlib

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from frameworks import all_frameworks, jax_must_not_lower
from paged_reference import Sequence, expected, pack, sequences
from reference import assert_close, bfloat16, compiles, finish

import zellige as zl

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
MIXED = [(1, 1500), (70, 200), (0, 9), (3, 700), (1, 1), (17, 17)]


def check(batch, arrays, call=zl.paged_attention, **options):
    out, lse = call(*arrays, return_lse=True, **options)
    wanted, wanted_lse = expected(batch, **options)
    live = len(wanted)
    assert (out.shape, out.dtype, lse.dtype) == (arrays[0].shape, arrays[0].dtype, np.float32)
    assert_close(out[:live], wanted)
    np.testing.assert_allclose(lse[:live], wanted_lse, rtol=1e-5, atol=1e-4, equal_nan=False)
    assert (out[live:] == 0).all()
    assert np.isneginf(lse[live:]).all()


def int32(*values):
    return np.array(values, np.int32)


def ramp(q_len, kv_len, pages):
    """In pages of 4. With q = 0 and v[j] = j, each output is the mean of the visible keys' positions."""
    cache, j = np.full((8, 4, 2, 16), np.nan, np.float32), np.arange(kv_len)
    cache[np.array(pages)[j // 4], j % 4] = j[:, None, None]
    return np.zeros((q_len, 1, 16), np.float32), cache, int32(kv_len), int32(pages), int32(0, q_len), int32(1)


@pytest.mark.parametrize(
    ("q_len", "kv_len", "pages", "means"),
    [(2, 5, [3, 0], [1.5, 2]), (1, 13, [5, 2, 7, 1], [6]), (1, 12, [4, 6, 0], [5.5])],
)
def test_a_ramp_gives_the_mean_of_the_visible_positions(q_len, kv_len, pages, means):
    np.testing.assert_allclose(zl.paged_attention(*ramp(q_len, kv_len, pages))[:, 0, 0], means, rtol=1e-6)


@pytest.mark.parametrize("page", [-1, 8, 2**31 - 1])
def test_only_a_needed_page_must_be_in_range(page):
    arrays = ramp(1, 12, [4, 6, 0])
    zl.validate_pages(*arrays)
    arrays[3][0, 1] = page
    for call in (zl.validate_pages, zl.paged_attention):
        for window in (None, 5):
            with pytest.raises(ValueError, match=rf"needs page_indices\[0, 1\], which is {page}, .* 8 pages"):
                call(*arrays, sliding_window=window)
    zl.validate_pages(*arrays, sliding_window=4)
    for give in (np.asarray, jnp.asarray):
        np.testing.assert_allclose(zl.paged_attention(*map(give, arrays), sliding_window=4), 9.5, rtol=1e-6)
    assert np.isnan(zl.paged_attention(*map(jnp.asarray, arrays), sliding_window=5)).all()
    assert (zl.append_kv(arrays[0], arrays[0], *arrays[1:])[0, 3] == 0).all()


# Of the sequences (2, 9), (20, 30) and (1, 5): the table, the entry, its value, the message, and the faulty sequences.
FAULTS = [
    (1, (1, 1), -1, r"needs page_indices\[1, 1\], which is -1", [1]),
    (0, 1, 19, "sequence 1 has 20 queries but only 19 keys", [1]),
    (0, 2, -5, "only -5 keys", [2]),
    (0, 0, 2**31 - 1, r"kv_lens\[0\] is 2147483647", [0]),
    (2, 2, 1, "sequence 1 the rows from 2 up to 1", [0, 1, 2]),
    (2, 3, 99, "sequence 2 the rows from 22 up to 99", [0, 1, 2]),
    (3, 0, 99, "num_seqs is 99", [0, 1, 2]),
    (3, 0, -1, "num_seqs is -1", [0, 1, 2]),
]


@pytest.mark.parametrize(("table", "entry", "value", "message", "faulty"), FAULTS)
def test_faulty_tables_are_refused_or_spoil_just_their_sequences(table, entry, value, message, faulty):
    batch = sequences([(2, 9), (20, 30), (1, 5)])
    q, cache, *tables = pack(batch)
    is_faulty = np.repeat(np.isin(range(3), faulty), [2, 20, 1])
    new = np.broadcast_to(np.arange(1, len(q) + 1, dtype=np.float32)[:, None, None], (len(q), 2, 16))
    right = zl.append_kv(new, new, np.zeros_like(cache), *tables)
    tables[table][entry] = value

    empty = np.zeros_like(cache)
    with pytest.raises(ValueError, match=rf"\[append_kv\] .*{message}"):
        zl.append_kv(new, new, empty, *tables)
    assert not empty.any()
    with pytest.raises(ValueError, match=rf"\[paged_attention\] .*{message}"):
        zl.paged_attention(*map(torch.from_numpy, (q, cache, *tables)))

    written = jax.jit(zl.append_kv)(new, new, empty, *tables)
    np.testing.assert_array_equal(written, np.where(np.isin(right - 1, np.flatnonzero(is_faulty)), 0, right))
    out, lse = (np.asarray(x[:23]) for x in zl.paged_attention(jnp.asarray(q), cache, *tables, return_lse=True))
    assert np.isnan(out[is_faulty]).all()
    assert np.isnan(lse[is_faulty]).all()
    assert_close(out[~is_faulty], expected(batch)[0][~is_faulty])


def test_two_tokens_share_a_slot_only_if_they_are_equal():
    cache, new = np.zeros((3, 4, 2, 16), np.float32), np.ones((5, 1, 16), np.float32)
    tables = int32(6, 7), int32([0, 2], [1, 2]), int32(0, 3, 5), int32(2)
    other = new.copy()
    other[3, 0, 15] = 2
    with pytest.raises(ValueError, match="the tokens 2 and 3, which differ, to slot 1 of page 2"):
        zl.append_kv(new, other, cache, *tables)
    assert not cache.any()
    assert zl.append_kv(new, new, cache, *tables)[:, :, 1, 0].tolist() == [[0, 0, 0, 1], [0] * 4, [1, 1, 1, 0]]


@pytest.mark.parametrize("padding", [0, 1024])
def test_in_jax_a_slot_that_two_tokens_disagree_on_spoils_those_who_read_it(padding):
    k, v, q = np.random.default_rng(0).standard_normal((3, 8 + padding, 1, 16), np.float32) + 1
    k[3], v[3] = k[1], v[1]  # so only the slot after theirs is disputed
    tables = int32(3, 3, 2), int32([0], [0], [1]), int32(0, 3, 5, 7), int32(3)
    cache = zl.append_kv(k, v, jnp.zeros((2, 4, 2, 16)), *tables)
    out = np.asarray(zl.paged_attention(q, cache, *tables))
    assert np.isnan(out[[2, 4]]).all()
    for rows in slice(0, 2), slice(5, 7):
        assert_close(out[rows], expected([Sequence(q[rows], np.concatenate([k[rows], v[rows]], 1))])[0])


def test_a_sequence_with_no_new_tokens_may_hold_anything():
    batch = sequences([(2, 9), (0, 30), (1, 5)])
    arrays = pack(batch)
    arrays[2][1], arrays[3][1] = 2**30, -1
    check(batch, arrays)
    assert_close(np.asarray(jax.jit(zl.paged_attention)(*arrays))[:3], expected(batch)[0])


# Each is a compile, so the lengths vary within a model, and no model recurs.
@pytest.mark.parametrize(
    ("page_size", "model", "options"),
    [
        (16, {}, {}),
        (1, {"heads": 3, "kv_heads": 3, "size": 7}, {"scale": -0.3, "sliding_window": 0}),
        (7, {"heads": 7, "kv_heads": 1, "size": 40, "dtype": bfloat16}, {"sinks": np.linspace(-3, 6, 7, dtype="f4")}),
        (256, {"dtype": np.float16, "cache_dtype": E5M2}, {"k_scale": 0.5, "v_scale": 3.0, "soft_cap": 2.0}),
        (32, {"heads": 6, "cache_dtype": E4M3}, {"k_scale": 1.7, "v_scale": 0.1, "sliding_window": 0}),
        (48, {"heads": 130, "kv_heads": 1, "size": 4, "cache_dtype": bfloat16}, {"sliding_window": 0}),
    ],
)
def test_random_ragged_batches(page_size, model, options):
    random = np.random.default_rng(page_size)
    for seed in range(8):
        if "sliding_window" in options:
            options = {**options, "sliding_window": int(random.choice([1, 2, 63, 64, 100, 700, 2**40]))}
        q_lens = random.choice([0, 1, 1, 1, 2, 5, 16, 17, 64, 65, 130], random.integers(1, 6))
        lengths = [(n, n + random.choice([0, 1, 63, 64, random.integers(1800 if n < 17 else 200)])) for n in q_lens]
        batch, window = sequences(lengths, seed=seed, **model), options.get("sliding_window")
        arrays = pack(batch, page_size, window=window, spare=random.integers(3, size=3), seed=seed)
        zl.validate_pages(*arrays, sliding_window=window)
        check(batch, arrays, **options)


def test_many_sequences_and_one_that_takes_every_split():
    batch = sequences([(1, 40_000), *[(n % 3, 2 + n % 40) for n in range(1100)], (4, 20_000), (20, 30)])
    check(batch, pack(batch))


def test_huge_scores_and_a_scale_of_zero():
    batch = sequences([(1, 1500), (20, 90)])
    check(batch, pack(batch), scale=0.0)
    for x in batch:
        x.q[:], x.kv[:, 0::2] = 2.0**20, -(2.0**20)
    check(batch, pack(batch))


@all_frameworks
def test_each_framework_appends_and_attends(framework):
    batch = sequences(MIXED)
    q, cache, *tables = pack(batch)
    new = np.concatenate([*(x.kv[len(x.kv) - len(x.q) :] for x in batch), np.zeros((3, 4, 16), np.float32)])
    stale = cache.copy()
    stale[np.isin(cache[:, :, 0, 0], new[:, 0, 0])] = np.nan
    written = framework.call(zl.append_kv, new[:, 0::2], new[:, 1::2], stale, *tables)
    np.testing.assert_array_equal(written, cache)
    check(
        batch, (q, written, *tables), lambda *arrays, **options: framework.call(zl.paged_attention, *arrays, **options)
    )


def test_any_strides_and_empty_arrays():
    batch = sequences(MIXED[1:])
    q, cache, kv_lens, table, rows, live = pack(batch)
    backwards = kv_lens[::-1].copy()[::-1]
    check(batch, (np.asfortranarray(q), np.asfortranarray(cache), backwards, np.asfortranarray(table), rows, live))
    assert zl.paged_attention(q[:0], cache, kv_lens, table, rows, live).shape == (0, 4, 16)
    for arrays in ((cache, kv_lens, table, rows), (cache[:0], kv_lens[:0], table[:0], rows[:1])):
        assert (zl.paged_attention(q, *arrays, int32(0)) == 0).all()
    for arrays in ((cache, kv_lens, table[:, :0]), (cache[:0], kv_lens, table)):
        assert np.isnan(jax.jit(zl.paged_attention)(q, *arrays, rows, live)[: rows[live[0]]]).all()


def test_a_sequence_has_the_same_bits_in_any_batch_and_compiles_nothing():
    batch = sequences([*MIXED, (1, 20_000)])
    arrays = pack(batch, spare=(300, 70, 5000))
    together, before = zl.paged_attention(*arrays, return_lse=True), compiles()
    for x, row in zip(batch, arrays[4], strict=False):
        for others in ([], batch[:2]):
            own = zl.paged_attention(*pack([x, *others], spare=(0, 0, 0), seed=1), return_lse=True)
            for mine, theirs in zip(own, together, strict=True):
                np.testing.assert_array_equal(mine[: len(x.q)], theirs[row : row + len(x.q)])
    assert compiles() == before


def test_the_bits_do_not_depend_on_the_threads(python, tmp_path):
    arrays = pack(sequences([*MIXED, (1, 20_000)]))
    np.savez(tmp_path / "batch.npz", *arrays)
    source = """
        import hashlib, numpy, zellige
        print(hashlib.sha256(zellige.paged_attention(*numpy.load("batch.npz").values())).hexdigest())
    """
    here = hashlib.sha256(zl.paged_attention(*arrays)).hexdigest()
    for threads in ("1", "5"):
        assert finish(python(source, OMP_NUM_THREADS=threads)).strip() == here
    assert hashlib.sha256(np.asarray(jax.jit(zl.paged_attention)(*arrays))).hexdigest() == here


@pytest.mark.parametrize(("dtype", "largest"), [(E4M3, 448), (E5M2, 57344)])
def test_appending_quantises_with_the_scales(dtype, largest):
    _, _, *tables = ramp(3, 6, [5, 2])
    k, v = np.random.default_rng(0).normal(0, 9, (2, 3, 1, 16)).astype(np.float32)
    k[0, 0, :3] = 1e9, -np.inf, np.nan
    tensor = torch.zeros((8, 4, 2, 16), dtype=getattr(torch, dtype.__name__))
    given = [torch.from_numpy(x) for x in (k, v, *tables)]
    assert zl.append_kv(*given[:2], tensor, *given[2:], k_scale=0.3, v_scale=2.0) is tensor
    wanted = np.zeros((8, 4, 2, 16), dtype)
    wanted[[5, 2, 2], [3, 0, 1]] = np.concatenate([k / np.float32(0.3), v / 2], axis=1).clip(-largest, largest)
    np.testing.assert_array_equal(tensor.float().numpy(), wanted.astype(np.float32))


def step(q, k, v, cache, *tables):
    cache = zl.append_kv(k, v, cache, *tables)
    return zl.paged_attention(q, cache, *tables), cache


def decode_with(step, give):
    """Yields after each token."""
    (whole,) = sequences([(20, 20)])
    cache, table = give(np.full((2, 16, 4, 16), np.nan, np.float32)), int32([1, 0])
    for n in range(20):
        q, kv = whole.q[n : n + 1], whole.kv[n : n + 1]
        new, tables = (q, kv[:, 0::2].copy(), kv[:, 1::2].copy()), (int32(n + 1), table, int32(0, 1), int32(1))
        out, written = step(*map(give, new), cache, *map(give, tables))
        assert_close(np.asarray(out), expected([Sequence(q, whole.kv[: n + 1])])[0])
        yield cache, written
        cache = written


@pytest.mark.parametrize("function", [step, jax.jit(step, donate_argnums=3)], ids=["eager", "jit"])
def test_jax_donates_the_cache_and_lowers_once(function):
    steps = decode_with(function, jax.device_put)
    _, written = next(steps)
    _, written = next(steps)
    address, before = written.unsafe_buffer_pointer(), compiles()
    with jax_must_not_lower():
        for given, written in steps:
            assert given.is_deleted()
            assert written.unsafe_buffer_pointer() == address
    assert compiles() == before


def test_torch_compiles_a_step_whole():
    for given, written in decode_with(torch.compile(step, fullgraph=True, backend="aot_eager"), torch.from_numpy):
        assert written.data_ptr() == given.data_ptr()


def test_jax_maps_a_call_and_lowers_it_for_a_gpu():
    batch = sequences(MIXED[1:], dtype=bfloat16)
    q, *rest = map(jnp.asarray, pack(batch))
    mapped = jax.vmap(lambda q: zl.paged_attention(q, *rest))(jnp.stack([-q, q]))
    assert_close(np.asarray(mapped[1, :-3]), expected(batch)[0])
    assert "zellige" in jax.jit(zl.paged_attention).trace(q, *rest).lower(lowering_platforms=("cuda",)).as_text()


def test_a_gradient_is_refused():
    q, *rest = ramp(1, 5, [3, 0])
    with pytest.raises(NotImplementedError, match="there is no gradient"):
        jax.grad(lambda q: zl.paged_attention(q, *rest).sum())(q)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"sliding_window": 0}, ValueError, "sliding_window must be positive, not 0"),
        ({"sliding_window": 1.5}, TypeError, "sliding_window must be an integer"),
        ({"soft_cap": 0.0}, ValueError, "soft_cap must be a positive"),
        ({"k_scale": np.nan}, ValueError, "k_scale must be a finite"),
        ({"scale": 1e30, "k_scale": 1e30}, ValueError, r"scale \* k_scale must be a finite"),
        ({"sinks": np.zeros(2, np.float32)}, ValueError, r"sinks must be float32\[1\]"),
        ({"q": np.zeros((1, 16), np.float32)}, ValueError, r"q must be \[tokens, heads, D\]"),
        ({"q": np.zeros((1, 1, 8), np.float32)}, ValueError, "the head sizes differ"),
        ({"q": np.zeros((1, 1, 16))}, TypeError, "q must be float32, bfloat16 or float16, not float64"),
        ({"kv_pages": np.zeros((8, 4, 3, 16), np.float32)}, ValueError, "must be even"),
        ({"kv_pages": np.zeros((8, 4, 4, 16), np.float32)}, ValueError, "1 query heads must be a multiple of the 2"),
        ({"kv_pages": np.zeros((1, 257, 2, 16), np.float32)}, ValueError, "page size must be from 1 to 256"),
        ({"kv_pages": np.zeros((8, 4, 2, 16), np.int8)}, TypeError, "kv_pages must be float32, .* not int8"),
        ({"kv_lens": np.array([5])}, TypeError, "kv_lens must be int32, not int64"),
        ({"cu_q_lens": int32(0)}, ValueError, r"cu_q_lens must have the shape \[2\]"),
        ({"page_indices": np.broadcast_to(int32(0), (1, 2**23))}, ValueError, "at most 16777216"),
        ({"num_seqs": 1}, TypeError, "num_seqs must be an array"),
    ],
)
def test_bad_arguments_are_refused(changes, error, message):
    names = "q", "kv_pages", "kv_lens", "page_indices", "cu_q_lens", "num_seqs"
    with pytest.raises(error, match=rf"\[paged_attention\] .*{message}"):
        zl.paged_attention(**dict(zip(names, ramp(1, 5, [3, 0]), strict=True)) | changes)


def test_a_refused_append_writes_nothing():
    k, cache, *tables = ramp(1, 5, [3, 0])
    before = cache.copy()
    with pytest.raises(ValueError, match=r"v must be float32\[1, 1, 16\]"):
        zl.append_kv(k, k[:0], cache, *tables)
    with pytest.raises(ValueError, match="v_scale must be a positive"):
        zl.append_kv(k, k, cache, *tables, v_scale=0.0)
    with pytest.raises(ValueError, match="overlaps"):
        zl.append_kv(cache[0, :1, :1], k, cache, *tables)
    np.testing.assert_array_equal(cache, before)
