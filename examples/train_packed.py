"""Trains a small Flax transformer on packed documents, with zellige's attention and with dense attention.

The documents are the functions and classes of Python's standard library, as bytes. Both models start from the same
weights and see the same batches, so their losses must agree. It needs the `examples` extra.
"""

import argparse
import re
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import zellige as zl

HEAD_SIZE = 64
LONGEST_DOCUMENT = 512


def zellige_attention(q, k, v, document):
    return zl.attention(q, k, v, zl.masks.causal(), segment_ids=document, layout="bshd")


def dense_attention(q, k, v, document):
    same_document = document[:, None, :, None] == document[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=same_document, is_causal=True)


class Block(nn.Module):
    attention: Callable

    @nn.compact
    def __call__(self, x, document):
        width = x.shape[-1]
        q, k, v = jnp.unstack(nn.DenseGeneral((3, width // HEAD_SIZE, HEAD_SIZE))(nn.RMSNorm()(x)), axis=2)
        x += nn.DenseGeneral(width, axis=(-2, -1))(self.attention(q, k, v, document))
        return x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.RMSNorm()(x))))


class Transformer(nn.Module):
    attention: Callable
    layers: int
    width: int

    @nn.compact
    def __call__(self, tokens, position, document):
        x = nn.Embed(256, self.width)(tokens) + nn.Embed(LONGEST_DOCUMENT, self.width)(position)
        for _ in range(self.layers):
            x = nn.remat(Block)(self.attention)(x, document)
        return nn.Dense(256)(nn.RMSNorm()(x))


def read_documents():
    sources = [path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    pieces = [piece for source in sources for piece in re.split(rb"\n+(?= *(?:def|class) )", source)]
    return [np.frombuffer(piece[: LONGEST_DOCUMENT + 1], np.uint8) for piece in pieces if len(piece) > 1]


def pack(documents, length, random):
    """One row of documents, end to end: each byte, the next one, its position in its document, and which that is."""
    parts, filled = [], 0
    while filled < length:
        text = documents[random.integers(len(documents))]
        size = len(text) - 1
        parts.append(np.stack([text[:-1], text[1:], np.arange(size), np.full(size, len(parts))]))
        filled += size
    return np.concatenate(parts, axis=1)[:, :length].astype(np.int32)


def train(model, weights, batches):
    """Yields each step's loss and seconds."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(2e-3))

    def loss(weights, tokens, targets, position, document):
        logits = model.apply(weights, tokens, position, document)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    @jax.jit
    def step(weights, state, batch):
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value

    state = jax.jit(optimizer.init)(weights)
    for batch in batches:
        start = time.perf_counter()
        weights, state, value = jax.block_until_ready(step(weights, state, batch))
        yield float(value), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 40, "batch": 2, "length": 2048, "layers": 2, "heads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.steps < 2 or min(vars(options).values()) < 1:
        parser.error("there must be at least two steps, and every size must be positive")

    documents, random = read_documents(), np.random.default_rng(0)
    batches = [
        np.stack([pack(documents, options.length, random) for _ in range(options.batch)], axis=1)
        for _ in range(options.steps)
    ]
    width = options.heads * HEAD_SIZE
    models = [Transformer(attention, options.layers, width) for attention in (zellige_attention, dense_attention)]
    weights = jax.jit(models[0].init)(jax.random.key(0), *np.zeros((3, 1, 1), np.int32))

    print(f"{len(documents)} documents, packed into batches of {options.batch} x {options.length} bytes")
    print("step  zellige    dense")
    history = []
    for number, (ours, dense) in enumerate(zip(*(train(model, weights, batches) for model in models), strict=True)):
        print(f"{number:4} {ours[0]:8.4f} {dense[0]:8.4f}", flush=True)
        history.append((ours, dense))

    losses, seconds = np.transpose(history, (2, 1, 0))
    gap = np.abs(losses[0] - losses[1]).max()
    ours, dense = (statistics.median(times[1:]) * 1e3 for times in seconds)  # the first step compiles
    print(f"The losses differ by at most {gap:.0e}. A step takes {ours:.0f} ms with zellige, and {dense:.0f} ms dense.")
    if not gap < 0.02:
        sys.exit("The losses should agree.")


if __name__ == "__main__":
    main()
