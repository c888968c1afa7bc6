"""Under `jit`, each op runs on its shards, with no collective that the maths does not need."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from ops.test_kernel_ops import softmax
from paged_reference import pack, sequences

import zellige as zl
import zellige.jax as zj
from zellige.jax import splash_attention as splash
from zellige.jax.ragged_paged_attention import ragged_paged_attention

RNG = np.random.default_rng(0)
IDS = np.sort(RNG.integers(0, 3, (4, 37)), 1).astype(np.int32)
REACH = np.array([3, 9, 20, 37], np.int32)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32) + 0.5


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("x", "y"), axis_types=(getattr(jax.sharding.AxisType, request.param),) * 2)


def placed(mesh, arrays, specs):
    return [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]


def with_gradients(function, count):
    def both(*arrays):
        out, pull_back = jax.vjp(lambda *floats: function(*floats, *arrays[count:]), *arrays[:count])
        return out, *pull_back(jnp.sin(out))

    return both


def check(mesh, function, arrays, specs, collectives=(), out_spec=None):
    """Against the same call on one device."""
    sharded = placed(mesh, arrays, specs)
    compiled = jax.jit(function).lower(*sharded).compile()
    found = re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)[-a-z]*\(", compiled.as_text())
    assert set(found) == set(collectives)
    results = jax.tree.leaves(compiled(*sharded))
    for result, expected in zip(results, jax.tree.leaves(jax.jit(function)(*arrays)), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
    assert results[0].sharding.is_equivalent_to(jax.NamedSharding(mesh, out_spec or specs[0]), results[0].ndim)


def by_sample_and_head(b, h, i, j):
    return (zl.table(IDS)[b, i] == zl.table(IDS)[b, j]) & (i - j < zl.table(REACH)[h])


OPTIONS = {
    "plain": {},
    "function": {"mask": by_sample_and_head, "score": lambda s, b, h, i, j: s + (b - h) * (j - i) / 50},
    "plan": {"mask": zl.plan(by_sample_and_head, 37, 37, 4, 4)},
    "bool array": {"mask": RNG.random((4, 4, 37, 37)) < 0.5},
    "dropout": {"dropout": 0.3, "seed": -(2**40) - 7, "mask": zl.masks.causal()},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_attention_keeps_b_and_h_global(mesh, name):
    function = with_gradients(functools.partial(zl.attention, **OPTIONS[name]), 3)
    check(mesh, function, [normal(4, 4, 37, 16), *normal(2, 4, 2, 37, 16)], [P("x", "y")] * 3)


def test_options_are_cut_with_their_samples_and_heads(mesh):
    def attend(q, k, v, sinks, ids, lengths, key):
        options = {"segment_ids": ids, "kv_lens": lengths, "q_offset": lengths % 4, "dropout": 0.2, "seed": key}
        return zl.attention(q, k, v, zl.masks.causal(), sinks=sinks, layout="bshd", **options)

    arrays = [*normal(3, 4, 37, 4, 16), normal(4), IDS, REACH, jax.random.key(5)]
    check(mesh, with_gradients(attend, 3), arrays, [*[P("x", None, "y")] * 3, P("y"), P("x"), P("x"), P()])


def test_what_the_shards_share_gets_the_sum_of_their_gradients(mesh):
    def attend(q, k, v, sinks, slopes):
        return zl.attention(q, k, v, sinks=sinks, score=lambda s, b, h, i, j: s + slopes[b // 2, 3 - h] * (j - i) / 20)

    arrays = [normal(4, 4, 37, 16), *normal(2, 4, 1, 37, 16), normal(4), normal(4, 4)]
    check(mesh, with_gradients(attend, 5), arrays, [P("x", "y"), P("x"), P("x"), P("y"), P()], ["all-reduce"])


def test_tables_that_are_read_at_b_and_h_are_cut_too(mesh):
    def attend(q, k, v, bias, ids, visible):
        def score(s, b, h, i, j):
            return s + zl.table(bias)[b, h, i, j] * (b + 1) / (h + 1)

        return zl.attention(q, k, v, zl.masks.documents(ids) & visible, score=score)

    arrays = [normal(2, 4, 37, 16), *normal(2, 2, 2, 37, 16), normal(2, 4, 37, 37), IDS[:2], normal(1, 4, 1, 37) > 0]
    check(mesh, with_gradients(attend, 4), arrays, [*[P("x", "y")] * 4, P("x"), P(None, "y")])


def test_lists_of_blocks_are_cut_too(mesh):
    def attend(q, k, v, lists):
        return zl.attention(q, k, v, zl.masks.blocks(lists, 8))

    arrays = [*normal(3, 2, 4, 37, 16), np.random.default_rng(1).integers(-1, 5, (2, 4, 5, 2), np.int32)]
    check(mesh, with_gradients(attend, 3), arrays, [P("x", "y")] * 4)


def test_a_table_that_is_also_read_elsewhere_is_gathered(mesh):
    def attend(q, ids, longer):
        table, more = zl.table(ids), zl.table(longer)
        return zl.attention(q, q, q, lambda b, h, i, j: table[b, i] + more[b] >= table[3 - b, j])

    arrays = [normal(4, 4, 37, 16), IDS, np.arange(8, dtype=np.int32) % 3 - 1]
    check(mesh, attend, arrays, [P("x", "y"), P("x"), P("x")], ["all-gather"])


@pytest.mark.parametrize("key_spec", [P(), P(None, "x")])
def test_shards_may_share_a_key_head(mesh, key_spec):
    arrays, specs = [normal(1, 4, 37, 16), *normal(2, 1, 2, 37, 16)], [P(None, ("x", "y")), key_spec, key_spec]
    attend = functools.partial(zl.attention, mask=by_sample_and_head)
    check(mesh, with_gradients(attend, 1), arrays, specs)
    gathers = ["all-gather"] * (key_spec == P() and bool(mesh.explicit_axes))
    check(mesh, with_gradients(attend, 3), arrays, specs, ["all-reduce", *gathers])


def test_shards_along_one_axis_may_share_a_key_head():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    arrays = [normal(1, 8, 37, 16), *normal(2, 1, 2, 37, 16)]
    check(mesh, with_gradients(zl.attention, 3), arrays, [P(None, "x"), P(), P()], ["all-reduce"])


def test_heads_that_cannot_be_cut_so_finely_are_still_right(mesh):
    arrays = [normal(1, 12, 37, 16), *normal(2, 1, 6, 37, 16)]
    attend = functools.partial(zl.attention, mask=lambda b, h, i, j: j <= i + h)
    out = jax.jit(attend)(*placed(mesh, arrays, [P(None, ("x", "y")), P(), P()]))
    np.testing.assert_allclose(out, attend(*arrays), atol=1e-5)


def test_the_axis_of_a_vmap_is_cut_for_any_op(mesh):
    def layer(q, x):
        return jax.vmap(lambda q: zl.attention(q, q, q, by_sample_and_head))(q), jax.vmap(softmax, (0, None))(x, 1.5)

    check(mesh, layer, [normal(2, 4, 37, 16), normal(4, 9, 20)], [P("x", "y"), P(("x", "y"))])


def test_the_drop_in(mesh):
    check(mesh, with_gradients(zj.dot_product_attention, 3), normal(3, 4, 37, 4, 16), [P(("x", "y"))] * 3)


def test_the_drop_in_cuts_its_bias_mask_and_lengths(mesh):
    def attend(q, k, v, bias, mask, lengths):
        return zj.dot_product_attention(q, k, v, bias, mask, query_seq_lengths=lengths, key_value_seq_lengths=lengths)

    arrays = [normal(4, 37, 4, 16), *normal(2, 4, 37, 2, 16), normal(4, 4, 37, 37), normal(4, 1, 37, 37) > 0, REACH]
    check(mesh, with_gradients(attend, 4), arrays, [*[P("x", None, "y")] * 3, P("x", "y"), P("x"), P("x")])


@pytest.mark.parametrize("broadcast", [True, False])
def test_flax_with_dropout_and_grouped_heads(mesh, broadcast):
    def attend(q, k, v, bias, mask):
        return zj.flax_attention(q, k, v, bias, mask, broadcast, jax.random.key(1), 0.2)

    arrays = [normal(2, 9, 4, 16), *normal(2, 2, 9, 2, 16), normal(1, 4, 9, 9), normal(2, 1, 9, 9) > 0]
    check(mesh, with_gradients(attend, 3), arrays, [*[P("x", None, "y")] * 3, P(), P("x")])


def test_flax_with_several_batch_axes(mesh):
    arrays = [*normal(3, 2, 2, 9, 2, 16), normal(2, 1, 1, 9, 9)]
    check(mesh, with_gradients(zj.flax_attention, 3), arrays, [*[P("x", None, None, "y")] * 3, P("x")])
    out = jax.jit(zj.flax_attention)(*placed(mesh, arrays, [*[P(None, "x")] * 3, P()]))
    np.testing.assert_allclose(out, zj.flax_attention(*arrays), atol=1e-5)


def test_splash_with_a_mask_for_each_head(mesh):
    masks = splash.MultiHeadMask([splash.LocalMask((37, 37), (3 + 5 * head, 0), 0) for head in range(4)])
    kernel = splash.make_splash_mha(masks, head_shards=1, q_seq_shards=1)
    attend = jax.vmap(lambda q, k, v, ids: kernel(q / 4, k, v, splash.SegmentIds(ids, ids)))
    arrays = [normal(2, 4, 37, 16), *normal(2, 2, 2, 37, 16), IDS[:2]]
    check(mesh, with_gradients(attend, 3), arrays, [*[P("x", "y")] * 3, P("x")])


def test_explicit_heads_inside_a_shard_map_over_the_batch():
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    arrays = [normal(2, 4, 37, 16), *normal(2, 2, 2, 37, 16), normal(4)]

    def attend(q, k, v, sinks):
        out = zl.attention(q, k, v, lambda b, h, i, j: j <= i + 3 * h, sinks=sinks)
        assert jax.typeof(out).sharding.spec[1] == jax.typeof(q).sharding.spec[1]
        return out

    # Collectives are not counted, since JAX gathers the heads at the edge of such a map whatever is in it.
    layer = jax.shard_map(attend, mesh=mesh, in_specs=(*[P("x")] * 3, P()), out_specs=P("x"), axis_names={"x"})
    results = jax.jit(with_gradients(layer, 4))(*placed(mesh, arrays, [*[P("x", "y")] * 3, P("y")]))
    for result, expected in zip(results, jax.jit(with_gradients(attend, 4))(*arrays), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


def test_products_and_norms(mesh):
    x, w = normal(4, 6, 20), normal(20, 10) / 4
    check(mesh, zl.matmul, [x, w, w[0]], [P("x"), P(None, "y"), P("y")], out_spec=P("x", None, "y"))
    check(mesh, with_gradients(zl.matmul, 2), [x, w], [P("x", "y"), P()], ["all-reduce"])
    check(mesh, with_gradients(zl.rms_norm, 1), [x, x[0, 0]], [P("x", "y"), P()])
    check(mesh, with_gradients(zl.matmul_layer_norm, 4), [x, w, *w[:2]], [P("x", "y"), *[P()] * 3], ["all-reduce"])


def test_merge(mesh):
    merge = with_gradients(lambda a, b, c, d: zl.merge_attention((a, b), (c, d))[0], 4)
    check(mesh, merge, [normal(2, 4, 9, 8), normal(2, 4, 9), normal(2, 4, 9, 8), normal(2, 4, 9)], [P("x", "y")] * 4)


def test_a_paged_cache_is_cut_by_heads(mesh):
    q, cache, *tables = pack(sequences([(1, 40), (5, 9)]))

    def step(q, k, v, cache):
        cache = zl.append_kv(k, v, cache, *tables)
        return zl.paged_attention(q, cache, *tables), cache

    check(mesh, step, [q, *normal(2, len(q), 2, 16), cache], [*[P(None, "x")] * 3, P(None, None, "x")])
    check(mesh, lambda *x: ragged_paged_attention(*x, *tables), [q, cache], [P(None, "x"), P(None, None, "x")])


def test_an_eager_call_on_an_explicit_mesh():
    mesh, qkv = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,)), normal(3, 4, 4, 37, 16)
    out = zl.attention(*placed(mesh, qkv, [P("x")] * 3), by_sample_and_head)
    assert out.sharding.is_equivalent_to(jax.NamedSharding(mesh, P("x")), 4)
    np.testing.assert_allclose(out, zl.attention(*qkv, by_sample_and_head), atol=1e-5)


@pytest.mark.parametrize("shape", [(4,), (3, 2)])
def test_arrays_may_be_sharded_only_inside_the_program(shape):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), ("x", "y")[: len(shape)])
    q, sharding = normal(12, 4, 9, 16), jax.NamedSharding(mesh, P(*mesh.axis_names))

    def attend(q):
        q = jax.lax.with_sharding_constraint(q, sharding)
        return zl.attention(q, q, q, lambda b, h, i, j: j <= b + h)

    compiled = jax.jit(attend).lower(q).compile()
    assert "all-gather" not in compiled.as_text()
    np.testing.assert_allclose(compiled(q), zl.attention(q, q, q, lambda b, h, i, j: j <= b + h), atol=1e-5)
