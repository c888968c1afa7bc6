"""The one way in which a piece of C++ work takes NumPy, JAX and PyTorch arrays, and returns the same kind.

A public function is marked with `entry`, picks an `Op`, and hands it to `call`. That passes it to the adapter of
the arrays' framework.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from zellige import _arrays, _core, _dtypes, _frameworks

P = ParamSpec("P")
R = TypeVar("R")

HOST = _core.Stream()
_PLAIN = frozenset((int, float, bool, type(None)))


class Type(NamedTuple):
    """What an op knows of an array before it runs.

    Under torch.compile a size may be symbolic. Python's arithmetic keeps it so, and `int` pins it.
    """

    shape: tuple[int, ...]
    dtype: _core.DType


class Axes(NamedTuple):
    """How an op may be cut into shards: as in an einsum, a letter for each axis, or "." if it may not be cut.

    Axes with one letter are cut into equally many parts. Where one is too short for that, neighbouring shards share an
    entry. A result that they share, or that lacks a letter, is the sum of theirs. An axis "*" is like ".", but is a
    mere table's, and so may be gathered unasked. So are all those of an argument that is left out, or is None.
    """

    arguments: Sequence[str | None]
    results: Sequence[str]
    parts: tuple[tuple[str, int], ...] = ()  # a letter whose number of shards must also divide this


class Shard(NamedTuple):
    """Where a shard lies, by the letters that are cut."""

    numbers: dict[str, Any]  # each a scalar of the framework's
    counts: dict[str, int]
    xp: Any  # the framework's NumPy-like module


def leading(count: int) -> str:
    """Letters for so many axes. Those of another count line up with them from the last."""
    return "ABCDEFGH"[8 - count :] if count > 0 else ""


class ForGpu(np.ndarray[Any, Any]):
    """If an op's first argument is viewed as this, the op runs on the first GPU, on copies of its NumPy arrays."""


class Op(abc.ABC):
    """Work on arguments that are arrays, numbers or None. Its static options are its own fields.

    Ops that are equal do the same work, so that a framework can reuse what it compiled. A `repr` that is the same in
    every process lets torch.compile's disk cache do so too.
    """

    name: str
    parameters: Sequence[str] = ()  # the arguments' names, for errors
    written: Sequence[int] = ()  # the arguments that it writes in place. Such an op has no gradient
    donates = False  # whether an eager JAX call consumes the written arrays, and does not copy them
    # Numbers that `results` does not read, and that `run` also takes, all together, as 0-d arrays of bool, int64 or
    # float64. An eager JAX call then lowers once for all their values.
    loadable: Sequence[int] = ()
    autocast: Sequence[int] = ()  # the arguments that PyTorch's autocast narrows
    residuals = 0  # how many of the last results only `backward` needs. `run` may be given none of them
    keeps_results = True  # whether `backward` needs the other results
    is_backward = False  # it is a backward pass that has none of its own
    is_once_differentiable = False  # its backward pass is such an op
    is_transient = False  # it was traced for one call and may hold arrays, so no cache should keep it
    # In PyTorch, sees the real results and arguments just before `run`, and returns the arguments to run on.
    prepare: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]] | None = None
    # If it was traced from Python state: names what has changed since, or gives None.
    change: Callable[[], str | None] | None = None

    @abc.abstractmethod
    def results(self, arguments: Sequence[Any]) -> Sequence[Type]:
        """Each array among the arguments is given as its `Type`."""

    @abc.abstractmethod
    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        """Each array is given as a `_core.Array`, which may be abstract: only launches may touch its values."""

    def backward(
        self, arguments: Sequence[Any], results: Sequence[Any], cotangents: Sequence[Any], wanted: Sequence[bool]
    ) -> Sequence[Any]:
        """A gradient for each argument that is wanted, from the framework's own arrays, usually by a further `call`.

        Results that are not kept are None. There is a cotangent for each result but the residuals: None for integers.
        """
        raise NotImplementedError(f"[{self.name}] zellige has no derivative of this")

    def axes(self, arguments: Sequence[Any]) -> Axes:
        """The arguments are as for `results`, which has accepted them."""
        return Axes((), ["." * len(result.shape) for result in self.results(arguments)])

    def on_shard(self, arguments: Sequence[Any], shard: Shard) -> tuple["Op", Sequence[Any]]:
        """What to call on a shard's arguments. It differs if the op reads a position along an axis that is cut."""
        return self, arguments

    def has_slope_in(self, number: int) -> bool:
        """False for an argument whose gradient is always zero, such as the table of a mask."""
        return True

    def unread_by_backward(self, wanted: Sequence[bool]) -> Sequence[int]:
        """The arguments of which `backward` needs only the types, for these gradients."""
        return ()

    def label(self, number: int) -> str:
        """What opens an error's message about an argument."""
        return self._labels[number] if number < len(self._labels) else f"[{self.name}] argument {number}"

    def require_arrays(self, arguments: Sequence[Any]) -> None:
        """For `results`."""
        for number, argument in enumerate(arguments):
            if type(argument) is not Type:
                raise TypeError(f"{self.label(number)} must be an array, but is {argument!r}")

    @functools.cached_property
    def known_results(self) -> dict[bytes, list[Type]]:
        """The fast path's memory of `results`."""
        return {}

    @functools.cached_property
    def _labels(self) -> list[str]:
        return [f"[{self.name}] {parameter}" for parameter in self.parameters]


