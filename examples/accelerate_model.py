"""Loads a language model from the hub, checks it against the stock model once it is accelerated, and times both.

python examples/accelerate_model.py HuggingFaceTB/SmolLM2-135M-Instruct

Do not name a script accelerate.py: transformers would take it for the package of that name.
"""

import argparse
import copy
import os
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for both sides, which PyTorch reads at its import

import torch
import transformers

import zellige.torch


def fastest(calls: list[Callable[[], Any]], rounds: int) -> list[float]:
    """The sides take turns. The first round warms up."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for times, call in zip(seconds, calls, strict=True):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return [min(times[1:]) for times in seconds]


@torch.no_grad()
def check(stock: Any, ours: Any, ids: torch.Tensor) -> None:
    if stock.dtype == torch.float32:
        tokens = [model.generate(ids[:1, :32], max_new_tokens=16, do_sample=False) for model in (stock, ours)]
        assert torch.equal(*tokens), tokens
        print("The 16 greedy tokens are equal.")
        return
    exact = copy.deepcopy(stock).float()(ids).logits
    before, after = ((model(ids).logits - exact).square().mean((1, 2)).sqrt() for model in (stock, ours))
    print(f"The logits' RMS distance from float32's: stock {before.mean():.4f}, accelerated {after.mean():.4f}")
    # Rounding is chaotic, so either may be nearer on one text. Only a loss beyond the texts' scatter is a fault.
    loss = after - before
    assert loss.mean() <= 3 * loss.std() / len(loss) ** 0.5, "the accelerated model is further from float32"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a causal language model of the hub, or a folder")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"])
    parser.add_argument("--tokens", type=int, default=2048, help="of the prompt, if the model takes so many")
    parser.add_argument("--train-tokens", type=int, default=256, help="of the training step; 0 leaves it out")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    stock, ours = (transformers.AutoModelForCausalLM.from_pretrained(options.name, dtype=options.dtype) for _ in "ab")
    zellige.torch.accelerate(ours)
    print(zellige.torch.acceleration_report(ours), end="\n\n")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.name)
    texts = [text for text in topics.values() if len(text) > 2000][:8]  # from Python's manual
    text = tokenizer(texts, max_length=128, truncation=True, return_tensors="pt").input_ids
    check(stock, ours, text)

    steps = 8 * options.rounds
    length = min(options.tokens, getattr(stock.config, "max_position_embeddings", 1 << 30) - steps - 1)
    ids = text.view(1, -1).repeat(1, 1 + max(length, options.train_tokens) // text.numel())
    caches = {}

    @torch.no_grad()
    def prefill(model: Any) -> None:
        caches[model] = model(ids[:, :length], logits_to_keep=1).past_key_values

    @torch.no_grad()
    def next_token(model: Any) -> None:
        model(ids[:, :1], past_key_values=caches[model])

    def train(model: Any) -> None:
        model.zero_grad()
        model(ids[:, : options.train_tokens], labels=ids[:, : options.train_tokens], use_cache=False).loss.backward()

    jobs = [(f"a prompt of {length} tokens", prefill, options.rounds), ("a token after it", next_token, steps)]
    jobs += [(f"both passes over {options.train_tokens} tokens", train, options.rounds)] * bool(options.train_tokens)
    print(f"\n{stock.dtype}, {torch.get_num_threads()} threads")
    for name, job, rounds in jobs:
        before, after = fastest([lambda job=job: job(stock), lambda job=job: job(ours)], rounds)  # type: ignore[misc]
        print(f"{name:32} stock {before * 1e3:8.1f} ms, accelerated {after * 1e3:8.1f} ms: {before / after:.2f}x")


if __name__ == "__main__":
    main()
