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
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Shape = tuple[int, int, int, int]  # batch, heads, queries and keys


def from_lists(lists: Sequence[Any], columns: int) -> tuple[Any, Any]:
    """`[B, H, rows, columns]`, from the counts and indices of the partly visible blocks, and those of the full ones.

    On the host, a list that is out of range or repeats a block is refused. Elsewhere its row is hidden, and true in the
    second result, which is `[B, H, rows]`.
    """
    lists = lists[:2] if lists[3] is None else lists
    faults = (torch.ops.zellige.faulty_lists if _arrays.is_traced_by_torch() else _faulty_lists)(lists, columns)
    states = lists[1].new_full((*lists[1].shape[:-1], columns + 1), HIDDEN, dtype=torch.int8)
    for counts, indices, state in zip(lists[::2], lists[1::2], (PARTIAL, FULL), strict=False):
        # The last column takes whatever is not listed, or lies past the keys.
        is_used = _is_listed(counts, indices) & (indices < columns) & ~faults[..., None]
        states = states.scatter(-1, torch.where(is_used, indices.long(), columns), state)
    leading = (None,) * (4 - states.ndim)
    if _can_raise(faults):
        return states[leading][..., :columns], None
    return states[leading][..., :columns], faults[leading]


def _can_raise(tensor: Any) -> bool:
    return bool(tensor.is_cpu)


def _is_listed(counts: Any, indices: Any) -> Any:
    return torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]


def _faulty_lists(lists: Sequence[Any], columns: int) -> Any:
    faults = _no_faults(lists, columns)
    times_listed = faults.new_zeros((*faults.shape, columns), dtype=torch.int32)

    def note(is_bad: Any, numbers: Any, message: str) -> None:
        if _can_raise(is_bad) and is_bad.any():
            number = int(numbers.expand_as(is_bad)[is_bad][0])
            raise ValueError(f"[flex_attention] a BlockMask {message.format(number)}")
        faults.logical_or_(is_bad.any(-1))

    for counts, indices in zip(lists[::2], lists[1::2], strict=True):
        room, blocks, is_listed = indices.shape[-1], max(columns, indices.shape[-1]), _is_listed(counts, indices)
        note(((counts < 0) | (counts > room))[..., None], counts[..., None], f"counts {{}} blocks in a list of {room}")
        note(is_listed & ((indices < 0) | (indices >= blocks)), indices, f"lists block {{}} of {blocks}")
        if columns:
            times_listed.scatter_add_(-1, indices.long().clamp(0, columns - 1), (is_listed & (indices < columns)).int())
    # Compiled FlexAttention would count its keys twice, which no mask can say.
    note(times_listed > 1, torch.arange(columns, device=faults.device), "lists block {} twice for the same queries")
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
    (batch, heads, rows, columns), (q_len, kv_len, queries, keys) = states.shape, sizes[2:]
    values, steps = list(numbers), _parsed(program)
    for place, table in zip(places, tables, strict=True):
        values[place] = table

    def visible(b: Any, head: Any, i: Any, slot: Any) -> Any:
        j = head % columns * keys + slot
        seen = replay(steps, values, b, head // columns, i, j.clamp(max=kv_len - 1))
        return unknowns.read(is_needed, ()) & (j < kv_len) & seen

    # Attention on zeros, with each block of keys as a head. Its lse is the log of how many of those a query sees.
    q, k = (torch.zeros(1, device=device).expand(batch, *size, 1) for size in ((heads * columns, q_len), (1, keys)))
    counts = attention(q, k, k, visible, return_lse=True)[1].exp_().round_().int()
    counts = torch.nn.functional.pad(counts, (0, rows * queries - q_len))
    counts = counts.view(batch, heads, columns, rows, queries).sum(-1).transpose(2, 3)
    return states.masked_fill_(is_needed & (counts == 0), HIDDEN).masked_fill_(counts == queries * keys, FULL)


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
