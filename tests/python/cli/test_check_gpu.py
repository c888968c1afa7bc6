"""scripts/check-gpu and `zellige doctor --check`, with no GPU."""

import functools
import importlib
import itertools
import json
import os
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from emulator import with_emulator

import zellige as zl
from zellige._cli import self_check
from zellige._cli.command import main

SCRIPTS = Path(__file__).parents[3] / "scripts"


@pytest.fixture
def supervisor(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS / "gpu_check")
    return importlib.import_module("supervisor")


def recorded(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def sanitizer_that(script, folder):
    """A PATH with such a compute-sanitizer."""
    (folder / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "compute-sanitizer").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def test_every_part_runs_at_a_small_size(tmp_path, supervisor):
    path = sanitizer_that('echo "Device not supported"; exit 255', tmp_path)
    done = subprocess.run(
        [SCRIPTS / "check-gpu", "--smoke", "-o", "results"],
        env={**os.environ, "PYTHON": sys.executable, "PATH": path},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"\n{part}: " in done.stdout for part in importlib.import_module("parts").PARTS)
    assert all(text in done.stdout for text in ("Device not supported", "without compute-sanitizer", "Flags: "))
    assert (
        done.stdout.count("\n### ") == sum(each["item"] == "(report)" for each in recorded(tmp_path / "results")) == 8
    )


WORKER = """
import ctypes, os, sys, worker
is_spoiled = False

def hang():
    ctypes.PyDLL(None).sleep(1000)  # holds the GIL, as a wait for a GPU may

def spoil():
    global is_spoiled
    is_spoiled = True

def settle():
    if is_spoiled:
        raise RuntimeError("an illegal memory access")

items = {"hangs": hang, "crashes": lambda: ctypes.string_at(0), "spoils": spoil, "is wrong": lambda: sys.exit("by far")}
chosen = {name: items.get(name, lambda name=name: name) for name in sys.argv[1:]}
worker.serve(chosen, settle, lambda rows: print("the rows are", *sorted(rows)))
"""


def run_items(supervisor, folder, *items, seconds=200, resumes=False, wrapper=(), **settings):
    command = [*wrapper, sys.executable, "-c", WORKER, *items]
    stage = supervisor.Stage("stage", command, {"PYTHONPATH": str(SCRIPTS / "gpu_check")}, **settings)
    results = supervisor.run(stage, supervisor.Clock(seconds), supervisor.Journal(folder), resumes=resumes)
    return {item: result["status"] for item, result in results.items()}


@pytest.mark.parametrize("workers", [1, 3])
def test_a_hang_a_crash_and_a_spoiled_context_each_cost_one_item(supervisor, tmp_path, workers):
    faults = {"hangs": "hung", "crashes": "crashed", "spoils": "failed", "is wrong": "failed"}
    items = ["a", "hangs", "b", "crashes", "c", "spoils", "d", "is wrong"]
    statuses = run_items(supervisor, tmp_path, *items, item_seconds=2, workers=workers, has_report=True)
    assert statuses.pop("(report)") == "passed"
    assert statuses == dict.fromkeys(items, "passed") | faults
    log = (tmp_path / "log.txt").read_text()
    assert all(text in log for text in ("in hang", "Segmentation fault", "illegal memory access", "is wrong: by far"))
    assert log.count("the rows are") == log.count("the rows are a b c d") == 1


def test_workers_prepare_together_and_time_alone(supervisor, tmp_path):
    events, all_preparing = [], threading.Barrier(4, timeout=60)

    def work(number):
        turns = importlib.import_module("turns").Turns(tmp_path, lambda: None)

        def item(is_first):
            if is_first:
                all_preparing.wait()
            events.append(("prepares", number))
            turns.be_alone()
            events.append(("starts", number))
            time.sleep(0.002)
            events.append(("ends", number))

        for count in range(5):
            turns.share(functools.partial(item, count == 0))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    timings = [(event[1], after) for event, after in itertools.pairwise(events) if event[0] == "starts"]
    assert len(timings) == 20
    assert all(after == ("ends", number) for number, after in timings)


def test_a_part_ends_on_time_and_can_be_resumed(supervisor, tmp_path, monkeypatch):
    def left(clock):
        """The time is up once the second item has had a moment."""
        has_begun = (tmp_path / "results.jsonl").exists()
        return 0 if has_begun and time.time() > (tmp_path / "results.jsonl").stat().st_mtime + 0.5 else 100

    with monkeypatch.context() as patch:
        patch.setattr(supervisor.Clock, "left", left)
        assert run_items(supervisor, tmp_path, "a", "hangs", "b")["hangs"] == "cut off"
    never_starts = ["sh", "-c", "exec sleep 60"]
    assert run_items(supervisor, tmp_path, "c", seconds=0, wrapper=never_starts) == {"(start)": "cut off"}
    before = len(recorded(tmp_path))
    run_items(supervisor, tmp_path, "a", "b", "c", resumes=True, has_report=True)
    assert "a" not in [result["item"] for result in recorded(tmp_path)[before:]]
    assert "the rows are a b c" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize(("is_smoke", "schedule"), [(True, ""), (False, "long_steps")])
def test_a_pass_under_other_conditions_is_not_resumed(supervisor, tmp_path, monkeypatch, is_smoke, schedule):
    stage = supervisor.Stage("stage", [sys.executable, "-c", WORKER, "a"], {"PYTHONPATH": str(SCRIPTS / "gpu_check")})

    def runs_so_far(is_smoke, schedule):
        monkeypatch.setenv("ZELLIGE_GPU_SCHEDULE", schedule)
        options = types.SimpleNamespace(smoke=is_smoke, only="", resume=True)
        importlib.import_module("parts").run_stage(stage, supervisor.Clock(200), supervisor.Journal(tmp_path), options)
        return len(recorded(tmp_path))

    assert [runs_so_far(*each) for each in [(is_smoke, schedule), (False, "")] * 2] == [1, 2, 2, 2]


def test_a_bad_pattern_shows_the_usage():
    done = subprocess.run([sys.executable, SCRIPTS / "gpu_check/parts.py", "--only=("], capture_output=True, text=True)
    assert (done.returncode, "is no regular expression" in done.stderr) == (2, True)


def test_a_sanitizers_verdict_at_exit_counts(supervisor, tmp_path):
    statuses = run_items(supervisor, tmp_path, "a", wrapper=["sh", "-c", '"$@"; exit 99', "sh"])
    assert statuses == {"a": "passed", "(exit)": "crashed"}


def test_failed_skipped_and_unreadable_tests_are_named(supervisor, tmp_path):
    (tmp_path / "test_broken.py").write_text("import absent")
    (tmp_path / "test_some.py").write_text(
        "import pytest\ndef test_bad(): assert 1 == 2\ndef test_good(): pass\ndef test_other(): pytest.skip('why')"
    )
    command = [sys.executable, SCRIPTS / "gpu_check/worker.py", "cpu", "tests", "--rootdir", tmp_path, tmp_path]
    results = supervisor.run(supervisor.Stage("tests", command), supervisor.Clock(200), supervisor.Journal(tmp_path))
    assert [(item.split("test_")[-1], each["status"], each["message"][-15:]) for item, each in results.items()] == [
        ("broken.py", "failed", " named 'absent'"),
        ("bad", "failed", "assert 1 == 2"),
        ("good", "passed", ""),
        ("other", "skipped", "Skipped: why"),
    ]


def test_the_build_looks_past_an_inactive_pyenv_shim(tmp_path):
    for folder, script in ("shims", "exit 127"), ("versions/3.12.1/bin", '[ "$1" = -c ] || { echo "got $*"; exit 3; }'):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "python3.12").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / folder / "python3.12").chmod(0o755)
    (tmp_path / "scripts").symlink_to(SCRIPTS)  # so that the checkout's own dist/ is left alone
    environment = {
        "PATH": f"{tmp_path}/shims:{os.environ['PATH']}",
        "PYENV_ROOT": str(tmp_path),
        "PYTHON": "python3.12",
    }
    done = subprocess.run([tmp_path / "scripts/check-gpu", "build"], env=environment, capture_output=True, text=True)
    assert (done.returncode, "got -m pip wheel" in done.stdout) == (3, True)


