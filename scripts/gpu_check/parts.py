"""Checks and times zellige on a GPU, in parts that each stand alone."""

import argparse
import collections
import dataclasses
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import supervisor
from supervisor import GOOD, Clock, Stage

ROOT = Path(__file__).parents[2]
PART_SECONDS = 480
_STOPPING_SECONDS = 6  # of those, to end the workers
PARTS = {
    "first": "each family of kernels; then small attention, both passes and frameworks, under compute-sanitizer",
    "masks": "the five masks beside cuDNN and FlexAttention",
    "tests": "the tests marked gpu",
    "tests-mma": "the same by mma.sync, as on an sm_86",
    "schedules": "each entry of the schedule table beside the default",
    "sweep": "full and causal attention at every shape, beside cuDNN",
    "mma": "attention by mma.sync beside FlashAttention-2",
    "kernels": "matmul beside cuBLAS, norms and paged decode beside a copy, and a first call's time",
    "cpu": "the processor's flags, and attention's gain from its cores",
}
_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or each process takes 75% of the GPU
    "HF_HUB_OFFLINE": "1",
}
_SETTINGS = ("ZELLIGE_CUDA_DRIVER", "ZELLIGE_CUDA_TARGET", "ZELLIGE_GPU_SCHEDULE")  # which change what a pass means
# A caching allocator would hide an access just outside an array. The frameworks make driver calls that may fail.
_SANITIZER = ["compute-sanitizer", "--error-exitcode=99", "--report-api-errors=no", "--print-limit=5"]
_UNCACHED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}


def stages_of(part, is_smoke):
    def worker(*arguments, device="cpu" if is_smoke else "cuda"):
        return [sys.executable, str(Path(__file__).with_name("worker.py")), device, *arguments]

    def up_to(workers):
        return 1 if is_smoke else max(1, min(workers, len(os.sched_getaffinity(0)) * 3 // 4))

    def tests(name, *selection, most_workers=12, **environment):
        workers = up_to(most_workers)
        environment |= {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
        return Stage(
            name, worker("tests", "-m", "not gpu" if is_smoke else "gpu", *selection), environment, 150, workers
        )

    def benchmark(section, *flags, seconds=60, most_workers=1, **where):
        command = worker("benchmark", section, *flags, *["--smoke"] * is_smoke, **where)
        return Stage(section, command, item_seconds=seconds, workers=up_to(most_workers), has_report=True)

    suite = ["tests/python/gpu/test_gpu_kernels.py", "-k", "matmul and torch"] if is_smoke else []
    first = tests(
        "sanitized", "tests/python/gpu/test_gpu_attention.py", "-k", "first_contact", most_workers=4, **_UNCACHED
    )
    return {
        "first": [
            Stage("doctor", worker("doctor"), item_seconds=40),
            dataclasses.replace(first, command=[*_SANITIZER, *first.command], item_seconds=100),
        ],
        "masks": [benchmark("gpu", "--rounds=5", seconds=150)],
        "tests": [tests("tests", *suite)],
        "tests-mma": [tests("tests-mma", *suite, ZELLIGE_CUDA_TARGET="sm_86")],
        "schedules": [benchmark("gpu-schedules", "--rounds=5", most_workers=8)],
        "sweep": [benchmark("gpu-sweep", most_workers=8)],
        "mma": [benchmark("gpu-mma", "--rounds=5", most_workers=8)],
        "kernels": [benchmark(section) for section in ("gpu-linear", "gpu-paged", "gpu-first-call")],
        "cpu": [benchmark("scaling", "--rounds=5", seconds=120, device="cpu")],
    }[part]


def run_stage(stage, clock, journal, options):
    settings = [f"{name}={value}" for name in _SETTINGS if (value := os.environ.get(name))]
    stage = dataclasses.replace(stage, conditions=" ".join(["--smoke"] * options.smoke + settings))

    def run(stage):
        return supervisor.run(stage, clock, journal, options.only, options.resume)

    if stage.command[0] != _SANITIZER[0]:
        return run(stage)
    if not shutil.which(_SANITIZER[0]):
        why = "is not installed"
    else:
        # A worker uses the device as it starts, so one that is given no item shows whether the sanitizer takes it.
        probe = dataclasses.replace(stage, name="sanitizer", workers=1)
        if not supervisor.run(probe, clock, journal, only="^$"):
            return run(stage)
        why = "refuses this device, or fails before any of zellige's kernels has run"
    journal.say(f"compute-sanitizer {why}. These tests run WITHOUT it.")
    return run(dataclasses.replace(stage, name="unsanitized", command=stage.command[len(_SANITIZER) :]))


def run_part(part, journal, options):
    """The results of all its items."""
    journal.say(f"\n== {part}: {PARTS[part]}")
    clock, results = Clock(options.seconds - _STOPPING_SECONDS), []
    for stage in stages_of(part, options.smoke):
        results += run_stage(stage, clock, journal, options).values()
    return results


def summarise(part, results):
    counts = collections.Counter(result["status"] for result in results if result["item"] != supervisor.REPORT)
    faults = [supervisor.describe(result) for result in results if result["status"] not in (*GOOD, "not run")]
    lines = [f"{part}: " + (", ".join(f"{count} {status}" for status, count in counts.items()) or "NOTHING RAN")]
    if any(result["stage"] == "unsanitized" for result in results):
        lines[0] += ", without compute-sanitizer"
    return "\n".join(lines + [f"  {fault}" for fault in faults[:10]] + ["  ..."] * (len(faults) > 10))


def pattern(text):
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def parse():
    epilog = "parts, in order of worth:\n" + "\n".join(f"  {name:10} {text}" for name, text in PARTS.items())
    epilog += "\n\n`scripts/check-gpu build` makes the wheel in dist/ that the GPU machine needs."
    parser = argparse.ArgumentParser(
        "scripts/check-gpu", description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="all by default")
    add("-o", "--output", type=Path, default=ROOT / "build/gpu", metavar="FOLDER", help="default: build/gpu")
    add("--only", type=pattern, default="", metavar="PATTERN", help="a regular expression for the items' names")
    add("--resume", action="store_true", help="keep what has passed in FOLDER, and run the rest")
    add("--seconds", type=float, default=PART_SECONDS, help="for each part (default: %(default)s)")
    add("--smoke", action="store_true", help="tiny sizes on the CPU, to test this program")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(PARTS)}")
    return options


def main():
    options = parse()
    os.environ.update(_ENVIRONMENT)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: setattr(Clock, "is_interrupted", True))
    journal = supervisor.Journal(options.output)
    results = {part: run_part(part, journal, options) for part in options.parts or PARTS if not Clock.is_interrupted}
    journal.say("\n".join(["\n== Summary", *(summarise(*each) for each in results.items())]))
    print(f"{options.output}/log.txt has each item's output.")
    statuses = [{result["status"] for result in each} for each in results.values()]
    sys.exit(Clock.is_interrupted or not all("passed" in each and each <= {*GOOD} for each in statuses))


if __name__ == "__main__":
    main()
