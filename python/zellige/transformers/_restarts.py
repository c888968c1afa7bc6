"""Packed sequences that only `position_ids` tell of.

transformers looks for them only if there is no cache, though by default a model makes an empty one. So a call with an
empty dynamic cache is split as one without. A cache does not say where its sequences begin, so any other use of one
with packed sequences is refused.
"""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin, masking_utils

from zellige import _arrays
from zellige.torch._block_mask import is_captured

OP = '[attn_implementation="zellige"]'

_ONE_SEQUENCE = "pass an attention_mask of ones if each row is one sequence"
_PACKED = "position_ids that start again mark packed sequences"
_IN_A_CACHE = (
    f"{_PACKED}, which a cache cannot keep apart. Run them in one call with use_cache=False, and give each prompt its "
    f"own row; or {_ONE_SEQUENCE}, from the first call on"
)
_HIGHEST_START = 2  # RoBERTa's

_noted = threading.local()


def note_positions() -> None:
    """A mask's maker gets neither the positions nor the cache, so they are noted on their way there."""
    generate, prepare = GenerationMixin.generate, getattr(masking_utils, "_preprocess_mask_arguments", None)

    @functools.wraps(generate)
    def generating(*args: Any, **kwargs: Any) -> Any:
        """It drops a mask of ones, and the positions that it makes itself are never packed."""
        outer = getattr(_noted, "has_whole_rows", False)
        _noted.has_whole_rows = outer or kwargs.get("position_ids") is None or kwargs.get("attention_mask") is not None
        try:
            return generate(*args, **kwargs)
        finally:
            _noted.has_whole_rows = outer

    GenerationMixin.generate = generating
    if prepare is None:  # it is private. Without it, the layers' positions serve
        return
    names = list(inspect.signature(prepare).parameters)

    @functools.wraps(prepare)
    def noting(*args: Any, **kwargs: Any) -> Any:
        prepared, given = prepare(*args, **kwargs), dict(zip(names, args, strict=False)) | kwargs
        if given["config"]._attn_implementation == "zellige" and not prepared[0]:
            _noted.inputs = given.get("position_ids"), given.get("cache", given.get("past_key_values"))
        return prepared

    masking_utils._preprocess_mask_arguments = noting


@dataclasses.dataclass(eq=False)
class Step:
    """What a mask tells the layers. A truth is a bool, or a tensor where its value cannot be looked at."""

    cache: Any
    offset: Any  # how many tokens it holds
    is_static: bool
    shape: tuple[int, int]  # batch and queries
    awaits_positions: bool = False  # some models give them only to the layers
    is_packed: Any = False
    is_faulty: Any = False

    def read(self, positions: Any) -> tuple[Any, Any]:
        """Whether they are packed, and whether that is a fault that could not be raised."""
        if positions is not None and positions.shape not in (self.shape, (1, self.shape[1])):
            positions = None  # they are an image's, or have several axes
        if self.cache is None:
            return _start_again(positions), False
        if self.is_static and positions is None:
            return False, False
        is_empty = _known(self.offset == 0)
        if isinstance(is_empty, torch.Tensor):
            return False, torch.where(is_empty, _start_again(positions), self._cannot_go_on(positions))
        if not is_empty:
            return False, refuse_if(self._cannot_go_on(positions), _IN_A_CACHE)
        is_packed, first = _start_again(positions), None if positions is None else positions[:, :1].clone()
        if not self.is_static:
            self.cache.zellige_prompt = is_packed, first
            return is_packed, False
        is_faulty = refuse_if(is_packed, _IN_A_CACHE)
        if _can_look(positions):  # the next replay of a CUDA graph would overwrite it
            self.cache.zellige_prompt = False, first
        return False, is_faulty

    def _cannot_go_on(self, positions: Any) -> Any:
        was_packed, first = getattr(self.cache, "zellige_prompt", (False, None))
        if positions is None:
            return was_packed
        if first is None and self.is_static:
            first = (torch.as_tensor(self.offset, device=positions.device) - 1).clamp(max=_HIGHEST_START)
        elif first is not None and first.shape[0] != self.shape[0]:  # rows may have been dropped or repeated
            first = first.min()
        is_faulty = was_packed if first is None else either(was_packed, (positions <= first).any())
        return is_faulty if self.shape[1] == 1 else either(is_faulty, (positions.diff() < 0).any())


