// Packed sequences on the host and on the test GPU. The reference is float64 attention over all tokens, under a mask.
#include "zellige/varlen.h"

#include <gmock/gmock.h>

#include "emulator/gpu.h"
#include "kernels/attention/reference_gradients.h"
#include "runtime/cuda/nvrtc.h"
#include "zellige/target.h"

namespace zellige::test {
namespace {

using lang::Expr;
using Bounds = std::vector<int32_t>;

ArrayView view_of(const Bounds& values) { return {values.data(), DType::I32, {std::ssize(values)}}; }

// From [1, H, T, ...] to [T, H, ...], and back.
ArrayView by_token(const ArrayView& array) {
  const ArrayView swapped = array.swap_axes(1, 2);
  return {array.data,
          array.dtype,
          {swapped.shape.begin() + 1, swapped.shape.begin() + array.rank},
          {swapped.strides.begin() + 1, swapped.strides.begin() + array.rank},
          array.device};
}
Array by_head(const Array& array) { return {array.insert_axis(0).swap_axes(1, 2), array.owner()}; }

struct Batch {
  Bounds cu_q{3, 73, 73, 74, 215, 220}, cu_kv{2, 152, 161, 194, 323, 323};
  int64_t queries = 231, keys = 330;

  Training tokens(DType dtype, int64_t depth) const { return Training({queries, keys, depth, depth, 1, 2, 1, dtype}); }

