"""What a mask or score function may be written with. A fall back to the host warns, which fails these tests."""

import functools
import inspect
import math
import sys

import numpy as np
import pytest
import torch
from reference import check, compiles, dense, random_qkv, to_numpy
from torch.nn.attention.flex_attention import and_masks, create_mask, noop_mask, or_masks

import zellige as zl
from zellige._scalar import derived
from zellige.torch.flex_attention import create_block_mask, flex_attention

SHAPE = (2, 2, 70, 90)
VALUES = np.random.default_rng(0).integers(0, 9, (2, 90))
TENSOR = torch.tensor(VALUES)
TABLE = zl.table(VALUES)


def planned(mask):
    return zl.plan(mask, *SHAPE[2:], *SHAPE[:2]).to_dense()


def in_place(b, h, i, j):
    total = before = i + 0 * j
    total = total + 0
    total += j
    total //= 3
    total -= 1
    return total > before


class Callable:
    def __call__(self, b, h, i, j):
        return i > j


NUMPY_MASKS = [
    lambda b, h, i, j: True,
    lambda b, h, i, j: np.False_,
    lambda b, h, i, j: (i - j) // -7 == (j - i) % -5,
    lambda b, h, i, j: divmod(i, 7)[1] >= 100 // (j + 1) - 30 % (i + 1),
    lambda b, h, i, j: ((i << 2) ^ (j >> 1) | 8) & 12 != (~j & 12),
    lambda b, h, i, j: (i - 35) ** 2 + (+j - 45) ** 2 < 900,
    lambda b, h, i, j: i / 4 + 0.1 < j / 2,
    lambda b, h, i, j: i * 2**40 > j * 2**40 + 1,
    lambda b, h, i, j: (True & (i > j)) | (False ^ (b == h)),
    lambda b, h, i, j: np.int32(3) * i < np.array(40) + j,
    lambda b, h, i, j: zl.where(h == 0, zl.abs(i - j) < 9, zl.minimum(i, j) > zl.maximum(b, 20)),
    lambda b, h, i, j: np.logical_or(np.logical_not(i % 3), np.logical_xor(j % 2, np.logical_and(b, i))),
    lambda b, h, i, j: np.clip(i, 10, 50) >= np.where(j % 2, np.square(j) // 64, -j),
    lambda b, h, i, j: np.floor(np.sqrt(i + 0.5)) == np.ceil(np.log2(j + 1.25)),
    lambda b, h, i, j: (i > j).astype(np.int32) + (j % 3 == 0).astype(int) == 1,
    lambda b, h, i, j: TABLE[b, i] == TABLE[b][j],
    lambda b, h, i, j: TABLE[0, -1 - i] < TABLE[1, TABLE[h, j]] + TABLE[0, 0],
    lambda b, h, i, j: i - j < zl.table([3, 40])[h],
    in_place,
    Callable(),
    functools.partial(lambda b, h, i, j, width: abs(i - j) < width, width=4),
]


@pytest.mark.parametrize("mask", NUMPY_MASKS)
def test_a_traced_mask_means_what_numpy_makes_of_it(mask):
    np.testing.assert_array_equal(planned(mask), np.broadcast_to(mask(*np.ix_(*map(np.arange, SHAPE))), SHAPE))


@pytest.mark.parametrize(
    "mask",
    [
        lambda b, h, i, j: TENSOR[b, i] == TENSOR[b, j],
        lambda b, h, i, j: TENSOR[0][i] + TENSOR[1, j] > TENSOR[0, 3],
        lambda b, h, i, j: (torch.tensor(50) - i > j) & (torch.tensor(100) // (i + 1) != torch.tensor(9) % (j + 1)),
        lambda b, h, i, j: torch.tensor(True) & (torch.tensor(20) <= i) | (torch.tensor(3) * j == i),
        lambda b, h, i, j: torch.where(h == 0, torch.abs(i - j) < 9, torch.minimum(i, j) > torch.max(b, h)),
        lambda b, h, i, j: torch.tensor(3).where(i > 30, j) == 3,
        and_masks(noop_mask, or_masks(lambda b, h, i, j: i > j, lambda b, h, i, j: TENSOR[0, j] == 2)),
        lambda b, h, i, j: torch.logical_and(i >= j, torch.logical_not(torch.eq(i, 7))),
        lambda b, h, i, j: torch.div(i - 30, 8, rounding_mode="trunc") == torch.div(j - 30, 8, rounding_mode="floor"),
        lambda b, h, i, j: (i - j).abs().clamp(max=30).float().to(torch.int32).to("cpu") < torch.clamp(j, min=5),
    ],
)
def test_a_traced_mask_means_what_pytorch_makes_of_it(mask):
    expected = mask(*torch.meshgrid(*map(torch.arange, SHAPE), indexing="ij"))
    np.testing.assert_array_equal(planned(mask), expected)


def test_dtypes_are_flex_attentions():
    """Each function has a head. A block mask is recorded as plain data first, and a plan is not."""
    small, halves = torch.arange(16, dtype=torch.uint8) * 15, torch.linspace(1, 2, 16).bfloat16()
    functions = [
        lambda i, j: (i / 4).to(int) == (j / 4).to(int),
        lambda i, j: (i % 3).to(bool) == (j % 3).to(bool),
        lambda i, j: (i + 2**30).masked_fill(i > 8, 2.5) % 16 == j,
        lambda i, j: ~(j <= i).masked_fill(i == 3, 0) != 0,
        lambda i, j: small[i] - torch.tensor(100) < j,
        lambda i, j: halves[i] * torch.tensor(1.001) > halves[j],
    ]

    def by_head(functions):
        return or_masks(*[lambda b, h, i, j, n=n, f=f: (h == n) & f(i, j) for n, f in enumerate(functions)])

    expected = create_mask(by_head(functions), 1, 6, 16, 16, "cpu")
    with_numpy = [
        *functions[:4],
        lambda i, j: small[i] - np.int64(100) < j,
        lambda i, j: halves[i] * np.float32(1.001) > halves[j],
    ]
    q, v = torch.zeros(1, 6, 16, 16), torch.eye(16).expand(1, 6, 16, 16)
    for mask in by_head(functions), by_head(with_numpy):
        np.testing.assert_array_equal(zl.plan(mask, 16, 16, heads=6).to_dense(), expected)
    assert torch.equal(flex_attention(q, q, v, block_mask=create_block_mask(mask, 1, 6, 16, 16)) > 0, expected)


def test_a_tensor_may_be_indexed_an_axis_at_a_time():
    np.testing.assert_array_equal(planned(lambda b, h, i, j: TENSOR[b][j] > 4)[:, 0, 0], VALUES > 4)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "bfloat16",
                                   "float32", "float64"])  # fmt: skip
