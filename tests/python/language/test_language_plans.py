import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from frameworks import all_frameworks

import zellige as zl


@zl.kernel
def visible_sums(x, plan, *, queries=48, keys=32):
    """x[h, i, j], summed over the keys that each query sees."""
    heads, length, _ = x.shape
    out = zl.empty((heads, length), x.dtype)
    visits = plan.visits(queries, keys)
    for h, rows in zl.grid(heads, length, tile=(None, queries)):
        total = zl.zeros(rows)
        for visit in visits.of(rows, h=h):
            total += visit.hide(x[h, rows, visit.keys] + 1, 0).sum(axis=1)
        out[h, rows] = total
    return out


X = np.random.default_rng(0).integers(0, 9, (2, 100, 75)).astype(np.float32)
IDS = np.arange(100, dtype=np.int32) // 30
MASKS = [None, lambda b, h, i, j: j <= i - 50 * h, lambda b, h, i, j: i % 7 == j % 5, zl.masks.documents(IDS)]


def expected(plan):
    return ((X + 1) * plan.to_dense()[0]).sum(axis=2)


@all_frameworks
def test_a_kernel_visits_what_each_plan_shows(framework):
    for mask in MASKS:
        plan = zl.plan(mask, 100, 75, heads=2)
        np.testing.assert_array_equal(framework.call(visible_sums, X, plan), expected(plan))


def test_another_plan_compiles_only_its_planner():
    visible_sums(X, zl.plan(zl.masks.causal(), 100, 75))
    shorter = zl.plan(zl.masks.causal(3), 90, 70)
    before = zl.stats()["compiles"]
    visible_sums(X[:, :90, :70], shorter)
    assert zl.stats()["compiles"] == before


def test_a_plan_is_interpreted_and_explained():
    plan = zl.plan(MASKS[2], 100, 75)
    np.testing.assert_array_equal(visible_sums.interpret(X, plan), expected(plan))
    assert "unpack_bits" in visible_sums.ir(X, plan)


def test_a_plan_may_read_traced_arrays():
    run = jax.jit(jax.vmap(lambda ids: visible_sums(jnp.asarray(X), zl.plan(zl.masks.documents(ids), 100, 75))))
    ids = np.stack([IDS, IDS % 2])
    np.testing.assert_array_equal(run(ids), [expected(zl.plan(zl.masks.documents(each), 100, 75)) for each in ids])


@pytest.mark.parametrize("visible", [False, True])
def test_queries_whose_mask_reads_beyond_a_traced_table_give_nan(visible):
    def plan_of(places, flags):
        return zl.plan(lambda b, h, i, j: (j <= i) & (flags[places[h, i]] != visible), 100, 75, heads=2)

    run = jax.jit(lambda *tables: visible_sums(jnp.asarray(X), plan_of(*tables)))
    places, flags = np.stack([IDS, IDS % 3]), np.array([True, False, True, True])
    wanted = expected(plan_of(zl.table(places), zl.table(flags)))
    np.testing.assert_array_equal(run(places, flags), wanted)
    places[0, 99], places[1, 50] = 4, -5
    wanted[0, 96:] = wanted[1, 48:96] = np.nan
    np.testing.assert_array_equal(run(places, flags), wanted)


def test_a_plan_passes_through_torch_compile():
    plan = zl.plan(MASKS[1], 100, 75, heads=2)
    compiled = torch.compile(lambda x: visible_sums(x, plan), fullgraph=True, backend="aot_eager")
    np.testing.assert_array_equal(compiled(torch.tensor(X)), expected(plan))


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((99, 75), {}, "planned for 99 queries, but the loop runs over 100"),
        ((100, 76), {}, r"plan.shape\[3\], which is 76"),
        ((100, 75, None, 3), {}, "planned for 3 heads, but the loop runs over 2"),
        ((100, 75, 4), {}, "planned with `batch`; pass `b`"),
        ((100, 75), {"keys": 40}, "multiple of 32 keys"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(sizes, options, message):
    with pytest.raises(zl.CompileError, match=message):
        visible_sums(X, zl.plan(zl.masks.causal(), *sizes), **options)
