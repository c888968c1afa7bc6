"""The recurrent layers and all their gradients, against loops over the tokens in float64."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from emulator import HERE, with_emulator
from frameworks import Jax, Torch, differentiable_frameworks, needs_recent_dynamo
from jax.sharding import NamedSharding, PartitionSpec
from recurrent_reference import LOOPS, PER_TOKEN, exact, make_case
from reference import TOLERANCES, bfloat16

import zellige as zl
from zellige import _ops
from zellige._ops import recurrent

all_layers = pytest.mark.parametrize("layer", LOOPS)
scans = pytest.mark.parametrize("layer", ["gated_delta_rule", "selective_scan", "ssd"])


def differentiate(framework, function, arrays, cotangents, cu_seqlens=None, **options):
    """As `exact`, by a framework's own differentiation of `function`."""
    table = None if cu_seqlens is None else framework.give(cu_seqlens)
    given, cotangents = framework.given(arrays.values()), tuple(framework.given(cotangents))

    def call(*values):
        return function(**dict(zip(arrays, values, strict=True)), cu_seqlens=table, **options)

    if isinstance(framework, Jax):
        results, pull_back = jax.vjp(call, *given)
        gradients = pull_back(cotangents)
    else:
        results = call(*[leaf.requires_grad_() for leaf in given])
        gradients = torch.autograd.grad(results, given, cotangents)
    return dict(zip(["out", "final_state", *arrays], map(framework.take, [*results, *gradients]), strict=True))


def assert_all_close(found, expected):
    for name, array in found.items():
        assert array.shape == expected[name].shape, name
        bound = TOLERANCES[array.dtype.name] * np.abs(expected[name]).max(initial=0)
        np.testing.assert_allclose(array.astype(np.float64), expected[name], 0, bound, equal_nan=False, err_msg=name)


def check(layer, arrays, cotangents, options, framework=None, **more):
    found = differentiate(framework or Torch("cpu"), getattr(zl, layer), arrays, cotangents, **options | more)
    assert_all_close(found, exact(layer, arrays, cotangents, **options | more))
    return found


@all_layers
@pytest.mark.parametrize(("batch", "length"), [(2, 1), (1, 2), (2, 37), (1, 531), (2, 0), (0, 5)])
def test_lengths(layer, batch, length):
    check(layer, *make_case(layer, batch, length))


@all_layers
@differentiable_frameworks
@pytest.mark.parametrize("ends", [[0, 0, 1, 3, 290, 290, 600], [5, 40, 41, 597], [7]], ids=str)
def test_packed_sequences(layer, framework, ends):
    check(layer, *make_case(layer, 1, 600, len(ends) - 1), framework, cu_seqlens=np.array(ends, np.int32))


@all_layers
def test_packed_steps(layer):
    check(layer, *make_case(layer, 1, 7, 5), cu_seqlens=np.array([0, 1, 1, 2, 6, 7]))


@all_layers
def test_with_nothing_optional(layer):
    arrays, cotangents, _ = make_case(layer, 2, 45, groups=4)
    arrays = {name: x for name, x in arrays.items() if name not in ("D", "z", "dt_bias", "bias", "initial_state")}
    if "dt" in arrays:
        arrays["dt"] = np.abs(arrays["dt"]) / 20
    if "k" in arrays:
        arrays["k"] = arrays["k"] / 5
    check(layer, arrays, cotangents, {"scale": 0.3} if "k" in arrays else {})


@scans
def test_wide_heads_in_one_group(layer):
    check(layer, *make_case(layer, 1, 40, heads=3, groups=1, width=150, size=130, channels=21))


@pytest.mark.parametrize(("taps", "dilation"), [(1, 1), (2, 1), (7, 9)])
def test_widths_of_the_convolution(taps, dilation):
    ends = np.array([0, 3, 3, 150])
    arrays, cotangents, options = make_case("causal_conv1d", 1, 150, 3, channels=300, taps=(taps - 1) * dilation + 1)
    arrays["weight"] = arrays["weight"][:, :taps].copy()
    check("causal_conv1d", arrays, cotangents, options, dilation=dilation, cu_seqlens=ends)


@pytest.mark.parametrize("layer", ["selective_scan", "ssd"])
def test_limits_on_dt(layer):
    check(layer, *make_case(layer, 2, 37), dt_limit=(0.05, 0.3))


@all_layers
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_narrow_floats_with_tokens_along_memory(layer, dtype):
    arrays, (d_out, d_state), options = make_case(layer, 2, 150)
    for name in PER_TOKEN & arrays.keys():
        arrays[name] = np.ascontiguousarray((arrays[name] / 4).swapaxes(1, -1), dtype).swapaxes(1, -1)
    found = check(layer, arrays, (d_out.astype(dtype), d_state), options)
    assert (found["out"].dtype, found["final_state"].dtype) == (dtype, np.float32)
    assert all(found[name].dtype == array.dtype for name, array in arrays.items())


