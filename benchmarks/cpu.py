"""Attention under five masks, on the cores that this process may use."""

import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from zellige import _core
from zellige._cli.bench.cells import MASKS, Cell, Scale
from zellige._cli.bench.measure import measure, require_correct, times_of
from zellige._cli.bench.tables import columns
from zellige._cli.bench.timing import speed_up

DENSE, HEAD_SIZES = ("full", "causal"), (64, 128)


def compiled(name):
    """A C++ file of this folder, built for this CPU and for vectors of the width that zellige uses here."""
    width = {"avx512": 64, "avx2": 32}.get(_core.default_cpu_target().partition("_")[0], 16)
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC", f"-DVECTOR_BYTES={width}"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name(f"{name}.cpp"), f"{folder}/{name}.so"
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def fma_loop():
    """A call that runs only FMAs, and returns how many operations that was."""
    run_chains = compiled("fma_peak").run_chains
    run_chains.restype = ctypes.c_double
    run_chains.argtypes = [ctypes.c_int64, ctypes.c_float, ctypes.c_float, ctypes.c_void_p]
    return lambda: run_chains(20_000_000, 0.5, 1.0, ctypes.byref(ctypes.c_float()))


def checked(mask, head_size, direction, peers, options, **settings):
    """The harness's row, for 8 heads of 2048 tokens. A wrong result ends the run, whoever gave it."""
    length = 512 if options.smoke else 2048
    cell = Cell("float32", str(length), str(head_size), "equal", mask, direction)
    row = measure(cell, Scale("cpu", length, heads=8), peers, options.rounds, **settings)
    for name in ("zellige", *peers):
        if reason := row["results"][name].get("skipped"):
            print(f"{mask}: {name} was skipped: {reason}", file=sys.stderr)
        else:
            require_correct(row, [name])
    return row


def line_of(row):
    case = {"Mask": row["mask"], "Head size": row["head_size"], "Passes": row["direction"]}
    return case | {"GFLOP/s": f"{row['results']['zellige']['gflops']:.0f}", **columns(times_of(row))}


def sdpa(mask):
    """Given an additive mask and a bool one, where it needs any."""
    return ["sdpa"] if mask in DENSE else ["sdpa", "sdpa-bool"]


def forward(options, head_sizes=HEAD_SIZES, form="zellige"):
    """Attention in float32, on 8 heads of 2048 tokens, beside SDPA, FlexAttention and the FMA peak."""
    fma = fma_loop()
    operations = fma()
    for head_size, mask in itertools.product(head_sizes, MASKS):
        row = checked(mask, head_size, "forward", sdpa(mask) + options.flex, options, form=form, beside={"peak": fma})
        ours, peak = row["results"]["zellige"], row["results"]["peak"]
        share = ours["gflops"] * 1e6 * ours["ms"] / operations * speed_up(ours["rounds_ms"], peak["rounds_ms"])
        yield line_of(row) | {"Peak, GFLOP/s": f"{operations / peak['ms'] / 1e6:.0f}", "Share of it": f"{share:.0%}"}


def training(options):
    """Both passes of attention through PyTorch's autograd, in float32, on 8 heads of 2048 tokens."""
    for head_size, mask in itertools.product(HEAD_SIZES, MASKS):
        yield line_of(checked(mask, head_size, "both", sdpa(mask), options))
