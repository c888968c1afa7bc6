"""Ops on JAX arrays: recorded work, with a custom VJP. Calls that recur are made inside a jit."""

import contextlib
import contextvars
import dataclasses
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from zellige import _arrays, _core, _dtypes, _ops
from zellige.jax._library import JAX, from_numpy, is_traced, static_type
from zellige.jax._primitives import Work, allows_tf32, is_staging, precision, residual_p, vary_alike
from zellige.jax._regulars import Regulars
from zellige.jax._sharding import Partition

_WIDE = {bool: _core.DType.bool, int: _core.DType.int64, float: _core.DType.float64}

_residual_name: contextvars.ContextVar[str | None] = contextvars.ContextVar("residual_name", default=None)


@contextlib.contextmanager
def residual_name(name: str | None) -> Iterator[None]:
    """Gives the residuals of the calls inside it a `checkpoint_name`."""
    token = _residual_name.set(name)
    try:
        yield
    finally:
        _residual_name.reset(token)


@dataclasses.dataclass(slots=True, unsafe_hash=True)  # it never changes, but a frozen one is slow to make
class _Call:
    """All that is static in a call. Its operands are the arguments at `places`, and then any `loaded` numbers' bits."""

    op: _ops.Op
    places: tuple[int, ...]
    loaded: tuple[int, ...]
    numbers: tuple[Any, ...] = dataclasses.field(compare=False)  # the arguments, with None for each operand
    spelling: str  # tells 1 from 1.0, and 0.0 from -0.0
    tf32: bool
    donates: bool
    residual_name: str | None

    def arguments(self, operands: Sequence[Any]) -> list[Any]:
        return _ops.with_arrays(self.numbers, self.places, operands[: len(self.places)])


def call_on_jax(op: _ops.Op, arguments: Sequence[Any], places: Sequence[int]) -> list[Any]:
    arguments = list(arguments)
    for number in places:
        if _arrays.find_library(arguments[number]) is not JAX:
            arguments[number] = from_numpy(arguments[number], op.label(number))
    is_eager = not any(map(is_traced, arguments))
    operands = [arguments[number] for number in places]
    numbers = _ops.with_arrays(arguments, places, [None] * len(places))
    loaded = tuple(op.loadable) if is_eager else ()
    if loaded:
        # As bits, since JAX would narrow them to 32.
        bits = b"".join(struct.pack("<d" if isinstance(numbers[n], float) else "<q", numbers[n]) for n in loaded)
        operands.append(np.frombuffer(bits, np.uint32))
        for number in loaded:
            numbers[number] = next(zero for zero in (False, 0, 0.0) if isinstance(numbers[number], type(zero)))
    donates = op.donates and is_eager
    call = _Call(op, tuple(places), loaded, tuple(numbers), repr(numbers), allows_tf32(), donates, _residual_name.get())
    is_manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
    if op.is_transient and is_manual:  # a shard_map that runs eagerly takes no custom VJP with symbolic zeros
        return list(jax.jit(functools.partial(_run, call))(*operands))
    # What a jit stages must not depend on the process's past, or JAX's persistent cache would miss.
    if op.is_transient or (not _regulars.admit(hash(call), op.name) and not is_staging()):
        if is_eager and not is_manual:  # nothing can differentiate it, and a custom VJP takes time
            return _without_residuals(op, _launch(call, *operands))
        return _run(call, *operands)
    donated = tuple(1 + places.index(number) for number in op.written) if call.donates else ()
    return list(_jitted(donated)(call, *operands))


def _run(call: _Call, *operands: Any) -> list[Any]:
    arrays = vary_alike([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in operands])
    return _without_residuals(call.op, (_launch if call.op.is_backward else _apply)(call, *arrays))


def _without_residuals(op: _ops.Op, outputs: list[Any]) -> list[Any]:
    count = len(outputs) - len(op.written)
    return [*_ops.without_residuals(op, outputs[:count]), *outputs[count:]]


@functools.cache
def _jitted(donated: tuple[int, ...]) -> Callable[..., Any]:
    def zellige(call: _Call, *operands: Any) -> list[Any]:  # JAX's caches last as long as this does
        return _run(call, *operands)

    jitted: Callable[..., Any] = jax.jit(zellige, static_argnums=0, donate_argnums=donated)
    return jitted


_regulars = Regulars(_jitted.cache_clear)


