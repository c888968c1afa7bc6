"""attn_implementation="zellige" against "eager": outputs, generated tokens and the parameters' gradients."""

import copy
import functools
import inspect
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from reference import compiles
from torch.nn.attention.flex_attention import create_block_mask
from transformers import masking_utils

import zellige as zl
import zellige.transformers

ATTEND = transformers.AttentionInterface()["zellige"]
LENGTH, VOCABULARY = 70, 50
SMALL = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0,
    "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SMALL),
    "gemma2": lambda: transformers.Gemma2Config(
        **SMALL, sliding_window=20, attn_logit_softcapping=1.5, query_pre_attn_scalar=9
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(
        **SMALL, sliding_window=20, num_local_experts=2, num_experts_per_tok=2
    ),
}


def both(make, config):
    """The same weights under each implementation."""
    models = []
    for name in ("zellige", "eager"):
        torch.manual_seed(0)
        models.append(make.from_config(copy.deepcopy(config), attn_implementation=name).eval())
    return models


@functools.cache
def small(name):
    return both(transformers.AutoModelForCausalLM, CONFIGS[name]())


def batch(side=None, length=LENGTH):
    tokens = torch.randint(1, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(length))
    is_token = (torch.arange(length) < torch.tensor([[length], [length // 3 if side else length]])).long()
    return {"input_ids": tokens, "attention_mask": is_token.flip(1) if side == "left" else is_token}


def assert_near(got, expected):
    assert got.shape == expected.shape
    assert (got - expected).abs_().max().item() <= 1e-4 * expected.abs().max().item() + 1e-7


def outputs_and_gradients(model, inputs, counts):
    model.zero_grad()
    out = model(**inputs)[0]
    out = out if counts is None else out[counts.bool()]
    rows = out.flatten(0, -2)
    torch.nn.functional.cross_entropy(rows, torch.arange(len(rows)) % VOCABULARY).backward()
    return out.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def check(models, inputs, counts=None):
    """`counts` leaves out padding, where a query may see no key, and eager attention then averages all of them."""
    launches = zl.stats()["launches"]
    out, gradients = outputs_and_gradients(models[0], inputs, counts)
    assert zl.stats()["launches"] > launches
    expected, expected_gradients = outputs_and_gradients(models[1], inputs, counts)
    assert_near(out, expected)
    assert gradients.keys() == expected_gradients.keys()
    for name, gradient in gradients.items():
        assert_near(gradient, expected_gradients[name])


def generate(model, inputs, count=6, **options):
    return model.generate(
        **inputs, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )


def check_generation(models, inputs, **options):
    got, expected = (generate(model, inputs, **options) for model in models)
    assert got.sequences.tolist() == expected.sequences.tolist()
    assert_near(torch.stack(got.logits), torch.stack(expected.logits))


def test_the_signatures_are_those_of_the_installed_transformers():
    for interface in (transformers.AttentionInterface(), transformers.AttentionMaskInterface()):
        ours, stock = (list(inspect.signature(interface[name]).parameters) for name in ("zellige", "sdpa"))
        assert ours[:7] == stock[:7]


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("name", CONFIGS)
def test_padding(name, side):
    inputs = batch(side)
    check(small(name), inputs, inputs["attention_mask"])


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_sequences(name):
    tokens = batch()["input_ids"]
    positions = torch.stack([torch.cat([torch.arange(n) for n in sizes]) for sizes in ((30, 1, 39), (66, 4))])
    inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    check(small(name), inputs)
    model = small(name)[0]
    assert_near(model(**inputs).logits[0, 31:], model(tokens[:1, 31:]).logits[0])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", [None, "left"])
@pytest.mark.parametrize("name", CONFIGS)
def test_generation(name, side, cache):
    check_generation(small(name), batch(side, 17), cache_implementation=cache)  # the window fills on the way


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_may_come_in_chunks(cache):
    check_generation(small("gemma2"), batch("left"), cache_implementation=cache, prefill_chunk_size=24)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_step_plans_once_and_compiles_nothing(cache):
    model = small("llama")[0]
    generate(model, batch("left", 37), cache_implementation=cache)  # up to 32 tokens take another kernel
    before, plans = compiles(), zl.stats()["plans"]
    generate(model, batch("left", 55), 20, cache_implementation=cache)
    assert (compiles() - before, zl.stats()["plans"] - plans) == (0, 20)


@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
def test_a_callers_own_mask(kind):
    torch.manual_seed(0)
    visible = (torch.rand(2, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    added = (torch.randn(visible.shape) * (kind != torch.bool)).masked_fill(~visible, torch.finfo().min)
    ours, eager = small("gemma2")
    tokens = batch()["input_ids"]
    assert_near(ours(tokens, visible if kind == torch.bool else added).logits, eager(tokens, added).logits)


def test_a_callers_block_mask():
    ours, eager = small("llama")
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, LENGTH, LENGTH, device="cpu")
    assert_near(ours(batch()["input_ids"], blocks).logits, eager(**batch()).logits)


def test_a_mask_is_dense_only_for_code_that_computes_with_it():
    inputs = batch("right")
    models = small("llama")
    embeds = torch.zeros(2, LENGTH, 1)
    masks = [masking_utils.create_causal_mask(x.config, embeds, inputs["attention_mask"], None) for x in models]
    models[0](inputs["input_ids"], masks[0].contiguous().to("cpu"))
    assert "dense" not in vars(masks[0])
    for mask in masks:
        mask[..., 5:9] = torch.finfo().min
    assert torch.equal(*masks)
    assert_near(*(model(inputs["input_ids"], mask).logits for model, mask in zip(models, masks, strict=True)))


@pytest.mark.parametrize("side", [None, "left"])
@pytest.mark.parametrize("overlay", ["or_mask_function", "and_mask_function"])
def test_a_mask_with_a_models_own_overlay_can_be_computed_with(overlay, side):
    arguments = torch.zeros(2, LENGTH, 1), batch(side).get("attention_mask"), None
    options = {overlay: lambda b, h, i, j: j % 7 < 3}
    ours, eager = (masking_utils.create_causal_mask(x.config, *arguments, **options) for x in small("llama"))
    assert torch.equal(ours + 0, eager)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_keeps_the_plan(reentrant):
    models = both(transformers.AutoModelForCausalLM, CONFIGS["llama"]())
    models[0].train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    plans = zl.stats()["plans"]
    check(models, {**batch("right"), "use_cache": False})
    assert zl.stats()["plans"] - plans == 2  # by queries, and by keys


def test_t5_has_position_biases_and_cross_attention():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=32, d_kv=16, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    models = both(transformers.AutoModelForSeq2SeqLM, config)
    check(models, {**batch("right"), "decoder_input_ids": batch(length=21)["input_ids"]})
    check_generation(models, batch("right"))


def test_dropout_acts_in_training_and_follows_the_seed():
    model = both(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**SMALL, attention_dropout=0.5))[0]

    def logits(seed):
        torch.manual_seed(seed)
        return model(**batch("right")).logits

    assert torch.equal(logits(0), small("llama")[0](**batch("right")).logits)
    model.train()
    assert torch.equal(logits(1), logits(1))
    assert (logits(1) - logits(2)).abs().max() > 0.1


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (model(**batch("right")).logits for model in small("llama"))
    torch.testing.assert_close(got, expected, atol=0.2, rtol=0)


def compiled_models(backend):
    torch.compiler.reset()
    models = both(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1}))
    models[0].forward = torch.compile(models[0].forward, fullgraph=True, backend=backend)
    return models


def test_a_compiled_model_trains_with_no_dense_mask():
    shapes = set()

    def backend(graph, inputs):
        graph.graph.eliminate_dead_code()
        shapes.update(getattr(node.meta.get("example_value"), "shape", None) for node in graph.graph.nodes)
        graph.recompile()
        return graph

    inputs = batch("left")
    check(compiled_models(backend), {**inputs, "use_cache": False}, inputs["attention_mask"])
    assert (2, LENGTH, 32) in shapes
    assert (2, 1, LENGTH, LENGTH) not in shapes


def test_a_compiled_model_generates_from_a_static_cache():
    check_generation(compiled_models("eager"), batch("left", 17), cache_implementation="static")


def test_compiled_code_may_not_change_a_mask_in_place():
    model, q = small("llama")[0], torch.zeros(1, 1, 3, 16)

    @torch.compile(fullgraph=True, backend="eager")
    def step():
        mask = masking_utils.create_causal_mask(model.config, q[0], None, None)
        mask[..., 0] = -1
        return ATTEND(None, q, q, q, mask)

    with pytest.raises(Exception, match="must not be changed in place"):
        step()


def test_what_cannot_be_applied_is_refused():
    model, q = small("llama")[0], torch.zeros(1, 1, 3, 16)
    with pytest.raises(ValueError, match="LlamaForCausalLM passes `block_indices`"):
        ATTEND(model, q, q, q, None, block_indices=q)
    with pytest.raises(ValueError, match="LlamaAttention passes `head_gates`"):
        model(**batch(), head_gates=q)
    with pytest.raises(ValueError, match="NoneType passes `temperature`"):
        ATTEND(None, q, q, q, None, temperature=2.0)
    with pytest.raises(ValueError, match=r"attention_mask has shape \(2, 1, 70, 9\)"):
        model(batch()["input_ids"], torch.zeros(2, 1, LENGTH, 9))
    idle = {"token_type_ids": batch()["attention_mask"], "num_items_in_batch": 3, "head_gates": None, "task": "qa"}
    assert torch.equal(model(**batch(), **idle).logits, model(**batch()).logits)


def test_a_setting_that_a_layer_adds_is_refused():
    class Tempered(transformers.models.llama.modeling_llama.LlamaAttention):
        def forward(self, *args, **kwargs):
            return super().forward(*args, temperature=2.0, **kwargs)

    model = copy.deepcopy(small("llama")[1])
    model.model.layers[1].self_attn.__class__ = Tempered
    model.set_attn_implementation("zellige")
    with pytest.raises(ValueError, match="Tempered passes `temperature`"):
        model(**batch())


def flattened(*sizes, **options):
    documents = batch(length=sum(sizes))["input_ids"][0].split(sizes)
    collate = transformers.DataCollatorWithFlattening(**options or {"return_flash_attn_kwargs": True})
    return documents, collate([{"input_ids": tokens} for tokens in documents])


@pytest.mark.parametrize("keyword", ["return_flash_attn_kwargs", "return_seq_idx", "return_position_ids"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_flattened_batch_trains_as_its_documents_do_alone(name, keyword):
    (ours, eager), (documents, inputs) = small(name), flattened(31, 1, 66, 9, **{keyword: True})
    got, expected = ours(**inputs).logits, torch.cat([eager(tokens[None]).logits for tokens in documents], 1)
    assert_near(got, expected)
    gradients = (
        torch.autograd.grad(x.square().sum(), list(m.parameters())) for x, m in ((got, ours), (expected, eager))
    )
    for pair in zip(*gradients, strict=True):
        assert_near(*pair)


def test_positions_that_only_skip_are_one_sequence():
    inputs = {"input_ids": batch()["input_ids"], "position_ids": torch.arange(0, 3 * LENGTH, 3)[None]}
    check(small("llama"), inputs)


@pytest.mark.parametrize("positions", [torch.arange(20) // 2, torch.arange(20) - torch.arange(-5, 15).clamp(0, 6)])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_positions_that_repeat_are_one_sequence(positions):
    tokens, positions = batch(length=20)["input_ids"], positions[None]
    check(small("llama"), {"input_ids": tokens, "position_ids": positions})
    assert_near(*(in_calls(x, tokens, positions, [8, 9, 15], make_cache("dynamic", x)) for x in small("llama")))


def test_a_packed_row_may_start_within_a_document():
    (ours, eager), tokens = small("llama"), batch(length=20)["input_ids"]
    positions = torch.cat([torch.arange(5, 10), torch.arange(15)])[None]
    assert_near(ours(tokens, position_ids=positions).logits[:, 5:], eager(tokens[:, 5:]).logits)


def pack(*rows):
    return torch.stack([torch.cat([torch.arange(size) for size in sizes]) for sizes in rows])


def each_alone(model, tokens, rows):
    pieces = ([model(x[None]).logits[0] for x in row.split(sizes)] for row, sizes in zip(tokens, rows, strict=True))
    return torch.stack([torch.cat(logits) for logits in pieces])


uses_a_cache = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def make_cache(kind, model):
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=LENGTH + 9)
    return transformers.DynamicCache(config=model.config)


PACKED = {
    "llama": CONFIGS["llama"],
    "a window": CONFIGS["gemma2"],
    "layers with no positions": lambda: transformers.CTRLConfig(
        vocab_size=VOCABULARY, n_embd=32, dff=32, n_layer=2, n_head=2
    ),
    "chunks": lambda: transformers.Llama4TextConfig(
        **SMALL, attention_chunk_size=8, moe_layers=[], intermediate_size_mlp=32, attn_temperature_tuning=False
    ),
}


@torch.no_grad()
def in_calls(model, tokens, positions, cuts, cache):
    parts = zip(tokens.tensor_split(cuts, 1), positions.tensor_split(cuts, 1), strict=True)
    return torch.cat([model(x, position_ids=places, past_key_values=cache).logits for x, places in parts], 1)


@pytest.mark.parametrize("name", PACKED)
@torch.no_grad()
def test_packed_sequences_stay_apart_with_the_default_cache(name):
    config = PACKED[name]()
    if config.model_type == "ctrl" and not transformers.CTRLModel._supports_attention_backend:
        pytest.skip("needs a CTRL that uses AttentionInterface")
    ours, eager = both(transformers.AutoModelForCausalLM, config)
    tokens, rows = batch()["input_ids"], [(13, 1, 26, 12, 18), (45, 25)]
    assert_near(ours(tokens, position_ids=pack(*rows)).logits, each_alone(eager, tokens, rows))


@pytest.mark.parametrize("sizes", [(1, 19), (1, 1, 18), (19, 1), (9, 11), (1,) * 20])
@pytest.mark.parametrize("padding", [[], [0] * 4, [1] * 4])
@torch.no_grad()
def test_packed_positions_mean_the_same_with_and_without_a_cache(sizes, padding):
    (ours, eager), tokens = small("llama"), batch(length=20 + len(padding))["input_ids"]
    positions = torch.cat([pack(sizes), torch.tensor([padding], dtype=torch.int64)], 1)
    expected = each_alone(eager, tokens[:, :20], [sizes] * 2)
    for use_cache in True, False:
        assert_near(ours(tokens, position_ids=positions, use_cache=use_cache).logits[:, :20], expected)


IN_A_CACHE = "which a cache cannot keep apart"


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("cuts", [[5], [9], [9, 10], [15], [19], range(1, 20)], ids=str)
@uses_a_cache
def test_packed_sequences_in_several_calls_are_refused(cuts, kind):
    ours, tokens = small("gemma2")[0], batch(length=20)["input_ids"]
    for positions in pack((9, 11)), pack((20,), (9, 11)) + torch.tensor([[0], [2]]):
        with pytest.raises(ValueError, match=IN_A_CACHE):
            in_calls(ours, tokens, positions, list(cuts), make_cache(kind, ours))


@uses_a_cache
@torch.no_grad()
def test_nothing_goes_on_from_a_packed_cache_until_it_is_emptied():
    (ours, eager), tokens = small("llama"), batch(length=20)["input_ids"]
    cache = make_cache("dynamic", ours)
    ours(tokens[:, :19], position_ids=pack((9, 10)), past_key_values=cache)
    for options in {}, {"attention_mask": torch.ones_like(tokens)}:
        with pytest.raises(ValueError, match=IN_A_CACHE):
            ours(tokens[:, 19:], past_key_values=copy.deepcopy(cache), **options)
    with pytest.raises(ValueError, match=IN_A_CACHE):
        generate(ours, {"input_ids": tokens}, past_key_values=cache)
    cache.crop(-19)
    assert_near(in_calls(ours, tokens, pack((20,)), [9, 10], cache), eager(tokens).logits)


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 9}, {"cache_implementation": "static"}], ids=str)
def test_generate_refuses_a_packed_prompt_unless_a_mask_makes_it_one_sequence(options):
    inputs = {**batch(length=20), "position_ids": pack((9, 11), (9, 11))}
    check_generation(small("llama"), inputs, **options)
    with pytest.raises(ValueError, match=IN_A_CACHE):
        generate(small("llama")[0], inputs | {"attention_mask": None}, **options)


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"num_beams": 2}], ids=str)
def test_generation_that_crops_or_reorders_its_cache(options):
    tokens = batch(length=6)["input_ids"][:1].repeat(1, 3)
    for inputs in {"input_ids": tokens}, {"input_ids": tokens, "position_ids": pack((18,))}:
        check_generation(small("llama"), inputs, **options)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@uses_a_cache
