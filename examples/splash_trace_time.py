"""Times building, tracing and lowering an attention layer, with zellige and with JAX's Splash attention.

The layer is multi-query and causal, forward and backward. Each round has a new length, so JAX's caches do not help.
Splash is lowered for TPU, which needs none. The first round, which loads code and compiles kernels, is left out.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as jax_splash

from zellige.jax import splash_attention as zellige_splash

HEADS, HEAD_SIZE = 8, 128
STAGES = ("build", "trace", "lower")


def stage_seconds(splash, length, platform):
    q = jax.ShapeDtypeStruct((HEADS, length, HEAD_SIZE), jnp.bfloat16)
    kv = jax.ShapeDtypeStruct((length, HEAD_SIZE), jnp.bfloat16)

    def step(q, k, v, cotangent):
        out, pull_back = jax.vjp(kernel, q, k, v)
        return out, pull_back(cotangent)

    times = [time.perf_counter()]
    kernel = splash.make_splash_mqa_single_device(splash.MultiHeadMask([splash.CausalMask((length, length))] * HEADS))
    times.append(time.perf_counter())
    traced = jax.jit(step).trace(q, kv, kv, q)
    times.append(time.perf_counter())
    traced.lower(lowering_platforms=(platform,))
    times.append(time.perf_counter())
    return np.diff(times)


def measure(rounds):
    """Seconds, as `[zellige or Splash, round, stage]`."""
    contenders = (zellige_splash, jax.default_backend().replace("gpu", "cuda")), (jax_splash, "tpu")
    lengths = [1024 + 128 * n for n in range(rounds + 1)]
    seconds = [[stage_seconds(splash, length, platform) for splash, platform in contenders] for length in lengths]
    return np.swapaxes(seconds[1:], 0, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("there must be at least one round")
    ours, theirs = measure(rounds)
    for name, seconds in (("zellige", ours), ("Splash", theirs)):
        stages = zip(STAGES, np.median(seconds, axis=0) * 1e3, strict=True)
        print(f"{name:8}", *(f"{stage} {milliseconds:6.1f} ms " for stage, milliseconds in stages))
    print(f"Splash takes {np.median(theirs.sum(axis=1) / ours.sum(axis=1)):.1f} times as long.")


if __name__ == "__main__":
    main()
