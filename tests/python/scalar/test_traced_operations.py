"""Each operation that a mask or score function may use, against its own library: dtypes, values and slopes.

An operation is the text of an expression in x and y. Those of a library share one function, and so one compile.
"""

import contextlib
import functools
import itertools
import operator
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax import lax

import zellige as zl
from zellige._scalar import unknowns


def calls(module, operands, names):
    return [f"{module}.{name}({operands})" for name in names.split()]


def listed(texts):
    return texts.split(", ")


OPERATORS = listed(
    "x + y, x - y, x * y, x / y, x // y, x % y, x == y, x != y, x < y, x <= y, x > y, x >= y, -x, +x, abs(x)"
)
WITH_NUMBERS = listed("x * 0.1, x / 10, 10 / x, x - 3, x // 0.1, x % -0.7, 7 // x, x < 0.1, x ** 2, x > 300")
BITWISE = listed("x & y, x | y, x ^ y, ~x, x << y, x >> y, x * 2654435761, x ** 41, 3 ** (y & 63), x ** (y & 63)")
POWERS = listed("x ** y, x ** 0.5, x ** -0.5, x ** 3, x ** -1, x ** -2, x ** 0, x ** 1.5, 2.0 ** x, 0.0 ** x")
UNARY = "abs negative sign floor ceil trunc square reciprocal isnan isinf isfinite logical_not"
BINARY = "minimum maximum fmod floor_divide remainder logical_and logical_or logical_xor"
ROUNDED = "sqrt exp exp2 expm1 log log2 log1p sin cos tanh"


def shared(module):
    exact = [*calls(module, "x", UNARY), *calls(module, "x, y", BINARY), f"{module}.where(x > y, x, 0.1)"]
    exact += [f"{module}.where(x > y, 0.1, 3)", f"{module}.clip(x, -1, 2)", f"{module}.clip(x, y, y + 1)"]
    return OPERATORS + WITH_NUMBERS + exact, POWERS + calls(module, "x", ROUNDED)


def library(name, exact, rounded):
    same, near = shared(name)
    return types.SimpleNamespace(exact=same + exact, rounded=near + rounded)


LIBRARIES = {
    "np": library("np", ["np.rint(x)", "x.round()", "divmod(x, y)[1]", "x.astype(bool)", "x.astype(np.float32)"], []),
    "torch": library(
        "torch",
        [
            *calls("torch", "x", "round relu zeros_like ones_like"),
            *calls("x", "", "float double bool detach"),
            *calls("x", "y", "clamp_min clamp_max"),
            *(f"torch.div(x, y, rounding_mode={mode})" for mode in ("None", "'floor'", "'trunc'")),
            "torch.clamp(x, y, -y)",
            "x.masked_fill(x > y, 2)",
            "torch.full_like(x, 3)",
        ],
        calls("torch", "x", "erf sigmoid rsqrt"),
    ),
    "jnp": library(
        "jnp",
        [
            *calls("lax", "x, y", "rem div"),
            *listed("jnp.round(x), lax.round(x), jax.nn.relu(x), x * lax.stop_gradient(x)"),
            *("lax.clamp(y, x, y + 1)", "lax.clamp(y, x, -y)"),
        ],
        [*calls("lax", "x", "erf logistic rsqrt"), "jnp.logaddexp(x, y)"],
    ),
}

# A second group, which keeps each compile short. The core has the first of these; the rest are the libraries' formulas.
CLOSED = "tan asin acos atan sinh cosh asinh acosh atanh log10"


def closed(module, exact, rounded):
    signs = [f"{module}.signbit(x)", f"{module}.copysign(x, y)", f"{module}.signbit({module}.copysign(x, y))"]
    if module != "torch":  # whose graphs and casts drop the sign of a constant NaN
        signs.append(f"{module}.copysign(x, -np.nan)")
    rounded = [*calls(module, "x", CLOSED), *calls(module, "x, y", "atan2 hypot"), *rounded]
    return types.SimpleNamespace(exact=signs + exact, rounded=rounded)


