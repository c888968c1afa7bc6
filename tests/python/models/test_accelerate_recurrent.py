"""`accelerate` on transformers' recurrent models, beside the stock ones."""

import copy

import pytest
import torch
import transformers
from transformers.models.mamba2 import modeling_mamba2

from zellige.torch import accelerate, acceleration_report
from zellige.torch._accelerate import recurrent

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1}
QWEN = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "intermediate_size": 40,
    "num_experts": 0,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
MODELS = {
    "gated delta rule": ("qwen3_next", QWEN),
    "selective scan": ("mamba", {"state_size": 4}),
    "SSD": ("mamba2", {"num_heads": 8, "head_dim": 8, "state_size": 5, "n_groups": 2, "chunk_size": 16}),
}
pytestmark = pytest.mark.skipif(
    not hasattr(modeling_mamba2, "mamba2_chunk_scan"), reason="older layers have their loops inside their methods"
)


@pytest.mark.parametrize("kernel", MODELS)
def test_a_recurrent_model_trains_and_generates_as_before(kernel):
    torch.manual_seed(0)
    name, sizes = MODELS[kernel]
    config = transformers.AutoConfig.for_model(name, **SIZES | sizes, initializer_range=0.2)
    stock = transformers.AutoModelForCausalLM.from_config(config).eval()
    ours, ids = accelerate(copy.deepcopy(stock)), torch.randint(3, 50, (2, 75))
    assert all(each in acceleration_report(ours) for each in (kernel, "causal convolution"))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = ours.generate(ids, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)
    assert not {"aten::conv1d", "aten::einsum", "aten::stack"} & {event.name for event in profile.events()}
    wanted = stock.generate(ids, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)
    torch.testing.assert_close(got.logits, wanted.logits, rtol=1e-4, atol=1e-4)

    for model in stock, ours:
        model(ids, labels=ids, use_cache=False).loss.backward()
    torch.testing.assert_close(*([x.grad for x in model.parameters()] for model in (ours, stock)), rtol=1e-3, atol=1e-5)

    with torch.no_grad():
        exact = stock(ids).logits
        errors = [(model.bfloat16()(ids).logits - exact).square().mean() for model in (ours, stock)]
    assert errors[0] < 1.5 * errors[1]


def test_a_function_of_the_same_name_that_computes_something_else_is_left():
    def causal_conv1d_fn(hidden_states, weight, bias=None, activation=None, dilation=1, **kwargs):
        return recurrent._convolution(hidden_states, weight, bias, activation, dilation if follows_dilation else 1)

    causal_conv1d_fn.__module__ = modeling_mamba2.__name__
    for follows_dilation in True, False:
        assert (recurrent.route(causal_conv1d_fn) is not None) == follows_dilation
