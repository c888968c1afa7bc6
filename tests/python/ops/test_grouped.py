import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from frameworks import all_frameworks, differentiable_frameworks
from reference import bfloat16, compiles

import zellige as zl
import zellige.jax

# Empty groups at both ends, and sizes on both sides of each tile's height.
SIZES = np.int32([0, 1, 2, 3, 4, 5, 0, 0, 8, 9, 16, 17, 32, 33, 97, 600, 0])


def operands(sizes, k=70, n=83, spare=5, dtype=np.float32):
    """x, w and a cotangent. What no result depends on is NaN."""
    random, rows = np.random.default_rng(0), int(np.sum(sizes))
    x, w, cotangent = (
        random.normal(1, 1, shape) for shape in ((rows + spare, k), (len(sizes), k, n), (rows + spare, n))
    )
    x[rows:] = cotangent[rows:] = w[np.asarray(sizes) == 0] = np.nan
    return [array.astype(dtype) for array in (x, w, cotangent)]


def expected(x, w, cotangent, sizes):
    """The product and both gradients."""
    x, w, cotangent = (array.astype(np.float64) for array in (x, w, cotangent))
    out, of_x, of_w = np.zeros_like(cotangent), np.zeros_like(x), np.zeros_like(w)
    for group, end in enumerate(np.cumsum(sizes)):
        own = slice(end - sizes[group], end)
        out[own], of_x[own], of_w[group] = x[own] @ w[group], cotangent[own] @ w[group].T, x[own].T @ cotangent[own]
    return out, of_x, of_w


def assert_near(got, wanted, dtype=np.float32):
    assert (got.shape, got.dtype) == (wanted.shape, dtype)
    rounding = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 1e-5}[got.dtype.name]
    np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=rounding, atol=1e-4, equal_nan=False)


@all_frameworks
def test_each_group_takes_its_own_matrix(framework):
    x, w, cotangent = operands(SIZES)
    assert_near(framework.call(zl.grouped_matmul, x, w, SIZES), expected(x, w, cotangent, SIZES)[0])


@differentiable_frameworks
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_gradients(framework, dtype):
    x, w, cotangent = operands(SIZES, dtype=dtype)
    got = framework.gradients(lambda x, w: zl.grouped_matmul(x, w, framework.give(SIZES)), [x, w], cotangent)
    for gradient, wanted in zip(got, expected(x, w, cotangent, SIZES)[1:], strict=True):
        assert_near(gradient, wanted, dtype)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_weights_as_a_linear_layer_keeps_them(dtype):
    x, w, cotangent = operands(SIZES, k=1100, n=270, dtype=dtype)
    turned = np.ascontiguousarray(w.swapaxes(1, 2)).swapaxes(1, 2)
    assert_near(zl.grouped_matmul(x, turned, SIZES), expected(x, w, cotangent, SIZES)[0], dtype)


def test_any_strides_and_mixed_dtypes():
    sizes = np.int64([40, -1, 0, -1, 50])[::-2]
    x, w, cotangent = operands(sizes, k=40, n=30)
    x, w = np.asfortranarray(x.astype(np.float16))[:, ::2], w.astype(bfloat16)[:, ::-2]
    wanted = expected(x, w, cotangent, sizes)[0]
    assert_near(zl.grouped_matmul(x, w, sizes), wanted)
    assert_near(zl.grouped_matmul(x, w, sizes, out_dtype=np.float16), wanted, np.float16)


@differentiable_frameworks
@pytest.mark.parametrize(
    ("sizes", "k", "n", "spare"), [([], 3, 4, 2), ([0, 0], 3, 4, 0), ([2, 1], 0, 4, 1), ([2], 3, 0, 0), ([3], 1, 1, 0)]
)
def test_the_smallest_sizes(framework, sizes, k, n, spare):
    sizes = np.int32(sizes)
    x, w, cotangent = operands(sizes, k, n, spare)
    out = framework.call(zl.grouped_matmul, x, w, sizes)
    gradients = framework.gradients(lambda x, w: zl.grouped_matmul(x, w, framework.give(sizes)), [x, w], cotangent)
    for got, wanted in zip([out, *gradients], expected(x, w, cotangent, sizes), strict=True):
        assert_near(got, wanted)


def test_new_sizes_compile_nothing_and_a_groups_bits_are_its_own():
    x, w, _ = operands(SIZES)
    together, before = zl.grouped_matmul(x, w, SIZES), compiles()
    for group, end in enumerate(np.cumsum(SIZES)):
        own = slice(end - SIZES[group], end)
        sizes = SIZES * (np.arange(len(SIZES)) == group)
        alone = zl.grouped_matmul(x[own.start :], w, sizes)
        np.testing.assert_array_equal(alone[: SIZES[group]], together[own])
    assert compiles() == before