def formulas(*texts):
    return types.SimpleNamespace(exact=[], rounded=list(texts))


CLOSED_FORMS = {
    "np": closed("np", ["np.floor(np.log10(abs(x) * 1000))"], ["np.cbrt(x)"]),
    "torch": closed(
        "torch",
        [
            *calls("x", "", "half bfloat16 frac sgn isposinf isneginf nan_to_num"),
            *calls("torch", "x, y", "fmax fmin heaviside isclose rsub"),
            *calls("F", "x", "hardtanh relu6 leaky_relu hardshrink"),
            "x.add(y, alpha=2)",
        ],
        ["torch.erfc(x)"],
    ),
    "jnp": closed("jnp", [], ["jnp.cbrt(x)", "jnp.log2(x)"]),
}
FORMULAS = {
    "torch": formulas(
        *calls("F", "x", "gelu silu mish softplus logsigmoid elu selu celu softsign tanhshrink softshrink"),
        *calls("F", "x", "hardsigmoid hardswish rrelu"),
        *calls("torch", "x", "logit sinc deg2rad rad2deg angle"),
        *calls("torch", "x, y", "logaddexp logaddexp2 xlogy float_power"),
        *calls("torch.special", "x", "expit ndtr entr"),
        *("F.gelu(x, approximate='tanh')", "F.softplus(x, beta=2, threshold=5)", "F.threshold(x, 0.5, -3.0)"),
        *("torch.lerp(x, y, 0.25)", "torch.addcmul(x, x, y, value=0.5)", "x.round(decimals=1)"),
        *("torch.special.xlog1py(x, y)", "F.prelu(x, y.new_ones(1) / 4)", "torch.ldexp(x, y.clamp(-3, 3).round())"),
    ),
    "jnp": formulas(
        *calls("jax.nn", "x", "celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log1mexp mish"),
        *calls("jax.nn", "x", "relu6 selu silu soft_sign softplus sparse_plus sparse_sigmoid squareplus"),
        *calls("jnp", "x", "deg2rad nan_to_num"),
        *calls("jnp", "x, y", "fmax fmin heaviside"),
        *("jax.nn.gelu(x, approximate=False)", "lax.erfc(x)", "jnp.sinc(x)", "jnp.modf(x)[0]"),
        *("jnp.logaddexp2(x / 64, y / 64)", "jnp.ldexp(x, jnp.where(y > 0, 3, -5))"),
    ),
}
GROUPS = {"common": LIBRARIES, "closed forms": CLOSED_FORMS, "formulas": FORMULAS}

SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 3, 0.5, -0.5, 0.1, -2.5, 8, 1000, 1e-12, -1e12, np.inf, -np.inf, np.nan, -np.nan]


def function_of(text):
    return eval(f"lambda x, y: {text}", {"np": np, "torch": torch, "F": F, "jnp": jnp, "lax": lax, "jax": jax})


def samples(dtype):
    """Every pair of special values, and some random ones."""
    random = np.random.default_rng(0)
    if "float" in dtype:
        special, others = SPECIAL, random.standard_normal((2, 188)) * 10.0 ** random.uniform(-2, 2, (2, 188))
    else:
        limits = np.iinfo(dtype)
        special = [0, 1, -1, 2, -3, 7, 8, 31, 63, 64, 100, limits.min, limits.max]
        others = random.integers(limits.min, limits.max, (2, 87)) >> random.integers(0, limits.bits, (2, 87))
    with np.errstate(over="ignore"):
        return np.concatenate([np.array(list(itertools.product(special, special))).T, others], axis=1).astype(dtype)


def as_tensor(array):
    return torch.tensor(array.astype(np.float32)).bfloat16() if array.dtype.name == "bfloat16" else torch.tensor(array)


def dtype_name(array):
    return str(array.dtype).removeprefix("torch.")


