"""Indices and lengths out of range: harmless if they affect nothing, and otherwise an error or rows of NaN."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from reference import assert_close, compiles, dense, finish, random_qkv

import zellige as zl
from zellige import _core
from zellige._cli.command import main
from zellige.jax import dot_product_attention, ring_attention
from zellige.masks import causal, chunked, documents, window
from zellige.torch.flex_attention import create_block_mask, flex_attention

BIAS = np.linspace(0, -3, 40, dtype=np.float32)
SIGNS = np.where(np.arange(40) % 3 == 1, -1, 1).astype(np.int32)
ROWS = np.arange(100)


class Padded:
    """A table for the reference, with `filler` beyond both ends."""

    def __init__(self, array, filler):
        self.array, self.filler = array, filler

    def __getitem__(self, index):
        size = len(self.array)
        return np.where((-size <= index) & (index < size), self.array[index % size], self.filler)


def rows_of_nan(array):
    """No row may be NaN only in part."""
    is_nan = np.isnan(np.asarray(array, np.float32))
    assert (is_nan.any(axis=-1) == is_nan.all(axis=-1)).all()
    return is_nan.any(axis=-1)


# Each takes a table and `where`, and gives attention's options.
HARMLESS = {
    "and": lambda t, where: {"mask": lambda b, h, i, j: (abs(i - j) < 40) & (t[i - j] > 0)},
    "or": lambda t, where: {"mask": lambda b, h, i, j: (t[j] > 0) | (j >= 40)},
    "branch": lambda t, where: {"mask": lambda b, h, i, j: where(i < 40, t[i], j % 2) > 0},
    "from the end": lambda t, where: {"mask": lambda b, h, i, j: t[-1 - j % 40] > 0},
    "padding": lambda t, where: {"mask": lambda b, h, i, j: t[j] > 0, "kv_lens": np.array([40, 7])},
    "other segments": lambda t, where: {"mask": lambda b, h, i, j: t[i - j] > 0, "segment_ids": ROWS // 40},
    "hidden score": lambda t, where: {"mask": window(39, 40), "score": lambda s, b, h, i, j: s + t[i - j]},
    "score in chunks": lambda t, where: {"mask": chunked(40), "score": lambda s, b, h, i, j: s + t[i - j]},
    "padded score": lambda t, where: {"score": lambda s, b, h, i, j: s + t[j], "kv_lens": np.array([3, 40])},
    "false factor": lambda t, where: {"score": lambda s, b, h, i, j: s + t[j] * (j < 40)},
    "score of -inf": lambda t, where: {"score": lambda s, b, h, i, j: s + where(j < 40, 0.0, -np.inf) + t[j]},
}

FAULTY = {
    "and": lambda t, where: {"mask": lambda b, h, i, j: (j <= i) & (t[i - j] > 0)},
    "condition": lambda t, where: {"mask": lambda b, h, i, j: where(t[i - 50 * h] > 0, j < 5, j > 5)},
    "one pair": lambda t, where: {"mask": lambda b, h, i, j: t[where((i == 70) & (j == 33) & (b == 1), -41, 0)] > 0},
    "past the padding": lambda t, where: {"mask": lambda b, h, i, j: t[j] > 0, "kv_lens": np.array([40, 41])},
    "offsets": lambda t, where: {"mask": lambda b, h, i, j: t[i // 3] > 0, "q_offset": np.array([20, 21])},
    "score": lambda t, where: {"mask": window(40), "score": lambda s, b, h, i, j: s + t[i - j]},
    "compared score": lambda t, where: {"score": lambda s, b, h, i, j: where(t[i - 50] > 0, s, -np.inf)},
}


@pytest.mark.parametrize("case", HARMLESS.values(), ids=HARMLESS)
def test_a_read_that_affects_nothing_is_legal(case):
    arrays = random_qkv(100, batch=2, heads=2)
    expected = dense(*arrays, **case(Padded(SIGNS, 7), np.where))[0]
    assert_close(zl.attention(*arrays, **case(zl.table(SIGNS), zl.where)), expected)
    traced = jax.jit(lambda t, *arrays: zl.attention(*arrays, **case(zl.table(t), zl.where)))
    assert_close(np.asarray(traced(SIGNS, *arrays)), expected)


@pytest.mark.parametrize("case", FAULTY.values(), ids=FAULTY)
def test_a_read_that_matters_is_refused_or_gives_nan_in_just_its_rows(case):
    arrays = random_qkv(100, batch=2, heads=2)
    with pytest.raises(ValueError, match=r"reads index -?\d+ along axis 0 of the table int32\[40\]"):
        zl.attention(*arrays, **case(zl.table(SIGNS), zl.where))

    low, high = (dense(*arrays, **case(Padded(SIGNS, filler), np.where))[0] for filler in (-9, 9))
    is_affected = (low != high).any(axis=-1)
    assert 0 < is_affected.sum() < is_affected.size

    @jax.jit
    def traced(t, lengths, *arrays):  # with kv_lens, the host can tell nothing
        return zl.attention(*arrays, return_lse=True, **{"kv_lens": lengths} | case(zl.table(t), zl.where))

    out, lse = map(np.asarray, traced(SIGNS, 100, *arrays))
    np.testing.assert_array_equal(rows_of_nan(out), is_affected)
    np.testing.assert_array_equal(np.isnan(lse), is_affected)
    assert_close(out[~is_affected], low[~is_affected])


def test_random_bands_at_the_edge_of_a_table():
    """The call is refused just if a visible pair's index is outside. Only numbers change, so little is compiled."""
    random, arrays = np.random.default_rng(0), random_qkv(30, 70)
    bands = [
        lambda left, right: lambda b, h, i, j: (i - left <= j) & (j <= i + right),
        lambda left, right: lambda b, h, i, j: ~(i - j > left) & ~(j >= i + right),
        lambda left, right: lambda b, h, i, j: abs(j - i + right) < left,
        lambda left, right: lambda b, h, i, j: (abs(i - j) <= left) | ((j > i) & (j - i < right)),
    ]
    refusals = 0
    for _ in range(600):
        left, right, shift, offset = map(int, random.integers([0, -3, -3, -5], [12, 12, 4, 60]))
        mask, sign = bands[random.integers(4)](left, right), int(random.choice([-1, 1]))

        def index(i, j, sign=sign, shift=shift):
            return i + shift - j if sign > 0 else shift - (i - j)

        i, j = np.ogrid[offset : offset + 30, :70]
        read = index(i, j)[mask(0, 0, i, j)]
        size = max(read.max(initial=0) + 1, -read.min(initial=0)) - random.integers(2)
        table = zl.table(np.ones(size, np.float32))
        options = [
            {"mask": mask, "score": lambda s, b, h, i, j, table=table: s + table[index(i, j)]},
            {"mask": lambda b, h, i, j, table=table, mask=mask: mask(b, h, i, j) & (table[index(i, j)] > 0)},
        ][random.integers(2)]
        if ((read < -size) | (read >= size)).any():
            refusals += 1
            with pytest.raises(ValueError, match="reads index"):
                zl.attention(*arrays, q_offset=offset, **options)
        else:
            assert np.isfinite(zl.attention(*arrays, q_offset=offset, **options)).all()
    assert 200 < refusals < 400


