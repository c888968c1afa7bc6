"""Matrix products and row norms."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from zellige import _arrays, _core, _ops
from zellige._ops import Type
from zellige._ops.storage import stored_as

ArrayT = TypeVar("ArrayT")

_FLOAT32 = _core.DType.float32
DTYPES = (_FLOAT32, _core.DType.bfloat16, _core.DType.float16)


@_ops.entry
def matmul(a: ArrayT, b: ArrayT, acc: ArrayT | None = None, out_dtype: Any = None) -> ArrayT:
    """`a @ b + acc`, summed in float32 and rounded once.

    Args:
        a: `[..., M, K]` or `[K]`, in float32, bfloat16 or float16, with any strides.
        b: `[..., K, N]` or `[K]`. The leading axes broadcast, as in NumPy.
        acc: Broadcasts to the product's shape.
        out_dtype: By default the dtype that the arrays share, or else float32.
    """
    dtype = None if out_dtype is None else _arrays.dtype_named(out_dtype, "[matmul] out_dtype")
    result: ArrayT = _ops.call(matmul_op(dtype), a, b, acc)[0]
    return result


@_ops.entry
def layer_norm(x: ArrayT, weight: ArrayT | None = None, bias: ArrayT | None = None, eps: float = 1e-5) -> ArrayT:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis, in `x`'s dtype.

    `weight` and `bias` are `[N]` or None. Each array is float32, bfloat16 or float16, with any strides.
    """
    result: ArrayT = _ops.call(_norm("layer_norm", _arrays.real(eps, "[layer_norm] eps")), x, None, weight, bias)[0]
    return result


@_ops.entry
def rms_norm(x: ArrayT, weight: ArrayT | None = None, eps: float = 1e-6) -> ArrayT:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last axis, in `x`'s dtype. `weight` is `[N]` or None."""
    result: ArrayT = _ops.call(_norm("rms_norm", _arrays.real(eps, "[rms_norm] eps")), x, None, weight, None)[0]
    return result


@_ops.entry
def matmul_layer_norm(
    x: ArrayT, w: ArrayT, weight: ArrayT | None = None, bias: ArrayT | None = None, eps: float = 1e-5
) -> ArrayT:
    """`layer_norm(x @ w, weight, bias, eps)` for `x` `[..., K]` and `w` `[K, N]`. The product stays in float32."""
    op = _norm("matmul_layer_norm", _arrays.real(eps, "[matmul_layer_norm] eps"))
    result: ArrayT = _ops.call(op, x, w, weight, bias)[0]
    return result


def check_floats(op: _ops.Op, arguments: Sequence[Any], required: int) -> None:
    """What it takes to state the results' types. C++ checks the rest, but cannot read a symbolic size."""
    for number, argument in enumerate(arguments):
        if argument is None and number >= required:
            continue
        if type(argument) is not Type:
            raise TypeError(f"{op.label(number)} must be an array, but is {argument!r}")
        if argument.dtype not in DTYPES:
            raise TypeError(f"{op.label(number)} is {argument.dtype.name}; convert it to float32, bfloat16 or float16")
        if number < required and not argument.shape:
            raise ValueError(f"{op.label(number)} has no axes, but needs at least one")


def check_out_dtype(name: str, dtype: _core.DType | None) -> None:
    if dtype is not None and dtype not in DTYPES:
        raise TypeError(f"[{name}] out_dtype is {dtype.name}, but must be float32, bfloat16 or float16")


def shared_dtype(first: Type, *others: Type | None) -> _core.DType:
    """Or else float32."""
    return first.dtype if all(x is None or x.dtype is first.dtype for x in others) else _FLOAT32


def _product_shape(op: _ops.Op, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    def refusal(fault: str) -> ValueError:
        return ValueError(f"{op.label(0)} is {list(a)} and {op.parameters[1]} is {list(b)}, but {fault}")

    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise refusal("the columns of the first must be as many as the rows of the second")
    if len(b) <= 2:
        return a[:-1] + b[1:]
    rank = max(len(a), len(b))
    batch = []
    for x, y in zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b[:-2], strict=False):
        if x != y and x != 1 and y != 1:
            raise refusal("their leading axes must broadcast")
        batch.append(y if x == 1 else x)
    return (*batch, *a[-2:-1], b[-1])


def _product_axes(a: Type, b: Type) -> tuple[str, str, str]:
    """Those of the factors and the product. The sum is not cut, so that it is still rounded once."""
    rows, columns = "m" * (len(a.shape) > 1), "n" * (len(b.shape) > 1)
    batches = [_ops.leading(len(x.shape) - 2) for x in (a, b)]
    return f"{batches[0]}{rows}.", f"{batches[1]}.{columns}", max(batches, key=len) + rows + columns


def _norm_axes(x: Type) -> tuple[list[str | None], str]:
    """Those of the arguments, and of the rows."""
    rows = _ops.leading(len(x.shape) - 1)
    return [rows + ".", None, None, None], rows


def spread(wanted: Sequence[bool], gradients: Sequence[Any]) -> list[Any]:
    rest = iter(gradients)
    return [next(rest) if is_wanted else None for is_wanted in wanted]