  // `within` gets sequences and positions within them.
  Reference over_all_tokens(const Reference& within) const {
    const auto sequence_of = [](const Bounds& cu, int64_t token) {
      return std::ranges::upper_bound(cu, token) - cu.begin() - 1;
    };
    Reference all;
    all.visible = [=, this](int64_t, int64_t h, int64_t i, int64_t j) {
      const int64_t b = sequence_of(cu_q, i);
      if (b < 0 || i >= cu_q.back() || b != sequence_of(cu_kv, j)) return false;
      return !within.visible || within.visible(b, h, i - cu_q[b], j - cu_kv[b]);
    };
    all.score = [=, this](double score, int64_t, int64_t h, int64_t i, int64_t j) {
      const int64_t b = sequence_of(cu_q, i);
      return within.score ? within.score(score, b, h, i - cu_q[b], j - cu_kv[b]) : score;
    };
    return all;
  }
};

struct Passes {
  Array out, lse;
  AttentionGradients gradients;
};

// On the host if there is no GPU. On one, neither pass may leave its stream or make the host wait.
Passes run_passes(const Gpu* gpu, const Batch& batch, const Training& x, AttentionOptions options) {
  const auto put = [&](const ArrayView& array) { return gpu != nullptr ? gpu->put(array) : Array(array, nullptr); };
  const auto fetch = [&](const Array& array) { return by_head(gpu != nullptr ? gpu->fetched(array) : array); };
  const Array q = put(by_token(x.q)), k = put(by_token(x.k)), v = put(by_token(x.v));
  const Array d_out = put(by_token(x.d_out)), d_lse = put(by_token(x.d_lse));
  const Array cu_q = put(view_of(batch.cu_q)), cu_kv = put(view_of(batch.cu_kv));
  options.return_lse = true;
  if (gpu != nullptr) {
    options.stream = gpu->stream();
    emulator::counters() = {};
  }
  const AttentionResult result = varlen_attention(q, k, v, {cu_q, cu_kv}, options);
  const AttentionGradients got = varlen_attention_backward({d_out, d_lse}, result, q, k, v, {cu_q, cu_kv}, options);
  if (gpu != nullptr) {
    EXPECT_EQ(emulator::counters().host_waits, 0);
    EXPECT_THAT(emulator::counters().streams, testing::Each(gpu->stream().handle));
  }
  return {fetch(result.out), fetch(result.lse), {fetch(got.q), fetch(got.k), fetch(got.v)}};
}

testing::AssertionResult trains(const Gpu* gpu, const Batch& batch, const Training& x, const AttentionOptions& options,
                                const Reference& within = {}) {
  const Passes got = run_passes(gpu, batch, x, options);
  const Reference reference = batch.over_all_tokens(within);
  if (testing::AssertionResult close = matches(got.out, got.lse, x.q, x.k, x.v, reference); !close) return close;
  return matches(got.gradients, x.exact(reference));
}

constexpr auto kBySequence = [](auto b, auto h, auto i, auto j) { return j <= i + 20 * b + h; };

TEST(Varlen, FunctionsGetTheSequenceAndPositionsInIt) {
  const Batch batch;
  const AttentionOptions options{.mask = kBySequence,
                                 .score = [](const Expr& s, const Expr& b, const Expr&, const Expr& i, const Expr& j) {
                                   return s + (j - i) * b * 0.01;
                                 }};
  const auto score = [](double s, int64_t b, int64_t, int64_t i, int64_t j) {
    return s + 0.01 * static_cast<double>((j - i) * b);
  };
  EXPECT_TRUE(trains(nullptr, batch, batch.tokens(DType::F32, 16), options, {kBySequence, score}));
}

TEST(VarlenGpu, HopperKeepsItsTensorCoresAndTma) {
  const Gpu gpu;
  const Batch batch;
  EXPECT_TRUE(trains(&gpu, batch, batch.tokens(DType::BF16, 128), {.mask = kBySequence}, {kBySequence}));
  EXPECT_TRUE(used_wgmma_and_tma());
  EXPECT_TRUE(trains(&gpu, batch, batch.tokens(DType::BF16, 64), {.deterministic = true}));
}

TEST(VarlenGpu, ALargeTotalInlinesTheMask) {
  constexpr int32_t kTokens = 8192;
  const Gpu gpu;
  const Bounds cu{kTokens - 150, kTokens - 80, kTokens};
  const Example x({kTokens, kTokens, 16, 16, 1, 1, 1});
  const Array q = gpu.put(by_token(x.q)), k = gpu.put(by_token(x.k)), v = gpu.put(by_token(x.v));
  const Array bounds = gpu.put(view_of(cu));
  const Array out = varlen_attention(q, k, v, {bounds}, {.mask = kBySequence, .stream = gpu.stream()}).out;
  const Batch batch{cu, cu};
  const Reference reference = batch.over_all_tokens({kBySequence});
  const auto tail = [](ArrayView array) {
    array.data = static_cast<float*>(array.data) + (kTokens - 200) * array.strides[2];
    array.shape[2] = 200;
    return array;
  };
  const auto visible = [&](int64_t b, int64_t h, int64_t i, int64_t j) {
    return reference.visible(b, h, i + kTokens - 200, j + kTokens - 200);
  };
  EXPECT_TRUE(matches(tail(by_head(gpu.fetched(out))), {}, tail(x.q), tail(x.k), tail(x.v), {visible}));
}

TEST(VarlenGpu, AmpereDecodes) {
  const Gpu gpu("sm_86");
  const Batch batch{{0, 1, 2, 2, 3}, {0, 150, 151, 160, 230}, 4, 233};
  EXPECT_TRUE(trains(&gpu, batch, batch.tokens(DType::F16, 64), {}));
}

TEST(VarlenGpu, BoundsThatRunBackwardsGiveNan) {
  const Gpu gpu;
  const Batch batch{{0, 20, 40, 30, 50}, {0, 20, 40, 45, 50}, 50, 50};
  const Passes got = run_passes(&gpu, batch, batch.tokens(DType::F32, 16), {});
  for (int64_t token = 0; token < 50; ++token) {
    EXPECT_EQ(std::isnan(get(got.out, {0, 1, token, 15})), token >= 30) << token;
    EXPECT_EQ(std::isnan(get(got.lse, {0, 1, token})), token >= 30) << token;
    EXPECT_EQ(std::isnan(get(got.gradients.q, {0, 1, token, 15})), token >= 30) << token;
    EXPECT_EQ(std::isnan(get(got.gradients.v, {0, 0, token, 15})), token >= 20) << token;
  }
}

TEST(VarlenGpu, HopperSpillsLittle) {
  if (!has_nvrtc()) GTEST_SKIP() << "needs NVRTC";
  const Batch batch;
  const Training x = batch.tokens(DType::BF16, 128);
  const ArrayView q = by_token(x.q), k = by_token(x.k), v = by_token(x.v);
  const PackedSequences sequences{view_of(batch.cu_q), view_of(batch.cu_kv)};
  const AttentionOptions options{.mask = masks::causal()};
  const auto check = [](const AttentionListing& listing, int most_spilt) {
    EXPECT_THAT(listing.explanation, testing::Not(testing::HasSubstr("not simplified")));
    const runtime::cuda::Resources resources = runtime::cuda::resources_of(listing.source, "sm_90a");
    EXPECT_LE(resources.spill_bytes + resources.stack_bytes, most_spilt) << resources.log;
    EXPECT_FALSE(resources.wgmma_serialized || resources.setmaxnreg_ignored) << resources.log;
  };
  check(explain_varlen_attention(q, k, v, sequences, options, "sm_90a"), 0);
  // It spills nine registers, which are counted as stores, as loads and as stack.
  check(explain_varlen_attention_backward(q, k, v, sequences, options, "sm_90a"), 108);
}

}  // namespace
}  // namespace zellige::test
