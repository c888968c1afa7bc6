"""`zl.linear`, and the fused layers that `accelerate` uses, against float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from emulator import with_emulator
from frameworks import all_frameworks, differentiable_frameworks
from reference import DTYPES, finish

import zellige as zl
from zellige import _ops
from zellige._ops import layers


def normal(*shape, mean=1.0, dtype=np.float32):
    return np.random.default_rng([len(shape), *shape]).normal(mean, 1, shape).astype(dtype)


@all_frameworks
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [(), (1,), (3, 43), (0,)])
def test_linear(framework, rows, dtype):
    x, weight, bias = (normal(*shape, dtype=dtype) for shape in ((*rows, 77), (131, 77), (131,)))
    expected = x.astype(np.float64) @ weight.astype(np.float64).T + bias.astype(np.float64)
    result = framework.call(zl.linear, x, weight, bias)
    assert (result.dtype, result.shape) == (x.dtype, expected.shape)
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=2e-6 if dtype is np.float32 else 8e-3)


@differentiable_frameworks
@pytest.mark.parametrize("rows", [(), (3, 43)])
def test_the_gradients_of_linear(framework, rows):
    arrays, cotangent = [normal(*rows, 77), normal(131, 77), normal(131)], normal(*rows, 131)
    wide = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    expected = torch.autograd.grad(F.linear(*wide), wide, torch.tensor(cotangent, dtype=torch.float64))
    for got, wanted in zip(framework.gradients(zl.linear, arrays, cotangent), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)


@pytest.mark.parametrize("number", range(3))
def test_one_gradient_alone_is_right_eagerly_compiled_and_transformed(number):
    arrays = [torch.tensor(normal(*shape)) for shape in ((3, 5, 7), (9, 7), (9,))]

    def loss(linear, x):
        return linear(*arrays[:number], x, *arrays[number + 1 :]).square().sum()

    expected = torch.func.grad(lambda x: loss(F.linear, x))(arrays[number])
    leaf = arrays[number].clone().requires_grad_()
    for run in loss, torch.compile(loss, backend="aot_eager"):
        torch.testing.assert_close(torch.autograd.grad(run(zl.linear, leaf), leaf)[0], expected, rtol=1e-5, atol=0)
    batched = torch.func.vmap(torch.func.grad(lambda x: loss(zl.linear, x)))(arrays[number][None])
    torch.testing.assert_close(batched[0], expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 70])
def test_misaligned_weights_are_read_where_they_lie(dtype, rows, monkeypatch):
    weight, x = (torch.tensor(normal(*shape)).round().to(dtype) for shape in ((50, 70), (rows, 70)))
    stored = bytearray(b"\0" + weight.view(torch.uint8).numpy().tobytes())
    misaligned = torch.frombuffer(stored, dtype=dtype, offset=1).view(weight.shape)
    monkeypatch.setattr(torch.Tensor, "clone", None)
    assert torch.equal(zl.linear(x, misaligned), (x.double() @ weight.double().T).to(dtype))


def test_a_misaligned_tensor_is_not_written():
    @zl.kernel
    def clear(x):
        for part in zl.grid(len(x)):
            x[part] = 0

    with pytest.raises(ValueError, match="is written in place, but is misaligned"):
        clear(torch.frombuffer(bytearray(33), dtype=torch.float32, offset=1))


def test_linear_names_its_faults():
    with pytest.raises(ValueError, match=r"weight \[out, in\], but they are \[3, 4\] and \[4, 5\]"):
        zl.linear(normal(3, 4), normal(4, 5))
    with pytest.raises(ValueError, match=r"\[linear\] bias must be float32\[5\]"):
        zl.linear(normal(3, 4), normal(5, 4), normal(1))
    with pytest.raises(TypeError, match=r"\[linear\] weight is float64"):
        zl.linear(normal(3, 4), normal(5, 4, dtype=np.float64))


def assert_follows(ours, reference, arrays, count):
    """In its result, and in the gradients of the first `count` arrays."""
    sides = []
    for function, dtype in (ours, torch.float32), (reference, torch.float64):
        leaves = [torch.tensor(x).to(dtype).requires_grad_(n < count) for n, x in enumerate(arrays)]
        result = function(*leaves)
        sides.append(
            [result, *torch.autograd.grad(result, leaves[:count], torch.tensor(normal(*result.shape)).to(dtype))]
        )
    for got, wanted in zip(*sides, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=1e-5, atol=1e-5)


ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_gated_activation(name):
    both = normal(2, 37, 2, 101) * 4
    both[0, 0, 0, :4] = 200, -200, 1e6, -1e6
    assert_follows(
        lambda x: (
            _ops.call(layers.gated(name), x[:, 1:, 0], x[:, :-1, 1])[0]
            + _ops.call(layers.gated(name), x[0, 0, 0], x[0, 0, 1])[0]
        ),
        lambda x: ACTIVATIONS[name](x[:, 1:, 0]) * x[:, :-1, 1] + ACTIVATIONS[name](x[0, 0, 0]) * x[0, 0, 1],
        [both],
        1,
    )


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@pytest.mark.parametrize(("shape", "angles"), [((2, 3, 19, 22), (1, 1, 19, 22)), ((2, 19, 3, 64), (2, 19, 1, 64))])
def test_rotary_embedding(shape, angles):
    arrays = [normal(*shape), normal(*angles), normal(*angles, mean=-2)]
    assert_follows(lambda *given: _ops.call(layers.rotation(False), *given)[0], rotated, arrays, 1)


def test_on_the_emulator(python):
    source = """
        import numpy as np
        from zellige import _ops
        from zellige._ops import layers

        x, y, cos = np.random.default_rng(0).normal(1, 1, (3, 2, 3, 19, 22)).astype(np.float32)
        for op, arguments in [
            (layers.LINEAR, (x, y[0, 0], None)),
            (layers.gated("silu"), (x, y)),
            (layers._gated_backward((True, True), "gelu"), (x, y, cos)),
            (layers.rotation(True), (x, y[:1, :1], cos[:1, :1])),
        ]:
            on_gpu = _ops.call(op, x.view(_ops.ForGpu), *arguments[1:])
            np.testing.assert_allclose(on_gpu, _ops.call(op, *arguments), rtol=1e-5, atol=1e-5)
    """
    finish(python(source, **with_emulator()))
