"""Whether a function asked for what JAX does with an index out of range, or only got it by default.

`x[i]`, `x.at[i].get()`, `x.at[i].get(mode="clip")` and `lax.dynamic_slice` all give the same equation, and `jnp.take`
gives one equation with and without `mode="fill"`. So the answer comes from the call in the equation's traceback.
"""

import dis
import functools
import itertools
from pathlib import Path
from types import CodeType
from typing import Any

import jax

JAX_FOLDER = f"{Path(jax.__file__).parent}/"

_CLIPS, _FILLS = {"clip", "CLIP"}, {"fill", "fill_value", "FILL_OR_DROP"}


def clamps_unasked(equation: Any) -> bool:
    """Of a `dynamic_slice`."""
    functions, caller = _call_of(equation)
    return "rewriting_take" in functions and not (functions[-1] == "get" and _CLIPS & _words_of_call(*caller))


def fills_unasked(equation: Any) -> bool:
    """Of a call of one of JAX's functions."""
    if equation.params.get("name") not in ("_take", "take_along_axis"):
        return False
    caller = _call_of(equation)[1]
    return caller is not None and not _FILLS & _words_of_call(*caller)


def _call_of(equation: Any) -> tuple[list[str], Any]:
    """The functions of JAX's that led to it, innermost first, and the code and offset that called the last."""
    traceback, functions = equation.source_info.traceback, list[str]()
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if not code.co_filename.startswith(JAX_FOLDER):
            return functions, (code, offset)
        functions.append(code.co_name)
    return [], None


@functools.lru_cache(256)
def _words_of_call(code: CodeType, offset: int) -> frozenset[str]:
    """The strings, keywords and capitalised attributes in the call's own arguments."""
    whole = dis.Positions(*next(itertools.islice(code.co_positions(), offset // 2, None)))
    parts = [each for each in dis.get_instructions(code) if _is_within(each.positions, whole)]
    inner = [each.positions for each in parts if each.opname.startswith("CALL") and each.positions != whole]
    words: set[Any] = set()
    for each in parts:
        if any(_is_within(each.positions, call) for call in inner):
            continue
        if each.opcode in dis.hasconst:
            constant = code.co_consts[each.arg or 0]
            words.update(constant if isinstance(constant, tuple) else (constant,))
        elif each.opname == "LOAD_ATTR" and each.argval.isupper():
            words.add(each.argval)
    return frozenset(word for word in words if isinstance(word, str))


def _is_within(part: Any, whole: Any) -> bool:
    def span(positions: Any) -> list[tuple[int, int]]:
        ends = (positions.lineno, positions.col_offset), (positions.end_lineno, positions.end_col_offset)
        return [(line or 0, column or 0) for line, column in ends]

    return span(whole)[0] <= span(part)[0] and span(part)[1] <= span(whole)[1]
