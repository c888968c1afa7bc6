"""Products, norms, paged attention and a kernel in Python on each path that a GPU has, against float64."""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch
from gpu_places import Jax, Torch, assert_near, check, everywhere, normal
from paged_reference import Sequence, expected, pack, sequences
from reference import TOLERANCES, bfloat16
from torch.nn import functional

import zellige as zl
from zellige.jax.ragged_paged_attention import ragged_paged_attention

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
MIXED = [(1, 1500), (270, 400), (0, 9), (3, 700), (1, 1), (17, 17)]  # each sequence's queries and keys


# Sides that are multiples of 8 let TMA, or cp.async, load both operands. None is a multiple of a tile.
@everywhere(
    {
        "a b": ((392, 264), (264, 520), lambda a, b: (a, b), bfloat16),
        "a bT": ((392, 264), (520, 264), lambda a, b: (a, b.T), bfloat16),
        "aT b": ((264, 392), (264, 520), lambda a, b: (a.T, b), np.float16),
        "aT bT": ((264, 392), (520, 264), lambda a, b: (a.T, b.T), bfloat16),
        "broadcast": ((3, 1, 136, 72), (2, 72, 264), lambda a, b: (a, b), bfloat16),
        "misaligned": ((131, 77), (77, 259), lambda a, b: (a, b), bfloat16),
        "float32": ((131, 77), (77, 259), lambda a, b: (a, b), np.float32),
    }
)
def test_matmul(place, case):
    *shapes, arrange, dtype = case
    arrays = normal(*shapes, dtype=dtype, mean=0.1)
    check(place, lambda *x: zl.matmul(*arrange(*x)), lambda *x: torch.matmul(*arrange(*x)), *arrays)


@everywhere()
def test_a_product_with_more_blocks_than_multiprocessors(place):
    m, k, n = (4104, 1032, 4360) if place.is_gpu else (264, 72, 280)
    check(place, zl.matmul, torch.matmul, *normal((m, k), (k, n), mean=0))


def layer_norm(x, weight, bias):
    return functional.layer_norm(x, weight.shape, weight, bias)


@everywhere(
    {
        "layer": (zl.layer_norm, layer_norm, [(300, 1000), (1000,), (1000,)]),
        "wide": (zl.layer_norm, layer_norm, [(9, 10240), (10240,), (10240,)]),
        "rms": (zl.rms_norm, lambda x, weight: functional.rms_norm(x, [77], weight, 1e-6), [(300, 77), (77,)]),
        "fused": (
            zl.matmul_layer_norm,
            lambda x, w, *rest: layer_norm(x @ w, *rest),
            [(300, 136), (136, 400), (400,), (400,)],
        ),
    }
)
def test_norms(place, case):
    ours, theirs, shapes = case
    check(place, ours, theirs, *normal(*shapes, mean=1))


@zl.kernel
def centred_product(x, w):
    (m, k), n = x.shape, zl.static(w.shape[1])
    out = zl.empty((m, n), x.dtype)
    for rows in zl.grid(m, tile=128):
        acc = zl.zeros((rows, n), zl.float32)
        for depth in zl.tiles(k, tile=64):
            acc += x[rows, depth] @ w[depth, :]
        out[rows, :] = acc - acc.mean(axis=1, keepdims=True)
    return out


@everywhere()
def test_a_kernel_in_python_that_loads_both_operands_by_tma(place):
    x, w = normal((1000, 328), (328, 192))
    loads = [line for line in centred_product.explain(x, w, target="sm_90a").splitlines() if "load" in line]
    assert sum("TMA" in line for line in loads) == 2, loads
    product = x.astype(np.float64) @ w.astype(np.float64)
    assert_near(place.call(centred_product, x, w), product - product.mean(1, keepdims=True), TOLERANCES["bfloat16"])


def assert_attends(out, batch, **options):
    wanted = expected(batch, **options)[0]
    assert_near(out[: len(wanted)], wanted, TOLERANCES[out.dtype.name])
    assert not out[len(wanted) :].any()


@everywhere(
    {
        "bfloat16": (16, {}, {}),
        "float16": (64, {"dtype": np.float16, "size": 64}, {"sliding_window": 100, "soft_cap": 3.0}),
        "e4m3": (16, {"cache_dtype": E4M3}, {"k_scale": 1.7, "v_scale": 0.1}),
        "e5m2": (256, {"cache_dtype": E5M2, "dtype": np.float16}, {}),
        "pages of 1": (1, {}, {}),
        "head size 256": (16, {"size": 256}, {}),
    }
)
def test_paged_attention(place, case):
    page_size, model, options = case
    batch = sequences(MIXED, **{"heads": 8, "size": 128, "dtype": bfloat16, **model})
    arrays = pack(batch, page_size, window=options.get("sliding_window"))
    assert_attends(place.call(functools.partial(zl.paged_attention, **options), *arrays), batch, **options)


