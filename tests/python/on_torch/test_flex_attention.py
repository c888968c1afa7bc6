"""zellige.torch.flex_attention against a dense float64 softmax, forward and backward."""

import numpy as np
import pytest
import torch
from ops.test_gradients import dense
from torch.nn.attention import flex_attention as upstream

import zellige as zl
import zellige.torch._block_states
from zellige.torch import flex_attention as ours
from zellige.torch.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, flex_attention, or_masks

B, H, S = 2, 4, 150


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    return request.param


def qkv(device, q_len=S):
    shapes = (B, H, q_len, 16), (B, H, S, 16), (B, H, S, 16)
    return [(torch.randn(shape) + 0.5).to(device).requires_grad_() for shape in shapes]


def check(results, tensors, mask=None, score=None):
    """`results` are (out, lse), and `tensors` are q, k, v and whatever else is learned."""
    expected = [x.float() for x in dense(*(x.double() for x in tensors[:3]), mask, score=score)]
    torch.testing.assert_close(list(results), expected, atol=5e-5, rtol=1e-5)
    cotangents = [torch.randn_like(x) + 0.5 for x in expected]
    for got, wanted in zip(*(torch.autograd.grad(x, tensors, cotangents) for x in (results, expected)), strict=True):
        torch.testing.assert_close(got, wanted, atol=3e-5 * max(1, float(wanted.abs().max())), rtol=0)


def causal(b, h, i, j):
    return i >= j


def alibi(device):
    return causal, lambda s, b, h, i, j: s + torch.exp2(-8.0 * (h + 1) / H).to(s.dtype) * (j - i), []


def relative_bias(device):
    table = torch.randn(H, 41, device=device, requires_grad=True)
    return None, lambda s, b, h, i, j: s + table[h, (j - i).clamp(-20, 20) + 20], [table]


def soft_cap(device):
    cap = torch.tensor(3.0, device=device, requires_grad=True)
    return causal, lambda s, b, h, i, j: torch.where(j == 1, -torch.inf, cap * torch.tanh(s / cap)), [cap]


def prefix_lm(device):
    lengths = torch.tensor([90, 17], device=device)
    return or_masks(causal, lambda b, h, i, j: j < lengths[b]), None, []


def packed_documents(device):
    ids = (torch.rand(B, S, device=device) < 0.03).cumsum(1)
    return and_masks(causal, lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (ids[b, i] != 1)), None, []


def dilated_window(device):
    return lambda b, h, i, j: (torch.abs(i - j) <= 12 * (h + 1)) & ((i - j) % (h + 1) == 0), None, []


