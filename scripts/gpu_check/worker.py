"""Runs tests, a benchmark's cells or the doctor, one item at a time, for supervisor.py.

Usage: worker.py cuda|cpu  tests PYTEST_ARGUMENT... | benchmark SECTION FLAG... | doctor
"""

import contextlib
import faulthandler
import functools
import os
import signal
import sys
import traceback
from multiprocessing import connection
from pathlib import Path

from supervisor import REPORT
from turns import Turns

ROOT = Path(__file__).parents[2]


class SkippedError(Exception):
    pass


def _first_line(error):
    return f"{type(error).__name__}: {error}".strip().splitlines()[0].removeprefix("SystemExit: ")


def serve(items, settle, report=None):
    """An item gives its row, or raises. `settle` waits for the device, and raises if that is of no more use."""
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    with connection.Client(os.environ["GPU_CHECK_SOCKET"]) as link, contextlib.suppress(EOFError):
        link.recv()
        link.send(list(items))
        while True:
            name, *arguments = link.recv()
            status, message, row, is_sound = "passed", "", None, True
            try:
                row = (report if name == REPORT else items[name])(*arguments)
            except SkippedError as error:
                status, message = "skipped", str(error)
            except SystemExit as error:
                status, message = "failed", _first_line(error)
            except Exception as error:
                status, message = "failed", _first_line(error)
                traceback.print_exc()
            try:
                settle()
            except Exception as error:
                status, message, row, is_sound = "failed", message or _first_line(error), None, False
                traceback.print_exc()
            sys.stdout.flush()
            link.send((status, message, row, is_sound))


class _Tests:
    """A plugin that takes the place of pytest's loop over its tests."""

    def __init__(self, settle):
        self._settle, self._reports, self._unreadable = settle, [], []

    def pytest_collectreport(self, report):
        if report.failed:
            self._unreadable.append(report)

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    def _judge(self, reports):
        for report in reports:
            if report.failed:
                print(report.longreprtext)
                crash = getattr(report.longrepr, "reprcrash", None)
                sys.exit(crash.message if crash else report.longreprtext.splitlines()[-1])
        for report in reports:
            if report.skipped:
                raise SkippedError(getattr(report, "wasxfail", None) or report.longrepr[2])

    def _run(self, test):
        self._reports.clear()
        test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
        self._judge(self._reports)

    def pytest_runtestloop(self, session):
        tests = sorted(session.items, key=lambda test: not test.path.name.startswith("test_gpu_"))
        items = {report.nodeid: functools.partial(self._judge, [report]) for report in self._unreadable}
        items |= {test.nodeid: functools.partial(self._run, test) for test in tests}
        if not items:
            sys.exit("pytest found no test")
        serve({name.removeprefix("tests/python/"): item for name, item in items.items()}, self._settle)
        return True


def _settle(device):
    """A kernel's fault shows at the next wait, and spoils the context, which JAX and PyTorch share, for good."""
    if device == "cuda":
        import torch

        torch.ones(8, device=device).sum()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # for the other workers


def main(device, kind, *arguments):
    settle = functools.partial(_settle, device)
    if kind == "tests":
        import pytest

        settle()
        os.chdir(ROOT)
        pytest.main(["-qq", "-s", "--tb=short", "--no-summary", "-p", "no:cacheprovider", *arguments], [_Tests(settle)])
    elif kind == "benchmark":
        sys.path.insert(0, str(ROOT / "benchmarks"))
        import run

        section, *flags = arguments
        run.size_thread_pools(section)
        settle()
        options, turns = run.parse(flags), Turns(os.environ["GPU_CHECK_SHARED"], settle)
        options.before_timing = turns.be_alone
        benchmark, report = run.load(section, options)
        serve({name: functools.partial(turns.share, cell) for name, cell in benchmark.cells.items()}, settle, report)
    else:
        from zellige._cli import command, self_check

        settle()
        command.main(["doctor"])
        checks = self_check.CHECKS
        serve({name: functools.partial(self_check.require, name, device == "cuda") for name in checks}, settle)


if __name__ == "__main__":
    main(*sys.argv[1:])
