"""ZELLIGE_RANDOM_SEED is the first seed, and ZELLIGE_RANDOM_COUNT the number of kernels."""

import os
import runpy

import numpy as np
import pytest
from random_kernels import AS_NUMPY, IN_A_KERNEL, Generator

FIRST = int(os.environ.get("ZELLIGE_RANDOM_SEED", "0"))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("ZELLIGE_RANDOM_COUNT", "30"))))
def test_a_random_kernel_gives_what_its_source_does_in_numpy(seed, tmp_path):
    generator, path = Generator(seed), tmp_path / "random_kernel.py"
    path.write_text(source := generator.source())
    plain, kernel = (runpy.run_path(str(path), names)["random_kernel"] for names in (AS_NUMPY, IN_A_KERNEL))
    inputs = generator.inputs()
    for run in (kernel.interpret, kernel):
        for got, expected in zip(run(*inputs), plain(*inputs), strict=True):
            np.testing.assert_array_equal(got, expected, err_msg=source)
