"""Looks a model over when it is built. transformers accepts a registered name whatever the model's layers run."""

import functools
import inspect
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from zellige.transformers._restarts import OP

_LARGEST_HEAD = 512

# A layer hands on all the keywords that its model was called with. These do their work before attention, or after it.
_IDLE = frozenset((
    "cache", "cache_position", "labels", "length", "logits_to_keep", "max_length_k", "max_length_q",
    "num_items_in_batch", "offset_mapping", "past_key_values", "return_dict", "shift_labels",
    "special_tokens_mask", "token_type_ids", "use_cache",
))  # fmt: skip

# In a configuration's names for its layers, these tell of tokens that are mixed outside attention.
_MIXING = "compressed", "conv", "hybrid", "linear", "mamba", "recurrent"

# For each class of layer, the inputs of the models that it was built into.
_inputs_above: dict[type, set[str]] = {}


def is_idle(layer: Any, keyword: str, value: Any) -> bool:
    """Whether attention may pass over a keyword that it does not apply."""
    if value is None or keyword in _IDLE or keyword.startswith("output_"):
        return True
    return bool(_is_handed_on(type(layer), keyword, isinstance(value, (bool, int, float, str))))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_handed_on(layer: Any, keyword: str, is_setting: bool) -> bool:
    """A model's own input, or a caller's setting that neither the layer nor any implementation knows."""
    if layer not in _inputs_above:
        return False
    eager = getattr(sys.modules.get(layer.__module__), "eager_attention_forward", None)
    if any(keyword in _parameters(function) for function in (eager, *AttentionInterface().values()) if function):
        return False
    return keyword in _inputs_above[layer] or (is_setting and keyword not in _words(layer))


def mixing_layers(layer: Any) -> str | None:
    """The kind of layer in this one's model that would not keep sequences apart by their positions."""
    config = getattr(layer, "config", None)
    for kind in getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ():
        if any(word in kind for word in _MIXING):
            return str(kind)
    return None


def ignores_positions(layer: Any) -> bool:
    """A decoder that takes no `position_ids` only hands on the caller's. An encoder may make its own, for an image."""
    return bool(getattr(layer, "is_causal", False)) and not _takes_positions(type(layer))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_positions(layer: Any) -> bool:
    return layer not in _inputs_above or "position_ids" in _inputs_above[layer]


@functools.cache
def _parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def check_each_model() -> None:
    """Only models that ask for zellige are affected."""
    choose, finish, switch = (
        PreTrainedModel.get_correct_attn_implementation,
        PreTrainedModel.post_init,
        PreTrainedModel.set_attn_implementation,
    )

    @functools.wraps(choose)
    def before_layers(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (name := choose(model, *args, **kwargs)) == "zellige":
            _allow_own_layers(type(model))
        return name

    @functools.wraps(finish)
    def after_layers(model: Any, *args: Any, **kwargs: Any) -> None:
        finish(model, *args, **kwargs)
        if next(_asking(model), None) is not None and not _is_part_of_another(model):
            _check(model)

    @functools.wraps(switch)
    def set_attn_implementation(model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        before = [(config, config._attn_implementation) for config in _configs(model)]
        switch(model, attn_implementation, *args, **kwargs)
        try:
            if _names_zellige(attn_implementation):
                _check(model)
        except ValueError:
            for config, name in before:
                config._attn_implementation_internal = name
            raise

    PreTrainedModel.get_correct_attn_implementation = before_layers
    PreTrainedModel.post_init = after_layers
    PreTrainedModel.set_attn_implementation = set_attn_implementation


def _check(model: Any) -> None:
    name, modules = type(model).__name__, list(_asking(model))
    layers = [x for x in modules if _calls_interface(type(x))]
    if not layers:
        raise ValueError(
            f"{OP} {name} cannot use zellige: it has no layer that would ask transformers' AttentionInterface for it; "
            "leave attn_implementation out"
        )
    for layer in layers:
        if isinstance(size := getattr(layer, "head_dim", None), int) and size > _LARGEST_HEAD:
            raise ValueError(f'{OP} {name} has heads of size {size}, but the limit is {_LARGEST_HEAD}; use "sdpa"')
        if getattr(layer, "indexer", None) is not None and "block_indices" in _words(layer.__class__):
            raise ValueError(f'{OP} {name} passes `block_indices`, which is not supported; use "sdpa"')
    if own := sorted({type(x).__name__ for x in modules if _attends_by_itself(type(x))}):
        warnings.warn(f"{OP} in {name}, these layers keep their own attention: {', '.join(own)}", stacklevel=3)
    inputs = [_parameters(type(x).forward) for x in model.modules() if isinstance(x, PreTrainedModel)]
    for kind in {type(layer) for layer in layers}:
        _inputs_above.setdefault(kind, set()).update(*inputs)


def _names_zellige(choice: Any) -> bool:
    return any(map(_names_zellige, choice.values())) if isinstance(choice, dict) else choice == "zellige"


def _asking(module: Any, implementation: Any = None) -> Iterator[Any]:
    """The modules whose configuration, or else the nearest one above them, asks for zellige."""
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", implementation)
    if implementation == "zellige":
        yield module
    for child in module.children():
        yield from _asking(child, implementation)


def _configs(model: Any) -> list[Any]:
    configs = [x.config for x in model.modules() if isinstance(x, PreTrainedModel)]
    for config in configs:
        configs += [part for name in config.sub_configs if (part := getattr(config, name, None)) is not None]
    return configs


def _is_part_of_another(model: Any) -> bool:
    """A part, such as a convolutional backbone, need not have attention. It is built inside the whole's `__init__`."""
    frame = inspect.currentframe()
    while frame is not None:
        whole = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(whole, PreTrainedModel) and whole is not model:
            return True
        frame = frame.f_back
    return False


def _allow_own_layers(model: type) -> None:
    """Some models look up a layer's class by the implementation's name, and would fail with a bare KeyError."""
    for base in model.__mro__:
        for name, table in list(getattr(sys.modules.get(base.__module__), "__dict__", {}).items()):
            if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault("zellige", table["eager"])


def _calls_interface(layer: type) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _words(layer)


def _attends_by_itself(layer: type) -> bool:
    has_softmax = not _words(layer).isdisjoint(("softmax", "scaled_dot_product_attention"))
    return "Attention" in layer.__name__ and has_softmax and not _calls_interface(layer)


@functools.cache
def _words(layer: Any) -> frozenset[str]:
    """The names and keywords in a class's methods, and in the functions that they call by a global name."""
    bases = [base for base in layer.__mro__ if base not in PreTrainedModel.__mro__ and base is not torch.nn.Module]
    pending: list[Any] = [member for base in bases for member in vars(base).values()]
    words: set[str] = set()
    seen = set()
    while pending:
        function = pending.pop()
        function = inspect.unwrap(function) if inspect.isfunction(function) else getattr(function, "__func__", None)
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        for word in _words_in(function.__code__):
            found = function.__globals__.get(word)
            words.add("ALL_ATTENTION_FUNCTIONS" if isinstance(found, AttentionInterface) else word)
            if inspect.isfunction(found):
                pending.append(found)
    return frozenset(words)


def _words_in(item: Any) -> Iterator[str]:
    if isinstance(item, types.CodeType):
        yield from _words_in((item.co_names, item.co_consts))
    elif isinstance(item, tuple):
        for each in item:
            yield from _words_in(each)
    elif isinstance(item, str) and item.isidentifier():
        yield item
