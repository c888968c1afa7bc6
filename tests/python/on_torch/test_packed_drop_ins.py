"""The drop-ins for flash_attn and torch.nn.attention.varlen, against dense float64 attention."""

import functools
import inspect

import pytest
import torch
from frameworks import needs_recent_dynamo
from varlen_reference import assert_near, assert_trains, bounds_of, dense, packed_qkv

from zellige.torch import flash_attn, varlen, varlen_attn

CU_Q, CU_K = (torch.as_tensor(bounds_of(x)) for x in ([70, 0, 1, 90, 5], [140, 9, 33, 60, 0]))
SLOPES = torch.linspace(0.01, 0.3, 20).reshape(5, 4)


def expected(cu_q, cu_k, q, k, v, *, left=None, right=None, slopes=None, kv_lens=None, **options):
    """The last query of a sequence stands at its last key."""

    def mask(b, h, i, j):
        return (j >= (0 if left is None else i - left)) & (j <= (j if right is None else i + right))

    score = None if slopes is None else lambda s, b, h, i, j: s - slopes.expand(5, 4)[b, h] * (i - j).abs()
    offsets = (cu_k.diff() if kv_lens is None else kv_lens) - cu_q.diff()
    out, lse = dense(q, k, v, cu_q, cu_k, mask, score=score, q_offset=offsets, kv_lens=kv_lens, **options)
    return out, lse.T


CASES = [
    ({}, {}),
    ({"causal": True}, {"right": 0}),
    ({"causal": True, "window_size": (20, 7)}, {"left": 20, "right": 0}),
    ({"window_size": (0, -1)}, {"left": 0}),
    ({"window_size": [-1, 3], "softmax_scale": 0.1}, {"right": 3, "scale": 0.1}),
    ({"causal": True, "alibi_slopes": SLOPES, "softcap": 3.0}, {"right": 0, "slopes": SLOPES, "soft_cap": 3.0}),
    (
        {"window_size": (9, 9), "alibi_slopes": SLOPES[1], "softcap": 3.0},
        {"left": 9, "right": 9, "slopes": SLOPES[1], "soft_cap": 3.0},
    ),
]


@pytest.mark.parametrize(("options", "meaning"), CASES)
def test_flash_attn_varlen_func(options, meaning):
    def attend(q, k, v):
        return flash_attn.flash_attn_varlen_func(q, k, v, CU_Q, CU_K, 90, 140, return_attn_probs=True, **options)[:2]

    assert_trains(attend, functools.partial(expected, CU_Q, CU_K, **meaning), packed_qkv(170, 242))


@pytest.mark.parametrize(("options", "meaning"), CASES)
@pytest.mark.parametrize(("q_len", "kv_len"), [(30, 75), (70, 40)])
def test_flash_attn_func(options, meaning, q_len, kv_len):
    def attend(*qkv):
        batched = (x.unflatten(0, (5, -1)) for x in qkv)
        out, lse, _ = flash_attn.flash_attn_func(*batched, return_attn_probs=True, **options)
        assert lse.shape == (5, 4, q_len)
        return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)

    bounds = torch.arange(6) * q_len, torch.arange(6) * kv_len
    assert_trains(attend, functools.partial(expected, *bounds, **meaning), packed_qkv(5 * q_len, 5 * kv_len))


def test_stacked_inputs():
    q, k, v = packed_qkv(100, kv_heads=4)
    cu, qkv = torch.tensor([0, 50, 100]), torch.stack([q, k, v], 1)
    batched = qkv.unflatten(0, (2, 50))
    for out in (
        flash_attn.flash_attn_qkvpacked_func(batched, 0.0, None, True).flatten(0, 1),
        flash_attn.flash_attn_kvpacked_func(batched[:, :, 0], batched[:, :, 1:], causal=True).flatten(0, 1),
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv, cu, 50, 0.0, None, True),
        flash_attn.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], cu, cu, 50, 50, causal=True),
    ):
        assert_near(out, expected(cu, cu, q, k, v, right=0)[0])


def test_dropout_follows_the_generator():
    q, cu = torch.zeros(120, 4, 24), torch.tensor([0, 96, 120])
    one_hot = torch.eye(24).repeat(5, 1)[:, None].expand(-1, 4, -1)

    def weights(seed):
        torch.manual_seed(seed)
        return flash_attn.flash_attn_varlen_func(q, q, one_hot, cu, cu, 96, 96, 0.25)[96:]

    kept = weights(0) != 0
    assert_near(weights(0), kept / (24 * 0.75))
    assert kept.float().mean() == pytest.approx(0.75, abs=0.04)
    assert not torch.equal(weights(1) != 0, kept)


