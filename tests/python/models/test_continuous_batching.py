"""transformers' generate_batch with attn_implementation="zellige", against the stock model's generate."""

import copy

import pytest
import torch
import transformers

import zellige as zl
import zellige.transformers

if not hasattr(transformers.generation.continuous_batching.cache, "hook_cached_tensor_meta"):
    pytest.skip("needs a newer transformers", allow_module_level=True)

NEW_TOKENS = 12
SMALL = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "initializer_range": 0.4, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
GROUPED = SMALL | {"head_dim": 16, "num_key_value_heads": 2}
LATENT = {"kv_lora_rank": 12, "q_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
# Each with whether its decodes read the cache where it lies.
MODELS = {
    "llama": (lambda: transformers.LlamaConfig(**GROUPED), True),
    "gemma2": (lambda: transformers.Gemma2Config(**GROUPED, sliding_window=20, attn_logit_softcapping=1.5), False),
    "gpt-oss": (
        lambda: transformers.GptOssConfig(**GROUPED, sliding_window=20, num_local_experts=2, num_experts_per_tok=2),
        False,
    ),
    "deepseek": (lambda: transformers.DeepseekV3Config(**SMALL, **LATENT, num_key_value_heads=4), False),
    "diffllama": (lambda: transformers.DiffLlamaConfig(**GROUPED), False),  # it rearranges the values that it caches
}


def build(config, implementation):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=implementation)
    return model.eval()


def prompts():
    """One is longer than a step, and two begin with the same pages."""
    tokens = torch.randint(1, 50, (200,), generator=torch.Generator().manual_seed(1)).tolist()
    return [tokens[:70], tokens[70:71], tokens[80:105], tokens[110:126], tokens[:37] + tokens[150:155]]


def generate_batch(model, **options):
    results = model.generate_batch(
        prompts(),
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(page_size=16, num_blocks=64, max_batch_tokens=48, **options),
        progress_bar=False,
    )
    assert [result.error for result in results.values()] == [None] * len(prompts())
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize("name", MODELS)
def test_the_greedy_tokens_are_the_stock_models(name, monkeypatch):
    make_config, reads_in_place = MODELS[name]
    model, stock = build(make_config(), "zellige"), build(make_config(), "eager")
    wanted = [
        stock.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(prompt) :].tolist()
        for prompt in prompts()
    ]
    page_sizes, attend = set(), zl.paged_attention

    def spy(q, cache, *tables, **options):
        page_sizes.add(cache[0].shape[1])
        return attend(q, cache, *tables, **options)

    monkeypatch.setattr(zl, "paged_attention", spy)
    assert generate_batch(model) == wanted
    assert page_sizes == ({1, 16} if reads_in_place else {1})
    assert model.config._attn_implementation == "zellige"


def test_other_implementations_are_left_alone():
    config = MODELS["llama"][0]()
    assert generate_batch(build(config, "sdpa")) == generate_batch(build(config, "zellige"), max_blocks_per_request=0)


def test_a_mask_of_the_layers_own_is_refused():
    q, lengths = torch.zeros(1, 1, 2, 16), torch.tensor([0, 2])
    step = {"cu_seq_lens_q": lengths, "cu_seq_lens_k": lengths, "write_index": []}
    with pytest.raises(ValueError, match="`attention_mask`, which zellige cannot apply in continuous batching"):
        transformers.AttentionInterface()["zellige"](torch.nn.Module(), q, q, q, torch.zeros(1, 1, 2, 2), **step)