def test_the_doctor_checks_a_gpu_with_no_framework():
    source = """
import sys
sys.modules["torch"] = sys.modules["jax"] = None
from zellige import _core
from zellige._cli import command
calls, call = [], _core.call_on_copies
_core.call_on_copies = lambda *arguments: calls.append(call(*arguments))
status = command.main(["doctor", "--check"])
print(len(calls), "calls on the GPU")
sys.exit(status)
"""
    done = subprocess.run([sys.executable, "-c", source], env=with_emulator(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = done.stdout.partition("Kernels in")[2]
    assert checks.count("passed") == len(self_check.CHECKS)
    assert "\n7 calls on the GPU" in checks


def test_the_doctors_check_fails_with_a_driver_that_gives_no_gpu():
    environment = {**os.environ, "ZELLIGE_CUDA_DRIVER": "/absent/libcuda.so", "ZELLIGE_GPU_SCHEDULE": "long_steps"}
    command = [sys.executable, "-m", "zellige", "doctor", "--check"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert all(text in done.stdout for text in ("gives no GPU", "ZELLIGE_GPU_SCHEDULE=long_steps"))


def test_the_doctor_goes_on_after_a_wrong_result_and_fails(capsys, monkeypatch):
    monkeypatch.setattr(zl, "matmul", lambda a, b: np.matmul(a[:, 1:], b[1:]))
    assert main(["doctor", "--check"]) == 1
    checks = capsys.readouterr().out.partition("Kernels in")[2]
    assert (checks.count("FAILED"), checks.count("passed")) == (1, len(self_check.CHECKS) - 1)
    assert ("on the CPU" in checks) == (not zl._core.cuda_status().devices)
