"""Checks and times one cell."""

import dataclasses
import importlib
import importlib.util
import math
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from zellige._cli import reference
from zellige._cli.bench import timing
from zellige._cli.bench.cells import Cell, Scale
from zellige._cli.bench.problem import Problem, RefusedError
from zellige._cli.bench.tables import Row
from zellige._cli.bench.timing import Contender


def require_device(device: str) -> None:
    has_torch = importlib.util.find_spec("torch") is not None
    if device != "cpu" and not (has_torch and importlib.import_module("torch").cuda.is_available()):
        raise ValueError("[bench] a GPU run needs PyTorch with CUDA, and a GPU; see `zellige doctor`")


def _numpy(problem: Problem) -> Contender:
    shape = problem.shape
    if problem.is_backward or shape.device != "cpu":
        raise RefusedError("it runs only forward, and on a CPU")
    q, k, v = (np.asarray(reference.wide(x)).astype(np.float32) for x in (problem.q, problem.k, problem.v))
    heads = [
        (q[b, h], k[b, h // shape.group], v[b, h // shape.group], np.asarray(problem.visible(b, h)))
        for b, h in np.ndindex(shape.batch, shape.heads)
    ]

    def call() -> np.ndarray:
        return np.stack([reference.attention(*head) for head in heads]).reshape(problem.d_out.shape)

    return Contender(call, lambda: [problem.pattern.placed(call())], compiles=False)


def prepare(name: str, problem: Problem, flex_mode: str | None = None) -> Contender:
    if name == "zellige":
        return problem.zellige()
    if name == "numpy":
        return _numpy(problem)
    from zellige._cli.bench import peers

    return peers.prepare(name, problem, flex_mode)


def _reason(error: Exception, caught: Sequence[warnings.WarningMessage]) -> str:
    if isinstance(error, RefusedError):
        return str(error)
    # SDPA's error says only that it has no kernel. Its warnings say why.
    notes = [str(warning.message).partition(" (Triggered")[0] for warning in caught]
    first_line = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    return " ".join([first_line, *notes])[:600]


def measure(
    cell: Cell,
    scale: Scale,
    peers: Sequence[str],
    rounds: int | None,
    flex_mode: str | None = None,
    *,
    in_sweep: bool = False,
    form: str = "zellige",
    score: Callable[..., Any] | None = None,
    beside: Mapping[str, timing.Call] | None = None,
    before_timing: timing.Call = lambda: None,
) -> dict[str, Any]:
    """The cell as the sweep's JSON holds it. A speed-up is a peer's time over zellige's.

    A sweep checks a sample of the rows, and records an error of zellige's where another run raises it.
    `form` names the way into zellige. What is `beside` is timed in the same rounds, but is no peer.
    """
    shape = cell.shape(scale)
    is_plain = cell.direction == "forward" and scale.device == "cpu" and {form, *peers} <= {"zellige", "numpy"}
    as_tensors = (in_sweep or not is_plain) and importlib.util.find_spec("torch") is not None
    problem = Problem(shape, cell.mask, cell.direction, as_tensors=as_tensors, samples_rows=in_sweep, score=score)
    contenders, errors = {}, {}
    results: dict[str, dict[str, Any]] = {name: {} for name in ("zellige", *peers)}

    def fail(name: str, error: Exception, caught: Sequence[warnings.WarningMessage] = ()) -> None:
        if name.startswith("zellige"):
            if not in_sweep:
                raise error
            traceback.print_exception(error)  # a compiler's message has many lines
        results[name] = {"skipped": _reason(error, caught)}

    for name in results:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", UserWarning)
            try:
                contender = prepare(form if name == "zellige" else name, problem, flex_mode)
                with contender.setting():
                    start = time.perf_counter()
                    outputs = contender.check()
                    contender.first_ms = (time.perf_counter() - start) * 1e3
                errors[name], contenders[name] = problem.error(outputs), contender
                del outputs  # which may take gigabytes
            except Exception as error:
                fail(name, error, caught)

    contenders |= {name: Contender(call) for name, call in (beside or {}).items()}
    before_timing()
    times = timing.race(contenders, rounds, scale.device, in_sweep=in_sweep, fail=fail)
    for name, ms in times.items():
        results[name] = {"ms": statistics.median(ms), "rounds_ms": ms}
        if name in errors:
            results[name] |= {
                "gflops": problem.flops / results[name]["ms"] / 1e6,
                "error": errors[name] if math.isfinite(errors[name]) else None,
                "correct": errors[name] <= reference.TOLERANCES[cell.dtype],
            }
    right = [name for name in peers if results[name].get("correct") and results["zellige"].get("correct")]
    speed_ups = {name: timing.speed_up(times["zellige"], times[name]) for name in right}
    best = min(speed_ups, key=speed_ups.__getitem__, default=None)
    return dataclasses.asdict(cell) | {
        "shape": dataclasses.asdict(shape),
        "results": results,
        "speed_ups": speed_ups,
        "best_peer": best,
        "speed_up": speed_ups[best] if best else None,
    }


def times_of(row: Row) -> timing.Times:
    """Of those whose results were right."""
    return {name: result["rounds_ms"] for name, result in row["results"].items() if result.get("correct")}


def require_correct(row: Row, names: Iterable[str]) -> None:
    for name in names:
        if not (result := row["results"][name]).get("correct"):
            raise SystemExit(f"{name}: " + (result.get("skipped") or f"wrong, with an error of {result['error']}"))
