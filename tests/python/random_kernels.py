"""The source of random kernels, which also runs as plain NumPy.

The IR's own random programs cannot show faults in what builds the IR: padding, ranks and carried names. All values are
small integers, so the results must be equal.
"""

import itertools
import random
import types

import numpy as np

import zellige as zl

# An axis is named by what indexes it. `batch`, `rows` and `depth` may be short, and `:` is pinned.
ARRAYS = {
    "x": ("rows", ":"), "y": ("rows", "depth"), "w": ("depth", ":"), "u": ("rows",), "t": (":",), "z": ("depth",),
    "p": ("batch",), "q": ("batch", "rows", ":"), "r": ("batch", "depth", ":"), "s": ("rows", "batch", "depth"),
    "g": ("batch", "rows", "depth", ":"),
}  # fmt: skip


def _spans(size, tile):
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def _grid(*sizes, tile):
    return itertools.product(*map(_spans, sizes, tile)) if len(sizes) > 1 else _spans(*sizes, tile)


def arranged(text, own, axes):
    """The tile along `own`, so that it broadcasts to `axes`."""
    order = [own.index(axis) for axis in axes if axis in own]
    if order != sorted(order):
        text += ".T" if len(order) == 2 else f".transpose({order})"
    wanted = axes[min(map(axes.index, own), default=len(axes)) :]
    return text if len(wanted) == len(own) else f"{text}[{', '.join(':' if x in own else 'None' for x in wanted)}]"


def _filled(shape, value, dtype):
    return np.full([size.stop - size.start if isinstance(size, slice) else size for size in shape], value, dtype)


def _shifted_in_numpy(array, *keys):
    spans = [(slice(0, size) if span is None else span, by) for size, (span, by) in zip(array.shape, keys, strict=True)]
    return np.pad(array, [(max(-by, 0), max(by, 0)) for _, by in spans])[
        tuple(slice(span.start + max(by, 0), span.stop + max(by, 0)) for span, by in spans)
    ]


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
        grid=_grid,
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
        self.rank = 4 if seed % 3 == 2 else 2  # the most axes of a tile
        self.axes = ["batch", "rows", ":"] if self.rank > 2 else ["rows", ":"]
        self.counters = []  # the indices of the loops around
        self.lines = []
        self.count = 0

    def inputs(self):
        sizes = {"rows": self.dice.randint(1, 40), "depth": self.dice.randint(0, 30), ":": self.dice.randint(1, 35)}
        sizes["batch"] = self.dice.randint(1, 8) if self.rank > 2 else 1
        if self.rank > 2:
            sizes = {axis: size if size < 13 else size // 3 for axis, size in sizes.items()}
        data = np.random.default_rng(self.dice.randrange(1000))
        return [data.integers(1, 7, [sizes[axis] for axis in axes]).astype(np.float32) for axes in ARRAYS.values()]

    def source(self):
        self.statements(2, self.dice.randint(2, 6))
        names = ", ".join(ARRAYS)
        is_batched = self.rank > 2
        batch, size, tiles = (
            ("batch, ", "len(p), ", f"({self.tile()}, {self.tile()})") if is_batched else ("", "", self.tile())
        )
        outer = ("batch", "rows")[not is_batched :]
        return "\n".join([
            "@zl.kernel",
            f"def random_kernel({names}):",
            "    m, k, n = x.shape[0], w.shape[0], zl.static(x.shape[1])",
            f"    out, column = zl.empty(({size}m, n), zl.float32), zl.empty(({size}m,), zl.float32)",
            f"    for {batch}rows in zl.grid({size}m, tile={tiles}):",
            *self.lines,
            f"        out[{batch}rows, :] = {self.everything((*outer, ':'))}",
            f"        column[{batch}rows] = {self.value(outer, 2)}",
            "    return out, column",
            "",
        ])  # fmt: skip

    def tile(self):
        return self.dice.choice([1, 3, 8, 16, 17] if self.rank == 2 else [1, 2, 3, 5, 8])

    def everything(self, axes):
        """A sum that every name in scope counts in."""
        return " + ".join([self.value(axes, 1), *(arranged(name, own, axes) for name, own in self.names.items())])

    def statements(self, indent, count):
        for _ in range(count):
            choice = self.dice.random()
            if choice < 0.4 or not self.names:
                axes = tuple(
                    self.dice.sample(self.axes, self.dice.choice([0, 1, 1, 2, min(self.rank, len(self.axes))]))
                )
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
            if set(own) == set(axes):
                options += [arranged(f"{name}[{', '.join(own)}]", own, axes)] * 2
                keys = ["(None, 0)" if axis == ":" else f"({axis}, {self.shift()})" for axis in own]
                options += [arranged(f"shifted({name}, {', '.join(keys)})", own, axes)] * 2
        if len(axes) > 1 and self.rank > 2:
            outer, inner = axes[:1], axes[1:]
            options += [f"(({arranged(self.leaf(outer), outer, axes)} + {self.leaf(inner)}) % 7)"] * 2
        if len(axes) == 1:
            positions = "zl.arange(n)" if axes == (":",) else f"indices({axes[0]})"
            options += [f"({positions} % 5).astype(zl.float32)", f"t[({positions} * 3 + 1) % n]"]
        sizes = "".join(f"{'n' if axis == ':' else axis}, " for axis in axes)
        return self.dice.choice([*options, f"zl.full(({sizes}), 2, zl.float32)" if axes else "u[rows.start]"])

    def operand(self, axes, fuel):
        """Something that broadcasts to these axes."""
        choice = self.dice.random()
        if len(axes) > 1 and choice < 0.4:
            own = tuple(self.dice.sample(axes, self.dice.randrange(1, len(axes))))
            return arranged(self.value(own, fuel), own, axes)
        return self.value(() if choice > 0.8 else axes, fuel)

    def value(self, axes, fuel):
        if fuel == 0:
            return self.leaf(axes)
        fuel -= 1
        others = [axis for axis in self.axes if axis not in axes]
        choice = self.dice.random()
        if choice < 0.4 and others and len(axes) < self.rank:
            return self.reduction(axes, others, fuel)
        if choice < 0.55 and others and axes:
            inner = self.dice.choice(others)
            left = (*axes[: max(len(axes) - 1, 1)], inner)
            right = (*axes[self.dice.randrange(len(axes) - 1) : -2], inner, axes[-1]) if len(axes) > 1 else (inner,)
            return f"({self.value(left, fuel)} @ {self.value(right, fuel)} % 7)"
        a = self.value(axes, fuel)
        if choice < 0.62 and axes:
            axis = self.dice.randrange(len(axes))
            return self.dice.choice([
                f"({a}.cumsum(axis={axis}) % 7)", f"({a}.cumsum(axis={axis}) % 7)", f"zl.sort({a}, {axis})",
                f"zl.associative_scan(zl.maximum, {a}, {axis})",
                f"zl.take_along_axis({self.leaf(axes)}, zl.argsort({a}, {axis}), {axis})",
            ])  # fmt: skip
        if choice < 0.68 and len(axes) > 1:
            own = tuple(self.dice.sample(axes, len(axes)))
            return arranged(self.value(own, fuel), own, axes)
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
