"""zellige.torch.scaled_dot_product_attention, against PyTorch's own in float64."""

import inspect
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as stock

import zellige as zl
import zellige.torch._sdpa
from zellige.torch import scaled_dot_product_attention as sdpa

Q_LEN, KV_LEN, SIZE = 37, 75, 16
TRIANGLE = torch.ones(Q_LEN, KV_LEN, dtype=torch.bool).tril()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def inputs(q=(2, 4), k=None, v=None, q_len=Q_LEN, kv_len=KV_LEN):
    k = q if k is None else k
    v = k if v is None else v
    return torch.randn(*q, q_len, SIZE) + 0.3, torch.randn(*k, kv_len, SIZE), torch.randn(*v, kv_len, SIZE) + 2


def results(function, tensors, dtype, options):
    tensors = [x.to(dtype).detach().requires_grad_() if x.is_floating_point() else x for x in tensors]
    out = function(*tensors, **options)
    d_out = torch.arange(out.numel()).sin().view(out.shape).to(out.dtype)
    return out, *torch.autograd.grad(out, [x for x in tensors if x.requires_grad], d_out)


def check(*tensors, ours=sdpa, theirs=stock, **options):
    """The result, and the gradient of every float tensor."""
    with sdpa_kernel(SDPBackend.MATH):
        expected = results(theirs, tensors, torch.float64, options)
    for got, wanted in zip(results(ours, tensors, torch.float32, options), expected, strict=True):
        torch.testing.assert_close(got, wanted.float(), atol=3e-5, rtol=3e-5)


def test_the_arguments_are_pytorchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    parameters = inspect.signature(sdpa).parameters.values()
    assert [x.name for x in parameters] == [x.name for x in schema]
    assert [x.default for x in parameters][3:] == [x.default_value for x in schema[3:]]


@pytest.mark.parametrize(
    "leading",
    [
        [()],
        [(3,)],
        [(2, 4)],
        [(2, 3, 2)],
        [(2, 4), (2, 1)],
        [(1, 1), (2, 4)],
        [(), (2, 3), (3,)],
        [(2, 1, 2), (3, 1), ()],
        [(0, 4)],
    ],
    ids=str,
)
def test_leading_axes_broadcast(leading):
    check(*inputs(*leading), scale=0.4)


@pytest.mark.parametrize(
    "leading", [[(2, 6), (2, 2)], [(6,), (3,)], [(2, 6), (2, 2), (1, 3)], [(2, 6), (1, 1), (2, 3)]]
)
def test_grouped_heads(leading):
    check(*inputs(*leading), enable_gqa=True, is_causal=True)


@pytest.mark.parametrize("shape", [(Q_LEN, KV_LEN), (3, 1, 1, KV_LEN), (2, 1, 2, Q_LEN, KV_LEN), (Q_LEN, 1)], ids=str)
def test_bool_masks(shape):
    mask = torch.rand(shape) < 0.7
    mask.view(-1, shape[-1])[1] = False
    check(*inputs((2, 3, 2)), mask)


@pytest.mark.parametrize("shape", [(Q_LEN, KV_LEN), (3, 2, 1, KV_LEN), (2, 3, 2, Q_LEN, KV_LEN)], ids=str)
def test_float_masks_and_their_gradients(shape):
    bias = torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, -math.inf)
    bias.view(-1, KV_LEN)[1] = -math.inf
    check(*inputs((2, 3, 2)), bias)


@pytest.mark.parametrize("entry", [0, 3, math.nan])
def test_one_entry_besides_0_and_minus_infinity_counts(entry):
    bias = torch.zeros(Q_LEN, KV_LEN).masked_fill(~TRIANGLE, -math.inf)
    bias[9, 4] = entry
    q, k, v = inputs()
    torch.testing.assert_close(sdpa(q, k, v, bias), stock(q, k, v, bias), equal_nan=True)


def test_a_row_of_the_lowest_float_is_not_hidden():
    bias = torch.zeros(Q_LEN, KV_LEN).masked_fill(~TRIANGLE, torch.finfo().min)
    bias[3] = torch.finfo().min
    check(*inputs(), bias)


def low_band(low, dtype=torch.float32):
    i, j = torch.arange(200)[:, None], torch.arange(300)
    return torch.where((i - j).abs() < 30, 0, torch.tensor(low, dtype=dtype))


def skipped_pairs(monkeypatch):
    """How many pairs the mask of each later call hides."""
    counts, attend = [], zellige.torch._sdpa.attend_in_order

    def counting(q, k, v, mask, **options):
        counts.append(0 if mask is None else int((~mask).sum()))
        return attend(q, k, v, mask, **options)

    monkeypatch.setattr(zellige.torch._sdpa, "attend_in_order", counting)
    return counts


@pytest.mark.parametrize("low", [torch.finfo().min, -1e4])
def test_keys_under_a_very_low_bias_are_skipped_in_rows_that_have_others(low, monkeypatch):
    bias, skipped = low_band(low), skipped_pairs(monkeypatch)
    bias[3], bias[5, 5], bias[6, 200] = torch.finfo().min, -2, -math.inf
    check(*inputs(q_len=200, kv_len=300), attn_mask=bias, theirs=lambda *qkv, attn_mask: stock(*qkv, bias.double()))
    assert set(skipped) == {int((bias <= low).sum()) - 300}


