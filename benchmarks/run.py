"""Prints the tables of docs/performance.md, in Markdown. It needs PyTorch, JAX, a C++ compiler and an idle machine."""

import argparse
import importlib
import os
import platform
import subprocess
import sys

SECTIONS = {
    "one-core": "cpu",
    "all-cores": "cpu",
    "training": "training",
    "training-all-cores": "training",
    "scaling": "scaling",
    "linear": "linear",
    "linear-all-cores": "linear",
    "paged": "paged",
    "drop-ins": "drop_ins",
    "language": "language",
    "latency": "latency",
    "jax": "jax_cpu",
    "flex": "flex",
    "devices": "devices",
    "gpu": "gpu",
    "gpu-linear": "gpu_linear",
    "gpu-mma": "gpu_mma",
    "gpu-paged": "gpu_paged",
}


def describe_machine():
    from importlib.metadata import version

    from zellige import _core, _machine

    print(
        f"{_machine.processor()}, {len(os.sched_getaffinity(0))} cores, {_core.default_cpu_target()}; "
        f"zellige {_core.__version__}, PyTorch {version('torch')}, Python {platform.python_version()}.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--no-flex", action="store_true", help="leave out FlexAttention, which is slow to compile")
    parser.add_argument("--flex-mode", help="torch.compile's mode on a GPU, such as max-autotune-no-cudagraphs")
    parser.add_argument("--smoke", action="store_true", help="small sizes and one round, to test this program")
    parser.add_argument("--child", choices=SECTIONS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not set(options.sections) <= SECTIONS.keys() or options.rounds < 1:
        parser.error(f"the sections are {', '.join(SECTIONS)}, and there must be at least one round")
    if options.smoke:
        options.rounds = 1

    # Each section has a process of its own, since thread pools take their size when their library loads.
    if options.child:
        if options.child in ("one-core", "training", "linear"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy only checks results; its threads must not spin meanwhile
        importlib.import_module(SECTIONS[options.child]).main(options)
        return
    describe_machine()
    for section in options.sections or SECTIONS:
        if status := subprocess.run([sys.executable, *sys.argv, "--child", section]).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
