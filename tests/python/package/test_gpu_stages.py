"""Each stage of the GPU back end does its job, as ZELLIGE_DUMP shows it."""

import difflib
import re

import ml_dtypes
import numpy as np
import pytest

import zellige as zl


@zl.kernel
def both_ways(x, y, shift, down, across):
    """Shaped like attention's backward pass, which needs every stage."""
    for rows in zl.grid(x.shape[0], tile=128, warpgroups=2):
        own = x[rows, :]
        total = zl.zeros((rows, 64), zl.float32)
        for part in zl.tiles(y.shape[0], tile=64):
            other = y[part, :]
            shifts = shift[part]
            weights = (own @ other.T - shifts[None, :]).astype(x.dtype)
            total += weights @ other
            zl.atomic_add(across[part, :], weights.T @ own)
        down[:, rows] = total.T


@pytest.fixture(scope="module")
def changes(tmp_path_factory):
    """By target and stage, the lines that it removed and added."""
    folder = tmp_path_factory.mktemp("stages")
    x = np.ones((256, 64), ml_dtypes.bfloat16)
    wide = [np.ones(shape, np.float32) for shape in (256, (64, 256), (256, 64))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZELLIGE_DUMP", str(folder))
        for target in "sm_90a", "sm_80":
            both_ways.source(x, x, *wide, target=target)
    found, before = {}, []
    for path in sorted(folder.iterdir(), key=lambda path: int(path.name.split("-")[1])):
        after = [line.strip() for line in path.read_text("utf-8").splitlines()]
        if path.suffix == ".txt":
            lines = list(difflib.unified_diff(before, after, lineterm="", n=0))[2:]
            found[tuple(path.name.split(".")[1:3])] = "\n".join(line for line in lines if line[0] != "@")
        before = after
    return found


@pytest.mark.parametrize(
    ("target", "stage", "change"),
    [
        ("sm_90a", "fold_transposed_stores", r"^\+store .* \{row_axis=1, col_axis=0\}"),
        ("sm_80", "sink_to_uses", r"^\+.* = dot .*\n\+.*\[1x64\] = load"),
        ("sm_90a", "place_releases", r"^\+release "),
        ("sm_90a", "assign_rings", r"^\+producer \{\n\+fill "),
        ("sm_90a", "alternate", r"^-allocate (s\d+): 16384 bytes.*\n\+allocate \1: 32768 bytes"),
        ("sm_90a", "place_waits", r"^\+await all dots"),
        ("sm_90a", "join_stages", r"^\+ring \d: .* with ring \d"),
        ("sm_80", "place_copy_waits", r"^\+await all copies"),
        ("sm_90a", "allocate_shared", r"^\+ring \d: .* bytes at [1-9]"),
        ("sm_80", "place_barriers", r"^\+barrier"),
        ("sm_90a", "share_barriers", r"^-warpgroup barrier"),
    ],
)
def test_a_stage_makes_its_change(changes, target, stage, change):
    assert re.search(change, changes[target, stage], re.MULTILINE)
