#include <cmath>

#include "harness.h"

namespace zellige::test::language_test {
namespace {

using namespace lang;
using enum DType;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::ElementsAreArray;

TEST(Padding, StaysOutOfReductions) {
  const Kernel kernel = single([](const Ref& x, const Ref& y) {
    const Expr tile = x.load({rows(0, 2), cols(0, 8)});
    const Expr centred = tile - sum(tile, 1) / x.size(1);
    y.store({rows(0, 2), 0}, sum(centred * centred, 1) / x.size(1));
    y.store({rows(0, 2), 1}, min(tile, 1));
    y.store({rows(0, 2), 2}, max(-tile, 1));
    y.store({0, 3}, sum(sum(tile + 1, 1), 0));
  });
  const Array x = listed_array(F32, {1, 3}, {1, 2, 3});
  EXPECT_THAT(run(kernel, {x}, F32, {2, 4}), ElementsAre(DoubleNear(2.0 / 3, 1e-6), 1, -1, 9, 0, 0, 0, -7));
}

TEST(Padding, StaysOutOfProductsAndIsCarriedThroughLoops) {
  const Kernel kernel = single([](const Ref& x, const Ref& y) {
    Var total(full(4, 4, 0.0)), last(full(4, 4, 0.0));
    loop(0, ceil_div(x.size(1), 4), [&](const Expr& step) {
      last = 1.0 / x.load({rows(0, 4), cols(step * 4, 4)});  // infinite in the padding
      total = dot(last, transpose(last), total);
    });
    y.store({rows(0, 4, valid_count(total, 0)), cols(0, 4, valid_count(total, 1))}, total);
    y.store({2, 2}, sum(sum(last, 1), 0));
  });
  const Array x = array_of(F32, {2, 5}, [](const auto& at) { return at[0] == 0 ? 1 : 0.5; });
  EXPECT_THAT(run(kernel, {x}, F32, {3, 3}), ElementsAre(5, 10, -7, 10, 20, -7, -7, -7, 3));
}

TEST(Vars, SwapAndChangeInNestedBlocks) {
  const Kernel kernel = trace_kernel("fibonacci", [] {
    const Ref y = output(I64, {kAnySize, 2});
    grid(y.size(0), [&](const Expr& n) {
      Var a(0), b(1), even(0);
      loop(0, n, [&](const Expr&) {
        const Expr next = a + b;
        a = b;
        b = next;
        when(a % 2 == 0, [&] { even += a; });
      });
      y.set({n, 0}, a);
      y.set({n, 1}, even);
    });
  });
  EXPECT_THAT(run(kernel, {}, I64, {7, 2}), ElementsAre(0, 0, 1, 0, 1, 0, 2, 2, 3, 2, 5, 2, 8, 10));
}

TEST(Grids, HandResultsOnThroughScratch) {
  const Kernel kernel = trace_kernel("histogram", [] {
    const Ref x = input(U8, {kAnySize}), y = output(I32, {kAnySize});
    const Ref counts = scratch(I32, {y.size(0)});
    grid(y.size(0), [&](const Expr& bin) { counts.set({bin}, 0); });
    grid(ceil_div(x.size(0), 4), [&](const Expr& block) { counts.add_at({x.load({cols(block * 4, 4)})}, 1); });
    grid(1, [&](const Expr&) { y.store({cols(0, 8)}, counts.load({cols(0, 8)})); });
  });
  const Array x = listed_array(U8, {6}, {2, 0, 2, 200, 2, 1});
  EXPECT_THAT(run(kernel, {x}, I32, {3}), ElementsAre(1, 1, 3));
}

TEST(Arithmetic, PromotesAsJaxDoes) {
  trace_kernel("types", [] {
    const auto of = [](DType dtype) { return constant(1, dtype); };
    EXPECT_EQ((of(I32) * of(F32)).dtype(), F32);
    EXPECT_EQ((of(I64) + of(BF16)).dtype(), BF16);
    EXPECT_EQ((of(F16) + of(BF16)).dtype(), F32);
    EXPECT_EQ((of(U8) - of(I8)).dtype(), I16);
    EXPECT_EQ((of(U32) + of(I32)).dtype(), I64);
    EXPECT_EQ((of(BF16) * 0.5).dtype(), BF16);
    EXPECT_EQ((of(I8) + 1).dtype(), I8);
    EXPECT_EQ((of(I8) + 1000).dtype(), I64);
    EXPECT_EQ(true_div(of(I64), 2).dtype(), F32);
  });
}

TEST(Arithmetic, FollowsPython) {
  const Kernel kernel = single([](const Ref& x, const Ref& y) {
    const Expr minus_seven = cast(x.at({0, 0}), I64), real = x.at({0, 0}) - 0.5;
    const Expr results[] = {minus_seven % 3,
                            floor_div(minus_seven, 2),
                            ceil_div(minus_seven, 2),
                            real % 2,
                            floor_div(real, 2),
                            ceil(real),
                            pow(minus_seven, 3),
                            pow(3, -minus_seven),
                            pow(2, minus_seven),
                            pow(-2.0, -minus_seven) > -127,
                            pow(real, 0),
                            cast(cast(minus_seven, U8) + 10, I32)};
    for (int i = 0; i < std::size(results); ++i) y.set({0, i}, results[i]);
  });
  const Array x = filled_array(F32, {1, 1}, -7);
  EXPECT_THAT(run(kernel, {x}, F32, {1, 12}),
              ElementsAreArray<double>({2, -4, -3, 0.5, -4, -7, -343, 2187, 0x1p-7, 0, 1, 3}));
}

TEST(Arithmetic, RoundsAnUnsignedQuotientUp) {
  const Kernel kernel = single([](const Ref& x, const Ref& y) {
    const std::vector<Index> row{0, cols(0, 4)};
    y.store(row, ceil_div(cast(x.load(row), DType::U8), 7));
  });
  EXPECT_EQ(run(kernel, {listed_array(DType::F32, {1, 4}, {0, 7, 8, 255})}, DType::F32, {1, 4}),
            (std::vector<double>{0, 1, 2, 37}));
}

TEST(Language, NamesMistakes) {
  const auto trace = [](const std::function<void(const Expr&)>& body) {
    single([&](const Ref& x, const Ref&) { body(x.load({rows(0, 4), cols(0, 8)})); });
  };
  EXPECT_REFUSED(CompileError, "do not broadcast", trace([](const Expr& t) { t + transpose(t); }));
  EXPECT_REFUSED(CompileError, "use `where`", trace([](const Expr& t) { when(t > 0, [] {}); }));
  EXPECT_REFUSED(CompileError, "ambiguous", trace([](const Expr&) { row_indices(4) / 2; }));
  EXPECT_REFUSED(CompileError, "a Var of int64 is assigned float32", trace([](const Expr&) { Var(0) = 0.5; }));
  EXPECT_REFUSED(CompileError, "outside any grid", trace([](const Expr&) { input(F32, {}); }));
  EXPECT_REFUSED(CompileError, "outside the block", trace([](const Expr& t) {
                   Expr forgotten = t;
                   loop(0, 2, [&](const Expr&) { forgotten = forgotten + 1; });
                   sum(forgotten, 0);
                 }));
  EXPECT_REFUSED(CompileError, "run in parallel", trace_kernel("race", [] {
                   Var total(0);
                   grid(4, [&](const Expr& i) { total += i; });
                 }));
  Expr escaped = 0;
  trace([&](const Expr& t) { escaped = t; });
  EXPECT_REFUSED(CompileError, "only while", escaped + 1);
  EXPECT_REFUSED(CompileError, "that made it", trace([&](const Expr& t) { t + escaped; }));
  EXPECT_REFUSED(CompileError, "identifier", trace_kernel("x() {} //", [] {}));
}

TEST(Function, CapturesWhatItOnlyAddsOrCompares) {
  const auto text = [](int64_t added, int64_t modulus, double factor) {
    return Function::trace({I64}, [&](const auto& x) { return (x[0] + added) % modulus * factor < added; }).text();
  };
  EXPECT_EQ(text(1, 48, 0.5), text(-9000, 48, 3.0));
  EXPECT_NE(text(1, 48, 0.5), text(1, 49, 0.5));
}

TEST(Function, ReadsTablesFromEitherEndAndZeroBeyond) {
  const Table table(listed_array(I16, {3}, {10, 20, 30}));
  const Function function = Function::trace({I64}, [&](const auto& x) { return table(x[0] - 4); });
  const Kernel kernel = trace_kernel("lookup", [&] {
    const Captures lookup(function);
    const Ref y = output(I32, {8});
    grid(1, [&](const Expr&) { y.store({cols(0, 8)}, lookup({col_indices(8)})); });
  });
  EXPECT_THAT(run(kernel, function.captures(), I32, {8}), ElementsAre(0, 10, 20, 30, 10, 20, 30, 0));
}

}  // namespace
}  // namespace zellige::test::language_test
