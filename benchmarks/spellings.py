"""The natural spelling of a kernel beside the best contorted one, which spares the compiler every shuffle."""

import functools
import statistics

import numpy as np

import zellige as zl
from zellige._cli.bench.timing import milliseconds, speed_up, time_calls


@zl.kernel
def rope_by_steps(x, cos, sin, *, block):
    out = zl.empty(x.shape, x.dtype)
    for r in zl.grid(len(x), tile=block):
        a, b, c, s = x[r, 0::2], x[r, 1::2], cos[r, :], sin[r, :]
        out[r, 0::2] = a * c - b * s
        out[r, 1::2] = a * s + b * c
    return out


@zl.kernel
def rope_by_interleave(x, cos, sin, *, block):
    out = zl.empty(x.shape, x.dtype)
    for r in zl.grid(len(x), tile=block):
        tile, c, s = x[r, :], cos[r, :], sin[r, :]
        a, b = tile[:, 0::2], tile[:, 1::2]
        out[r, :] = zl.interleave([a * c - b * s, a * s + b * c])
    return out


@zl.kernel
def rope_by_halves(x, cos, sin, *, block):
    """The same arithmetic on other pairs, so its caller must reorder the columns."""
    out, half = zl.empty(x.shape, x.dtype), zl.static(cos.shape[1])
    for r in zl.grid(len(x), tile=block):
        a, b, c, s = x[r, :half], x[r, half:], cos[r, :], sin[r, :]
        out[r, :half] = a * c - b * s
        out[r, half:] = a * s + b * c
    return out


@zl.kernel
def rope_by_neighbours(x, cos, sin, *, block):
    """Of flat arrays, with each entry of the tables twice, and the sines' signs in place."""
    out = zl.empty(x.shape, x.dtype)
    for r in zl.grid(len(x), tile=128 * block):
        out[r] = x[r] * cos[r] + zl.where(zl.arange(128 * block) % 2 == 0, x[r + 1], x[r - 1]) * sin[r]
    return out


def int8_scaled_first(x, w, scale, n, k):
    return x[k] @ (w[k, n].astype(zl.float32) * scale[n])


def int8_scaled_last(x, w, scale, n, k):
    return (x[k] @ w[k, n].astype(zl.float32)) * scale[n]


def int8_by_sums(x, w, scale, n, k):
    return (x[k][:, None] * w[k, n].astype(zl.float32)).sum(axis=0) * scale[n]


