"""The listings in docs/compiler are what the compiler dumps for those pages' own Python.

A comment above each listing says where it comes from:

    <!-- dump: NAME -->                                  a whole file; NAME#2 is the second of that name
    <!-- dump: NAME from `PATTERN` to `PATTERN` -->      from the first line that matches to the next that does
    <!-- dump: NAME from `PATTERN` for N lines -->
    <!-- diff: NAME NAME -->

ZELLIGE_UPDATE_DOCS=1 rewrites the listings. Read the text around them afterwards.
"""

import difflib
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "docs" / "compiler"
PAGES = [FOLDER / "README.md", *sorted(FOLDER.glob("[0-9]*.md"))]
LISTING = re.compile(r"^(<!-- (dump|diff): ([^\n]*) -->\n```\w+\n).*?^```", re.DOTALL | re.MULTILINE)

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the chapters show code for AVX2")


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    """Runs the pages as one program, and gives a function from a file's name to its lines."""
    folder = tmp_path_factory.mktemp("chapters")
    text = "".join(page.read_text("utf-8") for page in PAGES)
    (folder / "chapters.py").write_text("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", text)), "utf-8")
    variables = {"ZELLIGE_DUMP": str(folder / "dump"), "ZELLIGE_CACHE_DIR": str(folder / "cache")}
    subprocess.run([sys.executable, folder / "chapters.py"], env=os.environ | variables, check=True)

    def lines(name):
        name, _, number = name.partition("#")
        return sorted((folder / "dump").glob(f"*-{name}"))[int(number or 1) - 1].read_text("utf-8").splitlines()

    return lines


def excerpt(dumped, source):
    name, first, last, count = re.fullmatch(r"(\S+)(?: from `(.*?)` (?:to `(.*)`|for (\d+) lines))?", source).groups()
    lines = dumped(name)
    if first is None:
        return lines
    lines = lines[next(n for n, line in enumerate(lines) if re.search(first, line)) :]
    lines = lines[: int(count or 1 + next(n for n, line in enumerate(lines) if re.search(last, line)))]
    indent = min(len(line) - len(line.lstrip()) for line in lines)
    text = "\n".join(line[indent:] for line in lines)
    if name.endswith(".ll"):  # each version of LLVM numbers its values differently
        numbers = {}
        text = re.sub(r"%\d+", lambda value: f"%{numbers.setdefault(value[0], len(numbers))}", text)
    return text.splitlines()


def difference(dumped, source):
    changes = list(difflib.unified_diff(*map(dumped, source.split()), lineterm="", n=1))[3:]
    assert changes, f"{source} are the same"
    return [" ..." if line.startswith("@@") else line for line in changes]


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_a_chapters_listings_are_real(page, dumped):
    def listing(match):
        lines = (excerpt if match[2] == "dump" else difference)(dumped, match[3])
        return match[1] + "\n".join([*lines, "```"])

    text = page.read_text("utf-8")
    true, listings = LISTING.subn(listing, text)
    assert listings == len(re.findall(r"(?m)^```(?!python)\w", text)) > 0
    if os.environ.get("ZELLIGE_UPDATE_DOCS"):
        page.write_text(true, "utf-8")
    else:
        assert text == true, "run this test with ZELLIGE_UPDATE_DOCS=1"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_chapters_links_and_files_exist(page):
    text = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    for target in re.findall(r"\]\(([^)#]+)", text):
        assert (FOLDER / target).exists()
    for path in re.findall(r"`((?:src|python|tests)/[^`]*)`", text):
        assert (FOLDER.parents[1] / path).exists()
