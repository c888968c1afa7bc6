import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

import numpy as np

from zellige import _arrays, _core, _dtypes, _frameworks, _ops
from zellige._ops import functions, masking
from zellige._ops.attention_op import Attention
from zellige._ops.masking import Mask
from zellige._scalar import capturing

ArrayT = TypeVar("ArrayT")

_LAYOUTS = ("bhsd", "bshd")
_unmasked: dict[Any, Attention] = {}


@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    mask: Any = None,
    *,
    score: Callable[..., Any] | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: Any = None,
    segment_ids: Any = None,
    q_offset: Any = 0,
    kv_lens: Any = None,
    dropout: float = 0,
    seed: Any = None,
    layout: Literal["bhsd", "bshd"] = "bhsd",
    return_lse: Literal[False] = False,
    deterministic: bool = False,
) -> ArrayT: ...


@overload
def attention(
    q: ArrayT, k: ArrayT, v: ArrayT, mask: Any = None, *, return_lse: Literal[True], **options: Any
) -> tuple[ArrayT, ArrayT]: ...


@overload
def attention(q: ArrayT, k: ArrayT, v: ArrayT, mask: Any = None, *, return_lse: bool, **options: Any) -> Any: ...


def attention(  # type: ignore[misc]
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    score: Callable[..., Any] | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: Any = None,
    segment_ids: Any = None,
    q_offset: Any = 0,
    kv_lens: Any = None,
    dropout: float = 0,
    seed: Any = None,
    layout: str = "bhsd",
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """`softmax(q @ k.T * scale) @ v` over the keys that each query may see. A query that sees none gives 0.

    Args:
        q: `[B, Hq, Sq, D]`, in float32, bfloat16 or float16, with any strides. `B` may be left out.
        k: `[B, Hkv, Sk, D]`, where `Hkv` divides `Hq`.
        v: `[B, Hkv, Sk, Dv]`.
        mask: A function of `(b, h, i, j)`, one of `zellige.masks`, a plan, or a bool array that broadcasts to
            `[B, Hq, Sq, Sk]`. True means visible.
        score: A function of `(s, b, h, i, j)` that changes the scaled, capped score `s`.
        scale: `D ** -0.5` by default.
        soft_cap: Makes each score `soft_cap * tanh(s / soft_cap)`.
        sinks: `[Hq]`. `exp(sinks[h])` joins the softmax's denominator.
        segment_ids: `[B, S]` integers, or a `(q, kv)` tuple. A pair of tokens is visible only if their ids are equal.
        q_offset: A number, or `[B]` of them, added to `i` for the mask and the score.
        kv_lens: A number from 0 to `Sk`, or `[B]` of them. Keys from there on cost nothing and may hold NaN.
        dropout: The share of the weights that is set to zero. The others grow to make up for it.
        seed: With the positions, decides which: an integer, an array of one, or a JAX key. PyTorch draws one if it is
            left out.
        layout: "bshd" swaps the axes of heads and length in the inputs and the results, without a copy.
        return_lse: Also return the natural log of each softmax's denominator, in float32.
        deterministic: Makes the gradients' bits the same on every run, as the results' always are. It may be slower.

    Returns:
        `[B, Hq, Sq, Dv]`, the same kind of array as `q`, with its dtype and on its device; or `(out, lse)`.
    """
    torch = sys.modules.get("torch")
    is_read = torch is not None and torch.compiler.is_dynamo_compiling()
    # After a graph break this runs with Dynamo still on, which would go on to read each function that it calls.
    if torch is not None and not is_read and torch._C._dynamo.eval_frame.get_eval_frame_callback():
        return torch.compiler.disable(attention)(**{name: x for name, x in locals().items() if name in _PARAMETERS})
    if layout not in _LAYOUTS or score is not None:  # spares the common case a call
        check_layout_and_score("attention", layout, score)
    is_tensor = torch is not None and type(q) is not np.ndarray and isinstance(q, torch.Tensor)
    tensors = _frameworks.torch.LIBRARY if is_tensor else None
    is_plain = tensors is not None and not is_read and tensors.is_plain(q, k, v)
    if type(dropout) is not int or dropout:
        dropout = _arrays.real(dropout, "[attention] dropout")

    # The commonest calls are one step into C++.
    is_bare = score is None and not (is_read or dropout or return_lse)
    is_bare = is_bare and soft_cap is sinks is segment_ids is kv_lens is None
    if is_bare and (scale is None or type(scale) is float) and type(q_offset) is int and 0 <= q_offset < 2**28:
        is_numpy = type(q) is type(k) is type(v) is np.ndarray and q.dtype is k.dtype is v.dtype
        dtype = _dtypes.CODES.get(q.dtype) if is_numpy else None
        if dtype is not None or (tensors and is_plain and not _arrays.IS_REHEARSAL and tensors.needs_no_op(q, k, v)):
            lowered = None if mask is None else mask._lower() if isinstance(mask, Mask) else masking.lower(mask)
            if (out := _core.attend_directly(q, k, v, dtype, lowered, scale, q_offset, layout == "bshd")) is not None:
                return out
    if dropout and seed is None:
        seed = draw_seed("attention", q)

    flags = layout == "bshd", bool(deterministic), bool(return_lse)
    if tensors and not is_plain and are_tensors(k, v) and (is_read or tensors.is_watched(q, k, v)):
        settings = settings_of(tensors, q, scale, soft_cap, sinks, segment_ids, q_offset, kv_lens, dropout, seed)
        results = _frameworks.torch.attend_in_graph(flags, mask, score, (q, k, v, *settings))
        return tuple(results) if return_lse else results[0]

    library = _arrays.NUMPY if type(q) is np.ndarray else _arrays.library_of(q, "[attention] q")
    if not type(q) is type(k) is type(v):
        library, q, k, v = of_one_library(q, k, v)
    settings = settings_of(library, q, scale, soft_cap, sinks, segment_ids, q_offset, kv_lens, dropout, seed)
    # These serve every call with this mask, by their flags.
    ops = _unmasked if mask is None else mask._ops if isinstance(mask, Mask) else None
    if ops is not None and score is None and not is_read:
        if flags not in ops:
            traced = None if mask is None else functions.Traced(functions.trace(mask, None, q), False)
            ops[flags] = Attention(traced, *flags)
        results = _ops.call(ops[flags], q, k, v, *settings)
    elif library.may_differentiate((q, k, v), score is not None or sinks is not None):
        results = attend_with_operands(Attention, library, flags, mask, score, (q, k, v, *settings))
    else:
        traced = functions.Traced(functions.trace(mask, score, q), score is not None)
        results = _ops.call(Attention(traced, *flags), q, k, v, *settings)
    return tuple(results) if return_lse else results[0]


_PARAMETERS = frozenset(inspect.signature(attention).parameters)


def check_layout_and_score(name: str, layout: str, score: Any) -> None:
    if layout not in _LAYOUTS:
        raise ValueError(f'[{name}] layout must be "bhsd" or "bshd", but is {layout!r}')
    if score is not None and not callable(score):
        raise TypeError(
            f"[{name}] score must be a function of (s, b, h, i, j), but is a {type(score).__name__}; "
            "to add an array, write `lambda s, b, h, i, j: s + zl.table(bias)[b, h, i, j]`"
        )


def draw_seed(name: str, q: Any) -> Any:
    """By an op of PyTorch's, so that compiling, checkpointing and CUDA graphs treat it as they treat their own."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(q, torch.Tensor):
        raise ValueError(f"[{name}] dropout needs a seed: pass `seed=`, an integer or, in JAX, a key")
    return torch.randint(2**62, (), device=q.device)


def of_one_library(*qkv: Any) -> tuple[Any, ...]:
    """That library, and then the arrays. NumPy's may stand beside JAX's."""
    names = [f"[attention] {name}" for name in "qkv"]
    libraries = list(map(_arrays.library_of, qkv, names))
    if any(map(_arrays.is_jax, qkv)):
        jax = _frameworks.jax.LIBRARY
        qkv = tuple(jax.adopt(x, name) if isinstance(x, np.ndarray) else x for x, name in zip(qkv, names, strict=True))
        libraries = list(map(_arrays.library_of, qkv, names))
    for name, other in zip("kv", libraries[1:], strict=True):
        if other is not libraries[0]:
            raise TypeError(f"[attention] q is a {libraries[0].name} but {name} is a {other.name}; convert one of them")
    return libraries[0], *qkv


def attend_with_operands(
    kind: type[Attention],
    library: _arrays.Library,
    flags: tuple[bool, bool, bool],
    mask: Any,
    score: Any,
    arguments: Sequence[Any],
    last: Sequence[Any] = (),
) -> list[Any]:
    """For a call that runs later, or again: what the functions read become its operands, before the `last`."""
    captures = functions.Captures(library)
    with capturing.viewing(captures.view):
        options = functions.trace(mask, score, arguments[0])
    op = kind(functions.Traced(options, score is not None, captures.views), *flags)
    if options.has_host_mask():  # so that both passes see the same answers
        views = [
            x if x is None or _ops.is_number(x) else library.hold(x, op.label(n), ())[1]
            for n, x in enumerate((*arguments, *last))
        ]
        views[len(arguments) : len(arguments)] = captures.views
        filled = op.options(views, _arrays.stream_of(views[0]) or _ops.HOST)
        options.mask = _core.evaluate_host_masks(views[0], views[1], views[2], filled)
    return _ops.call(op, *arguments, *captures.arrays, *last)


def settings_of(
    library: _arrays.Library,
    q: Any,
    scale: Any,
    soft_cap: Any,
    sinks: Any,
    segment_ids: Any,
    q_offset: Any,
    kv_lens: Any,
    dropout: float,
    seed: Any,
) -> tuple[Any, ...]:
    """The op's `SETTINGS`, as numbers, None, and arrays of q's library. Dynamo reads this."""
    q_ids = kv_ids = None
    if scale is not None:
        scale = _arrays.real(scale, "[attention] scale")
    if soft_cap is not None:
        soft_cap = _arrays.real(soft_cap, "[attention] soft_cap")
    if sinks is not None:
        sinks = library.adopt(sinks, "[attention] sinks")
    if segment_ids is not None:
        q_ids, kv_ids = pair_of(segment_ids)
        kv_ids = None if kv_ids is q_ids else library.adopt(kv_ids, "[attention] segment_ids")
        q_ids = library.adopt(q_ids, "[attention] segment_ids")
    if type(q_offset) is not int or not -(2**63) <= q_offset < 2**63:
        q_offset = _integers(library, q, q_offset, "[attention] q_offset")
    if kv_lens is not None:
        kv_lens = _integers(library, q, kv_lens, "[attention] kv_lens")
        kv_lens = kv_lens if _is_array(kv_lens) else library.integers(q, kv_lens)
    if dropout:
        seed = library.adopt(seed, "[attention] seed") if _is_array(seed) else _arrays.size(seed, "[attention] seed")
    return scale, soft_cap, sinks, q_ids, kv_ids, q_offset, kv_lens, dropout, seed if dropout else 0


def _is_array(value: Any) -> bool:
    return not isinstance(value, (int, np.generic)) and hasattr(value, "shape")


def _integers(library: _arrays.Library, q: Any, values: Any, what: str) -> Any:
    """A number stays one."""
    if isinstance(values, (list, tuple)):
        return library.integers(q, [_arrays.size(value, what) for value in values])
    return library.adopt(values, what) if _is_array(values) else _arrays.size(values, what)


def are_tensors(*arrays: Any) -> bool:
    return all(isinstance(array, sys.modules["torch"].Tensor) for array in arrays)


def pair_of(ids: Any) -> tuple[Any, ...]:
    pair = ids if isinstance(ids, tuple | list) else (ids, ids)
    if isinstance(ids, list) and any(len(getattr(item, "shape", ())) < 2 for item in ids):
        raise TypeError(
            "[attention] segment_ids is a list, which could hold each sample's ids or the queries' and the keys'; "
            "stack the samples into one [B, S] array, or give a (q, kv) tuple"
        )
    if len(pair) != 2:
        raise ValueError(f"[attention] segment_ids must be one array or a (q, kv) pair, but has {len(pair)} items")
    return tuple(pair)