def answers(name, texts, x, y):
    """The library's dtype and values for each operation that it has for these operands."""
    found = {}
    for text in texts:
        with contextlib.suppress(TypeError, RuntimeError, ValueError, OverflowError), np.errstate(all="ignore"):
            if name == "torch":
                # It refuses to divide an integer by zero, where zellige gives NumPy's answer.
                result = function_of(text)(as_tensor(x), as_tensor(y))
                found[text] = dtype_name(result), (result.double() if result.is_floating_point() else result).numpy()
            elif name == "np":
                found[text] = dtype_name(result := function_of(text)(x, y)), result
            else:
                found[text] = dtype_name(result := jax.eval_shape(function_of(text), x, y)), None
    if name == "jnp":
        # At its lowest level XLA fuses no product into a sum, so each operation rounds as it does eagerly.
        together = jax.jit(lambda x, y: [function_of(text)(x, y) for text in found], compiler_options=PLAIN_XLA)
        found = {
            text: (dtype_name(result), np.asarray(result)) for text, result in zip(found, together(x, y), strict=True)
        }
    return found


PLAIN_XLA = {"xla_backend_optimization_level": 0}


def table(name, array):
    return {"np": zl.table, "torch": as_tensor, "jnp": jnp.asarray}[name](array)


def assert_all_agree(x, y, texts, agrees, *shown):
    faults = [
        f"{text} for x, y = {x[place]}, {y[place]}: {[rows[n][place].item() for rows in shown]}"
        for n, text in enumerate(texts)
        for place in np.flatnonzero(~agrees[n])[:3]
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("group", "name", "dtype"),
    [
        *itertools.product(["common"], ["np"], ["float64", "float32", "float16", "int64", "uint8"]),
        *itertools.product(["common"], ["torch"], ["float64", "float32", "bfloat16", "int64", "int8"]),
        *itertools.product(["common"], ["jnp"], ["float32", "int32"]),
        *itertools.product(["closed forms"], ["np", "torch"], ["float64", "float32"]),
        ("closed forms", "torch", "bfloat16"),
    ],
)
def test_a_mask_computes_each_operation_as_its_library_does(group, name, dtype):
    x, y = samples(dtype)
    ops = GROUPS[group][name]
    texts = ops.exact + ops.rounded
    if "int" in dtype:
        texts = [text for text in texts + BITWISE if text not in ("x ** -1", "x ** -2")]
        if name != "jnp":  # PyTorch refuses to divide by zero, or traps on an overflow, and NumPy's 1 / 0 is arbitrary
            x, y = (z[(x != 0) & (y != 0) & ((x != np.iinfo(dtype).min) | (y != -1))] for z in (x, y))
    found = answers(name, texts, x, y)
    assert len(found) > 0.8 * len(texts)

    real, whole = (np.float32, np.int32) if name == "jnp" else (np.float64, np.int64)  # wider tables would widen JAX
    is_float = ["float" in kind for kind, _ in found.values()]
    with np.errstate(all="ignore"):
        expected = np.array([value for _, value in found.values()], real)
        slack = [tolerance(ops, text, found[text][0], row) for text, row in zip(found, expected, strict=True)]
        reals = zl.table(np.array([[row - room, row + room] for row, room in zip(expected, slack, strict=True)], real))
        integers = zl.table(np.array([value.astype(whole) for _, value in found.values()]))
    xs, ys, dtypes = table(name, x), table(name, y), {}

    def mask(b, h, i, j):
        rows = []
        for n, text in enumerate(found):
            value = function_of(text)(xs[j], ys[j])
            dtypes[text] = dtype_name(value) if name == "jnp" else unknowns.dtype_of(value).name
            if is_float[n]:
                low, high, value = reals[n, 0, j], reals[n, 1, j], value.astype(real)
                rows.append((i == n) & ((low <= value) & (value <= high) | (value != value) & (low != low)))
            else:
                rows.append((i == n) & (value == integers[n, j]))
        return functools.reduce(operator.or_, rows)

    agrees = zl.plan(mask, len(found), len(x), sort_by=None).to_dense()[0, 0]
    assert_all_agree(x, y, found, agrees, expected)
    if name != "jnp":  # whose own dtypes the function sees
        assert [(text, dtypes[text], kind) for text, (kind, _) in found.items() if dtypes[text] != kind] == []