def test_the_error_names_the_read_that_matters():
    short, other = zl.table(BIAS[:5]), zl.table(np.zeros((2, 30), np.float32))
    score = lambda s, b, h, i, j: s + zl.where(j < 5, short[j], other[h, j])  # noqa: E731
    with pytest.raises(ValueError, match=r"index 30 along axis 1 of the table float32\[2, 30\].* h=0, i=4, j=30"):
        zl.attention(*random_qkv(1, 50, heads=2), score=score, q_offset=4)


def test_an_index_that_comes_from_a_table():
    arrays, bias, buckets = random_qkv(100), zl.table(BIAS), np.arange(100) // 3
    score = lambda s, b, h, i, j: s + bias[zl.table(buckets)[i - j]]  # noqa: E731
    expected = dense(*arrays, causal(), score=lambda s, b, h, i, j: s + BIAS[buckets[i - j]])[0]
    assert_close(zl.attention(*arrays, causal(), score=score), expected)
    buckets[57] = 40
    with pytest.raises(ValueError, match="index 40"):
        zl.attention(*arrays, causal(), score=score)


@pytest.mark.parametrize("sides", [1, 2])
def test_logarithmic_buckets_need_no_guard(sides):
    def bucket(i, j):
        distance = abs(i - j) if sides == 2 else (i - j).clamp(min=0)
        far = 8 + (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).long()
        return torch.where(distance < 8, distance, far.clamp(max=15)) + (j > i).long() * 16 * (sides - 1)

    size, positions = 16 * sides, torch.arange(200)
    bias = torch.linspace(0, -3, size)
    arrays = random_qkv(200)
    out = zl.attention(*map(torch.tensor, arrays), score=lambda s, b, h, i, j: s + bias[bucket(i, j)])
    expected = dense(*arrays, score=lambda s, *_: s + bias[bucket(positions[:, None], positions)].numpy())[0]
    assert_close(out.numpy(), expected)
    before = compiles()
    with pytest.raises(ValueError, match=f"reads index {size - 1} "):
        zl.attention(*map(torch.tensor, arrays), score=lambda s, b, h, i, j: s + bias[:-1][bucket(i, j)])
    assert compiles() == before + 2  # only now the guarded kernel, and the search