def entry(function: Callable[P, R]) -> Callable[P, R]:
    """Hides a function that returns arrays from Dynamo. torch.compile runs it on fake tensors, and sees its ops."""

    @functools.wraps(function)
    def enter(*args: P.args, **kwargs: P.kwargs) -> R:
        if _arrays.is_read_by_dynamo():
            result: R = _frameworks.torch.call_unseen(function, args, kwargs)
            return result
        return function(*args, **kwargs)

    return enter


def type_of(array: Any, what: str) -> Type:
    dtype = _arrays.library_of(array, what).dtype(array, what)
    return Type(tuple(array.shape), dtype)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) or _arrays.is_symbolic(value)


def call(op: Op, *arguments: Any) -> list[Any]:
    """The op's results, and then the arguments that it wrote. In JAX those are new arrays."""
    if arguments and (direct := direct_calls.get(type(arguments[0]))) and (done := direct(op, arguments)) is not None:
        return done
    library, first = _arrays.NUMPY, None
    places = []
    for number, argument in enumerate(arguments):
        if type(argument) in _PLAIN:
            continue
        other = _arrays.find_library(argument)
        if other is None:
            if isinstance(argument, np.number | np.bool_):
                return call(op, *arguments[:number], argument.item(), *arguments[number + 1 :])
            if is_number(argument):
                continue
            other = _arrays.library_of(argument, op.label(number))
        places.append(number)
        if first is None or (library is _arrays.NUMPY and _arrays.is_jax(argument)):
            library, first = other, number
        elif other is not library and not (other is _arrays.NUMPY and _arrays.is_jax(arguments[first])):
            raise TypeError(
                f"{op.label(number)} is a {other.name}, but an earlier argument is a {library.name}; "
                "convert one of them"
            )
    return _half_for(library.name)(op, arguments, places)


@functools.cache
def _half_for(library: str) -> Callable[[Op, Sequence[Any], Sequence[int]], list[Any]]:
    """A half takes the op, its arguments, and the places of the arrays among them."""
    if library == _arrays.NUMPY.name:
        return _call_on_numpy
    return (_frameworks.jax if library.startswith("JAX") else _frameworks.torch).call  # type: ignore[no-any-return]


def result_types(op: Op, library: _arrays.Library, arguments: Sequence[Any], places: Sequence[int]) -> Sequence[Type]:
    types = list(arguments)
    for number in places:
        types[number] = Type(tuple(arguments[number].shape), library.dtype(arguments[number], op.label(number)))
    return op.results(types)


