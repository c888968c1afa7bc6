"""What the include paths of the build cannot enforce."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def includes_in(folder):
    sources = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp")]
    assert sources
    return {name for path in sources for name in re.findall(r'#include "(.*)"', path.read_text("utf-8"))}


@pytest.mark.parametrize("folder", ["src/kernels", "python/bindings", "include"])
def test_no_relative_path_leads_to_a_private_header(folder):
    assert not [name for name in includes_in(folder) if ".." in name]


def test_masks_know_nothing_of_attention():
    names = includes_in("src/kernels/masks")
    assert {name.partition("/")[0] for name in names} == {"masks", "zellige"}
    assert "zellige/attention.h" not in names
