"""Runs GPT-2 with its attention sent through zellige, and checks that it generates the stock model's tokens.

It then does the same under a sliding window that keeps the first few tokens visible. It needs the `examples` extra,
and downloads openai-community/gpt2 (550 MB) on first use.
"""

import argparse
import sys

import torch
import transformers

import zellige as zl

PROMPT = (
    "Zellige is a style of mosaic tilework made from hand-chiselled pieces. The pieces are fitted together "
    "to form geometric patterns, which cover the walls, floors and fountains of"
)


def zellige_attention(module, q, k, v, attention_mask, scaling=None, **kwargs):
    # With a cache, the queries are the last of the keys. There is one sequence, so there is no padding to hide.
    out = zl.attention(q, k, v, kwargs["zellige_mask"], scale=scaling, q_offset=k.shape[2] - q.shape[2])
    return out.transpose(1, 2), None


@torch.no_grad()
def generate(model, tokens, count, options):
    """Greedy decoding with a cache. `options(first, end)` gives the model's options for those positions."""
    cache, new, logits = transformers.DynamicCache(), tokens, []
    for _ in range(count):
        end = tokens.shape[1]
        result = model(new, cache, use_cache=True, **options(end - new.shape[1], end))
        logits.append(result.logits[0, -1])
        new = logits[-1].argmax().view(1, 1)
        tokens = torch.cat([tokens, new], dim=1)
    return tokens[0, -count:].tolist(), torch.stack(logits)


def compare(model, tokenizer, prompt, count, mask, stock_options):
    model.set_attn_implementation("sdpa")
    expected, expected_logits = generate(model, prompt, count, stock_options)
    model.set_attn_implementation("zellige")
    launches = zl.stats()["launches"]
    tokens, logits = generate(model, prompt, count, lambda first, end: {"zellige_mask": mask})

    print(f"  {tokenizer.decode(tokens)!r}")
    if zl.stats()["launches"] - launches < count * model.config.n_layer:
        sys.exit("The model's attention did not go through zellige.")
    if tokens != expected:
        sys.exit(f"The stock model gives other tokens: {tokenizer.decode(expected)!r}")
    print(f"  the same {count} tokens as the stock model; logits within {(logits - expected_logits).abs().max():.0e}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--window", type=int, default=24, help="how many recent tokens stay visible")
    parser.add_argument("--first", type=int, default=4, help="how many first tokens stay visible")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    transformers.AttentionInterface.register("zellige", zellige_attention)
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(options.device)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids.to(options.device)
    if not (prompt.shape[1] > 0 and 0 < options.tokens <= model.config.n_positions - prompt.shape[1]):
        parser.error(
            f"the prompt and the new tokens must each number at least 1, and {model.config.n_positions} in all"
        )
    print(f"{options.prompt} ...\n")

    print("Causal:")
    compare(model, tokenizer, prompt, options.tokens, zl.masks.causal(), lambda first, end: {})

    def dense_window(first, end):
        i, j = torch.arange(first, end)[:, None], torch.arange(end)
        visible = (j <= i) & ((i - j < options.window) | (j < options.first))
        return {"attention_mask": visible[None, None].to(options.device)}

    print(f"A window of {options.window}, and the first {options.first} tokens:")
    window = zl.masks.causal() & (zl.masks.window(options.window - 1) | zl.masks.prefix(options.first))
    compare(model, tokenizer, prompt, options.tokens, window, dense_window)


if __name__ == "__main__":
    main()