def test_ssd_can_keep_its_output_wide():
    arrays, cotangents, options = make_case("ssd", 2, 37)
    arrays["x"] = arrays["x"].astype(bfloat16)
    out, _ = zl.ssd(**arrays, **options, out_dtype=np.float32)
    assert out.dtype == np.float32
    assert_all_close({"out": out}, exact("ssd", arrays, cotangents, **options))


@scans
@pytest.mark.parametrize("strength", [20.0, 1e6])
def test_strong_decays_among_weak_ones(layer, strength):
    arrays, cotangents, options = make_case(layer, 2, 37)
    if layer == "gated_delta_rule":
        arrays["g"][:, 1::7] = -strength
        arrays["g"][0, :, 0] = -strength
        arrays["g"][1, 20] = -np.inf
    else:
        arrays["dt"][:, 1::7] = strength
        arrays["x"][:, 1::7] /= strength
    check(layer, arrays, cotangents, options)


def test_keys_that_are_nearly_alike():
    arrays, cotangents, options = make_case("gated_delta_rule", 2, 100)
    arrays["k"] += 20
    arrays["beta"] += 0.9
    check("gated_delta_rule", arrays, cotangents, options)


@all_layers
def test_a_prompt_and_then_steps_in_numpy(layer):
    arrays, cotangents, options = make_case(layer, 2, 37)
    outputs, state = [], arrays["initial_state"]
    for part in slice(0, 34), slice(34, 35), slice(35, 36), slice(36, 37):
        own = {name: x[:, part] if name in PER_TOKEN else x for name, x in arrays.items()}
        out, state = getattr(zl, layer)(**own | {"initial_state": state}, **options)
        outputs.append(out)
    found = {"out": np.concatenate(outputs, 1), "final_state": state}
    assert_all_close(found, exact(layer, arrays, cotangents, **options))


@all_layers
def test_nan_stays_in_its_sequence(layer):
    arrays, cotangents, options = make_case(layer, 1, 40, 3)
    run = functools.partial(differentiate, Torch("cpu"), getattr(zl, layer), cu_seqlens=np.array([0, 9, 20, 40]))
    clean = run(arrays, cotangents, **options)
    for array in [cotangents[0], *(arrays[name] for name in PER_TOKEN & arrays.keys())]:
        array[:, 9:20] = np.nan
    for name, found in run(arrays, cotangents, **options).items():
        if name in PER_TOKEN | {"out"}:
            assert np.array_equal(np.delete(found, range(9, 20), 1), np.delete(clean[name], range(9, 20), 1))
        elif name.endswith("state"):
            assert np.array_equal(found[::2], clean[name][::2])


@all_layers
def test_one_gradient_from_the_final_state_alone(layer):
    arrays, (d_out, d_state), options = make_case(layer, 2, 37)
    name = {"gated_delta_rule": "k", "causal_conv1d": "x"}.get(layer, "B")
    tensors = {each: torch.tensor(array, requires_grad=each == name) for each, array in arrays.items()}
    getattr(zl, layer)(**tensors, **options)[1].backward(torch.tensor(d_state))
    assert_all_close({name: tensors[name].grad.numpy()}, exact(layer, arrays, (0 * d_out, d_state), **options))


@all_layers
@pytest.mark.parametrize("ends", [[0, 30, 20, 40], [0, 9, 20, 41], [-1, 9, 20, 40], [0, 2**31 - 1, 20, 40]], ids=str)
def test_a_faulty_table_is_refused_or_gives_nan(layer, ends):
    arrays, cotangents, options = make_case(layer, 1, 40, 3)
    table = np.array(ends, np.int32)
    with pytest.raises(ValueError, match=rf"\[{layer}\] cu_seqlens\[\d\] is (20|41|-1|2147483647), but must be from"):
        getattr(zl, layer)(**arrays, **options, cu_seqlens=table)
    found = differentiate(Jax(), getattr(zl, layer), arrays, cotangents, table, **options)
    assert all(np.isnan(array).all() for array in found.values())


