"""Measures the figures of docs/performance.md. It needs PyTorch, JAX, a C++ compiler and an idle machine."""

import argparse
import functools
import importlib
import inspect
import os
import subprocess
import sys

# Each function yields the rows of tables, or gives a `Benchmark`, whose cells scripts/check-gpu runs one by one.
# Its docstring is printed above them.
SECTIONS = {
    "one-core": "cpu.forward",
    "all-cores": "cpu.forward",
    "training": "cpu.training",
    "training-all-cores": "cpu.training",
    "models": "shapes.models",
    "models-all-cores": "shapes.models",
    "frameworks": "shapes.frameworks",
    "frameworks-all-cores": "shapes.frameworks",
    "lengths": "shapes.lengths",
    "lengths-all-cores": "shapes.lengths",
    "causal": "shapes.causal_lengths",
    "causal-all-cores": "shapes.causal_lengths",
    "linear": "linear.rows",
    "linear-all-cores": "linear.rows",
    "grouped": "grouped.rows",
    "grouped-all-cores": "grouped.rows",
    "paged": "paged.rows",
    "recurrent": "recurrent.rows",
    "recurrent-all-cores": "recurrent.rows",
    "varlen": "varlen.rows",
    "drop-ins": "drop_ins.rows",
    "whole-models": "whole_models.rows",
    "language": "language.rows",
    "spellings": "spellings.rows",
    "latency": "latency.rows",
    "sparse": "planning.sparse_calls",
    "sparse-all-cores": "planning.sparse_calls",
    "planning": "planning.long_plans",
    "planning-all-cores": "planning.long_plans",
    "jax": "jax_cpu.rows",
    "flex": "flex.rows",
    "devices": "devices.rows",
    "scaling": "scaling.benchmark",
    "gpu": "gpu.five_masks",
    "gpu-sweep": "gpu.dense_sweep",
    "gpu-mma": "gpu.mma_sync",
    "gpu-schedules": "gpu.schedules",
    "gpu-first-call": "gpu.first_call",
    "gpu-linear": "gpu_linear.benchmark",
    "gpu-paged": "gpu_paged.benchmark",
}


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seed", type=int, default=0, help="of the random lengths")
    parser.add_argument("--no-flex", action="store_true", help="leave out FlexAttention, which is slow to compile")
    parser.add_argument("--flex-mode", help="torch.compile's mode on a GPU, such as max-autotune-no-cudagraphs")
    parser.add_argument("--smoke", action="store_true", help="small sizes, one round and no GPU, to test this program")
    parser.add_argument("--child", choices=SECTIONS, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if not set(options.sections) <= SECTIONS.keys() or options.rounds < 1:
        parser.error(f"the sections are {', '.join(SECTIONS)}, and there must be at least one round")
    if options.smoke:
        options.rounds = 1
    options.device = "cpu" if options.smoke else "cuda"  # of the GPU's sections
    options.flex = [] if options.smoke or options.no_flex else ["flex"]  # to add to a list of peers
    options.before_timing = lambda: None  # where cells run side by side, it waits until the others are idle
    return options


def size_thread_pools(section):
    """Each section has a process of its own, since thread pools take their size when their library loads."""
    if section in ("one-core", "spellings") or f"{section}-all-cores" in SECTIONS:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy only checks results; its threads must not spin meanwhile


def load(section, options):
    """What the section's function gives, and a function that prints its rows."""
    module, name = SECTIONS[section].split(".")
    function = getattr(importlib.import_module(module), name)  # first, since it may set what libraries read on loading
    from zellige._cli import machine
    from zellige._cli.bench.tables import tables

    def report(describe, rows):
        host = machine.describe(options.device if section.startswith("gpu") else "cpu")
        where = host.get("gpu") or f"{host['cpu']}, {host['cpu_target']}, {host['cores']} of its cores"
        versions = ", ".join(" ".join(map(str, each)) for each in host["versions"].items())
        print(f"\n### {section}\n\n{inspect.getdoc(function)}\n\n{where}; {versions}.\n{describe(rows)}", flush=True)

    work = function(options)
    return work, functools.partial(report, getattr(work, "describe", tables))


def run_section(section, options):
    size_thread_pools(section)
    if section.startswith("gpu") and not (options.smoke or importlib.import_module("torch").cuda.is_available()):
        print(f"\n### {section}\n\nNot measured: this machine has no GPU.")
        return
    work, report = load(section, options)
    report(list(work) if inspect.isgenerator(work) else [cell() for cell in work.cells.values()])


def main():
    options = parse()
    if options.child:
        run_section(options.child, options)
        return
    for section in options.sections or SECTIONS:
        if status := subprocess.run([sys.executable, *sys.argv, "--child", section]).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
