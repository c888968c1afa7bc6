"""ZELLIGE_RANDOM_SEED is the first seed, and ZELLIGE_RANDOM_COUNT the number of kernels. The emulator runs a tenth."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
from emulator import on_emulator
from random_kernels import AS_NUMPY, IN_A_KERNEL, Generator

FIRST = int(os.environ.get("ZELLIGE_RANDOM_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("ZELLIGE_RANDOM_COUNT", "30")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_kernel_gives_what_its_source_does_in_numpy(seed, tmp_path):
    generator, path = Generator(seed), Path(tmp_path) / f"random_kernel_{seed}.py"
    path.write_text(source := generator.source())
    plain, kernel = (runpy.run_path(str(path), names)["random_kernel"] for names in (AS_NUMPY, IN_A_KERNEL))
    inputs = generator.inputs()
    for run in (kernel.interpret, kernel):
        for got, expected in zip(run(*inputs), plain(*inputs), strict=True):
            np.testing.assert_array_equal(got, expected, err_msg=source)


@pytest.mark.parametrize("seed", SEEDS[::10])
def test_a_random_kernel_on_the_emulator(seed, tmp_path):
    on_emulator(test_a_random_kernel_gives_what_its_source_does_in_numpy, seed, str(tmp_path))
