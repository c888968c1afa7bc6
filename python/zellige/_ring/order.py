"""Which tokens each device holds."""

from typing import Any, TypeVar

import numpy as np

from zellige import _arrays

ArrayT = TypeVar("ArrayT")

ORDERS = ("contiguous", "balanced")


def chunks_by_device(order: str, devices: int) -> np.ndarray:
    """`[devices, 1 or 2]`: the numbers of the equal chunks of the sequence that each device holds."""
    first = np.arange(devices)
    return first[:, None] if order == "contiguous" else np.stack([first, 2 * devices - 1 - first], axis=1)


def to_balanced_order(array: ArrayT, devices: int, axis: int) -> ArrayT:
    """Reorders a whole sequence along `axis`, so that cutting it evenly gives the shards of `order="balanced"`.

    Of `2 * devices` equal chunks, device `p` gets the `p`th from the start and the `p`th from the end, and so all have
    the same work under a causal mask.
    """
    result: ArrayT = _reordered("to_balanced_order", array, devices, axis, inverse=False)
    return result


def from_balanced_order(array: ArrayT, devices: int, axis: int) -> ArrayT:
    """Undoes `to_balanced_order`."""
    result: ArrayT = _reordered("from_balanced_order", array, devices, axis, inverse=True)
    return result


def _reordered(name: str, array: Any, devices: int, axis: int, inverse: bool) -> Any:
    if not _arrays.is_read_by_dynamo():
        _arrays.library_of(array, f"[{name}] the array")
    devices, axis = _arrays.integer(devices, f"[{name}] devices"), _arrays.integer(axis, f"[{name}] axis")
    if not -array.ndim <= axis < array.ndim:
        raise ValueError(f"[{name}] an array of shape {list(array.shape)} has no axis {axis}")
    length = array.shape[axis]
    if devices < 1 or length % (2 * devices):
        raise ValueError(f"[{name}] {length} tokens do not make two equal chunks for each of {devices} devices")
    if length == 0:
        return array
    chunks, size = chunks_by_device("balanced", devices).ravel(), length // (2 * devices)
    positions = ((chunks.argsort() if inverse else chunks)[:, None] * size + np.arange(size)).ravel()
    return array[(*[slice(None)] * (axis % array.ndim), positions)]
