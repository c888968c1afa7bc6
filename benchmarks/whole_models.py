"""Models from the hub, accelerated and stock. It needs onnxruntime too."""

import copy
import functools
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import shapes  # noqa: F401  which gives PyTorch huge pages, and holds it to AVX2 if zellige is
import torch
import transformers

from zellige._cli.bench.tables import columns
from zellige._cli.bench.timing import Contender, race
from zellige.torch import accelerate

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sides(stock):
    return {"zellige": accelerate(copy.deepcopy(stock)), "stock": stock}


def row(work, models, job, rounds, peers=None):
    calls = {name: functools.partial(job, model) for name, model in models.items()} | (peers or {})
    for call in calls.values():
        call()
    return {"Work": work, **columns(race({name: Contender(call) for name, call in calls.items()}, rounds))}


def tokens(*shape):
    return torch.randint(1000, 20000, shape, generator=torch.Generator().manual_seed(0))


def decoder(dtype, length, rounds, train_length):
    models, caches, ids = (
        sides(transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)),
        {},
        tokens(1, length),
    )

    def prefill(model):
        caches[model] = model(ids, logits_to_keep=1).past_key_values

    def train(model):
        model.zero_grad()
        model(ids[:, :train_length], labels=ids[:, :train_length], use_cache=False).loss.backward()

    with torch.no_grad():
        yield row(f"SmolLM2, {dtype}, a prompt of {length}", models, prefill, rounds)
        step = lambda model: model(ids[:, :1], past_key_values=caches[model])  # noqa: E731
        yield row(f"SmolLM2, {dtype}, a token after it", models, step, 10 * rounds)
    yield row(f"SmolLM2, {dtype}, both passes over {train_length}", models, train, rounds)


def onnx_runtime(inputs):
    import huggingface_hub
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options)
    return functools.partial(session.run, None, {name: x.numpy() for name, x in inputs.items()})


@torch.no_grad()
def minilm(rounds):
    models = sides(transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))
    ragged = torch.randint(4, 55, (32, 1), generator=torch.Generator().manual_seed(0))
    ragged[0] = 128
    for lengths in ragged, torch.full((32, 1), 128), torch.tensor([[16]]):
        mask = (torch.arange(int(lengths.max())) < lengths).long()
        inputs = {"input_ids": tokens(*mask.shape) * mask, "attention_mask": mask, "token_type_ids": 0 * mask}
        work = f"MiniLM, {len(mask)} x {mask.shape[1]}, {mask.float().mean():.0%} real tokens"
        yield row(work, models, lambda model, x=inputs: model(**x), rounds, {"ONNX Runtime": onnx_runtime(inputs)})


@torch.no_grad()
def other_encoders(rounds):
    vit, image = transformers.AutoModel.from_pretrained("google/vit-base-patch16-224"), torch.rand(1, 3, 224, 224)
    yield row("ViT-B/16, one image", sides(vit), lambda model: model(image), rounds)
    whisper, sound = transformers.AutoModel.from_pretrained("openai/whisper-tiny"), torch.rand(1, 80, 3000)
    job = lambda model: model(sound, decoder_input_ids=tokens(1, 32))  # noqa: E731
    yield row("whisper-tiny, 30 s and 32 tokens", sides(whisper), job, rounds)


@torch.no_grad()
def modern_bert(rounds):
    model = transformers.ModernBertModel(transformers.ModernBertConfig(num_hidden_layers=6)).eval()
    yield row(
        "ModernBERT-base, 6 random layers, 4096 tokens", sides(model), lambda model: model(tokens(1, 4096)), rounds
    )


def recurrent_blocks(rounds):
    """One layer each, with the widths of Qwen3-Next-80B (with a dense MLP), Mamba-130M and Mamba-2-130M."""
    for name, sizes in {
        "qwen3_next": {"num_experts": 0, "layer_types": ["linear_attention"]},
        "mamba": {},
        "mamba2": {"hidden_size": 768, "num_heads": 24, "n_groups": 1},
    }.items():
        config = transformers.AutoConfig.for_model(name, num_hidden_layers=1, vocab_size=256, **sizes)
        models, ids = sides(transformers.AutoModel.from_config(config)), tokens(1, 2048) % 256
        with torch.no_grad():
            yield row(f"a {name} block, 2048 tokens", models, lambda model, x=ids: model(x, use_cache=False), rounds)
        job = lambda model, x=ids[:, :256]: model(x, use_cache=False)[0].sum().backward()  # noqa: E731
        yield row(f"a {name} block, both passes over 256", models, job, rounds)


def rows(options):
    """`accelerate` beside the stock model. Encoders are in float32."""
    for dtype in "bfloat16", "float32":
        yield from decoder(dtype, *((16, 1, 8) if options.smoke else (2048, options.rounds, 256)))
    for others in () if options.smoke else (minilm, other_encoders, modern_bert, recurrent_blocks):
        yield from others(options.rounds)