def tolerance(ops, text, dtype, values):
    """None but for the functions that each library rounds in its own way. Tiny results may be flushed."""
    if "float" not in dtype:
        return 0
    limits = jnp.finfo(dtype)
    units, least = (4 if limits.bits > 16 else 1) * (text in ops.rounded), float(limits.tiny)
    if text == "jnp.exp2(x)":  # XLA takes exp(x * log(2))
        units = 64
    if text == "jnp.logaddexp(x, y)":  # a result near 0 is the difference of two rounded terms of up to log(2)
        least = float(limits.eps)
    if dtype == "bfloat16" and ("//" in text or "floor" in text):  # PyTorch rounds each step to 16 bits
        units = 1
    if dtype == "bfloat16" and "erf" in text:  # and has an absolute error here
        least = 1e-6
    return np.where(np.isfinite(values), abs(values) * float(limits.eps) * units + least, 0) if units else 0


@pytest.mark.parametrize("name", ["np", "torch", "jnp"])
def test_two_dtypes_promote_as_in_their_library(name):
    """JAX's arrays are met with operators alone here, since otherwise JAX itself gives the dtypes."""
    dtypes = listed("bool, int8, uint8, int16, int32, float16, float32")
    dtypes += {"np": listed("uint32, int64, float64"), "torch": listed("int64, bfloat16, float64"), "jnp": []}[name]
    texts = listed("x + y, x / y, x // y, x * 0.5 * y, x * 3 + y")
    arrays = [np.ones(1, dtype) for dtype in dtypes]
    wrap = {"np": np.asarray, "torch": as_tensor, "jnp": jnp.asarray}[name]
    tables, found, expected = [zl.table(wrap(array)) for array in arrays], {}, {}

    def mask(b, h, i, j):
        for text, m, n in expected:
            found[text, m, n] = unknowns.dtype_of(function_of(text)(tables[m][j], tables[n][j])).name
        return True

    for text, (m, x), (n, y) in itertools.product(texts, enumerate(arrays), enumerate(arrays)):
        if x.dtype != bool or (y.dtype != bool and name != "jnp"):  # where an integer meets a bool, JAX's is an int32
            run = functools.partial(jax.eval_shape, function_of(text)) if name == "jnp" else function_of(text)
            expected[text, m, n] = dtype_name(run(wrap(x), wrap(y)))
    zl.plan(mask, 1, 1)
    assert found == expected


def score_of(texts, xs, ys):
    """Query i holds sample i, and head h operation h. With one key and q of zero, the lse is the score."""

    functions = [function_of(text) for text in texts]

    def score(s, b, h, i, j):
        for n, function in enumerate(functions):
            value = function(xs[n, i], ys[n, i])
            s = s + zl.where((h == n) & zl.isfinite(value), value, 0)
        return s

    return score


def assert_near(x, y, texts, found, expected, is_checked=True):
    """Scores have float32's last bits, times what the quick `exp` and `log` make of a large exponent."""
    with np.errstate(all="ignore"):
        agrees = np.isclose(found, expected, rtol=2e-5, atol=1e-6) | ~np.isfinite(expected) | ~np.asarray(is_checked)
    assert_all_agree(x, y, texts, agrees, found, expected)


def real_valued(group, name, x, y):
    ops = GROUPS[group][name]
    found = answers(name, ops.exact + ops.rounded, x, y)
    assert group == "common" or list(found) == ops.exact + ops.rounded
    with np.errstate(over="ignore"):
        return {text: value.astype(np.float32) for text, (kind, value) in found.items() if "float" in kind}


@pytest.mark.parametrize(("group", "dtype"), [*itertools.product(["common", "closed forms"], ["float64", "int32"])])
def test_a_score_computes_each_operation_as_numpy_does(group, dtype):
    x, y = samples(dtype)
    values = real_valued(group, "np", x, y)
    q, (xs, ys) = np.zeros((len(values), len(x), 16), np.float32), (np.tile(z, (len(values), 1)) for z in (x, y))
    lse = zl.attention(q, q[:, :1], q[:, :1], score=score_of(values, zl.table(xs), zl.table(ys)), return_lse=True)[1]
    assert_near(x, y, values, lse, np.array([*values.values()]))


