"""Splash attention under a mask that takes remainders, from a report against JAX's own kernel (jax-ml/jax#21196).

The mask is written in the report's two ways. Values and gradients are checked against dense attention.
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np

from zellige.jax.splash_attention import splash_attention_kernel, splash_attention_mask

PERIOD = 48


class ModuloMask(splash_attention_mask._ComputableMask):
    def __init__(self, shape):
        super().__init__(shape, self.visible)

    def visible(self, q, kv):
        return q % PERIOD <= kv % PERIOD

    def __eq__(self, other):
        return type(other) is type(self) and other.shape == self.shape

    def __hash__(self):
        return hash((type(self), self.shape))


class CapturingModuloMask(ModuloMask):
    def __init__(self, shape):
        self.period = jnp.array(PERIOD, jnp.uint32)
        super().__init__(shape)

    def visible(self, q, kv):
        if isinstance(q, np.ndarray):
            return np.mod(q, PERIOD) <= np.mod(kv, PERIOD)
        return jnp.mod(q, self.period) <= jnp.mod(kv, self.period)


def value_and_gradients(attention, q, k, v, cotangent):
    out, pull_back = jax.vjp(jax.vmap(attention), q, k, v)
    return [np.asarray(x, np.float32) for x in (out, *pull_back(cotangent.astype(out.dtype)))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=768)
    length = parser.parse_args().length
    batch, heads, head_size = 4, 4, 256

    values = np.random.default_rng(0).standard_normal((4, batch, heads, length, head_size), np.float32)
    values[0] *= head_size**-0.5  # Splash does not scale its scores
    inputs = [jnp.asarray(x.astype(jnp.bfloat16)) for x in values]

    phase = np.arange(length) % PERIOD
    dense = splash_attention_kernel.make_masked_mha_reference((phase[:, None] <= phase)[None])
    expected = value_and_gradients(dense, *inputs)

    for mask_class in (ModuloMask, CapturingModuloMask):
        mask = splash_attention_mask.MultiHeadMask([mask_class((length, length)) for _ in range(heads)])
        kernel = splash_attention_kernel.make_splash_mha_single_device(mask)
        results = value_and_gradients(kernel, *inputs)
        for name, result, wanted in zip(("out", "dq", "dk", "dv"), results, expected, strict=True):
            error = np.abs(result - wanted).max() / np.abs(wanted).max()
            if not error < 1.5e-2:
                sys.exit(f"{mask_class.__name__}: {name} differs from dense attention's by {error:.1e}")
            print(f"{mask_class.__name__}: {name} equals dense attention's to {error:.1e}")


if __name__ == "__main__":
    main()
