"""Each refusal says what is wrong, and names the user's line."""

import traceback
import types

import numpy as np
import pytest
from tile_reference import data, refused

import zellige as zl

# ruff: noqa: B007, B018, RET503 (these kernels are faulty on purpose)

COUNT = 0


def test_each_call_checks_the_furthest_constant_index():
    @zl.kernel
    def ends(x):
        for _ in zl.grid(1):
            x[0] = x[1] + x[-6] + x[4] + x[2]

    ends(np.ones(6))
    with pytest.raises(zl.CompileError, match="index -6 is outside axis 0 of `x`, which has size 5"):
        ends(np.ones(5))


def test_python_state_cannot_follow_a_traced_body():
    @refused("the loop on line .* changes the list `parts`")
    def appends(x):
        for _ in zl.grid(1):
            parts = []
            for rows in zl.tiles(10):  # here
                parts.append(x[rows, :])

    @refused("the `if` on line .* changes the dict `state`")
    def sets_an_entry(x):
        for _ in zl.grid(1):
            state = {"total": 0}
            if x[0, 0] > 0:  # here
                state["total"] += 1

    @refused("changes the attribute `state.total`")
    def sets_an_attribute(x):
        for _ in zl.grid(1):
            state = types.SimpleNamespace(total=0.0)
            for rows in zl.tiles(10):  # here
                state.total = state.total + x[rows, :].sum()

    @refused("changes the outer name `total`")
    def sets_a_nonlocal(x):
        for _ in zl.grid(1):
            total = 0

            def add():
                nonlocal total
                total += 1

            for rows in zl.tiles(10):  # here
                add()

    @refused("the grid on line .* changes the global `COUNT`")
    def sets_a_global(x):
        global COUNT
        for _ in zl.grid(4):  # here
            COUNT += 1

    @refused("changes the random generator `random`")
    def draws(x):
        random = np.random.default_rng(0)
        for i in zl.grid(4, tile=None):  # here
            x[i, 0] = random.random()

    @refused("changes the iterator `scales`")
    def advances(x):
        scales = iter([1, 2, 3])
        for _ in zl.grid(4):  # here
            next(scales)


def test_a_name_that_was_not_carried_cannot_be_used():
    @refused("`tile` has no value here: it is bound only inside the loop on line")
    def after_a_loop(x):
        for _ in zl.grid(1):
            for rows in zl.tiles(10):
                tile = x[rows, :]
            tile.sum()  # here

    @refused("`rows` has no value here")
    def a_target(x):
        rows = 0
        for rows in zl.grid(10):
            pass
        return rows  # here

    @refused("`y` has no value here: only one side of the `if`")
    def after_a_branch(x):
        for _ in zl.grid(1):
            if x[0, 0] > 0:
                y = 1
            x[0, 0] = y  # here

    @refused("makes it 'a' on one side and 'b' on the other")
    def two_strings(x):
        for _ in zl.grid(1):
            name = "a"
            if x[0, 0] <= 0:
                pass
            else:
                name = "b"
            len(name)  # here

    @refused("a grid's steps run in parallel.*zl.atomic_add")
    def across_a_grid(x):
        total = 0
        for rows in zl.grid(10):
            for cols in zl.tiles(6):
                total += x[rows, cols].sum()  # here

    @refused("from <bfloat16 tile of shape .6,.> to <float32 tile of shape .6,.>")
    def another_dtype(x):
        for _ in zl.grid(1):
            acc = zl.zeros(6, zl.bfloat16)
            for i in range(x.shape[0]):
                acc += x[i, :]  # here

    @refused("changes it from None to")
    def from_none(x):
        for _ in zl.grid(1):
            acc = None
            for i in range(x.shape[0]):
                acc = x[i, :] if acc is None else acc + x[i, :]  # here


def unmarked(x):
    for rows in zl.tiles(10):
        pass


def test_control_flow_that_cannot_be_traced():
    @zl.kernel
    def calls(x):
        for _ in zl.grid(1):
            unmarked(x)

    with pytest.raises(zl.CompileError, match="(?s)Mark a helper with `@zl.function`.*for rows in zl.tiles"):
        calls(data(3))

    @refused("`enumerate` and `zip` cannot")
    def enumerates(x):
        for i, rows in enumerate(zl.grid(10)):  # here
            pass

    @refused("a traced loop cannot hold `break` in a function that .* leaves a `try`")
    def breaks(x):
        for _ in zl.grid(1):
            for i in range(x.shape[0]):  # here
                try:
                    break
                finally:
                    pass

    @refused("cannot hold `break` or `return`; `continue` ends a step")
    def returns(x):
        for rows in zl.grid(10):  # here
            return x

    @refused("the function's result has no value here: the `if` on line .* makes it 1 on one side and None")
    def falls_off_the_end(x):
        def sign(value):
            if value > 0:  # here
                return 1

        for _ in zl.grid(1):
            sign(x[0, 0])

    @refused("cannot decide on `raise`")
    def raises(x):
        for _ in zl.grid(1):
            if x[0, 0] > 0:  # here
                raise ValueError

    @refused("a tile of shape .6,. is no condition.*zl.where")
    def asks_a_tile(x):
        for _ in zl.grid(1):
            if x[0, :] > 0:  # here
                pass

    @refused("cannot choose between <float32 tile of shape .6,.> and <float32 tile of shape .10,.>")
    def chooses(x):
        for i in zl.grid(1, tile=None):
            x[0, :] if i else x[:, 0]  # here

    @refused("grids do not nest")
    def nests(x):
        for _ in zl.grid(1):
            for _ in zl.grid(1):  # here
                pass

    @refused("`zl.tiles` must stand inside")
    def has_no_grid(x):
        for rows in zl.tiles(10):  # here
            pass


