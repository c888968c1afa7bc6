"""A tile-kernel compiler for CPUs and NVIDIA GPUs, and attention with any mask."""

from zellige import masks
from zellige._attention import attention
from zellige._core import CompileError, DeviceError, __version__
from zellige._functions import abs, exp, log, maximum, minimum, sqrt, table, tanh, where
from zellige._plan import Plan, plan
from zellige._runtime import stats

__all__ = [
    "CompileError",
    "DeviceError",
    "Plan",
    "__version__",
    "abs",
    "attention",
    "exp",
    "log",
    "masks",
    "maximum",
    "minimum",
    "plan",
    "sqrt",
    "stats",
    "table",
    "tanh",
    "where",
]