def with_arrays(arguments: Sequence[Any], places: Sequence[int], arrays: Sequence[Any]) -> list[Any]:
    replaced = list(arguments)
    for number, array in zip(places, arrays, strict=True):
        replaced[number] = array
    return replaced


def without_residuals(op: Op, results: Sequence[Any]) -> list[Any]:
    return list(results[: len(results) - op.residuals])


def kept(op: Op, results: Sequence[Any]) -> list[Any]:
    """The results as `backward` gets them."""
    dropped = 0 if op.keeps_results else len(results) - op.residuals
    return [*[None] * dropped, *results[dropped:]]


def cast(array: Any, dtype: _core.DType) -> Any:
    return _arrays.library_of(array, "an array").cast(array, dtype)


def gradients(
    op: Op, arguments: Sequence[Any], results: Sequence[Any], cotangents: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    """What `op.backward` gives, checked and in the arguments' dtypes. Those that are not wanted are None."""
    checked: list[Any] = [None] * len(arguments)
    for number, gradient in enumerate(op.backward(arguments, results, cotangents, wanted)):
        if not wanted[number] or not op.has_slope_in(number):
            continue
        argument = arguments[number]
        if type(gradient) is type(argument) and gradient.dtype == argument.dtype and gradient.shape == argument.shape:
            checked[number] = gradient
            continue
        label = op.label(number)
        if gradient is None:
            raise NotImplementedError(
                f"{label} is being differentiated, but the backward pass gives it no gradient; "
                "return one, or detach the argument (jax.lax.stop_gradient in JAX)"
            )
        library = _arrays.library_of(argument, label)
        if _arrays.find_library(gradient) is not library:
            raise TypeError(f"{label} is a {library.name}, but its gradient is a {type(gradient).__name__}")
        if gradient.shape != argument.shape:
            raise ValueError(f"{label} has shape {tuple(argument.shape)}, but its gradient has {tuple(gradient.shape)}")
        same = gradient.dtype == argument.dtype
        checked[number] = gradient if same else library.cast(gradient, library.dtype(argument, label))
    return checked


def _allocate(types: Sequence[Type], like: Any) -> list[Any]:
    """NumPy itself asks for huge pages for a large array."""
    return [np.empty(shape, _dtypes.numpy_dtype(dtype)) for shape, dtype in types]


_on_numpy = _core.DirectCall((np.ndarray,), _dtypes.CODES, Type, _allocate, None)

# By the class of the first argument. Each makes an ordinary call in C++, and gives None for any other.
direct_calls: dict[type, Callable[[Op, tuple[Any, ...]], list[Any] | None]] = {
    np.ndarray: lambda op, arguments: _on_numpy(op, arguments, False)
}


def _call_on_numpy(op: Op, arguments: Sequence[Any], places: Sequence[int]) -> list[Any]:
    for number in op.written:
        array = arguments[number]
        if not (array.flags.writeable and array.flags.aligned and array.dtype.isnative):
            raise ValueError(
                f"{op.label(number)} is written in place, but is read-only, misaligned or byte-swapped; pass a copy"
            )
    types = without_residuals(op, result_types(op, _arrays.NUMPY, arguments, places))
    views = list(arguments)
    for number in places:
        views[number] = _arrays.NUMPY.view(arguments[number], op.label(number))
    results = _allocate(types, None)
    outputs = [_core.from_numpy(x, kind.dtype) for x, kind in zip(results, types, strict=True)]
    if places and type(arguments[0]) is ForGpu:
        _run_on_copies(op, outputs, views, places)
    else:
        op.run(outputs, views, HOST)
    return results + [arguments[number] for number in op.written]


def _run_on_copies(op: Op, outputs: Sequence[_core.Array], arguments: Sequence[Any], places: Sequence[int]) -> None:
    def run(copies: list[_core.Array]) -> None:
        op.run(copies[: len(outputs)], with_arrays(arguments, places, copies[len(outputs) :]), HOST)

    _core.call_on_copies([*outputs, *(arguments[number] for number in places)], run)