@pytest.mark.parametrize(
    ("layer", "change", "error", "message"),
    [
        ("gated_delta_rule", {"q": (2, 5, 2)}, ValueError, r"q must be \[batch, T, G, K\], but is \[2, 5, 2\]"),
        ("gated_delta_rule", {"k": (2, 5, 3, 12)}, ValueError, "the 3 heads of k must divide the 4 of v"),
        ("gated_delta_rule", {"k": (2, 5, 2, 257)}, ValueError, "K may be at most 256, not 257"),
        ("gated_delta_rule", {"k": (2, 5, 0, 12)}, ValueError, "G may not be 0"),
        ("gated_delta_rule", {"g": (2, 6, 4)}, ValueError, r"g must be float32\[2, 5, 4\]"),
        ("gated_delta_rule", {"beta": None}, TypeError, "beta must be an array"),
        ("gated_delta_rule", {"scale": np.nan}, ValueError, "scale must be finite"),
        ("ssd", {"initial_state": (2, 4, 12, 20)}, ValueError, r"initial_state must be float32\[2, 4, 20, 12\]"),
        ("ssd", {"A": np.ones(4)}, TypeError, "A is float64; convert it"),
        ("ssd", {"dt_limit": [2, 1]}, ValueError, "dt_limit must run from low to high"),
        ("ssd", {"dt_limit": 1}, TypeError, "dt_limit must be a pair"),
        ("selective_scan", {"cu_seqlens": np.array([0, 2, 5])}, ValueError, "end to end in a batch of 1"),
        ("selective_scan", {"cu_seqlens": np.ones(3)}, TypeError, "cu_seqlens must be int32 or int64"),
        ("selective_scan", {"cu_seqlens": np.ones(0, int)}, ValueError, r"cu_seqlens must be \[sequences \+ 1\]"),
        ("causal_conv1d", {"weight": (70, 33)}, ValueError, "W may be at most 32"),
        ("causal_conv1d", {"dilation": 43}, ValueError, "with W = 4, dilation must be from 1 to 42"),
        ("causal_conv1d", {"activation": "relu"}, ValueError, "activation must be None or 'silu'"),
    ],
)
def test_bad_arguments(layer, change, error, message):
    arrays, _, options = make_case(layer, 2, 5)
    change = {name: np.ones(x, np.float32) if isinstance(x, tuple) else x for name, x in change.items()}
    with pytest.raises(error, match=rf"\[{layer}\] .*{message}"):
        getattr(zl, layer)(**arrays | options | change)


@needs_recent_dynamo
@all_layers
def test_under_torch_compile(layer):
    arrays, cotangents, options = make_case(layer, 1, 40, 3)
    options |= {"cu_seqlens": np.array([0, 9, 20, 40])} | ({"dt_limit": (0.0, np.inf)} if "dt" in arrays else {})
    torch.compiler.reset()
    compiled = torch.compile(lambda **given: getattr(zl, layer)(**given), backend="aot_eager", fullgraph=True)
    found = differentiate(Torch("cpu"), compiled, arrays, cotangents, **options)
    assert_all_close(found, exact(layer, arrays, cotangents, **options))


def test_an_exported_program_can_be_saved(tmp_path):
    arrays, cotangents, options = make_case("ssd", 2, 37)

    class Layer(torch.nn.Module):
        def forward(self, given):
            return zl.ssd(**given, **options)[0]

    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    torch.export.save(torch.export.export(Layer(), (tensors,)), tmp_path / "layer.pt2")
    out = torch.export.load(tmp_path / "layer.pt2").module()(tensors)
    assert_all_close({"out": out.numpy()}, exact("ssd", arrays, cotangents, **options))


def test_under_vmap():
    arrays, cotangents, options = make_case("gated_delta_rule", 2, 37)
    out, state = jax.vmap(lambda given: zl.gated_delta_rule(**given, **options))(
        {name: jnp.asarray(array)[:, None] for name, array in arrays.items()}
    )
    found = {"out": np.asarray(out)[:, 0], "final_state": np.asarray(state)[:, 0]}
    assert_all_close(found, exact("gated_delta_rule", arrays, cotangents, **options))


@all_layers
def test_sharded_by_batch_and_heads(layer):
    arrays, cotangents, options = make_case(layer, 2, 37, groups=1)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("batch", "heads"))
    given = dict(arrays)
    for name in {"x", "v", "z"} & arrays.keys():
        given[name] = jax.device_put(arrays[name], NamedSharding(mesh, PartitionSpec("batch", None, "heads")))

    @jax.jit
    def both_passes(given):
        (out, state), pull_back = jax.vjp(lambda each: getattr(zl, layer)(**each, **options), given)
        return {"out": out, "final_state": state} | pull_back(cotangents)[0]

    assert_all_close(jax.tree.map(np.asarray, both_passes(given)), exact(layer, arrays, cotangents, **options))


def check_on_gpu(layer, length, ends, sizes):
    """No framework can hold the emulator's memory, so this calls the backward pass itself."""
    arrays, cotangents, options = make_case(layer, 1, length, ends and len(ends) - 1, **sizes)
    table, found, call = ends and np.array(ends, np.int32), {}, _ops.call

    def both_passes(op, first, *rest):
        arguments = first.view(_ops.ForGpu), *rest
        names = [name for name in op.parameters if name in arrays]
        backward = recurrent._backward(layer, op.options, tuple(name in arrays for name in op.parameters[:-1]))
        found.update(zip(names, call(backward, *arguments, *cotangents), strict=True))
        return call(op, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_ops, "call", both_passes)
        found["out"], found["final_state"] = getattr(zl, layer)(**arrays, **options, cu_seqlens=table)
    assert_all_close(found, exact(layer, arrays, cotangents, table, **options))


@all_layers
def test_on_the_emulator(layer):
    sizes = {"heads": 2, "groups": 1, "width": 40, "channels": 20}
    source = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from test_recurrent import check_on_gpu
check_on_gpu({layer!r}, 150, [1, 4, 4, 148], {sizes})
check_on_gpu({layer!r}, 3, [0, 1, 3], {sizes})
"""
    done = subprocess.run(
        [sys.executable, "-c", source], cwd=HERE, env=with_emulator(), capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
