"""Runs clang-tidy on C++ files, several to a translation unit, since most of its time goes on the standard headers.

Files that fail together are tried again in halves, so only a file's own findings are ever reported.
Usage: python scripts/tidy.py BUILD_FOLDER FILE...
"""

import collections
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MOST_TOGETHER = 16
ANONYMOUS = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.DOTALL | re.MULTILINE)
DECLARED = re.compile(
    r"^(?!using |template |//)\w[^(={\n]*?(\w+)(?:\(| =| \{| final| : |\{)|^using (\w+) =", re.MULTILINE
)


def is_test(path):
    return path.name.endswith("_test.cpp")


def own_names(path):
    """Roughly, those that the file declares for itself. A test's get a namespace, and so never clash."""
    text = "" if is_test(path) else "".join(ANONYMOUS.findall(path.read_text("utf-8")))
    return {name for match in DECLARED.findall(text) for name in match if name} | set(
        re.findall(r"\b(k[A-Z]\w*) =", text)
    )


def batches(paths, flags_of):
    """Each has files of one folder with the same flags, whose own names differ."""
    groups = collections.defaultdict(list)
    for path in paths:
        group, names = groups[path.parent, flags_of.get(path)], own_names(path)
        fitting = (each for each in group if len(each[0]) < MOST_TOGETHER and not each[1] & names)
        if path not in flags_of or (batch := next(fitting, None)) is None:
            group.append(batch := ([], set()))
        batch[0].append(path)
        batch[1].update(names)
    return sorted((files for group in groups.values() for files, _ in group), key=len, reverse=True)


def tidy(*arguments):
    return subprocess.run(["clang-tidy", "--quiet", *arguments], capture_output=True, text=True)


def findings(paths, build, flags_of):
    if len(paths) == 1:
        result = tidy("-p", build, paths[0])
        return result.stdout + result.stderr if result.returncode else ""
    with tempfile.NamedTemporaryFile("w", suffix=".cpp", encoding="utf-8") as joined:
        for path in paths:
            text = path.read_text("utf-8")
            joined.write(text.replace("\nnamespace {\n", f"\nnamespace in_{path.stem} {{\n") if is_test(path) else text)
        joined.flush()
        flags = (*flags_of[paths[0]], "-iquote", paths[0].parent)
        if tidy("--config-file=.clang-tidy", joined.name, "--", *flags).returncode == 0:
            return ""
    print(f"Splitting {len(paths)} files of {paths[0].parent}", flush=True)
    return findings(paths[::2], build, flags_of) + findings(paths[1::2], build, flags_of)


def main(build, *files):
    flags_of = {}
    for entry in json.loads(Path(build, "compile_commands.json").read_text("utf-8")):
        words = shlex.split(entry["command"])
        flags_of[Path(entry["file"])] = tuple(words[1 : words.index("-o")])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        work = batches([Path(file).resolve() for file in files], flags_of)
        report = "".join(pool.map(lambda paths: findings(paths, build, flags_of), work))
    if report:
        sys.exit(report)
    print(f"{len(files)} files are clean.")


if __name__ == "__main__":
    main(*sys.argv[1:])
