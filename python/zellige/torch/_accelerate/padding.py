"""Lets a text encoder of transformers skip the padding after its texts, by running texts of like length together."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

from zellige.torch._accelerate import patterns, routes

TOKENS_FOR_A_CALL = 64  # about what one more call of a model costs
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_RESULTS = {"last_hidden_state", "pooler_output"}

_ignores_padding: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def may_be_an_encoder(module: Any) -> bool:
    config = vars(module).get("config")
    if getattr(module, "main_input_name", None) != "input_ids" or id(getattr(module, "base_model", None)) != id(module):
        return False
    if any(getattr(config, name, False) for name in ("is_decoder", "is_encoder_decoder", "is_causal")):
        return False
    is_causal = any(getattr(part, "is_causal", False) is True for part in module.modules())
    return not is_causal and list(inspect.signature(module.forward).parameters)[:2] == list(_PER_TOKEN[:2])


def _groups(lengths: list[int]) -> list[list[int]]:
    """The rows, from the longest on. A group ends once its padding costs more than a call."""
    groups: list[list[int]] = []
    waste = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        waste += lengths[groups[-1][0]] - lengths[row] if groups else 0
        if not groups or waste > TOKENS_FOR_A_CALL:
            groups.append([])
            waste = 0
        groups[-1].append(row)
    return groups


def _lengths(model: Any, inputs: dict[str, Any]) -> list[int] | None:
    """Up to the last token that matters. One that is masked but is no padding, as in ColBERT's queries, still does."""
    ids, mask, pad = inputs.get("input_ids"), inputs.get("attention_mask"), getattr(model.config, "pad_token_id", None)
    if ids is None or mask is None or type(pad) is not int:
        return None
    for name, value in inputs.items():
        if name in _PER_TOKEN and value is not None:
            if type(value) is not torch.Tensor or not value.is_cpu or value.ndim != 2 or not value.numel():
                return None
            if value.shape != ids.shape and (name != "position_ids" or value.shape != (1, ids.shape[1])):
                return None
        elif value is not None and value is not (name == "return_dict"):
            return None
    if not mask.any(1).all():
        return None
    return (((mask != 0) | (ids != pad)) * torch.arange(1, ids.shape[1] + 1)).amax(1).tolist()  # type: ignore[no-any-return]


def _is_independent_of_length(model: Any, stock: Callable[..., Any]) -> bool:
    """Some kinds of attention and of rotary embedding change with the length, and a convolution reads the padding."""
    if getattr(model.config, "_attn_implementation", None) != "sdpa":
        return False
    if any(word in str(getattr(model.config, "rope_parameters", "")) for word in ("dynamic", "longrope")):
        return False
    if model not in _ignores_padding:
        pad = model.config.pad_token_id
        ids = torch.tensor([[(pad + 1 + 7 * n) % model.config.vocab_size for n in range(5)] + [pad] * 11])
        mask = (torch.arange(16) < 5)[None].long()
        padded, cut = stock(model, ids, mask), stock(model, ids[:, :5], mask[:, :5])
        is_same = isinstance(cut, dict) and "last_hidden_state" in cut and cut.keys() <= _RESULTS
        is_same = is_same and padded["last_hidden_state"].shape[:2] == ids.shape
        for name, short in cut.items() if is_same else ():
            long = padded[name][:, :5] if name == "last_hidden_state" else padded[name]
            bound = short.abs().max() * (1e-4 if short.dtype is torch.float32 else 2e-2)
            is_same = is_same and long.shape == short.shape and bool((long - short).abs().max() <= bound)
        _ignores_padding[model] = is_same
    return _ignores_padding[model]


def _in_groups(run: Callable[..., Any], inputs: dict[str, Any], lengths: list[int], groups: list[list[int]]) -> Any:
    count, width = inputs["input_ids"].shape
    merged: dict[str, Any] = {}
    for rows in groups:
        length = lengths[rows[0]]
        part = {
            name: x.expand(count, width)[rows, :length] if isinstance(x, torch.Tensor) else x
            for name, x in inputs.items()
        }
        results = run(**part)
        for name, x in results.items():
            if name not in merged:
                shape = (count, width, *x.shape[2:]) if name == "last_hidden_state" else (count, *x.shape[1:])
                merged[name] = x.new_zeros(shape)
            merged[name][rows, : x.shape[1]] = x
    for row, length in enumerate(lengths):  # so that a text's result does not depend on the texts beside it
        merged["last_hidden_state"][row, length:] = 0
    return type(results)(**merged)


def skipping_padding(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        # A loss may read the results at the padding, as that of question answering does.
        if routes.is_plain_call() and not self.training and not torch.is_grad_enabled() and len(arguments) <= 2:
            inputs = dict(zip(_PER_TOKEN, arguments, strict=False), **options)
            lengths = _lengths(self, inputs) if len(inputs) == len(arguments) + len(options) else None
            if lengths and inputs["input_ids"].numel() - sum(lengths) > 2 * TOKENS_FOR_A_CALL:
                is_watched = any(patterns.is_watched(part) for part in self.modules() if part is not self)
                if not is_watched and _is_independent_of_length(self, stock):
                    return _in_groups(functools.partial(stock, self), inputs, lengths, _groups(lengths))
        return stock(self, *arguments, **options)

    return forward