def int4_by_index(x, w, scale, n, k):
    at = k.indices[:, None]
    nibbles = (w[k.indices // 2, n] >> at % 2 * 4) & 15
    return (x[k] @ (nibbles.astype(zl.float32) - 8)) * scale[n]


def int4_by_interleave(x, w, scale, n, k):
    start = k.start // 2
    packed = w[start : start + k.capacity // 2, n]
    nibbles = zl.interleave([packed & 15, packed >> 4], axis=0)
    return (x[k] @ (nibbles.astype(zl.float32) - 8)) * scale[n]


def int4_by_sums(x, w, scale, n, k):
    """Its caller must part the even elements of x from the odd ones."""
    packed = w[k, n].astype(zl.int32)
    low, high = (packed & 15).astype(zl.float32) - 8, (packed >> 4).astype(zl.float32) - 8
    return (x[0, k][:, None] * low + x[1, k][:, None] * high).sum(axis=0) * scale[n]


@zl.kernel
def linear(x, w, scale, *, step, block):
    """`block` is the shape of a tile of `w`."""
    out, packing = zl.empty(len(scale)), zl.static(x.shape[-1] // len(w))
    for n in zl.grid(len(scale), tile=block[1]):
        total = zl.zeros(n)
        for k in zl.tiles(x.shape[-1], tile=block[0] * packing):
            total += step(x, w, scale, n, k)
        out[n] = total
    return out


def fastest(kernel, arguments, expected, blocks, **options):
    """The call with the best of these blocks, each of which is checked."""
    calls = [functools.partial(kernel, *arguments, block=block, **options) for block in blocks]
    for call in calls:
        np.testing.assert_allclose(call(), expected, rtol=0, atol=1e-4 * abs(expected).max())
    return min(calls, key=lambda call: min(milliseconds(call) for _ in range(5)))


def compared(work, natural, contorted, rounds):
    times = time_calls(natural | contorted, rounds)
    best = min(contorted, key=lambda name: statistics.median(times[name]))
    for name in natural:
        yield {
            "Work": work,
            "Spelling": name,
            "ms": f"{statistics.median(times[name]):.3f}",
            "Best contorted": best,
            "Its ms": f"{statistics.median(times[best]):.3f}",
            "Time over it": f"{speed_up(times[best], times[name]):.2f}x",
        }


def rope_rows(tokens, options):
    random = np.random.default_rng(0)
    x, angles = random.normal(3, 1, (tokens, 128)).astype(np.float32), random.uniform(0, 6, (tokens, 64))
    cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
    expected = (x.astype(float).view(complex) * np.exp(1j * angles)).view(float)
    halves = np.r_[0:128:2, 1:128:2]
    flat = x.ravel(), cos.repeat(2), np.stack([-sin, sin], axis=-1).ravel()
    best = functools.partial(fastest, blocks=[16] if options.smoke else [4, 16, 64])
    natural = {
        "x[r, 0::2]": best(rope_by_steps, (x, cos, sin), expected),
        "interleave": best(rope_by_interleave, (x, cos, sin), expected),
    }
    contorted = {
        "halves": best(rope_by_halves, (np.ascontiguousarray(x[:, halves]), cos, sin), expected[:, halves]),
        "neighbours": best(rope_by_neighbours, flat, expected.ravel()),
    }
    return compared(f"RoPE, {tokens} x 128", natural, contorted, options.rounds)


def weight_rows(size, order, options):
    """With the order "F", the weights of each output are adjacent, as in PyTorch."""
    random = np.random.default_rng(0)
    x, scale = random.normal(1, 1, (2, size)).astype(np.float32)
    layout = {"C": "[in, out]", "F": "[out, in]"}[order]

    def best(step, x, w, expected):
        blocks = {"C": [(16, 1024), (16, 4096), (64, 256)], "F": [(512, 16), (len(w), 4), (len(w), 16)]}[order]
        arguments = x, np.asarray(w, order=order), scale
        return fastest(linear, arguments, expected, [(32, 32)] if options.smoke else blocks, step=step)

    w = random.integers(-128, 128, (size, size), np.int8)
    expected = x.astype(float) @ w * scale
    last = {"(x @ w) * scale": best(int8_scaled_last, x, w, expected)}
    first = {"x @ (w * scale)": best(int8_scaled_first, x, w, expected)}
    sums = {"sums": best(int8_by_sums, x, w, expected)}
    yield from compared(f"int8, {layout}", last, sums, options.rounds)
    yield from compared(f"int8, {layout}", first, sums | last, options.rounds)

    w = random.integers(0, 16, (size, size), np.uint8)
    expected, packed = x.astype(float) @ (w - 8.0) * scale, w[0::2] | w[1::2] << 4
    natural = {
        "k // 2": best(int4_by_index, x, packed, expected),
        "interleave": best(int4_by_interleave, x, packed, expected),
    }
    contorted = {"sums": best(int4_by_sums, x.reshape(-1, 2).T.copy(), packed, expected)}
    yield from compared(f"int4, {layout}", natural, contorted, options.rounds)


def rows(options):
    """Interleaved RoPE, and one row times 4096 x 4096 weights. Each spelling has the best of three tile sizes."""
    yield from rope_rows(64 if options.smoke else 4096, options)
    for order in "FC":
        yield from weight_rows(64 if options.smoke else 4096, order, options)
