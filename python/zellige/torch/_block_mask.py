"""FlexAttention's block masks as zellige's masks.

Compiled FlexAttention hides the blocks that are not listed, shows the full ones, and calls `mask_mod` in the rest. So
the lists speak for the function as it was when they were made, and the partly visible blocks for the function as it is.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import flex_attention as upstream

from zellige import _arrays, _core, masks
from zellige._ops import masking, planning
from zellige._scalar.program import Program, replay
from zellige._scalar.promotion import TORCH
from zellige.torch import _block_states, _program
from zellige.torch._block_states import FULL, PARTIAL, Shape
from zellige.torch._mask import shortcut

_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_PLACEHOLDER_BLOCK = (upstream._LARGE_SPARSE_BLOCK_SIZE,) * 2
# Longer lists take as much memory as a table of every block's state, which is quicker to look a block up in.
_LEAST_SPARSITY = 4

_plans: weakref.WeakKeyDictionary[Any, tuple[Any, Sequence[Any], planning.Plan]] = weakref.WeakKeyDictionary()


class _Snapshot:
    """A mask function as it is now, with copies of the tensors that it reads."""

    def __init__(self, function: Any, shape: Shape, block_size: tuple[int, int], has_full_blocks: bool) -> None:
        program, values = _recorded(function)
        self.program, self.values = repr(program), _copies(values)  # as text, of which Dynamo makes nothing dynamic
        self.reads_batch, self.reads_head = _block_states.reads(program, 0), _block_states.reads(program, 1)
        self.shape, self.block_size, self.has_full_blocks = shape, block_size, has_full_blocks
        self._states: Any = None

    def states(self, device: Any, later: Any = None) -> Any:
        devices = [x.device for x in self.values if isinstance(x, torch.Tensor) and not x.is_cpu]
        device = devices[0] if devices else torch.device(device)
        is_lasting = not (_arrays.is_traced_by_torch() or is_captured(device))
        if is_lasting and self._states is not None:
            return self._states.to(device)
        states = _block_states.from_program(self.program, self.values, self.shape, self.block_size, device, later)
        states = states if self.has_full_blocks else states.clamp(max=PARTIAL)
        if is_lasting:
            self._states = states
        return states

    def block_mask(self, mask_mod: Any, device: Any) -> Any:
        device = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
        states = self.states(device).to(device)
        full = _block_states.listed(states, FULL) if self.has_full_blocks else (None, None)
        partial = _block_states.listed(states, PARTIAL)
        return upstream.BlockMask.from_kv_blocks(*partial, *full, self.block_size, mask_mod, self.shape[2:])

    def is_resized_in(self, block_mask: Any) -> bool:
        return bool(block_mask.BLOCK_SIZE != self.block_size or block_mask.seq_lengths != self.shape[2:])

    def may_agree(self, program: Program, values: Sequence[Any], batch: int, heads: int) -> bool:
        """Whether its blocks say only what this function does, provided that the tensors hold the same values."""
        if (self.reads_batch and batch != self.shape[0]) or (self.reads_head and heads != self.shape[1]):
            return False  # all take the blocks of the first
        return repr(program) == self.program and _are_alike(values, self.values)


class LazyBlockMask(upstream.BlockMask):  # type: ignore[misc]
    """Lists its blocks only if they are asked for. zellige plans from the function, in less than length squared."""

    from_kv_blocks = staticmethod(upstream.BlockMask.from_kv_blocks)

    def __init__(self, mask_mod: Any, snapshot: _Snapshot, device: Any) -> None:
        self.mask_mod = mask_mod
        self.seq_lengths = snapshot.shape[2:]
        self.BLOCK_SIZE = snapshot.block_size
        self._snapshot, self._device = snapshot, device
        self._is_listed = False  # Dynamo guards an attribute, but not what `__dict__` lacks

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name in _LISTS:
            object.__setattr__(self, "_is_listed", True)

    def __getattr__(self, name: str) -> Any:
        if name == "_is_listed":  # pickled without it
            return any(each in self.__dict__ for each in _LISTS)
        if name in ("_snapshot", "_device") and "_made_from" in self.__dict__:  # pickled before masks had snapshots
            function, shape, self._device = self._made_from
            self._snapshot = _snapshot_of(function, shape, self.BLOCK_SIZE, has_full_blocks=True)[0]
            return getattr(self, name)
        if name.startswith(("kv_", "q_", "full_", "dq_")) and "_first_lists" not in self.__dict__:
            listed = self._snapshot.block_mask(self.mask_mod, self._device)
            first_lists = _copies([getattr(listed, each) for each in _LISTS])
            for key, value in {**listed.__dict__, **self.__dict__, "_first_lists": first_lists}.items():
                setattr(self, key, value)
            self._is_listed = True
            return getattr(self, name)
        raise AttributeError(f"a BlockMask has no attribute {name!r}")

    @property
    def shape(self) -> tuple[int, ...]:
        return (*(self.kv_indices.shape[:-2] if _has_lists(self) else self._snapshot.shape[:2]), *self.seq_lengths)

    def to(self, device: Any) -> Any:
        return super().to(device) if _has_lists(self) else LazyBlockMask(self.mask_mod, self._snapshot, device)


def block_mask_of(mask_mod: Any, shape: Shape, device: Any, block_size: tuple[int, int], has_full_blocks: bool) -> Any:
    snapshot, is_traced = _snapshot_of(mask_mod, shape, block_size, has_full_blocks)
    return LazyBlockMask(mask_mod, snapshot, device) if is_traced else snapshot.block_mask(mask_mod, device)


def _snapshot_of(
    mask_mod: Any, shape: Shape, block_size: tuple[int, int], has_full_blocks: bool
) -> tuple[_Snapshot, bool]:
    """Also says whether the function could be traced."""
    try:
        return _Snapshot(mask_mod, shape, block_size, has_full_blocks), True
    except _core.CompileError:
        pass  # the host evaluates it now, or refuses it
    visible = torch.from_numpy(planning.plan(_program.InPyTorch(mask_mod), *shape[2:], *shape[:2]).to_dense())
    return _Snapshot(lambda b, h, i, j: visible[b, h, i, j], shape, block_size, has_full_blocks), False


def mask_of(block_mask: Any, query: Any, key: Any) -> Any:
    """In an eager call it is a plan, which serves until the function, or a value that it reads, has changed."""
    if block_mask.BLOCK_SIZE == _PLACEHOLDER_BLOCK:  # one block that fits any lengths
        return None if block_mask.mask_mod is upstream.noop_mask else _program.InPyTorch(block_mask.mask_mod)
    shape, has_lists, is_traced = query.shape, _has_lists(block_mask), _arrays.is_traced_by_torch()
    sizes = shape[2], key.shape[2], shape[0], shape[1]
    batch, heads, q_len, kv_len = (1, 1, *block_mask.shape)[-4:] if has_lists else block_mask._snapshot.shape
    if q_len != sizes[0] or kv_len != sizes[1] or batch not in (1, sizes[2]) or heads not in (1, sizes[3]):
        raise ValueError(
            f"[flex_attention] the block mask has shape {tuple(block_mask.shape)}, but the call needs "
            f"{(*sizes[2:], *sizes[:2])}, where the batch and the heads may be 1; make one for these sizes"
        )
    lists = [getattr(block_mask, name) for name in _LISTS] if has_lists else []
    if is_traced and lists:
        return _within_blocks(block_mask, lists, query, block_mask.mask_mod)
    try:
        program, values = _recorded(block_mask.mask_mod)
    except _core.CompileError:  # for the host to evaluate, or to refuse
        return _within_blocks(block_mask, lists, query, block_mask.mask_mod)
    if is_traced:
        states = _states_in_graph(block_mask._snapshot, program, values, query)
        within: Any = _within(states, block_mask, block_mask.mask_mod)
        if states is None or not states.is_cpu:
            return within
        return shortcut((states == PARTIAL).all(), _program.InPyTorch(block_mask.mask_mod), within)

    # Only values tell of a write through NumPy or `.data`. To look at those on a GPU would be to wait for it.
    read = [*values, *lists]
    is_comparable = not read or all(x.is_cpu for x in read if isinstance(x, torch.Tensor))
    identity, kept = (program, sizes, block_mask.BLOCK_SIZE), _plans.get(block_mask)
    in_graph = query.is_cuda and is_captured(query.device)
    if kept and is_comparable and not in_graph and kept[0] == identity and _are_equal(read, kept[1]):
        return kept[2]
    mask: Any = functools.partial(replay, program, values)
    if not (is_comparable and _is_as_made(block_mask, program, values, lists, query)):
        mask = _within_blocks(block_mask, lists, query, mask)
    if in_graph:  # a CUDA graph must follow the tensors between its replays
        return mask
    plan = planning.plan(mask, *sizes)
    if is_comparable:
        _plans[block_mask] = identity, _copies(read), plan
    return plan


def _has_lists(block_mask: Any) -> bool:
    """Whether someone has given it lists or seen them, or given it other sizes."""
    if not isinstance(block_mask, LazyBlockMask):
        return True
    return block_mask._is_listed or block_mask._snapshot.is_resized_in(block_mask)


def _is_as_made(block_mask: Any, program: Any, values: Sequence[Any], lists: Sequence[Any], query: Any) -> bool:
    """Whether the function alone says what it and the lists say together."""
    if not isinstance(block_mask, LazyBlockMask):
        return False
    made = block_mask._snapshot
    if made.is_resized_in(block_mask) or (lists and not _are_equal(lists, vars(block_mask).get("_first_lists", []))):
        return False
    return made.may_agree(program, values, *query.shape[:2]) and _are_equal(values, made.values)


def _within_blocks(block_mask: Any, lists: Sequence[Any], query: Any, function: Any) -> Any:
    if not lists:
        return _within(block_mask._snapshot.states(query.device), block_mask, function)
    size = tuple(block_mask.BLOCK_SIZE)
    columns = (block_mask.seq_lengths[1] + size[1] - 1) // size[1]
    entries, faults = _block_states.entries_of(lists, columns)
    if _LEAST_SPARSITY * sum([each.shape[-1] for each in entries]) <= columns:
        mask: Any = masks.blocks(entries[0], size) & _program.InPyTorch(function)
        mask = mask | masks.blocks(entries[1], size) if len(entries) > 1 else mask
    else:
        mask = _within(_block_states.from_entries(entries, columns), block_mask, function)
    # For a list with an entry below -1, attention gives NaN in both passes.
    return mask if faults is None else mask | masks.blocks(-1 - faults[..., None].int(), size)


def _states_in_graph(made: _Snapshot, program: Any, values: Sequence[Any], query: Any) -> Any:
    """None if the function alone will do. Only at run time is it known whether a tensor has changed."""
    if not made.may_agree(program, values, *query.shape[:2]):
        return made.states(query.device)
    return made.states(query.device, values) if any(isinstance(x, torch.Tensor) for x in values) else None


def _within(states: Any, block_mask: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    function = _program.InPyTorch(function)
    if states is None:
        return function
    (queries, keys), shape = block_mask.BLOCK_SIZE, states.shape

    def state(b: Any, h: Any, i: Any, j: Any) -> Any:
        return states[b if shape[0] > 1 else 0, h if shape[1] > 1 else 0, i // queries, j // keys]

    # As masks, so that the host may evaluate the function alone.
    is_full = masking.as_mask(lambda b, h, i, j: state(b, h, i, j) == FULL)
    return is_full | (masking.as_mask(lambda b, h, i, j: state(b, h, i, j) == PARTIAL) & function)


def _recorded(function: Any) -> tuple[Program, list[Any]]:
    operands = _program.Operands()
    return _program.record("mask", function, _program.MASK_ARGUMENTS, operands, TORCH), operands.values


def is_captured(device: Any) -> bool:
    return bool(device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def _copies(values: Sequence[Any]) -> list[Any]:
    return [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in values]


def _are_alike(values: Sequence[Any], others: Sequence[Any]) -> bool:
    """Equal numbers, and tensors that differ at most in their elements."""
    return [_kind(x) for x in values] == [_kind(x) for x in others]


def _kind(x: Any) -> tuple[Any, ...]:
    if isinstance(x, torch.Tensor):
        return "tensor", x.shape, x.dtype, x.device
    return isinstance(x, bool), isinstance(x, float), x  # to Python, True, 1 and 1.0 are equal


def _are_equal(values: Sequence[Any], others: Sequence[Any]) -> bool:
    if not values:
        return not others
    pairs = ((x, other) for x, other in zip(values, others, strict=True) if isinstance(x, torch.Tensor))
    return _are_alike(values, others) and all(_block_states.are_equal(*pair) for pair in pairs)
