import importlib.util
import itertools
import json
import math
import os
import sys
import types

import PIL.Image
import pytest
import torch

import zellige as zl
from zellige._cli.bench import cells, measure, peers, problem, summary, timing
from zellige._cli.command import main

ONE = ["--lengths", "100", "--head-sizes", "16", "--dtypes", "float32", "--groupings", "equal", "--masks", "causal"]


def sweep(tmp_path, *flags, status=0):
    path = tmp_path / "sweep.json"
    assert main(["bench", "--sweep", "--tokens=200", "--heads=4", "--rounds=1", f"--json={path}", *flags]) == status
    return json.loads(path.read_text())


def fake_flash_attention():
    def dense(q, k, v, causal, window_size=(10**9, 0)):
        distance = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
        mask = (distance >= 0) & (distance <= window_size[0]) if causal else None
        inputs = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True).transpose(1, 2), None

    def packed(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
        pieces = zip(*(x[None].split(cu_seqlens_q.diff().tolist(), 1) for x in (q, k, v)), strict=True)
        return torch.cat([dense(*piece, causal)[0][0] for piece in pieces])

    return types.SimpleNamespace(flash_attn_func=dense, flash_attn_varlen_func=packed)


def test_each_peer_computes_each_mask(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", fake_flash_attention())
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    flags = ["--lengths", "100", "decode", "--head-sizes", "24/16", "--dtypes", "float32", "--groupings", "grouped"]
    picture = tmp_path / "sweep.png"
    document = sweep(
        tmp_path, *flags, "--plot", str(picture), "--peers", "numpy", "sdpa", "sdpa-math", "flash3", "flash4"
    )
    assert len(document["cells"]) == document["planned_cells"] == 15
    for cell in document["cells"]:
        results = cell["results"]
        assert "flash_attn" in results.pop("flash4")["skipped"]
        if cell["direction"] == "backward":
            assert "only forward" in results.pop("numpy")["skipped"]
        if cell["mask"] == "modulo":
            assert "no mask" in results.pop("flash3")["skipped"]
        assert all(result["correct"] and 0 < result["error"] < 1e-5 for result in results.values()), cell
        ours = results.pop("zellige")["ms"]
        assert cell["speed_up"] == pytest.approx(min(result["ms"] for result in results.values()) / ours)
    assert document["machine"]["versions"]["zellige"] == zl.__version__
    assert "flash4, 15 cells" in capsys.readouterr().out
    assert PIL.Image.open(picture).width > 1000


@pytest.mark.parametrize(("mask", "dtype"), [("window", "float32"), ("documents", "bfloat16")])
def test_jax_is_a_peer(tmp_path, mask, dtype):
    for cell in sweep(tmp_path, *ONE, "--masks", mask, "--dtypes", dtype, "--head-sizes=24/16", "--peers=jax")["cells"]:
        assert cell["best_peer"] == "jax", cell


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_an_inference_engine_is_a_peer_with_no_usage_reports(tmp_path, engine):
    if not importlib.util.find_spec(engine):  # importing it here would start its reports
        pytest.skip(f"{engine} is not installed")
    flags = ["--lengths", "37", "decode", "--groupings=grouped", "--masks", "full", "causal", "window"]
    for cell in sweep(tmp_path, *ONE, *flags, "--peers", engine)["cells"]:
        result = cell["results"][engine]
        assert result["correct"] if cell["direction"] == "forward" else "only forward" in result["skipped"], cell
    assert os.environ["ORT_DISABLE_TELEMETRY"] if engine == "onnxruntime" else sys.modules["openvino_telemetry"] is None


def test_random_lengths_follow_their_seed_and_cover_the_range(tmp_path):
    drawn = cells.random_lengths(7, seed=1)
    assert drawn == cells.random_lengths(7, seed=1) != cells.random_lengths(7, seed=2)
    assert all(16 << octave <= int(length) <= 32 << octave for octave, length in enumerate(drawn))
    document = sweep(tmp_path, *ONE, "--random-lengths=2", "--seed=1", "--passes=forward", "--peers")
    assert [cell["length"] for cell in document["cells"]] == ["100", *cells.random_lengths(2, seed=1)]


@pytest.mark.parametrize("spoiled", range(3))
def test_a_wrong_gradient_fails_the_sweep(tmp_path, monkeypatch, capsys, spoiled):
    attention = zl.attention

    def wrong(*arguments, **options):
        x = arguments[spoiled]
        same_but_for_its_gradient = x + 1e-3 * (x - x.detach())
        return attention(*arguments[:spoiled], same_but_for_its_gradient, *arguments[spoiled + 1 :], **options)

    monkeypatch.setattr(zl, "attention", wrong)
    forward, backward = sweep(tmp_path, *ONE, "--peers", "sdpa", status=1)["cells"]
    assert forward["results"]["zellige"]["correct"]
    assert backward["speed_up"] is None
    assert "WRONG" in capsys.readouterr().out


def test_a_gradient_that_is_exactly_zero_is_not_called_wrong(tmp_path):
    (cell,) = sweep(tmp_path, *ONE, "--lengths=3", "--masks=window", "--passes=backward", "--peers")["cells"]
    assert 0 < cell["results"]["zellige"]["error"] < 1e-5


def test_a_peer_that_is_wrong_or_too_large_is_not_the_best(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, k, v, **_: v * math.nan)
    monkeypatch.setattr(peers, "_free_bytes", lambda device: 1000)
    (cell,) = sweep(tmp_path, *ONE, "--passes", "forward", "--peers", "sdpa", "sdpa-math")["cells"]
    assert (cell["results"]["sdpa"]["correct"], cell["results"]["sdpa"]["error"], cell["best_peer"]) == (
        False,
        None,
        None,
    )
    assert "GiB" in cell["results"]["sdpa-math"]["skipped"]


def test_an_interrupted_sweep_keeps_its_cells(tmp_path, monkeypatch):
    attention = zl.attention

    def interrupt_backward(q, *arguments, **options):
        if q.requires_grad:
            assert len(json.loads((tmp_path / "sweep.json").read_text())["cells"]) == 1
            raise KeyboardInterrupt
        return attention(q, *arguments, **options)

    monkeypatch.setattr(zl, "attention", interrupt_backward)
    document = sweep(tmp_path, *ONE, "--peers", "sdpa", status=130)
    assert (len(document["cells"]), document["planned_cells"]) == (1, 2)
    assert document["summary"]["geometric_means"]["causal"] == pytest.approx(document["cells"][0]["speed_up"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("narrowed", [{}, {"length": ["8192"]}, {"mask": ["window"], "dtype": ["float16"]}])
def test_the_quick_cells_cover_every_value(device, narrowed):
    axes = {**cells.default_axes(device), **narrowed}
    chosen = cells.quick_cells(axes, device)
    assert len(chosen) <= 16
    assert all({getattr(cell, axis) for cell in chosen} == set(values) for axis, values in axes.items())


def test_a_stall_in_the_first_round_does_not_leave_calls_cold():
    contender, stalls = timing.Contender(list), [7]
    contender.time = lambda ready: stalls.pop() if stalls else (1 + contender.burst * 0.1) / contender.burst
    first, *others = timing.race({"zellige": contender}, 5, in_sweep=True)["zellige"]
    assert first == 7
    assert max(others) < 0.2


@pytest.mark.parametrize(("in_sweep", "rounds_of_peer"), [(True, 1), (False, 4)])
def test_only_a_sweep_runs_bursts_and_spares_a_slow_peer(in_sweep, rounds_of_peer):
    ours, peer = timing.Contender(list), timing.Contender(list)
    ours.time, peer.time = (lambda ready: 0.5), (lambda ready: 100)
    times = timing.race({"zellige": ours, "peer": peer}, 4, in_sweep=in_sweep)
    assert (len(times["zellige"]), len(times["peer"]), ours.burst) == (4, rounds_of_peer, 10 if in_sweep else 1)


def test_the_summary_gives_means_over_the_best_peer_and_over_each():
    def row(mask, direction, **speed_ups):
        best = min(speed_ups, key=speed_ups.get)
        cell = vars(cells.Cell("float32", "8192", "128", "equal", mask, direction))
        results = {"zellige": {"correct": True}}
        return cell | {"results": results, "speed_ups": speed_ups, "best_peer": best, "speed_up": speed_ups[best]}

    rows = [
        row("window", "forward", sdpa=32, flex=18),
        row("modulo", "forward", sdpa=0.5),
        row("full", "backward", sdpa=4),
    ]
    totals = summary.summarise(rows)
    assert totals["geometric_means"] == pytest.approx({"full": 4, "causal": None, "sparse": 3})
    assert totals["worst_cells"][0]["mask"] == "modulo"
    by_mask = {"window": 32, "modulo": 0.5, "full": 4}
    assert totals["by_peer"]["sdpa"] == pytest.approx({"all": 4, "worst": 0.5, "forward": 4, "backward": 4, **by_mask})
    assert totals["by_peer"]["flex"]["backward"] is None


@pytest.mark.parametrize("direction", ["forward", "both"])
def test_one_case_checks_every_row(direction):
    case = problem.Problem(cells.Shape("cpu", "float32", 2, 4, 2, 40, 40, 16, 8), "j <= i + h + b", direction)
    results = case.zellige().check()
    assert case.error(results) < 1e-5
    for row in range(40):
        spoiled = results[0].clone()
        spoiled[-1, -1, row] += 0.1
        assert case.error([spoiled, *results[1:]]) > 1e-3


def test_a_schedule_is_switched_on_for_its_own_calls_alone(monkeypatch):
    seen, attention = [], zl.attention

    def watched(*arguments, **options):
        seen.append(os.environ.get("ZELLIGE_GPU_SCHEDULE"))
        return attention(*arguments, **options)

    monkeypatch.setattr(zl, "attention", watched)
    cell = cells.Cell("float32", "100", "16", "equal", "causal", "forward")
    row = measure.measure(cell, cells.Scale("cpu", 200, 4), ["zellige+wide"], 2, in_sweep=True)
    assert [value for value, _ in itertools.groupby(seen)] == [None, "wide"] * 3
    assert row["results"]["zellige+wide"]["correct"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quick"], "--quick needs --sweep"),
        (["--sweep", "--length", "128"], "--length is for one case"),
        (["--sweep", "--lengths", "decode", "--passes", "backward"], "leave no cell"),
        (["--sweep", "--lengths", "100000"], "at most 32768"),
        (["--sweep", "--json", "absent/sweep.json"], "cannot write"),
        (["--sweep", "--json", "."], "cannot write"),
        (["--sweep", "--plot", "sweep.doc"], "must end in"),
    ],
)
def test_bad_flags_are_refused_before_any_timing(flags, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("module", "remedy"), [("matplotlib", "zellige[plot]"), ("torch", "pip install torch")])
def test_a_missing_package_is_named_before_any_timing(module, remedy, capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["bench", "--sweep", "--plot", str(tmp_path / "sweep.png")]) == 1
    assert remedy in capsys.readouterr().err
