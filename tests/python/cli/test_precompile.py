"""`zellige precompile`, and the processes that read its folders. The emulated GPU's test is in C++."""

import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from reference import finish

from zellige import _core
from zellige._cli.command import main

HERE = Path(__file__).parents[1]
OTHER_TARGET = _core.cpu_targets()[-1]  # the host's worst
PLAIN_TARGET = _core.default_cpu_target().partition("_")[0]  # kernels with no narrow product are stored under it
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

# With q = 0 and v[j] = j, a query gives the mean of the positions that it sees.
PRELUDE = """
import os, sys
import numpy as np
import zellige as zl

def attend(mask, size=16, dtype=np.float32, length=70):
    i, j = np.ogrid[:length, :length]
    visible = np.broadcast_to(True if mask is None else mask(0, 0, i, j), (length, length))
    v = np.broadcast_to(i, (1, 1, length, size)).astype(dtype, order="C")
    assert np.allclose(zl.attention(0 * v, v, v, mask)[0, 0, :, 0], (visible * j).sum(1) / visible.sum(1), rtol=1e-3)
"""
SMALL = PRELUDE + "attend(zl.masks.causal())\n"
COUNT = "print(zl.stats()['compiles'])\n"


def precompile(folder, *flags, source=None):
    if source is not None:
        (script := folder.with_suffix(".py")).write_text(source)
        flags = (*flags, "--", str(script))
    return main(["precompile", "-o", str(folder), *flags])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precompile") / "kernels"
    mask = os.umask(0o077)
    try:
        assert precompile(folder, "--target", _core.default_cpu_target(), source=SMALL) == 0
    finally:
        os.umask(mask)
    return folder


@pytest.fixture
def folder(made, tmp_path):
    tmp_path.chmod(0o755)
    return shutil.copytree(made, tmp_path / "kernels")


def doctor(python, **environment):
    return finish(python("from zellige._cli.command import main; exit(main(['doctor']))", **environment))


def test_the_flags_serve_any_length_on_another_target(python, tmp_path):
    flags = ["--head-sizes=16", "--heads=2", "--kv-heads=1", "--masks=window(9)", "--backward", "--max-length=4096"]
    assert precompile(tmp_path / "kernels", "--target", OTHER_TARGET, "--threads=2", *flags) == 0
    source = """
        sys.path.append(os.environ["TESTS"])
        import torch
        from reference import check, random_qkv
        for q_len, kv_len, batch in [(1, 30, 1), (1, 3000, 1), (3, 2000, 2), (13, 13, 5), (27, 99, 2), (300, 300, 1)]:
            q, k, v = random_qkv(q_len, kv_len, batch=batch, heads=2, kv_heads=1)
            check(zl.attention, q, k, v, zl.masks.window(20), q_offset=kv_len - q_len)
            tensors = [torch.tensor(x).transpose(1, 2).contiguous().requires_grad_() for x in (q, k, v)]
            zl.attention(*tensors, zl.masks.window(5), layout="bshd").sum().backward()
            sum(x.sum() for x in zl.attention(*tensors, zl.masks.window(5), layout="bshd", return_lse=True)).backward()
        zl.attention(*random_qkv(9000, heads=2, kv_heads=1), zl.masks.window(1))
    """
    environment = {"ZELLIGE_PRECOMPILED_DIR": "kernels", "ZELLIGE_CPU_TARGET": OTHER_TARGET, "OMP_NUM_THREADS": "2"}
    assert finish(python(PRELUDE + textwrap.dedent(source) + COUNT, TESTS=str(HERE), **environment)) == "0\n"


