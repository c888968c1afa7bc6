"""Hands named items to worker processes, and replaces a worker that hangs, crashes or loses its CUDA context."""

import collections
import contextlib
import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import connection
from pathlib import Path

GOOD = ("passed", "skipped")
START, EXIT, REPORT = "(start)", "(exit)", "(report)"  # what a worker does besides its items
_START_SECONDS, _REPORT_SECONDS, _EXIT_SECONDS = 150, 25, 20


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    command: Sequence[str]  # of a worker, which calls `worker.serve`
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    item_seconds: float = 90
    workers: int = 1
    has_report: bool = False  # which a worker makes from the items' rows
    conditions: str = ""  # a run resumes only from results under the same


class Clock:
    """The time that a part has left."""

    is_interrupted = False

    def __init__(self, seconds):
        self._end = time.monotonic() + seconds

    def left(self):
        return 0 if Clock.is_interrupted else self._end - time.monotonic()


class Journal:
    """A folder's results.jsonl and log.txt. Both only grow, and are whole after each item."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._results, self._log, self._lock = folder / "results.jsonl", folder / "log.txt", threading.Lock()

    def say(self, text, is_shown=True):
        with self._lock, self._log.open("a", encoding="utf-8") as log:
            log.write(text + "\n")
            if is_shown:
                print(text, flush=True)

    def record(self, result, output="", is_shown=True):
        with self._lock, self._results.open("a") as results:
            results.write(json.dumps(result) + "\n")
        self.say(describe(result), is_shown)
        if output.strip():
            self.say(output.rstrip(), is_shown=False)

    def earlier(self, stage):
        """The latest result of each item, under the stage's conditions."""
        lines = self._results.read_text().splitlines() if self._results.exists() else []
        results = (result for result in map(json.loads, lines) if result["stage"] == stage.name)
        return {result["item"]: result for result in results if result.get("conditions") == stage.conditions}


def describe(result):
    status = result["status"] if result["status"] in GOOD else result["status"].upper()
    message = f": {result['message'][:200]}" if result.get("message") else ""
    return f"{status:8} {result['seconds']:5.1f} s  {result['stage']}: {result['item']}{message}"


class _LostError(Exception):
    """Its arguments are a status and a message."""


