"""Lets a benchmark's workers compile side by side, while each has the machine to itself to take its times."""

import fcntl
from pathlib import Path


class Turns:
    def __init__(self, folder, settle):
        """All workers name one folder. `settle` waits for the device."""
        self._machine, self._queue = ((Path(folder) / name).open("w") for name in ("machine", "queue"))
        self._settle = settle

    def share(self, item):
        # Those who wait to be alone go first, or one long compile after another would keep them waiting.
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._machine, fcntl.LOCK_SH)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
        try:
            return item()
        finally:
            fcntl.flock(self._machine, fcntl.LOCK_UN)

    def be_alone(self):
        """For the rest of the item."""
        self._settle()
        fcntl.flock(self._machine, fcntl.LOCK_UN)
        fcntl.flock(self._queue, fcntl.LOCK_SH)
        fcntl.flock(self._machine, fcntl.LOCK_EX)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
