#include <cmath>
#include <random>

#include "harness.h"

namespace zellige::test::intervals_test {
namespace {

using namespace lang;
using enum DType;

Expr random_integer(std::mt19937& random, const std::vector<Expr>& x, const Table& table, int depth) {
  if (depth == 0) {
    const int64_t numbers[] = {0, 1, 3, -2, 31, 48, INT32_MAX, INT64_MIN, int64_t{1} << 61};
    return random() % 3 != 0 ? x[random() % 2] : constant(numbers[random() % std::size(numbers)], I64);
  }
  const Expr a = random_integer(random, x, table, depth - 1),
             b = random_integer(random, x, table, static_cast<int>(random() % depth));
  const std::function<Expr()> choices[] = {[&] { return a + b; },
                                           [&] { return a - b; },
                                           [&] { return a * b; },
                                           [&] { return a % b; },
                                           [&] { return floor_div(a, b); },
                                           [&] { return trunc_div(a, b); },
                                           [&] { return trunc_rem(a, b); },
                                           [&] { return a & b; },
                                           [&] { return a | b; },
                                           [&] { return a ^ b; },
                                           [&] { return a << b; },
                                           [&] { return a >> b; },
                                           [&] { return -a; },
                                           [&] { return ~a; },
                                           [&] { return abs(a); },
                                           [&] { return minimum(a, b); },
                                           [&] { return where(a < b, a, -b); },
                                           [&] { return table(a); },
                                           [&] { return table(a) + 100; },
                                           [&] { return cast(a, I32) * cast(b, I32); },
                                           [&] { return (a == b) ^ (a <= 3); },
                                           [&] { return (a != b) & ~(b < 0); },
                                           [&] { return cast(a * 0.5, I32); },
                                           [&] { return cast(a, Bool) | (b > 5); }};
  return cast(choices[random() % std::size(choices)](), I64);
}

// Of any float dtype. It passes through zeros, infinities and NaN.
Expr random_float(std::mt19937& random, const std::vector<Expr>& x, const Table& table, int depth) {
  const DType dtype = std::array{F32, F32, F64, F16, BF16}[random() % 5];
  if (depth == 0) {
    const double numbers[] = {0, -0.0, 0.1, -2.5, 40, 1e30, INFINITY, -INFINITY, NAN};
    return random() % 3 != 0 ? cast(x[random() % 2], dtype) : constant(numbers[random() % std::size(numbers)], dtype);
  }
  const Expr a = random_float(random, x, table, depth - 1),
             b = random_float(random, x, table, static_cast<int>(random() % depth));
  const std::function<Expr()> choices[] = {[&] { return a + b; },
                                           [&] { return a - b; },
                                           [&] { return a * b; },
                                           [&] { return a * a; },
                                           [&] { return a / b; },
                                           [&] { return -a; },
                                           [&] { return abs(a); },
                                           [&] { return floor(a); },
                                           [&] { return sqrt(a); },
                                           [&] { return exp2(cast(a, F32)); },
                                           [&] { return log2(cast(a, F32)); },
                                           [&] { return tanh(cast(a, F32)); },
                                           [&] { return minimum(a, b); },
                                           [&] { return maximum(a, b); },
                                           [&] { return where(a <= b, a, -b); },
                                           [&] { return cast(a * 3000, dtype); },
                                           [&] { return table(x[0] >> 2, cast(a, I32)); },
                                           [&] { return table(constant(1, I64), x[1]); }};
  return choices[random() % std::size(choices)]();
}

Expr from_random_floats(std::mt19937& random, const std::vector<Expr>& x, const Table& table, int depth) {
  const Expr a = random_float(random, x, table, depth), b = random_float(random, x, table, depth - 1);
  const Expr choices[] = {a < b, a <= b, a == b, a != b, cast(a, Bool), cast(a, I8), cast(a, I32), cast(a, I64)};
  return cast(choices[random() % std::size(choices)], I64);
}

// Random functions of two positions, over random boxes of them. The bounds must hold, and often be the best there are.
void expect_bounds(decltype(random_integer) random_function, const Table& table) {
  constexpr int kBoxes = 24, kSide = 4;
  std::mt19937 random(3);
  int tight = 0;
  for (int trial = 0; trial < 300; ++trial) {
    const Function function =
        Function::trace({I64, I64}, [&](const auto& x) { return random_function(random, x, table, 1 + trial % 3); });
    const Kernel kernel = trace_kernel("bounds", [&] {
      const Captures exact(function);
      const RangeFunction bounds(exact, {0, 1});
      const Ref corners = input(I64, {kBoxes, 2}), verdicts = output(I32, {kBoxes, 2});
      grid(kBoxes, [&](const Expr& box) {
        const Expr x = corners.at({box, 0}), y = corners.at({box, 1}), reach = box % kSide;
        const Interval bound = bounds({{x, x + kSide - 1}, {y, y + reach}});
        const Expr values = full(kSide, kSide, exact({x + row_indices(kSide), y + minimum(col_indices(kSide), reach)}));
        const Expr low = min(min(values, 0), 1), high = max(max(values, 0), 1);
        verdicts.store({box, 0}, (bound.low <= low) & (high <= bound.high));
        verdicts.store({box, 1}, (bound.low == low) & (high == bound.high));
      });
    });
    const Array corners = array_of(I64, {kBoxes, 2}, [&](const auto&) {
      return (static_cast<int>(random() % 17) - 6) * (random() % 2 == 0 ? 1 : 13);
    });
    const Array verdicts = Array::empty(I32, {kBoxes, 2});
    std::vector<Argument> arguments = function.captures();
    arguments.insert(arguments.end(), {corners, verdicts});
    kernel.interpret(arguments);
    for (int box = 0; box < kBoxes; ++box) {
      ASSERT_EQ(get(verdicts, {box, 0}), 1)
          << function.text() << get(corners, {box, 0}) << ", " << get(corners, {box, 1});
      tight += static_cast<int>(get(verdicts, {box, 1}));
    }
  }
  EXPECT_GT(tight, 300 * kBoxes / 4);
}

TEST(RangeFunction, BoundsIntegers) {
  expect_bounds(random_integer, Table(array_of(I8, {70}, [](const auto& at) { return at[0] / 2 - 5; })));
}

TEST(RangeFunction, BoundsFloats) {
  const auto entry = [](const auto& at) {
    return at[1] == 66 ? NAN : at[1] == 5 ? INFINITY : std::floor(at[1] / 3.0) / 2 - at[0];
  };
  expect_bounds(from_random_floats, Table(array_of(F32, {4, 70}, entry)));
}

}  // namespace
}  // namespace zellige::test::intervals_test
