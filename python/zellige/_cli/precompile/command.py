"""The command's flags, the processes that it starts, and the report on a folder."""

import argparse
import collections
import json
import os
import platform
import re
import stat
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from zellige import _core
from zellige._cli import flags

# Each target, and those of the other CPUs that its kernels are to serve.
_FAMILIES: dict[str, tuple[str, ...]] = (
    {"avx512": ("avx512_vnni", "avx512_bf16"), "avx2": (), "baseline": ()}
    if platform.machine() == "x86_64"
    else {"neon": ("neon_bf16",), "baseline": ("neon", "neon_bf16")}
)
_CPU_TARGETS = tuple(dict.fromkeys(name for head, others in _FAMILIES.items() for name in (head, *others)))
_ATTENTION_FLAGS = ("dtypes", "head_sizes", "heads", "kv_heads", "masks", "backward", "max_length")


class _Entry(NamedTuple):
    folder: str
    target: str  # a GPU's is followed by the version of CUDA
    problem: str  # why it is not used


def _target(text: str) -> str:
    found = re.fullmatch(r"sm_([7-9][0-9]|[1-9][0-9]{2})a?", text)
    if found:  # as the runtime will name that GPU
        return "sm_90a" if found[1] == "90" else f"sm_{found[1]}"
    if text not in _CPU_TARGETS:
        raise argparse.ArgumentTypeError(f"must be {', '.join(_CPU_TARGETS)} or a GPU from sm_70 on, but is {text}")
    return text


def add_options(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, flags.at_least(1)
    add("--target", nargs="+", type=_target, required=True, help=f"{', '.join(_CPU_TARGETS)}, sm_80, sm_90a, ...")
    add("-o", "--output", metavar="FOLDER", help="default: ZELLIGE_PRECOMPILED_DIR, or else the disk cache's folder")
    add("--threads", type=count, help="that the target's CPU will run on (default: as many as here)")
    hosts = tuple(_FAMILIES)[:2]
    add("--hosts", nargs="+", choices=_CPU_TARGETS, default=hosts, help=f"a GPU's CPUs (default: {' '.join(hosts)})")
    add("program", nargs=argparse.REMAINDER, metavar="-- PROGRAM ...", help="precompile every kernel that it calls")
    add = parser.add_argument_group(
        "attention, at every length", "The default, where there is no program."
    ).add_argument
    add("--dtypes", nargs="+", choices=flags.DTYPES, help="default: float32, or bfloat16 for a GPU")
    add("--head-sizes", nargs="+", type=flags.head_size, metavar="D[/DV]", help="default: 64 128")
    add("--heads", type=count, help="default: 8")
    add("--kv-heads", type=count, help="default: as many")
    add("--masks", nargs="+", metavar="EXPR", help='as `zellige mask` takes them (default: None "causal()")')
    add("--backward", action="store_true", help="the backward pass too")
    add("--max-length", type=count, help="default: 16384")


def _make_folder(chosen: str | None) -> Path:
    name = chosen or os.environ.get("ZELLIGE_PRECOMPILED_DIR") or os.fsdecode(_core.cache_directory())
    if not name:
        raise ValueError("[precompile] there is no cache folder; name one with -o")
    folder = Path(name).absolute()
    for each in reversed([folder, *folder.parents]):
        if each.is_file():
            raise ValueError(f"[precompile] {each} is a file, but must be a folder")
        if not each.is_dir():
            each.mkdir(exist_ok=True)
            each.chmod(0o755)  # whatever the umask, since another user is to read it
    if folder.stat().st_mode & stat.S_IWOTH:
        raise ValueError(f"[precompile] anyone can write to {folder}, so its kernels would not be trusted")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"[precompile] cannot write to {folder}")
    return folder


def _programs(options: argparse.Namespace, is_gpu: bool) -> list[list[str]]:
    given = options.program[options.program[:1] == ["--"] :]
    programs = [[sys.executable, *given] if given[0].endswith(".py") else given] if given else []
    chosen = {name: getattr(options, name) for name in _ATTENTION_FLAGS if getattr(options, name)}
    if chosen or not given:
        chosen.setdefault("dtypes", [flags.default_dtype(is_gpu)])
        programs.insert(0, [sys.executable, "-P", "-m", "zellige._cli.precompile.attention", json.dumps(chosen)])
    return programs