def test_a_program_is_precompiled_whatever_it_calls(python, tmp_path):
    source = PRELUDE + textwrap.dedent("""
        import jax

        @zl.kernel
        def doubled(x):
            out = zl.empty(x.shape, x.dtype)
            for rows in zl.grid(x.shape[0], tile=64):
                out[rows] = 2 * x[rows]
            return out

        a = np.arange(500 * 70, dtype=np.float32).reshape(500, 70) % 7
        assert (doubled(a[:, 3]) == 2 * a[:, 3]).all()
        assert (zl.matmul(a, a.T) == a @ a.T).all()  # its tiles depend on the number of threads
        cache, one = np.ones((1, 16, 2, 16), np.float32), np.int32([1])
        assert np.allclose(zl.paged_attention(cache[0, :1], cache, one, 0 * one[None], np.int32([0, 1]), one), 1)
        attend(lambda b, h, i, j: i % 48 <= j % 48, length=1500)
        packed = jax.jit(lambda x, ids: zl.attention(x, x, x, segment_ids=ids))
        assert np.allclose(packed(np.ones((1, 1, 70, 16), np.float32), np.zeros((1, 70), np.int32)), 1)
    """)
    (tmp_path / "serve.py").write_text(source + COUNT)
    flags = ["--target", _core.default_cpu_target(), "--threads", "3", "--", sys.executable, str(tmp_path / "serve.py")]
    assert precompile(tmp_path / "kernels", *flags) == 0
    environment = {"ZELLIGE_PRECOMPILED_DIR": "kernels", "ZELLIGE_PRECOMPILED_ONLY": "1", "OMP_NUM_THREADS": "3"}
    serve = "import runpy; runpy.run_path('serve.py')"
    assert finish(python(serve, MKL_DYNAMIC="FALSE", **environment)) == "0\n"


def test_a_short_last_batch_needs_no_other_backward_kernel(python):
    source = """
        import torch
        for batch in (8, 3, 2, 1):
            x = torch.ones(batch, 1, 70, 16, requires_grad=True)
            zl.attention(x, x, x).sum().backward()
            assert torch.allclose(x.grad, x)
            print(zl.stats()["compiles"] + zl.stats()["disk_hits"])
    """
    counts = finish(python(PRELUDE + textwrap.dedent(source), OMP_NUM_THREADS="2")).split()
    assert counts == counts[:1] * 4


def test_a_plain_target_serves_the_cpus_that_extend_it(python, tmp_path):
    source = PRELUDE + "import ml_dtypes\nattend(None, dtype=ml_dtypes.bfloat16, length=71)\n"
    assert precompile(tmp_path / "kernels", "--target", PLAIN_TARGET, source=source) == 0
    for target in _core.cpu_targets():
        if target.startswith(PLAIN_TARGET):
            assert finish(python(source + COUNT, ZELLIGE_PRECOMPILED_DIR="kernels", ZELLIGE_CPU_TARGET=target)) == "0\n"


def test_targets_that_this_machine_lacks_are_compiled_for(tmp_path, capsys):
    if not _core.cuda_status().nvrtc or os.uname().machine != "x86_64":
        pytest.skip("needs NVRTC and x86")
    source = PRELUDE + "attend(None, dtype=np.float16)"
    assert precompile(tmp_path / "kernels", "--target", "avx512", "sm_90", "--hosts", "avx2", source=source) == 0
    listing = capsys.readouterr().out
    assert all(f"1 kernel for {target}" in listing for target in ("avx512", "avx2", "sm_90a (CUDA 1"))
    assert all(b"\x7fELF" in path.read_bytes() for path in (tmp_path / "kernels").iterdir())


@pytest.mark.parametrize("variable", ["ZELLIGE_PRECOMPILED_DIR", "ZELLIGE_CACHE_DIR"])
def test_a_read_only_folder_of_roots_serves_another_user(python, folder, variable):
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.iterdir()]}
    for path in before:
        path.chmod(path.stat().st_mode & ~0o222)
    source = PRELUDE + f"os.geteuid() or os.setuid({NOBODY})\nattend(zl.masks.causal())\n" + COUNT
    assert finish(python(source, **{variable: "kernels"})) == "0\n"
    assert {path: path.stat().st_mtime_ns for path in [folder, *folder.iterdir()]} == before


