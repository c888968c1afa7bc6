// That attention's grids fill a GPU, and that every schedule which can be chosen gives the right values.
#include <gmock/gmock.h>

#include "attention/call.h"
#include "attention/gpu_choices.h"
#include "emulator/gpu.h"
#include "kernels/attention/gpu_training.h"
#include "refusal.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/kernel_access.h"
#include "runtime/top_level.h"
#include "zellige/zellige.h"

namespace zellige::test::gpu_schedule_test {
namespace {

using enum DType;
using attend::Pass;

// The indices of the grid that multiplies, or of the one by keys if two do. No array is read.
int64_t blocks_of(Pass pass, const Sizes& s, const AttentionOptions& options, const std::string& target) {
  const auto make = [&](int64_t heads, int64_t tokens) { return Array::empty(BF16, {s.batch, heads, tokens, 128}); };
  const Array q = make(s.heads, s.queries), k = make(s.kv_heads, s.keys), out = make(s.heads, s.queries);
  const Array lse = Array::empty(F32, {s.batch, s.heads, s.queries});
  const attend::Problem problem(q, k, k, options);
  const auto count = [](const auto& call, int grid) {
    const ir::Program& program = runtime::KernelAccess::program_of(call.kernel());
    const ir::Frame frame = runtime::evaluate_top_level(
        program, call.arguments(), [](DType dtype, const auto& shape) { return ArrayView(nullptr, dtype, shape); });
    return frame.scalar(ir::grids(program)[grid]->operands[0]).as_int();
  };
  if (pass == Pass::Forward) return count(attend::ForwardCall(problem, {out}, target), 0);
  const attend::BackwardCall call(problem, {q, k, k}, {out, lse}, {out}, target);
  const bool has_two_passes = target == "sm_90a" && s.keys <= 512;
  return count(call, has_two_passes ? 3 : 1);
}

// The share of the multiprocessors' turns that have a block.
double fullness(int64_t blocks, int multiprocessors) {
  return static_cast<double>(blocks) / static_cast<double>(round_up(blocks, multiprocessors));
}

constexpr std::pair<const char*, int> kGpus[] = {{"sm_90a", 132}, {"sm_80", 108}};

TEST(GpuBlocks, TheBackwardPassFillsTheGpuWithFewKeyHeads) {
  for (const auto& [target, multiprocessors] : kGpus) {
    for (const auto& [heads, kv_heads, queries, keys] : {std::tuple(32, 1, 4096, 4096),
                                                         {8, 1, 4096, 4096},
                                                         {1, 1, 4096, 4096},
                                                         {14, 2, 3001, 3001},
                                                         {8, 8, 16384, 77}}) {
      const Sizes sizes{.queries = queries, .keys = keys, .batch = 1, .heads = heads, .kv_heads = kv_heads};
      for (const AttentionOptions& options : {AttentionOptions(), {.mask = masks::causal()}}) {
        const int64_t blocks = blocks_of(Pass::Backward, sizes, options, target);
        EXPECT_GE(fullness(blocks, multiprocessors), 0.85) << blocks << " for " << heads << " heads on " << target;
      }
    }
    const Sizes large{.queries = 4096, .keys = 4096, .batch = 2, .heads = 8, .kv_heads = 8};
    EXPECT_EQ(blocks_of(Pass::Backward, large, {.mask = masks::causal()}, target), 2 * 8 * 32) << "nothing is cut";
  }
}

TEST(GpuBlocks, AShortChunkOnALongCacheFillsTheGpu) {
  for (const auto& [target, multiprocessors] : kGpus) {
    for (const int queries : {17, 40, 64, 128, 200, 384}) {
      for (const auto& [heads, kv_heads] : {std::pair(32, 8), {8, 8}, {12, 2}}) {
        const Sizes sizes{.queries = queries, .keys = 65536, .batch = 1, .heads = heads, .kv_heads = kv_heads};
        const int64_t blocks = blocks_of(Pass::Forward, sizes, {.mask = masks::causal(), .q_offset = 65000}, target);
        EXPECT_GE(fullness(blocks, multiprocessors), 0.85)
            << blocks << " for " << queries << " x " << heads << " on " << target;
      }
    }
    const Sizes large{.queries = 4096, .keys = 4096, .batch = 2, .heads = 8, .kv_heads = 8};
    EXPECT_EQ(blocks_of(Pass::Forward, large, {}, target), 2 * 8 * 32) << "nothing is cut";
  }
}

TEST(GpuBlocks, CutWorkGivesTheRightValues) {
  const auto gappy = [](auto, auto, auto i, auto j) { return (i + j) % 1100 < 700; };
  for (const char* target : {"sm_90a", "sm_86"}) {
    const Gpu gpu(target);
    EXPECT_TRUE(attends(gpu, Example({23, 2100, 16, 16, 1, 3, 1, BF16}), {.mask = gappy}, {gappy})) << target;
    // Five heads in six shares, so that shares end within heads.
    const Training x({600, 130, 16, 16, 1, 5, 1, BF16});
    EXPECT_TRUE(trains(gpu, x, {.mask = kModulo}, {kModulo})) << target;
  }
  const Gpu gpu;
  EXPECT_TRUE(attends(gpu, Example({70, 2100, 16, 16, 1, 1, 1, BF16}), {}));
  EXPECT_TRUE(trains(gpu, Training({2100, 30, 12, 20, 1, 1, 1, F16}), {.deterministic = true}));
}

int count_in(const std::string& text, const std::string& word) {
  int count = 0;
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

TEST(GpuBackwardStep, HasTwoBarriersAndFourOperationsOnMbarriers) {
  for (const int head_size : {64, 128}) {
    const Array x = Array::empty(BF16, {1, 1, 256, head_size});
    const std::string source = explain_attention_backward(x, x, x, {.mask = masks::causal()}, "sm_90a").source;
    const size_t begin = source.rfind("for (i32 ", source.find("wgmma_fence();", source.find("__global__")));
    const size_t indent = begin - source.rfind('\n', begin) - 1;
    const std::string step = source.substr(begin, source.find("\n" + std::string(indent, ' ') + "}", begin) - begin);
    EXPECT_EQ(count_in(step, "wgmma_commit"), 5);
    EXPECT_EQ(count_in(step, "barrier_sync"), 2);
    EXPECT_EQ(count_in(step, "mbarrier_"), 4);
  }
}

class Chosen {
 public:
  explicit Chosen(std::string_view names) { setenv("ZELLIGE_GPU_SCHEDULE", std::string(names).c_str(), 1); }
  ~Chosen() { unsetenv("ZELLIGE_GPU_SCHEDULE"); }
  Chosen(const Chosen&) = delete;
  Chosen& operator=(const Chosen&) = delete;
};

// Blocks are hidden, whole and partly masked, and some rows see nothing.
TEST(GpuChoices, EachChangesTheKernelAndGivesTheRightValues) {
  const auto mask = [](auto, auto, auto i, auto j) { return (j < 2 * i - 9) & ((j < 370) | (j % 7 != i % 5)); };
  const Gpu gpu;
  for (const attend::GpuChoice& choice : attend::gpu_choices()) {
    const int size = choice.narrowest > 64 ? 128 : 16;
    const Training x({270, 420, size, size, 1, 1, 1, size == 128 ? BF16 : F16});
    const auto source = [&] {
      return (choice.pass == Pass::Forward ? explain_attention(x.q, x.k, x.v, {.mask = mask}, "sm_90a")
                                           : explain_attention_backward(x.q, x.k, x.v, {.mask = mask}, "sm_90a"))
          .source;
    };
    const std::string usual = [&] {
      const Chosen before(choice.name == "one_pass" ? "two_passes" : "");
      return source();
    }();
    const Chosen chosen(choice.name);
    EXPECT_NE(source(), usual) << choice.name;
    EXPECT_TRUE(choice.pass == Pass::Forward ? attends(gpu, x, {.mask = mask, .scale = 0.9}, {mask, {}, 0.9})
                                             : trains(gpu, x, {.mask = mask}, {mask}))
        << choice.name;
    EXPECT_TRUE(used_wgmma_and_tma()) << choice.name;
  }
}

// Each of these widths has blocks of its own.
TEST(GpuBackward, TwoPassesGiveTheRightValuesAtEveryWidth) {
  const Chosen chosen("two_passes");
  for (const auto& [head_size, value_size] : {std::pair(72, 128), {192, 128}, {184, 192}, {256, 200}}) {
    const Training x({150, 170, head_size, value_size, 1, 2, 1, BF16});
    EXPECT_TRUE(trains(Gpu(), x, {.mask = kModulo}, {kModulo})) << head_size;
  }
}

TEST(GpuBackward, TakesTwoPassesForWideHeadsAndFewKeysIfTheyFillTheGpu) {
  const auto has_two_passes = [](int64_t batch, int64_t length, int64_t head_size) {
    const ArrayView x(nullptr, BF16, {batch, 8, length, head_size});
    return attend::gpu_backward_schedule("sm_90a", x, x, x, {}).has_two_passes;
  };
  EXPECT_TRUE(has_two_passes(1, 8192, 192));
  EXPECT_TRUE(has_two_passes(16, 512, 128));
  EXPECT_FALSE(has_two_passes(16, 2048, 128));
  EXPECT_FALSE(has_two_passes(1, 512, 192));
}

// Keys are visited from the last, so the first key comes when the peak is set, and often exceeds it by a little.
TEST(GpuForward, AWeightThatOutweighsItsRowIsNotRounded) {
  const Example x({130, 200, 72, 72, 1, 1, 1, BF16});
  const auto two_keys = [](auto, auto, auto, auto j) { return (j == 0) | (j == 199); };
  const auto result = [&](std::string_view names) {
    const Chosen chosen(names);
    const Gpu gpu;
    const Array q = gpu.put(x.q), k = gpu.put(x.k), v = gpu.put(x.v);
    return values_of(gpu.fetched(attention(q, k, v, {.mask = two_keys, .stream = gpu.stream()}).out));
  };
  EXPECT_EQ(result(""), result("exact_peak"));
}

TEST(GpuForward, ThreeBlocksOfNarrowHeadsShareAMultiprocessor) {
  const Array x = Array::empty(BF16, {1, 1, 256, 64});
  EXPECT_THAT(explain_attention(x, x, x, {}, "sm_90a").source, ::testing::HasSubstr("__launch_bounds__(160, 3)"));
  const Example some({150, 300, 40, 64, 2, 2, 1, BF16});
  EXPECT_TRUE(attends(Gpu(), some, {}));
  EXPECT_TRUE(attends(Gpu(), some, {.mask = kModulo}, {kModulo}));
}

TEST(GpuChoices, NoneSerialisesItsProductsOrSpillsATile) {
  if (!has_nvrtc()) GTEST_SKIP() << "NVRTC is not installed";
  for (const attend::GpuChoice& choice : attend::gpu_choices()) {
    const Chosen chosen(choice.name);
    const Array x = Array::empty(BF16, {1, 1, 256, choice.widest});
    const AttentionOptions options{.mask = masks::causal()};
    const AttentionListing listing = choice.pass == Pass::Forward
                                         ? explain_attention(x, x, x, options, "sm_90a")
                                         : explain_attention_backward(x, x, x, options, "sm_90a");
    const runtime::cuda::Resources resources = runtime::cuda::resources_of(listing.source, "sm_90a");
    EXPECT_FALSE(resources.wgmma_serialized) << choice.name;
    EXPECT_LE(resources.stack_bytes, choice.pass == Pass::Forward ? 0 : 32) << choice.name;
  }
}

TEST(GpuChoices, CombineAndRefuseUnknownNames) {
  const Example x({200, 380, 72, 72, 1, 1, 1, BF16});
  {
    const Chosen chosen("rows_192, long_steps,exact_peak");
    EXPECT_TRUE(attends(Gpu(), x, {.mask = kModulo}, {kModulo}));
  }
  const Chosen chosen("rows_192,fastest");
  EXPECT_REFUSED(std::invalid_argument, "'fastest', which is none of exact_peak,",
                 explain_attention(x.q, x.k, x.v, {}, "sm_90a"));
}

}  // namespace
}  // namespace zellige::test::gpu_schedule_test
