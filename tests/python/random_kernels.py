"""The source of random kernels, which also runs as plain NumPy.

The IR's own random programs cannot show faults in what builds the IR: padding, ranks and carried names. All values are
small integers, so the results must be equal.
"""

import random
import types

import numpy as np

import zellige as zl

# An axis is named by what indexes it. `rows` and `depth` may be short, and `:` is pinned.
ARRAYS = {"x": ("rows", ":"), "y": ("rows", "depth"), "w": ("depth", ":"), "u": ("rows",), "t": (":",), "z": ("depth",)}


def _spans(size, tile):
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def _filled(shape, value, dtype):
    return np.full([size.stop - size.start if isinstance(size, slice) else size for size in shape], value, dtype)


def _shifted_in_numpy(array, *keys):
    spans = [(slice(0, size) if span is None else span, by) for size, (span, by) in zip(array.shape, keys, strict=True)]
    return np.pad(array, 40)[tuple(slice(span.start + by + 40, span.stop + by + 40) for span, by in spans)]


IN_A_KERNEL = {
    "zl": zl,
    "indices": lambda span: span.indices,
    "shifted": lambda array, *keys: array[tuple(slice(None) if span is None else span + by for span, by in keys)],
}

AS_NUMPY = {
    "zl": types.SimpleNamespace(
        **{name: getattr(np, name) for name in ("where", "maximum", "floor", "arange", "float32", "int32")},
        kernel=lambda function: function,
        static=int,
        sort=np.sort,
        argsort=lambda x, axis: np.argsort(x, axis, stable=True),
        concatenate=np.concatenate,
        interleave=lambda tiles, axis: np.concatenate(tiles, axis),  # which is all the same to a reduction
        associative_scan=lambda combine, x, axis: combine.accumulate(x, axis),
        reduce=lambda combine, x, axis: combine.reduce(x, axis),
        take_along_axis=np.take_along_axis,
        grid=_spans,
        tiles=_spans,
        full=_filled,
        empty=lambda shape, dtype: np.empty(shape, dtype),
    ),
    "indices": lambda span: np.arange(span.start, span.stop),
    "shifted": _shifted_in_numpy,
}


