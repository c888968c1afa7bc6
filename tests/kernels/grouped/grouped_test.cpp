#include "zellige/grouped.h"

#include <gmock/gmock.h>

#include "grouped/products.h"
#include "kernels/linear/machine.h"
#include "runtime/cuda/nvrtc.h"
#include "zellige/memory.h"

namespace zellige::test::grouped_test {
namespace {

using enum DType;
using ::testing::HasSubstr;
using ::testing::Not;

// The rows past the last group hold NaN, as does the matrix of an empty one.
struct Example {
  Example(DType dtype, const Numbers& group_sizes, int64_t rows, int64_t k, int64_t n)
      : sizes(listed_array(I32, {std::ssize(group_sizes)}, group_sizes)),
        x(normal_array(dtype, {rows, k}, 1, 1)),
        w(normal_array(dtype, {sizes.shape[0], k, n}, 2, 1)),
        cotangent(normal_array(dtype, {rows, n}, 3, 1)),
        out(rows * n),
        of_x(rows * k),
        of_w(w.size()) {
    const Numbers left = values_of(x), right = values_of(w), back = values_of(cotangent);
    int64_t row = 0;
    for (int64_t group = 0; group < sizes.shape[0]; ++group) {
      if (group_sizes[group] == 0) set(w, {group, 0, 0}, NAN);
      for (const int64_t end = row + static_cast<int64_t>(group_sizes[group]); row < end; ++row) {
        for (int64_t i = 0; i < k * n; ++i) {
          out[row * n + i % n] += left[row * k + i / n] * right[group * k * n + i];
          of_x[row * k + i / n] += back[row * n + i % n] * right[group * k * n + i];
          of_w[group * k * n + i] += left[row * k + i / n] * back[row * n + i % n];
        }
      }
    }
    for (; row < rows; ++row) {
      set(x, {row, 0}, NAN);
      set(cotangent, {row, 0}, NAN);
    }
  }

  // The product and both gradients.
  std::vector<Array> run_on(const std::string& name) const {
    Machine machine(name);
    const auto put = [&](const ArrayView& array) { return machine.put(array); };
    const auto like = [&](const Array& array) {
      return Array(put(filled_array(x.dtype, shape_of(array), 7)), nullptr);
    };
    const Array x_gradient = like(x), w_gradient = like(w);
    const Array product = grouped_matmul(put(x), put(w), put(sizes), machine.stream());
    grouped_matmul_backward_into({x_gradient, w_gradient}, put(cotangent), put(x), put(w), put(sizes),
                                 machine.stream());
    return {machine.fetch(product), machine.fetch(x_gradient), machine.fetch(w_gradient)};
  }

  Array sizes, x, w, cotangent;
  Numbers out, of_x, of_w;
};

TEST(GpuGrouped, BothPassesOnEachKindOfProduct) {
  for (const auto& [name, dtype] : {std::pair("sm_90a", BF16), {"sm_86", F16}, {"sm_86", F32}}) {
    const Example example(dtype, {0, 3, 140, 0, 64, 1, 0}, 213, 72, 88);
    const std::vector<Array> results = example.run_on(name);
    EXPECT_TRUE(is_near(results[0], example.out, 1e-6)) << name;
    EXPECT_TRUE(is_near(results[1], example.of_x, 1e-6)) << name;
    EXPECT_TRUE(is_near(results[2], example.of_w, 1e-6)) << name;
  }
}

TEST(GpuGrouped, FaultySizesGiveNanEverywhere) {
  const Example example(BF16, {2, 30, 1}, 35, 8, 16);
  for (const double size : {-1, 33, INT32_MAX}) {
    set(example.sizes, {1}, size);
    for (const Array& result : example.run_on("sm_90a"))
      EXPECT_TRUE(std::ranges::all_of(values_of(result), [](double x) { return std::isnan(x); })) << size;
  }
}

TEST(GpuGrouped, AGraphReplaysOnNewSizes) {
  const Example first(BF16, {2, 30, 3}, 35, 8, 16), second(BF16, {20, 1, 4}, 35, 8, 16);
  const Gpu gpu;
  const Array x = gpu.put(first.x), w = gpu.put(first.w), sizes = gpu.put(first.sizes);
  Array out;
  const Graph graph(gpu, [&] { out = grouped_matmul(x, w, sizes, gpu.stream()); });
  for (const Example* example : {&first, &second}) {
    copy_span(example->sizes, sizes.data, gpu.device(), gpu.stream());
    graph.replay();
    EXPECT_TRUE(is_near(gpu.fetched(out), example->out, 1e-6));
  }
}

// The kernels of large arrays take any sizes, so they run here on small ones.
TEST(GpuGrouped, LargeTilesUseTensorCoresAndDoNotSpill) {
  const Array x = Array::empty(BF16, {8192, 1024}), y = Array::empty(BF16, {8192, 1024});
  const Array w = Array::empty(BF16, {16, 1024, 1024});
  const Example small(BF16, {5, 0, 131}, 136, 72, 80);
  const Array bounds = listed_array(I64, {5}, {0, 5, 5, 136, 0});
  for (const std::string target : {"sm_90a", "sm_86"}) {
    std::vector<Kernel> kernels;
    linear::Site site(Device::cpu(), {});
    site.target = target;
    site.launch = [](const Kernel&, Arguments) {};
    const grouped::Groups groups(site, {"test", "x", x}, filled_array(I32, {16}, 512), 8192);
    site.launch = [&](const Kernel& kernel, Arguments arguments) {
      kernels.push_back(kernel);
      const std::string explanation = kernel.explain(arguments, target);
      SCOPED_TRACE(explanation);
      EXPECT_THAT(explanation, HasSubstr(target == "sm_86" ? "]: mma.sync" : "]: wgmma"));
      EXPECT_THAT(explanation, Not(HasSubstr("element by element")));
      if (!has_nvrtc()) return;
      const runtime::cuda::Resources resources = runtime::cuda::resources_of(kernel.source(arguments, target), target);
      EXPECT_TRUE(resources.stack_bytes == 0 && !resources.wgmma_serialized) << resources.log;
    };
    multiply_rows(groups, y, x, w);
    sum_outer_products(groups, w, x, y);
    const Array out = filled_array(BF16, {136, 80}, 7), of_w = filled_array(BF16, {3, 72, 80}, 7);
    Gpu(target).run(kernels.at(0), std::vector<Argument>{out, small.x, small.w, bounds, int64_t{1}, int64_t{136}});
    Gpu(target).run(kernels.at(1), std::vector<Argument>{of_w, small.x, small.cotangent, bounds});
    EXPECT_TRUE(is_near(out, small.out, 1e-6));
    EXPECT_TRUE(is_near(of_w, small.of_w, 1e-6));
  }
}

}  // namespace
}  // namespace zellige::test::grouped_test