@pytest.mark.parametrize(
    ("window", "meaning"), [((-1, -1), {}), ((-1, 0), {"right": 0}), ((5, 0), {"left": 5, "right": 0})]
)
@pytest.mark.parametrize("used", [None, torch.tensor([100, 9, 0, 60, 0])])
def test_varlen_attn(window, meaning, used):
    options = {"window_size": window, "enable_gqa": True, "seqused_k": used, "return_aux": varlen.AuxRequest(lse=True)}
    attend = lambda q, k, v: varlen_attn(q, k, v, CU_Q, CU_K, 90, 140, **options)  # noqa: E731
    arrays = packed_qkv(170, 242)
    assert_trains(attend, functools.partial(expected, CU_Q, CU_K, kv_lens=used, **meaning), arrays)
    out = torch.empty(170, 4, 24)
    assert varlen.varlen_attn_out(out, *arrays, CU_Q, CU_K, 90, 140, **options)[0] is out
    assert torch.equal(out, attend(*arrays)[0])


def test_pages():
    q, k, v = packed_qkv(170, 242)
    lengths, table = CU_K.diff(), torch.randperm(45, generator=torch.Generator().manual_seed(0)).view(5, 9).int()
    k_pages, v_pages = torch.full((2, 45, 16, 2, 24), torch.nan)
    for b, length in enumerate(lengths.tolist()):
        j = torch.arange(length)
        k_pages[table[b, j // 16], j % 16], v_pages[table[b, j // 16], j % 16] = k[CU_K[b] + j], v[CU_K[b] + j]
        table[b, -(-length // 16) :] = -7
    arguments, exact = (q, k_pages, v_pages, CU_Q), expected(CU_Q, CU_K, q, k, v, right=0)[0]
    attend = functools.partial(flash_attn.flash_attn_varlen_func, *arguments, CU_K, 90, 140, causal=True)
    assert_near(attend(block_table=table), exact)
    options = {"window_size": (-1, 0), "enable_gqa": True, "seqused_k": lengths, "block_table": table}
    assert_near(varlen_attn(*arguments, None, 90, 140, **options), exact)
    table[2, 1] = 45
    with pytest.raises(ValueError, match="page 45"):
        attend(block_table=table)


@needs_recent_dynamo
def test_compiled():
    def attend(q, k, v):
        options = {"window_size": (9, 9), "alibi_slopes": SLOPES, "softcap": 3.0}
        out, lse, _ = flash_attn.flash_attn_varlen_func(q, k, v, CU_Q, CU_K, 90, 140, return_attn_probs=True, **options)
        plain = varlen_attn(q, k, v, CU_Q, CU_K, 90, 140, enable_gqa=True)
        return out + plain + flash_attn.flash_attn_func(q[None], k[None], v[None], causal=True)[0], lse

    def exact(*qkv):
        out, lse = expected(CU_Q, CU_K, *qkv, left=9, right=9, slopes=SLOPES, soft_cap=3.0)
        whole = expected(torch.tensor([0, 170]), torch.tensor([0, 242]), *qkv, right=0)[0]
        return out + expected(CU_Q, CU_K, *qkv)[0] + whole, lse

    assert_trains(torch.compile(attend, fullgraph=True, backend="aot_eager"), exact, packed_qkv(170, 242))


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="its arguments have changed between releases")
def test_varlen_attn_has_the_arguments_of_pytorch():
    from torch.nn.attention import varlen as upstream

    def arguments(function):
        return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]

    assert arguments(varlen_attn) == arguments(upstream.varlen_attn)
    assert sorted(upstream.__all__) == varlen.__all__


def test_refusals():
    q, k, v = packed_qkv(170, 242)
    attend = functools.partial(flash_attn.flash_attn_varlen_func, q, k, v, CU_Q, CU_K, 90, 140)
    for call, message in [
        (lambda: attend(window_size=4), r"\(left, right\)"),
        (lambda: attend(alibi_slopes=SLOPES[:2]), r"\[4\] or \[5, 4\]"),
        (lambda: flash_attn.flash_attn_func(q, k, v), r"q must be \[B, S, H, D\]"),
        (lambda: flash_attn.flash_attn_varlen_qkvpacked_func(k[:, :, None], CU_K, 140), r"\[T, 3, H, D\]"),
        (lambda: varlen_attn(q, k, v, CU_Q, CU_K, 90, 140), "enable_gqa"),
        (lambda: varlen_attn(q, k, v, CU_Q, CU_K[1:], 90, 140, enable_gqa=True), "5 sequences of queries, but 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
