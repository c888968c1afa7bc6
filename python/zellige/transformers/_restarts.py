"""Packed sequences that only `position_ids` tell of.

transformers looks for them only if there is no cache, though by default a model makes an empty one. It hands a mask's
maker neither the positions nor the cache, so those are noted on their way there.
"""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from zellige import _arrays
from zellige.torch._block_mask import is_captured

_noted = threading.local()


def note_positions() -> None:
    """Only models that ask for zellige are affected."""
    prepare = getattr(masking_utils, "_preprocess_mask_arguments", None)
    if prepare is None:  # it is private. Without it, the layers' positions serve
        return
    names = list(inspect.signature(prepare).parameters)

    @functools.wraps(prepare)
    def noting(*args: Any, **kwargs: Any) -> Any:
        prepared, given = prepare(*args, **kwargs), dict(zip(names, args, strict=False)) | kwargs
        is_final, cache = prepared[0], given.get("cache", given.get("past_key_values"))
        if given["config"]._attn_implementation == "zellige" and not is_final and cache is not None:
            _noted.step = given.get("position_ids"), cache
        return prepared

    masking_utils._preprocess_mask_arguments = noting


def take_noted() -> tuple[Any, Any]:
    """The positions and the cache of the mask that is being made. Either may be None."""
    step = getattr(_noted, "step", None)
    if step is None:
        return None, None
    _noted.step = None
    return step[0], step[1]


@dataclasses.dataclass
class Sequences:
    q_ids: Any  # [B, Sq]
    k_ids: Any  # [B, Sk]
    is_packed: Any  # [B or 1, 1]
    positions: Any

    def are_same(self, b: Any, h: Any, i: Any, j: Any) -> Any:
        return self.q_ids[b, i] == self.k_ids[b, j]

    def confine(self, allows: Callable[..., Any], q_offset: Any, kv_offset: int, has_chunks: bool) -> Any:
        """transformers' mask function, which counts from the cache's start, within each sequence."""
        origins = None
        if has_chunks:  # they begin where the sequence does
            tokens = torch.arange(self.q_ids.shape[1], device=self.q_ids.device) + q_offset
            origins = ((tokens - self.positions) * self.is_packed).expand(self.q_ids.shape)

        def confined(b: Any, h: Any, i: Any, j: Any) -> Any:
            origin = 0 if origins is None else origins[b, i - q_offset]
            return allows(b, h, i - origin, j - origin) & self.are_same(b, h, i - q_offset, j - kv_offset)

        return confined


def find(positions: Any, batch: int, q_len: int, kv_len: int, first_key: Any, cache: Any = None) -> Sequences | None:
    """None if no row is packed. `first_key` is the first query's own.

    A row is packed if its positions rise by one, but for falling back to their lowest. Others, such as those of tokens
    that share a position, say nothing about sequences. A cache remembers that it holds packed rows.
    """
    if positions.ndim != 2 or positions.shape[0] not in (1, batch) or positions.shape[1] != q_len:
        return None  # they are an image's, or have several axes
    can_look = q_len > 1 and not _arrays.is_traced_by_torch() and not is_captured(positions.device)
    start = getattr(cache, "zellige_first_position", None)
    if start is not None and can_look and first_key == 0:  # it has been reset
        start = cache.zellige_first_position = None
    if start is None and (q_len == 1 or (can_look and not (positions.diff() < 0).any())):
        return None

    steps, lowest = positions.diff(prepend=positions[:, :1] - 1), positions.amin(1, True)
    lowest = lowest if start is None else lowest.clamp(max=start)
    is_packed = ((steps == 1) | (positions == lowest)).all(1, True)
    if start is None:
        is_packed = is_packed & (steps < 0).any(1, True)
        if can_look and not is_packed.any():
            return None
        if can_look and cache is not None:
            cache.zellige_first_position = int(lowest[is_packed].min())

    q_ids = ((steps != 1) & is_packed).cumsum(1)
    places = torch.arange(kv_len, device=positions.device) - first_key
    is_earlier = is_packed & (places < lowest - positions[:, :1])  # than the sequence that the first query goes on with
    k_ids = q_ids[:, places.clamp(0, q_len - 1)].masked_fill(is_earlier, -1)
    return Sequences(q_ids.expand(batch, -1), k_ids.expand(batch, -1), is_packed, positions)
