"""The axes along which attention is measured, and the cells that they span."""

import dataclasses
import itertools
import os
import random
from collections.abc import Mapping, Sequence
from typing import Any

from zellige._cli import flags

DECODE = "decode"  # a length: one query against the whole token count
MASKS = ("full", "causal", "window", "documents", "modulo")
GROUP = 4  # query heads to a key head, where they are grouped
_MAX_LENGTH = 32768  # the check and the peers hold the whole mask, a byte a pair
_SHORTEST_DRAWN, _LONGEST_DRAWN = 16, 2048

Axes = Mapping[str, Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Scale:
    """What all cells share."""

    device: str
    tokens: int
    heads: int


def default_scale(device: str) -> Scale:
    if device != "cpu":
        return Scale(device, tokens=32768, heads=16)
    # A head for each core fills any machine, and keeps the time of a sweep about the same on all.
    cores = len(os.sched_getaffinity(0))
    return Scale(device, tokens=8192, heads=2 if cores <= 2 else -(-cores // GROUP) * GROUP)


def default_axes(device: str) -> Axes:
    """Cells vary the last axes fastest, so that neighbours share their inputs and masks."""
    on_cpu = device == "cpu"
    return {
        "dtype": ("float32", "bfloat16", "float16") if on_cpu else ("bfloat16", "float16", "float32"),
        "length": ("128", "512", "1000", "2048", "8192", *(() if on_cpu else ("32768",)), DECODE),
        "head_size": ("64", "80", "96", "128", "192/128", "256"),
        "grouping": ("equal", "grouped"),
        "mask": MASKS,
        "direction": ("forward", "backward"),
    }


def random_lengths(count: int, seed: int) -> list[str]:
    """One from each of `count` stretches that are equal on a log scale. No one can have tuned for a new seed's."""
    draw, span = random.Random(seed).random, _LONGEST_DRAWN / _SHORTEST_DRAWN
    lengths = (round(_SHORTEST_DRAWN * span ** ((stretch + draw()) / count)) for stretch in range(count))
    return [str(length) for length in dict.fromkeys(lengths)]


@dataclasses.dataclass(frozen=True)
class Shape:
    device: str
    dtype: str
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    qk_size: int
    v_size: int

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


@dataclasses.dataclass(frozen=True)
class Cell:
    """A value of each axis."""

    dtype: str
    length: str
    head_size: str
    grouping: str
    mask: str  # one of MASKS, or an expression
    direction: str

    @property
    def exists(self) -> bool:
        return not (self.length == DECODE and self.direction == "backward")

    def shape(self, scale: Scale) -> Shape:
        if self.length == DECODE:
            # Several contexts, so that they do not all sit in the processor's cache.
            batch, q_len, kv_len = 4 if scale.device == "cpu" else 16, 1, scale.tokens
        else:
            q_len = kv_len = int(self.length)
            batch = max(1, round(scale.tokens / q_len))
        kv_heads = scale.heads
        if self.grouping == "grouped":
            kv_heads = scale.heads // GROUP if scale.heads % GROUP == 0 else 1
        sizes = flags.split_head_size(self.head_size)
        return Shape(scale.device, self.dtype, batch, scale.heads, kv_heads, q_len, kv_len, *sizes)


def require_room(cells: Sequence[Cell], scale: Scale) -> None:
    if (longest := max(cell.shape(scale).q_len for cell in cells)) > _MAX_LENGTH:
        raise ValueError(f"[bench] a length is {longest}, but the check needs it to be at most {_MAX_LENGTH}")


def every_cell(axes: Axes) -> list[Cell]:
    cells = (Cell(**dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values()))
    return [cell for cell in cells if cell.exists]


def quick_cells(axes: Axes, device: str) -> list[Cell]:
    """Two cells of each length, and whatever more it takes for every value of every axis to appear."""
    cells = every_cell(axes)

    def is_slow(cell: Cell) -> bool:
        """Most CPUs have no 16-bit arithmetic, without which some peers crawl."""
        is_long = cell.length != DECODE and int(cell.length) > 512
        return device == "cpu" and cell.dtype != "float32" and (is_long or cell.direction == "backward")

    chosen: list[Cell] = []

    def choose(axis: str, value: str) -> None:
        def staleness(cell: Cell) -> tuple[bool, int]:
            # Squared, so that a value in common counts for less than a near copy.
            shared = (sum(getattr(cell, name) == getattr(other, name) for name in axes) for other in chosen)
            return is_slow(cell), sum(count**2 for count in shared)

        if left := [cell for cell in cells if getattr(cell, axis) == value and cell not in chosen]:
            chosen.append(min(left, key=staleness))

    for length in [*axes["length"]] * 2:
        choose("length", length)
    for axis, values in axes.items():
        for value in values:
            if all(getattr(cell, axis) != value for cell in chosen):
                choose(axis, value)
    return [cell for cell in cells if cell in chosen]
