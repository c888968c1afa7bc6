#include "harness.h"

namespace zellige::test::signature_test {
namespace {

using namespace lang;
using enum DType;
using testing::ElementsAre;

// The sums of each `width` neighbours.
Kernel windows() {
  return trace_kernel("windows", [] {
    const Ref x = input("x", F32, {kAnySize});
    const Expr width = parameter("width", I64);
    const Ref sums = result("sums", F32, {x.size(0) - width + 1}), last = result("last", F32, {});
    grid(tiled(sums.size(0), 2), [&](const TileRange& r) {
      Var total(full(1, r, 0.0));
      loop(0, width, [&](const Expr& j) { total += x.load({cols(r + j)}); });
      sums.store({cols(r)}, total);
      last.set({}, x.at({x.size(0) - 1}));
    });
  });
}

TEST(Signature, BindsByNameAndAllocatesTheResults) {
  const Array x = listed_array(F32, {5}, {1, 2, 3, 4, 5}), own = filled_array(F32, {4}, 0);
  const std::map<std::string, Array> results = call(windows(), {{"width", 3}, {"x", x}});
  EXPECT_THAT(values_of(results.at("sums")), ElementsAre(6, 9, 12));
  EXPECT_THAT(values_of(results.at("last")), ElementsAre(5));
  EXPECT_EQ(call(windows(), {{"x", x}, {"width", 2}, {"sums", own}}).size(), 1);
  EXPECT_THAT(values_of(own), ElementsAre(3, 5, 7, 9));
}

TEST(Signature, NamesWhatIsWrongWithACall) {
  const Array x = filled_array(F32, {5}, 1), other = filled_array(F32, {4}, 0);
  using Error = std::invalid_argument;
  EXPECT_REFUSED(Error, "needs the argument `width`", call(windows(), {{"x", x}}));
  EXPECT_REFUSED(Error, "no parameter `y`; it takes x, width, sums, last", call(windows(), {{"y", x}}));
  EXPECT_REFUSED(Error, "`sums` would have the size -3", call(windows(), {{"x", x}, {"width", 9}}));
  EXPECT_REFUSED(Error, "`sums` must have the size 3, not 4",
                 call(windows(), {{"x", x}, {"width", 3}, {"sums", other}}));
  EXPECT_REFUSED(Error, "call it by position", call(single([](const Ref&, const Ref&) {}), {}));
  EXPECT_REFUSED(CompileError, "a name of its own", trace_kernel("twice", [] {
                   input("x", F32, {});
                   parameter("x", F32);
                 }));
}

TEST(Signature, LetsTheInterpreterReportWhatNothingWrote) {
  const Kernel kernel = trace_kernel("half", [] {
    const Ref y = result("y", F32, {4});
    grid(2, [&](const Expr& i) { y.set({i}, 1.0); });
  });
  const Array y = filled_array(F32, {4}, 0);
  const std::vector<Argument> arguments{y};
  EXPECT_REFUSED(std::invalid_argument, "nothing wrote element [2] of y", kernel.interpret(arguments));
}

TEST(Algorithms, SortScanAndJoinAShortTile) {
  const Kernel kernel = single([](const Ref& x, const Ref& y) {
    const Expr tile = x.load({0, cols(0, 8)});
    const Combine product = [](const auto& a, const auto& b) { return std::vector<Expr>{a[0] * b[0]}; };
    const Expr joined =
        concatenate({top_k(tile, 1, 2).values, scan({tile}, 1, product)[0], reduce({tile}, 1, product)[0]}, 1);
    y.store({0, cols(0, joined.cols())}, joined);
  });
  EXPECT_THAT(run(kernel, {listed_array(F32, {1, 3}, {2, 5, 3})}, F32, {1, 7}), ElementsAre(5, 3, 2, 10, 30, 30, -7));
}

}  // namespace
}  // namespace zellige::test::signature_test