@torch.no_grad()
def test_compiled_code_gives_nan_for_packed_sequences_in_several_calls(kind):
    (ours, eager), tokens = compiled_models("eager"), batch(length=20)["input_ids"]

    def run(*sizes):
        return in_calls(ours, tokens, pack(sizes), [10], make_cache(kind, ours))

    assert_near(run(20), eager(tokens).logits)
    assert run(10, 10)[:, 10:].isnan().all()
    assert run(15, 5)[:, 10:].isnan().all()
    if kind == "static":
        assert run(4, 16)[:, :10].isnan().all()
        return
    assert_near(run(4, 16)[:, :10], each_alone(eager, tokens[:, :10], [(4, 6)] * 2))
    assert run(4, 16)[:, 10:].isnan().all()
    ours(tokens, position_ids=pack((4, 16)), past_key_values=(cache := make_cache(kind, ours)))
    with pytest.raises(ValueError, match=IN_A_CACHE):
        small("llama")[0](tokens[:, :1], past_key_values=cache)


def test_positions_that_only_the_layers_get_are_treated_alike():
    model, (q, k, v) = small("llama")[0], torch.randn(3, 1, 2, 20, 16, generator=torch.manual_seed(0)) + 0.5
    cache = make_cache("dynamic", model)
    mask = masking_utils.create_causal_mask(model.config, q[:, 0], None, cache)
    out = ATTEND(None, q, k, v, mask, position_ids=pack((9, 11)))[0].transpose(1, 2)
    second = (x[:, :, 9:].double() for x in (q, k, v))
    assert_near(out[:, :, 9:], torch.nn.functional.scaled_dot_product_attention(*second, is_causal=True))
    cache.update(k, v, 0)
    with pytest.raises(ValueError, match=IN_A_CACHE):
        masking_utils.create_causal_mask(model.config, q[:, 0, :1], None, cache)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"]), "conv layers would mix them"),
        (transformers.BartConfig(vocab_size=VOCABULARY, d_model=32, decoder_layers=1), "ignores position_ids"),
    ],
    ids=["lfm2", "bart"],
)
def test_a_model_that_would_mix_packed_sequences_refuses_them(config, message, use_cache):
    models, inputs = both(transformers.AutoModelForCausalLM, config), {"input_ids": batch(length=20)["input_ids"]}
    assert_near(*(model(**inputs, position_ids=pack((20,)), use_cache=use_cache).logits for model in models))
    with pytest.raises(ValueError, match=message):
        models[0](**inputs, position_ids=pack((9, 11)), use_cache=use_cache)


