"""Every other element of a row, which a CPU moves by whole vectors."""

import numpy as np
import pytest
from tile_reference import small_integers

import zellige as zl


@zl.kernel
def copy_evens_to_odds(x, out, *, tile):
    for r, c in zl.grid(len(x), x.shape[1] // 2, tile=(3, tile)):
        out.at[:, 1::2][r, c] = x.at[:, ::2][r, c - 1]


@zl.kernel
def swap_in_pairs(x):
    out = zl.empty(x.shape, x.dtype)
    for r in zl.grid(len(x), tile=3):
        out[r, ::2], out[r, 1::2] = x[r, 1::2], x[r, ::2]
    return out


@zl.kernel
def take_every_third(x):
    out = zl.empty((len(x), zl.cdiv(x.shape[1], 3)), x.dtype)
    for r, c in zl.grid(out.shape, tile=(3, 32)):
        out[r, c] = x.at[:, ::3][r, c]
    return out


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("tile", [16, 50])
def test_a_stride_of_two_touches_only_its_own_elements(dtype, tile):
    x = small_integers(5, 141, dtype=dtype)
    out, expected = np.full_like(x, 9), np.full_like(x, 9)
    copy_evens_to_odds(x, out, tile=tile)
    expected[:, 1::2] = np.pad(x[:, ::2], [(0, 0), (1, 0)])[:, :70]
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(take_every_third(x), x[:, ::3])
    np.testing.assert_array_equal(swap_in_pairs(x[:, 1:]), x[:, 1:].reshape(5, 70, 2)[..., ::-1].reshape(5, 140))
