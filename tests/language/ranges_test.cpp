#include "harness.h"

namespace zellige::test::ranges_test {
namespace {

using namespace lang;
using enum DType;
using testing::ElementsAre;

Array from_one(int64_t height, int64_t width) {
  return array_of(F32, {height, width}, [&](const auto& at) { return 1 + at[0] * width + at[1]; });
}

TEST(Stencil, WritesEveryElementByRangesAndBySlices) {
  const Kernel kernel = trace_kernel("blur", [] {
    const Ref x = input(F32, {1, kAnySize}), y = output(F32, {2, kAnySize});
    grid(tiled(x.size(1), 4), [&](const TileRange& r) {
      y.store({0, cols(r)}, x.load({0, cols(r - 1)}) + x.load({0, cols(r)}) + x.load({0, cols(r + 1)}));
      const auto slice = [&](int shift) { return x.load({0, cols(r.start + shift, 4)}); };
      y.store({1, cols(r.start, 4)}, slice(-1) + slice(0) + slice(1));
    });
  });
  EXPECT_THAT(run(kernel, {from_one(1, 5)}, F32, {2, 5}), ElementsAre(3, 6, 9, 12, 9, 3, 6, 9, 12, 9));
}

TEST(Slices, StopAtBothEdges) {
  const Kernel kernel = single([](const Ref& x, const Ref& y) {
    loop(0, 4, [&](const Expr& i) {
      y.store({0, i}, min(10 * x.load({0, cols(i - 1, 3)}), 1) + mean(x.load({0, cols(i - 1, 3)}), 1));
    });
  });
  EXPECT_THAT(run(kernel, {from_one(1, 4)}, F32, {1, 4}), ElementsAre(11.5, 12, 23, 33.5));
}

TEST(Loops, MeanTheSameRolledAndUnrolled) {
  const Kernel kernel = single([](const Ref& x, const Ref& y) {
    Var rolled(full(1, 4, 100.0)), unrolled(full(1, 4, 100.0));
    loop(0, 2, [&](const Expr& j) { rolled = minimum(rolled, x.load({0, cols(4 * j - 1, 4)})); });
    unrolled_loop(0, 2, [&](int j) { unrolled = minimum(unrolled, x.load({0, cols(4 * j - 1, 4)})); });
    y.store({0, 0}, sum(rolled, 1));
    y.store({0, 1}, sum(unrolled, 1));
  });
  EXPECT_THAT(run(kernel, {from_one(1, 5)}, F32, {1, 2}), ElementsAre(10, 10));
}

Kernel product(bool has_stray_transpose) {
  return trace_kernel("product", [&] {
    const Ref a = input(F32, {kAnySize, kAnySize}), b = input(F32, {kAnySize, kAnySize});
    const Ref out = output(F32, {kAnySize, kAnySize});
    grid({tiled(a.size(0), 2), tiled(b.size(1), 2)}, [&](const std::vector<TileRange>& at) {
      Var acc(full(at[0], at[1], 0.0));
      loop(tiled(a.size(1), 2), [&](const TileRange& k) {
        const Expr right = b.load({rows(k), cols(at[1])});
        acc = dot(a.load({rows(at[0]), cols(k)}), has_stray_transpose ? transpose(right) : right, acc);
      });
      out.store({rows(at[0]), cols(at[1])}, acc);
    });
  });
}

TEST(Grids, TakeSeveralAxesWhichMustLineUp) {
  EXPECT_THAT(run(product(false), {from_one(3, 3), from_one(3, 1)}, F32, {3, 1}), ElementsAre(14, 32, 50));
  EXPECT_REFUSED(CompileError, "do not line up", product(true));
}

TEST(Loops, RunBackwardsAndWhileAConditionHolds) {
  const Kernel kernel = single([](const Ref& x, const Ref& y) {
    Var digits(0.0), value(x.at({0, 4})), halvings(0);
    loop(tiled(x.size(1), 2).reversed(), [&](const TileRange& r) {
      digits = 10 * digits + to_scalar(sum(x.load({0, cols(r)}), 1));
    });
    loop_while([&] { return value > 0.01; },
               [&] {
                 value = value / 2;
                 halvings += 1;
               });
    y.set({0, 0}, digits);
    y.set({0, 1}, halvings);
  });
  EXPECT_THAT(run(kernel, {from_one(1, 5)}, F32, {1, 2}), ElementsAre(573, 9));
}

TEST(Sums, WidenUnlessGivenADtype) {
  const Kernel kernel = trace_kernel("sums", [] {
    const Ref x = input(I32, {4}), y = output(I64, {2});
    grid(1, [&](const Expr&) {
      y.store({0}, sum(x.load({cols(0, 4)}), 1));
      y.store({1}, sum(x.load({cols(0, 4)}), 1, I32));
    });
  });
  EXPECT_THAT(run(kernel, {filled_array(I32, {4}, 1 << 30)}, I64, {2}), ElementsAre(0x1p32, 0));
}

TEST(Interpreter, ReportsStepsThatRace) {
  const Kernel kernel = trace_kernel("race", [] {
    const Ref y = output(I64, {2});
    grid(4, [&](const Expr& i) { y.set({i % 2}, i); });
  });
  const Array y = filled_array(I64, {2}, 0);
  const std::vector<Argument> arguments{y};
  EXPECT_REFUSED(std::invalid_argument, "two steps of grid 0 write element [0] of argument 0",
                 kernel.interpret(arguments));
}

}  // namespace
}  // namespace zellige::test::ranges_test
