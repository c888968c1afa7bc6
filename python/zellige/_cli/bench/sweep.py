"""The sweep's flags, and a run from its first check to its last file."""

import argparse
import dataclasses
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from zellige._cli import flags, machine
from zellige._cli.bench import cells, summary
from zellige._cli.bench.measure import measure, require_device

# On a CPU, SDPA's own choice is its flash back end.
DEFAULT_PEERS = {
    "cpu": ("sdpa", "sdpa-math", "flex", "jax", "onnxruntime", "openvino"),
    "cuda": ("cudnn", "sdpa-flash", "sdpa-efficient", "sdpa-math", "flex", "jax", "jax-cudnn", "flash3", "flash4"),
}
PEERS = tuple(dict.fromkeys(DEFAULT_PEERS["cpu"] + DEFAULT_PEERS["cuda"]))
# Where argparse keeps each axis.
_FLAG_OF = {
    "dtype": "dtypes",
    "length": "lengths",
    "head_size": "head_sizes",
    "grouping": "groupings",
    "mask": "masks",
    "direction": "passes",
}
OPTIONS = ("quick", "plot", "tokens", "random_lengths", "seed", *_FLAG_OF.values())


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the sweep", "Each list replaces the values of an axis.")
    add, axes = group.add_argument, cells.default_axes("cpu")
    add("--sweep", action="store_true", help="time many shapes, and sum them up")
    add("--quick", action="store_true", help="a few cells that cover every value of every axis")
    add("--plot", type=Path, metavar="FILE", help="draw the cells, as PNG, SVG or PDF")
    add("--tokens", type=flags.at_least(1), help="in each batch (default: 8192, or 32768 on a GPU)")
    lengths = flags.matching("[1-9][0-9]*|decode", "512 or decode")
    add("--lengths", nargs="+", type=lengths, metavar="N", help=f"{' '.join(axes['length'])}, and 32768 on a GPU")
    add("--random-lengths", type=flags.at_least(1), metavar="N", help="so many from 16 to 2048, beside any --lengths")
    add("--seed", type=flags.at_least(0), help="of those lengths (default: 0)")
    add("--head-sizes", nargs="+", type=flags.head_size, metavar="D[/DV]", help=" ".join(axes["head_size"]))
    for axis in ("dtype", "grouping", "mask", "direction"):
        add(f"--{_FLAG_OF[axis]}", nargs="+", choices=axes[axis])


def _require(module: str, purpose: str, remedy: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ValueError(f"[bench] {purpose} needs {module}; run `pip install {remedy}`")


def _save(document: dict[str, Any], path: Path) -> None:
    """By a rename, so that the file is whole whenever the run ends."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(json.dumps(document, indent=1) + "\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _choose_cells(options: argparse.Namespace, scale: cells.Scale) -> list[cells.Cell]:
    axes = {
        axis: list(dict.fromkeys(getattr(options, _FLAG_OF[axis]) or values))
        for axis, values in cells.default_axes(scale.device).items()
    }
    if options.random_lengths:
        drawn = cells.random_lengths(options.random_lengths, options.seed or 0)
        axes["length"] = list(dict.fromkeys([*(options.lengths or ()), *drawn]))
    chosen = cells.quick_cells(axes, scale.device) if options.quick else cells.every_cell(axes)
    if not chosen:
        raise ValueError("[bench] these flags leave no cell: decoding has no backward pass")
    cells.require_room(chosen, scale)
    return chosen


def run(options: argparse.Namespace) -> int:
    device = options.device
    peers = list(dict.fromkeys(DEFAULT_PEERS[device] if options.peers is None else options.peers))
    default = cells.default_scale(device)
    scale = cells.Scale(device, options.tokens or default.tokens, options.heads or default.heads)
    chosen = _choose_cells(options, scale)
    json_path = flags.json_path(options.json)
    if options.plot:
        _require("matplotlib", "--plot", "'zellige[plot]'")
        from zellige._cli.bench import plot

        if options.plot.suffix[1:].lower() not in plot.formats():
            raise ValueError(f"[bench] the plot's name must end in one of {', '.join(plot.formats())}: {options.plot}")
        flags.writable(options.plot)
    _require("torch", "the sweep", "torch")
    require_device(device)

    flex_mode = options.flex_mode or (None if device == "cpu" or options.quick else "max-autotune-no-cudagraphs")
    host = machine.describe(device)
    rows: list[dict[str, Any]] = []
    settings = dataclasses.asdict(scale) | {"peers": peers, "rounds": options.rounds, "flex_mode": flex_mode}
    document = {"machine": host, "settings": settings, "planned_cells": len(chosen), "summary": {}, "cells": rows}
    log = sys.stderr if options.json == "-" else sys.stdout
    title = f"{host.get('gpu', host['cpu'])}: {scale.tokens} tokens, {scale.heads} heads"
    print(f"{title}; {len(chosen)} cells against {', '.join(peers) or 'no peer'}\n", file=log)
    status = 0
    try:
        for cell in chosen:
            rows.append(measure(cell, scale, peers, options.rounds, flex_mode, in_sweep=True))
            if json_path:
                _save(document, json_path)
            print(summary.describe_cell(rows[-1]), file=log, flush=True)
    except KeyboardInterrupt:
        status = 130
    if not rows:
        return status

    document["summary"] = totals = summary.summarise(rows)
    if json_path:
        _save(document, json_path)
    print(summary.describe(rows), file=log)
    if options.json == "-":
        print(json.dumps(document, indent=1))
    if options.plot:
        plot.draw(rows, title, options.plot)
    return status or int(totals["failures"] > 0)