def test_tables_of_each_dtype(dtype):
    array = (VALUES[0] * 30 - 100).astype(dtype)[::-1]
    expected = array[:70, None] < array
    np.testing.assert_array_equal(planned(lambda b, h, i, j: zl.table(array)[i] < zl.table(array)[j])[0, 0], expected)


def test_a_table_at_and_beyond_its_ends():
    table = zl.table([5, 6, 7])
    expected = np.array([5, 6, 7, 5, 6, 7])
    np.testing.assert_array_equal(table[np.arange(-3, 3)], expected)
    for index in 3, np.arange(-4, 0):
        with pytest.raises(IndexError, match=r"index (3|-4) is out of range .* shape \(3,\)"):
            table[index]
    assert zl.plan(lambda b, h, i, j: (i >= 0) | (table[9] == 0), 9, 9).to_dense().all()
    visible = zl.plan(lambda b, h, i, j: table[i - 3] == j, 6, 8).to_dense()[0, 0]
    np.testing.assert_array_equal(visible, expected[:, None] == np.arange(8))
    for mask in (
        lambda b, h, i, j: table[(i + 1) * 2**50] == 0,
        lambda b, h, i, j: zl.table([])[j - 1] == 0,
        lambda b, h, i, j: table[9] <= i,
    ):
        with pytest.raises(ValueError, match="the mask reads index"):
            zl.plan(mask, 9, 9)


def test_a_score_with_numpy_functions():
    def score(s, b, h, i, j):
        return zl.tanh(s) * zl.exp(-zl.sqrt(abs(i - j) / 50)) + zl.log(j + 1.0) - np.exp2(-h) * (j + 1.0) ** 0.25

    check(zl.attention, *random_qkv(70, 90, heads=2), score=score)


def test_a_score_with_pytorch_functions():
    bias = torch.randn(2, 70, 90, generator=torch.Generator().manual_seed(0))

    def score(s, b, h, i, j):
        return torch.sigmoid(s) + torch.relu(s).sqrt() * torch.erf(bias[h, i, j]) + torch.rsqrt(j + 1.0)

    qkv = random_qkv(70, 90, heads=2)
    expected = dense(*qkv, score=lambda *arguments: score(*map(torch.tensor, arguments)).numpy())[0]
    np.testing.assert_allclose(to_numpy(zl.attention(*map(torch.tensor, qkv), score=score)), expected, rtol=1e-4)


def test_captured_numbers_are_read_afresh_without_compiling():
    def mask(b, h, i, j):
        return i - j < width

    width = 9
    check(zl.attention, *random_qkv(150), mask)
    before = compiles()
    width = 30
    check(zl.attention, *random_qkv(150), mask)
    assert compiles() == before


def with_an_if(b, h, i, j):
    if h == 0:  # to blame
        return i > j
    return i < j


def through_a_helper(b, h, i, j):
    return with_an_if(b, h, i, j) & (i > 3)


