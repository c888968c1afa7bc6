"""Trains a sequence-parallel transformer block in JAX and in PyTorch, beside the same block on one device.

Each device holds a share of the tokens. Ring attention mixes them. The feed-forward layer's weights are sharded too: it
gathers the tokens during its first products, and scatters them during its last. The one-device block uses only the
framework's own operations, and the losses must agree. All of it runs on the CPU.
"""

import argparse
import datetime
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import zellige as zl

BATCH, HEADS, HEAD_SIZE, TOKENS_EACH, HIDDEN_EACH, RATE = 2, 2, 16, 96, 48, 0.5
WIDTH = HEADS * HEAD_SIZE
SHARDED = {"gate": 1, "up": 1, "down": 0}  # along these axes. Every device has all of the other weights


def problem(devices):
    """The weights, the inputs and the targets. Each token should give the mean of the tokens so far."""
    random, hidden, length = np.random.default_rng(0), HIDDEN_EACH * devices, TOKENS_EACH * devices
    shapes = dict.fromkeys(["q", "k", "v", "out"], (WIDTH, WIDTH))
    shapes |= {"gate": (WIDTH, hidden), "up": (WIDTH, hidden), "down": (hidden, WIDTH)}
    weights = {name: random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in shapes.items()}
    x = random.standard_normal((BATCH, length, WIDTH), np.float32)
    return weights, x, x + x.cumsum(1) / np.arange(1, length + 1, dtype=np.float32)[:, None]


def normed(x):
    return x * ((x * x).mean(-1)[..., None] + 1e-6) ** -0.5


def parallel_block(parallel, ring, silu, weights, x):
    """`parallel` is zellige.jax or zellige.torch, and `ring` is the mesh axis or the process group."""
    q, k, v = ((normed(x) @ weights[name]).reshape(BATCH, -1, HEADS, HEAD_SIZE) for name in "qkv")
    mixed = parallel.ring_attention(q, k, v, ring, zl.masks.causal(), layout="bshd", order="balanced")
    x = x + mixed.reshape(x.shape) @ weights["out"]
    gate, tokens = parallel.all_gather_matmul(normed(x), weights["gate"], ring, gather_axis=0, return_gathered=True)
    return x + parallel.matmul_reduce_scatter(silu(gate) * zl.matmul(tokens, weights["up"]), weights["down"], ring)


def plain_block(attention, silu, weights, x):
    q, k, v = ((normed(x) @ weights[name]).reshape(BATCH, -1, HEADS, HEAD_SIZE) for name in "qkv")
    x = x + attention(q, k, v).reshape(x.shape) @ weights["out"]
    return x + (silu(normed(x) @ weights["gate"]) * (normed(x) @ weights["up"])) @ weights["down"]


def train_in_jax(devices, steps):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    import zellige.jax as zj

    weights, x, target = problem(devices)
    specs = {name: jax.P(*[None] * SHARDED[name], "ring") if name in SHARDED else jax.P() for name in weights}
    mesh, by_tokens = jax.sharding.Mesh(jax.devices(), ["ring"]), jax.P(None, "ring")

    @jax.shard_map(mesh=mesh, in_specs=(specs, by_tokens, by_tokens), out_specs=jax.P())
    def parallel_loss(weights, x, target):
        return jax.lax.pmean(((parallel_block(zj, "ring", jax.nn.silu, weights, x) - target) ** 2).mean(), "ring")

    def attention(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    def plain_loss(weights, x, target):
        return ((plain_block(attention, jax.nn.silu, weights, x) - target) ** 2).mean()

    def train(loss_of, weights, *batch):
        step = jax.jit(jax.value_and_grad(loss_of))
        for _ in range(steps):
            loss, gradients = jax.device_get(step(weights, *batch))
            weights = {name: weights[name] - RATE * gradients[name] for name in weights}
            yield float(loss)

    balanced = [zj.to_balanced_order(array, devices, axis=1) for array in (x, target)]
    return list(train(parallel_loss, weights, *balanced)), list(train(plain_loss, weights, x, target))


def train_on_rank(rank, devices, steps, folder):
    import torch
    import torch.distributed as dist
    from torch.nn.functional import scaled_dot_product_attention, silu

    import zellige.torch as zt

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), devices, rank)
    weights, x, target = problem(devices)

    def own(array, axis):
        return array if axis is None else np.split(array, devices, axis)[rank]

    def attention(*qkv):
        return scaled_dot_product_attention(*(y.transpose(1, 2) for y in qkv), is_causal=True).transpose(1, 2)

    def train(block, weights, x, target, is_parallel):
        weights = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
        for _ in range(steps):
            loss = ((block(weights, torch.tensor(x)) - torch.tensor(target)) ** 2).sum() / (BATCH * WIDTH * length)
            gradients = dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))
            with torch.no_grad():
                # A rank's loss, and its gradient of a weight that all have, count only its own tokens.
                for partial in [loss, *(gradients[name] for name in weights if name not in SHARDED)] * is_parallel:
                    dist.all_reduce(partial)
                for name, weight in weights.items():
                    weight -= RATE * gradients[name]
            yield loss.item()

    length, shards = x.shape[1], {name: own(array, SHARDED.get(name)) for name, array in weights.items()}
    batch = [own(zt.to_balanced_order(array, devices, axis=1), 1) for array in (x, target)]
    parallel = list(train(lambda *inputs: parallel_block(zt, None, silu, *inputs), shards, *batch, True))
    return parallel, list(train(lambda *inputs: plain_block(attention, silu, *inputs), weights, x, target, False))


def train_in_pytorch(devices, steps):
    """On a cluster, torchrun would start the ranks."""
    import torch  # noqa: F401  (once, for all of them)

    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(devices, multiprocessing.get_context("fork")) as pool,
    ):
        jobs = [pool.submit(train_on_rank, rank, devices, steps, folder) for rank in range(devices)]
        return [job.result() for job in jobs][-1]


def main():
    trainers = {"pytorch": train_in_pytorch, "jax": train_in_jax}  # a process that has run JAX must not fork
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", choices=trainers, help="both by default")
    parser.add_argument("--devices", type=int, choices=range(1, 9), default=3)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("there must be at least one step")
    for name in [options.framework] if options.framework else trainers:
        parallel, plain = trainers[name](options.devices, options.steps)
        print(f"{name}\nstep  {options.devices} devices  one device")
        for step in sorted({*range(0, options.steps, 5), options.steps - 1}):
            print(f"{step:4}  {parallel[step]:9.6f}  {plain[step]:10.6f}")
        if not np.allclose(parallel, plain, rtol=1e-4, atol=0):
            sys.exit("The losses differ.")
        print(f"All {options.steps} losses agree, to {np.abs(np.divide(parallel, plain) - 1).max():.0e}.\n")


if __name__ == "__main__":
    main()
