"""Random stacks of views, each as a function for a kernel's arrays and as one for NumPy's."""

import dataclasses
import math

import numpy as np


def tile(x, sizes):
    first = x.ndim - len(sizes)
    split = x.reshape(
        *x.shape[:first], *(n for size, a in zip(x.shape[first:], sizes, strict=True) for n in (size // a, a))
    )
    return split.transpose(*range(first), *range(first, split.ndim, 2), *range(first + 1, split.ndim, 2))


def untile(x, sizes):
    first = x.ndim - 2 * len(sizes)
    result = np.empty(
        (*x.shape[:first], *(count * a for count, a in zip(x.shape[first : -len(sizes)], sizes, strict=True))), x.dtype
    )
    tile(result, sizes)[...] = x
    return result


def swizzle(x, span, itemsize):
    offsets = np.arange(x.size) * itemsize
    return x.reshape(-1)[(offsets ^ ((offsets >> 7) % (span // 16) << 4)) // itemsize].reshape(x.shape)


@dataclasses.dataclass
class Stack:
    """Each step is a method's name and its argument. `moved` is the grid's index, which some starts are made of."""

    steps: list
    itemsize: int

    def in_kernel(self, x, moved):
        for name, argument in self.steps:
            if name == "at":
                x = x.at[argument]
            elif name == "moving":
                x = x.at[self._moving_key(argument, moved)]
            else:
                x = getattr(x, name)(argument)
        return x

    def in_numpy(self, x, moved):
        for name, argument in self.steps:
            if name in ("at", "moving"):
                x = np.asarray(x[argument if name == "at" else self._moving_key(argument, moved)])
            elif name in ("tile", "untile"):
                x = (tile if name == "tile" else untile)(x, argument)
            elif "swizzle" in name:
                x = swizzle(x, argument, self.itemsize)
            else:
                x = getattr(x, name)(argument)
        return x

    @staticmethod
    def _moving_key(argument, moved):
        axis, first, move, distance, step = argument
        start = moved * move + first
        return (*[slice(None)] * axis, slice(start, start + distance, step) if step else start)


def _divisor(random, size):
    return int(random.choice([d for d in range(1, size + 1) if size % d == 0]))


def _factors(random, size, count):
    sizes = []
    for _ in range(count - 1):
        sizes.append(_divisor(random, size))
        size //= sizes[-1]
    return [int(size) for size in random.permutation([*sizes, size])]


def _slice(random, size, moves):
    step = int(random.choice([1, 1, 1, 2, 3, -1, -2]))
    while True:
        low, high = (None if random.random() < 0.4 else int(random.integers(-size - 2, size + 3)) for _ in range(2))
        # On an axis that may be short, such a slice has no greatest length for a reshape to take.
        if moves and None not in (low, high) and low < 0 <= high:
            continue
        if step < 0:
            low, high = high, low
        if 3 * len(range(size)[low:high:step]) >= size:
            return slice(low, high, step)


def _step(random, shape, itemsize, moves):
    """A list of steps, which may be empty."""
    rank, axis = len(shape), int(random.integers(len(shape)))
    kind = random.choice(
        ["slice", "slice", "pick", "moving", "cycle", "transpose", "reshape", "tile", "untile", "swizzle"]
    )
    if kind == "slice":
        return [("at", tuple(_slice(random, size, moves) if random.random() < 0.6 else slice(None) for size in shape))]
    if kind == "pick" and rank > 1:
        return [("at", (*[slice(None)] * axis, int(random.integers(-shape[axis], shape[axis]))))]
    if kind == "moving" and moves and shape[axis] >= 6:
        move, step = int(random.choice([1, 2])), int(random.choice([0, 1, 1, 2, -1, -2] if rank > 1 else [1, 2]))
        first, room = int(random.integers(2)), shape[axis] - 3
        return [
            ("moving", (axis, first + room * (step < 0) - (step < 0), move, (room - 1) * (-1 if step < 0 else 1), step))
        ]
    if kind == "cycle" and rank >= 3:
        order, (a, b, c) = list(range(rank)), map(int, random.choice(rank, 3, replace=False))
        order[a], order[b], order[c] = b, c, a
        return [("transpose", tuple(order))]
    if kind == "transpose":
        return [("transpose", tuple(map(int, random.permutation(rank))))]
    if kind == "reshape":
        end = int(random.integers(axis, rank)) + 1
        sizes = _factors(random, math.prod(shape[axis:end]), int(random.integers(1, 4 if rank < 4 else 2)))
        if random.random() < 0.5:
            sizes[0] = -1
        return [("reshape", (*shape[:axis], *sizes, *shape[end:]))]
    count = int(random.integers(1, 3))
    if kind == "tile" and count <= rank <= 4:
        return [("tile", tuple(_divisor(random, size) for size in shape[-count:]))]
    if kind == "untile" and 2 * count <= rank:
        return [("untile", shape[-count:])]
    spans = [span for span in (32, 64, 128) if math.prod(shape) * itemsize % span == 0]
    if kind == "swizzle" and spans:
        span = int(random.choice(spans))
        lines = [] if shape[-1] * itemsize == span else [("reshape", (-1, span // itemsize))]
        return [*lines, (str(random.choice(["swizzle", "unswizzle"])), span)]
    return []


def random_stack(random, shape, itemsize, moves):
    """If it `moves`, its starts may depend on an index of 0 or 1."""
    stack, length = Stack([], itemsize), random.integers(1, 6)
    while len(stack.steps) < length:
        stack.steps += _step(random, stack.in_numpy(np.empty(shape), 0).shape, itemsize, moves)
    return stack