def sum_to(shape: Sequence[int], array: Any) -> Any:
    """The gradient of a broadcast."""
    padded = (1,) * (array.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1 and array.shape[axis] != 1)
    return (_ops.cast(array, _FLOAT32).sum(axes) if axes else array).reshape(shape)


@stored_as("matmul")
@dataclasses.dataclass(frozen=True)
class _Matmul(_ops.Op):
    dtype: _core.DType | None

    name = "matmul"
    parameters = ("a", "b", "acc")
    keeps_results = False

    @property
    def autocast(self) -> Sequence[int]:  # type: ignore[override]
        return (0, 1, 2) if self.dtype is None else (0, 1)

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        check_floats(self, arguments, required=2)
        a, b, acc = arguments
        return [Type(_product_shape(self, a.shape, b.shape), self.dtype or shared_dtype(a, b, acc))]

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        a, b, acc = arguments
        _core.matmul(results[0], a, b, acc, stream)

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        a, b, product = _product_axes(*arguments[:2])
        acc = arguments[2] and product[len(product) - len(arguments[2].shape) :]
        return _ops.Axes([a, b, acc], [product])

    def backward(self, arguments: Any, results: Any, cotangents: Any, wanted: Sequence[bool]) -> list[Any]:
        a, b, acc = arguments
        factors = tuple(wanted[:2])
        gradients = _ops.call(_matmul_backward(factors), a, b, cotangents[0]) if any(factors) else []
        return [*spread(factors, gradients), sum_to(acc.shape, cotangents[0]) if wanted[2] else None]


@dataclasses.dataclass(frozen=True)
class Backward(_ops.Op):
    """Its arguments begin with those of the forward pass, and its results are the gradients that are wanted."""

    wanted: tuple[bool, ...]

    is_backward = True

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        return [argument for argument, is_wanted in zip(arguments, self.wanted, strict=False) if is_wanted]

    def backward(self, *unused: Any) -> list[Any]:
        raise NotImplementedError(f"[{self.name}] zellige has no second derivatives")


@stored_as("matmul_backward")
class MatmulBackward(Backward):
    name = "matmul_backward"

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        a, b, cotangent = arguments
        _core.matmul_backward(spread(self.wanted, results), cotangent, a, b, stream)

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        axes = _product_axes(*arguments[:2])
        return _ops.Axes(axes, list(itertools.compress(axes, self.wanted)))


@stored_as("norm")
@dataclasses.dataclass
class _Norm(_ops.Op):
    """Any of the three norms. Its results are the output, rstd and, but for rms_norm, the mean."""

    name: str
    eps: float

    parameters = ("x", "w", "weight", "bias")
    keeps_results = False

    def __post_init__(self) -> None:
        self.is_fused = self.name == "matmul_layer_norm"
        self.autocast = (0, 1) if self.is_fused else ()
        self.residuals = 1 if self.name == "rms_norm" else 2

    def __hash__(self) -> int:
        return hash((self.name, self.eps))

    def results(self, arguments: Sequence[Any]) -> list[Type]:
        check_floats(self, arguments, required=2 if self.is_fused else 1)
        out, w = arguments[:2]
        if self.is_fused:
            if len(w.shape) != 2:
                raise ValueError(f"{self.label(1)} must be a matrix [K, N], but is {list(w.shape)}")
            out = Type(_product_shape(self, out.shape, w.shape), out.dtype)
        return [out, *[Type(out.shape[:-1], _FLOAT32)] * self.residuals]

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        _core.norm([*results, None, None][:3], arguments, self.name != "rms_norm", self.eps, stream)

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        given, rows = _norm_axes(arguments[0])
        return _ops.Axes(given, [rows + ".", *[rows] * self.residuals])

    def backward(self, arguments: Any, results: Any, cotangents: Any, wanted: Sequence[bool]) -> list[Any]:
        op = _norm_backward(tuple(wanted), f"{self.name}_backward", self.eps)
        return spread(wanted, _ops.call(op, *arguments, cotangents[0], *results[1:]))


@stored_as("norm_backward")
@dataclasses.dataclass(frozen=True)
class _NormBackward(Backward):
    name: str
    eps: float

    def run(self, results: Sequence[_core.Array], arguments: Sequence[Any], stream: _core.Stream) -> None:
        cotangent, rstd = arguments[4:6]
        mean = arguments[6] if len(arguments) > 6 else None
        _core.norm_backward(spread(self.wanted, results), cotangent, mean, rstd, arguments[:4], self.eps, stream)

    def axes(self, arguments: Sequence[Any]) -> _ops.Axes:
        given, rows = _norm_axes(arguments[0])
        gradients = itertools.compress([rows + ".", "..", ".", "."], self.wanted)
        return _ops.Axes([*given, rows + ".", rows, rows], list(gradients))


_norm = functools.lru_cache(maxsize=64)(_Norm)
_norm_backward = functools.lru_cache(maxsize=64)(_NormBackward)
_matmul_backward = functools.cache(MatmulBackward)


@functools.cache
def matmul_op(dtype: _core.DType | None) -> _Matmul:
    check_out_dtype("matmul", dtype)
    return _Matmul(dtype)
