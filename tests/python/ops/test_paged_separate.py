"""Paged attention over a cache whose keys and values are two arrays."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from frameworks import all_frameworks
from paged_reference import expected, pack, sequences
from reference import assert_close, bfloat16

import zellige as zl

MIXED = [(1, 700), (70, 100), (0, 9), (3, 40), (1, 1)]


def halves(cache, value_size=None):
    return cache[:, :, 0::2], cache[:, :, 1::2, :value_size]


def check(batch, q, cache, tables, call=zl.paged_attention, **options):
    out, lse = call(q, cache, *tables, return_lse=True, **options)
    wanted, wanted_lse = expected(batch, **options)
    assert out.shape == (*q.shape[:2], cache[1].shape[3])
    assert_close(out[: len(wanted)], wanted[..., : out.shape[2]])
    np.testing.assert_allclose(lse[: len(wanted)], wanted_lse, rtol=1e-5, atol=1e-4, equal_nan=False)
    assert (out[len(wanted) :] == 0).all()


@all_frameworks
def test_narrower_values(framework):
    batch = sequences(MIXED, size=24)
    q, cache, *tables = pack(batch, window=30)

    def call(q, cache, *tables, **options):
        return framework.call(
            lambda q, k, v, *rest: zl.paged_attention(q, (k, v), *rest, **options), q, *cache, *tables
        )

    check(batch, q, [x.copy() for x in halves(cache, 16)], tables, call, sliding_window=30)


def test_any_strides():
    batch = sequences(MIXED, dtype=bfloat16, cache_dtype=ml_dtypes.float8_e4m3fn)
    q, cache, *tables = pack(batch, 5)
    k_pages, v_pages = halves(cache)
    heads_first = k_pages.swapaxes(1, 2).copy().swapaxes(1, 2)
    slots_last = v_pages.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    for pair in ((k_pages, v_pages), (heads_first, slots_last)):
        check(batch, q, pair, tables, k_scale=0.5, v_scale=2)


def test_wider_values():
    batch = sequences(MIXED, size=40)
    for sequence in batch:
        sequence.q[..., 8:] = 0
    q, cache, *tables = pack(batch)
    check(batch, q[..., :8], (cache[:, :, 0::2, :8], cache[:, :, 1::2]), tables, scale=0.3)


@pytest.mark.parametrize(("dtype", "heads"), [(np.float32, 4), (bfloat16, 16)])
def test_latent_attention_appends_to_and_reads_one_array(dtype, heads):
    batch = sequences([(1, 600), (20, 50), (2, 2)], heads=heads, kv_heads=1, size=576, dtype=dtype)
    for sequence in batch:
        sequence.kv[:, 1] = sequence.kv[:, 0]
    q, full, *tables = pack(batch)
    latents, new = np.full_like(full[:, :, :1], np.nan), np.concatenate([x.kv[:, :1] for x in batch])
    cache = latents, latents[..., :512]
    rows = np.int32([0, *np.cumsum([len(x.kv) for x in batch]), 0, 0])
    zl.append_kv(new, new[..., :512], cache, *tables[:2], rows, tables[3])
    check(batch, q, cache, tables)


def new_tokens():
    """Their keys and values, the cache that they fill, and the tables."""
    batch = sequences([(20, 20), (1, 1), (37, 37)], size=24)
    _, cache, *tables = pack(batch)
    new = np.concatenate([x.kv for x in batch])
    return new[:, 0::2], new[:, 1::2, :16], halves(cache, 16), tables


@all_frameworks
def test_append(framework):
    k, v, wanted, tables = new_tokens()

    def append(k, v, k_pages, v_pages, *tables):
        return zl.append_kv(k, v, (k_pages, v_pages), *tables, k_scale=2, v_scale=4)

    got = framework.call(append, k, v, *(np.full_like(x, np.nan) for x in wanted), *tables)
    assert type(got) is tuple
    np.testing.assert_array_equal(got[0], wanted[0] / 2)
    np.testing.assert_array_equal(got[1], wanted[1] / 4)


@pytest.mark.parametrize(
    ("give", "compiled"),
    [(jnp.asarray, jax.jit), (torch.tensor, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))],
    ids=["jax", "torch"],
)
def test_a_compiled_step(give, compiled):
    k, v, full, tables = new_tokens()

    def step(k, v, k_pages, v_pages, *tables):
        return zl.paged_attention(k, zl.append_kv(k, v, (k_pages, v_pages), *tables), *tables)

    got = compiled(step)(*map(give, (k, v, *(np.full_like(x, np.nan) for x in full), *tables)))
    assert_close(np.asarray(got), zl.paged_attention(k, full, *tables).astype(np.float64))


def test_a_refused_append_writes_neither_array():
    k, v, full, tables = new_tokens()
    k_pages, v_pages = (np.zeros_like(x) for x in full)
    with pytest.raises(ValueError, match="v_pages is written, but it overlaps v"):
        zl.append_kv(k, v_pages.reshape(-1, 2, 16)[: len(k)], (k_pages, v_pages), *tables)
    tables[1][2, 1] = 99
    for call in (lambda *rest: zl.append_kv(k, v, *rest), lambda *rest: zl.validate_pages(k, *rest)):
        with pytest.raises(ValueError, match=r"page_indices\[2, 1\], which is 99"):
            call((k_pages, v_pages), *tables)
    assert not k_pages.any()
    assert not v_pages.any()


def test_bad_caches():
    q, _, (k_pages, v_pages), tables = new_tokens()
    for cache, error, message in (
        ((k_pages,), ValueError, "one array or a pair"),
        ((k_pages, None), TypeError, "v_pages must be an array"),
        ((k_pages, v_pages[:-1]), ValueError, "the caches must be"),
        ((k_pages, v_pages[0]), ValueError, "the caches must be"),
        ((k_pages, v_pages.astype(np.float16)), TypeError, "one dtype"),
        ((v_pages, k_pages), ValueError, "the head sizes differ"),
        ((k_pages, np.zeros((*k_pages.shape[:3], 577), np.float32)), ValueError, "from 1 to 576"),
    ):
        with pytest.raises(error, match=message):
            zl.paged_attention(q, cache, *tables)
