"""zl.varlen_attention against dense float64 attention on each sequence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from frameworks import all_frameworks, needs_recent_dynamo
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from reference import compiles
from varlen_reference import assert_near, assert_trains, bounds_of, dense, loss_of, packed_qkv

import zellige as zl

CAUSAL = zl.masks.causal()
# Empty sequences on either side, tokens before the first and after the last, and lengths about the blocks' edges.
CU_Q, CU_KV = bounds_of([70, 0, 1, 129, 64, 5, 0], 3), bounds_of([200, 9, 33, 129, 0, 64, 0], 2)
TOTALS = 290, 510
OFFSETS = np.diff(CU_KV - CU_Q)


def by_sequence(b, h, i, j):
    return ((i + j + b) % 3 != h) & (j <= i + 20 * b)


def check(arrays, *arguments, tolerance=2e-5, **options):
    expected = {name: x for name, x in options.items() if name != "deterministic"}
    assert_trains(
        lambda *qkv: zl.varlen_attention(*qkv, *arguments, return_lse=True, **options),
        lambda *qkv: dense(*qkv, *arguments, **expected),
        arrays,
        tolerance,
    )


@pytest.mark.parametrize("mask", [None, CAUSAL, by_sequence])
@pytest.mark.parametrize("deterministic", [False, True])
def test_sequences_attend_within_themselves(mask, deterministic):
    check(packed_qkv(*TOTALS), CU_Q, CU_KV, mask, deterministic=deterministic)


def test_offsets_and_lengths_are_by_sequence():
    q, k, v = packed_qkv(*TOTALS)
    check((q, k, v), CU_Q, CU_KV, CAUSAL, q_offset=OFFSETS, kv_lens=np.array([131, 0, 33, 64, 0, 1, 0]))


def test_bfloat16_and_wider_values():
    check(packed_qkv(*TOTALS, v_size=40, dtype=torch.bfloat16), CU_Q, CU_KV, CAUSAL, tolerance=2e-2)


@pytest.mark.parametrize("queries", [[1] * 5, [3, 1, 4, 0, 9], [1, 1, 1, 50, 1]])
def test_decoding(queries):
    cu_q, cu_kv = bounds_of(queries), bounds_of([200, 0, 1, 65, 17])
    check(packed_qkv(sum(queries), 283), cu_q, cu_kv, zl.masks.window(70), q_offset=np.diff(cu_kv - cu_q))


@pytest.mark.parametrize("deterministic", [False, True])
def test_tables_and_sinks_get_gradients(deterministic):
    def run(attend, q, k, v, bias, sinks, **options):
        score = lambda s, b, h, i, j: s + bias[b, (i - j).abs()]  # noqa: E731
        return attend(q, k, v, CU_Q, CU_KV, CAUSAL, score=score, sinks=sinks, soft_cap=4.0, scale=0.3, **options)

    torch.manual_seed(0)
    ours = functools.partial(run, zl.varlen_attention, return_lse=True, deterministic=deterministic)
    assert_trains(ours, functools.partial(run, dense), [*packed_qkv(*TOTALS), torch.randn(7, 200), torch.randn(4)])


def test_many_tokens_cost_a_repeatable_table_gradient_no_precision():
    """It is summed in integers, whose unit follows the largest term and a bound on the count of pairs."""
    q, k, v = (
        torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 2**22 - 40)) for x in packed_qkv(40, heads=1, kv_heads=1, size=1)
    )
    scales = torch.tensor([1.0, 1e-4]).repeat_interleave(20)[:, None, None]

    def gradient(attend, *arrays, **options):
        bias = torch.zeros(2, 20, dtype=arrays[0].dtype, requires_grad=True)
        out = attend(*arrays, [0, 20, 40], score=lambda s, b, h, i, j: s + bias[b, j], **options)[0]
        return torch.autograd.grad((out[:40] * scales).sum(), bias)[0][1] * 1e4

    exact = gradient(dense, *(x[:40].double() for x in (q, k, v)))
    assert_near(gradient(zl.varlen_attention, q, k, v, deterministic=True, return_lse=True), exact)


def test_a_long_sequence_among_short_ones():
    """Its rows are counted before they are listed."""
    cu = bounds_of([5, 33_000, 0, 70])
    q, v = np.zeros((cu[-1], 1, 4), np.float32), np.arange(cu[-1], dtype=np.float32)[:, None, None]
    firsts = np.maximum(np.arange(cu[-1]) - 100, np.repeat(cu[:-1], np.diff(cu)))
    for library in np, jnp:
        out = zl.varlen_attention(*map(library.asarray, (q, q, v, cu)), mask=zl.masks.window(100))
        np.testing.assert_allclose(out, (firsts[:, None, None] + v) / 2, rtol=1e-5)


def test_dropout_is_that_of_attention_on_a_batch():
    # With equal scores and values that are one-hot, a result shows which weights were kept.
    cu, longest = bounds_of([70, 0, 24]), 70
    zeros, one_hot = torch.zeros(3, 4, longest, 24), torch.eye(longest).expand(3, 4, -1, -1)
    gains = zl.attention(zeros, zeros, one_hot, dropout=0.25, seed=7).ne(0) / 0.75
    assert_trains(
        lambda *qkv: zl.varlen_attention(*qkv, cu, dropout=0.25, seed=7, return_lse=True),
        lambda *qkv: dense(*qkv, cu, weigh=lambda b, w: w * gains[b, :, : w.shape[1], : w.shape[2]].double()),
        packed_qkv(94),
    )


def test_arrays_lists_of_blocks_segments_and_untraceable_masks():
    q, k, v = packed_qkv(120)
    cu, generator = bounds_of([80, 0, 40]), torch.Generator().manual_seed(0)
    visible, ids = torch.rand(3, 1, 90, 85, generator=generator) < 0.5, torch.arange(120) // 25
    lists = torch.randint(-1, 2, (5, 2), generator=generator)
    starts = torch.as_tensor(cu)
    for options, expected in [
        ({"mask": visible}, lambda b, h, i, j: visible[b, 0, i, j]),
        ({"mask": zl.masks.blocks(lists, 16)}, lambda b, h, i, j: (lists[i // 16] == (j // 16)[..., None]).any(-1)),
        ({"segment_ids": ids}, lambda b, h, i, j: ids[starts[b] + i] == ids[starts[b] + j]),
    ]:
        assert_near(zl.varlen_attention(q, k, v, cu, **options), dense(q, k, v, cu, mask=expected)[0])
    with pytest.warns(match="host"):
        out = zl.varlen_attention(q, k, v, cu, mask=lambda b, h, i, j: np.gcd(i, j + b) == 1)
    assert_near(out, dense(q, k, v, cu, mask=lambda b, h, i, j: torch.gcd(i, j + b) == 1)[0])


@all_frameworks
@pytest.mark.parametrize(("total", "cu"), [(0, [0]), (0, [0, 0, 0]), (70, [0]), (70, [70, 70])])
def test_no_tokens_in_sequences(framework, total, cu):
    q, k, v = (x.numpy() for x in packed_qkv(total))
    out, lse = framework.call(zl.varlen_attention, q, k, v, np.int32(cu), mask=CAUSAL, return_lse=True)
    assert out.shape == q.shape
    assert not out.any()
    assert np.isneginf(lse).all()


@all_frameworks
def test_nan_stays_in_its_sequence(framework):
    q, k, v = packed_qkv(*TOTALS)
    expected = dense(q, k, v, CU_Q, CU_KV, CAUSAL)[0]
    q[:3] = q[CU_Q[-1] :] = v[CU_KV[-1] :] = k[CU_KV[1] : CU_KV[2]] = torch.nan  # seen by no query
    v[CU_KV[3] + 100] = expected[CU_Q[3] + 100 : CU_Q[4]] = torch.nan
    out = framework.call(zl.varlen_attention, q.numpy(), k.numpy(), v.numpy(), CU_Q, CU_KV, mask=CAUSAL)
    np.testing.assert_allclose(out, expected, atol=1e-4, equal_nan=True)


def test_hidden_nan_leaves_gradients_alone():
    q, k, v = packed_qkv(*TOTALS)
    spoilt = torch.zeros(len(v), 1, 1)
    spoilt[:2] = spoilt[CU_KV[0] + 70 : CU_KV[2]] = torch.nan
    assert_trains(
        lambda q, k, v: zl.varlen_attention(q, k + spoilt, v + spoilt, CU_Q, CU_KV, CAUSAL, return_lse=True),
        lambda *qkv: dense(*qkv, CU_Q, CU_KV, CAUSAL),
        (q, k, v),
    )


def test_new_lengths_compile_nothing():
    random = np.random.default_rng(0)

    def train(count, longest):
        cu = bounds_of(random.integers(2, longest + 1, count))
        leaves = [x.requires_grad_() for x in packed_qkv(int(cu[-1]))]
        zl.varlen_attention(*leaves, cu, mask=CAUSAL).square().sum().backward()

    train(5, 100)
    before = compiles()
    for count, longest in (1, 3), (3, 9), (400, 20), (8, 1500), (2, 64):
        train(count, longest)
    assert compiles() == before


@pytest.mark.parametrize("library", [np, jnp])
def test_a_million_tokens_cost_what_their_sequences_do(library):
    """Anything that went by the square of the total would not end."""
    total, length = 2**20, 32
    q = library.zeros((total, 1, 4), np.float32)
    v = q + (library.arange(total) % 97)[:, None, None].astype(np.float32)
    out = zl.varlen_attention(q, q, v, library.arange(0, total + 1, length), mask=CAUSAL)
    means = (np.arange(total) % 97).reshape(-1, length).cumsum(1) / np.arange(1, length + 1)
    np.testing.assert_allclose(np.asarray(out)[:, 0, 0], means.ravel(), rtol=1e-5)


def test_jit_traces_the_lengths():
    q, k, v = packed_qkv(*TOTALS)
    slopes, traces = torch.linspace(0, 0.2, 7), []

    def run(attend, q, k, v, slopes, cu_q, cu_kv, kv_lens, **options):
        score = lambda s, b, h, i, j: s - slopes[b] * abs(i - j)  # noqa: E731
        q_offset = kv_lens - (cu_q[1:] - cu_q[:-1])
        return attend(q, k, v, cu_q, cu_kv, CAUSAL, score=score, q_offset=q_offset, kv_lens=kv_lens, **options)

    @jax.jit
    def step(arrays, *lengths):
        traces.append(None)
        results = lambda arrays: run(zl.varlen_attention, *arrays, *lengths, return_lse=True)  # noqa: E731
        return *results(arrays), *jax.grad(lambda arrays: loss_of(*results(arrays)))(arrays)

    for cu_q, cu_kv in (CU_Q, CU_KV), (bounds_of([1] * 6 + [284]), bounds_of([65] * 7)):
        lengths = cu_q, cu_kv, np.maximum(np.diff(cu_kv) - 2, 0)
        leaves = [x.double().requires_grad_() for x in (q, k, v, slopes)]
        expected = run(dense, *leaves, *lengths)
        expected += torch.autograd.grad(loss_of(*expected), leaves)
        for got, exact in zip(step([x.numpy() for x in (q, k, v, slopes)], *lengths), expected, strict=True):
            assert_near(got, exact)
    assert len(traces) == 1


def test_vmap_and_sharded_heads():
    q, k, v = packed_qkv(100)
    bounds = np.stack([bounds_of([30, 70]), bounds_of([90, 0])])
    attend = functools.partial(zl.varlen_attention, mask=by_sequence)
    expected = torch.stack([dense(q, k, v, cu, mask=by_sequence)[0] for cu in bounds])
    assert_near(torch.vmap(functools.partial(attend, q, k, v))(torch.as_tensor(bounds)), expected)
    arrays = [jnp.asarray(x.numpy()) for x in (q, k, v)]
    assert_near(jax.vmap(functools.partial(attend, *arrays))(bounds), expected)
    by_heads = NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "heads"), P(None, "heads"))
    out = jax.jit(attend)(*jax.device_put(arrays, by_heads), bounds[0])
    assert out.sharding.is_equivalent_to(by_heads, 3)
    assert_near(out, expected[0])
    gradient = jax.grad(lambda *qkv: (attend(*qkv, bounds[0]) ** 2).sum(), 1)
    exact = torch.autograd.grad(dense(q, k.requires_grad_(), v, bounds[0], mask=by_sequence)[0].square().sum(), k)
    assert_near(jax.jit(gradient)(*jax.device_put(arrays, by_heads)), exact[0])


@needs_recent_dynamo
def test_one_compiled_graph_serves_all_lengths():
    def run(attend, cu, q, k, v, slopes, **options):
        mask = CAUSAL & (lambda b, h, i, j: i - j < 30 + b)
        return attend(q, k, v, cu, mask=mask, score=lambda s, b, h, i, j: s - slopes[h] * (i - j), **options)

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in ([70, 0, 31, 2, 9], "default"), ([3, 150], "fail_on_recompile"):
        cu = torch.as_tensor(bounds_of(lengths))
        ours = functools.partial(compiled, zl.varlen_attention, cu, return_lse=True)
        with torch.compiler.set_stance(stance):
            assert_trains(ours, functools.partial(run, dense, cu), [*packed_qkv(sum(lengths)), torch.rand(4) / 8])


def test_export_and_autocast():
    class Attend(torch.nn.Module):
        def forward(self, q, k, v, cu):
            return zl.varlen_attention(q, k, v, cu, mask=CAUSAL)

    arrays, cu = packed_qkv(100), torch.tensor([0, 90, 100])
    program = torch.export.export(Attend(), (*arrays, torch.tensor([0, 30, 70])))
    expected = dense(*arrays, cu, mask=CAUSAL)[0]
    assert_near(program.module()(*arrays, cu), expected)
    with torch.autocast("cpu"):
        out = Attend()(*arrays, cu)
    assert out.dtype == torch.bfloat16
    assert_near(out, expected, 2e-2)


FAULTS = [  # the first query and the first key that are affected
    ({"cu_q_lens": [0, 40, 30, 90]}, r"cu_q_lens\[2\] is 30 after 40", 30, 40),
    ({"cu_q_lens": [0, 40, 70, 101]}, r"cu_q_lens\[3\] is 101, .* 100 tokens", 70, 70),
    ({"cu_q_lens": [-1, 40, 70, 90]}, r"cu_q_lens\[0\] is -1", 0, 0),
    ({"cu_kv_lens": [0, 40, 2**31 - 1, 90]}, r"cu_kv_lens\[2\] is 2147483647", 40, 40),
    ({"cu_kv_lens": [0, 40, 70, 0]}, r"cu_kv_lens\[3\] is 0 after 70", 70, 0),
    ({"kv_lens": [40, 31, 20]}, r"kv_lens\[1\] is 31, .* 30 keys", 40, 40),
    ({"q_offset": [0, 0, -(2**29)]}, r"q_offset must be .* for sample 2", 70, 70),
]


@pytest.mark.parametrize(("fault", "message", "first_query", "first_key"), FAULTS)
def test_faulty_lengths_raise_or_give_nan(fault, message, first_query, first_key):
    arrays, cu = packed_qkv(100), [0, 40, 70, 90]
    given = {"cu_q_lens": cu, "cu_kv_lens": cu, "kv_lens": [40, 30, 20], "q_offset": [0, 0, 0], **fault}
    attend = functools.partial(zl.varlen_attention, mask=CAUSAL, **{name: np.int32(x) for name, x in given.items()})
    with pytest.raises(ValueError, match=message):
        attend(*arrays)
    out, pull_back = jax.vjp(attend, *(jnp.asarray(x.numpy()) for x in arrays))
    dq, dk, dv = pull_back(jnp.ones_like(out))
    np.testing.assert_allclose(out[:first_query], dense(*arrays, cu, mask=CAUSAL)[0][:first_query], atol=1e-4)
    for rows in out[first_query:], dq[first_query:], dk[first_key:], dv[first_key:]:
        assert np.isnan(rows).all()


@pytest.mark.parametrize("role", ["mask", "score"])
def test_a_table_must_reach_only_as_far_as_its_sequence(role):
    q, k, v = (x.numpy() for x in packed_qkv(150))
    cu, ones = bounds_of([100, 0, 30, 20]), np.ones(110, np.float32)

    def attend(library, starts):
        table, starts = zl.table(ones), zl.table(np.int32(starts))
        functions = {
            "mask": lambda b, h, i, j: table[starts[b] + i] > 0,
            "score": lambda s, b, h, i, j: s * table[starts[b] + i],
        }
        return np.asarray(zl.varlen_attention(*map(library.asarray, (q, k, v, cu)), **{role: functions[role]}))

    expected = dense(*map(torch.as_tensor, (q, k, v)), cu)[0]
    for library in np, jnp:
        assert_near(attend(library, [10, 500, 80, 90]), expected)
    with pytest.raises(ValueError, match=r"index 110 .* b=2, h=0, i=28, j=0"):
        attend(np, [10, 500, 82, 90])
    expected[128:130] = torch.nan
    np.testing.assert_allclose(attend(jnp, [10, 500, 82, 90]), expected, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.zeros((1, 8, 4, 24), np.float32)}, ValueError, r"must all be \[T, H, D\]"),
        ({"cu_q_lens": np.float32([0, 8])}, TypeError, "cu_q_lens must hold integers"),
        ({"cu_q_lens": None}, TypeError, "cu_q_lens must be a NumPy array"),
        ({"cu_q_lens": []}, ValueError, r"shape \[B \+ 1\]"),
        ({"cu_kv_lens": [0, 8]}, ValueError, "the shape of cu_q_lens"),
        ({"q": np.zeros((9, 4, 24), np.float32)}, ValueError, "cu_kv_lens is needed"),
        ({"kv_lens": [1, 1, 1]}, ValueError, r"\[B\] = \[2\]"),
        ({"q_offset": [1, 1, 1]}, ValueError, r"\[B\] = \[2\]"),
        ({"segment_ids": np.zeros(7, np.int32)}, ValueError, r"\[T\] = \[8\]"),
        ({"mask": np.ones((4, 4), bool)}, ValueError, "index 4 .* b=1"),
        ({"mask": zl.plan(CAUSAL, 8, 8)}, ValueError, "pass its mask itself"),
    ],
)
def test_refusals(change, error, message):
    arguments = dict(zip("qkv", (x.numpy() for x in packed_qkv(8)), strict=True), cu_q_lens=[0, 3, 8])
    with pytest.raises(error, match=message):
        zl.varlen_attention(**{**arguments, **change})


def test_strides_and_integer_dtypes():
    arrays = torch.stack(packed_qkv(100, kv_heads=4), 1).unbind(1)
    for dtype in torch.int64, torch.uint8:
        cu = torch.tensor([0, 9, 33, 9, 100], dtype=dtype)[::2]
        assert_near(zl.varlen_attention(*arrays, cu), dense(*arrays, cu)[0])
