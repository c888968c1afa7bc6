"""Maths on float64 tiles, on every back end. Masks and score functions share its formulas."""

import itertools

import numpy as np
from emulator import on_emulator
from tile_reference import check

import zellige as zl

UNARY = ("sin", "cos", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "tanh")
SPECIAL = [0.0, -0.0, 1, -1, 2, -3, 0.5, 0.1, -2.5, 1000, 1e-12, -1e12, np.inf, -np.inf, np.nan]
EXTREME = [(5e-324, 2), (1e-310, 1e-311), (1e300, 7e290), (709.7, 1), (-745, 1), (1e22, 0.1), (1e308, 3e300), (3, 33)]


def results(module, x, y):
    return [*(getattr(module, name)(x) for name in UNARY), x**y, x // y, x % y, np.fmod(x, y)]


@zl.kernel
def maths(x, y):
    out = zl.empty((len(UNARY) + 4, len(x)), x.dtype)
    for part in zl.grid(len(x), tile=32):
        for n, value in enumerate(results(zl, x[part], y[part])):
            out[n, part] = value
    return out


def check_maths(run=maths):
    random = np.random.default_rng(0)
    others = random.standard_normal((300, 2)) * 10.0 ** random.uniform(-2, 2, (300, 2))
    x, y = np.array([*itertools.product(SPECIAL, SPECIAL), *EXTREME, *others]).T.copy()
    with np.errstate(all="ignore"):
        expected = np.array(results(np, x, y))
    expected[:2, abs(x) >= 2.0**128] = np.nan  # beyond the reach of sin and cos
    found = run(x, y)
    np.testing.assert_allclose(found[:-3], expected[:-3], rtol=1e-15, atol=5e-324)
    np.testing.assert_array_equal(found[-3:], expected[-3:])


def test_float64_maths_is_numpys():
    check_maths()
    check_maths(maths.interpret)
    on_emulator(check_maths)


def run_signs():
    @zl.kernel
    def signs(x, turns):
        out = zl.empty((3, len(x)), x.dtype)
        for r in zl.grid(len(x), tile=8):
            a, b = x[r], zl.full(r, -np.nan, x.dtype)
            for _ in range(turns):
                a, b = b, a
            out[0, r], out[1, r], out[2, r] = np.copysign(2, a), np.copysign(2, b), np.signbit(np.copysign(a, b))
        return out

    for dtype in np.float32, np.float64:
        x = np.array([np.nan, -np.nan, 0.0, -0.0, -np.inf, 3], dtype)
        check(signs, (x, 3), [[-2] * 6, np.copysign(2, x), np.signbit(x)], 0)


def test_a_nan_has_a_sign():
    run_signs()


def test_it_has_one_on_the_emulator_too():
    on_emulator(run_signs)
