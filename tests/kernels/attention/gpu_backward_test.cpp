// Attention's gradients on a GPU against float64: on the emulator, or on hardware with ZELLIGE_TEST_GPU=1.
#include <gmock/gmock.h>

#include "attention/call.h"
#include "emulator/gpu.h"
#include "kernels/attention/gpu_training.h"
#include "runtime/executable.h"
#include "zellige/recording.h"
#include "zellige/zellige.h"

namespace zellige::test::gpu_backward_test {
namespace {

using lang::Expr;
using lang::Table;
using enum DType;

// Most tests share these head sizes, and so their kernels.
Sizes small(int64_t queries, int64_t keys, int64_t batch = 1, int64_t heads = 2, int64_t kv_heads = 1) {
  return {queries, keys, 16, 16, batch, heads, kv_heads, BF16};
}

TEST(GpuBackward, TakesAnyLengths) {
  const Gpu gpu;
  for (const auto& [queries, keys] : {std::pair(0, 5), {5, 0}, {1, 1}, {1, 260}, {64, 128}, {65, 129}, {258, 2}}) {
    const Training x(small(queries, keys));
    EXPECT_TRUE(trains(gpu, x, {})) << queries << " x " << keys;
    EXPECT_TRUE(trains(gpu, x, {.mask = kCausal}, {kCausal})) << queries << " x " << keys;
  }
}

TEST(GpuBackward, UsesTensorCoresAtAlignedHeadSizes) {
  const Gpu gpu;
  for (const auto& [depth, width, dtype] : {std::tuple(128, 128, BF16), {256, 256, BF16}, {192, 128, F16}}) {
    const Training x({140, 135, depth, width, 1, 1, 1, dtype});
    EXPECT_TRUE(trains(gpu, x, {.mask = kModulo, .deterministic = dtype == F16}, {kModulo})) << depth;
    EXPECT_TRUE(used_wgmma_and_tma()) << depth;
  }
}

TEST(GpuBackward, TakesOddAndLargeHeadSizesAndFloat32) {
  const Gpu gpu;
  for (const auto& [depth, width, dtype] : {std::tuple(3, 40, F16), {512, 512, BF16}, {5, 130, F32}}) {
    const Training x({70, 75, depth, width, 1, 1, 1, dtype});
    EXPECT_TRUE(trains(gpu, x, {.mask = kModulo, .deterministic = dtype == F32}, {kModulo})) << depth;
  }
}

TEST(GpuBackward, UsesMmaOnOtherGpus) {
  for (const auto& [target, heads, depth, width, dtype] : {std::tuple("sm_80", 2, 64, 64, BF16),
                                                           {"sm_86", 1, 128, 128, BF16},
                                                           {"sm_86", 1, 192, 128, F16},
                                                           {"sm_86", 1, 256, 256, BF16}}) {
    const Training x({140, 70, depth, width, 1, heads, 1, dtype});
    EXPECT_TRUE(trains(Gpu(target), x, {.mask = kModulo, .deterministic = dtype == F16}, {kModulo})) << depth;
    const emulator::Counters& counters = emulator::counters();
    EXPECT_EQ(counters.mmas > 0 && counters.async_copies > 0, Gpu::is_emulated()) << depth;
    EXPECT_EQ(counters.bank_conflicts, 0) << depth;
  }
}

// Blocks of keys with no, one and several visits follow each other, and differently for each head of a group.
TEST(GpuBackward, GivesNothingToRowsAndKeysThatAreHidden) {
  const auto sparse = [](auto b, auto h, auto i, auto j) {
    return (b == 0) & ((j + 128 * ((h + 1) >> 2)) % 256 < 128) & (i != 2) & (i < 30 + (j >> 1) + 40 * h);
  };
  const Training x(small(200, 400, 2, 4, 2));
  const Gpu gpu;
  const AttentionGradients got = gradients_on(gpu, x, {.mask = sparse});
  EXPECT_TRUE(matches(got, x.exact({sparse})));
  EXPECT_EQ(get(got.q, {0, 1, 2, 5}), 0);
  EXPECT_EQ(get(got.k, {0, 0, 200, 5}), 0);
}

TEST(GpuBackward, PlansListsOfBlocksOnTheDeviceOrEvaluatesThemInline) {
  const Gpu gpu;
  const Training x(small(150, 300));
  const Array lists = listed_array(I32, {4, 3}, {2, 0, 2, -1, -1, -1, 1, -1, 0, 2, 1, 0}),
              lists_on_gpu = gpu.put(lists);
  const AttentionOptions options{.mask = masks::blocks(Table(lists_on_gpu), 40, 128) & masks::causal(200),
                                 .return_lse = true,
                                 .stream = gpu.stream()};
  const Reference reference{[&](auto, auto, auto i, auto j) {
    return j <= i + 200 && std::ranges::any_of(std::array{0, 1, 2}, [&](int slot) {
             return integer_at(lists, {i / 40, slot}) == j / 128;
           });
  }};
  EXPECT_TRUE(attends(gpu, x, options, reference));
  EXPECT_TRUE(trains(gpu, x, options, reference));

  const Array q = gpu.put(x.q), k = gpu.put(x.k), v = gpu.put(x.v), d_out = gpu.put(x.d_out), d_lse = gpu.put(x.d_lse);
  const Array dq = gpu.put(x.q), dk = gpu.put(x.k), dv = gpu.put(x.v), out = gpu.put(x.d_out), lse = gpu.put(x.d_lse);
  const attend::Problem problem(q, k, v, options);
  const Target target = runtime::cuda_target(gpu.device());
  attend::ForwardCall(problem, {out, lse}, target, 0).run(gpu.stream());
  attend::BackwardCall(problem, {dq, dk, dv}, {out, lse}, {d_out, d_lse}, target, 0).run(gpu.stream());
  EXPECT_TRUE(matches({gpu.fetched(dq), gpu.fetched(dk), gpu.fetched(dv)}, x.exact(reference)));
}

TEST(GpuBackward, PlansMasksOnTheDeviceOrEvaluatesThemInline) {
  const Gpu gpu;
  const Training x(small(150, 300));
  const Array limits = array_of(I32, {150}, [](const auto& at) { return at[0] * 37 % 300; });
  const Array limits_on_gpu = gpu.put(limits);
  const Table table(limits_on_gpu);
  const AttentionOptions options{
      .mask = [&](auto, auto, auto i, auto j) { return j < table(i); }, .return_lse = true, .stream = gpu.stream()};
  const ExactGradients exact = x.exact({[&](auto, auto, auto i, auto j) { return j < get(limits, {i}); }});
  EXPECT_TRUE(matches(gradients_on(gpu, x, options), exact));

  const Array q = gpu.put(x.q), k = gpu.put(x.k), v = gpu.put(x.v), d_out = gpu.put(x.d_out), d_lse = gpu.put(x.d_lse);
  const Array dq = gpu.put(x.q), dk = gpu.put(x.k), dv = gpu.put(x.v);
  const AttentionResult result = attention(q, k, v, options);
  const attend::Problem problem(q, k, v, options);
  const Target target = runtime::cuda_target(gpu.device());
  const attend::BackwardCall roomy(problem, {dq, dk, dv}, result, {d_out, d_lse}, target);
  const attend::BackwardCall cramped(problem, {dq, dk, dv}, result, {d_out, d_lse}, target, 2048);
  EXPECT_NE(cramped.kernel().ir(cramped.arguments()), roomy.kernel().ir(roomy.arguments()));
  cramped.kernel()(cramped.arguments(), gpu.stream());
  EXPECT_TRUE(matches({gpu.fetched(dq), gpu.fetched(dk), gpu.fetched(dv)}, exact));
}

TEST(GpuBackward, NeverLetsKeysPastTheirLengthMatter) {
  const Gpu gpu;
  const Training x(small(70, 260, 4));
  const Array lengths = listed_array(I32, {4}, {0, 128, 131, 260}), sinks = listed_array(F32, {2}, {-INFINITY, 3});
  for (const Array* array : {&x.k, &x.v}) {
    for_each_position(*array, [&](const auto& at) {
      if (at[2] >= get(lengths, {at[0]})) set(*array, at, NAN);
    });
  }
  const Array lengths_on_gpu = gpu.put(lengths), sinks_on_gpu = gpu.put(sinks);
  const Reference reference{
      [&](auto b, auto h, auto i, auto j) { return kModulo(b, h, i, j) && j < get(lengths, {b}); },
      [](double s, auto...) { return 2.5 * std::tanh(s / 2.5); }, 0.4, values_of(sinks)};
  for (const bool deterministic : {false, true}) {
    EXPECT_TRUE(trains(gpu, x,
                       {.mask = kModulo,
                        .scale = 0.4,
                        .soft_cap = 2.5,
                        .sinks = sinks_on_gpu,
                        .kv_lens = lengths_on_gpu,
                        .deterministic = deterministic},
                       reference));
  }
}

TEST(GpuBackward, ReachesTablesAndRepeatsItsBitsWhenAskedTo) {
  Sizes sizes = small(140, 390);
  sizes.dtype = F16;
  const Training x(sizes);
  const Array bias = normal_array(F32, {7}, 6), slopes = listed_array(F32, {2}, {0.01, 0});
  const ExactGradients exact = x.exact({.score = [&](double s, auto, auto h, auto i, auto j) {
    return s + get(bias, {(i + j) % 7}) + get(slopes, {h}) * (j % 5);
  }});
  std::vector<double> d_bias(7), d_slopes(2);
  auto d_score = exact.scores.begin();
  for_each_position(ArrayView(nullptr, F32, {2, 140, 390}), [&](const auto& at) {
    d_bias[(at[1] + at[2]) % 7] += *d_score;
    d_slopes[at[0]] += *d_score++ * (at[2] % 5);
  });
  const auto run = [&](bool deterministic, uint64_t seed) {
    const Gpu gpu("sm_90a", seed);
    const Array bias_on_gpu = gpu.put(bias);
    const Score score = [&](const Expr& s, const Expr&, const Expr& h, const Expr& i, const Expr& j) {
      return s + Table(bias_on_gpu)((i + j) % 7) + Table(slopes)(h) * (j % 5);
    };
    const AttentionGradients got =
        gradients_on(gpu, x, {.score = score, .deterministic = deterministic}, {bias_on_gpu, slopes});
    EXPECT_TRUE(matches(got, exact));
    EXPECT_TRUE(is_close("bias", got.tables[0], d_bias, F16));
    EXPECT_TRUE(is_close("slopes", got.tables[1], d_slopes, F16));
    return std::vector{values_of(got.q), values_of(got.k), values_of(got.v), values_of(got.tables[0]),
                       values_of(got.tables[1])};
  };
  run(false, 1);
  EXPECT_TRUE(run(true, 2) == run(true, 3));
}

TEST(GpuBackward, ReadsAndWritesBshd) {
  const Gpu gpu;
  const Training x(small(70, 140, 2, 4, 2));
  const auto put = [&](const Array& array) {
    const ArrayView swapped = array.swap_axes(1, 2);
    return gpu.put(array_of(BF16, {swapped.shape.begin(), swapped.shape.begin() + 4},
                            [&](const auto& at) { return get(swapped, at); }));
  };
  const auto fetched = [&](const Array& array) {
    const Array host = gpu.fetched(array);
    return Array(host.swap_axes(1, 2), host.owner());
  };
  const Array q = put(x.q), k = put(x.k), v = put(x.v), d_out = put(x.d_out);
  const AttentionOptions options{.mask = kCausal, .layout = Layout::BSHD, .return_lse = true, .stream = gpu.stream()};
  const AttentionGradients got = attention_backward({d_out}, attention(q, k, v, options), q, k, v, options);
  EXPECT_TRUE(
      matches({fetched(got.q), fetched(got.k), fetched(got.v)}, exact_gradients({x.d_out}, x.q, x.k, x.v, {kCausal})));
}

// Records both passes of one sample for Hopper, as JAX does, and maps them over the batch.
testing::AssertionResult replays(const Gpu& gpu, const Sizes& s) {
  const Training x(s);
  const auto sample = [](const Array& array) {
    return abstract_array(array.dtype, {array.shape.begin() + 1, array.shape.begin() + array.rank});
  };
  const ArrayView q = sample(x.q), k = sample(x.k), v = sample(x.v), d_out = sample(x.d_out);
  const ArrayView dq = sample(x.q), dk = sample(x.k), dv = sample(x.v);
  const Recorded recorded = record("sm_90a", {q, k, v, d_out}, {dq, dk, dv}, [&](const Stream& on) {
    const AttentionOptions options{.mask = kCausal, .return_lse = true, .stream = on};
    attention_backward_into({dq, dk, dv}, {d_out}, attention(q, k, v, options), q, k, v, options);
  });
  const Recording batched = recorded.recording.batched({s.batch}, {1, 1, 1, 1}, 3);

  std::vector<Array> arrays = {gpu.put(x.q), gpu.put(x.k), gpu.put(x.v), gpu.put(x.d_out)};
  for (const Array& constant : recorded.constants) arrays.push_back(gpu.put(constant));
  const size_t first = arrays.size();
  arrays.insert(arrays.end(), {gpu.put(x.q), gpu.put(x.k), gpu.put(x.v)});
  while (arrays.size() < batched.bytes.size())
    arrays.push_back(Array::empty(U8, {batched.bytes[arrays.size()]}, gpu.device(), gpu.stream()));
  std::vector<Recording::Buffer> buffers;
  buffers.reserve(arrays.size());
  for (const Array& array : arrays) buffers.push_back({array.data, array.size() * bytes_of(array.dtype)});
  Recording::parse(batched.serialize()).run(buffers, gpu.device(), gpu.stream());
  return matches({gpu.fetched(arrays[first]), gpu.fetched(arrays[first + 1]), gpu.fetched(arrays[first + 2])},
                 exact_gradients({x.d_out}, x.q, x.k, x.v, {kCausal}));
}

TEST(GpuBackward, ARecordingForHopperRunsBatchedThereAndOnAnOlderGpu) {
  EXPECT_TRUE(replays(Gpu(), small(70, 140, 3)));
  EXPECT_TRUE(used_wgmma_and_tma());
  EXPECT_TRUE(replays(Gpu("sm_80"), small(70, 70, 2)));
}

}  // namespace
}  // namespace zellige::test::gpu_backward_test
