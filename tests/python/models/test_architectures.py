"""Each architecture of transformers that a tiny configuration can build, beside "eager" and "sdpa", and accelerated.

It takes a seeded sample. ZELLIGE_ARCHITECTURES=all takes every one, and a list such as "llama,t5" takes those.
"""

import contextlib
import copy
import os
import random
import signal
from unittest import mock

import pytest
import tiny_models
import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only

import zellige as zl
import zellige.transformers
from zellige.torch import accelerate
from zellige.torch._accelerate import routes

SAMPLE, SECONDS = 24, 60
# Each has a way of its own with masks or keywords.
ALWAYS = ["deepseek_v32", "diffusion_gemma", "inkling2", "nemotron_asr_streaming", "phi4_multimodal"]
FOLLOW_SDPA = (
    "Nemotron3_5Asr",  # these two take the float mask of "eager" for a bool one
    "NemotronAsrStreaming",
    "BltGlobalTransformer",  # these are causal, but in some versions make no mask
    "KyutaiSpeechToText",
    "Moshi",
)

pytestmark = pytest.mark.filterwarnings("ignore", "error:.*evaluated on the host")


def chosen():
    if (names := os.environ.get("ZELLIGE_ARCHITECTURES")) is not None:
        return tiny_models.ARCHITECTURES if names == "all" else names.split(",")
    sample = {*ALWAYS, *random.Random(0).sample(tiny_models.ARCHITECTURES, SAMPLE)}
    return sorted(sample.intersection(tiny_models.ARCHITECTURES))


@pytest.fixture(autouse=True)
def limits(monkeypatch):
    """A guessed configuration may ask for a download, or for far too much work."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    before = signal.signal(signal.SIGPROF, lambda *_: pytest.skip(f"it takes over {SECONDS} s"))
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)


@torch.no_grad()
def run(model, inputs):
    """Its float results, less those at padding, where a query may see no key."""
    torch.manual_seed(0)
    if "max_new_tokens" in inputs:
        results = model.generate(**inputs, do_sample=False, output_logits=True, return_dict_in_generate=True).logits
    else:
        results = model(**copy.deepcopy(inputs))
    if isinstance(results, dict):  # only "eager" gives weights that nobody asked for
        results = [x for name, x in results.items() if not name.endswith("attentions")]
    tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()]
    if (is_token := inputs.get("attention_mask")) is not None:
        tensors = [without_padding(x, is_token.bool()) for x in tensors]
    return tensors


def without_padding(x, is_token):
    if x.shape[:2] == is_token.shape:
        return x[is_token]
    if x.ndim >= 3 and len(x) == 2 and is_token.shape[1] > tiny_models.LENGTH:  # sound, in fewer frames than it came
        return torch.cat([x[0], x[1, : x.shape[1] // 2]])
    return x


def distance(got, expected):
    """The largest error, as a share of the result's largest finite value."""
    if [x.shape for x in got] != [x.shape for x in expected]:
        return torch.inf
    errors = [
        torch.where(x == y, 0, x - y).abs().nan_to_num(torch.inf).max() / (y.nan_to_num(0, 0, 0).abs().max() + 1e-6)
        for x, y in zip(got, expected, strict=True)
    ]
    return float(max(errors))


def try_to_run(model, inputs):
    with contextlib.suppress(Exception):
        if (results := run(model, inputs)) and not any(x.isnan().any() for x in results):
            return results
    return None


def cases_of(kind):
    """A configuration, the calls that the reference can make with it, and whether those reach the interface."""
    for config in tiny_models.configs_of(kind):
        try:
            model = tiny_models.build(kind, config, "sdpa" if kind.__name__.startswith(FOLLOW_SDPA) else "eager")
        except Exception:
            continue
        for calls in tiny_models.inputs_of(model):
            if model.can_generate() and {"input_ids", "attention_mask"} <= calls[-1].keys():
                prompt = {"input_ids": calls[-1]["input_ids"], "attention_mask": calls[-1]["attention_mask"].flip(1)}
                calls.append(prompt | {"max_new_tokens": 3, "min_new_tokens": 3, "num_beams": 1})
            interface = transformers.AttentionInterface
            with mock.patch.object(
                interface, "get_interface", side_effect=interface.get_interface, autospec=True
            ) as spy:
                cases = [(inputs, results) for inputs in calls if (results := try_to_run(model, inputs))]
            if cases:
                return config, cases, spy.called
    return None, [], False


