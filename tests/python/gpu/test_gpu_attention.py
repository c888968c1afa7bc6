"""Both passes of attention on each path that a GPU has, against float64."""

import functools

import jax
import numpy as np
import torch
from gpu_places import (
    GRADIENT_TOLERANCES,
    Jax,
    Torch,
    assert_both_passes,
    assert_near,
    check,
    everywhere,
    in_float64,
    normal,
)
from ops.test_gradients import dense
from reference import TOLERANCES, bfloat16, random_qkv

import zellige as zl

qkv = functools.partial(random_qkv, size=128, dtype=bfloat16)


def causal(b, h, i, j):
    return j <= i


def modulo(b, h, i, j):
    return i % 48 <= j % 48


def reference(mask=None, **options):
    return lambda q, k, v: dense(q, k, v, mask, **options)[0]


def check_mask(place, mask, arrays, **options):
    check(place, lambda q, k, v: zl.attention(q, k, v, mask, **options), reference(mask, **options), *arrays)


@everywhere({str(size): size for size in (8, 32, 64, 128)})
def test_lengths_with_no_mask_take_every_step(place, case):
    """ptxas once miscompiled this loop's bound for narrow heads."""
    q, k, v = normal((2, 2, 70, case), (2, 2, 400, case), (2, 2, 400, case))
    got = place.call(lambda q, k, v, lengths: zl.attention(q, k, v, kv_lens=lengths), q, k, v, np.int32([290, 150]))
    for b, length in enumerate((290, 150)):
        wide = (torch.tensor(x[b, :, :end].astype(np.float64)) for x, end in ((q, 70), (k, length), (v, length)))
        assert_near(got[b], torch.nn.functional.scaled_dot_product_attention(*wide).numpy(), TOLERANCES["bfloat16"])


@everywhere({"full": None, "causal": causal})
def test_first_contact(place, case):
    check_mask(place, case, qkv(200, heads=2))


@everywhere(
    {
        "bfloat16-64": {"size": 64},
        "bfloat16-128": {},
        "bfloat16-256": {"size": 256},
        "bfloat16-192-128": {"size": 192, "v_size": 128},
        "float16-128": {"dtype": np.float16},
        "float16-80": {"size": 80, "dtype": np.float16},
        "bfloat16-36": {"size": 36},  # its rows are not aligned for TMA
        "float32-64": {"size": 64, "dtype": np.float32},
    }
)
def test_head_sizes_and_dtypes(place, case):
    def banded(b, h, i, j):
        """Differs by sample and head, and leaves the first block of queries no key at all."""
        return (i >= 130) & (j <= i + 30 * b) & (i - j < 40 + 90 * h)

    arrays = qkv(333, 401, batch=2, heads=4, kv_heads=2, **case)
    for mask in (None, banded) if place.is_gpu else (banded,):
        check_mask(place, mask, arrays)


