"""Where the bodies of test_gpu_*.py run: PyTorch and JAX on a GPU, and on the CPU so that CI finds their mistakes."""

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from reference import TOLERANCES

# Of the largest expected value. Tensor cores round the weights and their gradients before each product.
GRADIENT_TOLERANCES = {"float32": 3e-5, "float16": 4e-3, "bfloat16": 3e-2}


class Torch:
    def __init__(self, is_gpu):
        self.is_gpu, self.device = is_gpu, "cuda" if is_gpu else "cpu"

    def give(self, array):
        bits = torch.tensor(np.ascontiguousarray(array).view(f"i{array.itemsize}"), device=self.device)
        return bits.view(getattr(torch, array.dtype.name)).reshape(array.shape)

    def take(self, tensor):
        assert tensor.device.type == self.device
        name = str(tensor.dtype).removeprefix("torch.")
        return tensor.detach().cpu().double().numpy().astype(getattr(ml_dtypes, name, name))

    def call(self, function, *arrays):
        return jax.tree.map(self.take, function(*map(self.give, arrays)))

    def both_passes(self, function, arrays, cotangent):
        leaves = [self.give(array).requires_grad_() for array in arrays]
        out = function(*leaves)
        return [self.take(x) for x in (out, *torch.autograd.grad(out, leaves, self.give(cotangent)))]

    def captured(self, call):
        """A function that repeats the call as a CUDA graph, and gives its results."""
        if not self.is_gpu:
            return call
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            call()  # compiles and plans
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            results = call()
        return lambda: (graph.replay(), results)[1]


class Jax:
    def __init__(self, is_gpu):
        self.is_gpu, self.platform = is_gpu, "gpu" if is_gpu else "cpu"

    def give(self, array):
        return jax.device_put(array, jax.devices(self.platform)[0])

    def take(self, array):
        assert {device.platform for device in array.devices()} == {self.platform}
        return np.asarray(array)

    def call(self, function, *arrays):
        with jax.default_matmul_precision("highest"):  # or float32 is rounded to tf32
            return jax.tree.map(self.take, jax.jit(function)(*map(self.give, arrays)))

    def both_passes(self, function, arrays, cotangent):
        def both(cotangent, *arrays):
            out, pull_back = jax.vjp(function, *arrays)
            return [out, *pull_back(cotangent)]

        return self.call(both, cotangent, *arrays)


def everywhere(cases=None, kinds=(Torch, Jax)):
    """Gives a test a `place`, and a `case` from the dict if there is one. The CPU runs each case in one framework."""
    parameters = []
    for number, (name, case) in enumerate((cases or {"": None}).items()):
        for kind in kinds:
            for is_gpu in [True, False] if number == 0 or kind is kinds[number % len(kinds)] else [True]:
                label = f"{kind.__name__.lower()}-{'gpu' if is_gpu else 'cpu'}-{name}".rstrip("-")
                values = (kind(is_gpu), case) if cases else (kind(is_gpu),)
                parameters.append(pytest.param(*values, id=label, marks=[pytest.mark.gpu] * is_gpu))
    return pytest.mark.parametrize(("place", "case") if cases else ("place",), parameters)


def normal(*shapes, dtype=ml_dtypes.bfloat16, mean=0.3, seed=0):
    random = np.random.default_rng(seed)
    return [random.normal(mean, 1, shape).astype(dtype) for shape in shapes]


def assert_near(got, expected, tolerance, what="the result"):
    assert got.shape == expected.shape, what
    gaps = np.abs(got.astype(np.float64) - expected) / np.abs(expected).max()
    wrong = np.argwhere(~(gaps <= tolerance))
    # Where the errors lie tells which tile or warp made them.
    assert not len(wrong), (
        f"{what} has an error of {gaps.max():.1e} > {tolerance:.1e} in {len(wrong)} of {got.size} elements, "
        f"from {wrong.min(0)} to {wrong.max(0)} of {got.shape}"
    )


def in_float64(place, function, arrays):
    """A cotangent, and the result and the gradients for it, by PyTorch's own ops."""
    wide = Torch(place.is_gpu)
    leaves = [wide.give(array.astype(np.float64)).requires_grad_() for array in arrays]
    out = function(*leaves)
    (cotangent,) = normal(out.shape, dtype=arrays[0].dtype, seed=1)
    gradients = torch.autograd.grad(out, leaves, wide.give(cotangent.astype(np.float64)))
    return cotangent, [wide.take(x) for x in (out, *gradients)]


def assert_both_passes(results, expected, arrays):
    name = arrays[0].dtype.name
    assert [x.dtype for x in results] == [x.dtype for x in (arrays[0], *arrays)]
    assert_near(results[0], expected[0], TOLERANCES[name])
    for number in range(len(arrays)):
        assert_near(results[1 + number], expected[1 + number], GRADIENT_TOLERANCES[name], f"gradient {number}")


def check(place, ours, reference, *arrays):
    """Compares the result of `ours`, and its gradient for each array, with those of `reference` in float64."""
    cotangent, expected = in_float64(place, reference, arrays)
    assert_both_passes(place.both_passes(ours, arrays, cotangent), expected, arrays)