def test_a_flattened_batch_is_planned_once_for_all_layers():
    plans = zl.stats()["plans"]
    small("llama")[0](**flattened(31, 1, 66)[1])
    assert zl.stats()["plans"] - plans == 1


def test_compiled_code_applies_the_bounds_of_sequences_and_gives_nan_for_bad_ones():
    (ours, eager), (documents, inputs) = compiled_models("eager"), flattened(15, 25)
    inputs["task"] = "qa"
    assert_near(ours(**inputs).logits[:, 15:], eager(documents[1][None]).logits)
    assert_near(ours(**flattened(15, 25, return_position_ids=True)[1]).logits, ours(**inputs).logits)
    inputs["cu_seq_lens_k"][-1] = 39
    assert ours(**inputs).logits.isnan().all()


def check_layer(q_len, kv_len, visible, samples=1, **options):
    """A layer's call with no mask, against a softmax in float64."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(samples, heads, size, 16) + 0.5 for heads, size in ((4, q_len), (2, kv_len), (2, kv_len)))
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT / 4
    scores = scores.masked_fill(~visible(torch.arange(q_len)[:, None], torch.arange(kv_len)), -torch.inf)
    sinks = options.get("sinks", torch.tensor(-1e9)).expand(samples, 4, q_len, 1)
    weights = torch.cat([scores, sinks], 3).softmax(3)[..., :-1]
    got = ATTEND(None, q, k, v, None, output_attentions=True, **options)
    assert_near(got[0], (weights @ v.double().repeat_interleave(2, 1)).transpose(1, 2))
    assert_near(got[1], weights)


def bounds(queries, keys):
    return {"cu_seq_lens_q": torch.tensor(queries, dtype=torch.int32), "cu_seq_lens_k": torch.tensor(keys)}


@pytest.mark.parametrize("is_causal", [False, True])
def test_sequences_may_have_more_keys_than_queries(is_causal):
    def visible(i, j):
        first, second = (i < 3) & (j < 40), (i >= 3) & (j >= 45)
        return (first & (j <= i + 37)) | (second & (j <= i + 130)) if is_causal else first | second

    check_layer(20, 150, visible, is_causal=is_causal, **bounds([0, 3, 3, 20], [0, 40, 45, 150]))


def test_the_bounds_of_sequences_count_through_the_rows():
    cuts = torch.tensor([4, 7])[:, None, None, None]
    check_layer(10, 10, lambda i, j: (i < cuts) == (j < cuts), 2, **bounds(*[[0, 4, 10, 17, 20]] * 2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (bounds([0, 30, 70, 139], [0, 30, 70, 139]), ValueError, "do not fit a layer with 2 x 70 queries"),
        (bounds([0, 30, 70, 141], [0, 30, 70, 141]), ValueError, "do not fit"),
        (bounds([2, 30, 70, 140], [2, 30, 70, 140]), ValueError, "do not fit"),
        (bounds([0, 70, 30, 140], [0, 70, 30, 140]), ValueError, "do not fit"),
        (bounds([0, 30, 71, 140], [0, 30, 71, 140]), ValueError, "no sequence in two rows"),
        (bounds([0, 30, 70, 140], [0, 35, 70, 140]), ValueError, "must line up"),
        (bounds([0, 30, 70, 140], [0, 70, 140]), ValueError, r"have the shapes \(4,\) and \(3,\)"),
        ({"cu_seq_lens_q": torch.tensor([0, 70, 140])}, TypeError, "need cu_seq_lens_k as a tensor"),
        ({"seq_idx": torch.zeros(1, 140).int()}, ValueError, r"seq_idx has shape \(1, 140\)"),
    ],
)
def test_bounds_that_do_not_fit_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        small("llama")[0](**batch(), **options)


def test_a_window_with_no_mask():
    check_layer(70, 70, lambda i, j: (j <= i) & (i - j < 9), is_causal=True, sliding_window=9)
    check_layer(70, 70, lambda i, j: (i - j).abs() < 9, sliding_window=9)
    check_layer(1, 70, lambda i, j: j > 60, is_causal=True, sliding_window=9)
    check_layer(30, 70, lambda i, j: j <= i + 42, sliding_window=(-1, 2))


@pytest.mark.parametrize("heads", [(), (4,)])
def test_the_indices_of_sparse_attention(heads):
    indices = torch.randint(-1, 50, (2, *heads, 50, 7), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    is_listed = (indices[..., None] == torch.arange(50)).any(-2).view(2, -1, 50, 50)
    check_layer(50, 50, lambda i, j: is_listed & (j <= i), 2, is_causal=True, indices=indices)


def test_a_sink_for_each_query():
    check_layer(33, 33, lambda i, j: j <= i, is_causal=True, sinks=torch.linspace(-2, 5, 132).view(1, 4, 33, 1))


@pytest.mark.parametrize("name", CONFIGS)
def test_attention_weights(name):
    got, expected = (model(**batch("right", 150), output_attentions=True).attentions for model in small(name))
    assert_near(torch.stack(got)[..., :50, :], torch.stack(expected)[..., :50, :])


def test_the_weights_are_those_that_dropout_left():
    q, k, v = torch.randn(3, 1, 2, 140, 16) + 0.5
    out, weights = ATTEND(None, q, k, v, None, dropout=0.4, output_attentions=True)
    assert 0.35 < (weights == 0).float().mean() < 0.45
    assert_near(out, (weights @ v).transpose(1, 2))


@pytest.mark.parametrize(
    "config",
    [
        transformers.MPNetConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2),
        transformers.GPTNeoConfig(hidden_size=32, num_layers=2, num_heads=2, attention_types=[[["global"], 2]]),
        transformers.ResNetConfig(hidden_sizes=[8], depths=[1]),
    ],
    ids=lambda config: config.model_type,
)
def test_a_model_that_would_not_run_zellige_is_refused(config):
    with pytest.raises(ValueError, match="Model cannot use zellige"):
        transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation="zellige")
    model = transformers.AutoModel.from_config(copy.deepcopy(config))
    with pytest.raises(ValueError, match="Model cannot use zellige"):
        model.set_attn_implementation("zellige")
    assert model.config._attn_implementation == "eager"


def test_heads_that_are_too_large_are_refused_when_built():
    with pytest.raises(ValueError, match="has heads of size 520"):
        both(transformers.AutoModel, transformers.LlamaConfig(**SMALL | {"head_dim": 520}))


@pytest.mark.skipif(not hasattr(transformers, "MiniMaxM3VLTextConfig"), reason="needs MiniMax M3")
def test_block_indices_are_refused_when_built():
    sparse = transformers.MiniMaxM3VLTextConfig(
        **SMALL, num_local_experts=4, sparse_attention_config={"sparse_attention_freq": [0, 1]}
    )
    with pytest.raises(ValueError, match="passes `block_indices`"), torch.device("meta"):
        both(transformers.AutoModel, sparse)


def test_a_part_may_keep_its_own_attention():
    sizes = {name: SMALL[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
    parts = (
        transformers.MPNetConfig(**sizes, num_hidden_layers=1),
        transformers.BertConfig(**sizes, num_hidden_layers=1),
    )
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    with pytest.warns(UserWarning, match="keep their own attention: MPNetSelfAttention$"):
        models = both(transformers.AutoModelForSeq2SeqLM, config)
    inputs = {**batch("right"), "decoder_input_ids": batch(length=21)["input_ids"]}
    assert_near(*(model(**inputs).logits for model in models))


def test_a_built_model_can_switch_to_zellige():
    models = both(transformers.AutoModelForCausalLM, CONFIGS["llama"]())
    models[0] = copy.deepcopy(models[1])
    models[0].set_attn_implementation("zellige")
    check(models, batch())


@pytest.mark.parametrize(
    ("name", "make", "side"),
    [
        ("openai-community/gpt2", transformers.AutoModelForCausalLM, "left"),
        ("google-bert/bert-base-uncased", transformers.AutoModel, "right"),
    ],
    ids=["gpt2", "bert"],
)
def test_trained_models(name, make, side, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["The tiles are cut by hand from glazed squares, laid face down on the floor, and then", "A fountain is"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    models = [make.from_pretrained(name, attn_implementation=kind) for kind in ("zellige", "eager")]
    if models[0].can_generate():
        check_generation(models, inputs, count=4)

    # All but zellige runs in float64: in float32, eager attention's own gradients miss the tolerance by up to 7 times.

    def attend_in_float32(module, q, k, v, *arguments, **options):
        out, weights = ATTEND(module, q.float(), k.float(), v.float(), *arguments, **options)
        return out.double(), weights

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "zellige", attend_in_float32)
    check([model.double() for model in models], inputs, inputs.attention_mask)


def test_the_fine_tuning_example_gives_sdpas_losses(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--steps", "2", "--length", "100", "--layers", "1"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/finetune.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split("differ by at most ")[1].split(". ")[0]) < 1e-4
