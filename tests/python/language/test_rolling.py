"""A loop means the same rolled and unrolled, and numbers keep their precision through it."""

import ml_dtypes
import numpy as np
import pytest
from emulator import on_emulator
from tile_reference import check, data, small_integers

import zellige as zl

either_way = pytest.mark.parametrize("steps", [lambda n: n, zl.static], ids=["rolled", "constant"])


@either_way
@pytest.mark.parametrize("taps", [3, 20])
def test_a_filter(steps, taps):
    @zl.kernel
    def fir(x, w):
        out = zl.empty((2, len(x)))
        for r in zl.grid(len(x), tile=4):
            ahead = behind = zl.zeros(r)
            for j in range(steps(len(w))):
                ahead += w[j] * x[r + j]
                behind += w[-1 - j] * x[r - j]
            out[0, r], out[1, r] = ahead, behind
        return out

    x, w = small_integers(30), small_integers(taps)
    check(fir, (x, w), [np.convolve(x, w[::-1])[taps - 1 :], np.convolve(x, w[::-1])[:30]], 0)


@either_way
def test_slices_that_cross_an_edge_lose_nothing_of_a_carried_tile(steps):
    @zl.kernel
    def lanes(x, count):
        out = zl.empty(3)
        for i in zl.grid(1, tile=None):
            total, peak, same = zl.zeros(4), zl.full(4, -np.inf), zl.zeros(4)
            for j in range(steps(count)):
                part = x[i + 4 * j - 1 : i + 4 * j + 3]
                total, peak, same = total + part, zl.maximum(peak, part), same + x[i + 7 : i + 11]
            out[0], out[1], out[2] = total.sum(), peak.max(), same.max()
        return out

    x = data(9, mean=-5)
    check(lanes, (x, 3), [x.sum(), x.max(), 3 * x[7:].max()])


@either_way
def test_an_index_is_the_same_number(steps):
    @zl.kernel
    def numbers(x, narrow, words):
        out = zl.empty((5, len(x)), zl.float64)
        for _ in zl.grid(1):
            for j in range(steps(len(x))):
                out[0, j] = x[j] * (j / 3 + 0.1 * j)
                out[1, j] = x[j - 1] + x[j + 1]
                out[2, j] = narrow[j] + j
                out[3, j] = words[j] << (28 - 4 * j) >> 28
                out[4, j] = x[j - 1 : j + 2].min()
        return out

    x, j = data(4, dtype=np.float64), np.arange(4)
    least = [x[max(i - 1, 0) : i + 2].min() for i in j]
    expected = [x * (j / 3 + 0.1 * j), np.convolve(x, [1, 0, 1], "same"), 127 + j, [-1, 7, -8, 1], least]
    check(numbers, (x, np.full(4, 127, np.int8), np.full(4, 0x187F, np.int32)), expected, 1e-15)