def slopes_in_torch(texts, x, y, is_compiled_too):
    x, y = torch.tensor(x, requires_grad=True), torch.tensor(y, requires_grad=True)

    def slopes(text):
        try:
            return torch.stack(torch.autograd.grad(function_of(text)(x, y).sum(), (x, y), materialize_grads=True))
        except RuntimeError:  # it has no gradient
            return torch.zeros(2, len(x))

    tables = [z.detach().repeat(len(texts), 1).requires_grad_() for z in (x, y)]
    q = torch.zeros(len(texts), len(x), 16)
    score = score_of(texts, *tables)

    def attend(q):
        return zl.attention(q, q[:, :1], q[:, :1], score=score, return_lse=True)[1]

    lse = attend(q)
    found = torch.stack(torch.autograd.grad(lse.sum(), tables))
    if is_compiled_too:
        torch._dynamo.reset()
        again = torch.compile(attend, fullgraph=True, backend="aot_eager")(q)
        slopes_again = torch.stack(torch.autograd.grad(again.sum(), tables))
        torch.testing.assert_close((again, slopes_again), (lse, found), rtol=0, atol=0, equal_nan=True)
    return lse.detach().numpy(), found.numpy(), torch.stack([slopes(text) for text in texts], 1).numpy()


def slopes_in_jax(texts, x, y):
    def directly(xs, ys):
        return sum(function_of(text)(xs[n], ys[n]).sum() for n, text in enumerate(texts))

    def attended(xs, ys):
        q = jnp.zeros((len(texts), len(x), 16))
        lse = zl.attention(q, q[:, :1], q[:, :1], score=score_of(texts, xs, ys), return_lse=True)[1]
        return lse.sum(), lse

    tables = [np.tile(z, (len(texts), 1)) for z in (x, y)]
    found, lse = jax.jit(jax.grad(attended, (0, 1), has_aux=True))(*tables)
    expected = jax.jit(jax.grad(directly, (0, 1)), compiler_options=PLAIN_XLA)(*tables)
    return np.asarray(lse), np.array(found), np.array(expected)


@pytest.mark.parametrize(
    ("group", "name", "dtype"),
    [("common", "torch", "float64"), *itertools.product(GROUPS, ["torch", "jnp"], ["float32"])],
)
def test_a_score_has_each_operations_values_and_slopes(group, name, dtype):
    """Wherever the library's are finite."""
    x, y = samples(dtype)
    values = real_valued(group, name, x, y)
    expected = np.array([*values.values()])
    in_torch = functools.partial(slopes_in_torch, is_compiled_too=group != "common")
    lse, slopes, expected_slopes = (in_torch if name == "torch" else slopes_in_jax)(values, x, y)
    assert_near(x, y, values, lse, expected)
    # JAX's own slope of logaddexp loses its digits for large operands.
    is_checked = np.isfinite(expected) & np.array([("logaddexp" not in text) | (abs(x) < 100) for text in values])
    # PyTorch 2.11 loses the slope of a clamp's bounds where they are equal.
    is_checked &= np.array([("torch.cl" not in text) | ((y != 0) & (y != y + 1)) for text in values])
    is_checked &= np.array([("torch.heaviside" not in text) | (x != 0) for text in values])  # it has no derivative
    is_checked &= np.array([("jnp.ldexp" not in text) | (x != 0) for text in values])  # where JAX 0.10's slope is 1
    # JAX's own slopes of these are rounding error there.
    is_checked &= np.array([("nn.gelu(x)" not in text) | (x > -4) for text in values])
    is_checked &= np.array([("sinc" not in text) | (abs(x) > 0.3) for text in values])
    for found, right in zip(slopes, expected_slopes, strict=True):
        assert_near(x, y, values, found, right, is_checked & (abs(right) < 1e38))
