"""One of the two processes of a test in test_devices_jax.py."""

import functools
import os
import time
from pathlib import Path

import jax
import numpy as np
from jax._src.lib import _jax

import zellige as zl
import zellige.jax as zj

rank, address = int(os.environ["RANK"]), os.environ["ADDRESS"]
# JAX has no setting that keeps Gloo on loopback.
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")

mesh = jax.sharding.Mesh(jax.devices(), ["ring"])
ROWS, COLUMNS, TOKENS = jax.P("ring"), jax.P(None, "ring"), jax.P(None, None, "ring")
x, w, q = np.load("inputs.npz").values()
inputs = [(x, ROWS), (x, COLUMNS), (w, ROWS), (w, COLUMNS), (q, TOKENS)]
results = {"rows": COLUMNS, "contracting": COLUMNS, "scatter": ROWS, "dx": ROWS, "attention": TOKENS}


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=tuple(spec for _, spec in inputs), out_specs=results)
def run(x_rows, x_columns, w_rows, w_columns, q):
    y, pull_back = jax.vjp(lambda x: zj.all_gather_matmul(x, w_columns, "ring", gather_axis=0), x_rows)
    return {
        "rows": y,
        "contracting": zj.all_gather_matmul(x_columns, w_columns, "ring", gather_axis=1),
        "scatter": zj.matmul_reduce_scatter(x_columns, w_rows, "ring"),
        "dx": pull_back(y * 0 + 1)[0],
        "attention": zj.ring_attention(q, q, q, "ring", zl.masks.causal()),
    }


shards = [jax.make_array_from_callback(a.shape, jax.NamedSharding(mesh, spec), a.__getitem__) for a, spec in inputs]
np.savez(f"results-{rank}.npz", **{name: y.addressable_data(0) for name, y in run(*shards).items()})
if rank == 0:
    try:
        jax.block_until_ready(run(*shards))
    except (jax.errors.JaxRuntimeError, ValueError):
        print("the survivor raised", flush=True)
for _ in range(2000):  # leaving sooner could fail the other's first call too
    if Path("results-0.npz").exists():
        break
    time.sleep(0.05)
os._exit(0)  # without a goodbye