def _launch(call: _Call, *operands: Any) -> list[Any]:
    op = call.op
    operands = tuple(x if hasattr(x, "shape") else jnp.asarray(x) for x in operands)  # one may be a Python number
    known = [static_type(x, op.label(n)) for x, n in zip(operands, (*call.places, *call.loaded), strict=False)]
    types = op.results(call.arguments(known))
    inputs = [_core.abstract_array(dtype, shape) for shape, dtype in known]
    aliased = [call.places.index(number) for number in op.written]

    def body(outputs: list[_core.Array], stream: _core.Stream) -> None:
        arguments = _ops.with_arrays(call.arguments(inputs), op.written, outputs[len(types) :])
        for place, number in enumerate(call.loaded):
            arguments[number] = _core.scalar_in(inputs[-1], 8 * place, _WIDE[type(arguments[number])])
        op.run(outputs[: len(types)], arguments, stream)

    results = [jax.ShapeDtypeStruct(shape, _dtypes.numpy_dtype(dtype)) for shape, dtype in types]
    for result in results:
        if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
            raise TypeError(f"[{op.name}] a result is {result.dtype}; use a narrower dtype, or turn on jax_enable_x64")
    outputs = [*results, *(operands[n] for n in aliased)]
    partition = functools.partial(_partition, call, known)
    work = Work(
        op.name, inputs, outputs, body, aliased=aliased, tf32=call.tf32, donates=call.donates, partition=partition
    )
    return work(*operands)


def _partition(call: _Call, types: Sequence[_ops.Type]) -> Partition:
    axes = call.op.axes(call.arguments(types))
    letters = dict(enumerate(axes.arguments))

    def run(operands: Sequence[Any], shard: _ops.Shard) -> list[Any]:
        op, arguments = call.op.on_shard(call.arguments(operands), shard)
        added = range(len(call.numbers), len(arguments))
        places, numbers = (*call.places, *added), (*call.numbers, *(None for _ in added))
        own = dataclasses.replace(call, op=op, places=places, numbers=numbers, donates=False)
        return _launch(own, *(arguments[number] for number in places), *operands[len(call.places) :])

    operands = [*map(letters.get, call.places), *[None] * bool(call.loaded)]
    written = [letters.get(number) or "." * len(call.arguments(types)[number].shape) for number in call.op.written]
    return Partition(operands, [*axes.results, *written], axes.parts, run)


_apply = jax.custom_vjp(_launch, nondiff_argnums=(0,))


def _forward(call: _Call, *primals: Any) -> tuple[Any, Any]:
    operands = [primal.value for primal in primals]
    run = _launch if call.op.is_once_differentiable else _apply
    # The marked arrays must be both the results and the residuals, or remat would run the forward pass again.
    results = [residual_p.bind(result) for result in run(call, *operands)]
    if call.residual_name is not None:
        results = [checkpoint_name(result, call.residual_name) for result in results]
    # As keys, the numbers are part of the residuals' structure, and so stay static.
    wanted = dict.fromkeys(
        number
        for number, primal in zip(call.places, primals, strict=True)
        if primal.perturbed and _is_float(jax.typeof(primal.value)) and call.op.has_slope_in(number)
    )
    return results, (operands, _ops.kept(call.op, results), wanted)


def _backward(call: _Call, residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    op, (operands, results, wanted) = call.op, residuals
    if not wanted or all(isinstance(given, SymbolicZero) or not _is_float(given) for given in cotangents):
        return (None,) * len(operands)
    if op.written:
        raise NotImplementedError(
            f"{op.label(op.written[0])} is written in place, so the call has no gradient; "
            "pass its arguments through jax.lax.stop_gradient"
        )
    operands = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in operands]  # one may be a Python number here

    def materialised(given: Any) -> Any:
        if not _is_float(given):
            return None
        return jnp.zeros(given.shape, given.dtype) if isinstance(given, SymbolicZero) else given

    arguments = call.arguments(operands)
    cotangents = [materialised(given) for given in cotangents[: len(cotangents) - op.residuals]]
    with precision(call.tf32):
        gradients = _ops.gradients(op, arguments, results, cotangents, [n in wanted for n in range(len(arguments))])
    return tuple(_typed_as(arguments[n], gradients[n]) if n in wanted else None for n in call.places)


def _typed_as(argument: Any, gradient: Any) -> Any:
    sharding = jax.typeof(argument).sharding
    if not sharding.mesh.empty and jax.typeof(gradient).sharding.spec != sharding.spec:
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            gradient = jax.sharding.reshard(gradient, sharding.spec)
    return vary_alike([gradient, argument])[0]


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


_apply.defvjp(_forward, _backward, symbolic_zeros=True)