@everywhere(kinds=[Jax])
def test_the_drop_in_for_ragged_paged_attention(place):
    batch = sequences(MIXED, heads=8, size=128, dtype=bfloat16)
    assert_attends(place.call(functools.partial(ragged_paged_attention, sm_scale=0.1), *pack(batch)), batch, scale=0.1)


def decode_step(q, k, v, cache, *tables):
    return zl.paged_attention(q, zl.append_kv(k, v, cache, *tables), *tables)


def before_a_decode(batch):
    """The arguments of `decode_step`. Each sequence's last token is not in the cache yet."""
    new = np.stack([x.kv[-1] for x in batch]).astype(bfloat16)
    blanked = [Sequence(x.q, np.concatenate([x.kv[:-1], np.zeros_like(x.kv[:1])])) for x in batch]
    q, *rest = pack(blanked, spare=(0, 0, 0))
    return q, new[:, 0::2], new[:, 1::2], *rest


def decodes(lengths, cache_dtype, seed=0):
    return sequences([(1, n) for n in lengths], heads=8, size=128, dtype=bfloat16, cache_dtype=cache_dtype, seed=seed)


@everywhere({"bfloat16": bfloat16, "e4m3": E4M3})
def test_a_decode_reads_what_it_appended(place, case):
    batch = decodes([1, 2, 17, 700], case)
    assert_attends(place.call(decode_step, *before_a_decode(batch)), batch)


@everywhere(kinds=[Torch])
def test_a_cuda_graph_of_a_decode_follows_its_tables(place):
    tensors = [place.give(array) for array in before_a_decode(decodes([3, 40, 2000], bfloat16))]
    replay = place.captured(lambda: decode_step(*tensors))
    for seed, lengths in enumerate([[1999, 2, 33], [35, 1990, 1]], 1):  # as many pages in all, and in the longest
        batch = decodes(lengths, bfloat16, seed)
        for tensor, array in zip(tensors, before_a_decode(batch), strict=True):
            tensor.copy_(place.give(array))
        assert_attends(place.take(replay()), batch)


@everywhere({"decode": (40, bfloat16), "prefill": (3000, bfloat16), "e4m3": (1500, E4M3), "e5m2": (9, E5M2)})
def test_tokens_that_differ_leave_nan_in_a_slot_that_they_share(place, case):
    """The first two sequences end in one page, and agree there but for a key and a value."""
    (length, dtype), random = case, np.random.default_rng(0)
    pages = -(-length // 16)
    new = random.integers(1, 5, (2 * length + 1, 16, 128)).astype(bfloat16)
    last = (pages - 1) * 16
    new[length + last : 2 * length] = new[last:length]
    new[length - 1, 2, 5] = new[length + last, 15, 127] = 6
    table = random.permutation(3 * pages).astype(np.int32).reshape(3, pages)
    table[1, -1] = table[0, -1]
    tables = np.int32([length, length, 1]), table, np.int32([0, length, 2 * length, 2 * length + 1]), np.int32([3])
    arrays = new[:, 0::2], new[:, 1::2], np.zeros((3 * pages, 16, 16, 128), dtype), *tables
    if isinstance(place, Torch) and not place.is_gpu:
        with pytest.raises(ValueError, match="which differ"):
            place.call(zl.append_kv, *arrays)
        return
    wanted = np.zeros((3 * pages, 16, 16, 128), np.float32)
    for row, (s, j) in enumerate([*np.ndindex(2, length), (2, 0)]):
        wanted[table[s, j // 16], j % 16] = new[row]
    wanted[table[0, -1], (length - 1) % 16, 2, 5] = wanted[table[0, -1], 0, 15, 127] = np.nan
    np.testing.assert_array_equal(place.call(zl.append_kv, *arrays).astype(np.float32), wanted)


@zl.kernel
def visible_means(x, plan):
    out = zl.empty(x.shape[:1], x.dtype)
    visits = plan.visits(64, 64)
    for rows in zl.grid(x.shape[0], tile=64):
        total = zl.zeros(rows)
        for visit in visits.of(rows):
            total += visit.hide(x[rows, visit.keys], 0).sum(axis=1)
        out[rows] = total / x.shape[1]
    return out


@everywhere()
def test_a_kernel_in_python_gets_nan_where_its_plan_reads_beyond_a_table(place):
    def call(x, places, ends):
        return visible_means(x, zl.plan(lambda b, h, i, j: j < ends[places[i]], *x.shape))

    (x,), places, ends = (
        normal((200, 150), dtype=np.float32),
        np.arange(200, dtype=np.int32) % 3,
        np.int32([0, 70, 150]),
    )
    wanted = np.where(np.arange(150) < ends[places, None], x.astype(np.float64), 0).mean(1)
    places[70], wanted[64:128] = 3, np.nan
    if isinstance(place, Torch) and not place.is_gpu:
        with pytest.raises(ValueError, match="reads index 3"):
            place.call(call, x, places, ends)
    else:
        np.testing.assert_allclose(place.call(call, x, places, ends), wanted, atol=1e-5)
