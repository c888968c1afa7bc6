"""Runs GPT-2 with its attention sent through zellige, and checks that it generates the stock model's tokens.

It then does the same under a sliding window that keeps the first few tokens visible. It needs the `examples` extra,
and downloads openai-community/gpt2 (550 MB) on first use.
"""

import argparse
import sys

import torch
import transformers
from transformers.masking_utils import create_causal_mask

import zellige as zl
import zellige.transformers

PROMPT = (
    "Zellige is a style of mosaic tilework made from hand-chiselled pieces. The pieces are fitted together "
    "to form geometric patterns, which cover the walls, floors and fountains of"
)


@torch.no_grad()
def generate(model, tokens, count, is_kept):
    """Greedy decoding with a cache. `is_kept(b, h, i, j)`, if given, narrows the causal mask."""
    cache, new, logits = transformers.DynamicCache(), tokens, []
    for _ in range(count):
        embeds = model.get_input_embeddings()(new)
        mask = create_causal_mask(model.config, embeds, None, cache, and_mask_function=is_kept)
        logits.append(model(new, cache, attention_mask=mask).logits[0, -1])
        new = logits[-1].argmax().view(1, 1)
        tokens = torch.cat([tokens, new], dim=1)
    return tokens[0, -count:].tolist(), torch.stack(logits)


def compare(model, tokenizer, prompt, count, is_kept=None):
    model.set_attn_implementation("sdpa")
    expected, expected_logits = generate(model, prompt, count, is_kept)
    model.set_attn_implementation("zellige")
    launches = zl.stats()["launches"]
    tokens, logits = generate(model, prompt, count, is_kept)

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

    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(options.device)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids.to(options.device)
    if not (prompt.shape[1] > 0 and 0 < options.tokens <= model.config.n_positions - prompt.shape[1]):
        parser.error(
            f"the prompt and the new tokens must each number at least 1, and {model.config.n_positions} in all"
        )
    print(f"{options.prompt} ...\n")

    print("Causal:")
    compare(model, tokenizer, prompt, options.tokens)

    def in_window(b, h, i, j):
        return (i - j < options.window) | (j < options.first)

    print(f"A window of {options.window}, and the first {options.first} tokens:")
    compare(model, tokenizer, prompt, options.tokens, in_window)


if __name__ == "__main__":
    main()
