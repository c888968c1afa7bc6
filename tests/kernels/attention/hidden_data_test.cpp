// What a hidden pair holds never matters, and what a visible one holds always shows.
#include "attention/call.h"
#include "kernels/attention/gpu_training.h"
#include "zellige/zellige.h"

namespace zellige::test::hidden_data_test {
namespace {

using lang::Expr;
using enum DType;

// out, dq, dk and dv, on the host.
std::array<Array, 4> train(const Gpu* gpu, const Training& x, AttentionOptions options) {
  if (gpu == nullptr) {
    const AttentionGradients got = x.gradients(options);
    return {attention(x.q, x.k, x.v, options).out, got.q, got.k, got.v};
  }
  const AttentionGradients got = gradients_on(*gpu, x, options);
  options.stream = gpu->stream();
  return {gpu->fetched(attention(gpu->put(x.q), gpu->put(x.k), gpu->put(x.v), options).out), got.q, got.k, got.v};
}

// Documents that straddle blocks, and then padding that sees nothing and that nothing sees.
constexpr int64_t kTokens = 150, kPadding = 140, kLength = 45;
constexpr auto kDocuments = [](auto, auto, auto i, auto j) {
  return (j <= i) & (j >= i - i % kLength) & (i < kPadding);
};

// Fills one token of each array in turn with `junk`. Only its own document may change, and must if the junk is NaN.
void expect_contained(const Gpu* gpu, const Sizes& sizes, const AttentionOptions& options, double junk) {
  const std::array<Array, 4> clean = train(gpu, Training(sizes), options);
  const ExactGradients exact = Training(sizes).exact({kDocuments});
  ASSERT_TRUE(matches({clean[1], clean[2], clean[3]}, exact));
  for (int which = 0; which < 4; ++which) {
    const Training x(sizes);
    const Array& spoilt = *std::array{&x.q, &x.k, &x.v, &x.d_out}[which];
    for_each_position(spoilt, [&](const auto& at) {
      if ((at[2] == 60 && at[3] % 2 == 1) || at[2] >= kPadding) set(spoilt, at, junk);
    });
    const std::array<Array, 4> got = train(gpu, x, options);
    for (int result = 0; result < 4; ++result) {
      int changed = 0, shown = 0;
      for_each_position(got[result], [&](const auto& at) {
        const double value = get(got[result], at), usual = get(clean[result], at);
        const double allowed = (sizes.dtype == F32 ? 1e-5 : 2e-2) * (1 + std::abs(usual));
        (at[2] / kLength == 1 ? shown : changed) += !(std::abs(value - usual) <= allowed);
      });
      EXPECT_EQ(changed, 0) << junk << " in array " << which << ", result " << result;
      const bool is_reached = !(which == 3 && result == 0) && !(which == 2 && result == 3);
      EXPECT_TRUE(!std::isnan(junk) || (shown > 0) == is_reached) << "array " << which << ", result " << result;
    }
  }
}

Sizes sizes_in(DType dtype, int64_t heads = 2) { return {kTokens, kTokens, 16, 16, 1, heads, 1, dtype}; }

const Score kAddsMinusInfinity = [](const Expr& s, const Expr& b, const Expr& h, const Expr& i, const Expr& j) {
  return s + where(kDocuments(b, h, i, j), 0.0, -INFINITY);
};

TEST(HiddenData, StaysInItsDocumentOnACpu) {
  for (const double junk : {double{NAN}, -double{INFINITY}, 3e38}) {
    expect_contained(nullptr, sizes_in(F32), {.mask = kDocuments}, junk);
    expect_contained(nullptr, sizes_in(F32), {.score = kAddsMinusInfinity}, junk);
    expect_contained(nullptr, sizes_in(BF16), {.mask = kDocuments, .deterministic = true}, junk);
  }
}

TEST(HiddenData, StaysInItsDocumentOnAGpu) {
  for (const auto& [target, dtype, deterministic] :
       {std::tuple("sm_90a", BF16, false), {"sm_86", F16, true}, {"sm_86", F32, false}}) {
    const Gpu gpu(target);
    expect_contained(&gpu, sizes_in(dtype, 1), {.mask = kDocuments, .deterministic = deterministic}, NAN);
  }
  const Gpu gpu;
  expect_contained(&gpu, sizes_in(BF16, 1), {.score = kAddsMinusInfinity}, INFINITY);
}

TEST(HiddenData, InTheUnwrittenEndOfACacheLeavesSplitKeysAlone) {
  const auto written = [](auto, auto, auto i, auto j) { return j < 2000 + i; };
  const Example x({3, 2200, 16, 16, 1, 4, 1, BF16});
  for (const Array* array : {&x.k, &x.v}) {
    for_each_position(*array, [&](const auto& at) {
      if (at[2] > 2001) set(*array, at, NAN);
    });
  }
  // Only the last query sees these, and each keeps its sign.
  set(x.v, {0, 0, 2001, 3}, INFINITY);
  set(x.v, {0, 0, 2001, 4}, -INFINITY);
  EXPECT_TRUE(x.check({.mask = written}, {written}));
  EXPECT_TRUE(attends(Gpu(), x, {.mask = written}, {written}));
}

TEST(HiddenData, AVisibleNaNShowsEvenIfItsWeightIsZero) {
  const Example x({70, 70, 16, 16, 1, 1, 1});
  set(x.v, {0, 0, 5, 2}, NAN);
  const Score faint = [](const Expr& s, const Expr&, const Expr&, const Expr&, const Expr& j) {
    return where(j == 5, s - 1e4, s);
  };
  const Array out = attention(x.q, x.k, x.v, {.mask = kCausal, .score = faint}).out;
  for_each_position(out, [&](const auto& at) { EXPECT_EQ(std::isnan(get(out, at)), at[2] >= 5 && at[3] == 2); });
}

TEST(HiddenData, LeavesTheGradientsOfOtherEntriesOfATableAlone) {
  const Array bias = array_of(F32, {kTokens, kTokens},
                              [](const auto& at) { return kDocuments(0, 0, at[0], at[1]) ? 0.0 : -INFINITY; });
  const Score score = [&](const Expr& s, const Expr&, const Expr&, const Expr& i, const Expr& j) {
    return s + lang::Table(bias)(i, j);
  };
  const Training x(sizes_in(F32, 1));
  const std::vector<double> exact = x.exact({kDocuments}).scores;
  set(x.k, {0, 0, 60, 1}, NAN);
  for (const bool deterministic : {false, true}) {
    const Array got = x.gradients({.score = score, .deterministic = deterministic}, {bias}).tables[0];
    int wrong = 0;
    for_each_position(got, [&](const auto& at) {
      const bool is_reached = at[0] >= 60 && at[0] < 2 * kLength && kDocuments(0, 0, at[0], at[1]);
      wrong +=
          is_reached ? !std::isnan(get(got, at)) : !(std::abs(get(got, at) - exact[at[0] * kTokens + at[1]]) < 1e-4);
    });
    EXPECT_EQ(wrong, 0) << deterministic;
  }
}

TEST(HiddenData, AQueryOfNaNGivesKeysPastTheirLengthNoGradient) {
  const Training x({20, 70, 16, 16, 1, 1, 1});
  set(x.q, {0, 0, 3, 0}, NAN);
  const AttentionGradients got = x.gradients({.kv_lens = listed_array(I32, {1}, {30})});
  for (const Array* array : {&got.k, &got.v})
    for_each_position(
        *array, [&](const auto& at) { EXPECT_TRUE(at[2] < 30 ? std::isnan(get(*array, at)) : get(*array, at) == 0); });
}

TEST(HiddenData, CleanDataCompilesAndLaunchesNothingMoreOnACpu) {
  const Training x(sizes_in(F32));
  x.gradients({.mask = kCausal});
  const int64_t before = stats().launches;
  x.gradients({.mask = kCausal});
  EXPECT_EQ(stats().launches - before, 2);
}

TEST(HiddenData, TheCarefulKernelsFitWhereverTheOthersDo) {
  for (const auto& [target, dtype, size] : {std::tuple("sm_90a", BF16, 128),
                                            {"sm_90a", BF16, 256},
                                            {"sm_90a", BF16, 512},
                                            {"sm_90a", F32, 512},
                                            {"sm_86", BF16, 128},
                                            {"sm_86", BF16, 192},
                                            {"sm_86", BF16, 256},
                                            {"sm_86", BF16, 512},
                                            {"sm_86", F32, 128},
                                            {"sm_86", F32, 512},
                                            {"sm_80", BF16, 128},
                                            {"sm_75", F16, 128},
                                            {"sm_75", F16, 512},
                                            {"sm_75", F32, 64},
                                            {"sm_75", F32, 392}}) {
    for (const bool flag : {false, true}) {
      const AllowTf32 precision(flag);
      const Array x = Array::empty(dtype, {1, 2, 130, size}), out = Array::empty(dtype, {1, 2, 130, size});
      const Array dk = Array::empty(dtype, {1, 2, 130, size}), dv = Array::empty(dtype, {1, 2, 130, size});
      const Array lse = Array::empty(F32, {1, 2, 130});
      const AttentionOptions options{.mask = kCausal, .deterministic = flag};
      const attend::Problem problem(x, x, x, options);
      const attend::ForwardCall forward(problem, {out}, target);
      const attend::BackwardCall backward(problem, {out, dk, dv}, {x, lse}, {x}, target);
      EXPECT_NO_THROW(forward.repair_kernel().source(forward.arguments(), target)) << target << " " << size;
      EXPECT_NO_THROW(backward.repair_kernel().source(backward.arguments(), target)) << target << " " << size;
    }
  }
}

// Each query has one key far ahead of the rest, so that key's value gets the whole cotangent. In dq and dk, the
// rounding of the result is multiplied by the huge operands.
TEST(HugeScores, GiveFiniteAndRightGradientsOnTensorCores) {
  for (const char* target : {"sm_90a", "sm_80"}) {
    for (const double size : {3e3, 7e4, 1e15}) {
      const Training x({70, 80, 16, 16, 1, 1, 1, BF16});
      for_each_position(x.q,
                        [&](const auto& at) { set(x.q, at, at[3] == at[2] % 16 ? size * (1 + at[2] / 64.0) : 0); });
      for_each_position(x.k, [&](const auto& at) { set(x.k, at, at[2] == 5 * at[3] ? 0.7 * size : 0); });
      const AttentionGradients got = gradients_on(Gpu(target), x, {.scale = 0.3});
      EXPECT_TRUE(is_close("dv", got.v, x.exact({.scale = 0.3}).v, BF16)) << target << ", " << size;
      for (const Array* array : {&got.q, &got.k})
        EXPECT_TRUE(std::ranges::all_of(values_of(*array), [](double value) { return std::isfinite(value); })) << size;
    }
  }
}

}  // namespace
}  // namespace zellige::test::hidden_data_test
