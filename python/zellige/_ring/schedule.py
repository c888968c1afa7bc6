"""The ring: which shard each device holds at each step, and who sends to whom.

Shards go round in up to two laps, one each way, and each goes only as far as the last device that needs it. For a
window on both sides of the diagonal, on four devices:

    distance   sends              device p holds
     0                            its own shard
     1         1>0  2>1  3>2      that of p + 1
    -1         0>1  1>2  2>3      that of p - 1
"""

import functools
from typing import NamedTuple

import numpy as np

Sends = tuple[tuple[int, int], ...]  # pairs of a sender and a receiver


class Step(NamedTuple):
    distance: int  # device p holds the shard of `(p + distance) % size`, if it has been sent one
    sends: Sends  # those that bring the shards. They are the senders' own at a distance of 1 or -1


def steps_for(needs: np.ndarray) -> tuple[Step, ...]:
    """The fewest steps, and then the fewest sends, that show device `p` shard `s` wherever `needs[p, s]`."""
    size = len(needs)
    owners, distances = np.arange(size)[:, None], np.arange(size)
    wanted = needs[(owners - distances) % size, owners]  # by owner and distance

    def reaches(cut: int) -> tuple[np.ndarray, np.ndarray]:
        """How far each shard goes each way, if the first lap serves the distances up to `cut`."""
        first, second = wanted & (distances <= cut), wanted & (distances > cut)
        return (first * distances).max(axis=1), (second * (size - distances)).max(axis=1)

    def cost(laps: tuple[np.ndarray, np.ndarray]) -> tuple[int, int, int]:
        lengths = [reach.max() for reach in laps]
        return sum(lengths), sum(reach.sum() for reach in laps), min(lengths)  # one lap, if two save nothing

    laps = min(map(reaches, reversed(range(size))), key=cost)
    steps = [Step(0, ())]
    for way, reach in zip((1, -1), laps, strict=True):
        for hops in range(1, reach.max() + 1):
            holders = sorted((owner - way * hops) % size for owner in range(size) if reach[owner] >= hops)
            steps.append(Step(way * hops, tuple(((holder + way) % size, holder) for holder in holders)))
    return tuple(steps)


@functools.cache
def whole_lap(size: int) -> tuple[Step, ...]:
    """Every device sees every shard, and sends to the one before it."""
    return steps_for(np.ones((size, size), np.bool_))