def begin_step(sizes: tuple[Any, ...], has_mask: bool, is_causal: bool) -> tuple[Step | None, Any]:
    """For the mask that is being made: None if its layers have nothing to do, and the positions if it must split."""
    (batch, q_len, kv_len, offset, _), (positions, cache) = sizes, getattr(_noted, "inputs", None) or (None, None)
    _noted.inputs = None
    may_pack = not has_mask and not getattr(_noted, "has_whole_rows", False)
    is_static = getattr(cache, "is_compileable", False) or isinstance(offset, torch.Tensor)
    step = Step(cache, offset, is_static or (offset == 0 and q_len != kv_len), (batch, q_len))
    step.awaits_positions = may_pack and positions is None and (is_causal or (cache is not None and q_len == 1))
    step.is_packed, step.is_faulty = step.read(positions if may_pack else None)
    if not step.awaits_positions and step.is_packed is False and step.is_faulty is False:
        return None, None
    return step, None if cache is None or step.is_packed is False else positions


def confined(allows: Callable[..., Any], positions: Any, is_packed: Any, batch: int, has_chunks: bool) -> Any:
    """transformers' mask function within each sequence. Chunks begin where the sequence does."""
    ids, origins = sequence_ids(positions, is_packed, batch), None
    if has_chunks:
        origins = ((torch.arange(ids.shape[1], device=ids.device) - positions) * is_packed).expand(ids.shape)

    def within(b: Any, h: Any, i: Any, j: Any) -> Any:
        origin = 0 if origins is None else origins[b, i]
        return allows(b, h, i - origin, j - origin) & (ids[b, i] == ids[b, j])

    return within


def sequence_ids(positions: Any, is_packed: Any, batch: int) -> Any:
    """As in transformers, a sequence begins wherever a position is not one more than the last."""
    return ((positions.diff(prepend=positions[:, :1] - 1) != 1) & is_packed).cumsum(1).expand(batch, -1)


def refuse_mixing(is_packed: Any, layers: str | None) -> Any:
    if layers is None:
        return False
    advice = f"Give each a row, or {_ONE_SEQUENCE}"
    return refuse_if(is_packed, f"{_PACKED}, but this model's {layers} layers would mix them. {advice}")


def refuse_ignored(positions: Any) -> Any:
    is_packed = positions.ndim == 2 and _start_again(positions)
    return refuse_if(is_packed, f"{_PACKED}, but this model ignores position_ids. Give each a row")


def refuse_if(is_faulty: Any, message: str) -> Any:
    """Where it cannot raise, it returns the tensor."""
    if (is_faulty := _known(is_faulty)) is True:
        raise ValueError(f"{OP} {message}")
    return is_faulty


def either(truth: Any, other: Any) -> Any:
    return other if truth is False else truth if other is False else truth | other


def _start_again(positions: Any) -> Any:
    """Whether they fall, or a row begins with sequences of one token. Others that skip or repeat are one sequence."""
    if positions is None:
        return False
    steps, heights = positions.diff(), positions[:, 1:] - positions[:, :1]
    only_repeats_low = ((steps == 1) | (heights <= 1)).all(1)  # some pad their positions with 1
    return _known((steps < 0).any() | (only_repeats_low & (heights == 0).any(1)).any())


def _known(truth: Any) -> Any:
    return truth if isinstance(truth, torch.Tensor) and not _can_look(truth) else bool(truth)


def _can_look(tensor: Any) -> bool:
    return not _arrays.is_traced_by_torch() and not is_captured(tensor.device)
