"""Training steps on ordinary tensors take the direct path, and autograd treats them as it does any other."""

import pytest

import zellige as zl
from zellige import _ops

torch = pytest.importorskip("torch")
F = torch.nn.functional

CAUSAL = zl.masks.causal()
# Ours, PyTorch's, and the arguments' shapes.
CASES = {
    "attention": (
        lambda q, k, v: zl.attention(q, k, v, CAUSAL),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [(2, 3, 19, 16)] * 3,
    ),
    "matmul": (zl.matmul, torch.matmul, [(2, 19, 7), (7, 5)]),
    "layer_norm": (zl.layer_norm, lambda x, *rest: F.layer_norm(x, (21,), *rest), [(5, 21), (21,), (21,)]),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
pytestmark = [pytest.mark.parametrize("case", CASES), pytest.mark.parametrize("device", DEVICES)]


def leaves(case, device):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, device=device) + 1) for shape in CASES[case][2]]


def assert_right_gradients(case, out, inputs):
    # Its last axis is not the dense one, so attention replaces it before it runs.
    cotangent = torch.randn(out.mT.shape, device=out.device).mT
    exact = [x.detach().double().requires_grad_() for x in inputs]
    expected = torch.autograd.grad(CASES[case][1](*exact), exact, cotangent.double())
    for got, wanted in zip(torch.autograd.grad(out, inputs, cotangent), expected, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=1e-4, atol=1e-4)


def test_neither_pass_takes_the_general_path(case, device, monkeypatch):
    inputs = leaves(case, device)
    CASES[case][0](*inputs)  # the first call loads the adapter
    monkeypatch.setattr(_ops, "_half_for", lambda library: pytest.fail("the general path was taken"))
    for _ in range(2):  # the second finds its results' types remembered
        assert_right_gradients(case, CASES[case][0](*inputs), inputs)


def test_a_call_without_gradients_leaves_the_next_its_residuals(case, device):
    inputs = leaves(case, device)
    with torch.no_grad():
        assert not CASES[case][0](*inputs).requires_grad
    assert_right_gradients(case, CASES[case][0](*inputs), inputs)


def test_saved_tensors_go_through_hooks(case, device):
    inputs, packed = leaves(case, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x.clone()) or packed[-1], lambda x: x):
        out = CASES[case][0](*(copies := [x.clone() for x in inputs]))
    for copy in copies:
        copy.data.fill_(float("nan"))
    assert_right_gradients(case, out, inputs)


def test_an_input_that_changed_since_is_refused(case, device):
    inputs = leaves(case, device)
    out = CASES[case][0](*inputs)
    with torch.no_grad():
        inputs[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
