// The schedules that large arrays get on a GPU. Their kernels take any sizes, so they run here on small ones.
#include <gmock/gmock.h>

#include "kernels/linear/reference.h"
#include "linear/norm.h"
#include "linear/product.h"
#include "runtime/cuda/nvrtc.h"

namespace zellige::test::gpu_test {
namespace {

using enum DType;
using linear::Norm;
using linear::Product;
using linear::Site;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

struct Listed {
  Kernel kernel;
  std::string source, explanation;
};

// The kernels that `call` would launch. Its arrays are never touched.
std::vector<Listed> list(const std::function<void(const Site&)>& call, const std::string& target = "sm_90a") {
  std::vector<Listed> all;
  Site site(Device::cpu(), {});
  site.target = target;
  site.launch = [&](const Kernel& kernel, Arguments arguments) {
    all.push_back({kernel, kernel.source(arguments, target), kernel.explain(arguments, target)});
  };
  call(site);
  return all;
}

// The product, and its two gradients.
std::vector<Listed> list_products(DType dtype, int64_t side, const std::string& target = "sm_90a") {
  const auto square = [&] { return Array::empty(dtype, {side, side}); };
  const Array out = square(), a = square(), b = square(), gradient = square();
  const auto call = [&](const Site& site) {
    run(site, Product{out, a, b});
    run_backward(site, Product{out, a, b}, gradient, gradient);
  };
  return list(call, target);
}

// With a `depth`, the norm is of a product.
Listed list_norm(DType dtype, int64_t rows, int64_t width, int64_t depth = 0, bool backward = false,
                 const std::string& target = "sm_90a") {
  const auto matrix = [&](int64_t height, int64_t across) { return Array::empty(dtype, {height, across}); };
  const Array x = matrix(rows, depth ? depth : width), w = matrix(depth, width), out = matrix(rows, width);
  const Array dx = matrix(rows, width);
  const Array weight = Array::empty(dtype, {width}), dweight = Array::empty(dtype, {width}),
              dbias = Array::empty(dtype, {width});
  const Array mean = Array::empty(F32, {rows}), rstd = Array::empty(F32, {rows});
  const Norm norm{x, depth ? std::optional<ArrayView>(w) : std::nullopt, weight, weight};
  const auto call = [&](const Site& site) {
    backward ? run_backward(site, norm, {out, mean, rstd}, {dx, {}, dweight, dbias})
             : run(site, norm, {out, mean, rstd});
  };
  return list(call, target).at(0);
}

TEST(GpuSchedules, LargeProductsAndTheirGradientsTakeEveryFastPath) {
  const std::vector<Listed> listed = list_products(BF16, 4096);
  for (const Listed& one : listed)
    EXPECT_THAT(one.explanation,
                AllOf(HasSubstr("dot float32[128x256]"), HasSubstr("of depth 4"), Not(HasSubstr("because"))));

  const Array a = normal_array(BF16, {136, 72}, 1, 1), b = normal_array(BF16, {72, 264}, 2, 1);
  const Array a_turned = normal_array(BF16, {72, 136}, 3, 1), b_turned = normal_array(BF16, {264, 72}, 4, 1);
  const Array out = filled_array(BF16, {136, 264}, 0);
  for (const auto& [left, right] :
       {std::pair<ArrayView, ArrayView>(a, b_turned.swap_axes(0, 1)), {a_turned.swap_axes(0, 1), b}}) {
    Gpu().run(listed[0].kernel, std::vector<Argument>{out, left, right});
    EXPECT_TRUE(is_near(out, ProductReference(left, right, {136, 264}).out, 1e-6));
  }
}

TEST(GpuSchedules, AWarpgroupNormalisesWholeRowsOfAProduct) {
  const Listed listed = list_norm(BF16, 16384, 400, 1024);
  EXPECT_THAT(listed.explanation, AllOf(HasSubstr("dot float32[128x400]: wgmma, fragment split by rows"),
                                        ContainsRegex("store[^\n]*128x400[^\n]*: TMA")));
  const Array x = normal_array(BF16, {150, 40}, 1, 1), w = normal_array(BF16, {40, 400}, 2, 1);
  const Array weight = normal_array(BF16, {400}, 3, 1), bias = normal_array(BF16, {400}, 4);
  const Array out = filled_array(BF16, {150, 400}, 0), mean = filled_array(F32, {150}, 0),
              rstd = filled_array(F32, {150}, 0);
  Gpu().run(listed.kernel, std::vector<Argument>{x, w, weight, bias, out, mean, rstd, 1e-5});
  const Numbers product = ProductReference(x, w, {150, 400}).out;
  const NormReference expected(product, values_of(weight), values_of(bias), product, true, 1e-5);
  EXPECT_TRUE(is_near(out, expected.out, 1e-5));
  EXPECT_TRUE(is_near(rstd, expected.rstd, 1e-5));
}

TEST(GpuSchedules, MmaMultipliesAndNormalisesWithin99KiB) {
  const auto is_fast = AllOf(HasSubstr(": mma.sync"), HasSubstr("into 3 stages"));
  for (const Listed& one : list_products(BF16, 4096, "sm_86"))
    EXPECT_THAT(one.explanation, AllOf(is_fast, Not(HasSubstr("because"))));
  for (const int64_t width : {400, 768}) {
    const Listed listed = list_norm(BF16, 16384, width, 1024, false, "sm_86");
    EXPECT_THAT(listed.explanation, is_fast);
    const Array x = normal_array(BF16, {70, 40}, 1, 1), w = normal_array(BF16, {40, width}, 2, 1);
    const Array weight = normal_array(BF16, {width}, 3, 1), bias = normal_array(BF16, {width}, 4);
    const Array out = filled_array(BF16, {70, width}, 0), mean = filled_array(F32, {70}, 0),
                rstd = filled_array(F32, {70}, 0);
    Gpu("sm_86").run(listed.kernel, std::vector<Argument>{x, w, weight, bias, out, mean, rstd, 1e-5});
    const Numbers product = ProductReference(x, w, {70, width}).out;
    EXPECT_TRUE(
        is_near(out, NormReference(product, values_of(weight), values_of(bias), product, true, 1e-5).out, 1e-5));
  }
}

TEST(GpuSchedules, EverythingFitsTheSmallestSharedMemory) {
  for (const DType dtype : {F32, BF16}) {
    EXPECT_NO_THROW(list_products(dtype, 2048, "sm_75"));
    for (const int64_t width : {1, 3, 400, 12288, 100'000}) {
      EXPECT_NO_THROW(list_norm(dtype, 8, width, 0, false, "sm_75"));
      EXPECT_NO_THROW(list_norm(dtype, 8, width, 0, true, "sm_75"));
    }
  }
}

class GpuResources : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!has_nvrtc()) GTEST_SKIP() << "NVRTC is not installed";
  }

