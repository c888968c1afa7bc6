"""Process-wide state of the C++ runtime."""

import os
import sys
from pathlib import Path

from zellige import _core


def stats() -> dict[str, int]:
    """Counts since the process started.

    `compiles` is the calls into LLVM or NVRTC. `cache_hits` is the kernels found compiled, and `disk_hits` those of
    them that came from disk. `launches` is the kernels run, and `plans` the tables of visits built from a mask.
    """
    return _core.stats()


def _register_nvrtc() -> None:
    # NVIDIA's pip packages put the library where the dynamic loader does not look.
    for entry in sys.path:
        for layout in ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"):
            folder = Path(entry, layout)
            if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises for an unreadable parent)
                _core.add_nvrtc_folder(os.fsencode(folder.absolute()))


_register_nvrtc()