def test_many_groups():
    sizes = np.random.default_rng(0).choice([0, 1, 3, 40], 1001)
    x, w, cotangent = operands(sizes, k=5, n=7)
    assert_near(zl.grouped_matmul(x, w, sizes), expected(x, w, cotangent, sizes)[0])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([4, -1, 2], r"\[1\] is -1, but a size cannot be negative"),
        ([4, 4, 3], r"\[2\] is 3, but that group starts at row 8, and x has 10 rows"),
        ([2**31 - 1, 2**31 - 1, 4], r"\[0\] is 2147483647"),
    ],
)
def test_sizes_out_of_range_raise_or_give_nan(sizes, message):
    x, w, sizes = np.ones((10, 6), np.float32), np.ones((3, 6, 5), np.float32), np.int32(sizes)
    for give in (np.asarray, torch.from_numpy):
        with pytest.raises(ValueError, match=rf"\[grouped_matmul\] group_sizes{message}"):
            zl.grouped_matmul(give(x), give(w), give(sizes))
    out, backward = jax.vjp(lambda x, w: zl.grouped_matmul(x, w, jnp.asarray(sizes)), jnp.asarray(x), jnp.asarray(w))
    assert all(np.isnan(array).all() for array in (out, *backward(jnp.ones_like(out))))


def test_bad_arguments():
    x, w, sizes = np.ones((4, 6), np.float32), np.ones((2, 6, 5), np.float32), np.int32([1, 3])
    for arguments in ((x[0], w, sizes), (x, w[0], sizes), (x, w[:, :5], sizes), (x, w, sizes[:1])):
        with pytest.raises(ValueError, match=r"x must be \[T, K\], w \[G, K, N\] and group_sizes \[G\], but"):
            zl.grouped_matmul(*arguments)
    with pytest.raises(TypeError, match="group_sizes must be int32 or int64, not float32"):
        zl.grouped_matmul(x, w, sizes.astype(np.float32))
    with pytest.raises(TypeError, match="w is float64"):
        zl.grouped_matmul(x, w.astype(np.float64), sizes)
    with pytest.raises(TypeError, match="group_sizes"):
        zl.grouped_matmul(x, w, [1, 3])


def test_torch_compile_and_autocast():
    x, w, cotangent = (np.nan_to_num(array) for array in operands(SIZES))
    leaves, sizes = [torch.from_numpy(array).requires_grad_() for array in (x, w)], torch.from_numpy(SIZES)
    out = torch.compile(zl.grouped_matmul, fullgraph=True, dynamic=True, backend="aot_eager")(*leaves, sizes)
    gradients = torch.autograd.grad(out, leaves, torch.from_numpy(cotangent))
    for got, wanted in zip([out, *gradients], expected(x, w, cotangent, SIZES), strict=True):
        assert_near(got.detach().numpy(), wanted)
    with torch.autocast("cpu"):
        assert zl.grouped_matmul(*leaves, sizes).dtype == torch.bfloat16


def test_ragged_dot_agrees_with_jaxs_under_jit_vmap_and_grad():
    sizes = jnp.uint8([[3, 0, 20], [0, 25, 1]])
    x, w, _ = map(jnp.asarray, operands([10, 10, 10], spare=0))

    def results(ragged_dot):
        def loss(x, w, sizes):
            return jnp.sin(ragged_dot(x, w, sizes, precision="highest") / 100).sum()

        return jax.value_and_grad(loss, (0, 1))

    ours = jax.jit(jax.vmap(results(zellige.jax.ragged_dot), (None, None, 0)))(x, w, sizes)
    for sample, own in enumerate(sizes.astype(jnp.int32)):
        for got, wanted in zip(*map(jax.tree.leaves, (ours, results(jax.lax.ragged_dot)(x, w, own))), strict=True):
            np.testing.assert_allclose(got[sample], wanted, rtol=1e-4, atol=1e-5)


def test_ragged_dots_options():
    x, w, sizes = jnp.ones((4, 6), jnp.bfloat16), jnp.ones((2, 6, 5), jnp.bfloat16), jnp.int32([1, 2])
    for dtype in (None, jnp.float32):
        ours, theirs = (f(x, w, sizes, None, dtype) for f in (zellige.jax.ragged_dot, jax.lax.ragged_dot))
        assert ours.dtype == theirs.dtype
        assert (ours == theirs).all()
    with pytest.raises(NotImplementedError, match="group_offset"):
        zellige.jax.ragged_dot(x, w, sizes, group_offset=jnp.int32(1))
    with pytest.raises(ValueError, match="precision must name"):
        zellige.jax.ragged_dot(x, w, sizes, "exact")
