"""One trace of a kernel, and the calls that it serves."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from zellige import _core, _ops
from zellige._core import CompileError, DType
from zellige._language import backward, carry, launch, library_state, trace
from zellige._language.array import Array, Storage
from zellige._language.counters import Rolling
from zellige._language.default_tiles import DefaultTiles, Resize
from zellige._language.plans import PlanKind, PlanParameter
from zellige._language.snapshot import Snapshot
from zellige._language.stored import StoredKernel
from zellige._language.tile import Tile
from zellige._language.values import Value, formula_of
from zellige._scalar import faults

SCALARS = {bool: DType.bool, int: DType.int64, float: DType.float64}
LIMITS = (16, 32, 62, 2**12, 2**16, 2**20, 2**24)


def _pinned_shape(array: Array) -> list[int]:
    sizes: Any = (size.known and size.known.pinned if isinstance(size, Value) else size for size in array.shape)
    return [-1 if size is None else size for size in sizes]


def _limit_of(number: Tile) -> int:
    """The trace then serves only calls in which it is about as large."""
    return next((limit for limit in LIMITS if abs(number) <= limit), 2**63 - 1)


class _Noting(list[Any]):
    """Arguments that note which of them are read."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__(arguments)
        self.read: set[int] = set()

    def __getitem__(self, number: Any) -> Any:
        self.read.add(number)
        return super().__getitem__(number)


