#include <cmath>
#include <map>

#include "harness.h"
#include "ir/text.h"
#include "runtime/kernel_access.h"

namespace zellige::test::tiles_test {
namespace {

using namespace lang;
using enum DType;
using testing::ElementsAre;
using testing::Pair;

Array counting(int64_t height, int64_t width) {
  return array_of(F32, {height, width}, [&](const auto& at) { return 1 + at[0] * width + at[1]; });
}

TEST(Cumsum, RunsAlongEitherAxisOfAShortTile) {
  for (const int axis : {0, 1}) {
    const Kernel kernel = single([&](const Ref& x, const Ref& y) {
      y.store({rows(0, 7, x.size(0)), cols(0, 37, x.size(1))}, cumsum(1 / x.load({rows(0, 7), cols(0, 37)}), axis));
    });
    const Array x = counting(5, 34);
    const std::vector<double> sums = run(kernel, {x}, F32, {7, 37});
    for (int place = 0; place < sums.size(); ++place) {
      const int row = place / 37, col = place % 37;
      double expected = 0;
      for (int i = 0; row < 5 && col < 34 && i <= (axis == 0 ? row : col); ++i)
        expected += 1 / (axis == 0 ? get(x, {i, col}) : get(x, {row, i}));
      EXPECT_NEAR(sums[place], row < 5 && col < 34 ? expected : -7, 1e-5);
    }
  }
}

TEST(Reductions, FindTheFirstExtremeAndTheMeanOfWhatIsValid) {
  const Kernel kernel = single([](const Ref& x, const Ref& y) {
    const Expr tile = x.load({rows(0, 4), cols(0, 8)});
    y.store({rows(0, 4), 0}, argmax(tile, 1));
    y.store({rows(0, 4), 1}, argmin(tile, 1));
    y.store({rows(0, 2), 2}, mean(x.load({rows(0, 2), cols(0, 8)}), 1));
    y.store({2, 2}, mean(limit(x.load({1, cols(0, 8)}), 1, 2), 1));
  });
  const Array x = listed_array(F32, {3, 4}, {-5, -2, -2, -7, 3, 1, 1, 3, 1, 9, NAN, NAN});
  EXPECT_THAT(run(kernel, {x}, F32, {3, 3}), ElementsAre(1, 3, -4, 0, 1, 2, 2, 2, 2));
}

TEST(Reshape, KeepsRowMajorOrderAndShortRows) {
  const Kernel kernel = trace_kernel("reshaped", [] {
    const Ref x = input(F32, {kAnySize, 6}), y = output(F32, {kAnySize, kAnySize});
    grid(1, [&](const Expr&) {
      const Expr tile = x.load({rows(0, 2), cols(0, 6)});
      y.store({rows(0, 4), cols(0, 3)}, reshape(tile, 4, 3));
      y.store({3, 0}, sum(reshape(tile + 1, 1, 12), 1));
      y.store({3, 1}, sum(max(reshape(whole(tile), 3, 4), 1), 0));
    });
  });
  EXPECT_THAT(run(kernel, {counting(1, 6)}, F32, {4, 3}), ElementsAre(1, 2, 3, 4, 5, 6, 0, 0, 0, 27, 10, 0));
  const auto reshape_to = [](int height, int width) {
    single([&](const Ref& x, const Ref&) { reshape(x.load({rows(0, 2), cols(0, 6)}), height, width); });
  };
  EXPECT_REFUSED(CompileError, "no rectangle", reshape_to(3, 4));
  EXPECT_REFUSED(CompileError, "cannot be reshaped to 3 x 5", reshape_to(3, 5));
}

TEST(ToScalar, LetsATileSteerTheKernel) {
  const Kernel kernel = single([](const Ref& x, const Ref& y) {
    const Expr place = to_scalar(argmax(x.load({0, cols(0, 8)}), 1));
    loop(0, place, [&](const Expr& i) { y.set({0, i}, x.at({0, place})); });
  });
  EXPECT_THAT(run(kernel, {listed_array(F32, {1, 4}, {1, 2, 8, 3})}, F32, {1, 3}), ElementsAre(8, 8, -7));
}

TEST(Require, RefusesACallBeforeAnythingIsWritten) {
  const std::string odd = "\"quoted\"\\\n\xc3\xa9 */ ";
  const Kernel traced = trace_kernel("checked", [&] {
    const Ref y = output(F32, {kAnySize, kAnySize});
    grid(1, [&](const Expr&) { y.set({0, 0}, 1); });
    require(y.size(0) == y.size(1), odd + "{} is not {}", {y.size(0), y.size(1)});
  });
  const Kernel kernel(ir::parse(runtime::KernelAccess::text_of(traced)));
  EXPECT_THAT(run(kernel, {}, F32, {1, 1}), ElementsAre(1));
  const Array y = filled_array(F32, {1, 2}, 0);
  const std::vector<Argument> arguments{y};
  EXPECT_REFUSED(std::invalid_argument, "[checked] " + odd + "1 is not 2", kernel(arguments));
  EXPECT_REFUSED(std::invalid_argument, "1 is not 2", kernel.interpret(arguments));
  EXPECT_THAT(values_of(y), ElementsAre(0, 0));
}

TEST(Observe, ShowsTheValidPartToTheInterpreterAlone) {
  const Kernel kernel = single([](const Ref& x, const Ref&) {
    loop(0, 2, [&](const Expr& step) {
      observe("step", step);
      observe("tile", x.load({rows(0, 4), cols(2 * step, 2)}));
    });
  });
  const Array x = counting(2, 3), y = counting(1, 1);
  const std::vector<Argument> arguments{x, y};
  std::vector<std::pair<std::string, std::vector<double>>> seen;
  kernel.interpret(arguments, [&](const auto& name, const auto& value) { seen.emplace_back(name, values_of(value)); });
  EXPECT_THAT(seen, ElementsAre(Pair("step", ElementsAre(0)), Pair("tile", ElementsAre(1, 2, 4, 5)),
                                Pair("step", ElementsAre(1)), Pair("tile", ElementsAre(3, 6))));
  EXPECT_THAT(kernel.ir(arguments), testing::Not(testing::HasSubstr("load")));
}

TEST(Maths, IsWithinAFewUnitsInTheLastPlace) {
  using Reference = double (*)(double);
  const std::map<std::string, std::pair<Expr (*)(const Expr&), Reference>> functions = {
      {"sin", {lang::sin, std::sin}},
      {"cos", {lang::cos, std::cos}},
      {"log1p", {lang::log1p, std::log1p}},
      {"round", {lang::round, std::nearbyint}},
      {"trunc", {lang::trunc, std::trunc}},
      {"rsqrt", {lang::rsqrt, [](double x) { return 1 / std::sqrt(x); }}},
      {"sign", {lang::sign, [](double x) { return x == 0 || std::isnan(x) ? x : std::copysign(1, x); }}},
      {"isinf", {lang::isinf, [](double x) -> double { return std::isinf(x); }}},
      {"isfinite", {lang::isfinite, [](double x) -> double { return std::isfinite(x); }}},
      {"expm1", {lang::expm1, std::expm1}},
      {"sigmoid", {lang::sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }}}};
  std::vector<double> points = {0, 0.5, 1, 1.5, 2.5, 0.49999997, 8388609, 3.1415927, 1.5707964, INFINITY, NAN};
  for (double size = 1e-30; size<3e38; size *= size> 0.01 && size < 100 ? 1.03 : 3.7) points.push_back(size);
  const auto count = static_cast<int64_t>(points.size());
  const Array x = array_of(F32, {2, count}, [&](const auto& at) { return points[at[1]] * (1 - 2 * at[0]); });
  const Array y = filled_array(F32, {2, count}, 0);
  for (const auto& [name, pair] : functions) {
    const auto function = pair.first;
    single([&](const Ref& from, const Ref& to) {
      const std::vector<Index> all = {rows(0, 2), cols(0, static_cast<int>(count))};
      to.store(all, function(from.load(all)));
    })(std::vector<Argument>{x, y});
    const std::vector<double> given = values_of(x), got = values_of(y);
    for (size_t i = 0; i < given.size(); ++i) {
      const double expected = static_cast<float>(pair.second(given[i]));
      // exp rounds its argument's product with log2(e), which costs a unit for each unit of the argument.
      const double units = 5 + (name == "expm1" || name == "sigmoid" ? std::fmin(std::abs(given[i]), 100) : 0);
      const double tolerance = std::isfinite(expected) ? units * 0x1p-23 * std::abs(expected) + 0x1p-126 : 0;
      ASSERT_THAT(got[i], testing::NanSensitiveDoubleNear(expected, tolerance)) << name << " of " << given[i];
    }
  }
}

}  // namespace
}  // namespace zellige::test::tiles_test