  // Returns the registers that a thread takes.
  static int expect_no_faults(const Listed& listed, const std::string& target = "sm_90a") {
    const runtime::cuda::Resources resources = runtime::cuda::resources_of(listed.source, target);
    EXPECT_TRUE(resources.stack_bytes == 0 && !resources.wgmma_serialized && !resources.setmaxnreg_ignored)
        << listed.explanation << resources.log;
    return resources.registers;
  }
};

TEST_F(GpuResources, ProductsNeitherSpillNorSerialise) {
  for (const Listed& listed : list_products(BF16, 4096)) expect_no_faults(listed);
  for (const DType dtype : {F32, BF16}) expect_no_faults(list_products(dtype, 2048, "sm_80")[0], "sm_80");
  for (const int64_t width : {256, 400, 768}) expect_no_faults(list_norm(BF16, 16384, width, 1024));
}

// One block's loads run under another's sums and stores.
TEST_F(GpuResources, ThreeRowsOfALayerNormShareAMultiprocessor) {
  for (const DType dtype : {F32, BF16}) {
    const Listed listed = list_norm(dtype, 16, 10240);
    EXPECT_THAT(listed.explanation, AllOf(HasSubstr("one block of 256 threads"), HasSubstr("vectors of 16 bytes, "),
                                          Not(ContainsRegex("10240[^\n]*(element by|where aligned|of 8 bytes)"))));
    EXPECT_LE(3 * 256 * expect_no_faults(listed), 65536);
  }
}

TEST_F(GpuResources, TheWidestRowsThatAreHeldDoNotSpill) {
  for (const auto& [width, backward] : {std::pair(32768, false), {12288, true}}) {
    const Listed listed = list_norm(F32, 16, width, 0, backward);
    EXPECT_THAT(listed.explanation, HasSubstr("held is 1 x " + std::to_string(width)));
    expect_no_faults(listed);
  }
}

}  // namespace
}  // namespace zellige::test::gpu_test