def check(kind, config, cases, reaches_interface):
    try:
        ours = tiny_models.build(kind, config, "zellige")
    except ValueError as error:
        if "`block_indices`" in str(error) or ("cannot use zellige" in str(error) and not reaches_interface):
            return "refused"
        raise
    sdpa = None
    with contextlib.suppress(ValueError, KeyError):
        sdpa = tiny_models.build(kind, config, "sdpa")

    launches, verdict = zl.stats()["launches"], "agrees"
    for inputs, expected in cases:
        got, peer = run(ours, inputs), sdpa and try_to_run(sdpa, inputs)
        error, peers_error = distance(got, expected), peer and distance(got, peer)
        # A padded query may see no key. The two differ there, which shows in a model that goes on to read its result.
        if error > 1e-3 and peer and peers_error < 1e-3 and "attention_mask" in inputs:
            verdict = "agrees with sdpa alone"
            continue
        assert error < 1e-3, f"{kind.__name__} on {list(inputs)} is off by {error:.2g}, and from sdpa by {peers_error}"
        if peer and peers_error > 1e-3:
            verdict = "agrees with eager alone"
    assert zl.stats()["launches"] > launches or not reaches_interface, f"{kind.__name__} runs no zellige"
    return verdict if reaches_interface else "the inputs reach no layer that could use zellige"


def gradients(model, inputs):
    torch.manual_seed(0)
    model.zero_grad()
    results = run.__wrapped__(model, inputs)
    sum((x.nan_to_num(0, 0, 0) * torch.linspace(1, 2, x.numel()).view(x.shape)).mean() for x in results).backward()
    return [torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])]


def check_accelerated(kind, config, cases):
    try:
        stock = tiny_models.build(kind, config, "sdpa")
    except (ValueError, KeyError):
        stock = tiny_models.build(kind, config, "eager")
    ours = accelerate(tiny_models.build(kind, config, stock.config._attn_implementation))
    for inputs, _ in cases:
        if expected := try_to_run(stock, inputs):
            assert distance(run(ours, inputs), expected) < 1e-3, f"{kind.__name__} on {list(inputs)}, accelerated"
    if kind.__name__.startswith("EfficientLoFTR"):
        return  # its max pooling meets near ties, at which a last bit moves the gradient elsewhere
    try:
        expected = gradients(stock, cases[0][0])
    except Exception:  # such as a result that needs no gradient
        return
    if expected[0].isfinite().all() and distance(got := gradients(ours, cases[0][0]), expected) >= 1e-3:
        # Some models' gradients are ill-conditioned, so that the stock model's are as far from the truth.
        wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, cases[0][0])
        exact = gradients(stock.double(), wide)
        assert distance(got, exact) < 3 * distance(expected, exact), f"{kind.__name__}'s gradients, accelerated"


@pytest.mark.parametrize("architecture", chosen())
def test_it_gives_what_eager_gives_or_is_refused_when_built(architecture, record_property, monkeypatch):
    for limit in "FEWEST_PRODUCTS", "FEWEST_ELEMENTS":
        monkeypatch.setattr(routes, limit, 1)
    monkeypatch.setattr(routes, "pytorch_wins", lambda work, dtype: False)
    found = [(kind, *cases_of(kind)) for kind in tiny_models.models_of(architecture)]
    for kind, config, cases, reaches_interface in found:
        record_property(kind.__name__, check(kind, config, cases, reaches_interface) if cases else "not built")
        if cases:
            check_accelerated(kind, config, cases)
    if not any(cases for _, _, cases, _ in found):
        assert architecture not in ALWAYS
        pytest.skip("no guess at a tiny configuration and its inputs runs")
