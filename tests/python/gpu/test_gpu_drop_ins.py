"""The drop-ins, and whole models of transformers, as they run on a GPU, against float64."""

import copy
import functools

import numpy as np
import torch
from gpu_places import Jax, Torch, assert_near, check, everywhere, normal
from ops.test_gradients import dense
from test_gpu_attention import causal, qkv, reference

import zellige as zl
import zellige.jax
import zellige.torch
from zellige.jax import splash_attention as splash
from zellige.torch.flex_attention import create_block_mask, flex_attention

LENGTH = 300


def window(b, h, i, j):
    return (j <= i) & (i - j <= 100)


@everywhere(kinds=[Torch])
def test_flex_attention(place):
    ids = place.give(np.arange(LENGTH) // 130)

    def mask(b, h, i, j):
        return (j <= i) & (ids[i] == ids[j])

    def biased(bias):
        return lambda s, b, h, i, j: s + bias[h, (i - j) % 32]

    blocks = create_block_mask(mask, None, None, LENGTH, LENGTH, device=place.device)
    check(
        place,
        lambda q, k, v, bias: flex_attention(q, k, v, biased(bias), blocks, enable_gqa=True),
        lambda q, k, v, bias: dense(q, k, v, mask, score=biased(bias))[0],
        *qkv(LENGTH, heads=4, kv_heads=2),
        *normal((4, 32), dtype=np.float32),
    )


@everywhere({"eager": lambda f: f, "compiled": functools.partial(torch.compile, backend="aot_eager")}, [Torch])
def test_a_block_masks_faulty_lists_give_nan_rows(place, case, monkeypatch):
    blocks = create_block_mask(window, 1, 2, LENGTH, LENGTH, device=place.device, BLOCK_SIZE=64)
    q, k, v = map(place.give, qkv(LENGTH, heads=2, kv_heads=2))

    def attend(q):
        return flex_attention(q, k, v, block_mask=blocks)

    if not place.is_gpu:  # stand in for one: under vmap, attention does not raise either
        monkeypatch.setattr(zellige.torch._block_states, "_can_raise", lambda tensor: False)
    call = case(attend if place.is_gpu else lambda q: torch.vmap(attend)(q[None])[0])
    expected = place.take(call(q))
    assert np.isfinite(expected).all()
    blocks.kv_indices[0, 0, 1, 0], blocks.kv_indices[0, 1, 2, 0], blocks.full_kv_num_blocks[0, 1, 4] = 5, -1, 6
    blocks.kv_indices[0, 0, 0, 4] = 99  # which is not listed
    blocks.kv_num_blocks[0, 1, 0], blocks.kv_indices[0, 1, 0, :2] = 2, 0
    expected[0, 1, :64] = expected[0, 0, 64:128] = expected[0, 1, 128:192] = expected[0, 1, 256:] = np.nan
    np.testing.assert_array_equal(place.take(call(q)).astype(np.float32), expected.astype(np.float32))


@everywhere(
    {
        "causal": lambda bias: {"is_causal": True},
        "bool mask": lambda bias: {"attn_mask": (bias > 0).tril(20).triu(-100)},
        "float mask": lambda bias: {"attn_mask": bias},
    },
    [Torch],
)
def test_scaled_dot_product_attention(place, case):
    bias = place.give(*normal((LENGTH, LENGTH)))

    def attend(module, q, k, v):
        return module.scaled_dot_product_attention(q, k, v, enable_gqa=True, **case(bias.to(q.dtype)))

    ours, theirs = (functools.partial(attend, module) for module in (zellige.torch, torch.nn.functional))
    check(place, ours, theirs, *qkv(LENGTH, batch=2, heads=4, kv_heads=2))


@everywhere(kinds=[Jax])
def test_splash_attention(place):
    mask = splash.MultiHeadMask([splash.LocalMask((LENGTH, LENGTH), window_size=(100, 0), offset=0)] * 2)
    kernel, (q, k, v) = splash.make_splash_mha_single_device(mask), qkv(LENGTH, heads=2)
    check(
        place, lambda q, k, v: kernel(q[0], k[0], v[0])[None], reference(window, scale=1), q * q.dtype.type(0.1), k, v
    )


@everywhere(kinds=[Jax])
def test_dot_product_attention(place):
    def attend(*arrays):
        return zellige.jax.dot_product_attention(*(x.swapaxes(1, 2) for x in arrays), is_causal=True).swapaxes(1, 2)

    check(place, attend, reference(causal), *qkv(LENGTH, batch=2, heads=4, kv_heads=2))


def models(place, name, stock, dtype, **settings):
    """The same weights with zellige, with the stock attention, and with that in float64."""
    import transformers

    import zellige.transformers  # noqa: F401

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64, "vocab_size": 100}
    config = transformers.AutoConfig.for_model(
        name, **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1, pad_token_id=0, **settings
    )
    for implementation, precision in ("zellige", dtype), (stock, dtype), (stock, torch.float64):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=implementation)
        yield model.to(dtype).to(place.device, precision).eval()


def assert_as_good_as_stock(outcome, models):
    """`outcome(model)` gives named tensors. In 16 bits a whole model strays, so the stock one sets the tolerance."""
    launches = zl.stats()["launches"]
    ours, stock, wide = ({name: x.detach().double().cpu().numpy() for name, x in outcome(m).items()} for m in models)
    assert zl.stats()["launches"] > launches
    for name, expected in wide.items():
        stocks_error = np.abs(stock[name] - expected).max() / np.abs(expected).max()
        assert stocks_error < 0.1, name
        assert_near(ours[name], expected, max(3 * stocks_error, 1e-4), name)


def tokens(place):
    return place.give(np.random.default_rng(0).integers(1, 100, (2, LENGTH)))


def left_padded(place):
    return {"attention_mask": place.give((np.arange(LENGTH) >= [[0], [140]]).astype(np.int64))}


def packed(place):
    positions = [np.concatenate([np.arange(n) for n in sizes]) for sizes in ((130, 1, 169), (290, 10))]
    return {"position_ids": place.give(np.stack(positions))}


@everywhere(
    {
        "llama, padded": ("llama", "sdpa", torch.bfloat16, {}, left_padded),
        "mistral, packed, float32": ("mistral", "sdpa", torch.float32, {"sliding_window": 100}, packed),
        "gemma2, packed": (
            "gemma2",
            "eager",
            torch.bfloat16,
            {"sliding_window": 100, "attn_logit_softcapping": 1.5},
            packed,
        ),
    },
    [Torch],
)
def test_a_model_trains(place, case):
    *kind, settings, make_inputs = case
    inputs, ids = make_inputs(place), tokens(place)
    counts = inputs.get("attention_mask", ids) > 0

    def logits_and_gradients(model):
        logits = model(ids, **inputs, use_cache=False).logits[counts]
        torch.nn.functional.cross_entropy(logits.double(), ids.flip(1)[counts]).backward()
        return {"logits": logits} | {name: x.grad for name, x in model.named_parameters() if "_proj" in name}

    assert_as_good_as_stock(logits_and_gradients, models(place, *kind, **settings))


@everywhere(kinds=[Torch])
def test_a_model_decodes(place):
    ids, mask = tokens(place), left_padded(place)["attention_mask"]

    @torch.no_grad()
    def last_logits(model):
        cache, logits = None, {}
        for start, end in (0, 200), (200, 297), (297, 298), (298, 299):
            result = model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache, use_cache=True)
            cache, logits[f"logits at {end}"] = result.past_key_values, result.logits[:, -1]
        return logits

    assert_as_good_as_stock(last_logits, models(place, "llama", "sdpa", torch.bfloat16))
