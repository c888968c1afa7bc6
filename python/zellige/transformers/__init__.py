"""Importing this lets models of Hugging Face's transformers take `attn_implementation="zellige"`."""

import transformers as _transformers

from zellige import _versions

__all__: list[str] = []


def _register() -> None:
    _versions.require("transformers")
    from zellige.transformers import _attend, _batching, _masks, _models, _restarts

    _transformers.AttentionInterface.register("zellige", _attend.attend)
    _transformers.AttentionMaskInterface.register("zellige", _masks.make_mask)
    _models.check_each_model()
    _restarts.note_positions()
    _batching.admit()


_register()
