"""Dense attention in plain JAX, which shares nothing with zellige and which JAX differentiates."""

import jax
import jax.numpy as jnp
import numpy as np
from reference import random_qkv


def qkv(*args, **options):
    return tuple(map(jnp.asarray, random_qkv(*args, **options)))


def on_every_pair(function, *arrays):
    """Calls a function of scalars on each element of the broadcast arrays."""
    arrays = jnp.broadcast_arrays(*arrays)
    return jax.vmap(function)(*(x.ravel() for x in arrays)).reshape(arrays[0].shape)


def dense(q, k, v, mask=None, *, score=None, scale=None, soft_cap=None, sinks=None, segment_ids=None, q_offset=0,
          kv_lens=None, return_lse=False, deterministic=False):  # fmt: skip
    """Takes what zl.attention takes, for [B, H, S, D] arrays, and computes in the widest floats that are turned on."""
    q, k, v = (x.astype(float) for x in (q, k, v))
    k, v = (jnp.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    b, h, i, j = np.ix_(*(np.arange(size, dtype=np.int32) for size in (*q.shape[:3], k.shape[2])))
    i = i + jnp.asarray(q_offset, np.int32).reshape(-1, 1, 1, 1)
    visible = True if mask is None else on_every_pair(mask, b, h, i, j) if callable(mask) else mask
    if segment_ids is not None:
        visible &= segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    if kv_lens is not None:
        visible &= j < jnp.asarray(kv_lens).reshape(-1, 1, 1, 1)

    s = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    s = s if soft_cap is None else soft_cap * jnp.tanh(s / soft_cap)
    s = s if score is None else on_every_pair(score, s, b, h, i, j)
    s = jnp.where(visible, s, -jnp.inf)
    sink = -jnp.inf if sinks is None else sinks[:, None, None]
    top = jax.lax.stop_gradient(jnp.maximum(s.max(axis=3, keepdims=True), sink))
    top = jnp.where(top == -jnp.inf, 0, top)
    weights = jnp.exp(s - top)
    total = weights.sum(axis=3, keepdims=True) + jnp.exp(sink - top)
    safe_total = jnp.where(total == 0, 1, total)
    out, lse = weights @ v / safe_total, jnp.where(total == 0, -jnp.inf, top + jnp.log(safe_total))[..., 0]
    return (out, lse) if return_lse else out


def assert_trees_close(found, expected, tolerance=3e-5):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        assert x.shape == y.shape
        bound = tolerance * max(np.abs(y[np.isfinite(y)]).max(initial=0), 1)
        np.testing.assert_allclose(x, y, rtol=0, atol=bound, equal_nan=False)


def with_gradients(function):
    """The results, and the gradient with respect to each argument for fixed, uneven cotangents."""

    def uneven(x):
        # Eighths are exact in every dtype.
        return (np.random.default_rng(1).integers(-6, 9, x.shape) / 8).astype(x.dtype)

    def both(*args):
        results, pull_back = jax.vjp(function, *args)
        gradients = pull_back(jax.tree.map(uneven, results))
        return results, [x for x in jax.tree.leaves(gradients) if x.dtype != jax.dtypes.float0]

    return both
