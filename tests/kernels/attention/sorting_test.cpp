// Sorted tokens on a GPU, and the choice of whether to sort. tests/python/ops/test_sorting.py has the options on a CPU.
#include <gmock/gmock.h>

#include "emulator/gpu.h"
#include "kernels/attention/reference_gradients.h"
#include "masks/token_order.h"
#include "refusal.h"
#include "runtime/memory.h"
#include "zellige/recording.h"
#include "zellige/zellige.h"

namespace zellige::test::sorting_test {
namespace {

using enum DType;

constexpr auto kResidue = [](auto, auto, auto position) { return position % 48; };

Plan sorted_plan(const Mask& mask, const Example& x, const SortBy& sort_by, const Stream& stream = {}) {
  return {mask, x.q.shape[2], x.k.shape[2], x.q.shape[0], {}, stream, sort_by};
}

// Both passes. They must stay on their stream, and never make the host wait.
testing::AssertionResult trains(const Gpu& gpu, const Training& x, AttentionOptions options,
                                const Reference& reference) {
  const Array q = gpu.put(x.q), k = gpu.put(x.k), v = gpu.put(x.v), d_out = gpu.put(x.d_out), d_lse = gpu.put(x.d_lse);
  options.return_lse = true;
  options.stream = gpu.stream();
  emulator::counters() = {};
  const int64_t launches = stats().launches;
  const AttentionResult result = attention(q, k, v, options);
  EXPECT_GE(stats().launches - launches, 6) << "the tokens did not move";
  const AttentionGradients got = attention_backward({d_out, d_lse}, result, q, k, v, options);
  EXPECT_EQ(emulator::counters().host_waits, 0);
  EXPECT_THAT(emulator::counters().streams, testing::Each(gpu.stream().handle));
  if (auto close = matches(gpu.fetched(result.out), gpu.fetched(result.lse), x.q, x.k, x.v, reference); !close)
    return close;
  return matches({gpu.fetched(got.q), gpu.fetched(got.k), gpu.fetched(got.v)}, x.exact(reference));
}

TEST(Sorting, APlanSaysSoAndStillShowsTheFirstOrder) {
  const Plan sorted(kModulo, 1000, 900), unsorted(kModulo, 1000, 900, {}, {}, {}, Sort::Never);
  EXPECT_TRUE(sorted.is_sorted());
  EXPECT_FALSE(unsorted.is_sorted());
  EXPECT_LT(sorted.density(), 0.62);
  EXPECT_THAT(sorted.picture(), testing::HasSubstr("%, sorted by a remainder modulo 48)\n"));
  EXPECT_EQ(values_of(sorted.coverage(100, 90)), values_of(unsorted.coverage(100, 90)));
  EXPECT_REFUSED(CompileError, "an integer or a boolean, not float32",
                 SortKey([](auto, auto, auto at) { return at * 0.5; }));
}

TEST(Sorting, TheDevicesSortIsStable) {
  for (const int64_t length : {1, 7, 8, 9, 64, 513, 5000}) {
    std::mt19937 random(length);
    const Array values =
        array_of(I64, {2, 3, length}, [&](const auto& at) { return (random() % (3 << 4 * at[1]) - 20.0) * 0x1p40; });
    const masking::Order expected = masking::sort_on_host({values}, {2, 3}, length);
    const masking::Order order = masking::sort_on_device(values, {});
    EXPECT_EQ(values_of(order.positions), values_of(expected.positions)) << length;
    EXPECT_EQ(values_of(order.places), values_of(expected.places)) << length;
  }
}

TEST(Sorting, AGpuNeedsLongerCallsThanACpuDoes) {
  const auto sorts = [](const std::string& target, int64_t heads, int64_t length) {
    const ArrayView qkv = abstract_array(BF16, {2, heads, length, 128}),
                    out = abstract_array(BF16, {2, heads, length, 128});
    const auto call = [&](const Stream& stream) {
      attention_into({out}, qkv, qkv, qkv, {.mask = kModulo, .stream = stream});
    };
    return record(target, {qkv}, {out}, call).recording.launches.size() > 2;
  };
  EXPECT_TRUE(sorts("avx2", 16, 1024));
  EXPECT_FALSE(sorts("sm_90a", 16, 1024));
  EXPECT_FALSE(sorts("sm_90a", 1, 4096));
  EXPECT_TRUE(sorts("sm_90a", 16, 4096));
}

TEST(GpuSorting, ScoresSeeTheFirstPositions) {
  const Training x({150, 211, 16, 16, 2, 2, 1, BF16});
  const auto score = [](auto s, auto, auto h, auto i, auto j) { return s + (i * 3 + j) % 7 * 0.25 * (h + 1); };
  const Reference reference{[](auto b, auto h, auto i, auto j) { return kModulo(b, h, i + 5, j); },
                            [&](auto s, auto b, auto h, auto i, auto j) { return score(s, b, h, i + 5, j); }};
  const Gpu gpu;
  EXPECT_TRUE(trains(gpu, x, {.mask = sorted_plan(kModulo, x, kResidue), .score = score, .q_offset = 5}, reference));
}

TEST(GpuSorting, SortsByArraysOnTheDevice) {
  const Training x({150, 150, 16, 16, 2, 2, 1, BF16});
  const Array ids = array_of(I32, {2, 150}, [](const auto& at) { return at[1] * (7 + at[0]) % 11 % 3; });
  const Array lengths = listed_array(I32, {2}, {131, 40});
  for (const Array* array : {&x.k, &x.v}) {
    for_each_position(*array, [&](const auto& at) {
      if (at[2] >= get(lengths, {at[0]})) set(*array, at, NAN);
    });
  }
  const Gpu gpu;
  const lang::Table table(gpu.put(ids));
  const Array lengths_on_gpu = gpu.put(lengths);
  const Plan plan = sorted_plan(
      masks::documents(table), x, [&](auto b, auto, auto at) { return table(b, at); }, gpu.stream());
  EXPECT_TRUE(trains(gpu, x, {.mask = plan, .kv_lens = lengths_on_gpu}, {[&](auto b, auto, auto i, auto j) {
                       return get(ids, {b, i}) == get(ids, {b, j}) && j < get(lengths, {b});
                     }}));
}

TEST(GpuSorting, AGraphKeepsTheOrderOfADroppedPlan) {
  const Example x({150, 211, 16, 16, 2, 2, 1, BF16});
  const Gpu gpu;
  const Array q = gpu.put(x.q), k = gpu.put(x.k), v = gpu.put(x.v), out = gpu.put(x.q);
  std::optional<Plan> plan = sorted_plan(kModulo, x, kResidue);
  const auto call = [&] { attention_into({out}, q, k, v, {.mask = *plan, .stream = gpu.stream()}); };
  call();
  const Graph graph(gpu, call);
  plan.reset();
  copy_span(filled_array(BF16, {2, 2, 150, 16}, NAN), out.data, gpu.device(), gpu.stream());
  graph.replay();
  EXPECT_TRUE(matches(gpu.fetched(out), {}, x.q, x.k, x.v, {kModulo}));
}

}  // namespace
}  // namespace zellige::test::sorting_test
