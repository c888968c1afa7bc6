"""Attention over sequences that lie end to end."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, Literal, overload

from zellige import _arrays, _frameworks, _ops
from zellige._ops import functions
from zellige._ops.attention import (
    ArrayT,
    are_tensors,
    attend_with_operands,
    check_layout_and_score,
    draw_seed,
    of_one_library,
    settings_of,
)
from zellige._ops.attention_op import VarlenAttention
from zellige._ops.masking import Mask

_unmasked: dict[Any, VarlenAttention] = {}


@overload
def varlen_attention(
    q: ArrayT, k: ArrayT, v: ArrayT, *arguments: Any, return_lse: Literal[False] = False, **options: Any
) -> ArrayT: ...


@overload
def varlen_attention(
    q: ArrayT, k: ArrayT, v: ArrayT, *arguments: Any, return_lse: Literal[True], **options: Any
) -> tuple[ArrayT, ArrayT]: ...


@overload
def varlen_attention(q: ArrayT, k: ArrayT, v: ArrayT, *arguments: Any, return_lse: bool, **options: Any) -> Any: ...


def varlen_attention(  # type: ignore[misc]
    q: Any,
    k: Any,
    v: Any,
    cu_q_lens: Any,
    cu_kv_lens: Any = None,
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
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """`zellige.attention` within each of `B` sequences that lie end to end. Tokens of no sequence give 0.

    Bounds that run backwards or past their arrays raise ValueError. On a GPU and in JAX, the rows from the first faulty
    sequence on are NaN instead.

    Args:
        q: `[Tq, Hq, D]`, in float32, bfloat16 or float16, with any strides.
        k: `[Tk, Hkv, D]`, where `Hkv` divides `Hq`.
        v: `[Tk, Hkv, Dv]`.
        cu_q_lens: `[B + 1]` integers. Sequence `b` owns the rows `cu_q_lens[b] : cu_q_lens[b + 1]` of `q`.
        cu_kv_lens: The same for `k` and `v`; `cu_q_lens` by default.
        mask: A function of `(b, h, i, j)`, one of `zellige.masks`, or a bool array `[B, Hq, Sq, Sk]` that reaches as
            far as each sequence does. `b` is the sequence, and `i` and `j` count from its start.
        score: A function of `(s, b, h, i, j)` that changes the scaled, capped score `s`.
        scale: `D ** -0.5` by default.
        soft_cap: Makes each score `soft_cap * tanh(s / soft_cap)`.
        sinks: `[Hq]`. `exp(sinks[h])` joins the softmax's denominator.
        segment_ids: `[T]` integers, or a `(q, kv)` tuple. A pair of tokens is visible only if their ids are equal.
        q_offset: A number, or `[B]` of them, added to `i` for the mask and the score.
        kv_lens: A number, or `[B]` of them: how many of each sequence's first keys count. The rest may hold NaN.
        dropout: The share of the weights that is set to zero. The others grow to make up for it.
        seed: With the positions, decides which, as in `zellige.attention`.
        return_lse: Also return the natural log of each softmax's denominator, as float32 `[Tq, Hq]`.
        deterministic: Makes the gradients' bits the same on every run. It may be slower.

    Returns:
        `[Tq, Hq, Dv]`, the same kind of array as `q`, with its dtype and on its device; or `(out, lse)`.
    """
    torch = sys.modules.get("torch")
    is_read = torch is not None and torch.compiler.is_dynamo_compiling()
    if torch is not None and not is_read and torch._C._dynamo.eval_frame.get_eval_frame_callback():  # see `attention`
        given = {name: x for name, x in locals().items() if name in _PARAMETERS}
        return torch.compiler.disable(varlen_attention)(**given)
    check_layout_and_score("varlen_attention", "bshd", score)
    dropout = _arrays.real(dropout, "[varlen_attention] dropout")
    if dropout and seed is None:
        seed = draw_seed("varlen_attention", q)

    library: Any = _frameworks.torch.LIBRARY if torch is not None and are_tensors(q, k, v) else None
    is_in_graph = library is not None and (is_read or library.is_watched(q, k, v))
    if library is None:
        library, q, k, v = of_one_library(q, k, v)
    settings = settings_of(library, q, scale, soft_cap, sinks, segment_ids, q_offset, kv_lens, dropout, seed)
    arguments, flags = (q, k, v, *settings), (True, bool(deterministic), bool(return_lse))
    bounds = (
        _bounds(library, q, cu_q_lens, "[varlen_attention] cu_q_lens"),
        None if cu_kv_lens is None else _bounds(library, q, cu_kv_lens, "[varlen_attention] cu_kv_lens"),
    )

    if is_in_graph:
        results = _frameworks.torch.attend_in_graph(flags, mask, score, arguments, bounds)
    elif score is None and (ops := _ops_of(mask)) is not None:
        key = VarlenAttention, flags
        if key not in ops:
            traced = None if mask is None else functions.Traced(functions.trace(mask, None, q), False)
            ops[key] = VarlenAttention(traced, *flags)
        results = _ops.call(ops[key], *arguments, *bounds)
    else:
        results = attend_with_operands(VarlenAttention, library, flags, mask, score, arguments, bounds)
    return tuple(results) if return_lse else results[0]


_PARAMETERS = frozenset(inspect.signature(varlen_attention).parameters)


def _ops_of(mask: Any) -> dict[Any, Any] | None:
    """Those that serve every call with this mask."""
    return _unmasked if mask is None else mask._ops if isinstance(mask, Mask) else None


def _bounds(library: _arrays.Library, q: Any, values: Any, what: str) -> Any:
    if isinstance(values, (list, tuple, range)):
        return library.integers(q, [_arrays.size(value, what) for value in values])
    return library.adopt(values, what)
