"""The peers, and other ways into zellige, each in the fastest form that a user could give it.

Masks, layouts and padding are prepared beforehand, and are not timed. A peer that cannot take a cell raises.
"""

import contextlib
import dataclasses
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from zellige._cli.bench import engines
from zellige._cli.bench.cells import MASKS
from zellige._cli.bench.problem import Pattern, Problem, RefusedError
from zellige._cli.bench.timing import Contender

_SCHEDULE = "ZELLIGE_GPU_SCHEDULE"


def _free_bytes(device: str) -> int:
    if device != "cpu":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info()[0])
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(fields["MemAvailable"].split()[0]) * 1024
    with contextlib.suppress(OSError, ValueError):  # a container's limit
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def _require_room_for_scores(problem: Problem) -> None:
    """For peers that hold several copies of all scores. Running out of the host's memory would end the sweep."""
    shape = problem.shape
    needed = (6 if problem.is_backward else 4) * 4 * shape.batch * shape.heads * shape.q_len * shape.kv_len
    if needed > 0.8 * (free := _free_bytes(shape.device)):
        raise RefusedError(f"its scores would need about {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} are free")


def _with_schedule(problem: Problem, choice: str) -> Contender:
    """zellige with one more entry of its GPU schedule table switched on."""

    @contextlib.contextmanager
    def setting() -> Iterator[None]:
        before = os.environ.get(_SCHEDULE)
        os.environ[_SCHEDULE] = f"{before},{choice}" if before else choice
        try:
            yield
        finally:
            del os.environ[_SCHEDULE]
            if before is not None:
                os.environ[_SCHEDULE] = before

    with setting():
        return dataclasses.replace(problem.zellige(), setting=setting)


def _sdpa_drop_in(problem: Problem) -> Contender:
    from zellige.torch import scaled_dot_product_attention

    return _sdpa(problem, is_additive=False, attend=scaled_dot_product_attention)


def _flex_drop_in(problem: Problem) -> Contender:
    from zellige.torch.flex_attention import create_block_mask, flex_attention

    blocks = _block_mask(problem.pattern, create_block_mask)
    return problem.contender(
        functools.partial(flex_attention, score_mod=problem.score, block_mask=blocks, enable_gqa=True)
    )


@functools.lru_cache(len(MASKS))
def _additive(pattern: Pattern, dtype: Any) -> Any:
    """SDPA would turn a bool mask into this at every call."""
    return torch.zeros_like(pattern.dense, dtype=dtype).masked_fill_(~pattern.dense, -torch.inf)


def _sdpa(problem: Problem, backend: str | None = None, is_additive: bool = True, attend: Any = None) -> Contender:
    shape, pattern, first_key = problem.shape, problem.pattern, problem.pattern.first_key
    if backend == "MATH":
        _require_room_for_scores(problem)
    options: dict[str, Any] = {}
    if first_key is None and pattern.kind == "causal":
        options["is_causal"] = True
    elif first_key is None:
        options["attn_mask"] = _additive(pattern, problem.q.dtype) if is_additive else pattern.dense

    forms: dict[str, Any] = {}
    group = shape.group
    # On a CPU, the backward pass gives a thread no less than a key head.
    starves = shape.device == "cpu" and problem.is_backward and shape.batch * shape.kv_heads < torch.get_num_threads()
    # A group's queries become rows, which read the keys once.
    if shape.q_len == 1 and pattern.kind and not problem.is_backward:
        forms["to_q"] = lambda x: x.reshape(shape.batch, shape.kv_heads, group, -1)
        forms["from_q"] = lambda x: x.reshape(shape.batch, shape.heads, 1, -1)
        forms["to_kv"] = lambda x: x[:, :, first_key:]
    elif group > 1 and (starves or backend == "EFFICIENT_ATTENTION"):
        forms["to_kv"] = lambda x: x.repeat_interleave(group, 1)
        forms["from_kv"] = lambda x: x.unflatten(1, (-1, group)).double().sum(2)
    elif group > 1:
        options["enable_gqa"] = True

    def setting() -> contextlib.AbstractContextManager[Any]:
        choose = torch.nn.attention
        return choose.sdpa_kernel(getattr(choose.SDPBackend, backend)) if backend else contextlib.nullcontext()

    # The flash back ends take one head size only, and beat the others even with wider values.
    pads = backend == "FLASH_ATTENTION" or (backend is None and shape.device == "cpu")
    attend = functools.partial(attend or torch.nn.functional.scaled_dot_product_attention, **options)
    with setting():
        contender = problem.contender(attend, pads_values=pads, **forms)
    return dataclasses.replace(contender, setting=setting, compiles=shape.device != "cpu")


@functools.lru_cache(len(MASKS))
def _block_mask(pattern: Pattern, create: Callable[..., Any]) -> Any:
    if pattern.first_key == 0:
        return None
    batch, heads = pattern.dense.shape[:-2] or (None, None)
    return create(pattern.function, batch, heads, pattern.q_len, pattern.kv_len, device=pattern.device)


def _flex(problem: Problem, mode: str | None) -> Contender:
    import torch._functorch.config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = _block_mask(problem.pattern, create_block_mask)
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, mode=mode)
    attend = functools.partial(compiled, score_mod=problem.score, block_mask=blocks, enable_gqa=problem.shape.group > 1)
    # Or it refuses to run its backward pass twice on one graph.
    setting = functools.partial(torch._functorch.config.patch, donated_buffer=False)
    with setting():
        return dataclasses.replace(problem.contender(attend), setting=setting)


