"""Looking at a kernel without running its compiled code."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zellige import _arrays, _core, _dtypes, _ops
from zellige._language.specialization import Specialization


def _is_on_gpu(argument: Any) -> bool:
    if _arrays.is_jax(argument):
        jax = sys.modules["jax"]
        is_traced = isinstance(argument, jax.core.Tracer)
        return bool((jax.default_backend() if is_traced else next(iter(argument.devices())).platform) == "gpu")
    return bool(getattr(argument, "is_cuda", False))


def target_of(arguments: Sequence[Any]) -> str:
    return _core.cuda_target() if any(map(_is_on_gpu, arguments)) else _core.default_cpu_target()


def listed(listing: Callable[..., str], traced: Specialization, arguments: Sequence[Any], target: str | None) -> str:
    """A kernel's `source` or `explain`, at the precision that the arguments' framework asks for."""
    tf32 = any(map(_arrays.allows_tf32, arguments))
    return _core.with_tf32(tf32, listing, stand_ins(traced, arguments), target or target_of(arguments))


def stand_ins(traced: Specialization, arguments: Sequence[Any]) -> list[Any]:
    """Host arrays with the arguments' strides, and results. Nothing reads them."""

    def view(argument: Any, number: int) -> Any:
        library = _arrays.find_library(argument)
        if library is None:
            return argument
        if not _arrays.is_jax(argument) and not _is_on_gpu(argument):
            return library.view(argument, traced.label(number))
        shape, dtype = _ops.type_of(argument, traced.label(number))
        array = np.empty(shape, _dtypes.numpy_dtype(dtype))
        if not _arrays.is_jax(argument):
            strides = [stride * array.itemsize for stride in argument.stride()]
            reach = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, argument.stride(), strict=True))
            array = np.ndarray(shape, array.dtype, np.empty(reach * array.itemsize, np.uint8), strides=strides)
        return _core.from_numpy(array, dtype)

    results = [
        _core.from_numpy(np.empty(shape, _dtypes.numpy_dtype(dtype)), dtype)
        for shape, dtype in traced.results(arguments)
    ]
    return traced.operands(results, [view(argument, number) for number, argument in enumerate(arguments)])


def to_numpy(array: Any) -> np.ndarray:
    """On the host. It may share the array's memory."""
    return _arrays.library_of(array, "an array").to_numpy(array)


def _from_numpy(array: np.ndarray, like: Any) -> Any:
    if _arrays.is_jax(like):
        return sys.modules["jax"].numpy.asarray(array)
    if like is None or isinstance(like, np.ndarray):
        return array
    torch = sys.modules["torch"]
    bits = array.view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name)).to(like.device)


def _stack(values: Sequence[np.ndarray]) -> np.ndarray:
    """Where some are short, a masked array."""
    if len({value.shape for value in values}) <= 1:
        return np.stack(values) if values else np.zeros(0, np.float32)
    if len({value.ndim for value in values}) > 1:
        raise ValueError("values of different ranks are recorded under one name; give each its own")
    stacked = np.ma.zeros((len(values), *np.max([value.shape for value in values], axis=0)), values[0].dtype)
    stacked.mask = True
    for number, value in enumerate(values):
        place: Any = (number, *map(slice, value.shape))
        stacked[place] = value
    return stacked


class _Interpretation(_ops.Op):
    def __init__(self, traced: Specialization) -> None:
        self.name, self.parameters, self.written = traced.name, traced.parameters, traced.written
        self.records: dict[str, list[np.ndarray]] = {
            name: [] for action, name, _ in traced.observed if action == "record"
        }
        self._traced = traced
        self._line: list[str] = []
        self._shape: dict[str, list[int]] = {"side": [], "end": []}  # of the next value, if that is no matrix

    def results(self, arguments: Sequence[Any]) -> Sequence[_ops.Type]:
        return self._traced.results(arguments)

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        self._traced.kernel.interpret(self._traced.operands(results, arguments), self._observe)

    def _observe(self, number: str, dtype: _core.DType, shape: tuple[int, int], data: bytes) -> None:
        action, name, ndim = self._traced.observed[int(number)]
        value = np.frombuffer(data, _dtypes.numpy_dtype(dtype))
        if ndim > 2:
            value = value.reshape(self._shape["side"])[tuple(slice(max(end, 0)) for end in self._shape["end"])]
            self._shape = {"side": [], "end": []}
        else:
            value = value.reshape(((), (-1,), shape)[ndim])
        if action in self._shape:
            self._shape[action].append(int(value))
        elif action == "record":
            self.records[name].append(value)
        elif action == "print":
            self._line += [name, ("\n" if ndim > 1 and (name or self._line) else "") + str(value)]
        else:
            print(" ".join(filter(None, [*self._line, name])).replace(" \n", "\n"))
            self._line.clear()


def interpret(traced: Specialization, arguments: Sequence[Any]) -> Any:
    arrays = [each for each in arguments if _arrays.find_library(each)]
    like = next((each for each in arrays if not isinstance(each, np.ndarray)), None)
    hosted = [to_numpy(each) if _arrays.find_library(each) else each for each in arguments]
    for number in traced.written if like is not None else ():
        hosted[number] = hosted[number].copy()
    interpretation = _Interpretation(traced)
    outcome = [_from_numpy(each, like) for each in _ops.call(interpretation, *hosted)]
    for place, number in enumerate(traced.written, -len(traced.written)):
        if like is not None and not _arrays.is_jax(like):
            outcome[place] = arguments[number].copy_(outcome[place])
    result = traced.pack(outcome, arguments)
    records = {name: _stack(values) for name, values in interpretation.records.items()}
    return (result, records) if records else result
