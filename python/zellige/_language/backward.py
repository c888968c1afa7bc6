"""A kernel's backward pass: any function of arrays, and usually another kernel."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any


def gradients(
    name: str,
    parameters: Sequence[str],
    function: Callable[..., Any] | None,
    options: dict[str, Any],
    arguments: Sequence[Any],
    results: Sequence[Any],
    cotangents: Sequence[Any],
) -> list[Any]:
    """One for each argument, or None."""
    if function is None:
        raise NotImplementedError(
            f"[{name}] it is being differentiated, but has no backward pass; give it one with `@{name}.backward`. If "
            "you need no gradient, detach its arguments, or use torch.no_grad() or jax.lax.stop_gradient"
        )
    given = {f"cotangent {number}": each for number, each in enumerate(cotangents) if each is not None}
    values = [*arguments, *results, *given.values()]
    signature = inspect.signature(function)
    named = {each.name for each in signature.parameters.values() if each.kind is each.KEYWORD_ONLY}
    shared = {key: value for key, value in options.items() if key in named}
    try:
        signature.bind(*values, **shared)
    except TypeError as error:
        names = ", ".join([*parameters, *(f"result {number}" for number in range(len(results))), *given])
        raise TypeError(f"[{name}] its backward pass must take ({names}), but takes {signature}: {error}") from None

    returned = function(*values, **shared)
    found = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(found) > len(arguments):
        raise ValueError(
            f"[{name}] its backward pass returned {len(found)} gradients, but may return only those of "
            f"({', '.join(parameters)})"
        )
    return found + [None] * (len(arguments) - len(found))