@everywhere(
    {
        "more blocks than multiprocessors": (1500, 1500, {"batch": 3, "heads": 8}),
        "one key head": (4096, 4096, {"heads": 8, "kv_heads": 1}),
        "a chunk on a long cache": (100, 30001, {"heads": 4, "kv_heads": 2}),
        "decode": (1, 30001, {"batch": 2, "heads": 8, "kv_heads": 2}),
    }
)
def test_shapes_that_share_out_the_work_differently(place, case):
    q_len, kv_len = (length if place.is_gpu else -(-length // 16) for length in case[:2])
    q, k, v = qkv(q_len, kv_len, **case[2])
    # Or the softmax over so many keys is flat, and any of them could be left out unnoticed.
    check_mask(place, causal, (q * bfloat16(3), k, v), q_offset=kv_len - q_len)


@everywhere(
    {
        "soft cap": {"soft_cap": 2.0, "scale": 0.2},
        "kv_lens": {"kv_lens": 217, "q_offset": 5},
        "deterministic": {"deterministic": True},
    }
)
def test_options(place, case):
    check_mask(place, causal, qkv(300, heads=2), **case)


@everywhere()
def test_a_learned_bias_and_sinks(place):
    def attend(attention, q, k, v, bias, sinks):
        return attention(q, k, v, causal, score=lambda s, b, h, i, j: s + bias[h, (i - j) % 32], sinks=sinks)

    arrays = *qkv(300, heads=2), *normal((2, 32), (2,), dtype=np.float32)
    check(place, functools.partial(attend, zl.attention), lambda *arrays: attend(dense, *arrays)[0], *arrays)


@everywhere({"table": "table", "segment_ids": "segment_ids", "bool array": "bool array"})
def test_a_mask_that_is_planned_on_the_device(place, case):
    ids = np.repeat(np.arange(4, dtype=np.int32), [70, 290, 1, 139])
    given, wide = place.give(ids), Torch(place.is_gpu).give(ids)
    options = {
        "table": {"mask": lambda b, h, i, j: given[i] == given[j]},
        "segment_ids": {"segment_ids": given[None]},
        "bool array": {"mask": given[:, None] == given},
    }[case]
    expected = reference(lambda b, h, i, j: wide[i] == wide[j])
    check(place, functools.partial(zl.attention, **options), expected, *qkv(len(ids), heads=2))


@everywhere(
    {
        "keys shared by the batch": lambda q, k, v: (q, k[:1].expand_as(k), v[:1].expand_as(v)),
        "keys shared by the heads": lambda q, k, v: (q, k[:, :1].expand_as(k), v[:, :1].expand_as(v)),
        "queries shared by the batch": lambda q, k, v: (q[:1].expand_as(q), k, v),
        "one projection": lambda *arrays: torch.stack([x.transpose(1, 2) for x in arrays], 2).transpose(1, 3).unbind(2),
        "misaligned": lambda *arrays: [torch.nn.functional.pad(x, (1, 0))[..., 1:] for x in arrays],
    },
    [Torch],
)
def test_strides(place, case):
    arrays = qkv(300, batch=2, heads=3)
    check(place, lambda *x: zl.attention(*case(*x), causal), lambda *x: reference(causal)(*case(*x)), *arrays)


@everywhere(kinds=[Torch])
def test_a_sums_gradient_has_no_strides_at_all(place):
    arrays = qkv(300, heads=2)
    check(place, lambda *x: zl.attention(*x, causal).sum(), lambda *x: reference(causal)(*x).sum(), *arrays)


@everywhere()
def test_sorted_tokens(place):
    length, heads = (4100, 8) if place.is_gpu else (1000, 1)  # enough for sorting to pay
    arrays, launches = qkv(length, heads=heads), []
    plans = zl.plan(modulo, length, length), zl.plan(modulo, length, length, sort_by=None)
    check(place, functools.partial(zl.attention, mask=plans[0]), reference(modulo), *arrays)
    for plan in plans:
        attend = functools.partial(zl.attention, mask=plan)
        place.call(attend, *arrays)
        before = zl.stats()["launches"]
        place.call(attend, *arrays)
        launches.append(zl.stats()["launches"] - before)
    assert launches[0] > launches[1], "nothing moved the tokens"


@everywhere({"an integer": 7, "an array": np.array(7, np.int32)})
def test_dropout_keeps_the_weights_that_the_cpu_keeps(place, case):
    length, share = 200, 0.3
    zeros, identity = np.zeros((1, 2, length, 8), np.float32), np.tile(np.eye(length, dtype=np.float32), (1, 2, 1, 1))
    kept = Torch(place.is_gpu).give(zl.attention(zeros, zeros, identity, dropout=share, seed=7) != 0)

    def expected(q, k, v):
        weights = reference(causal)(q, k, torch.tensor(identity).to(v))
        return weights * kept / (1 - share) @ v

    seed = case if isinstance(case, int) else place.give(case)
    check(
        place, functools.partial(zl.attention, mask=causal, dropout=share, seed=seed), expected, *qkv(length, heads=2)
    )


@everywhere(kinds=[Torch])
def test_a_cuda_graph_of_a_training_step_follows_its_inputs(place):
    ids, plan = place.give(np.arange(600) // 90), zl.plan(causal, 600, 600)
    *leaves, cotangent = (place.give(x).requires_grad_() for x in normal(*[(1, 4, 600, 128)] * 4))

    def step():
        out = zl.attention(*leaves, plan, segment_ids=ids[None]) + zl.attention(*leaves, plan)
        return [out.detach(), *torch.autograd.grad(out, leaves, cotangent)]

    def expected(*arrays):
        return reference(lambda b, h, i, j: (j <= i) & (ids[i] == ids[j]))(*arrays) + reference(causal)(*arrays)

    replay = place.captured(step)
    for seed in 1, 2, 3:
        arrays = qkv(600, heads=4, seed=seed)
        ids.copy_(torch.arange(600) // (70 * seed))
        d_out, wanted = in_float64(place, expected, arrays)
        for tensor, array in zip([*leaves, cotangent], [*arrays, d_out], strict=True):
            tensor.detach().copy_(place.give(array))
        assert_both_passes([*map(place.take, replay())], wanted, arrays)


@everywhere(kinds=[Torch])
def test_torch_compile(place):
    torch.compiler.reset()
    # Not `fullgraph`, which needs PyTorch 2.15.
    compiled = torch.compile(
        lambda *x: zl.attention(*x, causal) * 2, backend="inductor" if place.is_gpu else "aot_eager"
    )
    check(place, compiled, lambda *x: reference(causal)(*x) * 2, *qkv(300, heads=2))


@everywhere(kinds=[Jax])
def test_jax_maps_and_scans(place):
    attend, arrays = functools.partial(zl.attention, mask=causal), qkv(300, batch=3, heads=2)
    check(place, jax.vmap(attend), reference(causal), *arrays)
    check(place, lambda *x: jax.lax.map(lambda sample: jax.checkpoint(attend)(*sample), x), reference(causal), *arrays)


@everywhere(kinds=[Jax])
def test_eager_jax_with_new_numpy_tables(place):
    arrays = qkv(300, heads=2)
    for size in range(40, 200, 20):  # the later ones share an executable
        ids = np.arange(300) // size
        out = zl.attention(*map(place.give, arrays), zl.masks.documents(ids))
        wanted = in_float64(place, reference(lambda b, h, i, j, size=size: i // size == j // size), arrays)[1][0]
        assert_near(place.take(out), wanted, TOLERANCES["bfloat16"])


@everywhere({"nan": np.nan, "infinity": np.inf})
def test_a_spoilt_document_leaves_the_others_alone(place, case):
    def documents(b, h, i, j):
        return (i // 100 == j // 100) & (j <= i)

    arrays, is_clean = qkv(300, heads=2), np.arange(300) // 100 != 1  # it shares blocks with both neighbours
    cotangent, expected = in_float64(place, reference(documents), arrays)
    for array in *arrays, cotangent:
        array[:, :, ~is_clean] = case
    results = place.both_passes(functools.partial(zl.attention, mask=documents), arrays, cotangent)
    assert_both_passes(*([x[:, :, is_clean] for x in each] for each in (results, expected)), arrays)
    assert not np.isfinite(results[0][:, :, ~is_clean].astype(np.float32)).any()


@everywhere({"full": None, "causal": causal})
def test_huge_scores(place, case):
    q, k, v = qkv(300, heads=2)
    arrays = q * bfloat16(2**15), k * bfloat16(2**14), v  # the largest scores are about 1e9
    cotangent, expected = in_float64(place, reference(case), arrays)
    out, dq, dk, dv = place.both_passes(functools.partial(zl.attention, mask=case), arrays, cotangent)
    assert_near(out, expected[0], TOLERANCES["bfloat16"])
    assert_near(dv, expected[3], GRADIENT_TOLERANCES["bfloat16"], "dv")
    # Each query has all its weight on one key, so these are 0, but for the rounding of terms that cancel.
    for gradient, factor in (dq, arrays[1]), (dk, arrays[0]):
        largest, size = (np.abs(x.astype(np.float32)).max() for x in (gradient, factor))
        assert largest <= GRADIENT_TOLERANCES["bfloat16"] * size