@as_root
def test_a_strangers_folder_is_trusted_only_by_name(python, folder):
    for path in [folder, *folder.iterdir()]:
        os.chown(path, NOBODY, NOBODY)
    assert finish(python(SMALL + COUNT, ZELLIGE_PRECOMPILED_DIR="kernels")) == "0\n"
    out, warning = python(SMALL + COUNT, ZELLIGE_CACHE_DIR="kernels").communicate()
    assert int(out) > 0
    assert warning.count("name the folder in ZELLIGE_PRECOMPILED_DIR") == 1


def test_the_cache_evicts_nothing_precompiled(python, folder):
    before = set(folder.iterdir())
    source = SMALL + COUNT + "attend(None, size=8)"
    assert finish(python(source, ZELLIGE_CACHE_DIR="kernels", ZELLIGE_CACHE_MB="0.001")) == "0\n"
    assert set(folder.iterdir()) == before


def with_another_build(data):
    contents = data[16:].replace(_core.__version__.encode(), b"0.0.1", 1)
    checksum = 0xCBF29CE484222325
    for byte in contents:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    return b"%016x%s" % (checksum, contents)


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"), "is damaged"),
        (lambda path: path.write_bytes(with_another_build(path.read_bytes())), "was made by another build"),
        (lambda path: path.chmod(0o666), "can be written by anyone"),
        (lambda path: path.parent.chmod(0o777), "is in a folder that anyone can write"),
    ],
    ids=["damaged", "another build", "open entry", "open folder"],
)
def test_a_spoilt_entry_is_not_run_and_the_doctor_says_why(python, folder, spoil, problem):
    for path in folder.iterdir():
        spoil(path)
    source = SMALL + COUNT + "from zellige._cli.command import main; main(['doctor'])"
    compiles, report = finish(python(source, ZELLIGE_PRECOMPILED_DIR="kernels")).split("\n", 1)
    assert int(compiles) > 0
    assert f"NOT USED: each {problem}" in report


def test_precompiling_again_mends_a_folder(python, folder):
    for path in folder.iterdir():
        path.write_bytes(b"")
    assert precompile(folder, "--target", _core.default_cpu_target(), source=SMALL) == 0
    assert finish(python(SMALL + COUNT, ZELLIGE_PRECOMPILED_DIR="kernels")) == "0\n"


def test_a_run_that_adds_nothing_says_so(folder, capsys):
    assert precompile(folder, "--target", _core.default_cpu_target(), "--", "true") == 0
    assert "Nothing was added" in capsys.readouterr().out


def test_a_folder_with_two_names_is_listed_once(folder, capsys, monkeypatch):
    monkeypatch.setenv("ZELLIGE_PRECOMPILED_DIR", f"{folder}/")
    monkeypatch.setenv("ZELLIGE_CACHE_DIR", str(folder))
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.count(f"kernels for {PLAIN_TARGET}") == 1


def test_a_compile_can_be_made_an_error(python, folder):
    environment = {"ZELLIGE_PRECOMPILED_DIR": "kernels", "ZELLIGE_PRECOMPILED_ONLY": "1"}
    out, error = python(SMALL + COUNT + "attend(None, size=8)", **environment).communicate()
    assert out == "0\n"
    assert f"CompileError: [attention] is not precompiled for {_core.default_cpu_target()}" in error
    report = doctor(python, **environment)
    assert all(words in report for words in (f"kernels for {PLAIN_TARGET}", "forbidden", "passed"))
    assert "missing, empty or unreadable" in doctor(python, ZELLIGE_PRECOMPILED_DIR="absent")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--", "true"], "called no kernel"),
        (["--", "false"], "ended with status 1"),
        (["--", "absent-program"], "absent-program"),
        (["--masks", "i <"], "not a Python expression"),
        (["--head-sizes", "600"], "512"),
    ],
)
def test_a_run_that_gives_nothing_fails(flags, message, tmp_path, capfd):
    assert precompile(tmp_path / "kernels", "--target", "baseline", *flags) == 1
    errors = capfd.readouterr().err
    assert message in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize("target", ["avx3", "sm_60", "sm_90 avx2"])
def test_an_unknown_target_is_refused(target, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        precompile(tmp_path / "kernels", "--target", target)
    assert not (tmp_path / "kernels").exists()
