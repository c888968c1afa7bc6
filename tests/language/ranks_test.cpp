#include "harness.h"

namespace zellige::test::ranks_test {
namespace {

using namespace lang;
using enum DType;

// Three planes are unrolled, and five are a loop.
class Ranks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Planes, Ranks, testing::Values(3, 5));

Array cube(const std::vector<int64_t>& shape) {
  return array_of(F32, shape, [](const auto& at) { return 1 + (at[0] * 7 + at[1] * 3 + at[2] * at[2]) % 5; });
}

TEST_P(Ranks, AVarAddsUpBatchedProducts) {
  const Kernel kernel = trace_kernel("gram", [] {
    const Ref x = input(F32, {kAnySize, 6, kAnySize}), y = output(F32, {kAnySize, 6, 6});
    grid(tiled(x.size(0), GetParam()), [&](const TileRange& batch) {
      Var total(full({batch, 6, 6}, 0.0));
      loop(tiled(x.size(2), 8), [&](const TileRange& depth) {
        const Expr part = x.load({along(0, batch), along(1, 0, 6), along(2, depth)}) + 1;
        total = dot(part, transpose(part), total);
      });
      y.store({along(0, batch), along(1, 0, 6), along(2, 0, 6)}, total);
    });
  });
  const Array x = cube({7, 6, 19});
  const Array expected = array_of(F32, {7, 6, 6}, [&](const auto& at) {
    double total = 0;
    for (int k = 0; k < 19; ++k) total += (get(x, {at[0], at[1], k}) + 1) * (get(x, {at[0], at[2], k}) + 1);
    return total;
  });
  EXPECT_EQ(run(kernel, {x}, F32, {7, 6, 6}), values_of(expected));
}

TEST_P(Ranks, AnUnrolledLoopKeepsThePlanesThatASliceMisses) {
  const int planes = GetParam();
  const Kernel kernel = trace_kernel("by_remainder", [&] {
    const Ref x = input(F32, {kAnySize, 5, 6}), y = output(F32, {6, planes});
    grid(1, [&](const Expr&) {
      Var total(full({planes, 5, 6}, 0.0));
      unrolled_loop(0, 3, [&](int step) {
        total += x.load({along(0, step * planes, planes), along(1, 0, 5), along(2, 0, 6)}) + 1;
      });
      y.store({rows(0, 6), cols(0, planes)}, permute(sum(total, 1), {2, 0}));
    });
  });
  const Array x = cube({2 * planes + 1, 5, 6});
  const Array expected = array_of(F32, {6, planes}, [&](const auto& at) {
    double total = 0;
    for (int64_t plane = at[1]; plane < x.shape[0]; plane += planes)
      for (int row = 0; row < 5; ++row) total += get(x, {plane, row, at[0]}) + 1;
    return total;
  });
  EXPECT_EQ(run(kernel, {x}, F32, {6, planes}), values_of(expected));
}

TEST(RankMistakes, AreNamed) {
  const auto refusal_of = [](const std::function<void(const Expr&)>& use) {
    return [=] { single([&](const Ref&, const Ref&) { use(full({2, 3, 4}, 1.0)); }); };
  };
  const auto says = [](const char* text) { return testing::ThrowsMessage<CompileError>(testing::HasSubstr(text)); };
  EXPECT_THAT(refusal_of([](const Expr& t) { permute(t, {0, 1}); }), says("only sides of 1"));
  EXPECT_THAT(refusal_of([](const Expr& t) { permute(t, {0, 1, 1}); }), says("take it twice"));
  EXPECT_THAT(refusal_of([](const Expr& t) { reshape(t, {2, 1, 1, 3, 4}); }), says("2 to 4 axes"));
  EXPECT_THAT(refusal_of([](const Expr& t) { sum(t, 3); }), says("one of its axes"));
  EXPECT_THAT(refusal_of([](const Expr& t) { observe("t", t); }), says("a scalar or a matrix is needed"));
  EXPECT_THAT(refusal_of([](const Expr& t) { broadcast_to(t, {3, 3, 4}); }), says("do not broadcast"));
}

}  // namespace
}  // namespace zellige::test::ranks_test
