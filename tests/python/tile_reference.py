"""What the tests of the tile language share."""

import inspect

import numpy as np
import pytest

import zellige as zl


def data(*shape, seed=0, mean=5.0, dtype=np.float32):
    """Far from zero mean, so that padding which leaks shows."""
    return (np.random.default_rng([seed, *shape]).normal(size=shape) + mean).astype(dtype)


def small_integers(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def check(kernel, arguments, expected, tolerance=2e-5, **options):
    """Compiled and interpreted, to within `tolerance` of the largest expected value."""
    for run in (kernel, kernel.interpret):
        results = run(*arguments, **options)
        pairs = zip(results, expected, strict=True) if isinstance(expected, tuple) else [(results, expected)]
        for result, wanted in pairs:
            wanted = np.asarray(wanted, np.float64)
            assert result.shape == wanted.shape
            bound = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(result.astype(np.float64), wanted, rtol=0, atol=bound)


def refused(message, *arguments):
    """Decorates a function that must be refused as a kernel, on the line that ends in `# here`."""

    def decorate(function):
        lines, first = inspect.getsourcelines(function)
        (number,) = (first + i for i, line in enumerate(lines) if line.rstrip().endswith("# here"))
        with pytest.raises(zl.CompileError, match=f"(?s)^.{function.__name__}. .*{message}.*, line {number}\n"):
            zl.kernel(function)(*(arguments or [data(10, 6)]))

    return decorate


def compiles(call):
    before = zl.stats()
    call()
    after = zl.stats()
    return sum(after[count] - before[count] for count in ("compiles", "disk_hits"))
