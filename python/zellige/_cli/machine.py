"""The machine and the versions that a measurement belongs to."""

import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

from zellige import _core

_PACKAGES = ("numpy", "torch", "triton", "jax", "onnxruntime", "openvino", "flash-attn-3", "flash-attn-4")


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _cpu_info(*fields: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(fields)), "")


def processor() -> str:
    return _cpu_info("model name") or platform.machine()


def processor_flags() -> str:
    return _cpu_info("flags", "Features")


def describe(device: str) -> dict[str, Any]:
    import torch

    versions = {"zellige": _core.__version__, "python": platform.python_version()}
    versions |= {package: version for package in _PACKAGES if (version := version_of(package))}
    machine = {
        "cpu": processor(),
        "cores": len(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
        "cpu_target": _core.default_cpu_target(),
        "versions": versions,
    }
    if device != "cpu":
        cuda = _core.cuda_status()
        versions |= {"driver": cuda.driver, "nvrtc": cuda.nvrtc, "cudnn": str(torch.backends.cudnn.version())}
        machine["gpu"] = torch.cuda.get_device_name()
        machine["compute_capability"] = ".".join(map(str, torch.cuda.get_device_capability()))
        machine["cuda_target"] = _core.cuda_target()
    return machine