def test_an_index_that_comes_from_the_score():
    q, k, v = random_qkv(70)
    score = lambda s, b, h, i, j: s + zl.table(BIAS)[s.astype(np.int32)]  # noqa: E731
    assert np.isfinite(zl.attention(q, k, v, score=score)).all()
    q[0, 0, 66], k[0, 0, 9] = 0, 0
    q[0, 0, 66, 0], k[0, 0, 9, 0] = 10, 17
    with pytest.raises(ValueError, match=r"index 42 .* i=66, j=9"):
        zl.attention(q, k, v, score=score)


def test_nan_in_the_data_is_not_blamed_on_a_table():
    q, k, v = random_qkv(100)
    q[0, 0, 50] = np.nan
    out = zl.attention(q, k, v, chunked(40), score=lambda s, b, h, i, j: s + zl.table(BIAS)[i - j])
    np.testing.assert_array_equal(rows_of_nan(out)[0, 0], ROWS == 50)


def test_a_table_that_is_plainly_too_short_is_refused_while_tracing():
    def call(slopes, ids, *arrays):
        return zl.attention(*arrays, documents(ids), score=lambda s, b, h, i, j: s + zl.table(slopes)[h] * (j - i))

    arrays = random_qkv(100, heads=3)
    with pytest.raises(ValueError, match=r"the mask reads index 99 along axis 0 of the table int32\[99\]"):
        jax.jit(call)(BIAS, ROWS[:99], *arrays)
    with pytest.raises(ValueError, match=r"the score function reads index 2 along axis 0 of the table float32\[2\]"):
        jax.jit(lambda t: zl.attention(*map(jnp.asarray, arrays), score=lambda s, b, h, i, j: s + zl.table(t)[h]))(
            BIAS[:2]
        )


