"""Scratch that PyTorch lends."""

import numpy as np
import pytest
from emulator import on_emulator

from zellige import _core


class OutOfMemoryError(RuntimeError):
    pass


def attend_with_a_full_allocator():
    import torch

    refusal = OutOfMemoryError("the framework's own words")

    def allocate(*args, **kwargs):
        raise refusal

    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(0.0)
    torch.empty, torch._C._cuda_getCurrentRawStream = allocate, lambda index: 0

    def attend(arrays):
        out, q, ids = arrays
        options = _core.Options()
        options.mask, options.stream = _core.documents(ids), _core.torch_stream(0)
        with pytest.raises(OutOfMemoryError) as raised:
            _core.attention_into(out, None, None, q, q, q, options)
        assert raised.value is refusal

    floats = [_core.from_numpy(np.ones((1, 1, 70, 16), np.float32), _core.DType.float32) for _ in range(2)]
    _core.call_on_copies([*floats, _core.from_numpy(np.zeros(70, np.int32), _core.DType.int32)], attend)


def test_the_allocators_own_error_comes_out():
    pytest.importorskip("torch")
    on_emulator(attend_with_a_full_allocator)