def test_sizes_are_checked_at_each_call():
    @zl.kernel
    def add(x, y):
        assert x.shape[0] < 100, f"too long: {x.shape[0]}"
        out = zl.empty(x.shape)
        for part in zl.grid(x.shape[0]):
            out[part] = x[part] + y[part]
        return out

    add(data(5), data(5))
    for size in (4, 6):
        message = f"(?s)x.shape.0., which is 5, indexes axis 0 of `y`, which has size {size}.*x.part. . y.part."
        with pytest.raises(zl.CompileError, match=message):
            add(data(5), data(size))
    with pytest.raises(zl.CompileError, match="too long: <100 in this call>"):
        add(data(100), data(100))

    @refused("which is 6, indexes axis 0 of `x`, which has size 10")
    def pinned(x):
        for part in zl.grid(zl.static(x.shape[1])):
            x[part, 0]  # here

    @refused("which has size 4; it would run past the end")
    def too_small(x):
        out = zl.empty(4)
        for rows in zl.grid(x.shape[0]):
            out[rows] = 0  # here

    @refused("must not be negative, but is -10")
    def negative(x):
        zl.empty(x.shape[0] - 20)  # here


def in_a_grid(function):
    @zl.kernel
    def faulty(x):
        for rows in zl.grid(x.shape[0], tile=4):
            function(x, rows)

    return faulty


TABLE = np.zeros(6)

FAULTS = {
    "shapes .4, 6. and .4,. do not broadcast.*keepdims": lambda x, rows: x[rows, :] - x[rows, :].sum(1),
    "shapes .4, 6. and .4, 6.: the inner sizes differ": lambda x, rows: x[rows, :] @ x[rows, :],
    "takes float32, bfloat16 or float16, not int64": lambda x, rows: rows.indices @ x[rows, :],
    "`@` needs tiles": lambda x, rows: x[rows, :] @ 2,
    "has no axis 2": lambda x, rows: x[rows, :].sum(2),
    "needs one axis": lambda x, rows: x[rows, :].cumsum(),
    "cannot become .5, 4.": lambda x, rows: x[rows, :].reshape(5, -1),
    "`x` has 2 axes, but is given 3": lambda x, rows: x[0, 0, 0],
    "at most four axes": lambda x, rows: x[rows, None, None, None, :],
    "index 6 is outside axis 1 of `x`, which has size 6": lambda x, rows: x[rows, 6],
    "must hold integers, not bool": lambda x, rows: x[x[rows, 0] > 0, 0],
    "an index must be an integer, not 0.5": lambda x, rows: x[0.5, 0],
    "length of this slice .* must be known": lambda x, rows: x[rows.start :, 0],
    "slice of axis 1 of `x` is empty": lambda x, rows: x[rows, 3:3],
    "shape .4, 1. cannot be written to part of `x` of shape .4,.": lambda x, rows: x.__setitem__(
        (rows, 0), x[rows, :1]
    ),
    "a tile cannot be changed": lambda x, rows: x[0].__setitem__(0, 1),
    "may be short": lambda x, rows: x[rows, :][1:-1],
    "`x` is a whole array": lambda x, rows: x[rows, :] + x,
    "shape .6,. is captured; pass it": lambda x, rows: x[rows, :] + TABLE,
    "pass the array as an argument": lambda x, rows: TABLE[rows.indices],
    "a tile range is no number": lambda x, rows: x[rows, 0] * rows,
    "a tile's size must be known": lambda x, rows: zl.zeros(rows.start),
    "cannot have shape .2, 0, 2.": lambda x, rows: zl.zeros((2, 0, 2)),
    "`zl.static` takes sizes": lambda x, rows: zl.static(rows.start),
    "adds to part of an array": lambda x, rows: zl.atomic_add(x[rows, :] + 1, 1),
    "float32 or int32 arrays, not float16": lambda x, rows: zl.atomic_add(zl.scratch(2, zl.float16)[0], 1),
    "float32 into int32 needs a cast": lambda x, rows: zl.scratch(2, zl.int32).__setitem__(0, x[0, 0]),
    "`zl.minimum`": lambda x, rows: min(rows.start, 3),
    "no attribute `median`": lambda x, rows: x[rows, :].median(),
    "1048576": lambda x, rows: zl.zeros((2048, 2048)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_operation(message):
    function = FAULTS[message]
    with pytest.raises(zl.CompileError, match=f"(?s)faulty] .*{message}.*line {function.__code__.co_firstlineno}\n"):
        in_a_grid(function)(data(10, 6))


def test_what_stands_outside_a_grid_or_a_kernel():
    @refused("must stand inside a `for ... in zl.grid")
    def reads(x):
        x[0, 0]  # here

    with pytest.raises(zl.CompileError, match="a kernel returns arrays, not 3"):
        zl.kernel(lambda: 3)()
    with pytest.raises(zl.CompileError, match="`zl.grid` can be used only while a `@zl.kernel` is traced"):
        zl.grid(4)
    with pytest.raises(TypeError, match="must be a Python function"):
        zl.kernel(len)


def test_a_traceback_holds_the_users_lines():
    @zl.kernel
    def divides(x):
        for rows in zl.grid(4):
            if rows.start > 0:
                1 / 0

    with pytest.raises(zl.CompileError, match="ZeroDivisionError") as caught:
        divides(data(3))
    lines = [frame.line for frame in traceback.extract_tb(caught.tb) if frame.name == "divides"]
    assert lines == ["for rows in zl.grid(4):", "if rows.start > 0:", "1 / 0"]
