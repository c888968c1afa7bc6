"""A model asks once a step for each kind of mask, and hands it to every layer. So that is where masks are planned."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

import zellige as zl
from zellige import _arrays
from zellige.torch import _program
from zellige.transformers import _restarts
from zellige.transformers._restarts import OP

# Their layers take any mask for a bool one, so the eager implementation's float mask shows just what it should hide.
_NEGATE_THEIR_MASK = ("nemotron_asr_streaming_encoder",)


class PlannedMask(torch.Tensor):  # type: ignore[misc]
    """A plan that passes for the eager implementation's `[B, 1, Sq, Sk]` float mask.

    `generate` and some models compute with the mask. Only then is it made dense.
    """

    zellige_plan: zl.Plan | None  # None if every key is visible
    make_dense: Callable[[], torch.Tensor]
    zellige_step: _restarts.Step | None = None
    packed: Any = None  # the packed sequences that a layer last gave, and the plan with them

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def of(shape: Any, dtype: Any, device: Any, plan: zl.Plan | None, make_dense: Callable[[], Any]) -> Any:
        mask = torch.Tensor._make_wrapper_subclass(PlannedMask, shape, dtype=dtype, device=device)
        mask.zellige_plan, mask.make_dense = plan, make_dense
        return mask

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        """Whoever has seen this may have changed it, so from then on it counts in place of the plan."""
        return self.make_dense().contiguous()

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda mask: mask.dense, (args, kwargs or {}))
        return function(*args, **kwargs)

    # With these two, torch.compile takes one as an argument.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["dense"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], context: None, shape: Any, strides: Any) -> Any:
        dense = inner["dense"]
        mask = PlannedMask.of(shape, dense.dtype, dense.device, None, lambda: dense)
        mask.dense = dense
        return mask


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    **options: Any,
) -> Any:
    if isinstance(q_offset, torch.Tensor):
        q_offset = q_offset.reshape(()).clone()  # a static cache advances it in place, during the step
    sizes = batch_size, q_length, kv_length, q_offset, kv_offset
    step, positions = _restarts.begin_step(sizes, attention_mask is not None, bool(options.get("allow_is_causal_skip")))
    if step is not None and positions is not None:
        has_chunks = options.get("local_size", 0) == getattr(options.get("config"), "attention_chunk_size", None)
        mask_function = _restarts.confined(mask_function, positions, step.is_packed, batch_size, has_chunks)
    if getattr(options.get("config"), "model_type", None) in _NEGATE_THEIR_MASK:
        return masking_utils.sdpa_mask(
            *sizes, mask_function, attention_mask, **options | {"allow_is_causal_skip": False}
        )
    make_dense = functools.partial(masking_utils.eager_mask, *sizes, mask_function, attention_mask, **options)
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if options.get("allow_is_bidirectional_skip") and masking_utils._ignore_bidirectional_mask_sdpa(
        padding, kv_length, options.get("local_size")
    ):
        return None  # as the eager implementation does
    # On a GPU, asking would wait for it.
    if padding is not None and padding.is_cpu and not _arrays.is_traced_by_torch() and padding.all():
        padding = None

    @_program.InPyTorch
    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        allowed = mask_function(b, 0, i + q_offset, j + kv_offset)
        return allowed if padding is None else allowed & padding[b, j + kv_offset]

    if torch.compiler.is_compiling():
        dense = make_dense()  # the compiler drops it, unless the model computes with it
        if step is not None and step.is_faulty is not False:
            dense = torch.where(step.is_faulty, torch.nan, dense)
        dense.zellige_plan = zl.plan(visible, q_length, kv_length, batch_size)
        dense.zellige_step = step
        return dense

    is_plain = mask_function is masking_utils.causal_mask_function and padding is None and isinstance(q_offset, int)
    if is_plain and q_offset - kv_offset >= kv_length - 1:
        plan = None
    else:
        plan = zl.plan(zl.masks.causal(q_offset - kv_offset) if is_plain else visible, q_length, kv_length, batch_size)
    dtype, device = options.get("dtype", torch.float32), options.get("device", "cpu")
    if plan is not None and options.get("use_vmap"):  # torch.vmap fails inside __torch_dispatch__
        make_dense = functools.partial(_dense_from, plan, dtype, device)
    mask = PlannedMask.of((batch_size, 1, q_length, kv_length), dtype, device, plan, make_dense)
    mask.zellige_step = step
    return mask


def _dense_from(plan: zl.Plan, dtype: Any, device: Any) -> torch.Tensor:
    visible = torch.from_numpy(plan.to_dense()).to(device)
    return torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=device).masked_fill_(visible, 0)


def holds_plan(mask: Any, pairs: tuple[int, ...]) -> bool:
    if not torch.compiler.is_compiling():
        is_current = type(mask) is PlannedMask and "dense" not in vars(mask)
    elif is_current := not isinstance(mask, PlannedMask) and hasattr(mask, "zellige_plan"):
        comptime(_refuse_changed_mask)
    return is_current and mask.shape == (pairs[0], 1, *pairs[2:])


def _refuse_changed_mask(frame: Any) -> None:
    if frame.get_local("mask").as_fake()._version:
        raise ValueError(f"{OP} under torch.compile, a mask must not be changed in place; change a clone of it")
