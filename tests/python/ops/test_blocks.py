"""zl.masks.blocks, against the bool array that its lists stand for."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from ops import test_gradients
from reference import assert_close, check, compiles, dense, random_qkv

import zellige as zl
from zellige.masks import blocks, causal, window

Q_LEN, KV_LEN = 210, 333


def random_lists(leading, size, slots=4, seed=0, q_len=Q_LEN, kv_len=KV_LEN):
    """With repeated and unused entries, in no order."""
    queries, keys = np.broadcast_to(size, 2)
    return np.random.default_rng(seed).integers(-1, -(-kv_len // keys), (*leading, -(-q_len // queries), slots))


def visible(lists, size, q_len=Q_LEN, kv_len=KV_LEN):
    queries, keys = np.broadcast_to(size, 2)
    return (np.asarray(lists)[..., np.arange(q_len) // queries, None, :] == (np.arange(kv_len) // keys)[:, None]).any(
        -1
    )


def qkv():
    return random_qkv(Q_LEN, KV_LEN, batch=2, heads=4, kv_heads=2)


@pytest.mark.parametrize(
    ("leading", "size", "slots", "dtype"),
    [
        ((2, 4), 64, 3, np.int64),
        ((4,), (100, 48), 4, np.int32),
        ((2, 1), (1, 16), 20, np.int8),
        ((), (128, 256), 1, np.int16),
        ((1, 4), 2**40, 2, np.int64),
        ((), 64, 0, np.int64),
    ],
)
def test_sizes_and_broadcasting(attention, leading, size, slots, dtype):
    lists = random_lists(leading, size, slots).astype(dtype)
    check(attention, *qkv(), blocks(lists, size), expected_mask=visible(lists, size))
    assert (blocks(lists, size)(*np.ogrid[:2, :4, :Q_LEN, :KV_LEN]) == visible(lists, size)).all()


def test_it_combines_and_its_rows_ignore_the_offset():
    lists, (i, j) = random_lists((2, 4), 32), np.ogrid[123:333, :KV_LEN]
    mask, listed = blocks(lists, 32), visible(lists, 32)
    for ours, expected in [
        (mask & causal(), listed & (j <= i)),
        (window(9) | mask, listed | ((j <= i) & (i - j <= 9))),
        (~mask & blocks(lists[0, :, :, ::-2], 32), ~listed & visible(lists[0, :, :, ::-2], 32)),
    ]:
        check(zl.attention, *qkv(), ours, expected_mask=expected, q_offset=123, kv_lens=np.array([300, KV_LEN]))


def test_new_lists_of_any_shape_compile_nothing():
    counts = []
    for seed, (length, slots) in enumerate([(200, 4), (200, 4), (330, 8), (97, 12)]):
        lists = random_lists((), 32, slots, seed, length, length)
        check(zl.attention, *random_qkv(length), blocks(lists, 32), expected_mask=visible(lists, 32, length, length))
        counts.append(compiles())
    assert len(set(counts)) == 1


def test_a_plan_copies_the_lists_and_pickles():
    lists = random_lists((2, 4), (64, 48))
    mask, expected = blocks(lists, (64, 48)) & causal(99), visible(lists, (64, 48)) & np.tri(Q_LEN, KV_LEN, 99, bool)
    plan, copy = zl.plan(mask, Q_LEN, KV_LEN, 2, 4), pickle.loads(pickle.dumps(mask))
    lists[:] = 0
    assert (pickle.loads(pickle.dumps(plan)).to_dense() == expected).all()
    for each in plan, copy:
        check(zl.attention, *qkv(), each, expected_mask=expected)


def moba(attention, q, k, v):
    """Each block of queries takes the two blocks of keys whose means suit it best."""
    means = [x.detach().float().unflatten(2, (-1, 30)).mean(3) for x in (q, k)]
    lists = (means[0] @ means[1].mT).topk(2).indices
    if attention is not test_gradients.dense:
        return attention(q, k, v, blocks(lists, 30) & causal())
    return attention(q, k, v, lambda b, h, i, j: (lists[b, h, i // 30] == (j // 30)[..., None]).any(-1) & (j <= i))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_in_pytorch(is_compiled):
    torch.compiler.reset()
    compiled = torch.compile(moba, fullgraph=True, backend="aot_eager", dynamic=True)

    def call(attention, *tensors):
        return (compiled if is_compiled and attention is test_gradients.ours else moba)(attention, *tensors)

    for seed, length in enumerate([210, 150]):
        test_gradients.check(call, random_qkv(length, batch=2, heads=3, seed=seed))


def test_an_exported_program_takes_new_lists(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, lists):
            return zl.attention(q, k, v, blocks(lists, (64, 48)))

    tensors, (first, later) = [*map(torch.tensor, qkv())], random_lists((2, 4), (64, 48))
    torch.export.save(torch.export.export(Model(), (*tensors, torch.tensor(first))), tmp_path / "model.pt2")
    out = torch.export.load(tmp_path / "model.pt2").module()(*tensors, torch.tensor(later))
    assert_close(out.numpy(), dense(*qkv(), visible(later, (64, 48)))[0])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_gradients_in_jax(wrap):
    (q, k, v), lists = qkv(), random_lists((2, 4), (64, 48))

    def loss(q, k, v, mask):
        return jnp.square(zl.attention(q, k, v, mask & causal(99))).sum()

    got = wrap(jax.grad(lambda q, k, v, lists: loss(q, k, v, blocks(lists, (64, 48))), (0, 1, 2)))(q, k, v, lists)
    tensors = [torch.tensor(x).double().requires_grad_() for x in (q, k, v)]
    seen = torch.tensor(visible(lists, (64, 48)))
    test_gradients.dense(*tensors, lambda b, h, i, j: seen & (j <= i + 99))[0].square().sum().backward()
    for ours, tensor in zip(got, tensors, strict=True):
        assert_close(np.asarray(ours), tensor.grad.numpy())


@pytest.mark.parametrize(("vmap", "give"), [(jax.vmap, jnp.asarray), (torch.vmap, torch.tensor)])
def test_mapped_lists_give_nan_only_for_their_own_faults(vmap, give):
    arrays, lists = qkv(), random_lists((3, 4), 64)
    expected = np.stack([dense(*arrays, visible(each, 64))[0] for each in lists])
    lists[1, 2, 1, 3], expected[1, :, 2, 64:128] = 6, np.nan
    out = vmap(lambda lists: zl.attention(*map(give, arrays), blocks(lists, 64)))(give(lists))
    np.testing.assert_allclose(np.asarray(out), expected, atol=1e-4)


@pytest.mark.parametrize("entry", [6, -2, 2**32 + 1])
def test_an_entry_out_of_range_is_refused_if_it_can_matter(entry):
    lists = random_lists((2, 4), 64, q_len=Q_LEN + 64)
    lists[:, :, 4] = entry  # a list of no query
    expected = visible(lists, 64)
    check(zl.attention, *qkv(), blocks(lists, 64), expected_mask=expected)
    lists[1, 2, 3, 0], early = entry, np.arange(Q_LEN)[:, None] < 192
    check(zl.attention, *qkv(), blocks(lists, 64) & early, expected_mask=expected & early)
    compiled = torch.compile(lambda q, k, v, lists: zl.attention(q, k, v, blocks(lists, 64)), backend="aot_eager")
    for call in (
        lambda: zl.attention(*qkv(), blocks(lists, 64) & causal()),
        lambda: zl.plan(blocks(lists, 64), Q_LEN, KV_LEN, 2, 4),
        lambda: compiled(*map(torch.tensor, (*qkv(), lists))),
    ):
        with pytest.raises(ValueError, match=rf"block {entry} of 6 from the indices int64\[2, 4, 5, 4\].* b=1, h=2"):
            call()


@pytest.mark.parametrize(
    ("shape", "dtype", "size", "error", "message"),
    [
        ((4, 2), np.float32, 64, TypeError, "indices must be integers"),
        ((4,), np.int32, 64, ValueError, r"must broadcast to \[B, Hq, query blocks, k\]"),
        ((4, 2), np.int32, (64, 0), ValueError, "size must be from 1"),
        ((4, 2), np.int32, (1, 2, 3), ValueError, "one number or"),
        ((4, 2), np.int32, 6.4, TypeError, "size"),
        ((3, 4, 2), np.int32, 64, ValueError, r"\[1, 3\] does not broadcast to \[2, 4\]"),
        ((3, 2), np.int32, 64, ValueError, r"index 3 along axis 0 of the table int32\[3, 2\]"),
    ],
)
def test_bad_lists_are_refused(shape, dtype, size, error, message):
    with pytest.raises(error, match=message):
        zl.attention(*qkv(), blocks(np.zeros(shape, dtype), size))


def test_it_cannot_be_called_in_a_function():
    mask = blocks(random_lists((), 64), 64)
    with pytest.raises(zl.CompileError, match="nor can `blocks`"):
        zl.attention(*qkv(), lambda b, h, i, j: mask(b, h, i, j))


@pytest.mark.parametrize("kind", ["documents", "blocks"])
def test_scratch_in_jax_grows_with_the_length_and_has_no_limit(kind):
    def scratch(length):
        def loss(q, ids, lists):
            return zl.attention(q, q, q, zl.masks.documents(ids) if kind == "documents" else blocks(lists, 64)).sum()

        shapes = ((1, 1, length, 16), jnp.float32), ((length,), jnp.int32), ((length // 64, 8), jnp.int32)
        lowered = jax.jit(jax.grad(loss)).lower(*(jax.ShapeDtypeStruct(*each) for each in shapes))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(4_096_000) < 10.1 * scratch(409_600)


def test_long_documents_and_lists_in_jax():
    """So long that the rows are counted first. With q = 0, a query gives the mean of the values that it sees."""
    length, random = 67_200, np.random.default_rng(0)
    ids, lists = np.repeat(random.permutation(672), 100), random.integers(0, 1050, (1050, 1))
    v, zeros = random.normal(3, 1, (1, 1, length, 1)).astype(np.float32), jnp.zeros((1, 1, length, 1))

    @jax.jit
    def means(v, ids, lists):
        return [zl.attention(zeros, zeros, v, mask) for mask in (zl.masks.documents(ids), blocks(lists, 64))]

    (of_documents, of_blocks), pull_back = jax.vjp(lambda v: means(v, ids, lists), v)
    assert_close(np.asarray(of_documents).ravel(), v.reshape(-1, 100).mean(1).repeat(100))
    assert_close(np.asarray(of_blocks).ravel(), v.reshape(-1, 64).mean(1)[lists[:, 0]].repeat(64))
    (gradient,) = pull_back([zeros + 1, zeros + 1])
    assert_close(np.asarray(gradient).ravel(), 1.0 + np.bincount(lists[:, 0], minlength=1050).repeat(64))

    faulty = jnp.asarray(lists).at[700].set(1050)
    out = zl.attention(zeros, zeros, v, blocks(faulty, 64), segment_ids=jnp.asarray(ids)[None])
    assert list(np.flatnonzero(np.isnan(out))) == list(range(700 * 64, 701 * 64))
