"""Splash's oracles: dense attention in plain JAX, for users' tests. No kernel runs through them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

DEFAULT_MASK_VALUE = -0.7 * float(np.finfo(np.float32).max)


def attention_reference(
    mask: Any,
    q: Any,
    k: Any,
    v: Any,
    segment_ids: Any,
    sinks: Any = None,
    *,
    mask_value: float = DEFAULT_MASK_VALUE,
    save_residuals: bool = False,
    custom_type: str = "flash",
    attn_logits_soft_cap: float | None = None,
) -> Any:
    """One head, in float32. Unlike a kernel, and as in JAX, it gives the mean of `v` to a query that sees no key."""
    q, k, v = (jnp.asarray(x, jnp.float32) for x in (q, k, v))
    scores = q @ k.T
    if attn_logits_soft_cap is not None:
        scores = attn_logits_soft_cap * jnp.tanh(scores / attn_logits_soft_cap)
    if segment_ids is not None:
        mask = jnp.logical_and(mask, segment_ids.q[:, None] == segment_ids.kv[None, :])
    scores = jnp.where(mask, scores, mask_value)
    if sinks is not None:
        scores = jnp.column_stack([scores, jnp.full(len(q), sinks, jnp.float32)])
    out = jax.nn.softmax(scores)[:, : len(v)] @ v
    return (out, (jax.nn.logsumexp(scores, axis=1),)) if save_residuals else out


# JAX's version writes out the gradient that differentiating the function above gives.
attention_reference_custom = attention_reference


def make_attention_reference(
    mask: Any, is_mqa: bool, backward_impl: str = "vanilla", **params: Any
) -> Callable[..., Any]:
    """`attention_reference` over the heads of a mask of rank 3. Every `backward_impl` is JAX's own differentiation."""
    return functools.partial(_all_heads, jnp.asarray(mask[:, :, :]), is_mqa, **params)


@functools.partial(
    jax.jit, static_argnames=["is_mqa", "mask_value", "save_residuals", "custom_type", "attn_logits_soft_cap"]
)
def _all_heads(
    mask: Any,
    is_mqa: bool,
    q: Any,
    k: Any,
    v: Any,
    segment_ids: Any = None,
    sinks: Any = None,
    *,
    mask_value: float = DEFAULT_MASK_VALUE,
    save_residuals: bool = False,
    custom_type: str = "flash",
    attn_logits_soft_cap: float | None = None,
) -> Any:
    k, v = (jnp.repeat(x, len(q) // len(x), axis=0) for x in ((k[None], v[None]) if is_mqa else (k, v)))
    one_head = functools.partial(
        attention_reference,
        mask_value=mask_value,
        save_residuals=save_residuals,
        attn_logits_soft_cap=attn_logits_soft_cap,
    )
    mask = jnp.broadcast_to(mask, (len(q), *mask.shape[1:]))
    return jax.vmap(one_head, (0, 0, 0, 0, None, 0))(mask, q, k, v, segment_ids, sinks)


make_masked_mha_reference = functools.partial(make_attention_reference, is_mqa=False)
make_masked_mqa_reference = functools.partial(make_attention_reference, is_mqa=True)
