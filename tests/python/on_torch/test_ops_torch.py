"""The library's ops as PyTorch's own: compiled, transformed, checkpointed and in workers."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from frameworks import Operators
from reference import finish
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils import checkpoint

import zellige as zl


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def normal(request):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: (torch.randn(shape, generator=generator) + 1).to(request.param).requires_grad_()


def ours(x, w, weight):
    return zl.layer_norm(zl.matmul(x, w, out_dtype=torch.float32), weight, eps=1e-3)


def theirs(x, w, weight):
    return F.layer_norm(x @ w, weight.shape, weight, eps=1e-3)


def with_gradients(function, *tensors):
    out = function(*tensors)
    return out, *torch.autograd.grad(out.sin().sum(), tensors)


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, atol=2e-4, rtol=1e-4)


def test_opcheck(normal):
    tensors = normal(6, 20), normal(20, 20), normal(20)
    with Operators() as seen:
        ours(*tensors)
    assert len(seen.calls) == 2
    for operator, (key, tensors, *rest) in seen.calls:
        torch.library.opcheck(operator, (key, [x.detach().requires_grad_() for x in tensors], *rest))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_all_lengths(normal, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=counter)
    for length in 6, 11, 70:
        tensors = normal(2, length, 20), normal(20, 20), normal(20)
        assert_same(with_gradients(compiled, *tensors), with_gradients(theirs, *tensors))
    assert counter.frame_count == 1


def test_a_compiled_graph_notices_other_options(normal):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, eps: zl.rms_norm(x, eps=eps), fullgraph=True, backend="aot_eager")
    x = normal(6, 20)
    for eps in 1e-3, 1.0, 5.0:
        assert_same(compiled(x, eps), F.rms_norm(x, [20], eps=eps))


def test_an_exported_program_trains(normal):
    class Layer(torch.nn.Module):
        forward = staticmethod(ours)

    tensors = normal(6, 20), normal(20, 20), normal(20)
    exported = torch.export.export(Layer(), tensors).module()
    assert_same(with_gradients(exported, *tensors), with_gradients(theirs, *tensors))


def test_func_grad_vjp_and_vmap(normal):
    def gradients(function):
        return torch.func.grad(lambda *tensors: function(*tensors).sin().sum(), argnums=(0, 1, 2))

    def mapped(function):
        return torch.vmap(torch.vmap(function, (None, 2, None)), (0, None, 1), out_dims=1)

    plain, batched = (normal(6, 20), normal(20, 20), normal(20)), (normal(2, 6, 20), normal(20, 20, 3), normal(20, 2))
    for use in (
        lambda f: gradients(f)(*plain),
        lambda f: torch.func.vjp(f, *plain)[1](plain[0]),
        lambda f: torch.func.jacrev(f, argnums=2)(*plain),
        lambda f: with_gradients(mapped(f), *batched),
        lambda f: gradients(mapped(f))(*batched),
        lambda f: mapped(gradients(f))(*batched),
    ):
        assert_same(use(ours), use(theirs))


def test_a_map_is_one_launch(normal):
    x = normal(5, 6, 20)
    before = zl.stats()["launches"]
    torch.vmap(zl.rms_norm)(x)
    assert zl.stats()["launches"] == before + 1


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_narrows_products_only(normal, compiled):
    def layer(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            return zl.matmul(x, w), zl.matmul_layer_norm(x, w), zl.layer_norm(x)

    x, w = normal(6, 20), normal(20, 20)
    product, fused, norm = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x, w)
    assert (fused.dtype, norm.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(product, x.bfloat16() @ w.bfloat16())
    expected = torch.ones(6, 20).to(w) @ w.T
    torch.testing.assert_close(torch.autograd.grad(product.sum(), x)[0], expected, atol=0.2, rtol=0)


@pytest.mark.parametrize(("keeps", "launches_again"), [(False, 2), (True, 0)])
def test_checkpointing(normal, keeps, launches_again):
    def policy(context, operator, *args, **kwargs):
        return operator.namespace == "zellige"

    contexts = (
        (lambda: checkpoint.create_selective_checkpoint_contexts(policy)) if keeps else checkpoint.noop_context_fn
    )

    def checkpointed(*tensors):
        return checkpoint.checkpoint(ours, *tensors, use_reentrant=False, context_fn=contexts)

    tensors = normal(6, 20), normal(20, 20), normal(20)
    counts = [zl.stats()["launches"]]
    for function in ours, checkpointed:
        assert_same(with_gradients(function, *tensors), with_gradients(theirs, *tensors))
        counts.append(zl.stats()["launches"])
    assert counts[2] - counts[1] == counts[1] - counts[0] + launches_again


def test_a_result_may_change_before_the_backward_pass_but_an_input_may_not(normal):
    x, w = normal(6, 20), normal(20, 20)
    assert_same(
        with_gradients(lambda *t: zl.matmul(*t).relu_(), x, w), with_gradients(lambda x, w: (x @ w).relu(), x, w)
    )
    out = zl.matmul(y := x + 1, w)
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_other_derivatives_are_refused(normal):
    x = normal(6, 20)
    (gradient,) = torch.autograd.grad(zl.rms_norm(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"\[rms_norm_backward\] zellige has no second derivatives"):
        gradient.sum().backward()
    with pytest.raises(ValueError, match="forward-mode"):
        torch.func.jvp(zl.rms_norm, (x,), (x,))
    for mode in contextlib.nullcontext(), Operators():
        with torch.autograd.forward_ad.dual_level(), mode, pytest.raises(ValueError, match="forward-mode"):
            zl.rms_norm(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))


def test_meta_tensors_and_inference_mode():
    out = zl.matmul(torch.empty(3, 6, 20, device="meta"), torch.empty(20, 7, device="meta"), torch.ones(()))
    assert (out.shape, out.device.type) == ((3, 6, 7), "meta")
    with torch.inference_mode():
        x = torch.randn(6, 20)
        assert_same(zl.rms_norm(x), F.rms_norm(x, [20], eps=1e-6))


def test_an_eager_call_imports_neither_dynamo_nor_jax(python):
    source = """
        import sys, zellige as zl
        assert "torch" not in sys.modules
        import torch
        x = torch.ones(2, 3, requires_grad=True)
        zl.matmul(x, x.T).sum().backward()
        assert not {"torch._dynamo", "jax"} & sys.modules.keys()
    """
    finish(python(source))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_dataloader_workers():
    batches = list(torch.randn(4, 300, 400))
    expected = [zl.layer_norm(batch) for batch in batches]  # so the parent's threads have started
    loader = torch.utils.data.DataLoader(batches, None, num_workers=1, collate_fn=zl.layer_norm, timeout=60)
    assert_same(list(loader), expected)


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_values():
    tensors = [torch.randn(shape, device="cuda") for shape in ((6, 20), (20, 20), (20,))]
    ours(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        out = ours(*tensors)
    tensors[0].normal_()
    graph.replay()
    assert_same(out, theirs(*tensors))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: zl.attention(x, x.sin(), x, zl.masks.causal(), score=lambda s, b, h, i, j: s * x[h, j, 0]),
        lambda x: zl.rms_norm(zl.matmul(x, x.mT)),
    ],
    ids=["attention", "linear"],
)
def test_a_vectorised_jacobian(function):
    x = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0)) + 0.5
    vectorised, looped = (torch.autograd.functional.jacobian(function, x, vectorize=each) for each in (True, False))
    torch.testing.assert_close(vectorised, looped)
