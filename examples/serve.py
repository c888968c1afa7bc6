"""Serves GPT-2 to a dozen prompts at once from a paged cache, with continuous batching and chunked prefill.

It checks the greedy tokens against those of transformers, one prompt at a time, and prints the speed of both. It needs
the `examples` extra, and downloads openai-community/gpt2 (550 MB) on first use.
"""

import argparse
import collections
import dataclasses
import itertools
import sys
import time

import torch
import transformers

import zellige as zl

PAGE_SIZE = 16
PROMPTS = [
    "The",
    "Zellige is a style of mosaic tilework made from hand-chiselled pieces. The pieces are fitted together to form "
    "geometric patterns, which cover the walls, floors and fountains of",
    "The capital of France is",
    "An operating system gives each process the illusion of a large, private memory. It cuts that memory into pages, "
    "keeps a table of where each one really lies, and hands out a new frame only when a page is first touched. Two "
    "processes can then share a library without copying it, and a program that asks for a gigabyte but uses a few "
    "kilobytes costs almost nothing. The price is a lookup on every access, which the hardware hides with",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "Q: How many legs does a spider have?\nA:",
    "To make bread, mix flour, water, salt and yeast. Knead the dough for ten minutes, cover it, and leave it in a "
    "warm place until it has doubled in size. Then",
    "1, 2, 3, 4,",
    "The ship had been at sea for forty days when the lookout first saw birds. By noon there was weed in the water, "
    "and by evening a low grey line lay along the horizon. The captain, who had not slept since the storm, came up on "
    "deck, looked at it for a long time, and said,",
    "Dear neighbour,",
    "Scientists have long wondered why the sky is dark at night, given that",
]


@dataclasses.dataclass
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    length: int  # when it is done
    cached: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)

    def uncached(self):
        return len(self.tokens) - self.cached


def paged_attention(module, q, k, v, attention_mask, scaling=None, *, caches, tables, **kwargs):
    """The model sees one long sequence, [1, H, T, D]. Only attention knows that it is many."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    cache = zl.append_kv(k, v, caches[module.layer_idx], *tables)
    return zl.paged_attention(q, cache, *tables, scale=scaling)[None], None


class Server:
    def __init__(self, model, most_running, most_tokens, longest):
        self.model, self.most_running, self.most_tokens = model, most_running, most_tokens
        self.pages_per_seq = -(-longest // PAGE_SIZE)
        self.free_pages = list(range(most_running * self.pages_per_seq))
        config = model.config
        shape = config.n_layer, len(self.free_pages), PAGE_SIZE, 2 * config.n_head, config.n_embd // config.n_head
        self.caches = torch.full(shape, torch.nan, device=model.device)  # what is not written is never used
        self.steps = 0

    def serve(self, requests):
        waiting, running = collections.deque(requests), []
        while waiting or running:
            while waiting and len(running) < self.most_running:
                running.append(waiting.popleft())
            self.step(self.schedule(running))
            for done in [request for request in running if len(request.tokens) == request.length]:
                self.free_pages += done.pages
                running.remove(done)

    def schedule(self, running):
        """Pairs of a request and how many of its tokens run now. Decodes go first, and prompts fill what is left."""
        batch, room = [], self.most_tokens
        for request in sorted(running, key=Request.uncached):
            if count := min(request.uncached(), room):
                batch.append((request, count))
                room -= count
                while len(request.pages) * PAGE_SIZE < request.cached + count:
                    request.pages.append(self.free_pages.pop())
        return batch

    def step(self, batch):
        def tensor(values, dtype=torch.int32):
            return torch.tensor(values, dtype=dtype, device=self.model.device)

        places = [(request, request.cached + n) for request, count in batch for n in range(count)]
        ends = list(itertools.accumulate(count for _, count in batch))
        tables = (
            tensor([request.cached + count for request, count in batch]),
            tensor([request.pages + [0] * (self.pages_per_seq - len(request.pages)) for request, _ in batch]),
            tensor([0, *ends]),
            tensor([len(batch)]),
        )
        logits = self.model(
            tensor([[request.tokens[position] for request, position in places]], torch.int64),
            position_ids=tensor([[position for _, position in places]], torch.int64),
            logits_to_keep=tensor([end - 1 for end in ends], torch.int64),
            use_cache=False,
            caches=self.caches,
            tables=tables,
        ).logits
        for (request, count), token in zip(batch, logits[0].argmax(dim=1).tolist(), strict=True):
            request.cached += count
            if not request.uncached():
                request.tokens.append(token)
        self.steps += 1


def run_stock(model, prompts, counts):
    model.set_attn_implementation("sdpa")
    results = []
    for prompt, count in zip(prompts, counts, strict=True):
        ids = torch.tensor([prompt], device=model.device)
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        results.append(model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist())
    return results, sum(counts)


def run_paged(model, prompts, counts, options):
    model.set_attn_implementation("zellige_paged")
    requests = [Request(list(prompt), len(prompt) + count) for prompt, count in zip(prompts, counts, strict=True)]
    server = Server(model, options.running, options.chunk, max(request.length for request in requests))
    server.serve(requests)
    return [request.tokens for request in requests], server.steps


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate for a prompt")
    parser.add_argument("--running", type=int, default=8, help="how many requests hold pages at once")
    parser.add_argument("--chunk", type=int, default=48, help="the most tokens in a step")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if min(options.tokens, options.running, options.chunk) < 1 or options.tokens > 900:
        parser.error("each number must be at least 1, and --tokens at most 900")

    transformers.AttentionInterface.register("zellige_paged", paged_attention)
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(options.device)
    prompts = tokenizer(PROMPTS).input_ids
    counts = [options.tokens - n % 3 * options.tokens // 4 for n in range(len(prompts))]  # so they end at odd times
    print(f"{len(prompts)} prompts of {min(map(len, prompts))} to {max(map(len, prompts))} tokens\n")

    results = []
    for name, run in (
        ("transformers, one prompt at a time", run_stock),
        ("zellige, batched from pages", lambda *arguments: run_paged(*arguments, options)),
    ):
        run(model, prompts[:1], [2])  # compiles, and touches the weights
        start = time.perf_counter()
        tokens, steps = run(model, prompts, counts)
        print(f"{name}: {sum(counts) / (time.perf_counter() - start):.1f} tokens per second, in {steps} steps")
        results.append(tokens)

    print()
    for prompt, stock, paged in zip(prompts, *results, strict=True):
        print(f"{tokenizer.decode(prompt)[-30:]!r:>34} -> {tokenizer.decode(paged[len(prompt) :])!r}")
        if paged != stock:
            sys.exit(f"transformers gives other tokens: {tokenizer.decode(stock[len(prompt) :])!r}")
    print(f"\nAll {sum(counts)} tokens are the same.")


if __name__ == "__main__":
    main()
