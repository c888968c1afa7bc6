import os
from typing import Any, NoReturn

import numpy as np

from zellige import _arrays, _core, _mask, _tracing


class Plan(_mask.Mask):
    """A mask planned for fixed sizes, by `zellige.plan`. Printing it draws a small picture."""

    def __init__(self, core: _core.Plan) -> None:
        mask = core.mask
        super().__init__((plan, (core.q_len, core.kv_len)), lambda: mask, _mask.not_callable)
        self._core = core

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """`(batch, heads, q_len, kv_len)`, with 1 for a size that was not given."""
        batch, heads = self._core.batch, self._core.heads
        return 1 if batch is None else batch, 1 if heads is None else heads, self._core.q_len, self._core.kv_len

    @property
    def density(self) -> float:
        """The share of 64 x 64 blocks that attention visits."""
        return self._core.density()

    def to_dense(self) -> np.ndarray:
        """The mask as a bool array of this plan's shape."""
        return _arrays.to_numpy(self._core.to_dense())

    def save_image(self, path: str | os.PathLike[str], batch: int = 0, head: int = 0) -> None:
        """Writes a PNG of one batch and head, at most 1024 pixels a side."""
        batch, head = _arrays.integer(batch, "[save_image] batch"), _arrays.integer(head, "[save_image] head")
        name = os.fsencode(path)
        if b"\0" in name:
            raise ValueError(f"[save_image] the path {path!r} holds a null character")
        self._core.save_image(name, batch, head)

    def __deepcopy__(self, memo: object) -> "Plan":
        return self  # it never changes

    def __reduce__(self) -> NoReturn:
        raise TypeError("a plan cannot be pickled; send what it was made from, and plan that again")

    def __str__(self) -> str:
        return self._core.picture()


def plan(mask: Any, q_len: int, kv_len: int, batch: int | None = None, heads: int | None = None) -> Plan:
    """Plans a mask once, for all the calls with these sizes. The plan keeps a copy of the arrays that the mask reads.

    The mask may read `b` only if `batch` is given, and `h` only if `heads` is.
    """
    q_len, kv_len = _arrays.integer(q_len, "[plan] q_len"), _arrays.integer(kv_len, "[plan] kv_len")
    batch = None if batch is None else _arrays.integer(batch, "[plan] batch")
    heads = None if heads is None else _arrays.integer(heads, "[plan] heads")
    arrays: list[_core.Array] = []

    def note(array: Any, what: str) -> _core.Array:
        arrays.append(_arrays.view(array, what))
        return arrays[-1]

    with _tracing.viewing(note):
        lowered = _mask.lower(mask)
    stream = next(filter(None, map(_arrays.stream_of, arrays)), None)
    return Plan(_core.plan(lowered, q_len, kv_len, batch, heads, stream))