@pytest.mark.parametrize("spoilt", ["q", "k", "v", "bias", "cotangent", "scores"])
def test_a_very_low_bias_hides_nothing_that_would_show(spoilt):
    q, k, v = (x.detach() for x in inputs(q_len=200, kv_len=300))
    bias, cotangent = low_band(-1e4), torch.ones_like(stock(q, k, v))
    if spoilt == "scores":
        k[:, :, 299] *= 2.0**16
    else:
        {"q": q, "k": k, "v": v, "bias": bias, "cotangent": cotangent}[spoilt][..., -1, 0] = math.nan

    def results(attend):
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        out = attend(*leaves)
        return out, *torch.autograd.grad(out, leaves, cotangent)

    unskipped = results(lambda *qkv: zl.attention(*qkv, score=lambda s, b, h, i, j: s + bias[i, j]))
    torch.testing.assert_close(results(lambda *qkv: sdpa(*qkv, bias)), unskipped, equal_nan=True)


@pytest.mark.parametrize("hidden", [False, -math.inf])
def test_empty_blocks_are_not_read(hidden):
    q, k, v = inputs(kv_len=700)
    mask = torch.zeros(Q_LEN, 700) if hidden else torch.ones(Q_LEN, 700, dtype=torch.bool)
    mask[:, 100:] = hidden
    v[:, :, 512:] = math.nan  # a weight of 0 would not hide this
    torch.testing.assert_close(sdpa(q, k, v, mask), stock(q, k[:, :, :100], v[:, :, :100]))


def test_is_causal_applies_besides_a_mask():
    def both(q, k, v, mask, is_causal):
        return stock(q, k, v, mask.masked_fill(~TRIANGLE, False if mask.dtype == torch.bool else -math.inf))

    for mask in (torch.rand(Q_LEN, KV_LEN) < 0.7, torch.randn(Q_LEN, KV_LEN)):
        check(*inputs(), mask, is_causal=True, theirs=both)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("lengths", [(Q_LEN, KV_LEN), (KV_LEN, Q_LEN)])
def test_causal_biases(make, lengths):
    dense = torch.ones(lengths, dtype=torch.bool).tril(lengths[1] - lengths[0] if make is causal_lower_right else 0)
    tensors = inputs(q_len=lengths[0], kv_len=lengths[1])
    check(*tensors, ours=lambda *x: sdpa(*x, make(*lengths)), theirs=lambda *x: stock(*x, dense))
    check(*tensors, ours=lambda *x: sdpa(*x, make(*lengths), 0, True), theirs=lambda *x: stock(*x, dense.tril()))


def test_bfloat16_takes_a_float32_mask():
    q, k, v = (x.bfloat16() for x in inputs())
    bias = torch.randn(Q_LEN, KV_LEN)
    expected = stock(q.double(), k.double(), v.double(), bias.double())
    torch.testing.assert_close(sdpa(q, k, v, bias), expected.bfloat16(), atol=0.03, rtol=0)


def test_dropout_drops_weights_and_scales_the_rest():
    q, k, _ = inputs(kv_len=SIZE)
    identity = torch.eye(SIZE)  # so that the result is the weights
    torch.manual_seed(1)
    dropped = sdpa(q, k, identity, dropout_p=0.25)
    torch.testing.assert_close(dropped, stock(q, k, identity) * (dropped != 0) / 0.75)
    assert 0.22 < (dropped == 0).float().mean() < 0.28
    torch.manual_seed(1)
    assert torch.equal(dropped, sdpa(q, k, identity, dropout_p=0.25))
    assert not sdpa(q, k, identity, dropout_p=1).any()


def test_it_compiles_whole_with_dynamic_lengths():
    compiled = torch.compile(sdpa, fullgraph=True, dynamic=True, backend="eager")
    for q_len, stance in ((Q_LEN, "default"), (50, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            check(*inputs((2, 6), (2, 3), q_len=q_len), torch.randn(q_len, KV_LEN), ours=compiled, enable_gqa=True)


def test_vmap():
    tensors = *inputs(), torch.randn(2, Q_LEN, KV_LEN)
    check(*tensors, ours=torch.vmap(sdpa), theirs=lambda q, k, v, bias: stock(q, k, v, bias[:, None]))


def test_bad_arguments_are_named():
    q, k, v = inputs()
    for arguments, error, message in [
        ((q.numpy(), k, v), TypeError, "query must be a tensor, but is a ndarray"),
        ((q, k[0, 0, 0], v), ValueError, r"key has shape \(16,\)"),
        ((q, k[:, :2], v[:, :2]), ValueError, r"key \(2, 2, 75, 16\).*enable_gqa=True"),
        ((q, k, v, TRIANGLE.int()), TypeError, "attn_mask is torch.int32"),
        ((q, k, v, TRIANGLE.T), ValueError, r"\(75, 37\), which does not broadcast to \(2, 4, 37, 75\)"),
        ((q, k, v, causal_lower_right(5, 6)), ValueError, "5 queries and 6 keys, not 37 and 75"),
    ]:
        with pytest.raises(error, match=message):
            sdpa(*arguments)