class Generator:
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.names = {}  # those in scope, with their axes
        self.axes = ["rows", ":"]
        self.counters = []  # the indices of the loops around
        self.lines = []
        self.count = 0

    def inputs(self):
        sizes = {"rows": self.dice.randint(1, 40), "depth": self.dice.randint(0, 30), ":": self.dice.randint(1, 35)}
        data = np.random.default_rng(self.dice.randrange(1000))
        return [data.integers(1, 7, [sizes[axis] for axis in axes]).astype(np.float32) for axes in ARRAYS.values()]

    def source(self):
        self.statements(2, self.dice.randint(2, 6))
        names = ", ".join(ARRAYS)
        return "\n".join([
            "@zl.kernel",
            f"def random_kernel({names}):",
            "    m, k, n = x.shape[0], w.shape[0], zl.static(x.shape[1])",
            "    out, column = zl.empty((m, n), zl.float32), zl.empty((m,), zl.float32)",
            f"    for rows in zl.grid(m, tile={self.tile()}):",
            *self.lines,
            f"        out[rows, :] = {self.everything(('rows', ':'))}",
            f"        column[rows] = {self.value(('rows',), 2)}",
            "    return out, column",
            "",
        ])  # fmt: skip

    def tile(self):
        return self.dice.choice([1, 3, 8, 16, 17])

    def everything(self, axes):
        """A sum that every name in scope counts in."""
        parts = [self.value(axes, 1)]
        for name, own in self.names.items():
            if own == axes[::-1]:
                parts.append(f"{name}.T")
            else:
                parts.append(f"{name}[:, None]" if own == axes[:1] else name)
        return " + ".join(parts)

    def statements(self, indent, count):
        for _ in range(count):
            choice = self.dice.random()
            if choice < 0.4 or not self.names:
                axes = tuple(self.dice.sample(self.axes, self.dice.choice([0, 1, 1, 2, 2])))
                self.count += 1
                self.line(indent, f"v{self.count} = {self.value(axes, 3)}")
                self.names[f"v{self.count}"] = axes
            elif choice < 0.7 or indent > 3:
                name = self.dice.choice(list(self.names))
                self.line(indent, f"{name} = ({name} + {self.value(self.names[name], 3)}) % 7")
            elif choice < 0.85 and "depth" not in self.axes:
                self.axes.append("depth")
                steps = self.dice.choice(["{}", "{}", "reversed({})"]).format(f"zl.tiles(k, tile={self.tile()})")
                self.block(indent, f"for depth in {steps}:")
                self.axes.pop()
            elif choice < 0.88:
                self.counters.append(f"j{indent}")
                self.block(indent, f"for j{indent} in range({self.dice.choice([2, 3, 18, 'k % 4'])}):")
                self.counters.pop()
            elif choice < 0.9:
                self.line(indent, f"left{indent} = {self.value((), 1)}")
                self.block(indent, f"while (left{indent} := left{indent} - 2) > 0:")
            elif choice < 0.93:
                self.block(indent, f"for _ in range({self.value((), 1)}.astype(zl.int32) % 3):")
            else:
                self.block(indent, f"if {self.value((), 2)} > 2:")
                if self.dice.random() < 0.5:
                    self.block(indent, "else:")

    def line(self, indent, text):
        self.lines.append("    " * indent + text)

    def block(self, indent, head):
        outer = dict(self.names)
        self.line(indent, head)
        self.statements(indent + 1, self.dice.randint(0, 2))
        if head.startswith("for") and self.dice.random() < 0.3:
            self.line(indent + 1, f"if {self.value((), 2)} > 4:")
            self.line(indent + 2, self.dice.choice(["break", "continue"]))
        name = self.dice.choice(list(outer))
        self.line(indent + 1, f"{name} = ({name} + {self.value(outer[name], 3)}) % 7")
        self.names = outer

    def shift(self):
        return " + ".join([str(self.dice.randint(-9, 9)), *self.counters[-1:]])

    def leaf(self, axes):
        options = [name for name, own in self.names.items() if own == axes] * 2
        for name, own in ARRAYS.items():
            if own in (axes, axes[::-1]):
                options += [f"{name}[{', '.join(own)}]" + ("" if own == axes else ".T")] * 2
                keys = ["(None, 0)" if axis == ":" else f"({axis}, {self.shift()})" for axis in own]
                options += [f"shifted({name}, {', '.join(keys)})" + ("" if own == axes else ".T")] * 2
        if len(axes) == 1:
            positions = "zl.arange(n)" if axes == (":",) else f"indices({axes[0]})"
            options += [f"({positions} % 5).astype(zl.float32)", f"t[({positions} * 3 + 1) % n]"]
        sizes = "".join(f"{'n' if axis == ':' else axis}, " for axis in axes)
        return self.dice.choice([*options, f"zl.full(({sizes}), 2, zl.float32)" if axes else "u[rows.start]"])

    def operand(self, axes, fuel):
        """Something that broadcasts to these axes."""
        choice = self.dice.random()
        if len(axes) == 2 and choice < 0.4:
            return self.value(axes[1:], fuel) if choice < 0.2 else f"{self.value(axes[:1], fuel)}[:, None]"
        return self.value(() if choice > 0.8 else axes, fuel)

    def value(self, axes, fuel):
        if fuel == 0:
            return self.leaf(axes)
        fuel -= 1
        others = [axis for axis in self.axes if axis not in axes]
        choice = self.dice.random()
        if choice < 0.4 and others and len(axes) < 2:
            return self.reduction(axes, others, fuel)
        if choice < 0.55 and others and axes:
            inner = self.dice.choice(others)
            return f"({self.value((axes[0], inner), fuel)} @ {self.value((inner, *axes[1:]), fuel)} % 7)"
        a = self.value(axes, fuel)
        if choice < 0.62 and axes:
            axis = self.dice.randrange(len(axes))
            return self.dice.choice([
                f"({a}.cumsum(axis={axis}) % 7)", f"({a}.cumsum(axis={axis}) % 7)", f"zl.sort({a}, {axis})",
                f"zl.associative_scan(zl.maximum, {a}, {axis})",
                f"zl.take_along_axis({self.leaf(axes)}, zl.argsort({a}, {axis}), {axis})",
            ])  # fmt: skip
        if choice < 0.68 and len(axes) == 2:
            return f"{self.value(axes[::-1], fuel)}.T"
        b = self.operand(axes, fuel)
        return self.dice.choice([
            f"(({a} + {b} + 1) % 7)", f"({a} * {b} % 7)", f"zl.maximum({a}, {b})", f"(({b} - {a}) % 7)",
            f"zl.where({a} > {b}, 6 - {a}, {b})", f"zl.floor(6 / ({a} + 1) + 0.01)",
        ])  # fmt: skip

    def reduction(self, axes, others, fuel):
        axis = self.dice.randrange(len(axes) + 1)
        whole = (*axes[:axis], self.dice.choice(others), *axes[axis:])
        if not axes and len(others) > 1 and self.dice.random() < 0.3:
            whole, axis = tuple(self.dice.sample(others, 2)), None
        a = self.value(whole, fuel)
        if axis is not None and self.dice.random() < 0.15:
            joined = f"zl.{self.dice.choice(['concatenate', 'interleave'])}([{a}, {self.leaf(whole)}], {axis})"
            return self.dice.choice([f"({joined}.sum(axis={axis}) % 7)", f"zl.reduce(zl.maximum, {joined}, {axis})"])
        return self.dice.choice([
            f"({a}.sum(axis={axis}) % 7)", f"{a}.max(axis={axis})", f"{a}.min(axis={axis})",
            f"zl.floor({a}.mean(axis={axis}) + 0.01234)", f"({a}.argmax(axis={axis}) % 7).astype(zl.float32)",
            f"({a}.argmin(axis={axis}) % 7).astype(zl.float32)",
        ])  # fmt: skip
