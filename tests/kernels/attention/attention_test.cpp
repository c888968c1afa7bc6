#include <thread>

#include "attention/call.h"
#include "kernels/attention/example.h"
#include "refusal.h"
#include "runtime/executable.h"
#include "zellige/zellige.h"

namespace zellige::test::attention_test {
namespace {

using lang::Expr;
using enum DType;

TEST(Attention, TakesAnyLengths) {
  for (const auto& [queries, keys] :
       {std::pair(0, 5), {5, 0}, {1, 1}, {1, 300}, {17, 63}, {64, 64}, {65, 129}, {130, 2}}) {
    const Example example({queries, keys});
    EXPECT_TRUE(example.check({})) << queries << " x " << keys;
    EXPECT_TRUE(example.check({.mask = kCausal}, {kCausal})) << queries << " x " << keys;
  }
}

TEST(Attention, TakesAnyHeadSizeAndDtype) {
  for (const auto& [depth, width, dtype] : {std::tuple(1, 1, F32), {3, 40, BF16}, {80, 7, F16}, {512, 512, F32}})
    EXPECT_TRUE(Example({70, 70, depth, width, 1, 3, 1, dtype}).check({.mask = kModulo}, {kModulo})) << depth;
}

TEST(Attention, AppliesMasksOfEveryKind) {
  const Example example;
  const auto by_head = [](auto b, auto h, auto i, auto j) { return (j <= i + 20 * b) & (i - j < 9 << h) & (i != 2); };
  EXPECT_TRUE(example.check({.mask = by_head}, {by_head}));
  EXPECT_TRUE(example.check({.mask = Plan(by_head, 150, 211, 2, 4)}, {by_head}));
  EXPECT_TRUE(example.check({.mask = ~masks::window(30, 5) | masks::prefix(3)},
                            {[](auto, auto, auto i, auto j) { return j < i - 30 || j > i + 5 || j < 3; }}));
  const Array dense =
      array_of(Bool, {2, 1, 150, 211}, [](const auto& at) { return at[0] == 0 && (at[2] ^ at[3]) % 3 == 0; });
  EXPECT_TRUE(
      example.check({.mask = Mask::dense(lang::Table(dense)), .q_offset = 7}, {[&](auto b, auto, auto i, auto j) {
                      return get(dense, {b, 0, i, j}) != 0;
                    }}));
}

TEST(Attention, CombinesSegmentsWithAHostMaskAndOffsets) {
  const Array q_ids = array_of(I16, {2, 150}, [](const auto& at) { return at[1] / (40 + at[0]) - 1; });
  const Array kv_ids = array_of(I64, {211}, [](const auto& at) { return at[0] / 70 % 2; });
  const Array offsets = listed_array(I32, {2}, {-9, 61});
  const HostMask causal{[](const HostMask::Strip& strip) {
                          for (int64_t at = 0; at < strip.queries * strip.keys; ++at)
                            strip.visible[at] = at % strip.keys <= strip.first_query + at / strip.keys;
                        },
                        false, false};
  const Reference reference{[&](auto b, auto, auto i, auto j) {
    return j <= i + get(offsets, {b}) && get(q_ids, {b, i}) == get(kv_ids, {j});
  }};
  for (const Mask& mask : {Mask::on_host(causal), masks::causal()})
    EXPECT_TRUE(Example().check({.mask = mask, .q_segment_ids = q_ids, .kv_segment_ids = kv_ids, .q_offset = offsets},
                                reference));
}

TEST(Attention, NeverLetsKeysPastTheirLengthMatter) {
  const Example example({.batch = 5});
  const Array lengths = listed_array(I64, {5}, {0, 64, 131, 1, 211});
  for (const Array* array : {&example.k, &example.v}) {
    for_each_position(*array, [&](const auto& at) {
      if (at[2] >= get(lengths, {at[0]})) set(*array, at, NAN);
    });
  }
  const auto inside = [&](auto b, auto, auto, auto j) { return j < get(lengths, {b}); };
  EXPECT_TRUE(example.check({.kv_lens = lengths}, {inside}));
  EXPECT_TRUE(example.check({.mask = kCausal, .kv_lens = lengths},
                            {[&](auto b, auto h, auto i, auto j) { return j <= i && inside(b, h, i, j); }}));
}

TEST(Attention, ScalesCapsScoresAndSinks) {
  const Example example;
  const Array sinks = listed_array(F32, {4}, {-INFINITY, 0, 3, 200});
  const Array slopes = listed_array(F64, {4}, {0.5, 0.25, 0.125, 0});
  const lang::Table table(slopes);
  const Score alibi = [&](const Expr& s, const Expr&, const Expr& h, const Expr& i, const Expr& j) {
    return s + table(h) * (j - i);
  };
  EXPECT_TRUE(example.check(
      {.mask = masks::causal(), .score = alibi, .scale = 0.7, .soft_cap = 2.5, .sinks = sinks, .q_offset = -3},
      {[](auto, auto, auto i, auto j) { return j <= i - 3; },
       [&](double s, auto, auto h, auto i, auto j) {
         return 2.5 * std::tanh(s / 2.5) + get(slopes, {h}) * (j - i + 3);
       },
       0.7, values_of(sinks)}));
  EXPECT_TRUE(example.check({.sinks = sinks}, {.sinks = values_of(sinks)}));
  for (const double scale : {0.0, -0.4, 1e-42})
    EXPECT_TRUE(example.check({.mask = kCausal, .scale = scale}, {kCausal, {}, scale}));
}

TEST(Attention, GivesTheSameOnEveryTargetAndInTheInterpreter) {
  const Example example({40, 100, 24, 5, 1, 2, 1, BF16});
  const AttentionOptions options{.mask = kModulo};
  std::vector<std::string> targets = runtime::cpu_targets_to_test();
  targets.emplace_back("sm_90a");  // the GPU's schedule, interpreted
  for (const std::string& target : targets) {
    const Array out = filled_array(BF16, {1, 2, 40, 5}, NAN);
    const attend::ForwardCall call(attend::Problem(example.q, example.k, example.v, options), {out}, target);
    target == "sm_90a" ? call.kernel().interpret(call.arguments()) : call.kernel().run_on(target, call.arguments());
    EXPECT_TRUE(matches(out, {}, example.q, example.k, example.v, {kModulo})) << target;
  }
}

TEST(Attention, ReadsAndWritesThroughAnyStrides) {
  const Example example;
  ArrayView reversed = example.k, shared = example.v;
  reversed.data = address_of(example.k, {0, 0, 210, 15});
  reversed.strides[2] *= -1;
  reversed.strides[3] *= -1;
  shared.strides[0] = 0;
  const Array out = filled_array(F32, {2, 150, 4, 16}, NAN), lse = filled_array(F32, {2, 150, 4}, NAN);
  attention_into({out, lse}, example.q.swap_axes(1, 2), reversed.swap_axes(1, 2), shared.swap_axes(1, 2),
                 {.layout = Layout::BSHD});
  EXPECT_TRUE(matches(out.swap_axes(1, 2), lse.swap_axes(1, 2), example.q, reversed, shared));
}

TEST(Attention, CompilesNothingForNewLengthsOffsetsOrWindows) {
  const auto run = [](int64_t n) {
    EXPECT_TRUE(Example({n, n + 3, 16, 16, 1, 1, 1})
                    .check({.mask = masks::window(n / 3), .q_offset = n % 7},
                           {[=](auto, auto, auto i, auto j) { return j <= i + n % 7 && i + n % 7 - j <= n / 3; }}));
  };
  run(100);
  const int64_t before = stats().compiles + stats().disk_hits;
  for (int64_t n = 101; n < 200; n += 9) run(n);
  EXPECT_EQ(stats().compiles + stats().disk_hits, before);
}

TEST(Attention, SharesAPlanAmongThreads) {
  const Example example({90, 90, 9, 9});
  const Plan plan(kModulo, 90, 90);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads)
    thread = std::jthread([&] { EXPECT_TRUE(example.check({.mask = plan}, {kModulo})); });
}

TEST(Attention, RefusesBadInputBeforeAnythingRuns) {
  const Example example;
  const auto like = [&](DType dtype, const std::vector<int64_t>& shape, Device device = {}) {
    return ArrayView(example.k.data, dtype, shape, device);
  };
  const auto with = [&](const AttentionOptions& options) { attention(example.q, example.k, example.v, options); };
  const int64_t before = stats().launches;
  using Invalid = std::invalid_argument;
  EXPECT_REFUSED(Invalid, "all leave out B", attention(like(F32, {4, 16}), example.k, example.v));
  EXPECT_REFUSED(TypeError, "share one dtype", attention(like(F16, {2, 4, 1, 16}), example.k, example.v));
  EXPECT_REFUSED(Invalid, "3 query heads must be a multiple of the 2",
                 attention(like(F32, {2, 3, 1, 16}), example.k, example.v));
  EXPECT_REFUSED(Invalid, "k is on cpu, but q is on cuda:1",
                 attention(like(F32, {2, 4, 1, 16}, Device::cuda(1)), example.k, example.v));
  EXPECT_REFUSED(Invalid, "from 1 to 512", attention(example.q, example.k, like(F32, {2, 2, 211, 513})));
  EXPECT_REFUSED(Invalid, "at most 16777216", attention(like(F32, {2, 4, kMaxLength + 1, 16}), example.k, example.v));
  EXPECT_REFUSED(Invalid, "the plan is for 256 queries", with({.mask = Plan(kCausal, 256, 256)}));
  EXPECT_REFUSED(Invalid, "the plan is for heads=2, not 4", with({.mask = Plan(kCausal, 150, 211, {}, 2)}));
  EXPECT_REFUSED(Invalid, "reads index 210 along axis 0 of the table int32[150]",
                 with({.mask = masks::documents(lang::Table(like(I32, {150})))}));
  EXPECT_REFUSED(Invalid, "does not broadcast", with({.mask = Mask::dense(lang::Table(like(Bool, {151, 1})))}));
  EXPECT_REFUSED(Invalid, "soft_cap must be", with({.soft_cap = 0}));
  EXPECT_REFUSED(Invalid, "scale must be", with({.scale = NAN}));
  EXPECT_REFUSED(Invalid, "[Hq] = [4]", with({.sinks = like(F32, {2})}));
  EXPECT_REFUSED(TypeError, "kv_lens must hold integers", with({.kv_lens = like(F32, {2})}));
  EXPECT_REFUSED(Invalid, "q_offset must be from", with({.q_offset = INT64_MIN}));
  EXPECT_REFUSED(Invalid, "overlaps", attention_into({example.q}, example.q, example.k, example.v));
  EXPECT_REFUSED(CompileError, "must return a boolean", Mask([](auto, auto, auto i, auto j) { return i - j; }));
  EXPECT_EQ(stats().launches, before);
}

}  // namespace
}  // namespace zellige::test::attention_test
