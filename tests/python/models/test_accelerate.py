"""`accelerate`, beside the stock model."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import zellige as zl
from zellige.torch import accelerate, acceleration_report
from zellige.torch._accelerate import routes


@pytest.fixture(autouse=True)
def routes_every_size(monkeypatch):
    monkeypatch.setattr(routes, "FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(routes, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(routes, "pytorch_wins", lambda work, dtype: False)
    torch.manual_seed(0)


def pair(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * (0.3 if weight.ndim == 1 else 0.05))
    return model, accelerate(copy.deepcopy(model))


def launches(call):
    before = zl.stats()["launches"]
    call()
    return zl.stats()["launches"] - before


def ops_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name.removeprefix("aten::") for event in profile.events()}


def assert_agree(stock, ours, run, tolerance=1e-4):
    sides = []
    for model in stock, ours:
        model.zero_grad()
        result = run(model)
        result.backward(torch.linspace(1, 2, result.numel()).view(result.shape).to(result.dtype))
        sides.append([result, *(x.grad for x in model.parameters() if x.grad is not None)])
    scale = max(float(x.abs().max()) for x in sides[0][1:]) if len(sides[0]) > 1 else 1
    for wanted, got in zip(*sides, strict=True):
        torch.testing.assert_close(
            got, wanted, rtol=tolerance, atol=tolerance * (scale + float(wanted.detach().abs().max())) / 10
        )


def llama(**options):
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, tie_word_embeddings=True, **sizes | options)
    )


IDS = torch.randint(50, (2, 37), generator=torch.Generator().manual_seed(0))


def logits(model):
    return model(IDS).logits


def test_a_llama_leaves_pytorch_no_product_norm_or_rotation():
    stock, ours = pair(llama())
    assert_agree(stock, ours, logits)
    heavy = {"mm", "addmm", "linear", "rsqrt", "silu", "neg", "scaled_dot_product_attention"}
    assert not heavy & ops_of(lambda: logits(ours).sum().backward())
    report = acceleration_report(ours)
    for line in "15 x Linear: linear", "5 x LlamaRMSNorm: RMS norm", "2 x LlamaAttention: attention, rotary embedding":
        assert line in report
    assert "1 x Embedding: its code is not" in report


def test_nothing_else_in_the_process_changes():
    stock, ours = pair(llama())
    logits(ours)
    assert launches(lambda: (logits(stock), logits(llama()))) == 0
    assert "has not been called" in acceleration_report(stock)


def test_generation_with_padding_gives_the_same_tokens():
    mask = torch.ones_like(IDS)
    mask[1, :9] = 0
    tokens = [m.eval().generate(IDS, attention_mask=mask, max_new_tokens=9, do_sample=False) for m in pair(llama())]
    assert torch.equal(*tokens)


def test_parameters_copies_and_files_are_as_before(tmp_path):
    model = llama()
    before = {name: (x, x.data_ptr()) for name, x in model.named_parameters()}
    assert accelerate(accelerate(model)) is model
    assert all(x is before[name][0] and x.data_ptr() == before[name][1] for name, x in model.named_parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert repr(model) == repr(llama())

    twin = copy.deepcopy(model)
    assert twin.lm_head.weight is twin.model.embed_tokens.weight is not model.lm_head.weight
    assert launches(lambda: logits(twin)) == launches(lambda: logits(model)) > 0

    model.save_pretrained(tmp_path)
    torch.save(model, file := io.BytesIO())
    assert b"zellige" not in pickle.dumps(model)
    file.seek(0)
    for loaded in transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.load(file, weights_only=False):
        torch.testing.assert_close(logits(loaded), logits(model), rtol=1e-4, atol=1e-5)


def test_hooks_run_and_may_change_results():
    stock, ours = pair(llama())
    for model in stock, ours:
        layer = model.model.layers[0]
        for module in layer.mlp.act_fn, layer.mlp.up_proj, layer.input_layernorm:
            module.register_forward_hook(lambda module, given, result: result * 1.5)
    assert_agree(stock, ours, logits)


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(base.in_features, 3, bias=False), nn.Linear(3, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_what_changes_afterwards_is_followed():
    stock, ours = pair(llama())
    for model in stock, ours:
        torch.manual_seed(1)
        first, second = model.model.layers
        first.mlp.gate_proj, first.self_attn.q_proj = Adapter(first.mlp.gate_proj), Adapter(first.self_attn.q_proj)
        second.mlp.act_fn = nn.Tanh()
        second.input_layernorm.variance_epsilon = 0.5
        nn.utils.parametrizations.weight_norm(second.mlp.up_proj)
    assert_agree(stock, ours, logits)
    ours.set_attn_implementation("eager")
    assert_agree(stock, ours, logits)
    assert '"eager"' in acceleration_report(ours)
    assert launches(lambda: logits(ours.double())) == 0


def test_autocast_and_checkpointing():
    stock, ours = pair(llama())
    ours.gradient_checkpointing_enable()
    assert_agree(stock.train(), ours.train(), lambda model: model(IDS, use_cache=False).logits)
    with torch.autocast("cpu"):
        assert logits(ours).dtype is torch.bfloat16
        assert_agree(stock, ours, lambda model: model(IDS, use_cache=False).logits, tolerance=0.3)


def test_compiling_exporting_and_transforms():
    stock, ours = pair(llama())
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_agree(stock, compiled, lambda model: model(IDS, use_cache=False).logits)
    assert launches(lambda: compiled(IDS, use_cache=False)) >= 15

    stock, ours = pair(nn.Sequential(nn.Linear(9, 20), nn.LayerNorm(20)))
    x = torch.randn(4, 9)
    assert "zellige" not in str(torch.export.export(ours, (x,)).graph)
    torch.testing.assert_close(torch.func.jacfwd(ours)(x[0]), torch.func.jacfwd(stock)(x[0]))


@pytest.mark.parametrize("is_training", [False, True])
def test_pytorchs_own_transformer(is_training):
    stock, ours = pair(nn.Transformer(32, 4, 1, 1, 48, dropout=0.0, batch_first=True).train(is_training))
    source, target = torch.randn(2, 21, 32) + 3, torch.randn(2, 13, 32)
    masks = {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(13)}
    assert_agree(stock, ours, lambda model: model(source, target, **masks))
    with torch.no_grad():
        assert not {"mm", "addmm", "_transformer_encoder_layer_fwd"} & ops_of(lambda: ours(source, target, **masks))
        padding = torch.arange(21) >= torch.tensor([[21], [8]])
        results = [model.encoder(source, src_key_padding_mask=padding) for model in (stock, ours)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert_agree(*pair(nn.MultiheadAttention(32, 4)), lambda model: model(source, source, source)[1].square())


def norm_class(forward):
    def __init__(self):
        nn.Module.__init__(self)
        self.weight, self.bias = nn.Parameter(torch.ones(24)), nn.Parameter(torch.ones(24))
        self.eps, self.is_plain = 0.1, True

    return type("LlamaRMSNorm", (nn.Module,), {"__init__": __init__, "forward": forward})


def mean_square(x, axis=-1):
    return x.pow(2).mean(axis, keepdim=True)


def centred(self, x):
    x = x - x.mean(dim=-1, keepdim=True)
    return x / torch.sqrt(mean_square(x) + self.eps) * self.weight + self.bias


def remembers(self, x):
    self.last = x
    return x * torch.rsqrt(mean_square(x) + self.eps)


def in_place(self, x):
    x *= torch.rsqrt(mean_square(x) + self.eps)
    return x


SCALE = 2.0
NORMS = {
    "divided": lambda self, x: self.weight * x / (mean_square(x) + self.eps).sqrt(),
    "plus one": lambda self, x: (x.float() * (self.eps + mean_square(x)) ** -0.5 * (1.0 + self.weight)).type_as(x),
    "centred": centred,
    "by var": lambda self, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt(),
    "by a flag": lambda self, x: x * torch.rsqrt(mean_square(x) + self.eps) if self.is_plain else x * self.weight,
}
LOOKALIKES = {
    "another axis": lambda self, x: x * torch.rsqrt(mean_square(x, 0) + self.eps),
    "eps outside": lambda self, x: x / (mean_square(x).sqrt() + self.eps),
    "a global": lambda self, x: x * torch.rsqrt(mean_square(x) + self.eps) * SCALE,
    "by size": lambda self, x: x * torch.rsqrt(mean_square(x) + self.eps) if x.shape[-1] != 24 else x,
    "rounded": lambda self, x: (x * torch.rsqrt(mean_square(x) + self.eps)).to(torch.bfloat16).type_as(x),
    "stays wide": lambda self, x: x.float() * torch.rsqrt(mean_square(x) + self.eps),
    "unbiased": lambda self, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + self.eps).sqrt(),
    "remembers": remembers,
    "in place": in_place,
}


@pytest.mark.parametrize("name", [*NORMS, *LOOKALIKES])
def test_a_norm_is_known_by_what_it_computes(name):
    stock, ours = pair(norm_class((NORMS | LOOKALIKES)[name])())
    x = torch.randn(7, 24) + 3
    assert launches(lambda: ours(x.clone())) == (name in NORMS)
    for stock.is_plain in True, False:
        ours.is_plain = stock.is_plain
        torch.testing.assert_close(ours(x.clone()), stock(x.clone()))


def test_results_lie_in_memory_as_before():
    stock, ours = pair(norm_class(NORMS["divided"])())
    for x in torch.randn(2, 5, 3, 24).transpose(1, 2), torch.randn(2, 24, 5).mT:
        torch.testing.assert_close(ours(x), stock(x), check_stride=True)
    stock, ours = pair(nn.MultiheadAttention(32, 4, batch_first=True).eval())
    x = torch.randn(2, 9, 32)
    with torch.no_grad():
        torch.testing.assert_close(ours(x, x, x)[0], stock(x, x, x)[0], check_stride=True)


def test_a_frozen_layer_keeps_no_input():
    def residual(layer):
        h = x * 2
        h += layer(h)
        return torch.autograd.grad(h.square().sum(), x)

    x = torch.randn(5, 8, requires_grad=True)
    torch.testing.assert_close(*map(residual, pair(nn.Linear(8, 8).requires_grad_(False))))


def test_classes_and_functions_that_are_patched_later_are_followed(monkeypatch):
    stock, ours = pair(llama())
    norm, forward = type(stock.model.norm), type(stock.model.norm).forward
    monkeypatch.setattr(norm, "forward", lambda self, x: forward(self, x) + 1)
    monkeypatch.setattr(F, "linear", lambda x, weight, bias: x @ weight.T / 2)
    assert_agree(stock, ours, logits)


class SwiGlu(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(8, 20), nn.Linear(20, 8), nn.Linear(8, 20)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


def test_a_gated_layer_may_call_its_activation_itself():
    stock, ours = pair(SwiGlu())
    x = torch.randn(7, 8) + 2
    assert launches(lambda: ours(x)) == 4
    assert_agree(stock, ours, lambda model: model(x))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3 * 16, 16))

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def forward(self, x):
        return self.attend(*F.linear(x, self.weight).chunk(3, -1)) * SCALE


def test_calls_inside_any_layer_are_routed_and_its_globals_stay_live(monkeypatch):
    stock, ours = pair(Functional())
    x = torch.randn(2, 3, 19, 16) / 4
    assert not {"mm", "linear", "scaled_dot_product_attention"} & ops_of(lambda: ours(x))
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert_agree(stock, ours, lambda model: model(x))


def test_bad_input_gets_pytorchs_error():
    _, ours = pair(nn.Linear(8, 8))
    for x in torch.ones(3, 7), torch.ones(3, 8).bfloat16():
        with pytest.raises(RuntimeError, match="mat1|m1"):
            ours(x)
    with pytest.raises(TypeError, match="takes a torch.nn.Module"):
        accelerate(ours.weight)


def test_pytorch_keeps_the_work_at_which_it_is_faster(monkeypatch):
    monkeypatch.setattr(routes, "pytorch_wins", lambda work, dtype: True)
    _, ours = pair(nn.Linear(8, 8))
    assert [launches(lambda rows=rows: ours(torch.ones(rows, 8))) for rows in (1, 100)] == [1, 0]


def bert(kind=transformers.BertModel):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    return kind(transformers.BertConfig(vocab_size=50, **sizes)).eval()


def padded_texts():
    mask = torch.arange(90) < torch.tensor([[90], [3], [40], [5], [1], [38], [9]])
    return {"input_ids": torch.randint(1, 50, mask.shape) * mask, "attention_mask": mask.long()}


def tokens_computed(model, inputs, monkeypatch):
    counts = []
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(F, "embedding", lambda ids, table, *rest: (counts.append(ids.numel()), table[ids])[1])
        model(**inputs)
    return sum(counts) // 3  # of words, types and positions


@torch.no_grad()
def test_an_encoder_skips_its_padding(monkeypatch, tmp_path):
    stock, ours = pair(bert())
    inputs = padded_texts()
    inputs["input_ids"][1, 3:20] = 4  # masked, but the caller reads them
    wanted, got = stock(**inputs), ours(*inputs.values())
    matters = inputs["input_ids"] != 0
    torch.testing.assert_close(got.last_hidden_state, wanted.last_hidden_state * matters[..., None])
    torch.testing.assert_close(got.pooler_output, wanted.pooler_output)
    assert tokens_computed(ours, inputs, monkeypatch) < tokens_computed(stock, inputs, monkeypatch) * 0.6

    classifiers = pair(bert(transformers.BertForSequenceClassification))
    torch.testing.assert_close(*(model(**inputs).logits for model in classifiers))
    ours.save_pretrained(tmp_path)
    assert type(transformers.AutoModel.from_pretrained(tmp_path)) is transformers.BertModel


@pytest.mark.parametrize("reason", ["asked", "gradients", "hook", "hidden states", "leak", "eager"])
def test_an_encoder_computes_its_padding_where_that_could_matter(reason):
    stock, inputs = bert(), padded_texts()
    if reason == "leak":
        stock.encoder.layer[0].output.LayerNorm = Smearing()
    ours = accelerate(copy.deepcopy(stock), skip_padding=reason != "asked")
    if reason == "hook":
        ours.encoder.register_forward_hook(lambda *_: None)
    if reason == "eager":
        ours.set_attn_implementation("eager")
    with torch.set_grad_enabled(reason == "gradients"):
        results = [model(**inputs, output_hidden_states=reason == "hidden states")[0] for model in (stock, ours)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


class Smearing(nn.Module):
    def forward(self, x):
        return x + x.roll(-1, 1)
