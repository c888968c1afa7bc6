"""State that a kernel reads through a library's code is never stale."""

import array
import collections
import contextvars
import os
import sys
import types

import numpy as np
import pytest
import torch
from tile_reference import compiles

import zellige as zl


def set_to_two(tensor):
    tensor.data.fill_(2)  # which PyTorch's own version counter misses


def cases(monkeypatch, path):
    """Each reads 1, and 2 after the change."""
    model = torch.nn.Sequential(torch.nn.LayerNorm(1000, eps=1.0))
    settings, under = collections.UserDict(gain=1.0), {"gain": 1.0}
    chain, proxy, numbers = collections.ChainMap({}, under), types.MappingProxyType(under), array.array("d", [1])
    variable, get = contextvars.ContextVar("gain", default=1.0), under.get
    monkeypatch.setenv("GAIN", "1")
    monkeypatch.setattr(sys, "gain", 1, raising=False)
    path.write_text("1")
    return {
        "a module's attribute": (lambda: model[0].eps, lambda: setattr(model[0], "eps", 2.0)),
        "a replaced module": (lambda: model[0].eps, lambda: model.__setitem__(0, torch.nn.LayerNorm(2, eps=2.0))),
        "a parameter": (lambda: model[0].weight[7].item(), lambda: set_to_two(model[0].weight)),
        "a parameter as an operand": (lambda: model[0].weight[7], lambda: set_to_two(model[0].weight)),
        "a mean of parameters": (lambda: next(model.parameters()).mean().item(), lambda: set_to_two(model[0].weight)),
        "a UserDict": (lambda: settings["gain"], lambda: settings.update(gain=2.0)),
        "a ChainMap": (lambda: chain["gain"], lambda: under.update(gain=2.0)),
        "a proxy": (lambda: proxy["gain"], lambda: under.update(gain=2.0)),
        "a bound method": (lambda: get("gain"), lambda: under.update(gain=2.0)),
        "an array": (lambda: numbers[0], lambda: numbers.insert(0, 2)),
        "os.environ": (lambda: int(os.environ["GAIN"]), lambda: monkeypatch.setenv("GAIN", "2")),
        "os.getenv": (lambda: int(os.getenv("GAIN")), lambda: monkeypatch.setenv("GAIN", "2")),
        "a library's global": (lambda: sys.gain, lambda: monkeypatch.setattr(sys, "gain", 2)),
        "unseen: a ContextVar": (variable.get, lambda: variable.set(2.0)),
        "unseen: a file": (lambda: int(path.read_text()), lambda: path.write_text("2")),
    }


@pytest.mark.parametrize("number", range(15))
def test_state_that_a_kernel_reads_is_followed(number, monkeypatch, tmp_path):
    name, (read, change) = list(cases(monkeypatch, tmp_path / "gain").items())[number]

    @zl.kernel
    def scale(x):
        out = zl.empty(x.shape)
        for r in zl.grid(len(x), tile=4):
            out[r] = x[r] * read()
        return out

    x = np.ones(3, np.float32)
    assert scale(x)[0] == 1
    assert compiles(lambda: scale(x)) == 0
    is_traced_again = scale._specialize((x,), {})[0] is not scale._specialize((x,), {})[0]
    assert is_traced_again == name.startswith("unseen"), name
    change()
    assert scale(x)[0] == 2, name


def test_a_compiled_graph_follows_such_state_or_refuses_it(monkeypatch, tmp_path):
    def compiled(name):
        read, change = cases(monkeypatch, tmp_path / "gain")[name]

        @zl.kernel
        def scale(x):
            for r in zl.grid(len(x), tile=4):
                x[r] *= read()

        return torch.compile(lambda x: (scale(x), x)[1], backend="eager", fullgraph=True), change

    graph, change = compiled("a module's attribute")
    assert graph(torch.ones(3))[0] == 1
    change()
    assert graph(torch.ones(3))[0] == 2
    with pytest.raises(Exception, match="state that cannot be watched"):
        compiled("unseen: a file")[0](torch.ones(3))


def test_to_works_without_pytorch(python):
    program = python("""
        import sys, numpy as np, zellige as zl
        @zl.kernel
        def cast(x):
            out = zl.empty(x.shape)
            for r in zl.grid(len(x)):
                out[r] = x[r].to(zl.float32)
            return out
        print(cast(np.ones(3, np.float16)).sum(), "torch" in sys.modules)
    """)
    assert program.communicate() == ("3.0 False\n", "")
