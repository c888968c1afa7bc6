"""`accelerate` on mixtures of experts, beside the stock model."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from zellige.torch import accelerate, acceleration_report
from zellige.torch._accelerate import routes

SMALL = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2,
    "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip


@pytest.fixture(autouse=True)
def routes_every_size(monkeypatch):
    monkeypatch.setattr(routes, "FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(routes, "pytorch_wins", lambda work, dtype: False)
    torch.manual_seed(0)


def with_use_of_pytorchs(call):
    """Its result, and whether it ran PyTorch's grouped product."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    return result, any(event.name == "aten::_grouped_mm" for event in profile.events())


# gpt-oss keeps its weights the other way round, and adds a bias to the product in place.
@pytest.mark.parametrize("config", [transformers.MixtralConfig, transformers.GptOssConfig])
def test_a_models_logits_and_gradients(config):
    stock = transformers.AutoModelForCausalLM.from_config(config(**SMALL))
    ours, tokens = accelerate(copy.deepcopy(stock)), torch.randint(50, (2, 23))
    assert "Experts: experts" in acceleration_report(ours)

    def step(model):
        result = model(tokens, labels=tokens)
        return result.logits, torch.autograd.grad(result.loss, list(model.parameters()))

    got, ours_uses_it = with_use_of_pytorchs(lambda: step(ours))
    wanted, stock_uses_it = with_use_of_pytorchs(lambda: step(stock))
    assert (ours_uses_it, stock_uses_it) == (False, True)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


class Public(torch.nn.Module):
    def forward(self, x, w, ends):
        return F.grouped_mm(x, w, offs=ends)


class Private(torch.nn.Module):
    def forward(self, x, w, ends):
        return torch._grouped_mm(x, w, ends)


@pytest.mark.parametrize("layer", [Public, Private])
def test_only_rows_in_groups_are_routed_and_autocast_changes_nothing(layer):
    ours, ends = accelerate(layer()), torch.tensor([8, 8, 24], dtype=torch.int32)
    for arguments, is_routed in (
        ((torch.randn(24, 16), torch.randn(3, 16, 8), ends), True),
        ((torch.randn(16, 24), torch.randn(24, 8), ends), False),  # groups along the contracted axis
        ((torch.randn(3, 4, 16), torch.randn(3, 16, 8), None), False),
    ):
        with torch.autocast("cpu"):
            got, uses_it = with_use_of_pytorchs(lambda arguments=arguments: ours(*arguments))
            torch.testing.assert_close(got, layer()(*arguments))
        assert uses_it != is_routed
