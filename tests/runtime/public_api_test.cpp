// What an op's host code relies on, through the public headers alone.
#include <gmock/gmock.h>

#include <thread>

#include "refusal.h"
#include "test_arrays.h"
#include "zellige/zellige.h"

namespace zellige::test::public_api_test {
namespace {

using namespace lang;
using enum DType;

TEST(Target, KnowsEachGpusFacts) {
  // The shared memory is that of NVIDIA's table of compute capabilities, in KiB.
  for (const auto& [name, shared] : {std::pair("sm_70", 96),
                                     {"sm_75", 64},
                                     {"sm_80", 163},
                                     {"sm_86", 99},
                                     {"sm_87", 163},
                                     {"sm_89", 99},
                                     {"sm_90", 227},
                                     {"sm_90a", 227},
                                     {"sm_100", 227},
                                     {"sm_120", 99}}) {
    const Target target(name);
    EXPECT_TRUE(target.is_gpu());
    EXPECT_EQ(target.shared_bytes, shared * 1024) << name;
    EXPECT_EQ(target.has_mma(), name[3] != '7') << name;
    EXPECT_EQ(target.has_wgmma(), target.architecture == "sm_90a");
  }
  EXPECT_EQ(Target("sm_90a").multiprocessors, 132);
  EXPECT_FALSE(Target("avx2").is_gpu() || Target("avx2").has_mma());
  EXPECT_THAT(cpu_targets(), testing::Contains(Target::of(Device::cpu()).architecture));
  for (const char* name : {"sm_", "sm_61", "sm_90b", "sm_090", "sm_-80", "sm_99999999999"})
    EXPECT_REFUSED(std::invalid_argument, "no GPU architecture", Target{name});
}

std::atomic<int> traces = 0;

struct Fill {
  DType dtype;
  int value;
  bool operator==(const Fill&) const = default;
};

void trace_fill(const Fill& options) {
  ++traces;
  const Ref out = output(options.dtype, {kAnySize});
  grid(out.size(0), [&](const Expr& index) { out.set({index}, options.value); });
}

void trace_fill_negated(const Fill& options) { trace_fill({options.dtype, -options.value}); }

double filled_by(const Kernel& kernel, DType dtype = I32) {
  const Array out = Array::empty(dtype, {1});
  kernel.interpret(std::vector<Argument>{out});
  return get(out, {0});
}

TEST(CachedKernel, TracesOnceForEachFunctionAndOptions) {
  const int before = traces;
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(filled_by(cached_kernel("fill", trace_fill, Fill{I32, 3})), 3);
    EXPECT_EQ(filled_by(cached_kernel("fill", trace_fill, Fill{I32, 4})), 4);
    EXPECT_EQ(filled_by(cached_kernel("fill", trace_fill, Fill{F32, 3}), F32), 3);
    EXPECT_EQ(filled_by(cached_kernel("fill", trace_fill_negated, Fill{I32, 3})), -3);
    EXPECT_EQ(filled_by(cached_kernel(
                  "fill",
                  [](int value) {
                    trace_fill({I32, value});
                  },
                  5)),
              5);
    EXPECT_EQ(traces - before, 5);
  }
}

template <class Trace>
constexpr bool kIsTaken = requires(Trace trace) {
  cached_kernel("any", trace);
};

TEST(CachedKernel, TakesNoLambdaThatCaptures) {
  const auto plain = [] {};
  const auto capturing = [value = traces.load()] { trace_fill({I32, value}); };
  EXPECT_TRUE(kIsTaken<decltype(plain)>);
  EXPECT_FALSE(kIsTaken<decltype(capturing)>);
}

TEST(CachedKernel, DropsTheLeastRecentlyUsed) {
  const auto is_traced = [](int value) {
    const int before = traces;
    cached_kernel("many", trace_fill, Fill{I32, value});
    return traces != before;
  };
  for (int value = 0; value < kKernelsKept; ++value) EXPECT_TRUE(is_traced(value));
  EXPECT_FALSE(is_traced(0));
  EXPECT_TRUE(is_traced(-1));
  EXPECT_FALSE(is_traced(0));
  EXPECT_TRUE(is_traced(1));
}

TEST(CachedKernel, GivesThreadsThatMissTogetherOneKernel) {
  std::vector<const std::string*> texts(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(texts.size());
    for (const std::string*& text : texts)
      threads.emplace_back([&text] { text = &cached_kernel("shared", trace_fill, Fill{I32, 1}).text(); });
  }
  EXPECT_THAT(texts, testing::Each(texts[0]));
}

TEST(CachedKernel, KeepsNoTableOfAFunctionAlive) {
  const auto trace = [](const FunctionCode& code) {
    ++traces;
    const Ref out = output(F32, {kAnySize});
    const Captures function(code);
    grid(out.size(0), [&](const Expr& index) { out.set({index}, function({index})); });
  };
  const int before = traces;
  for (const double step : {1.5, -7.0}) {
    std::weak_ptr<void> memory;
    {
      const Array table = filled_array(F32, {5}, 10 * step), out = Array::empty(F32, {5});
      memory = table.owner();
      const Function function = Function::trace({I64}, [&](const auto& at) { return Table(table)(at[0]) + step; });
      std::vector<Argument> arguments{out};
      arguments.insert(arguments.end(), function.captures().begin(), function.captures().end());
      cached_kernel("apply", trace, FunctionCode(function)).interpret(arguments);
      EXPECT_EQ(get(out, {4}), 11 * step);
    }
    EXPECT_TRUE(memory.expired());
  }
  EXPECT_EQ(traces - before, 1);
}

TEST(Memory, ReadsElementsOfAnyStride) {
  const Array numbers = array_of(I16, {3, 4}, [](const auto& at) { return -10 * at[0] - at[1]; });
  EXPECT_EQ(integer_at(numbers.swap_axes(0, 1), {3, 2}), -23);
  EXPECT_EQ(float_at(filled_array(BF16, {2}, 1.5), {1}), 1.5);
  EXPECT_REFUSED(std::invalid_argument, "lies on a GPU", KeptBuffer(Device::cpu(), 16, {}));
}

TEST(Mask, IsRebuiltFromItsPartsOverOtherTables) {
  const Array ids = array_of(I32, {6}, [](const auto& at) { return at[0] / 2; });
  const Array others = array_of(I32, {6}, [](const auto& at) { return at[0] / 3; });
  const Mask rebuilt = Mask::from_parts(Plan(masks::documents(Table(ids)) & masks::causal(), 6, 6).parts());
  const Array visible = Plan(rebuilt.with_tables([&](const Array&) { return Array(others); }), 6, 6).to_dense();
  for (int i = 0; i < 6; ++i)
    for (int j = 0; j < 6; ++j) EXPECT_EQ(get(visible, {0, 0, i, j}), i / 3 == j / 3 && j <= i);
  EXPECT_REFUSED(std::invalid_argument, "plan it first", Mask::on_host({[](const HostMask::Strip&) {}}).parts());
  EXPECT_REFUSED(std::invalid_argument, "boolean function", Mask::from_parts({}));
}

TEST(ShardedAttention, GivesEachPieceItsPartOfTheWhole) {
  constexpr int kChunk = 70;
  const Array q = normal_array(F32, {1, 2, 2 * kChunk, 8}, 1), k = normal_array(F32, {1, 2, 2 * kChunk, 8}, 2);
  const auto chunk_of = [](ArrayView array, int number) {
    array.data = address_of(array, {0, 0, number * kChunk, 0});
    array.shape[2] = kChunk;
    return array;
  };
  const ShardedAttention sharded(chunk_of(q, 0), chunk_of(k, 0), chunk_of(k, 0), 2, 2, {}, {masks::window(20)});
  EXPECT_EQ(sharded.seen({0, 1}), (std::vector<std::vector<bool>>{{true, false}, {true, true}}));

  // The second chunk of queries with the first of keys is the whole call, with the later keys hidden.
  const Array place = array_of(I32, {4}, [](const auto& at) { return at[0] == 2 ? kChunk : 0; });
  const Array piece = attention(chunk_of(q, 1), chunk_of(k, 0), chunk_of(k, 0), sharded.piece(place, {}, true, {})).out;
  const Array whole = attention(q, k, k, {.mask = masks::window(20) & masks::prefix(kChunk)}).out;
  EXPECT_THAT(values_of(piece), testing::Pointwise(testing::DoubleNear(1e-5), values_of(chunk_of(whole, 1))));
  EXPECT_NE(get(piece, {0, 1, 19, 3}), 0);
  EXPECT_REFUSED(std::invalid_argument, "at least one device", ShardedAttention(q, k, k, 2, 0, {}, {}));
}

}  // namespace
}  // namespace zellige::test::public_api_test
