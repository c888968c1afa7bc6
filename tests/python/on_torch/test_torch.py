"""What is particular to PyTorch's tensors, on the CPU and on a GPU."""

import numpy as np
import pytest
import torch
from reference import assert_close, bfloat16, dense, random_qkv, to_numpy, to_tensor

import zellige as zl

CAUSAL = zl.masks.causal()
gpu = pytest.mark.gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def device(request):
    return request.param


def assert_matches(out, qkv, mask=None, **options):
    assert_close(to_numpy(out), dense(*qkv, mask, **options)[0])


def test_a_fused_projection_is_read_in_place(device):
    fused = torch.randn(2, 150, 3, 4, 64, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    out = zl.attention(*fused.unbind(2), CAUSAL, layout="bshd")
    assert out.is_contiguous()
    assert_matches(out.transpose(1, 2), [to_numpy(x.transpose(1, 2)) for x in fused.unbind(2)], CAUSAL)


def test_captured_tensors_are_read_afresh(device):
    qkv = random_qkv(150, size=64, dtype=bfloat16)
    ids, shift = torch.zeros(150, dtype=torch.int32, device=device), torch.tensor(0, device=device)
    for size in (40, 100):
        ids.copy_(torch.arange(150) // size)
        shift.add_(3)
        out = zl.attention(*to_tensor(qkv, device), lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i + shift))
        assert_matches(out, qkv, zl.masks.chunked(size) & zl.masks.causal(int(shift)))


def test_a_plan_snapshots_a_tensor(device):
    qkv, ids = random_qkv(150), torch.arange(150, device=device) // 40
    plan = zl.plan(zl.masks.documents(ids), 150, 150)
    ids.zero_()
    assert_matches(zl.attention(*to_tensor(qkv, device), plan), qkv, zl.masks.chunked(40))
    assert plan.to_dense().sum() == 3 * 40**2 + 30**2


def test_lazily_negated_expanded_and_misaligned_tensors():
    q, k, v = random_qkv(70, heads=2)
    negated = torch.complex(torch.tensor(q), torch.tensor(-q)).conj().imag
    expanded = torch.tensor(k[:, :1]).expand(k.shape)
    misaligned = torch.frombuffer(bytearray(b"\0" + v.tobytes()), dtype=torch.float32, offset=1).view(v.shape)
    assert negated.is_neg()
    assert_matches(zl.attention(negated, expanded, torch.tensor(v)), (q, k[:, :1].repeat(2, axis=1), v))
    assert_matches(zl.attention(torch.tensor(q), torch.tensor(k), misaligned), (q, k, v))


def test_a_plain_call_takes_the_direct_path(monkeypatch):
    qkv = random_qkv(3, 200, batch=2, heads=4, kv_heads=2)
    window = zl.masks.window(70)
    plan, swapped = zl.plan(window, 3, 200), [torch.tensor(x).transpose(1, 2) for x in qkv]
    monkeypatch.delattr("zellige._core.attention_into")
    out = zl.attention(*swapped, plan, scale=0.3, q_offset=150, layout="bshd")
    assert_matches(out.transpose(1, 2), qkv, window, scale=0.3, q_offset=150)


def freed(x):
    view = torch.cat([x, x])[1:]
    view.untyped_storage().resize_(0)
    return view


def with_a_tangent(x):
    with torch.autograd.forward_ad.dual_level():
        zl.attention(torch.autograd.forward_ad.make_dual(x, x), x, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: zl.attention(x, freed(x), x), TypeError, "k has no plain strided memory"),
        (with_a_tangent, ValueError, "q has a forward-mode gradient"),
        (lambda x: zl.attention(x, x.numpy(), x), TypeError, "q is a PyTorch tensor but k is a NumPy array"),
        (lambda x: zl.attention(x, x, x.to("meta")), ValueError, "v is on meta"),
        (lambda x: zl.attention(x, x.to_sparse(), x), TypeError, "k has no plain strided memory"),
        (lambda x: zl.attention(x.to(torch.complex64), x, x), TypeError, "q has dtype torch.complex64"),
        (lambda x: zl.attention(x, x, x, scale=torch.tensor(1.0)), TypeError, "scale must be a Python or NumPy number"),
    ],
)
def test_tensors_that_cannot_be_read_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(1, 1, 8, 16))


def test_a_compiled_function_may_call_attention(device):
    def block(q, k, v):
        return zl.attention(q * 2, k, v, lambda b, h, i, j: j <= i) * 0.5

    compiled = torch.compile(block, backend="eager")
    for length in (70, 100):
        qkv = random_qkv(length)
        assert_matches(compiled(*to_tensor(qkv, device)) * 2, qkv, CAUSAL, scale=0.5)


@gpu
def test_mixed_devices_are_refused():
    x = torch.ones(1, 1, 8, 16)
    with pytest.raises(ValueError, match="k is on cpu, but q is on cuda"):
        zl.attention(x.cuda(), x, x)


@gpu
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_more_blocks_than_multiprocessors(size, dtype):
    qkv = random_qkv(1500, batch=2, heads=8, kv_heads=2, size=size, dtype=dtype)
    for mask in (None, CAUSAL, zl.masks.window(200), lambda b, h, i, j: i % 48 <= j % 48):
        assert_matches(zl.attention(*to_tensor(qkv, "cuda"), mask), qkv, mask)


@gpu
def test_work_is_enqueued_on_the_current_stream_without_waiting():
    qkv = random_qkv(300, size=64, dtype=bfloat16)
    q, k, v = to_tensor(qkv, "cuda")
    ids, late_q = torch.arange(300, device="cuda")[None] // 90, torch.zeros_like(q)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        zl.attention(q, k, v, CAUSAL, segment_ids=ids)
        torch.cuda._sleep(2 * 10**9)  # cycles
        late_q.copy_(q)
        out = zl.attention(late_q, k, v, CAUSAL, segment_ids=ids)
        assert not stream.query()
    stream.synchronize()
    assert_matches(out, qkv, CAUSAL & zl.masks.chunked(90))


@gpu
def test_a_cuda_graph_keeps_its_plan_and_follows_new_ids():
    qkv, plan = random_qkv(300, size=64, dtype=bfloat16), zl.plan(CAUSAL, 300, 300)
    tensors, positions = to_tensor(qkv, "cuda"), torch.arange(300, device="cuda")[None]
    ids, graph = positions // 90, torch.cuda.CUDAGraph()
    zl.attention(*tensors, plan)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # JAX's threads may be at work
        planned, by_ids = zl.attention(*tensors, plan), zl.attention(*tensors, CAUSAL, segment_ids=ids)
        with pytest.raises(ValueError, match="pass tensors on the GPU"):
            zl.attention(*tensors, kv_lens=[5])
    del plan
    ids.copy_(positions // 70)
    graph.replay()
    assert_matches(planned, qkv, CAUSAL)
    assert_matches(by_ids, qkv, CAUSAL & zl.masks.chunked(70))


@gpu
def test_streams_share_a_plan():
    qkv, plan = random_qkv(1000, heads=8, size=64, dtype=bfloat16), zl.plan(CAUSAL, 1000, 1000)
    tensors, outputs = to_tensor(qkv, "cuda"), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(4)] * 3:
        with torch.cuda.stream(stream):
            outputs.append(zl.attention(*tensors, plan))
    del plan
    torch.cuda.synchronize()
    assert_matches(outputs[0], qkv, CAUSAL)
    assert all(torch.equal(out, outputs[0]) for out in outputs)
