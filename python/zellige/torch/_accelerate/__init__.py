"""Routes a model's layers through zellige. Each layer that gains becomes an instance of a subclass of its own class."""

import collections
import copy
import copyreg
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import functional

from zellige.torch._accelerate import padding, patterns, rebinding, routes, speed

M = TypeVar("M", bound=torch.nn.Module)

_LINEAR, _LINEAR_FORWARD = functional.linear, torch.nn.Linear.forward


def accelerate(model: M, *, skip_padding: bool = True) -> M:
    """Runs the model's attention, linear layers and norms through zellige on a CPU. It changes `model`, and returns it.

    A layer is recognised by what its code computes. Parameters, hooks and `state_dict` stay as they are, and a call
    that zellige cannot take or would not speed up is still PyTorch's. `acceleration_report` says what changed.

    With `skip_padding`, a text encoder of transformers that runs under `torch.no_grad()` skips the padding tokens after
    its texts, and its hidden states there are zeros.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"[accelerate] takes a torch.nn.Module, not a {type(model).__name__}")
    for module in model.modules():
        if not _is_accelerated(module) and not _obstacle(module):
            module.__class__ = _class_for(module, skip_padding)
    return model


def acceleration_report(model: Any) -> str:
    """Which of the model's layers `accelerate` changed, and which it left, and why."""
    changed: collections.Counter[tuple[str, str]] = collections.Counter()
    left: collections.Counter[tuple[str, str]] = collections.Counter()
    for module in model.modules():
        name = type(module).__name__
        if _is_accelerated(module):
            changed[name, ", ".join(sorted(module._zellige_routes))] += 1
        elif hasattr(_class_for(module), "_zellige_routes"):
            left[name, _obstacle(module) or "`accelerate` has not been called since it was added"] += 1
        elif next(module.children(), None) is None:
            left[name, "its code is not one that zellige has a kernel for"] += 1

    lines = []
    for title, counts in (("Changed", changed), ("Left", left)):
        lines += [f"{title}:", *(f"  {count} x {name}: {text}" for (name, text), count in counts.items())] * bool(
            counts
        )
    return "\n".join([*lines, *_notes(model)])


def _notes(model: torch.nn.Module) -> list[str]:
    notes = []
    for device, dtype in sorted({(x.device.type, x.dtype) for x in model.parameters()}, key=str):
        if device != "cpu" or dtype not in routes.DTYPES:
            notes.append(f"PyTorch keeps all work in {dtype} on {device}.")
            continue
        for work in ("linear", "attention"):
            if speed.pytorch_wins(work, dtype):
                notes.append(f"PyTorch keeps {work} calls of many rows in {dtype}, since it is faster on this machine.")
    if any(getattr(module, "use_nested_tensor", False) for module in model.modules()):
        notes.append("PyTorch keeps an nn.TransformerEncoder's inference with a padding mask, and skips the padding.")
    configs = (vars(module).get("config") for module in model.modules())
    if any(getattr(config, "_attn_implementation", None) == "eager" for config in configs):
        notes.append('PyTorch keeps the attention of the parts whose attn_implementation is "eager"; use "sdpa".')
    return notes


def _is_accelerated(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "_zellige_routes")


def _obstacle(module: torch.nn.Module) -> str | None:
    if "forward" in vars(module):
        return "its `forward` has been replaced"
    if torch.nn.utils.parametrize.is_parametrized(module) or hasattr(module, "cls_to_become"):
        return "PyTorch manages its class, since it is lazy or has a parametrization"
    special = ("__reduce__", "__reduce_ex__", "__deepcopy__", "__init_subclass__")
    harmless = ("builtins", "typing", "transformers.modeling_utils")
    own = [kind for kind in type(module).__mro__ if kind.__module__ not in harmless]
    if any(name in vars(kind) for kind in own for name in special) or isinstance(module, torch.jit.ScriptModule):
        return "its class has its own way of being copied or extended"
    return None


