"""Which blocks of a mask are hidden, partly visible or full: from FlexAttention's lists, or from a function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zellige import _arrays
from zellige._ops import storage
from zellige._ops.attention import attention
from zellige._scalar import unknowns
from zellige._scalar.program import Program, replay

HIDDEN, PARTIAL, FULL = 0, 1, 2
_QUERIES_AT_ONCE = 2**20  # each takes about 20 bytes while its keys are counted
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Shape = tuple[int, int, int, int]  # batch, heads, queries and keys


def entries_of(lists: Sequence[Any], columns: int) -> tuple[list[Any], Any]:
    """The indices of the partly visible blocks, and any of the full ones, as `masks.blocks` takes them.

    On the host, a list that is out of range or repeats a block is refused. Elsewhere its row is empty, and true in the
    second result.
    """
    lists = lists[:2] if lists[3] is None else lists
    faults = (torch.ops.zellige.faulty_lists if _arrays.is_traced_by_torch() else _faulty_lists)(lists, columns)
    entries = []
    for counts, given in zip(lists[::2], lists[1::2], strict=True):
        indices = _trimmed(counts, given)
        entries.append(indices.where(_is_listed(counts, indices) & (indices < columns) & ~faults[..., None], -1))
    return entries, None if _can_raise(faults) else faults


def from_entries(entries: Sequence[Any], columns: int) -> Any:
    """`[B, H, rows, columns]`."""
    states = entries[0].new_full((*entries[0].shape[:-1], 1 + columns), HIDDEN, dtype=torch.int8)
    for indices, state in zip(entries, (PARTIAL, FULL), strict=False):
        states = states.scatter(-1, indices.long() + 1, state)  # the first column takes the unused entries
    return states[(None,) * (4 - states.ndim)][..., 1:]


def _trimmed(counts: Any, indices: Any) -> Any:
    """Less the slots that no list uses, if the counts can be seen now."""
    if _arrays.is_traced_by_torch() or not counts.is_cpu or not counts.numel():
        return indices
    return indices[..., : max(int(counts.max()), 0)]


def _can_raise(tensor: Any) -> bool:
    return bool(tensor.is_cpu)


def _is_listed(counts: Any, indices: Any) -> Any:
    return torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]


def _faulty_lists(lists: Sequence[Any], columns: int) -> Any:
    faults = _no_faults(lists, columns)
    entries = []

    def note(is_bad: Any, numbers: Any, message: str) -> None:
        if _can_raise(is_bad) and is_bad.any():
            number = int(numbers.expand_as(is_bad)[is_bad][0])
            raise ValueError(f"[flex_attention] a BlockMask {message.format(number)}")
        faults.logical_or_(is_bad.any(-1))

    for counts, given in zip(lists[::2], lists[1::2], strict=True):
        room, indices = given.shape[-1], _trimmed(counts, given)
        blocks, is_listed = max(columns, room), _is_listed(counts, indices)
        note(((counts < 0) | (counts > room))[..., None], counts[..., None], f"counts {{}} blocks in a list of {room}")
        note(is_listed & ((indices < 0) | (indices >= blocks)), indices, f"lists block {{}} of {blocks}")
        entries.append(indices.where(is_listed & (indices < columns), -1).expand(*faults.shape, -1))
    # Compiled FlexAttention would count its keys twice, which no mask can say.
    ordered = torch.cat(entries, -1).sort().values
    later = ordered[..., 1:]
    note((later == ordered[..., :-1]) & (later >= 0), later, "lists block {} twice for the same queries")
    return faults


def _no_faults(lists: Sequence[Any], columns: int) -> Any:
    return lists[1].new_zeros(lists[1].shape[:-1], dtype=torch.bool)


def listed(states: Any, state: int) -> tuple[Any, Any]:
    """The counts and the indices of the blocks in this state."""
    is_other = (states != state).to(torch.int8)
    return (states == state).sum(-1, dtype=torch.int32), is_other.argsort(dim=-1, stable=True).int()


def from_program(
    program: str, values: Sequence[Any], shape: Shape, block_size: tuple[int, int], device: Any, later: Any = None
) -> Any:
    """`[B, H, rows, columns]`, without waiting for a device. As in PyTorch, a block that is cut short is never full.

    If `later` is given and its tensors equal those of `values`, the program is not run, and every block is PARTIAL.
    """
    places = [place for place, x in enumerate(values) if isinstance(x, torch.Tensor)]
    numbers = [0 if isinstance(x, torch.Tensor) else x for x in values]
    tables = [values[place].detach() for place in places]
    later = [] if later is None else [later[place].detach() for place in places]
    if _arrays.is_read_by_dynamo():
        from zellige.torch._dynamo import stored_program
    else:
        stored_program = storage.dumps_literal
    text = stored_program(program)
    return torch.ops.zellige.block_states(text, numbers, places, tables, later, [*shape, *block_size], device)


def are_equal(x: Any, other: Any) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    return bool(torch.equal(x.view(_INTEGERS[x.itemsize]), other.view(_INTEGERS[x.itemsize])))


def _all_partial(program: str, numbers: Any, places: Any, tables: Any, later: Any, sizes: Any, device: Any) -> Any:
    batch, heads, q_len, kv_len, queries, keys = sizes
    shape = batch, heads, (q_len + queries - 1) // queries, (kv_len + keys - 1) // keys
    return torch.full(shape, PARTIAL, dtype=torch.int8, device=device)


def _run(program: str, numbers: Any, places: Any, tables: Any, later: Any, sizes: Any, device: Any) -> Any:
    states = _all_partial(program, numbers, places, tables, later, sizes, device)
    if not states.numel() or (later and all(x.is_cpu for x in later) and all(map(are_equal, later, tables))):
        return states
    changes = [(x != old).any().to(device) for x, old in zip(later, tables, strict=False)]
    is_needed = torch.stack(changes).any() if changes else torch.ones((), dtype=torch.bool, device=device)
    (q_len, kv_len, queries, keys), values, steps = sizes[2:], list(numbers), _parsed(program)
    for place, table in zip(places, tables, strict=True):
        values[place] = table
    batch, heads = (states.shape[axis] if reads(steps, axis) else 1 for axis in (0, 1))
    rows, columns = states.shape[2:]

    def count_pairs(first: int, count: int) -> Any:
        """Attention on zeros, with a column of blocks as each head. Its lse is the log of a count of keys."""

        def visible(_: Any, head: Any, i: Any, slot: Any) -> Any:
            plane, column = divmod(first + head, columns)
            j = column * keys + slot
            seen = replay(steps, values, plane // heads, plane % heads, i, j.clamp(max=kv_len - 1))
            return unknowns.read(is_needed, ()) & (j < kv_len) & seen

        q, k = (torch.zeros(1, device=device).expand(1, *size, 1) for size in ((count, q_len), (1, keys)))
        counts = attention(q, k, k, visible, return_lse=True)[1].exp_().round_().int()
        return torch.nn.functional.pad(counts, (0, rows * queries - q_len)).view(count, rows, queries).sum(-1)

    total, step = batch * heads * columns, max(_QUERIES_AT_ONCE // q_len, 1)
    counts = torch.empty(total, rows, dtype=torch.int64, device=device)
    for first in range(0, total, step):
        counts[first : first + step] = count_pairs(first, min(step, total - first))
    counts = counts.view(batch, heads, columns, rows).transpose(2, 3)
    return states.masked_fill_(is_needed & (counts == 0), HIDDEN).masked_fill_(counts == queries * keys, FULL)


def reads(program: Program, argument: int) -> bool:
    for name, items, options in program[0]:
        # `and_masks` and `or_masks` start from `b.new_ones(())` and `b.new_zeros(())`.
        if name not in ("new_ones", "new_zeros") and ("value", argument) in [*items, *[x for _, x in options]]:
            return True
    return False


_parsed: Callable[[str], Program] = functools.lru_cache(256)(storage.loads)

# Operators, so that a compiled graph looks at the tensors when it runs.
_library = torch.library.Library("zellige", "FRAGMENT")
_library.define(
    "block_states(str program, Scalar[] numbers, int[] places, Tensor[] tables, Tensor[] later, SymInt[] sizes, "
    "Device device) -> Tensor"
)
_library.impl("block_states", _run, "CompositeExplicitAutograd")
torch.library.register_fake("zellige::block_states", _all_partial, lib=_library)
_library.define("faulty_lists(Tensor[] lists, SymInt columns) -> Tensor")
_library.impl("faulty_lists", _faulty_lists, "CompositeExplicitAutograd")
torch.library.register_fake("zellige::faulty_lists", _no_faults, lib=_library)
