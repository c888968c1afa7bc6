"""Continuous batching. A step's sequences lie end to end with no mask, as they do for FlashAttention.

A layer updates the cache itself, and passes attention a copy of each sequence's keys and values. If all sequences
decode, it may instead pass the new token's, with the cache and its page table.
"""

import copy
import functools
import inspect
from typing import Any

import torch
from transformers.generation import continuous_batching

import zellige as zl
from zellige.transformers._restarts import OP

# What a step passes besides its lengths.
KEYWORDS = frozenset((
    "block_table", "k_cache", "logits_indices", "logits_processor_args", "read_index", "v_cache", "write_index",
))  # fmt: skip
PROBE = "zellige_probe"

_LARGEST_PAGE = 256


def is_step(keywords: dict[str, Any]) -> bool:
    return "write_index" in keywords


def attend(layer: Any, q: Any, k: Any, v: Any, rows: Any, keys: Any, step: dict[str, Any], **options: Any) -> Any:
    """From `[1, H, T, D]` to `[1, T, Hq, Dv]`. `rows` and `keys` are the running sums of the sequences' lengths."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    kind = _kind_of(layer)
    longest = step["max_length_k"]
    if isinstance(keys, dict):  # the layer shares another's cache
        keys, longest = keys[kind], longest[kind]
    rows, keys = rows.int(), keys.int()
    count = rows.new_full((1,), rows.shape[0] - 1)
    if step.get("block_table") is None:
        table = keys[:-1, None] + torch.arange(longest, dtype=torch.int32, device=keys.device)
        cache, tables = (k[:, None], v[:, None]), (keys.diff(), table, rows, count)  # each token is a page
    else:
        tables = keys.diff(), step["block_table"], rows, count
        cache = zl.append_kv(k, v, (step["k_cache"], step["v_cache"]), *tables)
    window = layer.config.sliding_window if kind == "sliding_attention" else None
    return zl.paged_attention(q, cache, *tables, sliding_window=window, **options)[None]


def refuse(layer: Any, **keywords: Any) -> None:
    """Any of these that is given."""
    for name, value in keywords.items():
        if value is not None:
            raise ValueError(
                f"{OP} {type(layer).__name__} passes `{name}`, which zellige cannot apply in continuous batching; "
                "use generate"
            )


def _kind_of(layer: Any) -> str:
    """As the cache sees it. Not every layer with a window passes it on."""
    if not hasattr(layer, "config"):
        return "full_attention"
    if (kinds := getattr(layer.config, "layer_types", None)) is not None:
        return str(kinds[layer.layer_idx])
    return "full_attention" if getattr(layer.config, "sliding_window", None) is None else "sliding_attention"


class _Probe:
    """A cache that learns whether each layer attends once, over just what it caches. Some change or share that."""

    def __init__(self) -> None:
        self.cached: list[Any] = []
        self.attended: list[Any] = []

    def update(self, keys: Any, values: Any, layer_idx: int, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        self.cached += keys, values
        return keys, values

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0


def _attends_over_its_cache(model: Any) -> bool:
    probe, zero = _Probe(), torch.zeros((1, 1), dtype=torch.long, device=model.device)
    with torch.no_grad():
        model(input_ids=zero, position_ids=zero, cache=probe, **{PROBE: probe.attended})
    return bool(probe.cached) and list(map(id, probe.cached)) == list(map(id, probe.attended))


def _allow_page_tables(manager: Any, asked: Any, hints: Any) -> None:
    """transformers keeps them for FlashAttention. A compiler would copy the cache, whose views overlap, to write it."""
    resolved, config = manager.continuous_batching_config, manager.model.config.get_text_config()
    if resolved.page_size > _LARGEST_PAGE or resolved.decode_compile_config or resolved.varlen_compile_config:
        return
    if set(continuous_batching.cache.group_layers_by_attn_type(config)) != {"full_attention"}:
        return
    if _attends_over_its_cache(manager.model):
        asked = copy.deepcopy(asked)
        continuous_batching.initialization.resolve_using_hints(asked, hints)
        continuous_batching.initialization.resolve_without_hints(asked)
        resolved.max_blocks_per_request = asked.max_blocks_per_request


def admit() -> None:
    """transformers has a fixed list of implementations for it. Only models that ask for zellige are affected."""
    if not hasattr(continuous_batching.cache, "hook_cached_tensor_meta"):
        return  # in such a release, attention itself updates the cache
    kind: Any = continuous_batching.ContinuousBatchingManager
    switch, start = kind.switch_to_cb_friendly_attn, kind.__init__

    @functools.wraps(switch)
    def keep_zellige(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != "zellige":
            switch(manager, model, *args, **kwargs)

    @functools.wraps(start)
    def start_with_page_tables(manager: Any, *args: Any, **kwargs: Any) -> None:
        start(manager, *args, **kwargs)
        if manager.model.config._attn_implementation == "zellige":
            given = inspect.signature(start).bind(manager, *args, **kwargs).arguments
            _allow_page_tables(manager, given["continuous_batching_config"], given.get("workload_hints"))

    kind.switch_to_cb_friendly_attn, kind.__init__ = keep_zellige, start_with_page_tables
