// Paged attention on Hopper: each way of loading pages, CUDA graphs, and what NVIDIA's compiler makes of it.
#include <gmock/gmock.h>

#include "kernels/paged/example.h"
#include "paged/attend.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/memory.h"

namespace zellige::test::gpu_test {
namespace {

using enum DType;
using paged::Model;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

// A decode in two pieces, a prefill that ends within a page, and a few queries.
const std::vector<Lengths> kMixed = {{1, 531}, {40, 150}, {2, 7}};

::testing::AssertionResult check(const PagedExample& example) {
  Machine machine("sm_90a");
  PagedOptions options = example.options;
  options.return_lse = true;
  options.stream = machine.stream();
  const ArrayView q = machine.put(ArrayView(example.q)), cache = machine.put(ArrayView(example.cache));
  const Part result = paged_attention(q, example.cache_in(cache), example.batch_on(machine), options);
  return example.is_matched_by(machine.fetch(result.out), machine.fetch(result.lse));
}

TEST(GpuPaged, TakesAnyPageSize) {
  for (const int page_size : {1, 3, 8, 48, 256})
    EXPECT_TRUE(check({{BF16, BF16, 1, 2, 32, page_size}, kMixed})) << page_size;
}

TEST(GpuPaged, TakesEveryCacheDtype) {
  EXPECT_TRUE(check({{BF16, F8E4M3, 1, 4, 128, 16}, kMixed, {.scales = {0.5, 2}}}));
  EXPECT_TRUE(check({{F16, F8E5M2, 1, 2, 32, 16}, kMixed, {.sliding_window = 70}}));
  EXPECT_TRUE(check({{F16, F16, 1, 2, 72, 16}, kMixed, {.sliding_window = 70}}));
  EXPECT_TRUE(check({{BF16, F32, 1, 2, 32, 16}, kMixed}));
}

TEST(GpuPaged, TakesSeparateValues) {
  EXPECT_TRUE(check({{BF16, BF16, 2, 2, 64, 16, 32}, kMixed, {.sliding_window = 70}}));
  EXPECT_TRUE(check({{BF16, F8E4M3, 1, 2, 128, 16, 128}, kMixed}));
  EXPECT_TRUE(check({{BF16, BF16, 1, 2, 576, 16, 512}, {{1, 70}, {18, 40}}}));
}

TEST(GpuPaged, AppendsToSeparateArrays) {
  Machine machine("sm_90a");
  const PagedExample example({BF16, BF16, 2, 1, 24, 16, 8}, {{3, 18}, {1, 1}});
  const Array k = normal_array(BF16, {6, 2, 24}, 1), v = normal_array(BF16, {6, 2, 8}, 2);
  const Array on_host = filled_array(BF16, shape_of(example.cache), 7);
  const Array on_gpu(machine.put(ArrayView(on_host)), nullptr);
  append_kv(machine.put(ArrayView(k)), machine.put(ArrayView(v)), example.cache_in(on_gpu), example.batch_on(machine),
            {}, machine.stream());
  append_kv(k, v, example.cache_in(on_host), {example.kv_lens, example.table, example.rows, example.live});
  EXPECT_EQ(values_of(machine.fetch(on_gpu)), values_of(on_host));
}

TEST(GpuPaged, AGraphReplaysOnNewLengthsAndTables) {
  const Model model{BF16, BF16, 2, 2, 16, 16};
  // All have as many tokens, pages and entries.
  const PagedExample examples[] = {{model, {{1, 531}, {40, 150}, {2, 7}}},
                                   {model, {{20, 90}, {22, 64}, {1, 529}}},
                                   {model, {{0, 0}, {38, 540}, {5, 159}}}};
  const auto arrays_of = [](const PagedExample& x) {
    return std::vector<Array>{x.q, x.cache, x.kv_lens, x.table, x.rows, x.live};
  };
  const Gpu gpu;
  std::vector<Array> in = arrays_of(examples[0]);
  for (Array& array : in) array = gpu.put(array);
  Part result;
  const Graph graph(gpu, [&] {
    result = paged_attention(in[0], in[1], {in[2], in[3], in[4], in[5]}, {.return_lse = true, .stream = gpu.stream()});
  });
  for (const PagedExample& example : examples) {
    const std::vector<Array> values = arrays_of(example);
    for (size_t i = 0; i < in.size(); ++i) {
      ASSERT_EQ(shape_of(values[i]), shape_of(in[i])) << i;
      copy_span(values[i], in[i].data, gpu.device(), gpu.stream());
    }
    graph.replay();
    EXPECT_TRUE(example.is_matched_by(gpu.fetched(result.out), gpu.fetched(result.lse)));
  }
}

struct Listed {
  std::string source, explanation;
};

Listed list(const Model& model, const PagedOptions& options = {}, const std::string& target = "sm_90a") {
  const PagedExample x(model, {{1, 1}});
  Listed listed;
  linear::Site site(Device::cpu(), {});
  site.target = target;
  site.launch = [&](const Kernel& kernel, Arguments arguments) {
    const auto [ir, source, explanation] = kernel.list(arguments, target);
    if (listed.source.empty()) listed = {source, explanation};  // the careful kernel need only fit
    set(std::get<ArrayView>(arguments[0]), {0, 0}, 1);
  };
  const paged::Problem problem(x.q, x.cache_in(x.cache), {x.kv_lens, x.table, x.rows, x.live}, options);
  paged::run(site, problem, paged::schedule_for(site, model),
             Array::empty(model.dtype, {x.q.shape[0], model.heads(), model.value_size()}), {});
  return listed;
}

TEST(GpuPaged, FitsAtEveryHeadSize) {
  for (const int head_size : {1, 136, 512}) {
    for (const DType cache : {BF16, F8E4M3}) {
      for (const char* target : {"sm_90a", "sm_86"})
        EXPECT_NO_THROW(list({BF16, cache, 1, 4, head_size, 16}, {.sliding_window = 9}, target)) << head_size;
    }
  }
  EXPECT_NO_THROW(list({BF16, F32, 1, 4, 512, 16}, {}, "sm_86"));
  for (const auto& [dtype, target] : {std::pair(F32, "sm_86"), {BF16, "sm_80"}, {BF16, "sm_75"}})
    EXPECT_NO_THROW(list({dtype, dtype, 1, 128, 576, 64, 512}, {}, target)) << target;
}

TEST(GpuPaged, NeitherSpillsNorSerialisesAndDecodesWithTwoBlocksAMultiprocessor) {
  if (!has_nvrtc()) GTEST_SKIP() << "NVRTC is not installed";
  for (const auto& [cache, head_size, page_size] :
       {std::tuple(BF16, 128, 16), {BF16, 256, 16}, {F8E4M3, 128, 16}, {BF16, 128, 1}}) {
    const Listed listed = list({BF16, cache, 8, 4, head_size, page_size});
    SCOPED_TRACE(listed.explanation);
    EXPECT_THAT(listed.explanation, Not(HasSubstr("multiply-adds")));
    EXPECT_THAT(listed.explanation, Not(ContainsRegex("load_pages[^\n]*element by element")));
    if (page_size == 16) {
      EXPECT_THAT(listed.explanation, Not(ContainsRegex("load_pages[^\n]*because")));
      EXPECT_TRUE(head_size > 128 || listed.source.find("__launch_bounds__(160, 2)") != std::string::npos);
    }
    const runtime::cuda::Resources resources = runtime::cuda::resources_of(listed.source, "sm_90a");
    // At 256 a decode spills the counter of its pieces, outside the loop over keys.
    EXPECT_LE(resources.spill_bytes + resources.stack_bytes, head_size == 256 ? 24 : 0) << resources.log;
    EXPECT_FALSE(resources.wgmma_serialized || resources.setmaxnreg_ignored) << resources.log;
  }
}

}  // namespace
}  // namespace zellige::test::gpu_test
