"""Fine-tunes distilgpt2 on packed documents, with zellige's attention and with PyTorch's SDPA.

The documents are the paragraphs of Python's language reference, which ships with Python. Both models start from the
same weights and see the same batches, so their losses must agree. It needs the `examples` extra, and downloads
distilbert/distilgpt2 (350 MB) on first use.
"""

import argparse
import random
import statistics
import sys
import time
from pydoc_data.topics import topics

import torch
import transformers

import zellige.transformers  # noqa: F401

MODEL = "distilbert/distilgpt2"
NO_LABEL = -100


def read_documents(tokenizer):
    paragraphs = {" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")}
    texts = [text + tokenizer.eos_token for text in sorted(paragraphs) if len(text) > 200]
    return tokenizer(texts, truncation=True).input_ids


def pack(documents, length, generator):
    """One row of documents, end to end: tokens, positions and labels. A position of 0 starts a document."""
    row = []
    while len(row) < length:
        row += [(token, at, token if at else NO_LABEL) for at, token in enumerate(generator.choice(documents))]
    return torch.tensor(row[:length]).T


def train(implementation, batches, layers, device):
    """Yields each step's loss and seconds."""
    # Each implementation draws its own dropout, which would part the losses.
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=implementation, **no_dropout)
    model.to(device).train().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.transformer.h[-layers:].requires_grad_().parameters(), lr=1e-4, fused=True)
    for batch in batches:
        start = time.perf_counter()
        tokens, positions, labels = batch.to(device)
        # transformers finds the documents from the positions, provided that there is no cache and no padding mask.
        loss = model(tokens, position_ids=positions, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 10, "batch": 1, "length": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--layers", type=int, default=6, choices=range(1, 7), help="how many of the last ones learn")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if min(options.steps, options.length) < 2 or options.batch < 1:
        parser.error("there must be at least two steps, one row in a batch, and two tokens in a row")

    documents, generator = read_documents(transformers.AutoTokenizer.from_pretrained(MODEL)), random.Random(0)
    batches = [
        torch.stack([pack(documents, options.length, generator) for _ in range(options.batch)], dim=1)
        for _ in range(options.steps)
    ]
    print(f"{len(documents)} documents, packed into batches of {options.batch} x {options.length} tokens")
    print("step  zellige: loss      ms     SDPA: loss      ms")
    history = []
    for step in zip(
        *(train(name, batches, options.layers, options.device) for name in ("zellige", "sdpa")), strict=True
    ):
        print(f"{len(history):4}", *(f"{loss:14.4f} {seconds * 1e3:7.0f}" for loss, seconds in step), flush=True)
        history.append(step)

    losses, seconds = torch.tensor(history).permute(2, 1, 0)
    gap = (losses[0] - losses[1]).abs().max()
    ours, sdpa = (statistics.median(times[1:].tolist()) * 1e3 for times in seconds)  # the first step compiles
    print(
        f"The losses differ by at most {gap:.0e}. A step takes {ours:.0f} ms with zellige, and {sdpa:.0f} ms with SDPA."
    )
    if not gap < 0.01:
        sys.exit("The losses should agree.")


if __name__ == "__main__":
    main()