@either_way
@pytest.mark.parametrize("length", [9, 20])
def test_rarer_arithmetic_on_an_index(steps, length):
    @zl.kernel
    def numbers(x, narrow):
        out = zl.empty((8, len(x)), zl.float64)
        for _ in zl.grid(1):
            for j in range(steps(len(x))):
                out[0, j] = x[~j]
                out[1, j] = (j > 2) + (j > 1) + ((j > 4) - (j > 3))
                out[2, j] = (len(x) > 2) - (len(x) > 99)
                out[3, j] = x[abs(j - 3) - 1]
                out[4, j] = x[j**2 - 1]
                out[5, j] = x[divmod(j, 3)[0] - 1]
                out[6, j] = x[+j - 1]
                out[7, j] = narrow[j] * abs(j)
        return out

    x, j = data(length, dtype=np.float64), np.arange(length)
    places = [abs(j - 3) - 1, j**2 - 1, j // 3 - 1, j - 1]
    reads = [np.where((at >= 0) & (at < length), x[at % length], 0) for at in places]
    counts = np.sum([j > 2, j > 1], 0) - (j == 4)
    check(numbers, (x, np.full(length, 100, np.int8)), [x[::-1], counts, 1 + 0 * j, *reads, 100 * j], 0)


@pytest.mark.parametrize("count", [8, 31, 62])
def test_powers_of_an_index_are_exact(count):
    @zl.kernel
    def pack(bits, *, count):
        out = zl.empty(2, zl.int64)
        for _ in zl.grid(1):
            word = residues = 0
            for j in range(count):
                word += bits[j] * 2**j * 2
                residues += bits[j] * (3**j % 7) + (bits[j].astype(zl.int64) + 2) ** (j % 30) % 5
            out[0], out[1] = word.astype(zl.int64), residues.astype(zl.int64)
        return out

    residues = sum(3**j % 7 + 3 ** (j % 30) % 5 for j in range(count))
    assert pack(np.ones(count, np.int8), count=count).tolist() == [2 * (2**count - 1), residues]


def test_a_power_of_integers_with_a_traced_exponent_is_not_rounded():
    @zl.kernel
    def powers(bases, exponents):
        out = zl.empty(len(bases), zl.float64)
        for r in zl.grid(len(bases)):
            out[r] = bases[r] ** exponents[r]
        return out

    check(powers, (np.int32([3, -7, 2, 5]), np.int32([33, 17, -3, 0])), [3**33, -(7**17), 1 / 8, 1], 0)


@pytest.mark.parametrize("count", [4, 24])
@pytest.mark.parametrize(
    "choose",
    [
        lambda xp, t, j: xp.minimum(t, j),
        lambda xp, t, j: xp.maximum(t, j),
        lambda xp, t, j: xp.where(t > 0, j, t),
        lambda xp, t, j: xp.clip(t, 0, j),
    ],
)
def test_a_choice_of_an_index_keeps_the_dtype(choose, count):
    @zl.kernel
    def scaled(x, *, count):
        out = zl.empty((count, 2), zl.int64)
        for _ in zl.grid(1):
            for j in range(count):
                out[j, :] = choose(zl, x[:], j) * 100
        return out

    x = np.int8([2, 100])
    assert scaled.interpret(x, count=count).tolist() == [(choose(np, x, j) * 100).tolist() for j in range(count)]


@pytest.mark.parametrize("rounds", [4, 24])
def test_a_word_that_an_index_is_mixed_into_keeps_its_dtype(rounds):
    @zl.kernel
    def scramble(words, *, rounds):
        out = zl.empty(words.shape, words.dtype)
        for r in zl.grid(len(words), tile=4):
            word = words[r]
            for j in range(rounds):
                word = (word ^ j) * 2654435761
                word ^= word >> 15
            out[r] = word
        return out

    words = expected = np.uint32([1, 2**31, 77, 2**32 - 1, 5])
    for j in range(rounds):
        expected = (expected ^ j) * 2654435761
        expected ^= expected >> 15
    assert scramble(words, rounds=rounds).tolist() == expected.tolist()


@zl.kernel
def recurrence(a, *, length):
    out = zl.empty(a.shape)
    for d in zl.grid(a.shape[1], tile=64):
        h = zl.zeros(d)
        for t in range(length):
            h = zl.exp(a[t, d]) * h + 1 if t > 0 else h + 1
            out[t, d] = h
    return out


def test_a_long_constant_loop_stays_rolled():
    a = np.zeros((1024, 5), np.float32)
    check(recurrence, (a,), np.cumsum(a + 1, 0), 0, length=1024)
    assert recurrence.ir(a, length=1024).count("exp2") == recurrence.ir(a, length=2**40).count("exp2") == 1
    assert recurrence.ir(a, length=4).count("exp2") == 3


def test_a_long_while_on_sizes_is_rolled():
    @zl.kernel
    def total(x):
        out = zl.empty(())
        for _ in zl.grid(1):
            so_far, i = 0, 0
            while i < len(x):
                so_far, i = so_far + x[i], i + 1
            out[()] = so_far
        return out

    for x in map(small_integers, (3, 16, 17, 5000)):
        check(total, (x,), x.sum(), 0)
    assert total.ir(small_integers(5000)) == total.ir(small_integers(200))


WEIGHTS = list(range(40, 80))


def looks_up(x):
    total = 0
    for t in range(40):
        total += x[t] * WEIGHTS[t]
    return total


def collects(x):
    parts = []
    for t in range(40):
        parts.append(x[t] * t)
    return sum(parts)


def starts_from_none(x):
    total = None
    for t in range(40):
        total = x[t] if total is None else total - x[t]
    return total + t


def formats(x):
    total = 0
    for t in range(40):
        total += len(f"{t}") + len(str(t + 95))
    return total


def sizes_a_tile(x):
    size = 0
    for _ in range(20):
        size += 1
    return x[:size].sum()


def draws(x):
    state, total = 1, 0
    for t in range(40):
        state = state * 25214903917 % (2**48 - 59)
        total += x[t] * (state % 10)
    return total


def asks_for_its_type(x):
    total = 0
    for t in range(40):
        total += x[t] if isinstance(t, int) else 0
    return total


def walks_back(x):
    total, place = 0, 3
    for _ in range(40):
        total, place = total + x[place] * place, place - 1
    return total + x[place]


def repeats(x):
    total, t = 0, 0
    while t < 40:
        total, t = total + x[t] * WEIGHTS[t], t + 1
    return total


def counts_from_the_end(x):
    total = 0
    for t in range(-40, 0):
        total += x[t] * t
    return total


def chooses_the_end(x):
    total = 0
    for t in range(40):
        total += x[t - 1 if t else -1] * (t + 1)
    return total


def steps_back_from_a_choice(x):
    total = 0
    for t in range(40):
        place = 0
        if t % 3:
            place = 5
        total += x[place - 2]
    return total


def counts_with_a_bool(x):
    total = 0
    for t in range(40):
        total += x[(t > 6) - 1]
    return total


def mirrors_a_count(x):
    total, count = 0, 0
    for _ in range(40):
        total, count = total + x[5 - count], count + 1
    return total


def cubes_far(x):
    total = 0
    for t in range(40):
        total += x[t] * ((t + 2**30) ** 3 % 11)
    return total


def shifts_far(x):
    total = 0
    for t in range(40):
        total += x[t] * ((1 << 2 * t) % 11)
    return total


def multiplies_far(x):
    total = 0
    for t in range(40):
        total += x[t] * (t * 6364136223846793005 % 11)
    return total


def adds_far(x):
    total, a, b = 0, 1, 1
    for _ in range(100):
        total, a, b = total + x[a % 50], b, a + b
    return total


@pytest.mark.parametrize(
    "body",
    [
        looks_up,
        collects,
        starts_from_none,
        formats,
        sizes_a_tile,
        draws,
        walks_back,
        repeats,
        asks_for_its_type,
        counts_from_the_end,
        chooses_the_end,
        steps_back_from_a_choice,
        counts_with_a_bool,
        mirrors_a_count,
        cubes_far,
        shifts_far,
        multiplies_far,
        adds_far,
    ],
)
def test_a_long_loop_is_unrolled_if_python_needs_that(body):
    helper = zl.function(body)

    @zl.kernel
    def run(x):
        out = zl.empty(())
        for _ in zl.grid(1):
            out[()] = helper(x)
        return out

    x = small_integers(50)
    assert run.interpret(x) == body(x)


@pytest.mark.parametrize("count", [4, 24])
def test_a_position_that_an_index_or_data_got_into_never_counts_from_the_end(count):
    @zl.kernel
    def places(x, *, count):
        out = zl.empty(3)
        for _ in zl.grid(1):
            total, place = 0, 0
            for j in range(count):
                total, place = total + x[place], j - 2
            found, last = -1, 0
            for j in range(count):
                found, last = j if x[j] < 0 else found, j - count
            out[0], out[1], out[2] = total, x[found], x[last]
        return out

    x = np.arange(1, 31, dtype=np.float32)
    check(places, (x,), [x[0] + x[: count - 3].sum(), 0, 0], 0, count=count)


def test_a_loop_that_compacts_stays_rolled():
    @zl.kernel
    def positives(x):
        out = zl.zeros(100)
        for _ in zl.grid(1):
            count = 0
            for j in range(100):
                if x[j] > 0:
                    out[count], count = x[j], count + 1
        return out

    assert positives.ir(data(100)).count("scatter") == 1


def test_a_loop_too_long_to_unroll_refuses_to_choose_the_end():
    @zl.kernel
    def shifted(x, *, first):
        out = zl.empty(5000)
        for _ in zl.grid(1):
            for j in range(5000):
                out[j] = x[j - 1 if j else first]
        return out

    x = data(5000)
    check(shifted, (x,), [x[0], *x[:-1]], 0, first=0)
    with pytest.raises(zl.CompileError, match=r"(?s)may make this position negative.*j - 1 if j else first"):
        shifted(x, first=-1)


def multiplies_its_state(x, steps):
    state = 1
    for _ in range(steps):
        state = state * 25214903917 % (2**48 - 59)
    return state


def multiplies_its_index(x, steps):
    total = 0
    for t in range(steps):
        total += t * 6364136223846793005 % 11
    return total


def adds_its_last_two(x, steps):
    a = b = 1
    for _ in range(steps):
        a, b = b, a + b
    return a % 1000


def sums_fifth_powers(x, steps):
    total = 0
    for t in range(steps):
        total += t**5
    return total % 1000


def triples_while_data_says(x, steps):
    power, t = 1, 0
    while x[t] > 0:
        power, t = power * 3, t + 1
    return power % 1000


def doubles_where_data_says(x, steps):
    power = 1
    for t in range(steps):
        if x[t] > 0:
            power *= 2
    return power % 1000


def stays_within_a_modulus(x, steps):
    state = 1
    for t in range(steps):
        state = (state * 1103515245 + t) % 2**31
        state ^= state << 13 & 0xFFFFFFFF
    return state


def doubles_up_to_a_size(x, steps):
    stride, rounds = 1, 0
    while stride < steps and x[stride] > 0:
        stride, rounds = stride * 2, rounds + 1
    return stride * rounds


def sums_squares(x, steps):
    total = 0
    for t in range(steps):
        total += t * t
    return total


def counts_while_data_says(x, steps):
    t = total = 0
    while x[t] > 0:
        t += 1
        total += 2 * t * (2 * t + 1) % 7
    return total


def counts_down_to_the_start(x, steps):
    place, total = 4999, 0
    for _ in range(5000):
        total, place = total + x[place], place - 1
    return total


def run_integers(body, steps, bounds):
    helper = zl.function(body)

    @zl.kernel
    def run(x, steps):
        out = zl.empty((), zl.int64)
        for _ in zl.grid(1):
            out[()] = helper(x, bounds(steps))
        return out

    x = np.int8([1] * 4999 + [0])
    assert run(x, steps) == body(x.tolist(), steps)
    return run, x


@either_way
@pytest.mark.parametrize(
    "body",
    [
        multiplies_its_state,
        multiplies_its_index,
        adds_its_last_two,
        sums_fifth_powers,
        triples_while_data_says,
        doubles_where_data_says,
    ],
)
def test_an_integer_that_would_wrap_in_a_loop_is_refused(steps, body):
    with pytest.raises(zl.CompileError, match=r"(?s)may pass 64 bits.*test_rolling.py.*\n    (state|total|a, b|power)"):
        run_integers(body, 5000, steps)


@either_way
@pytest.mark.parametrize(
    "body",
    [stays_within_a_modulus, doubles_up_to_a_size, sums_squares, counts_while_data_says, counts_down_to_the_start],
)
def test_an_integer_that_fits_is_exact_in_a_long_loop(steps, body):
    run_integers(body, 4500, steps)


@pytest.mark.parametrize("body", [adds_its_last_two, sums_fifth_powers, doubles_where_data_says])
def test_a_trace_that_needs_few_steps_serves_no_call_with_more(body):
    run, x = run_integers(body, 50, lambda n: n)
    assert run(x, 40) == body(x, 40)
    with pytest.raises(zl.CompileError, match="may pass 64 bits"):
        run(x, 5000)


def test_an_integer_that_is_declared_an_int64_wraps():
    @zl.kernel
    def mix(steps):
        out = zl.empty((), zl.int64)
        for _ in zl.grid(1):
            power = zl.full((), 1)
            for t in range(steps):
                power = power * 3 + t.astype(zl.int64) * 2**62
            out[()] = power
        return out

    assert int(mix(100)) % 2**64 == (3**100 + sum(t * 2**62 * 3 ** (99 - t) for t in range(100))) % 2**64


def test_only_the_loop_that_needs_it_is_unrolled_and_only_so_far():
    @zl.kernel
    def nested(x, *, count):
        for _ in zl.grid(1):
            for t in range(100):
                for j in range(count):
                    x[t] += WEIGHTS[j]

    assert nested.ir(data(100), count=20).count("scatter") == 20
    with pytest.raises(zl.CompileError, match=r"(?s)more than 4096 steps.*WEIGHTS\[j\]"):
        nested(data(100), count=10**9)


@either_way
@pytest.mark.parametrize(
    ("dtype", "value", "length"), [(ml_dtypes.bfloat16, 1, 1000), (np.int8, 100, 3), (np.int32, 2**30, 9), (bool, 1, 3)]
)
def test_sums_widen(steps, dtype, value, length):
    @zl.kernel
    def sums(x):
        out = zl.empty(6, zl.float64)
        for _ in zl.grid(1):
            total, spelt, listed = 0, 1, [0]
            for i in range(steps(len(x))):
                total += x[i]
                spelt = x[i] + spelt
                listed = [each + x[i] for each in listed]
            out[0], out[1], out[2] = total, spelt - 1, listed[0]
            out[3], out[4], out[5] = x[:].sum(), x[:].cumsum().max(), x[:].sum() * 2**20 / 2**20
        return out

    check(sums, (np.full(length, value, dtype),), [length * value] * 6, 0)


@pytest.mark.parametrize(("name", "x"), [("exp", [1, 100, -200]), ("log", [1 + 1e-9, 1e-60]), ("sin", [1, 1e8 + 1])])
def test_float64_maths_is_float64(name, x):
    @zl.kernel
    def apply(x):
        out = zl.empty(x.shape, x.dtype)
        for r in zl.grid(len(x)):
            out[r] = getattr(zl, name)(x[r]) * (1 / r.size) * zl.log(len(x)) * (r.start + 0.1)
        return out

    x = np.float64(x)
    np.testing.assert_allclose(apply(x), getattr(np, name)(x) / len(x) * np.log(len(x)) * 0.1, rtol=1e-13)


@either_way
def test_a_float32_start_does_not_round_a_float64_sum(steps):
    @zl.kernel
    def column_sums(x):
        out = zl.empty(x.shape[1], x.dtype)
        for r in zl.grid(x.shape[1], tile=4):
            acc = zl.zeros(r)
            for i in range(steps(len(x))):
                acc += x[i, r]
            out[r] = acc
        return out

    x = data(3, 5, dtype=np.float64)
    check(column_sums, (x,), x.sum(0), 1e-15)


def run_loops():
    test_a_filter(zl.static, 20)
    test_slices_that_cross_an_edge_lose_nothing_of_a_carried_tile(lambda n: n)
    test_sums_widen(zl.static, np.int32, 2**30, 9)


def test_the_loops_hold_on_the_emulator():
    on_emulator(run_loops)