FAULTY_MASKS = [
    (lambda b, h, i, j: j <= i and i - j < 8, r"`and`.*Write `\(a\) & \(b\)`"),
    (lambda b, h, i, j: j <= i or j < 4, r"`or`.*`\(a\) \| \(b\)`"),
    (lambda b, h, i, j: not j > i, r"`not`.*`~\(a\)`"),
    (lambda b, h, i, j: 0 <= i - j < 8, "chained comparisons"),
    (lambda b, h, i, j: j <= i & i - j < 8, "with the parentheses"),
    (lambda b, h, i, j: max(i, j) < 8, "zl.maximum"),
    (lambda b, h, i, j: i > j if h == 0 else i < j, "zl.where"),
    (lambda b, h, i, j: i - j, "must return a boolean, but returns int64"),
    (lambda b, h, i, j: zl.where(i > j, 0.0, -math.inf), "must return a boolean, but returns float32"),
    (lambda b, h, i, j: 1, "must return a boolean, but returns int64"),
    (lambda b, h, i, j: None, "must return a boolean, but returns None"),
    (lambda b, h, i, j: zl.masks.causal(), r"must return a boolean, but returns causal\(0\)"),
    (lambda b, h, i, j: VALUES[0][i], "must return a boolean, but returns int64"),
    (lambda i, j: i > j, "takes 2 positional arguments but 4 were given"),
    (lambda b, h, i, j: i > undefined, "NameError: name 'undefined'"),  # noqa: F821
    (lambda b, h, i, j: (i / 2) & j > 0, "float32"),
    (lambda b, h, i, j: TABLE[0, i / 2] > 0, "float32"),
    (lambda b, h, i, j: TABLE[b, i, j] > 0, r"shape \(2, 90\) is given 3 indices"),
    (lambda b, h, i, j: VALUES[0, :5][j] > 0, "IndexError: index 5 is out of bounds"),
    (lambda b, h, i, j: np.ones((70, 90), bool), "element by element"),
    (lambda b, h, i, j: zl.table(np.zeros(90, np.uint64))[j] > 0, "dtype uint64"),
]


@pytest.mark.filterwarnings("ignore:.*evaluated on the host")
@pytest.mark.parametrize(("mask", "message"), FAULTY_MASKS)
def test_a_faulty_mask_names_the_line_and_the_way_out(mask, message):
    launches = zl.stats()["launches"]
    with pytest.raises(zl.CompileError, match=message) as caught:
        zl.attention(*random_qkv(70, 90), mask)
    assert f'"{__file__}", line {mask.__code__.co_firstlineno}\n    {inspect.getsource(mask).strip()}' in str(
        caught.value
    )
    assert zl.stats()["launches"] == launches


def test_the_innermost_line_is_blamed():
    with pytest.raises(zl.CompileError, match="if h == 0:  # to blame"):
        planned(zl.masks.causal() & through_a_helper)


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda s, b, h, i, j: s + VALUES[b, j], "zl.table"),
        (lambda s, b, h, i, j: math.exp(s), "zl.exp"),
        (lambda s, b, h, i, j: np.spacing(s), "`spacing` cannot be traced"),
        (lambda s, b, h, i, j: [np.add(s, 1, out=s), s][1], "`add` cannot be traced with the options"),
        (lambda s, b, h, i, j: torch.zeros(()).add_(s), "`add_` cannot be traced"),
        (lambda s, b, h, i, j: s.to("int32"), "device string.*int32"),
        (lambda s, b, h, i, j: s if s > 0 else 0.0, "zl.where"),
        (lambda s, b, h, i, j: None, "NoneType"),
        (lambda b, h, i, j: 0.0, "takes 4 positional arguments but 5 were given"),
    ],
)
def test_a_faulty_score_names_the_line_and_the_way_out(score, message):
    with pytest.raises(zl.CompileError, match=f"(?s)score] .*{message}.*line {score.__code__.co_firstlineno}\n"):
        zl.attention(*random_qkv(70, 90), score=score)


def test_a_value_kept_from_an_earlier_trace_is_refused():
    kept = []
    planned(lambda b, h, i, j: kept.append(i) or i > j)
    with pytest.raises(zl.CompileError, match="trace"):
        planned(lambda b, h, i, j: kept[0] > j)
    with pytest.raises(zl.CompileError, match="trace"):
        kept[0] + 1


def test_an_interrupt_passes_through_the_tracer():
    def interrupted(b, h, i, j):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        planned(interrupted)
    assert planned(lambda b, h, i, j: i >= 0).all()


def test_to_needs_no_pytorch(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    plan = zl.plan(lambda b, h, i, j: derived.STEPS["to"](j / 2, np.int32) == 1, 1, 5)
    assert plan.to_dense().ravel().tolist() == [False, False, True, True, False]
