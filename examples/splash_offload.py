"""Splash attention under remat, with its residuals offloaded to host memory (jax-ml/jax#25841).

Each policy runs with and without an outer jit. Offloading does nothing on a CPU, so the program is also lowered for
CUDA, which needs no GPU, to show where the residuals go and that the forward pass is not repeated.
"""

import sys

import jax
import numpy as np
from jax.ad_checkpoint import Offloadable, Recompute, checkpoint_policies

import zellige.jax
from zellige.jax import splash_attention as splash


@jax.jit
def attention(q, k, v):
    _, heads, length, _ = q.shape
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    kernel = splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1, residual_checkpoint_name="context")
    return jax.vmap(kernel)(q=q, k=k, v=v)


def loss(q, k, v):
    return (attention(q, k, v) ** 2).sum()


def by_primitive(primitive, *avals, **parameters):
    return Offloadable("device", "pinned_host") if primitive is zellige.jax.residual_p else Recompute


by_name = checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["context"],
    offload_src="device",
    offload_dst="pinned_host",
)


def lowered_for_cuda(function, *arguments):
    """How many calls the program makes to zellige, and how many arrays it sends to the host."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return text.count("custom_call @zellige"), text.count('"pinned_host"')


def main():
    qkv = tuple(np.random.default_rng(0).standard_normal((3, 2, 4, 256, 64), np.float32) / 2)
    expected = jax.grad(loss, (0, 1, 2))(*qkv)
    policies = {"recomputed": None, "offloaded by primitive": by_primitive, "offloaded by name": by_name}
    for name, policy in policies.items():
        gradient = jax.value_and_grad(jax.remat(loss, policy=policy), (0, 1, 2))
        for run in (gradient, jax.jit(gradient)):
            np.testing.assert_allclose(run(*qkv)[1], expected, atol=1e-4)
        calls, offloaded = lowered_for_cuda(gradient, *qkv)
        print(f"{name}: right gradients; on CUDA, {calls - 1} forward, 1 backward, {offloaded} arrays to the host")
        if (calls, offloaded) != ((2, 2) if policy else (3, 0)):
            sys.exit("Offloading should send the output and the lse to the host, and save a forward call.")


if __name__ == "__main__":
    main()