def _linear_forward(stock: Any) -> Callable[..., Any]:
    """Unlike the others, torch.compile follows it."""
    original = stock.forward

    def forward(self: Any, input: Any) -> Any:
        if stock.forward is original and functional.linear is _LINEAR:
            return routes.linear(input, self.weight, self.bias)
        return stock.forward(self, input)

    return forward


def _override(stock: Any, name: str, faster: Callable[..., Any]) -> Callable[..., Any]:
    """The stock class's method still serves torch.compile, and every call once someone has replaced it."""
    original = getattr(stock, name)

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        current = getattr(stock, name)
        if torch.compiler.is_compiling() or current is not original or not _may_be_routed(arguments):
            return current(self, *arguments, **options)
        return faster(self, *arguments, **options)

    return method


def _with_pattern(original: Any, pattern: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        result = pattern(self, arguments[0]) if len(arguments) == 1 and not options else None
        return original(self, *arguments, **options) if result is None else result

    return forward


def _dense_in_inference(attend: Callable[..., Any]) -> Callable[..., Any]:
    """As the result of nn.MultiheadAttention's fused path is, on which callers use `view`."""

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        out, weights = attend(self, *arguments, **options)
        return out.contiguous() if self.batch_first and not self.training and not out.requires_grad else out, weights

    return forward


def _may_be_routed(arguments: tuple[Any, ...]) -> bool:
    """Other calls keep PyTorch's fused paths, which nested tensors need."""
    first = arguments[0] if arguments else None
    return not isinstance(first, torch.Tensor) or (first.is_cpu and not first.is_nested)


def _class_for(module: Any, skip_padding: bool = False) -> type:
    skips_padding = skip_padding and padding.may_be_an_encoder(module)
    return _faster_class(module.__class__, patterns.pattern_of(module), skips_padding)


@functools.cache
def _faster_class(stock: Any, pattern: patterns.Norm | patterns.GatedLayer | None, skips_padding: bool) -> type:
    """`stock` itself if nothing in it would gain."""
    if issubclass(stock, torch.nn.TransformerEncoder):
        return stock  # type: ignore[no-any-return]  # its fused path skips the padding, and gives zeros there
    methods: dict[str, Any] = {}
    reached: set[str] = set()
    is_linear = stock.forward is _LINEAR_FORWARD
    if pattern:
        methods["forward"], reached = _with_pattern(stock.forward, pattern), {pattern.name}
    for name, method in _methods_of_forward(stock).items():
        if name not in methods and (found := rebinding.rebound(method, 0)):
            methods[name] = found.value
            reached |= found.routes
    if stock.forward is torch.nn.MultiheadAttention.forward and "forward" in methods:
        methods["forward"] = _dense_in_inference(methods["forward"])
    if skips_padding:
        methods["forward"] = padding.skipping_padding(methods.get("forward", stock.forward))
        reached.add("skips padding where it can")
    methods = {name: _override(stock, name, method) for name, method in methods.items()}
    if is_linear:
        methods["forward"] = _linear_forward(stock)
    if not methods:
        return stock  # type: ignore[no-any-return]

    def reduce(self: Any, protocol: int) -> Any:
        """A pickle holds the stock class, so it loads with any zellige, or none."""
        return copyreg._reconstructor, (stock, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return other

    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    copying = {"__reduce_ex__": reduce, "__deepcopy__": deep_copy}
    return type(stock)(stock.__name__, (stock,), methods | names | copying | {"_zellige_routes": frozenset(reached)})  # type: ignore[no-any-return]


def _methods_of_forward(kind: type) -> dict[str, types.FunctionType]:
    """`forward`, and the methods of its own that it mentions, and so on."""
    found, names = {}, ["forward"]
    for name in names:
        method = inspect.getattr_static(kind, name, None)
        if isinstance(method, types.FunctionType) and name not in found:
            found[name] = method
            mentioned = getattr(inspect.unwrap(method), "__code__", method.__code__).co_names
            names += [other for other in mentioned if not hasattr(torch.nn.Module, other)]
    return found