@pytest.mark.parametrize("in_mask", [True, False], ids=["mask", "score"])
def test_nan_reaches_the_gradients_that_the_row_does(in_mask):
    """Query 70 sees the keys from 60 to 70, and strays at key 64."""

    def loss(q, k, v, t, place):
        def entry(h, i, j):
            return zl.table(t)[zl.where((i == 70) & (j == 64) & (h == 3), place, 0)]

        if in_mask:
            return zl.attention(q, k, v, window(10) & (lambda b, h, i, j: entry(h, i, j) > 0)).sum()
        return zl.attention(q, k, v, window(10), score=lambda s, b, h, i, j: s + entry(h, i, j)).sum()

    gradients, arrays = jax.jit(jax.grad(loss, (0, 1, 2))), random_qkv(200, heads=4, kv_heads=2)
    clean, faulty = (gradients(*arrays, np.ones(5, np.float32), place) for place in (4, 5))
    assert rows_of_nan(faulty[0])[0, 3, 70]
    assert all(rows_of_nan(x)[0, 1, 60:71].all() for x in faulty[1:])
    for ours, right, heads in zip(faulty, clean, (3, 1, 1), strict=True):
        np.testing.assert_allclose(ours[0, :heads], right[0, :heads], atol=1e-5, equal_nan=False)


def test_a_plan_is_judged_when_it_is_made_and_at_each_offset():
    ids = np.arange(120) // 30
    with pytest.raises(ValueError, match=r"\[plan\] the mask reads index 120"):
        zl.plan(documents(ids), 121, 100)
    plan, arrays = zl.plan(documents(ids), 100, 100), random_qkv(100)
    for offset in (0, 20, 0):
        assert_close(zl.attention(*arrays, plan, q_offset=offset), dense(*arrays, documents(ids), q_offset=offset)[0])
        with pytest.raises(ValueError, match="index 120"):
            zl.attention(*arrays, plan, q_offset=21)


def test_a_sorted_call():
    arrays, ids = random_qkv(100), zl.table(np.arange(110) % 4)
    mask = lambda b, h, i, j: ids[i] == ids[j]  # noqa: E731
    plan = zl.plan(mask, 100, 100, sort_by=lambda b, h, position: position % 4)
    with pytest.raises(ValueError, match="index 114"):
        zl.attention(*arrays, plan, q_offset=15)
    out = jax.jit(lambda offset, *arrays: zl.attention(*arrays, plan, q_offset=offset))(15, *arrays)
    np.testing.assert_array_equal(rows_of_nan(out)[0, 0], ROWS >= 95)


def test_a_mask_that_the_host_evaluates_can_hide_a_read():
    arrays, reads = random_qkv(100), lambda b, h, i, j: zl.table(SIGNS)[j] > 0
    with pytest.warns(UserWarning, match="host"):
        out = zl.attention(*arrays, causal(100) & (lambda b, h, i, j: ROWS[j] < 40) & reads)
    assert_close(out, dense(*arrays, Padded(SIGNS, -1)[ROWS] > 0)[0])


def test_pytorch_raises_in_each_mode():
    q, k, v = (torch.tensor(x, requires_grad=True) for x in random_qkv(100))
    bias = torch.tensor(BIAS)
    score = lambda s, b, h, i, j: s + bias[i - j]  # noqa: E731
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 100, 100, "cpu")
    for call in (
        lambda: zl.attention(q, k, v, causal(), score=score),
        torch.compile(lambda: zl.attention(q, k, v, causal(), score=score), fullgraph=True, backend="aot_eager"),
        lambda: flex_attention(q, k, v, score, blocks),
    ):
        with pytest.raises(ValueError, match=r"index 40 along axis 0 of the table float32\[40\]"):
            call()


def test_a_call_that_is_proved_in_range_runs_as_if_unchecked():
    def text(table):
        def call(q, offset):
            mask = window(39) & (lambda b, h, i, j: zl.table(table)[i - j] < 1)
            return zl.attention(q, q, q, mask, score=lambda s, b, h, i, j: s + zl.table(table)[j - i], q_offset=offset)

        return jax.jit(call).lower(np.ones((1, 2, 100, 16), np.float32), 5).as_text()

    assert ("mark_strays" in text(BIAS), "mark_strays" in text(BIAS[:39])) == (False, True)
    arrays, bias = random_qkv(100), zl.table(BIAS)
    zl.attention(*arrays, window(39), score=lambda s, b, h, i, j: s + zl.table(np.ones(100, np.float32))[i - j])
    before = compiles()
    zl.attention(*arrays, window(39), score=lambda s, b, h, i, j: s + bias[i - j])
    assert compiles() == before