def _entries(folder: Path | None = None) -> list[_Entry]:
    """Of the folders that this process reads, or of the one given."""
    entries = _core.precompiled_entries(os.fsencode(folder or ""))
    return [_Entry(os.fsdecode(path), target, problem) for path, target, problem in entries]


def _names_for(target: str) -> set[str]:
    """A CPU's kernel is stored under the plainest target that gives the same code."""
    return {target} if target.startswith("sm_") else {target, target.partition("_")[0]}


def _count(folder: Path, targets: set[str]) -> int:
    return sum(entry.target.partition(" ")[0] in targets for entry in _entries(folder))


def _describe(entries: Sequence[_Entry]) -> list[str]:
    lines = []
    for folder in dict.fromkeys(entry.folder for entry in entries):
        lines.append(folder)
        counts = collections.Counter((entry.target, entry.problem) for entry in entries if entry.folder == folder)
        for (target, problem), count in sorted(counts.items()):
            kernels = f"{count} kernel{'s' * (count > 1)}"
            lines.append(f"  {kernels} NOT USED: each {problem}" if problem else f"  {kernels} for {target}")
    return lines


def report() -> list[str]:
    """For `zellige doctor`."""
    entries, named = _entries(), os.environ.get("ZELLIGE_PRECOMPILED_DIR")
    lines = _describe(entries)
    if named and all(entry.folder != named for entry in entries):
        lines += [named, "  is missing, empty or unreadable"]
    targets = {entry.target for entry in entries if entry.target}
    if targets and targets.isdisjoint(_names_for(_core.default_cpu_target())):
        lines.append(f"  none is for this CPU, which uses {_core.default_cpu_target()}")
    return lines or ["none"]


def _rehearse(options: argparse.Namespace, targets: Sequence[str], environment: dict[str, str]) -> None:
    """The first target decides the schedules."""
    environment = environment | {"ZELLIGE_REHEARSAL": " ".join([str(options.threads or 0), *targets])}
    for program in _programs(options, targets[0].startswith("sm_")):
        if status := subprocess.run(program, env=environment, check=False).returncode:
            folder = environment["ZELLIGE_PRECOMPILED_DIR"]
            raise RuntimeError(
                f"[precompile] the run for {targets[0]} ended with status {status}; {folder} is incomplete"
            )


def run(options: argparse.Namespace) -> int:
    if any(target.startswith("sm_") for target in options.target) and not (cuda := _core.cuda_status()).nvrtc:
        raise ValueError(cuda.problems[-1])
    folder = _make_folder(options.output)
    environment = os.environ | {"ZELLIGE_PRECOMPILED_DIR": str(folder), "ZELLIGE_PRECOMPILED_ONLY": "0"}
    if folder.resolve() == Path(os.fsdecode(_core.cache_directory())).resolve():
        environment["ZELLIGE_CACHE_MB"] = "0"  # or it would hold each kernel twice
    for target in dict.fromkeys(options.target):
        family = _FAMILIES.get(target, ())
        names = _names_for(target) | set(family)
        before = _count(folder, names)
        _rehearse(options, [target, *(options.hosts if target.startswith("sm_") else family)], environment)
        for other in family:
            if other.endswith("_bf16") and _count(folder, {other}):  # some kernels have a schedule of their own there
                _rehearse(options, [other], environment)
        if not (after := _count(folder, names)):
            raise RuntimeError("[precompile] the program called no kernel of this build of zellige")
        if after == before:
            print(f"Nothing was added for {target}: the folder had every kernel, or the program called none.")
    print(*_describe(_entries(folder)), sep="\n")
    if not folder.stat().st_mode & stat.S_IXOTH:
        print(f"Other users cannot read it until you run: chmod a+rx {folder}")
    return 0
