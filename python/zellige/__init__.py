"""A tile-kernel compiler for CPUs and NVIDIA GPUs, and attention with any mask."""

from zellige import masks
from zellige._attention import attention
from zellige._core import CompileError, DeviceError, __version__
from zellige._functions import abs, exp, log, maximum, minimum, sqrt, table, tanh, where
from zellige._linear import layer_norm, matmul, matmul_layer_norm, rms_norm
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
    "layer_norm",
    "log",
    "masks",
    "matmul",
    "matmul_layer_norm",
    "maximum",
    "minimum",
    "plan",
    "rms_norm",
    "sqrt",
    "stats",
    "table",
    "tanh",
    "where",
]
