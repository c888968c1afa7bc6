"""A two-operand einsum with one sharded label, rearranged into one of the products."""

import math
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from zellige._ring import products
from zellige._ring.link import Link

_TERM = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"


class _Operand(NamedTuple):
    name: str
    array: Any
    labels: str

    def size(self, label: str) -> int:
        return int(self.array.shape[self.labels.index(label)])


def windowed_einsum(
    link: Link, spec: str, x: Any, w: Any, sharded: str, scatter: str | None, return_gathered: bool
) -> Any:
    x, w = link.accept({"x": x, "w": w}, spec=spec, sharded=sharded, scatter=scatter, return_gathered=return_gathered)
    left, right, out = _parse(link, spec, x, w)
    for name, label in {"sharded": sharded, **({} if scatter is None else {"scatter": scatter})}.items():
        if not isinstance(label, str) or len(label) != 1 or label not in string.ascii_letters or label not in spec:
            raise link.refusal(f"{name} is {label!r}, but must be one of the labels of {spec!r}")
    shared = [label for label in left.labels if label in right.labels]
    for label in shared:
        if label != sharded and left.size(label) != right.size(label):
            raise link.refusal(f"{_named(label)} is {left.size(label)} in x but {right.size(label)} in w")

    if sharded not in shared:
        left, right = (left, right) if sharded in left.labels else (right, left)
    elif sharded in out:
        raise link.refusal(
            f"{sharded!r} is a batch label of {spec!r}, so nothing needs to travel; use an ordinary einsum"
        )
    elif left.size(sharded) != right.size(sharded):
        sizes = f"{sharded!r} is {left.size(sharded)} in x and {right.size(sharded)} in w"
        left, right = sorted((left, right), key=lambda operand: operand.size(sharded))
        if left.size(sharded) * link.size != right.size(sharded):
            raise link.refusal(f"{sizes}, but they must be equal, or one {link.size} times the other")
    elif link.size > 1 or not return_gathered:
        if return_gathered:
            raise link.refusal(f"x and w are both sharded along {sharded!r}, so nothing is gathered to return")
        return _scatter(link, left, right, out, scatter)
    if scatter is not None:
        raise link.refusal(f"scatter is {scatter!r}, but only {left.name} is sharded along {sharded!r}: it is gathered")
    return _gather(link, left, right, out, sharded, return_gathered)


def _named(label: str) -> str:
    return repr(label) if label in string.ascii_letters else "an axis of '...'"


def _parse(link: Link, spec: str, x: Any, w: Any) -> tuple[_Operand, _Operand, str]:
    """The axes of an ellipsis get labels that no spec can hold."""
    if not isinstance(spec, str):
        raise TypeError(f"[{link.name}] spec must be a string such as 'mk,kn->mn', but is a {type(spec).__name__}")
    match = re.fullmatch(f"{_TERM},{_TERM}(?:->{_TERM})?", spec.replace(" ", ""))
    if match is None:
        raise link.refusal(f"spec is {spec!r}, but must have two operands with letters for labels, as 'mk,kn->mn' has")
    operands, longest = [], ""
    for name, array, term in (("x", x, match[1]), ("w", w, match[2])):
        hidden = "".join(chr(0x100 + axis) for axis in reversed(range(array.ndim - len(term.replace("...", "")))))
        operands.append(_Operand(name, array, term.replace("...", hidden)))
        longest = max(longest, hidden, key=len)
        if len(operands[-1].labels) != array.ndim:
            raise link.refusal(f"{name} is {list(array.shape)}, which does not fit {term!r}")
    left, right = operands
    both = left.labels + right.labels
    once = "".join(sorted(label for label in both if both.count(label) == 1 and label not in longest))
    out = longest + once if match[3] is None else match[3].replace("...", longest)
    for name, labels in (("x", left.labels), ("w", right.labels), ("the result", out)):
        for label in labels:
            if labels.count(label) > 1:
                raise link.refusal(f"{name} repeats {label!r} in {spec!r}, but diagonals are not supported")
            if (both + out).count(label) == 1:
                way_out = "drop it" if name == "the result" else "sum over it first"
                raise link.refusal(f"only {name} has {_named(label)} in {spec!r}; {way_out}")
    return left, right, out


def _groups(left: _Operand, right: _Operand, out: str) -> tuple[list[str], list[str], list[str], list[str]]:
    """The labels of the batch, the rows, the contraction and the columns."""
    return (
        [label for label in left.labels if label in right.labels and label in out],
        [label for label in left.labels if label not in right.labels],
        [label for label in left.labels if label not in out],
        [label for label in right.labels if label not in left.labels],
    )


def _folded(link: Link, operand: _Operand, groups: Sequence[Sequence[str]]) -> Any:
    """With one axis for each group of labels."""
    array = link.permute(operand.array, [operand.labels.index(label) for group in groups for label in group])
    return array.reshape([math.prod(map(operand.size, group)) for group in groups])


def _unfolded(link: Link, array: Any, groups: Sequence[Sequence[str]], sizes: dict[str, int], labels: str) -> Any:
    order = [label for group in groups for label in group]
    return link.permute(array.reshape([sizes[label] for label in order]), [order.index(label) for label in labels])


def _sizes(left: _Operand, right: _Operand) -> dict[str, int]:
    return {label: operand.size(label) for operand in (right, left) for label in operand.labels}


def _split(rows: list[str], label: str) -> tuple[list[str], list[str]]:
    """A label's shards are stretches of a folded axis only if it comes first there, so the labels before it lead."""
    return rows[: rows.index(label)], rows[rows.index(label) :]


def _gather(link: Link, left: _Operand, right: _Operand, out: str, sharded: str, return_gathered: bool) -> Any:
    batch, rows, depth, columns = _groups(left, right, out)
    leading: list[str] = []
    if sharded in rows:
        axis, (leading, rows) = products.ROWS, _split(rows, sharded)
    else:
        axis, depth = products.COLUMNS, [sharded, *(label for label in depth if label != sharded)]
    x, w = _folded(link, left, [batch, leading, rows, depth]), _folded(link, right, [batch, [], depth, columns])
    y, *gathered = products.gather_matmul(link, x, w, axis, bool(return_gathered))
    sizes = _sizes(left, right) | {sharded: left.size(sharded) * link.size}
    y = _unfolded(link, y, [batch, leading, rows, columns], sizes, out)
    return (y, _unfolded(link, gathered[0], [batch, leading, rows, depth], sizes, left.labels)) if gathered else y


def _scatter(link: Link, left: _Operand, right: _Operand, out: str, scatter: str | None) -> Any:
    free = [label for label in right.labels + left.labels if (label in left.labels) != (label in right.labels)]
    if scatter is None and free:
        scatter = free[-1]
    if scatter not in free:
        raise link.refusal(f"the sum must be scattered along a label that only x or only w has, unlike {scatter!r}")
    left, right = (left, right) if scatter in left.labels else (right, left)
    if left.size(scatter) % link.size:
        raise link.refusal(f"{_named(scatter)} is {left.size(scatter)}, which {link.size} devices do not divide")
    batch, rows, depth, columns = _groups(left, right, out)
    leading, rows = _split(rows, scatter)
    x, w = _folded(link, left, [batch, leading, rows, depth]), _folded(link, right, [batch, [], depth, columns])
    sizes = _sizes(left, right) | {scatter: left.size(scatter) // link.size}
    return _unfolded(link, products.matmul_scatter(link, x, w), [batch, leading, rows, columns], sizes, out)