class _Worker:
    def __init__(self, stage):
        self._resources = resources = contextlib.ExitStack()
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        # A socket with a name, since a tool that wraps the worker need not pass descriptors on.
        self._listener = resources.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(folder / "socket"))
        self._listener.listen()
        with (folder / "output").open("ab") as output:
            self._process = subprocess.Popen(
                stage.command,
                env={**os.environ, **stage.environment, "GPU_CHECK_SOCKET": str(folder / "socket")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        self._output = resources.enter_context((folder / "output").open(encoding="utf-8", errors="replace"))
        self._link = None

    def _wait_for(self, source, seconds, clock):
        end = time.monotonic() + seconds
        while not connection.wait([source], 0.05):
            # The worker's own children may keep the socket open after it has died.
            if self._process.poll() is not None and not connection.wait([source], 0):
                raise self._crash()
            if time.monotonic() > end:
                raise _LostError("hung", f"no answer in {seconds:g} s")
            if clock.left() <= 0:
                raise _LostError("cut off", "the part's time is up")

    def _crash(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        return _LostError("crashed", f"the process ended with status {self._process.returncode}")

    def ask(self, request, seconds, clock):
        if self._link is None:
            self._wait_for(self._listener, seconds, clock)
            self._link = self._resources.enter_context(connection.Connection(self._listener.accept()[0].detach()))
        try:
            self._link.send(request)
            self._wait_for(self._link, seconds, clock)
            return self._link.recv()
        except (EOFError, OSError):
            raise self._crash() from None

    def finish(self, seconds):
        """A sanitizer gives its verdict by the exit status."""
        self._link.close()
        try:
            if self._process.wait(max(seconds, 0)) != 0:
                raise self._crash()
        except subprocess.TimeoutExpired:
            if seconds >= _EXIT_SECONDS:
                raise _LostError("hung", f"the process did not exit in {seconds:g} s") from None

    def new_output(self):
        return self._output.read()

    def stop(self):
        """Gives the last of its output, which after a hang holds its Python stacks."""
        for number in signal.SIGTERM, signal.SIGKILL:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
        with self._resources:
            return self.new_output()


class _Run:
    """A stage under way. Each of its workers has a thread here."""

    def __init__(self, stage, clock, journal, only, done):
        self._stage, self._clock, self._journal, self._only = stage, clock, journal, only
        self.results = dict(done)
        self._waiting = None  # until a worker has listed the items
        self._lock, self._working = threading.Lock(), stage.workers
        # The report needs a little time, and more if a worker must start for it.
        self._items_clock = Clock(max(clock.left() - _REPORT_SECONDS, clock.left() / 2)) if stage.has_report else clock

    def _record(self, item, start, output, status, message="", row=None):
        result = {"stage": self._stage.name, "item": item, "status": status, "message": message, "row": row}
        result |= {"conditions": self._stage.conditions, "seconds": round(time.monotonic() - start, 2)}
        self.results[item] = result
        is_shown = status not in GOOD or self._stage.workers == 1  # hundreds of tests would bury the failures
        self._journal.record(result, output, is_shown)

    def _lose(self, worker, item, start, error):
        output = worker.stop()
        self._record(item, start, output, *error.args)
        if item in (START, EXIT):
            print(output[-2000:], flush=True)

    def _start(self):
        worker, start = _Worker(self._stage), time.monotonic()
        try:
            items = worker.ask((START,), _START_SECONDS, self._clock)
        except _LostError as error:
            self._lose(worker, START, start, error)
            return None
        with self._lock:
            if self._waiting is None:
                self._journal.say(worker.new_output(), is_shown=False)
                chosen = (item for item in items if re.search(self._only, item) and item not in self.results)
                self._waiting = collections.deque(chosen)
        worker.new_output()
        return worker

    def _attempt(self, worker, item, clock, *arguments):
        """Gives the worker, if it can go on."""
        start = time.monotonic()
        try:
            status, message, row, is_sound = worker.ask((item, *arguments), self._stage.item_seconds, clock)
        except _LostError as error:
            self._lose(worker, item, start, error)
            return None
        output = worker.new_output() if is_sound else worker.stop()
        self._record(item, start, output, status, message, row)
        if item == REPORT:
            print(output, flush=True)
        return worker if is_sound else None

    def _next(self):
        with self._lock:
            return self._waiting.popleft() if self._waiting and self._items_clock.left() > 0 else None

    def work(self):
        worker = self._start()
        while worker and (item := self._next()):
            worker = self._attempt(worker, item, self._items_clock)
            if not worker and self._waiting and self._items_clock.left() > 0:
                worker = self._start()
        with self._lock:
            self._working -= 1
            is_last = self._working == 0
        rows = [result["row"] for result in self.results.values() if result["row"] is not None] if is_last else []
        if rows and self._stage.has_report and self._clock.left() > 0 and (worker := worker or self._start()):
            worker = self._attempt(worker, REPORT, self._clock, rows)
        if worker:
            start = time.monotonic()
            try:
                worker.finish(min(_EXIT_SECONDS, self._clock.left()))
            except _LostError as error:
                self._lose(worker, EXIT, start, error)
            else:
                worker.stop()

    def record_the_rest(self):
        for item in self._waiting or ():
            self.results[item] = {"stage": self._stage.name, "item": item, "status": "not run", "seconds": 0}
            self._journal.record(self.results[item], is_shown=False)


def run(stage, clock, journal, only="", resumes=False):
    """The result of each item whose name holds the pattern `only`. A run that resumes keeps those that were good."""
    earlier = journal.earlier(stage) if resumes else {}
    done = {item: result for item, result in earlier.items() if result["status"] in GOOD and item != REPORT}
    with tempfile.TemporaryDirectory() as shared, ThreadPoolExecutor(stage.workers) as pool:
        stage = dataclasses.replace(stage, environment={**stage.environment, "GPU_CHECK_SHARED": shared})
        state = _Run(stage, clock, journal, only, done)
        for future in [pool.submit(state.work) for _ in range(stage.workers)]:
            future.result()
    state.record_the_rest()
    return state.results
