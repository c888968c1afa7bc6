"""Attention on a GPU, beside cuDNN and FlexAttention."""

import tempfile

import torch
import torch._functorch.config
from latency import first_calls, in_new_process
from tables import five_masks, milliseconds, require_correct, table, verdict

from zellige import _bench

DOCUMENT_LENGTHS = [700, 2300, 150, 1200, 3000, 842]
# A hand-written Hopper kernel on an H200, for the masks in order, and cuDNN with no mask in the same run.
HAND_WRITTEN_MS = {"forward": [1.56, 0.77, 0.23, 0.26, 1.69], "backward": [4.69, 2.53, 0.81, 0.88, 5.18]}
CUDNN_MS = {"forward": 1.61, "backward": 4.65}
SORTED_OVER_FLEX = 3  # the modulo mask, forward, with the moves that sort its tokens


def compare(options, passes, as_flex=False):
    peers = ["cudnn"] if options.no_flex else ["cudnn", "flex"]
    rows, slowness = [], None
    masks = five_masks(1024, DOCUMENT_LENGTHS, "cuda")
    for (name, (mask, torch_mask)), reference in zip(masks.items(), HAND_WRITTEN_MS[passes], strict=True):
        case = _bench.Case(
            mask, batch=2, heads=16, length=8192, head_size=128, dtype="bfloat16", device="cuda", passes=passes
        )
        results = _bench.measure(
            case, peers, options.rounds, torch_mask=torch_mask, flex_mode=options.flex_mode, as_flex=as_flex
        )
        require_correct(name, results)
        ours, cudnn = results["zellige"], results["cudnn"]
        # cuDNN's time with no mask carries the hand-written kernel's times over to this GPU.
        slowness = slowness or (1 if cudnn.skipped else cudnn.median * 1e3 / CUDNN_MS[passes])
        target = 1.1 * reference * slowness
        if passes == "forward" and "%" in name and "flex" in results and not results["flex"].skipped:
            target = min(target, results["flex"].median * 1e3 / SORTED_OVER_FLEX)
        times = [milliseconds(results[who], 3) for who in ("zellige", *peers)]
        rows.append([name, *times, f"{ours.gflops / 1e3:.0f}", f"{target:.3f}", verdict(ours.median * 1e3 <= target)])
    names = [{"cudnn": "cuDNN, ms", "flex": "FlexAttention, ms"}[peer] for peer in peers]
    table([f"Mask, {passes}", "zellige, ms", *names, "zellige, TFLOP/s", "Target, ms", ""], rows)


def main(options):
    if not torch.cuda.is_available():
        print("\n### GPU\n\nNot measured: this machine has none.")
        return
    print(f"\n### {torch.cuda.get_device_name()}\n\nbfloat16, batch 2, 16 heads of 8192 tokens, head size 128.")
    compare(options, "forward")
    # Or a compiled FlexAttention refuses to run its backward pass twice on one graph.
    with torch._functorch.config.patch(donated_buffer=False):
        compare(options, "backward")

    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (in_new_process(cache, first_calls, "cuda")[0] * 1e3 for _ in range(2))
    table(
        ["Work", "Target", "Measured", ""],
        [
            ["first call, empty cache", "1500 ms", f"{cold:.0f} ms", verdict(cold <= 1500)],
            ["first call, from the disk cache", "30 ms", f"{warm:.0f} ms", verdict(warm <= 30)],
        ],
    )