class Specialization(_ops.Op):
    """`kinds` has, for each argument, the type of a number, None, a PlanKind, or an array's dtype and rank."""

    def __init__(
        self,
        function: Callable[..., Any],
        names: Sequence[str],
        kinds: Sequence[Any],
        arguments: Sequence[Any],
        options: dict[str, Any],
        backward_pass: Callable[..., Any] | None = None,
    ) -> None:
        self.name, self.parameters = function.__name__, names
        self._gradients = functools.partial(backward.gradients, self.name, names, backward_pass, options)
        self.snapshot = Snapshot(function, *options.values())
        self.change: Callable[[], str | None] = self.snapshot.change
        default_tiles, rolling = DefaultTiles(), Rolling()
        self._doubt: int | None = None
        while True:
            integers = _core.ExactIntegers(self._doubt)
            state = trace.Trace(arguments, function.__code__.co_filename, default_tiles, rolling, integers)
            rolling.start()
            with contextlib.suppress(Resize, trace.Retrace):
                self._trace(state, function, kinds, options)
                if not default_tiles.settle():
                    break
        self._guards, self.observed, self.hints = [*state.guards.values()], state.observed, state.hints
        self.visits, self.takes_plans = state.visits, any(isinstance(kind, PlanKind) for kind in kinds)

        noting = _Noting(arguments)
        self.results(noting)
        numbers = [number for number, kind in enumerate(kinds) if not isinstance(kind, PlanKind | None)]
        places = self.kernel.loadable_parameters()
        self._loadable = [place for place in places if place < len(numbers) and numbers[place] not in noting.read]
        self.loadable = [numbers[place] for place in self._loadable]

    def __repr__(self) -> str:
        return f"{self.name}/{hashlib.sha256(self.kernel.text.encode()).hexdigest()[:16]}"

    def stored(self) -> StoredKernel:
        return StoredKernel(self.name, tuple(self.parameters), tuple(self.written), self.kernel.text)

    def _trace(self, state: trace.Trace, function: Callable[..., Any], kinds: Sequence[Any], options: Any) -> None:
        def body() -> list[tuple[_core.Ref, str, list[int], bool]]:
            stand_ins = [self._declare(number, kind) for number, kind in enumerate(kinds)]
            arrays = [each for each in stand_ins if isinstance(each, Array)]
            with library_state.watching(self.snapshot):
                returned = function(*stand_ins, **options)
            results = self._conclude(returned, arrays)
            self._check_integers(state, stand_ins)
            uses = [(each, each.storage.is_written) for each in arrays] + [(each, True) for each in results]
            return [(each.ref, each.storage.name, _pinned_shape(each), is_written) for each, is_written in uses]

        token = trace.active.set(state)
        try:
            self.kernel = _core.trace_kernel(re.sub(r"[^A-Za-z0-9_]", "_", self.name)[:100], body)
        except Exception as error:
            self._doubt = None
            name = re.search(r"'(\w+)'", str(error)) if isinstance(error, NameError) else None
            if state.rolling.unroll_one(name[1] if name else None):
                raise trace.Retrace from None
            fault = CompileError(state.unbound[name[1]]) if name and name[1] in state.unbound else error
            blamed = faults.blame(self.name, fault.with_traceback(error.__traceback__), function)
            raise blamed.with_traceback(error.__traceback__) from error.__cause__
        finally:
            trace.active.reset(token)

    def _check_integers(self, state: trace.Trace, stand_ins: Sequence[Any]) -> None:
        """If one is in doubt, the next trace raises an error on its line, which unrolls a loop or refuses."""
        if state.integers.find_doubt([]) is None:
            return
        numbers = [x for each in stand_ins for x in (each.shape if isinstance(each, Array) else [each])]
        limits = [(x.expr, _limit_of(x)) for x in numbers if isinstance(x, Tile) and x.expr.dtype is DType.int64]
        if (doubt := state.integers.find_doubt(limits)) is None:
            return
        if self._doubt is not None:
            raise CompileError("one of its integers may pass 64 bits, or make a position negative")
        self._doubt = doubt
        raise trace.Retrace

    def _declare(self, number: int, kind: Any) -> Any:
        if kind is None:
            return None
        if isinstance(kind, PlanKind):
            return PlanParameter(self.parameters[number], number, kind)
        if kind in SCALARS:
            known = launch.Known(lambda arguments: bool(arguments[number]) if kind is bool else arguments[number])
            return Tile(_core.scalar_parameter(SCALARS[kind]), known=known, weak=kind is float)
        name, ref = self.parameters[number], _core.array_parameter(*kind)

        def size(axis: int) -> Tile:
            known = launch.Known(lambda arguments: arguments[number].shape[axis], f"{name}.shape[{axis}]")
            return Tile(ref.size(axis), known=known)

        return Array(ref, [size(axis) for axis in range(kind[1])], Storage(f"`{name}`", number))

    def _conclude(self, returned: Any, arrays: Sequence[Array]) -> list[Array]:
        """Notes what a call must allocate and return. Gives the former."""
        leaves = [leaf for leaf in carry.leaves(returned) if leaf is not None]
        for leaf in leaves:
            if not isinstance(leaf, Array):
                raise CompileError(f"a kernel returns arrays, not {leaf!r}; make one with `zl.empty`, and write to it")
            if leaf.storage.whole is not leaf:
                raise CompileError("a kernel cannot return a view; return the whole array, and write through the view")
        results = list({id(leaf): leaf for leaf in leaves if leaf.storage.argument is None}.values())
        written = [each for each in arrays if each.storage.is_written]
        self.written = tuple(each.storage.argument for each in written if each.storage.argument is not None)
        self.unreturned = [n for n in self.written if all(leaf.storage.argument != n for leaf in leaves)]
        self._results = [([formula_of(size) for size in each.shape], each.ref.dtype) for each in results]
        # Each leaf becomes its place among the results, the written arguments and all the arguments.
        places = {id(each): len(results) + len(written) + (each.storage.argument or 0) for each in arrays}
        places |= {id(each): place for place, each in enumerate(results + written)}
        self.returned = carry.rebuild(returned, (places.get(id(leaf)) for leaf in carry.leaves(returned)))
        return results

    def serves(self, arguments: Sequence[Any]) -> bool:
        for formula, value in self._guards:
            if formula(arguments) != value:
                return False
        return self.change() is None

    def results(self, arguments: Sequence[Any]) -> list[_ops.Type]:
        return [_ops.Type(tuple([size(arguments) for size in shape]), dtype) for shape, dtype in self._results]

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        loads = self.loadable and isinstance(arguments[self.loadable[0]], _core.Array)
        (self._loading_kernel if loads else self.kernel)(self.operands(results, arguments, stream), stream)

    @functools.cached_property
    def _loading_kernel(self) -> _core.Kernel:
        return self.kernel.load_parameters(self._loadable)

    def backward(self, arguments: Any, results: Any, cotangents: Any, wanted: Sequence[bool]) -> list[Any]:
        return self._gradients(arguments, results, cotangents)

    def operands(self, results: Sequence[Any], arguments: Sequence[Any], stream: _core.Stream = _ops.HOST) -> list[Any]:
        """As the C++ kernel takes them."""
        return [each for each in (*arguments, *results) if each is not None]

    def pack(self, outcome: Sequence[Any], arguments: Sequence[Any]) -> Any:
        """What the function returned, from what `_ops.call` did."""
        arrays = [*outcome, *arguments]
        if isinstance(self.returned, int):
            return arrays[self.returned]
        places = carry.leaves(self.returned)
        return carry.rebuild(self.returned, (None if place is None else arrays[place] for place in places))
