"""PyTorch tensors. Only imported once the caller has imported PyTorch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from zellige import _arrays, _core, _dtypes
from zellige._arrays import unsupported_dtype

DTYPES = {getattr(torch, code.name): code for code in _core.DType}
TORCH_DTYPES = {code: dtype for dtype, code in DTYPES.items()}
ORDINARY = (torch.Tensor, torch.nn.Parameter)


class _Torch:
    name = "PyTorch tensor"

    def view(self, array: Any, what: str) -> _core.Array:
        if forward_ad._current_level >= 0:
            refuse_tangent(array, what)
        return self.view_primal(array, what)

    def view_primal(self, array: Any, what: str) -> _core.Array:
        try:
            view = _core.from_tensor(array, self.dtype(array, what))
        except RuntimeError as error:
            raise TypeError(
                f"{what} has no plain strided memory: sparse, nested, distributed, fake and freed tensors, and those "
                "inside torch.func transforms, are not supported; pass an ordinary dense tensor"
            ) from error
        if view is not None:
            return view
        if not (array.is_cpu or array.is_cuda):
            raise ValueError(f"{what} is on {array.device}; move it to the CPU or an NVIDIA GPU")
        return self.view_primal(array.clone(), what)

    def dtype(self, array: Any, what: str) -> _core.DType:
        dtype = DTYPES.get(array.dtype)
        if dtype is None:
            raise unsupported_dtype(what, array.dtype)
        return dtype

    def cast(self, array: Any, dtype: _core.DType) -> Any:
        return array.to(TORCH_DTYPES[dtype])

    def to_numpy(self, array: Any) -> np.ndarray:
        dtype = _dtypes.numpy_dtype(self.dtype(array, "an array"))
        bits = array.detach().cpu().resolve_neg().view(getattr(torch, f"int{8 * dtype.itemsize}"))
        return np.asarray(bits.numpy().view(dtype))

    def adopt(self, array: Any, what: str) -> Any:
        if not isinstance(array, (torch.Tensor, np.ndarray)):
            array = _arrays.NUMPY.adopt(array, what)
        return as_tensor(array, what)

    def integers(self, like: Any, values: int | list[int]) -> Any:
        if torch.compiler.is_dynamo_compiling() or self.is_watched(like, like, like):
            if isinstance(values, list):
                return torch.tensor(values, dtype=torch.int64, device=like.device)
            return like.new_full((), values, dtype=torch.int64)
        on_host = torch.from_numpy(np.array(values, np.int64))
        if like.is_cpu:
            return on_host
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError("a CUDA graph cannot capture lengths, offsets or ids on the host; pass tensors on the GPU")
        return on_host.to(like.device, non_blocking=True)

    def hold(self, array: Any, what: str, others: Sequence[Any]) -> tuple[Any, _core.Array]:
        view = self.view(array, what)
        # The core takes tensors in one place for one table, but `t` and `t.detach()` must not share a gradient.
        if array.is_inference() or any(other.data_ptr() == array.data_ptr() for other in others):
            array = array.clone()
            view = self.view(array, what)
        return array, view

    def is_plain(self, q: Any, k: Any, v: Any) -> bool:
        """The common case, which is worth finding soon: ordinary tensors, no autocast, and nothing that watches."""
        if not type(q) is type(k) is type(v) is torch.Tensor:
            return False
        return not (q.is_meta or is_tracing() or torch._C._is_any_autocast_enabled())

    def needs_no_op(self, q: Any, k: Any, v: Any) -> bool:
        """Of plain tensors: whether autograd has no part in the call."""
        return bool(forward_ad._current_level < 0 and not self.may_differentiate((q, k, v), False))

    def is_watched(self, q: Any, k: Any, v: Any) -> bool:
        return not (type(q) in ORDINARY and type(k) in ORDINARY and type(v) in ORDINARY) or q.is_meta or is_tracing()

    def autocast(self, *arrays: Any) -> Sequence[Any]:
        return [narrowed(array) for array in arrays] if torch._C._is_any_autocast_enabled() else arrays

    def may_differentiate(self, arrays: Sequence[Any], reads_others: bool) -> bool:
        q, k, v = arrays
        return bool(reads_others or q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()


TORCH = _Torch()


def as_tensor(array: Any, what: str) -> Any:
    if isinstance(array, torch.Tensor):
        return array
    if isinstance(array, np.ndarray) and torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(array)
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{what} must be a PyTorch tensor or a NumPy array, but is a {type(array).__name__}")
    # A copy, since nothing would notice a change before the backward pass.
    dtype = _arrays.NUMPY.dtype(array, what)
    copy = np.array(array, _dtypes.numpy_dtype(dtype))
    return torch.from_numpy(copy.view(f"i{copy.itemsize}")).view(TORCH_DTYPES[dtype])


def is_tracing() -> bool:
    """Whether a tracer, a transform or a mode needs to see calls in PyTorch's dispatcher."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )


def narrowed(tensor: Any) -> Any:
    """As autocast narrows the factors of a product."""
    device = tensor.device.type
    if tensor.dtype in (torch.float32, torch.bfloat16, torch.float16) and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def refuse_tangent(tensor: Any, what: str) -> None:
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(f"{what} has a forward-mode gradient, which zellige cannot carry; pass its primal")
