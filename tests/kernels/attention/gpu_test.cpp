// Attention on a GPU against float64: on the emulator, or on hardware with ZELLIGE_TEST_GPU=1.
#include "emulator/gpu.h"

#include <gmock/gmock.h>

#include "attention/call.h"
#include "kernels/attention/gpu_training.h"
#include "refusal.h"
#include "runtime/executable.h"
#include "runtime/memory.h"
#include "zellige/zellige.h"

namespace zellige::test::gpu_test {
namespace {

using lang::Expr;
using enum DType;

struct Shape {
  int64_t queries = 150, keys = 300, depth = 16, width = 16, batch = 2, heads = 2, kv_heads = 1;
  DType dtype = BF16;
};

// On the host, as [B, H, S, D] with any strides.
struct Operands {
  explicit Operands(const Shape& s = {})
      : q(normal_array(s.dtype, {s.batch, s.heads, s.queries, s.depth}, 1, 0.3)),
        k(normal_array(s.dtype, {s.batch, s.kv_heads, s.keys, s.depth}, 2, -0.5)),
        v(normal_array(s.dtype, {s.batch, s.kv_heads, s.keys, s.width}, 3, 3)) {}

  Array q, k, v;
};

TEST(GpuAttention, PacksHeadsAndSplitsKeysForFewQueries) {
  const auto sparse = [](auto, auto, auto i, auto j) { return (j + i) % 500 < 300; };
  for (const char* target : {"sm_90a", "sm_80"}) {
    const Gpu gpu(target);
    EXPECT_TRUE(attends(gpu, Operands({.queries = 1, .keys = 1100, .batch = 1, .heads = 4}), {})) << target;
    EXPECT_EQ(used_wgmma_and_tma(), !Gpu::is_emulated() || target == std::string("sm_90a"));
    const Operands x({.queries = 3, .keys = 1030, .batch = 1, .heads = 4, .kv_heads = 2});
    EXPECT_TRUE(attends(gpu, x, {.mask = sparse}, {.visible = sparse})) << target;
  }
}

TEST(GpuAttention, TakesAnyLengths) {
  const Gpu gpu;
  for (const auto& [queries, keys] :
       {std::pair(0, 5), {5, 0}, {1, 1}, {1, 300}, {64, 128}, {65, 129}, {257, 2}, {260, 515}}) {
    const Operands x({.queries = queries, .keys = keys, .batch = 1});
    EXPECT_TRUE(attends(gpu, x, {})) << queries << " x " << keys;
    EXPECT_TRUE(attends(gpu, x, {.mask = kCausal}, {kCausal})) << queries << " x " << keys;
  }
}

TEST(GpuAttention, UsesTensorCoresAtEveryAlignedHeadSize) {
  const Gpu gpu;
  for (const auto& [depth, width, dtype] : {std::tuple(64, 64, F16),
                                            {128, 128, BF16},
                                            {256, 256, BF16},
                                            {192, 128, F16},
                                            {80, 40, BF16},
                                            {8, 72, F16},
                                            {512, 512, BF16}}) {
    EXPECT_TRUE(attends(gpu, Operands({130, 200, depth, width, 1, 1, 1, dtype}), {.mask = kModulo}, {kModulo}))
        << depth;
    EXPECT_TRUE(used_wgmma_and_tma()) << depth;
  }
}

TEST(GpuAttention, TakesOddHeadSizesAndFloat32) {
  const Gpu gpu;
  for (const auto& [depth, width, dtype] : {std::tuple(1, 1, BF16),
                                            {3, 40, F16},
                                            {24, 7, BF16},
                                            {257, 300, F16},
                                            {64, 64, F32},
                                            {5, 130, F32},
                                            {512, 512, F32}}) {
    EXPECT_TRUE(attends(gpu, Operands({70, 140, depth, width, 1, 1, 1, dtype}), {.mask = kModulo}, {kModulo})) << depth;
  }
}

TEST(GpuAttention, UsesMmaOnOtherGpus) {
  for (const auto& [target, queries, depth, width, dtype] : {std::tuple("sm_80", 130, 128, 128, BF16),
                                                             {"sm_86", 70, 64, 64, F16},
                                                             {"sm_86", 3, 128, 128, F16},
                                                             {"sm_86", 70, 80, 40, BF16},
                                                             {"sm_86", 70, 256, 256, BF16},
                                                             {"sm_86", 20, 512, 512, BF16},
                                                             {"sm_86", 70, 24, 24, F32}}) {
    const Operands x({queries, 200, depth, width, 1, 1, 1, dtype});
    EXPECT_TRUE(attends(Gpu(target), x, {.mask = kModulo}, {kModulo})) << depth;
    const emulator::Counters& counters = emulator::counters();
    EXPECT_EQ(counters.mmas > 0 && counters.async_copies > 0, Gpu::is_emulated() && dtype != F32) << depth;
    EXPECT_EQ(counters.bank_conflicts, 0) << depth;
  }
}

TEST(GpuAttention, SharesKeysAmongGroupsOfHeads) {
  const Gpu gpu;
  EXPECT_TRUE(attends(gpu, Operands({.queries = 70, .keys = 70, .batch = 3, .heads = 6, .kv_heads = 3}),
                      {.mask = kCausal}, {kCausal}));
}

// Blocks with no, one and several visits follow each other, and the barriers' phases must keep step through them.
TEST(GpuAttention, GivesZeroForRowsAndBlocksThatSeeNothing) {
  const auto sparse = [](auto b, auto h, auto i, auto j) {
    return (b == 0) & ((i + 128 * h) % 256 < 128) & (i != 2) & (2 * j < 200 + i);
  };
  const Operands x({.queries = 520});
  for (uint64_t seed = 0; seed < 3; ++seed) EXPECT_TRUE(attends(Gpu("sm_90a", seed), x, {.mask = sparse}, {sparse}));
  EXPECT_TRUE(attends(Gpu("sm_86"), x, {.mask = sparse}, {sparse}));
  const auto never = [](auto, auto, auto, auto j) { return j < 0; };
  EXPECT_TRUE(attends(Gpu(), x, {.mask = never}, {never}));
}

TEST(GpuAttention, PlansMasksThatReadDeviceArraysOnTheDevice) {
  const Gpu gpu;
  const Operands x({.queries = 300});
  for (const int length : {70, 130}) {
    const Array ids = array_of(I32, {2, 300}, [&](const auto& at) { return at[1] / (length + at[0]); });
    const Array on_gpu = gpu.put(ids);
    const Reference same_document{[&](auto b, auto, auto i, auto j) {
      return j <= i && get(ids, {b, i}) == get(ids, {b, j});
    }};
    EXPECT_TRUE(attends(gpu, x, {.mask = masks::causal() & masks::documents(lang::Table(on_gpu))}, same_document));
    EXPECT_TRUE(!Gpu::is_emulated() || emulator::counters().launches > 1);
    EXPECT_TRUE(
        attends(gpu, x, {.mask = masks::causal(), .q_segment_ids = on_gpu, .kv_segment_ids = on_gpu}, same_document));
    EXPECT_TRUE(attends(gpu, x, {.mask = masks::causal() & masks::documents(lang::Table(ids))}, same_document));
  }
  const Array dense =
      array_of(Bool, {2, 1, 300, 300}, [](const auto& at) { return at[3] < 200 && (at[2] ^ at[3]) % 3 == at[0]; });
  const Array dense_on_gpu = gpu.put(dense);
  EXPECT_TRUE(attends(gpu, x, {.mask = Mask::dense(lang::Table(dense_on_gpu))}, {[&](auto b, auto, auto i, auto j) {
                        return get(dense, {b, 0, i, j}) != 0;
                      }}));
}

TEST(GpuAttention, EvaluatesTheMaskInlineWhenItsBitsDoNotFit) {
  const Gpu gpu;
  const Operands x;
  const Array limits = array_of(I32, {150}, [](const auto& at) { return at[0] * 37 % 300; });
  const Array q = gpu.put(x.q), k = gpu.put(x.k), v = gpu.put(x.v), limits_on_gpu = gpu.put(limits);
  const lang::Table table(limits_on_gpu);
  const AttentionOptions options{.mask = [&](auto, auto, auto i, auto j) { return j < table(i); },
                                 .stream = gpu.stream()};
  const attend::Problem problem(q, k, v, options);
  const Target target = runtime::cuda_target(gpu.device());
  const Array out = gpu.put(filled_array(BF16, {2, 2, 150, 16}, NAN));
  const attend::ForwardCall roomy(problem, {out}, target), cramped(problem, {out}, target, 4096);
  EXPECT_NE(cramped.kernel().ir(cramped.arguments()), roomy.kernel().ir(roomy.arguments()));
  cramped.kernel()(cramped.arguments(), gpu.stream());
  EXPECT_TRUE(
      matches(gpu.fetched(out), {}, x.q, x.k, x.v, {[&](auto, auto, auto i, auto j) { return j < get(limits, {i}); }}));
}

TEST(GpuAttention, APlanServesAnotherStreamAndMayBeDroppedWhileItRuns) {
  const Gpu gpu;
  const Operands x({.queries = 300});
  const Array ids = array_of(I32, {300}, [](const auto& at) { return at[0] / 110; });
  const Array q = gpu.put(x.q), k = gpu.put(x.k), v = gpu.put(x.v);
  const Stream first = gpu.new_stream();
  for (const bool tables_on_gpu : {true, false}) {
    const Array out = gpu.put(filled_array(BF16, {2, 2, 300, 16}, NAN));
    const Array table = tables_on_gpu ? gpu.put(ids) : ids;
    gpu.fetched(q);  // waits, so that the other stream may read the inputs
    AttentionResult earlier;
    {
      const Plan plan(masks::documents(lang::Table(table)), 300, 300, {}, {}, first);
      earlier = attention(q, k, v, {.mask = plan, .stream = first});
      attention_into({out}, q, k, v, {.mask = plan, .stream = gpu.stream()});
    }
    const Reference reference{[](auto, auto, auto i, auto j) { return i / 110 == j / 110; }};
    EXPECT_TRUE(matches(gpu.fetched(out), {}, x.q, x.k, x.v, reference));
    const Array host = Array::empty(BF16, {2, 2, 300, 16});
    copy_span(earlier.out, host.data, Device::cpu(), first);
    EXPECT_TRUE(matches(host, {}, x.q, x.k, x.v, reference));
  }
}

TEST(GpuAttention, NeverLetsKeysPastTheirLengthMatter) {
  const Array lengths = listed_array(I32, {5}, {0, 128, 131, 1, 300});
  const auto inside = [&](auto b, auto, auto, auto j) { return j < get(lengths, {b}); };
  for (const DType dtype : {BF16, F32}) {
    const Operands x({.queries = 70, .batch = 5, .heads = 1, .dtype = dtype});
    for (const Array* array : {&x.k, &x.v}) {
      for_each_position(*array, [&](const auto& at) {
        if (at[2] >= get(lengths, {at[0]})) set(*array, at, NAN);
      });
    }
    const Gpu gpu;
    const Array on_gpu = gpu.put(lengths);
    EXPECT_TRUE(attends(gpu, x, {.kv_lens = on_gpu}, {inside}));
    EXPECT_TRUE(attends(gpu, x, {.mask = kModulo, .kv_lens = on_gpu},
                        {[&](auto b, auto h, auto i, auto j) { return kModulo(b, h, i, j) && inside(b, h, i, j); }}));
  }
}

TEST(GpuAttention, OffsetsQueries) {
  const Gpu gpu;
  const Operands x;
  EXPECT_TRUE(attends(gpu, x, {.mask = masks::window(40), .q_offset = 133},
                      {[](auto, auto, auto i, auto j) { return j <= i + 133 && j >= i + 93; }}));
  const Array offsets = listed_array(I64, {2}, {-140, 61});
  const Array on_gpu = gpu.put(offsets);
  EXPECT_TRUE(attends(gpu, x, {.mask = masks::causal(), .q_offset = on_gpu},
                      {[&](auto b, auto, auto i, auto j) { return j <= i + get(offsets, {b}); }}));
}

TEST(GpuAttention, ScalesCapsScoresAndSinks) {
  const Gpu gpu;
  const Operands x;
  const Array sinks = listed_array(F32, {2}, {-INFINITY, 3}), slopes = listed_array(F32, {2}, {0.125, 0});
  const Array sinks_on_gpu = gpu.put(sinks), slopes_on_gpu = gpu.put(slopes);
  for (const Array* where : {&slopes, &slopes_on_gpu}) {
    const lang::Table table(*where);
    const Score alibi = [&](const Expr& s, const Expr&, const Expr& h, const Expr& i, const Expr& j) {
      return s + table(h) * (j - i);
    };
    EXPECT_TRUE(attends(
        gpu, x,
        {.mask = masks::causal(), .score = alibi, .scale = 0.7, .soft_cap = 2.5, .sinks = sinks_on_gpu, .q_offset = -3},
        {[](auto, auto, auto i, auto j) { return j <= i - 3; },
         [&](double s, auto, auto h, auto i, auto j) {
           return 2.5 * std::tanh(s / 2.5) + get(slopes, {h}) * (j - i + 3);
         },
         0.7, values_of(sinks)}));
  }
  EXPECT_TRUE(attends(gpu, x, {.sinks = sinks_on_gpu}, {.sinks = values_of(sinks)}));
  for (const double scale : {0.0, -0.4, 3.0})
    EXPECT_TRUE(attends(gpu, x, {.mask = kCausal, .scale = scale}, {kCausal, {}, scale}));
  const Score hide = [](const Expr& s, const Expr&, const Expr&, const Expr& i, const Expr& j) {
    return where(i == 7, -INFINITY, where(j < 140, s - 1e30, s));
  };
  EXPECT_TRUE(attends(gpu, x, {.score = hide}, {[](auto, auto, auto i, auto j) { return i != 7 && j >= 140; }}));
}

// Query i has scores near ±1.7 x 2^(lowest + i), as few floats apart as will show. They rise in steps from the last key
// to the first, and so do the values.
Operands with_large_scores(const Shape& shape, int lowest, double scale) {
  Operands x(shape);
  const auto rise = [&](int64_t j) { return (shape.keys - j) * 5 / shape.keys; };
  for_each_position(x.q, [&](const auto& at) {
    const double size = std::ldexp(1, lowest + at[2]);
    const double gap = std::max(size * 0x1p-23, std::exp2(std::floor(-std::log2(scale))));
    set(x.q, at, at[3] == 0 ? (at[1] % 2 ? -1.7 : 1.7) * size * 0x1p-15 : at[3] == 1 ? gap : 0);
  });
  for_each_position(x.k, [&](const auto& at) { set(x.k, at, at[3] == 0 ? 0x1p15 : rise(at[2]) - at[2] % 3); });
  for_each_position(x.v, [&](const auto& at) { set(x.v, at, rise(at[2]) + at[2] % 3 * 2); });
  return x;
}

TEST(GpuAttention, WeighsScoresOfEverySize) {
  const Gpu gpu;
  for (const auto& [scale, lowest] : {std::pair(1.0, 18), {3e10, -20}, {3e-10, 18}}) {
    const Operands x = with_large_scores({.queries = 110, .batch = 1}, lowest, scale);
    EXPECT_TRUE(attends(gpu, x, {.scale = scale}, {.scale = scale})) << scale;
  }
  for (const double scale : {0.7, 1.0, 9.0}) {
    const Operands x = with_large_scores({20, 200, 64, 64, 1, 2, 1, F16}, 11, scale);
    EXPECT_TRUE(attends(gpu, x, {.mask = kModulo, .scale = scale}, {kModulo, {}, scale})) << scale;
  }
}

TEST(GpuAttention, JoinsLargeScoresWithSinksAndAcrossPieces) {
  const Gpu gpu;
  const Operands x = with_large_scores({.queries = 20, .batch = 1}, 10, 1);
  const Array sinks = array_of(F32, {2}, [&](const auto& at) { return get(x.q, {0, at[0], 13, 0}) * 0x1p15 + 8; });
  const Array sinks_on_gpu = gpu.put(sinks);
  EXPECT_TRUE(attends(gpu, x, {.scale = 1, .sinks = sinks_on_gpu}, {.scale = 1, .sinks = values_of(sinks)}));
  const Operands few = with_large_scores({.queries = 1, .keys = 1100, .batch = 1, .heads = 4}, 24, 0.3);
  EXPECT_TRUE(attends(gpu, few, {.scale = 0.3}, {.scale = 0.3}));
}

TEST(GpuAttention, ReadsThroughAnyStrides) {
  const Gpu gpu;
  Operands x;
  const auto view = [](const Array& array, const ArrayView& as) { return Array(as, array.owner()); };
  // Slices of one [B, S, 3 H, D] projection.
  const Array fused = normal_array(BF16, {2, 150, 6, 16}, 4, 0.5);
  ArrayView slice = fused.swap_axes(1, 2);
  slice.shape[1] = 2;
  for (Array* array : {&x.q, &x.k, &x.v}) {
    *array = view(fused, slice);
    slice.data = address_of(slice, {0, 2, 0, 0});
  }
  EXPECT_TRUE(attends(gpu, x, {.mask = kCausal}, {kCausal}));
  EXPECT_TRUE(used_wgmma_and_tma());

  // One head of keys and values, expanded to all samples and heads.
  const int64_t transfers = emulator::counters().tma_transfers;
  Operands expanded = x;
  for (Array* array : {&expanded.k, &expanded.v}) array->strides[0] = array->strides[1] = 0;
  EXPECT_TRUE(attends(gpu, expanded, {.mask = kCausal}, {kCausal}));
  EXPECT_LE(emulator::counters().tma_transfers, transfers);  // no tensor map may have a stride of 0

  const Array transposed = normal_array(BF16, {2, 2, 16, 152}, 5);
  x.k = view(transposed, transposed.swap_axes(2, 3));
  x.k.shape[2] = 150;
  x.v.strides[0] = 0;
  x.q.data = static_cast<uint16_t*>(x.q.data) + 1;
  EXPECT_TRUE(attends(gpu, x, {.mask = kCausal}, {kCausal}));
}

TEST(GpuAttention, WritesBshdResultsAndNothingBesideThem) {
  const Gpu gpu;
  for (const int64_t width : {16, 12}) {
    const Operands x({.width = width});
    const Array q = gpu.put(x.q), k = gpu.put(x.k), v = gpu.put(x.v);
    const Array room = gpu.put(filled_array(BF16, {2, 160, 2, 24}, 77));
    ArrayView out = room;
    out.shape[1] = 150;
    out.shape[3] = width;
    attention_into({out}, q.swap_axes(1, 2), k.swap_axes(1, 2), v.swap_axes(1, 2),
                   {.layout = Layout::BSHD, .stream = gpu.stream()});
    const Array host = gpu.fetched(room);
    out.data = host.data;
    EXPECT_TRUE(matches(out.swap_axes(1, 2), {}, x.q, x.k, x.v));
    int spoiled = 0;
    for_each_position(host,
                      [&](const auto& at) { spoiled += (at[1] >= 150 || at[3] >= width) && get(host, at) != 77; });
    EXPECT_EQ(spoiled, 0) << width;
  }
}

TEST(GpuAttention, RefusesArraysOnMixedDevices) {
  const Gpu gpu;
  const Operands x;
  const Array q = gpu.put(x.q), k = gpu.put(x.k);
  EXPECT_REFUSED(std::invalid_argument, "cpu", attention(q, k, x.v, {.stream = gpu.stream()}));
  EXPECT_EQ(emulator::counters().launches, 0);
}

}  // namespace
}  // namespace zellige::test::gpu_test
