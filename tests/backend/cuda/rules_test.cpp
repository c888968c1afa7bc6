// The five rules of docs/gpu.md, each on the smallest kernels that need it.
#include <limits>

#include "backend/cuda/products.h"

namespace zellige::testing::rules_test {
namespace {

using namespace lang;
using enum DType;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

TEST(Layouts, OperandsOfEitherOrderAndAwkwardShapes) {
  const Product products[] = {{64, 64, 64},
                              {24, 40, 24, {.warpgroups = 1}},
                              {136, 88, 80},
                              {8, 272, 16, {.warpgroups = 1}},
                              {64, 200, 8, {.warpgroups = 2}},
                              {56, 136, 32, {.warpgroups = 3}},
                              {16, 16, 328}};
  for (const Product& p : products) {
    const int m = p.m + 8, n = p.n + 8, k = 2 * p.k + 8;
    const Array c = numbers(F32, {m, n});
    const Array a = numbers(BF16, {m, k}), b = numbers(BF16, {k, n}), a_t = numbers(BF16, {k, m}),
                b_t = numbers(BF16, {n, k});
    const Kernel kernel = matmul(p);
    EXPECT_THAT(expect_exact(kernel, {a, b, c}, {c}), Not(HasSubstr("because")));
    EXPECT_THAT(expect_exact(kernel, {a_t.swap_axes(0, 1), b_t.swap_axes(0, 1), c}, {c}), Not(HasSubstr("because")));
  }
}

TEST(Layouts, RowSplitFragmentIsTheNextLeftOperand) {
  for (const int inner : {64, 21}) {
    const Kernel kernel = trace_kernel("chain", [&] {
      const Ref a = matrix_in(F16), b = matrix_in(F16), c = matrix_out(F32);
      const auto body = [&](const Expr&) {
        const Expr first = dot(a.load({rows(0, 256), cols(0, 32)}), b.load({rows(0, 32), cols(0, inner)}));
        c.store({rows(0, 256), cols(0, 48)}, dot(cast(first + 1, F16), b.load({rows(0, inner), cols(0, 48)})));
      };
      grid(1, body, {.warpgroups = 2});
    });
    const Array a = numbers(F16, {256, 32}), b = numbers(F16, {64, 64}), c = numbers(F32, {256, 48});
    EXPECT_THAT(expect_exact(kernel, {a, b, c}, {c}), HasSubstr("fragment split by rows, left operand in registers"));
  }
}

TEST(Layouts, WideFragmentIsSplitByColumnsAndReducedAcrossWarpgroups) {
  const Kernel kernel = trace_kernel("centre", [] {
    const Ref a = matrix_in(BF16), b = matrix_in(BF16), c = matrix_out(F32);
    grid(2, [&](const Expr& i) {
      const Expr x = dot(a.load({rows(i * 64, 64), cols(0, 16)}), b.load({rows(0, 16), cols(0, 400)}));
      c.store({rows(i * 64, 64), cols(0, 400)}, x - sum(x, 1) + max(x, 0));
    });
  });
  const Array a = numbers(BF16, {100, 16}), b = numbers(BF16, {16, 400}), c = numbers(F32, {100, 400});
  EXPECT_THAT(expect_exact(kernel, {a, b, c}, {c}), HasSubstr("wgmma, fragment split by columns"));
}

TEST(Layouts, ConvertedOperandGoesThroughSharedMemory) {
  const Kernel kernel = trace_kernel("convert", [] {
    const Ref a = matrix_in(F32), b = matrix_in(I8), c = matrix_out(F32);
    grid(1, [&](const Expr&) {
      Var total(full(50, 30, 0.0));
      loop(0, 3, [&](const Expr& k) {
        const Expr left = cast(a.load({rows(0, 50), cols(k * 20, 20)}), BF16);
        total = dot(left, cast(b.load({rows(k * 20, 20), cols(0, 30)}), BF16), total);
      });
      c.store({rows(0, 50), cols(0, 30)}, total);
    });
  });
  const Array a = numbers(F32, {50, 60}), b = numbers(I8, {60, 30}), c = numbers(F32, {50, 30});
  EXPECT_THAT(expect_exact(kernel, {a, b, c}, {c}), AllOf(HasSubstr("wgmma"), HasSubstr("TMA, by the producer")));
}

TEST(Layouts, PlainLayoutSaysWhy) {
  EXPECT_THAT(expect_product({33, 20, 7, {}, F32, F32}, 40, 41, 20), HasSubstr("tf32 is not allowed"));
  EXPECT_THAT(expect_product({16, 16, 16, {}, BF16, F16}, 16, 16, 32),
              HasSubstr("because wgmma needs two operands of one dtype"));
  EXPECT_THAT(expect_product({1, 64, 16}, 2, 64, 32), HasSubstr("because an operand is a vector"));
  EXPECT_THAT(expect_product({128, 272, 16, {.warpgroups = 1}}, 9, 16, 16), HasSubstr("accumulator would take 272"));
  EXPECT_THAT(expect_product({}, 70, 71, 75), AllOf(HasSubstr("multiples of 16 bytes"), HasSubstr("wgmma, fragment")));
}

// Index i sums a[visits[j]] * b over its own run of j, which may be empty.
Kernel visit_blocks(const Schedule& schedule) {
  return trace_kernel("visit", [&] {
    const Ref ends = input(I32, {kAnySize}), visits = input(I32, {kAnySize});
    const Ref a = matrix_in(BF16), b = matrix_in(BF16), c = matrix_out(F32);
    const auto body = [&](const Expr& i) {
      const Expr right = b.load({rows(i, 16), cols(0, 16)});
      Var total(full(128, 16, 0.0));
      when(i != 3, [&] {
        loop(ends.at({i - 1}), ends.at({i}), [&](const Expr& j) {
          total = dot(whole(a.load({rows(visits.at({j}), 128), cols(0, 16)})), right, total);
        });
      });
      c.store({rows(i * 128, 128), cols(0, 16)}, total);
    };
    grid(ends.size(0), body, schedule);
  });
}

TEST(Producer, FollowsLoadedScalarsThroughEmptyVisits) {
  const Array ends = table({0, 3, 3, 4, 4, 4, 4, 4, 4, 9, 10, 10});
  const Array visits = table({5, -7, 190, 0, 33, INT32_MAX, INT32_MIN, 64, 1, 2});
  const Array a = numbers(BF16, {200, 16}), b = numbers(BF16, {32, 16}), c = numbers(F32, {12 * 128, 16});
  EXPECT_THAT(expect_exact(visit_blocks({.dynamic = true}), {ends, visits, a, b, c}, {c}), HasSubstr("from a counter"));
  EXPECT_THAT(expect_exact(visit_blocks({.stages = 1}), {ends, visits, a, b, c}, {c}), HasSubstr("at a fixed stride"));
}

TEST(Producer, LeavesWhatDependsOnTheGridsOwnWrites) {
  const Kernel kernel = trace_kernel("own", [] {
    const Ref a = matrix_in(BF16), x = matrix_out(BF16), start = output(I32, {1}), c = matrix_out(F32);
    const Expr shift = parameter(I32);
    grid(1, [&](const Expr&) {
      const Index i = rows(0, 32), j = cols(0, 32);
      x.store({i, j}, a.load({rows(3, 32), cols(shift, 32)}));
      start.set({0}, 5);
      c.store({i, j}, dot(transpose(x.load({i, j})), a.load({rows(start.at({0}), 32), j})));
    });
  });
  const Array a = numbers(BF16, {40, 40}), x = numbers(BF16, {32, 32}), start = table({0}), c = numbers(F32, {32, 32});
  EXPECT_THAT(expect_exact(kernel, {a, x, start, c, int64_t{3}}, {x, start, c}),
              AllOf(HasSubstr("the grid writes the array"), HasSubstr("depends on memory that the grid writes"),
                    HasSubstr("may not be a multiple of 16 bytes")));
}

TEST(Producer, TakesVectorsInLoops) {
  const Kernel kernel = trace_kernel("vectors", [] {
    const Ref a = matrix_in(BF16), c = matrix_out(F32);
    grid(1, [&](const Expr&) {
      const Expr x = a.load({rows(0, 72), cols(0, 72)});
      Var total(full(72, 72, 0.0));
      loop(0, 4, [&](const Expr& i) {
        const Expr across = whole(a.load({i * 30, cols(i * 8, 72, 70 - i)}));
        const Expr down = whole(a.load({cols(i, 1, i), rows(0, 72)}));
        total += dot(x, x) * cast(across, F32) + cast(down, F32);
      });
      c.store({rows(0, 72), cols(0, 72)}, total);
    });
  });
  const Array a = numbers(BF16, {80, 88}), c = numbers(F32, {72, 72});
  EXPECT_THAT(expect_exact(kernel, {a, c}, {c}), Not(HasSubstr("because")));
}

TEST(Producer, RingsShrinkToFit) {
  EXPECT_THAT(expect_product({128, 128, 192, {.stages = 4}}, 16, 16, 600), HasSubstr("of depth 2"));
}

// The low-level form's lines of one kind or another, without their details.
std::string pipeline_of(const Kernel& kernel, const Arguments& arguments) {
  std::string last_stage;
  cuda::generate(ir::parse(kernel.ir(arguments)), {"sm_90a"},
                 [&](std::string_view, const std::string& printed) { last_stage = printed; });
  std::string text = last_stage.substr(last_stage.find("consumers")), steps;
  for (size_t at = 0; (at = text.find_first_not_of(' ', text.find('\n', at) + 1)) != text.npos;) {
    const std::string line = text.substr(at, text.find('\n', at) - at);
    for (const char* word : {"take", "release", "start %", "for", "}"}) {
      if (line.starts_with(word)) steps += line.substr(0, line.find(' ')) + " ";
    }
    if (line.starts_with("await all")) steps += line.ends_with("dots") ? "await0 " : concat("await", line.back(), " ");
    if (line.find("= reduce") != line.npos) steps += "reduce ";
  }
  return steps;
}

TEST(Waits, AccumulatingDotIsAwaitedAfterItsNextStart) {
  const Array a = numbers(BF16, {64, 64}), c = numbers(F32, {64, 64});
  EXPECT_THAT(pipeline_of(matmul({}), {a, a, c}),
              HasSubstr("for take take start await1 release release } await0 release release"));
  for (const int stages : {1, 2, 3}) {
    for (const int k : {8, 32, 112}) expect_product({64, 16, 16, {.stages = stages}}, 200, 40, k);
  }
}

TEST(Waits, SourceOrderIsThePipeline) {
  const Kernel kernel = trace_kernel("pipeline", [] {
    const Ref x = matrix_in(BF16), y = matrix_in(BF16), c = matrix_out(F32);
    grid(3, [&](const Expr& i) {
      const Expr fixed = whole(x.load({rows(i, 64), cols(0, 16)}));
      Var weights(cast(full(64, 32, 1.0), BF16)), total(full(64, 16, 0.0));
      loop(0, i * 2, [&](const Expr& j) {
        const Expr next = dot(fixed, transpose(whole(x.load({rows(j * 32, 32), cols(0, 16)}))));
        total = dot(weights, whole(y.load({rows(j * 32, 32), cols(0, 16)})), total);
        weights = cast(where(next == max(next, 1), 1.0, 0.0), BF16);
      });
      c.store({rows(i * 64, 64), cols(0, 16)}, total);
    });
  });
  const Array x = numbers(BF16, {128, 16}), y = numbers(BF16, {128, 16}), c = numbers(F32, {192, 16});
  EXPECT_THAT(pipeline_of(kernel, {x, y, c}),
              HasSubstr("take for take start take start await1 release reduce await0 release } release"));
  expect_exact(kernel, {x, y, c}, {c});
}

// Five products over transposed scores: two feed on registers, and one takes a transposed tile and adds by TMA.
TEST(Stores, GradientShapedKernelRunsOnTensorCores) {
  const Kernel kernel = trace_kernel("five_products", [] {
    const Ref q = matrix_in(BF16), k = matrix_in(BF16), v = matrix_in(BF16), g = matrix_in(BF16);
    const Ref bias = matrix_in(F32), dq = matrix_out(F32), dk = matrix_out(BF16), dv = matrix_out(BF16);
    const auto body = [&](const Expr& block) {
      const Index own = rows(block * 128, 128), all = cols(0, 128);
      const Expr keys = whole(k.load({own, all})), values = whole(v.load({own, all}));
      Var k_sum(full(128, 128, 0.0)), v_sum(full(128, 128, 0.0));
      loop(0, ceil_div(q.size(0), 64), [&](const Expr& step) {
        const Expr queries = whole(q.load({rows(step * 64, 64), all})), s = dot(keys, transpose(queries));
        const Expr grads = whole(g.load({rows(step * 64, 64), all})), dp = dot(values, transpose(grads));
        const Expr p = where(s > whole(bias.load({1, cols(step * 64, 64, 140 - step * 64)})) + 40, 1.0, 0.0);
        v_sum = dot(cast(p, BF16), grads, v_sum);
        const Expr ds = cast(p * clamp(dp, -4, 4), BF16), part = dot(transpose(ds), keys);
        k_sum = dot(ds, queries, k_sum);
        dq.atomic_add({rows(step * 64, 64), all}, part);
      });
      dk.store({own, all}, cast(k_sum, BF16));
      dv.store({own, all}, cast(v_sum, BF16));
    };
    grid(ceil_div(k.size(0), 128), body, {.warpgroups = 2, .stages = 2});
  });
  const Array q = numbers(BF16, {150, 128}), g = numbers(BF16, {150, 128}), bias = numbers(F32, {2, 152});
  const Array k = numbers(BF16, {200, 128}), v = numbers(BF16, {200, 128});
  const Array dq = numbers(F32, {150, 128}), dk = numbers(BF16, {200, 128}), dv = numbers(BF16, {200, 128});
  const std::string explanation = expect_exact(kernel, {q, k, v, g, bias, dq, dk, dv}, {dq, dk, dv});
  EXPECT_THAT(explanation, AllOf(Not(HasSubstr("multiply-adds")), HasSubstr("split by columns"),
                                 ContainsRegex("atomic_add[^\n]*TMA"), ContainsRegex("in registers.*in registers")));
}

TEST(Stores, WideFragmentLeavesInRounds) {
  EXPECT_THAT(expect_product({128, 256, 64, {}, F16, F16, F16}, 130, 264, 72), ContainsRegex("store[^\n]*TMA"));
}

// Whatever lies past the valid rows and columns belongs to someone else, and here is NaN.
TEST(Clipping, ShortExtentsNeitherReadNorWritePastThemselves) {
  const Kernel kernel = trace_kernel("ragged", [] {
    const Ref a = matrix_in(BF16), c = matrix_out(F32);
    const Expr start = parameter(I64), height = parameter(I32), width = parameter(I32);
    grid(1, [&](const Expr&) {
      const Expr x = whole(a.load({rows(start, 80, height), cols(0, 72, width)}));
      c.store({rows(start, 72, height), cols(0, 72, width)}, dot(transpose(x), x));
    });
  });
  for (const auto [start, height, width] : {std::array<int64_t, 3>{0, 80, 72},
                                            {8, 33, 13},
                                            {-5, 70, 72},
                                            {60, 80, 64},
                                            {3, 0, 72},
                                            {3, -1, 5},
                                            {int64_t{1} << 32, 80, 72}}) {
    const Array a = numbers(BF16, {100, 96}), c = numbers(F32, {100, 96});
    for (int i = 0; i < a.size(); ++i) {
      if (i / 96 >= start + height || i % 96 >= width) set_number(a, i, std::numeric_limits<double>::quiet_NaN());
    }
    EXPECT_THAT(expect_exact(kernel, {a, c, start, height, width}, {c}), Not(HasSubstr("because")));
  }
}

// TMA stores whole chunks of 16 bytes.
TEST(Clipping, StoreToColumnSliceLeavesItsNeighbours) {
  const Array a = numbers(BF16, {64, 64}), c = numbers(BF16, {64, 64});
  EXPECT_THAT(expect_exact(matmul({.c = BF16}), {a, a, narrowed(c, 43)}, {c}), ContainsRegex("store[^\n]*TMA"));
}

}  // namespace
}  // namespace zellige::testing::rules_test
