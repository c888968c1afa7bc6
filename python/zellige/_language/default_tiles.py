"""The tile sizes of the loops that name none: a guess, which the tiles of one trace then correct."""

import math
from collections.abc import Hashable, Sequence

# Elements in one tile. An accumulator of the first size fills two warpgroups' registers; the second fits a core's L1.
WITH_PRODUCTS, WITHOUT_PRODUCTS = 32768, 8192
LEAST_SIDE_OF_A_PRODUCT = 16
VECTOR = 2048  # where no tile has two axes
LARGEST = 1 << 20  # the IR's limit

Side = tuple[Hashable | None, int]  # the loop axis that sizes it, unless the user did, and its size


class Resize(BaseException):
    """Abandons a trace whose guess was too large to go on with."""


class DefaultTiles:
    def __init__(self) -> None:
        self.has_products = False
        self.has_matrices = False
        self._sizes: dict[Hashable, int] = {}
        self._tiles: list[Sequence[Side]] = []
        self._is_settled = False

    def size(self, site: Hashable, tiled_axes: int) -> int:
        return self._sizes.setdefault(site, 128 if tiled_axes > 1 else 64)

    def note(self, sides: Sequence[Side]) -> None:
        if len(sides) < 2:
            return
        self.has_matrices = True
        if any(site is not None for site, _ in sides):
            self._tiles.append(sides)
            if self._shrink(sides, LARGEST, 1):
                raise Resize

    def settle(self) -> bool:
        """Whether any size has changed, so that the kernel must be traced again."""
        if self._is_settled:
            return False
        self._is_settled = True
        if not self.has_matrices:
            self._sizes = dict.fromkeys(self._sizes, VECTOR)
            return bool(self._sizes)
        budget, least = (WITH_PRODUCTS, LEAST_SIDE_OF_A_PRODUCT) if self.has_products else (WITHOUT_PRODUCTS, 1)
        return sum(self._shrink(sides, budget, least) for sides in self._tiles) > 0

    def _shrink(self, sides: Sequence[Side], budget: int, least: int) -> bool:
        def elements() -> int:
            return math.prod(size if site is None else self._sizes[site] for site, size in sides)

        before = elements()
        for site, _ in sides[:-2]:  # few planes are the fastest, but a side of 1 would line up with anything
            if site is not None:
                self._sizes[site] = min(self._sizes[site], 2)
        for site, _ in sides[-2:]:
            while site is not None and elements() > budget and self._sizes[site] > least:
                self._sizes[site] //= 2
        return elements() != before