def neighbourhood(device):
    def mask(b, h, i, j):
        """5 x 5 pixels of a 10 x 15 image, pushed inwards at its edges."""
        row, column = (i // 15).clamp(2, 7), (i % 15).clamp(2, 12)
        return ((row - j // 15).abs() <= 2) & ((column - j % 15).abs() <= 2)

    return mask, None, []


@pytest.mark.parametrize(
    "variant", [alibi, relative_bias, soft_cap, prefix_lm, packed_documents, dilated_window, neighbourhood]
)
def test_well_known_variants(device, variant):
    (mask, score, learned), tensors = variant(device), qkv(device)
    for make in create_block_mask, upstream.create_block_mask:
        blocks = mask and make(mask, B, H, S, S, device, (32, 48))
        check(flex_attention(*tensors, score, blocks, return_lse=True), tensors + learned, mask, score)


def test_compiled_with_block_masks_from_outside_and_inside(device):
    def inside(q, k, v, score, mask):
        return flex_attention(q, k, v, score, create_block_mask(mask, B, None, S, S, q.device), return_lse=True)

    outside, inside = (torch.compile(f, fullgraph=True, backend="aot_eager") for f in (flex_attention, inside))
    tensors = qkv(device)
    for stance in "default", "fail_on_recompile":
        (mask, _, _), (_, score, learned) = packed_documents(device), relative_bias(device)
        theirs = upstream.create_block_mask(mask, B, None, S, S, device, 32)
        with torch.compiler.set_stance(stance):
            mine = torch.compile(create_block_mask, fullgraph=True, backend="eager")(mask, B, None, S, S, device)
            results = [outside(*tensors, score, blocks, return_lse=True) for blocks in (mine, theirs)]
            results.append(inside(*tensors, score, mask))
        for each in results:
            check(each, tensors + learned, mask, score)


def test_hand_built_lists_hide_what_they_leave_out(device):
    def lists(*rows):
        indices = [[*row, *[4] * (5 - len(row))] for row in rows]  # what follows the count means nothing
        return [torch.tensor(x, dtype=torch.int32, device=device)[None, None] for x in (list(map(len, rows)), indices)]

    partial, full = [[0], [3, 1], [], [2], [4]], [[2], [], [], [4, 0], []]
    states = torch.zeros(5, 5, device=device)
    for row in range(5):
        states[row, partial[row]], states[row, full[row]] = 1, 2
    blocks = BlockMask.from_kv_blocks(*lists(*partial), *lists(*full), 32, causal, (S, S))

    def mask(b, h, i, j):
        return states[i // 32, j // 32] + (i >= j) >= 2

    tensors = qkv(device)
    check(flex_attention(*tensors, block_mask=blocks, return_lse=True), tensors, mask)
    blocks.full_kv_num_blocks[0, 0, 0] = states[0, 2] = 0
    check(flex_attention(*tensors, block_mask=blocks, return_lse=True), tensors, mask)
    bare = BlockMask.from_kv_blocks(*lists(*partial), BLOCK_SIZE=32, seq_lengths=(S, S))
    results = flex_attention(*tensors, block_mask=bare, return_lse=True)
    check(results, tensors, lambda b, h, i, j: states[i // 32, j // 32] == 1)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_short_lists_are_taken_as_they_are(device, is_compiled, monkeypatch):
    monkeypatch.delattr(zellige.torch._block_states, "from_entries")
    indices = torch.rand(B, 1, 10, 15, device=device).topk(3).indices.int()
    counts = [torch.randint(most + 1, (B, 1, 10), device=device).int() for most in (2, 1)]
    lists = counts[0], indices[..., :2], counts[1], indices[..., 2:]
    blocks = BlockMask((S, S), *lists, *[None] * 4, BLOCK_SIZE=(16, 10), mask_mod=causal)

    def mask(b, h, i, j):
        partial, full = (
            ((listed[b, 0, i // 16] == j[..., None] // 10) & (slots < count[b, 0, i // 16, None])).any(-1)
            for count, listed in (lists[:2], lists[2:])
            for slots in [torch.arange(listed.shape[-1], device=device)]
        )
        return full | (partial & (j <= i))

    attend = torch.compile(flex_attention, fullgraph=True, backend="aot_eager") if is_compiled else flex_attention
    tensors = qkv(device)
    check(attend(*tensors, block_mask=blocks, return_lse=True), tensors, mask)


def test_lists_are_made_a_few_columns_at_a_time(monkeypatch):
    monkeypatch.setattr(zellige.torch._block_states, "_QUERIES_AT_ONCE", 7 * S)
    for mask in causal, lambda b, h, i, j: j < i + 40 * b - 25 * h:
        mine, theirs = (module.create_block_mask(mask, B, H, S, S, "cpu", 32) for module in (ours, upstream))
        for name in "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices":
            torch.testing.assert_close(getattr(mine, name), getattr(theirs, name))


def test_a_block_mask_offers_what_pytorchs_does(device):
    assert set(ours.__all__) == set(upstream.__all__)
    mine, theirs = (module.create_block_mask(causal, None, H, S, S, device, 32) for module in (ours, upstream))
    assert mine.to(device).shape == theirs.shape
    assert (mine.sparsity(), str(mine)) == (theirs.sparsity(), str(theirs))
    for name in "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "full_q_indices":
        torch.testing.assert_close(getattr(mine, name), getattr(theirs, name))
    assert mine._adjust(64, 96).shape == (1, H, 64, 96)

    row, offset, tensors = mine[:, :, 2:3], torch.tensor(64, device=device), qkv(device, 32)
    row.seq_lengths = 32, S  # which older versions of PyTorch leave to the caller
    with pytest.raises(zl.CompileError, match="sliced"):
        flex_attention(*tensors, block_mask=row)
    row.mask_mod = lambda b, h, i, j: causal(b, h, i + offset, j)
    check(flex_attention(*tensors, block_mask=row, return_lse=True), tensors, row.mask_mod)


def as_compiled_flex_attention(theirs):
    """PyTorch's own lists, and its function as that is now. Uncompiled FlexAttention ignores the lists."""
    partial = BlockMask.from_kv_blocks(theirs.kv_num_blocks, theirs.kv_indices).to_dense().bool().expand(B, H, -1, -1)
    full = theirs.to_dense().bool() & ~partial

    def mask(b, h, i, j):
        block = b, h, i // theirs.BLOCK_SIZE[0], j // theirs.BLOCK_SIZE[1]
        return full[block] | (partial[block] & theirs.mask_mod(b, h, i, j))

    return mask


def check_forward(out, tensors, mask):
    torch.testing.assert_close(out, dense(*(x.double() for x in tensors), mask)[0].float())


WRITES = {
    "in place": torch.Tensor.copy_,
    "through .data": lambda ids, new: ids.data.copy_(new),
    "to .data": lambda ids, new: setattr(ids, "data", new),
    "through NumPy": lambda ids, new: np.copyto(ids.numpy(), new.numpy()) if ids.is_cpu else ids.copy_(new),
}


@pytest.mark.parametrize("how", ["eager", "printed", "inference", "compiled"])
def test_lists_keep_the_functions_first_state_and_partial_blocks_follow_it(device, how):
    attend = torch.compile(flex_attention, fullgraph=True, backend="aot_eager") if how == "compiled" else flex_attention
    with torch.inference_mode(how == "inference"):
        positions, tensors = torch.arange(S, device=device), [x.detach() for x in qkv(device)]
        ids, reach = positions // 70, 100

        def mask(b, h, i, j):
            return (ids[i] == ids[j]) & (i - j < reach)

        mine, theirs = (module.create_block_mask(mask, None, None, S, S, device, 32) for module in (ours, upstream))

        def check_both():
            for blocks in [mine] if how == "compiled" else [mine, theirs]:
                check_forward(attend(*tensors, block_mask=blocks), tensors, as_compiled_flex_attention(theirs))

        check_both()
        for size, write in zip((20, 100, 45, 9), WRITES.values(), strict=True):
            write(ids, positions // size)
            if how == "printed":
                assert str(mine) == str(theirs)
            check_both()
        ids.copy_(positions // 70)
        reach = 9
        check_both()


def test_a_compiled_call_takes_block_masks_of_any_length_and_numbers():
    torch.compiler.reset()
    attend = torch.compile(flex_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, reach, stance in (150, 40, "default"), (297, 11, "fail_on_recompile"):
        ids, tensors = torch.arange(length) // 60, torch.randn(3, B, H, length, 16).unbind()
        blocks = create_block_mask(lambda b, h, i, j: (ids[i] == ids[j]) & (i - j < reach), B, H, length, length, "cpu")  # noqa: B023
        with torch.compiler.set_stance(stance):
            check_forward(attend(*tensors, block_mask=blocks), tensors, blocks.mask_mod)


def test_block_masks_made_in_a_loop_stay_apart(device):
    masks = [create_block_mask(lambda b, h, i, j: i // w == j // w, B, H, S, S, device, 25) for w in (25, 75)]  # noqa: B023
    tensors = qkv(device)
    check_forward(flex_attention(*tensors, block_mask=masks[0]), tensors, lambda b, h, i, j: i // 25 == j // 25)


@pytest.mark.parametrize(("batch", "heads"), [(None, H), (B, None)])
def test_an_axis_left_out_has_the_blocks_of_its_first_entry(device, batch, heads):
    ends, tensors = torch.tensor([40, 140], device=device), qkv(device)
    arguments = lambda b, h, i, j: j < ends[b] + 9 * h, batch, heads, S, S, device, (32, 48)
    mine, expected = create_block_mask(*arguments), as_compiled_flex_attention(upstream.create_block_mask(*arguments))
    before = flex_attention(*tensors, block_mask=mine)
    check_forward(before, tensors, expected)
    str(mine)
    assert torch.equal(flex_attention(*tensors, block_mask=mine), before)


def test_a_plan_is_kept_while_the_values_are_the_same():
    ids, tensors = (torch.arange(S) // 40).float(), [x.detach() for x in qkv("cpu")]
    ids[7] = torch.nan
    blocks = create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, S, S, "cpu")
    plans = zl.stats()["plans"]
    for _ in range(3):
        flex_attention(*tensors, block_mask=blocks)
        ids += 0
    assert zl.stats()["plans"] - plans == 1


@pytest.mark.filterwarnings("ignore:.*evaluated on the host")
def test_a_function_that_the_host_evaluates_keeps_its_first_lists():
    sizes, tensors = [50], qkv("cpu")
    blocks = create_block_mask(lambda b, h, i, j: np.isin(j, range(sizes[0])), None, None, S, S, "cpu", 32)
    sizes[0] = 100
    check_forward(flex_attention(*tensors, block_mask=blocks), tensors, lambda b, h, i, j: j < 64)


def test_groups_a_shared_batch_and_auxiliary_results(device):
    q, k, v = qkv(device, 70)
    k, v, blocks = k[:1, :2], v[:1, :2, :, :8], create_block_mask(lambda b, h, i, j: j < i, B, None, 70, S, device)
    out, aux = flex_attention(q, k, v, None, blocks, 0.3, True, return_aux=AuxRequest(lse=True, max_scores=True))
    expected = dense(q.double(), k.double(), v.double(), blocks.mask_mod, scale=0.3)
    hidden = torch.ones(70, S, dtype=torch.bool, device=device).triu()
    peaks = (q @ k.repeat_interleave(2, 1).mT * 0.3).masked_fill(hidden, -np.inf).amax(3)
    torch.testing.assert_close((out, *aux), (*(x.float() for x in expected), peaks))
    assert flex_attention(q, q, q, return_aux=AuxRequest())[1] == (None, None)


def test_max_scores_may_be_huge():
    q, peaks = torch.zeros(1, 1, 4, 8), torch.tensor([torch.finfo().min, -1e35, 3, 1e35])
    _, aux = flex_attention(q, q, q, lambda s, b, h, i, j: s + peaks[i], return_aux=AuxRequest(max_scores=True))
    torch.testing.assert_close(aux, (None, peaks[None, None]))


def test_a_function_that_is_no_mask_is_refused_at_once():
    with pytest.raises(zl.CompileError, match="must return a boolean"):
        create_block_mask(lambda b, h, i, j: i - j, None, None, 8, 8)


def blocks_of(mask, batch=None, length=8):
    return {"block_mask": create_block_mask(mask, batch, None, length, 8)}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key": torch.ones(2, 1, 8, 16)}, ValueError, "pass enable_gqa=True"),
        ({"query": torch.ones(2, 8, 16)}, ValueError, r"query must be \[B, H, S, D\]"),
        ({"return_lse": True, "return_aux": AuxRequest()}, ValueError, "not both"),
        (blocks_of(causal, length=9), ValueError, r"has shape \(1, 1, 9, 8\), but the call needs \(2, 2, 8, 8\)"),
        (blocks_of(causal, batch=3), ValueError, r"has shape \(3, 1, 8, 8\)"),
        ({"score_mod": lambda s, b, h, i, j: torch.erfinv(s)}, zl.CompileError, r"(?s)`erfinv`.*torch.erfinv\(s\)"),
        ({"score_mod": lambda s, b, h, i, j: s if i > j else -s}, zl.CompileError, "need a value that is not known"),
    ],
)
def test_bad_calls_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        flex_attention(**dict.fromkeys(("query", "key", "value"), torch.ones(2, 2, 8, 16)) | options)
