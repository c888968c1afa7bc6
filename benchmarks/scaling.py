"""How much faster attention is on all cores than on one, beside PyTorch's SDPA."""

import json
import os
import subprocess
import sys

from tables import table, verdict

CORES = 16  # at most


def sweep(cores, heads, options):
    """The cells of a small sweep, from a process that has only these cores."""
    length = "256" if options.smoke else "2048"
    flags = ["--lengths", length, "--tokens", length, "--heads", str(heads), "--rounds", str(options.rounds)]
    flags += ["--head-sizes", *(["64"] if options.smoke else ["64", "128"]), "--masks", "full", "causal"]
    flags += ["--dtypes", "float32", "--groupings", "equal", "--peers", "sdpa", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "zellige", "bench", "--sweep", *flags],
        env={**os.environ, "OMP_NUM_THREADS": str(len(cores)), "MKL_NUM_THREADS": str(len(cores))},
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)["cells"]


def main(options):
    cores = sorted(os.sched_getaffinity(0))[:CORES]
    print(f"\n### CPU, {len(cores)} cores against one\n")
    if len(cores) == 1:
        print("Not measured: this machine has one core.")
        return
    heads = max(8, len(cores))
    rows = []
    for one, many in zip(sweep(cores[-1:], heads, options), sweep(cores, heads, options), strict=True):
        ours, sdpa = (one["results"][who]["ms"] / many["results"][who]["ms"] for who in ("zellige", "sdpa"))
        figures = f"{ours:.2f}x", f"{sdpa:.2f}x", f"{many['speed_up']:.2f}x"
        rows.append([one["mask"], one["head_size"], one["direction"], *figures, verdict(ours >= sdpa)])
    print(f"float32, {heads} heads of {one['length']} tokens. The target is to gain at least as much as SDPA.")
    table(["Mask", "Head size", "Pass", "zellige's gain", "SDPA's gain", "zellige over SDPA, all cores", ""], rows)