def test_a_rehearsal_serves_lengths_on_either_side_of_a_proof(python, tmp_path):
    source = """
import sys, numpy as np, zellige as zl
bias = zl.table(np.ones(80, np.float32))
mask = zl.masks.chunked(10) & (lambda b, h, i, j: bias[i - j] > 0)
for length in map(int, sys.argv[1:] or (70, 100)):
    q = np.ones((1, 1, length, 16), np.float32)
    assert np.allclose(zl.attention(q, q, q, mask, score=lambda s, b, h, i, j: s + bias[i - j]), 1)
"""
    (script := tmp_path / "serve.py").write_text(source)
    target = _core.default_cpu_target()
    assert main(["precompile", "-o", str(tmp_path / "kernels"), "--target", target, "--", str(script), "70"]) == 0
    finish(python(source, ZELLIGE_PRECOMPILED_DIR="kernels", ZELLIGE_PRECOMPILED_ONLY="1"))


def test_ring_attention():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ["ring"])
    arrays, tokens = random_qkv(100, batch=2), jax.P(None, None, "ring")

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(*[tokens] * 3, jax.P(), jax.P()), out_specs=tokens)
    def call(q, k, v, offsets, lengths):
        mask = lambda b, h, i, j: (j < 50) | (zl.table(SIGNS)[i - 60] > 0)  # noqa: E731
        return ring_attention(q, k, v, "ring", mask, q_offset=offsets, kv_lens=lengths)

    assert not np.isnan(call(*arrays, np.array([20, -10]), np.array([50, 30]))).any()
    out = call(*arrays, np.array([5, 5]), np.array([100, 50]))
    np.testing.assert_array_equal(rows_of_nan(out)[:, 0], [(ROWS < 15) | (ROWS >= 95), ROWS < 0])
    out = call(*arrays, np.array([0, 0]), np.array([50, 101]))
    np.testing.assert_array_equal(rows_of_nan(out)[:, 0], [ROWS < 0, ROWS >= 0])


@pytest.mark.parametrize(("name", "value"), [("kv_lens", 101), ("kv_lens", -1), ("q_offset", 2**28 + 1)])
def test_lengths_and_offsets_out_of_range(name, value):
    arrays, values = random_qkv(100, batch=2), np.array([100, value], np.int32)
    with pytest.raises(ValueError, match=f"{name} must be from .*, but is {value} for sample 1"):
        zl.attention(*arrays, causal(), **{name: values})

    def call(q, k, v):
        return zl.attention(q, k, v, causal(), return_lse=True, **{name: values})

    (out, lse), pull_back = jax.vjp(jax.jit(call), *arrays)
    assert_close(np.asarray(out[:1]), dense(*(x[:1] for x in arrays), causal(), **{name: 100})[0])
    for array in (out, lse, *pull_back((jnp.ones_like(out), jnp.zeros_like(lse)))):
        assert np.isfinite(array[0]).all()
        assert np.isnan(array[1]).all()


def test_a_length_past_the_keys_means_what_it_does_in_jax():
    q, options = jnp.sin(jnp.arange(320.0)).reshape(2, 10, 1, 16), {"key_value_seq_lengths": jnp.array([7, 11])}
    expected = jax.nn.dot_product_attention(q, q, q, **options)
    np.testing.assert_allclose(dot_product_attention(q, q, q, **options), expected, atol=1e-5)


