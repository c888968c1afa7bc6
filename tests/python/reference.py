"""Attention in float64 NumPy, which shares nothing with zellige, and what else the tests have in common."""

import ml_dtypes
import numpy as np
import torch

import zellige as zl

bfloat16 = ml_dtypes.bfloat16
DTYPES = [np.float32, bfloat16, np.float16]
TOLERANCES = {"float32": 2e-5, "bfloat16": 1.2e-2, "float16": 1.5e-3}


def dense(q, k, v, mask=None, *, score=None, scale=None, soft_cap=None, sinks=None, segment_ids=None, q_offset=0,
          kv_lens=None):  # fmt: skip
    """(out, lse) for [B, H, S, D] arrays. The mask and the score are called on NumPy arrays of positions."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    b, h, i, j = np.ix_(*(np.arange(size) for size in (*q.shape[:3], k.shape[2])))
    i = i + np.reshape(q_offset, (-1, 1, 1, 1))
    visible = np.ones((*q.shape[:3], k.shape[2]), bool)
    if mask is not None:
        visible &= mask(b, h, i, j) if callable(mask) else mask
    if segment_ids is not None:
        q_ids, kv_ids = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        visible &= q_ids[..., None, :, None] == kv_ids[..., None, None, :]
    if kv_lens is not None:
        present = j < np.reshape(kv_lens, (-1, 1, 1, 1))
        visible &= present
        k, v = (np.where(present.swapaxes(2, 3), x, 0) for x in (k, v))

    s = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    if soft_cap is not None:
        s = soft_cap * np.tanh(s / soft_cap)
    if score is not None:
        s = score(s, b, h, i, j)
    s = np.where(visible, s, -np.inf)
    sink = -np.inf if sinks is None else np.asarray(sinks, np.float64)[:, None, None]
    top = np.maximum(s.max(axis=3, keepdims=True, initial=-np.inf), sink)
    top = np.where(top == -np.inf, 0, top)
    weights = np.exp(s - top)
    total = weights.sum(axis=3, keepdims=True) + np.exp(sink - top)
    with np.errstate(divide="ignore"):
        return weights @ v / np.where(total == 0, 1, total), (top + np.log(total))[..., 0]


def random_qkv(q_len, kv_len=None, *, batch=1, heads=1, kv_heads=None, size=16, v_size=None, dtype=np.float32, seed=0):
    """The values' mean is far from zero, so that padding counted by mistake shows."""
    random = np.random.default_rng(seed)
    kv = (batch, kv_heads or heads, q_len if kv_len is None else kv_len)
    shapes = (batch, heads, q_len, size), (*kv, size), (*kv, v_size or size)
    return tuple(
        random.normal(mean, 1, shape).astype(dtype) for mean, shape in zip((0.3, -0.2, 2), shapes, strict=True)
    )


def ramp(q_len, kv_len, batch=1):
    """With q = 0 and v[j] = j, each output is the mean of the visible keys' positions."""
    q, k, v = random_qkv(q_len, kv_len, batch=batch)
    v[:] = np.arange(kv_len)[:, None]
    return np.zeros_like(q), k, v


def assert_close(out, expected):
    assert out.shape == expected.shape
    bound = TOLERANCES[out.dtype.name] * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(out.astype(np.float64), expected, rtol=0, atol=bound, equal_nan=False)


def check(attention, q, k, v, mask=None, *, expected_mask=None, **options):
    """Compares the output and lse with float64's. `expected_mask` is the mask in a form that NumPy can evaluate."""
    out, lse = attention(q, k, v, mask, return_lse=True, **options)
    expected, expected_lse = dense(q, k, v, mask if expected_mask is None else expected_mask, **options)
    assert (out.dtype.type, lse.dtype) == (q.dtype.type, np.float32)
    assert_close(out, expected)
    np.testing.assert_allclose(lse, expected_lse, rtol=1e-5, atol=1e-4, equal_nan=False)
    assert not out[np.isneginf(expected_lse)].any()
    return out


def to_tensor(array, device):
    """A copy, with the same strides where PyTorch allows them."""
    if isinstance(array, tuple):
        return tuple(to_tensor(x, device) for x in array)
    if not isinstance(array, np.ndarray):
        return array
    values = torch.tensor(array.astype(np.float32 if array.dtype == bfloat16 else array.dtype.type, order="C"))
    dtype = getattr(torch, array.dtype.name)
    if min(array.strides, default=0) <= 0:
        return values.to(device, dtype)
    strides = [stride // array.itemsize for stride in array.strides]
    return torch.empty_strided(array.shape, strides, dtype=dtype, device=device).copy_(values)


def to_numpy(tensor):
    return tensor.float().cpu().numpy().astype(str(tensor.dtype).removeprefix("torch."))


def attention_on(device, *args, **options):
    if device == "numpy":
        return zl.attention(*args, **options)
    result = zl.attention(*to_tensor(args, device), **{name: to_tensor(x, device) for name, x in options.items()})
    tensors = result if isinstance(result, tuple) else (result,)
    assert all(tensor.device.type == device for tensor in tensors)
    return tuple(map(to_numpy, result)) if isinstance(result, tuple) else to_numpy(result)


def compiles():
    return zl.stats()["compiles"]


def finish(process):
    """What a process that must succeed prints."""
    try:
        out, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out
