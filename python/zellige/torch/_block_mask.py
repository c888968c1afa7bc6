"""FlexAttention's block masks as zellige's masks."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import flex_attention as upstream

from zellige import _arrays, _core, _plan, _program

_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_HIDDEN, _PARTIAL, _FULL = 0, 1, 2

_plans: weakref.WeakKeyDictionary[Any, tuple[Any, _plan.Plan, Sequence[Any]]] = weakref.WeakKeyDictionary()


class LazyBlockMask(upstream.BlockMask):  # type: ignore[misc]
    """Lists its blocks only if they are asked for. zellige plans from the function, in less than length squared."""

    def __init__(self, mask_mod: Any, shape: tuple[int, ...], device: Any, block_size: tuple[int, int]) -> None:
        self.mask_mod = mask_mod
        self.seq_lengths = shape[2:]
        self.BLOCK_SIZE = block_size
        self._made_from = mask_mod, shape, device

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("kv_", "q_", "full_", "dq_")) and "_is_listed" not in self.__dict__:
            function, shape, device = self._made_from
            device = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
            listed = upstream.create_block_mask(
                lambda b, h, i, j: function(b, h, i, j), *shape, device=device, BLOCK_SIZE=self.BLOCK_SIZE
            )
            for key, value in {**listed.__dict__, **self.__dict__, "_is_listed": True}.items():
                setattr(self, key, value)
            return getattr(self, name)
        raise AttributeError(f"a BlockMask has no attribute {name!r}")

    @property
    def shape(self) -> tuple[int, ...]:
        return *self._made_from[1][:2], *self.seq_lengths

    def to(self, device: Any) -> Any:
        if _needs_lists(self):
            return super().to(device)
        return LazyBlockMask(self.mask_mod, self.shape, device, self.BLOCK_SIZE)


def _needs_lists(block_mask: Any) -> bool:
    """Whether the lists may say something that the function does not."""
    if not isinstance(block_mask, LazyBlockMask) or block_mask.mask_mod is not block_mask._made_from[0]:
        return True
    return any(name in block_mask.__dict__ for name in _LISTS)


def _states(lists: Sequence[Any], columns: int) -> Any:
    """`[B, H, rows, columns]`: how much of each block is visible."""
    states = lists[1].new_full((*lists[1].shape[:-1], columns + 1), _HIDDEN, dtype=torch.int8)
    for counts, indices, state in zip(lists[::2], lists[1::2], (_PARTIAL, _FULL), strict=True):
        if indices is not None:
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            # The last column takes whatever is not listed.
            places = torch.where(is_listed & (indices >= 0) & (indices < columns), indices.long(), columns)
            states = states.scatter(-1, places, state)
    return states[(None,) * (4 - states.ndim)][..., :columns]


def _within(lists: Sequence[Any], block_mask: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    if not lists:
        return function
    queries, keys = block_mask.BLOCK_SIZE
    states = _states(lists, (block_mask.seq_lengths[1] + keys - 1) // keys)

    def mask(b: Any, h: Any, i: Any, j: Any) -> Any:
        state = states[b if states.shape[0] > 1 else 0, h if states.shape[1] > 1 else 0, i // queries, j // keys]
        return (state == _FULL) | ((state == _PARTIAL) & function(b, h, i, j))

    return mask


def mask_of(block_mask: Any, query: Any, key: Any) -> Any:
    """In an eager call it is a plan, which serves until the function, or what that reads, has changed."""
    sizes = query.shape[2], key.shape[2], query.shape[0], query.shape[1]
    batch, heads, q_len, kv_len = (1, 1, *block_mask.shape)[-4:]
    if q_len != sizes[0] or kv_len != sizes[1] or batch not in (1, sizes[2]) or heads not in (1, sizes[3]):
        raise ValueError(
            f"[flex_attention] the block mask has shape {tuple(block_mask.shape)}, but the call needs "
            f"{(*sizes[2:], *sizes[:2])}, where the batch and the heads may be 1; make one for these sizes"
        )
    lists = [getattr(block_mask, name) for name in _LISTS] if _needs_lists(block_mask) else []
    if _arrays.is_traced_by_torch():
        return _within(lists, block_mask, block_mask.mask_mod)
    operands = _program.Operands()
    try:
        program = _program.record("mask", block_mask.mask_mod, _program.MASK_ARGUMENTS, operands)
    except _core.CompileError:
        return _within(lists, block_mask, block_mask.mask_mod)  # for the host to evaluate, or to refuse
    function = functools.partial(_program.replay, program, operands.values)
    read = [*lists, *operands.values]
    # Changes to an inference tensor are not counted, and a CUDA graph must follow those between its replays.
    is_captured = query.is_cuda and torch.cuda.is_current_stream_capturing()
    if is_captured or any(isinstance(x, torch.Tensor) and x.is_inference() for x in read):
        return _within(lists, block_mask, function)
    versions = [(id(x), x.data_ptr(), x._version) if isinstance(x, torch.Tensor) else repr(x) for x in read]
    identity = program, sizes, block_mask.BLOCK_SIZE, versions
    kept = _plans.get(block_mask)
    if kept is None or kept[0] != identity:
        # Holding what was read keeps the ids from being reused.
        kept = _plans[block_mask] = identity, _plan.plan(_within(lists, block_mask, function), *sizes), read
    return kept[1]