@pytest.mark.parametrize(
    "read",
    [lambda t, b, j: t[b][j], lambda t, b, j: t[:1][b, j // 2], lambda t, b, j: t[5, j // 2]],
    ids=["one index after another", "an axis of size 1", "a constant index"],
)
def test_every_form_of_a_jax_subscript_is_judged(read):
    q, table = jnp.ones((2, 1, 20, 16)), jnp.linspace(0, 1, 20).reshape(2, 10)
    with pytest.raises(ValueError, match="the score function reads"):
        zl.attention(q, q, q, score=lambda s, b, h, i, j: s + read(table, b, j))


@pytest.mark.parametrize(
    ("count", "index", "message"), [(2, 7, "block 7 of 2"), (2, -1, "block -1"), (9, 1, "counts 9"), (2, 0, "0 twice")]
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_block_masks_lists_are_checked(count, index, message, is_compiled):
    mask, q = (
        create_block_mask(lambda b, h, i, j: (i + j) % 2 == 0, 1, 1, 100, 100, BLOCK_SIZE=64),
        torch.ones(1, 1, 100, 16),
    )
    mask.kv_num_blocks[0, 0, 1], mask.kv_indices[0, 0, 1, 1] = count, index
    attend = torch.compile(flex_attention, fullgraph=True, backend="aot_eager") if is_compiled else flex_attention
    with pytest.raises(ValueError, match=message):
        attend(q, q, q, block_mask=mask)


def test_a_block_that_is_listed_as_both_partial_and_full_is_refused():
    mask, q = create_block_mask(lambda b, h, i, j: j <= i, 1, 1, 128, 128, BLOCK_SIZE=64), torch.ones(1, 1, 128, 16)
    mask.full_kv_indices[0, 0, 1, 0] = 1
    with pytest.raises(ValueError, match="lists block 1 twice"):
        flex_attention(q, q, q, block_mask=mask)


def test_compiled_code_sees_lists_that_were_first_changed_after_it_ran():
    mask = create_block_mask(lambda b, h, i, j: j <= i, 1, 1, 128, 128, device="cpu", BLOCK_SIZE=64)
    attend = torch.compile(lambda *arrays: flex_attention(*arrays, block_mask=mask), fullgraph=True, backend="eager")
    arrays = random_qkv(128, batch=1, heads=1, kv_heads=1)
    attend(*map(torch.tensor, arrays))
    mask.full_kv_num_blocks[0, 0, 1] = 0
    expected = dense(*arrays, lambda b, h, i, j: (j <= i) & (i // 64 == j // 64))[0]
    assert_close(attend(*map(torch.tensor, arrays)).numpy(), expected)


def test_a_divisor_that_an_untaken_branch_reads_beyond_its_table_spoils_no_gradient():
    def gradient(size):
        (q, k, v), table = (
            map(torch.tensor, np.random.default_rng(0).standard_normal((3, 1, 50, 16), np.float32)),
            torch.linspace(1, 3, 50)[:size],
        )

        def score(s, b, h, i, j):
            return torch.where((i - j).abs() < 16, s / table[(i - j).abs()], s)

        return torch.autograd.grad(zl.attention(q.requires_grad_(), k, v, score=score).square().sum(), q)[0]

    torch.testing.assert_close(gradient(16), gradient(50))


def test_an_offset_that_nothing_reads_does_not_matter():
    arrays = random_qkv(10)
    assert_close(zl.attention(*arrays, q_offset=np.array([2**40])), dense(*arrays)[0])


@pytest.mark.parametrize("give", [np.asarray, jnp.asarray, torch.tensor], ids=["numpy", "jax", "torch"])
def test_a_list_of_ids_is_not_taken_for_a_pair(give):
    arrays, ids = random_qkv(100, batch=2), (ROWS // 30, ROWS // 45)
    with pytest.raises(TypeError, match="stack the samples"):
        zl.attention(*map(give, arrays), segment_ids=list(map(give, ids)))
    out = zl.attention(*map(give, arrays), segment_ids=tuple(map(give, ids)))
    assert_close(np.asarray(out), dense(*arrays, segment_ids=ids)[0])
