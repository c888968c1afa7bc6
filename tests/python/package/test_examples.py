"""The examples, the benchmarks and every Python example in the documentation run."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from reference import finish

from zellige._cli.command import _parser

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run(script, *arguments):
    pipe = subprocess.PIPE
    return finish(subprocess.Popen([sys.executable, ROOT / script, *arguments], stdout=pipe, stderr=pipe, text=True))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_python_runs(page, python):
    finish(python("\n".join(blocks(page, "python"))))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_and_commands_exist(page):
    for target in re.findall(
        r"\]\((?!http)([^)#\s]+)[^)]*\)", re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
    ):
        assert (page.parent / target).exists()
    for line in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["zellige"]:
            _parser().parse_args(words[1:])
        assert all(
            (ROOT / word).exists() for word in words if word.startswith(("scripts/", "examples/", "benchmarks/"))
        )


def test_the_demo_needs_no_framework(python, tmp_path):
    source = f"""
        import runpy, sys
        sys.modules["torch"] = sys.modules["jax"] = None
        sys.argv = ["demo.py", "pictures", "--length", "300"]
        runpy.run_path({str(ROOT / "examples/demo.py")!r}, run_name="__main__")
    """
    assert finish(python(source)).count("GFLOP/s") == 2
    assert sorted(path.name for path in (tmp_path / "pictures").iterdir()) == ["modulo.png", "window.png"]


def test_gpt2_generates_the_stock_models_tokens():
    lines = run("examples/gpt2.py", "--tokens", "24").splitlines()
    texts = [lines[n - 1] for n, line in enumerate(lines) if "the same 24 tokens as the stock model" in line]
    assert len(set(texts)) == 2  # so the window does hide something


@pytest.mark.parametrize(("dtype", "verdict"), [("float32", "greedy tokens are equal"), ("bfloat16", "distance")])
def test_an_accelerated_model_passes_its_check(dtype, verdict):
    options = ["--dtype", dtype, "--tokens", "32", "--train-tokens", "8", "--rounds", "1"]
    printed = run("examples/accelerate_model.py", "distilbert/distilgpt2", *options)
    assert verdict in printed
    assert printed.count(" ms: ") == 3


def test_serving_from_pages_generates_the_stock_models_tokens():
    printed = run("examples/serve.py", "--tokens", "4", "--running", "5")
    assert printed.count("tokens per second") == 2
    assert "All 36 tokens are the same" in printed


def test_a_sequence_parallel_block_has_one_devices_loss_in_both_frameworks():
    assert run("examples/tensor_parallel.py", "--devices", "2", "--steps", "3").count("All 3 losses agree") == 2


# The sections for all cores run the same code as those for one.
@pytest.mark.parametrize(
    "section",
    [
        *(
            "one-core",
            "training",
            "models",
            "frameworks",
            "lengths",
            "linear",
            "paged",
            "drop-ins",
            "language",
            "latency",
            "jax",
        ),
        *("spellings", "flex", "devices", "scaling", "sparse", "planning", "whole-models", "varlen", "recurrent"),
    ],
)
def test_a_benchmark_runs_at_a_small_size(section):
    assert run("benchmarks/run.py", "--smoke", section).count("\n| ") > 4