def _jax(problem: Problem, implementation: str | None, module: str = "jax.nn") -> Contender:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # it shares the GPU
    import jax

    attention = importlib.import_module(module).dot_product_attention
    shape, pattern, first_key = problem.shape, problem.pattern, problem.pattern.first_key
    if implementation == "xla":
        _require_room_for_scores(problem)
    options: dict[str, Any] = {"implementation": implementation, "scale": shape.qk_size**-0.5}
    mask = None
    if first_key is None and pattern.kind in ("causal", "window"):
        options["is_causal"] = True
        options["local_window_size"] = (pattern.window - 1, 0) if pattern.kind == "window" else None
    elif first_key is None:
        mask = jax.dlpack.from_dlpack(pattern.dense.contiguous()[(None,) * (4 - pattern.dense.ndim)])

    def to_jax(x: Any) -> Any:
        """It takes one head size only."""
        padded = torch.nn.functional.pad(x, (0, max(shape.qk_size, shape.v_size) - x.shape[3]))
        return jax.dlpack.from_dlpack(padded.transpose(1, 2).contiguous())

    def to_torch(x: Any, size: int) -> Any:
        return torch.from_dlpack(x).transpose(1, 2)[..., :size]

    @jax.jit  # type: ignore[untyped-decorator]
    def attend(q: Any, k: Any, v: Any, mask: Any) -> Any:
        with jax.default_matmul_precision("highest" if shape.dtype == "float32" else "default"):
            return attention(q, k, v, mask=mask, **options)

    q, k, v = to_jax(problem.q), to_jax(problem.k[:, :, first_key:]), to_jax(problem.v[:, :, first_key:])
    if not problem.is_backward:
        forward = functools.partial(attend, q, k, v, mask)
        return Contender(forward, lambda: [to_torch(forward(), shape.v_size)], jax.block_until_ready)

    def both_passes(q: Any, k: Any, v: Any, mask: Any, d_out: Any) -> Any:
        out, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, mask), q, k, v)
        return *pullback(d_out), out

    if problem.direction == "both":
        backward = functools.partial(jax.jit(both_passes), q, k, v, mask)
    else:
        _, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, mask), q, k, v)
        backward = functools.partial(jax.jit(lambda pullback, d_out: pullback(d_out)), pullback)
    sizes, d_out = (shape.qk_size, shape.qk_size, shape.v_size), to_jax(problem.d_out)
    return Contender(
        lambda: backward(d_out),
        lambda: list(map(to_torch, backward(to_jax(problem.probe)), sizes)),
        jax.block_until_ready,
    )


def _flash(problem: Problem, module: str) -> Contender:
    """FlashAttention 3 or 4, which take `[B, S, H, D]`, and packed documents as sequences of their own."""
    library = importlib.import_module(module)
    shape, pattern, first_key = problem.shape, problem.pattern, problem.pattern.first_key
    function, options = library.flash_attn_func, dict[str, Any](causal=first_key is None)
    is_packed = first_key is None and pattern.kind == "documents"
    if first_key is None and pattern.kind in ("modulo", None):
        raise RefusedError("it takes no mask written in Python")
    if first_key is None and pattern.kind == "window":
        options["window_size"] = (pattern.window - 1, 0)
    if is_packed:
        ends = [b * shape.kv_len + end for b in range(shape.batch) for end in pattern.document_ends]
        starts = torch.tensor([0, *ends], dtype=torch.int32, device=shape.device)
        longest = int(starts.diff().max())
        function = library.flash_attn_varlen_func
        options |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}

    def attend(q: Any, k: Any, v: Any) -> Any:
        result = function(q, k, v, **options)
        return result[0] if isinstance(result, tuple) else result  # some versions add the log-sum-exp

    def there(x: Any) -> Any:
        x = x.transpose(1, 2).contiguous()
        return x.flatten(0, 1) if is_packed else x

    def back(x: Any) -> Any:
        return (x.unflatten(0, (shape.batch, -1)) if is_packed else x).transpose(1, 2)

    return problem.contender(attend, there, lambda x: there(x[:, :, first_key:]), back, back)


def prepare(name: str, problem: Problem, flex_mode: str | None) -> Contender:
    if name.startswith("zellige+"):
        return _with_schedule(problem, name.removeprefix("zellige+"))
    makers: dict[str, Callable[[], Contender]] = {
        "zellige-sdpa": lambda: _sdpa_drop_in(problem),
        "zellige-jax": lambda: _jax(problem, None, "zellige.jax"),
        "zellige-flex": lambda: _flex_drop_in(problem),
        "sdpa": lambda: _sdpa(problem),
        "sdpa-bool": lambda: _sdpa(problem, is_additive=False),
        "cudnn": lambda: _sdpa(problem, "CUDNN_ATTENTION"),
        "sdpa-flash": lambda: _sdpa(problem, "FLASH_ATTENTION"),
        "sdpa-efficient": lambda: _sdpa(problem, "EFFICIENT_ATTENTION"),
        "sdpa-math": lambda: _sdpa(problem, "MATH"),
        "flex": lambda: _flex(problem, flex_mode),
        "jax": lambda: _jax(problem, "xla"),
        "jax-cudnn": lambda: _jax(problem, "cudnn"),
        "onnxruntime": lambda: engines.onnx_runtime(problem),
        "openvino": lambda: engines.open_vino(problem),
        "flash3": lambda: _flash(problem, "flash_attn_interface"),
        "flash4": lambda: _flash(problem, "flash_attn.cute"),
    }
    return makers[name]()
