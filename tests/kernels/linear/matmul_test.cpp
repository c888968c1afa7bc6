#include "kernels/linear/reference.h"
#include "linear/product.h"
#include "refusal.h"
#include "runtime/executable.h"
#include "zellige/stats.h"

namespace zellige::test::matmul_test {
namespace {

using enum DType;

constexpr double kSlack = 2e-6;

void check(Machine& machine, const ArrayView& a, const ArrayView& b, bool with_gradients = false) {
  SCOPED_TRACE(to_string(a) + " @ " + to_string(b));
  const ArrayView left = machine.put(a), right = machine.put(b);
  const Array out = matmul(left, right, {.stream = machine.stream()}),
              dy = normal_array(out.dtype, shape_of(out), 3, 1);
  const ProductReference expected(a, b, shape_of(out), values_of(dy));
  EXPECT_TRUE(is_near(machine.fetch(out), expected.out, kSlack));
  if (!with_gradients) return;
  const MatmulGradients gradients = matmul_backward(machine.put(ArrayView(dy)), left, right, machine.stream());
  EXPECT_TRUE(is_near(machine.fetch(gradients.a), expected.da, kSlack));
  EXPECT_TRUE(is_near(machine.fetch(gradients.b), expected.db, kSlack));
}

void check(Machine& machine, DType dtype, const Shape& a, const Shape& b, bool with_gradients = false) {
  check(machine, normal_array(dtype, a, 1, 2), normal_array(dtype, b, 2, -1), with_gradients);
}

TEST(Matmul, AnySizes) {
  Machine cpu;
  for (const int m : {0, 1, 3, 50})
    for (const int k : {0, 1, 70})
      for (const int n : {0, 1, 3, 200}) check(cpu, F32, {m, k}, {k, n});
  check(cpu, F32, {601, 5}, {5, 400});
  check(cpu, F32, {20, 300}, {300, 270});
  check(cpu, F32, {1, 10240}, {10240, 1});
}

TEST(Matmul, ALongSumIsCutIntoPieces) {
  Machine cpu;
  check(cpu, F32, {31, 3100}, {3100, 70});
  check(cpu, F32, {2, 1, 3, 2100}, {2100, 5});
  check(cpu, F32, {2, 2100, 3}, {1, 3, 5}, true);
  const Array gapped = normal_array(F32, {2, 2101, 3}, 1, 2);  // so that b's gradient also sums over the batch
  check(cpu, ArrayView(gapped.data, F32, {2, 2100, 3}, {2101 * 3, 3, 1}), normal_array(F32, {3, 5}, 2), true);
  const Array ones = filled_array(F32, {2, 5000}, 1);
  EXPECT_EQ(values_of(matmul(ones, ones.swap_axes(0, 1), {.acc = listed_array(F32, {2}, {1, 2})})),
            (Numbers{5001, 5002, 5001, 5002}));
}

TEST(Matmul, AnyStridesAndDtypes) {
  Machine cpu;
  const Array a = normal_array(F32, {70, 70}, 1, 2), b = normal_array(BF16, {70, 70}, 2),
              c = normal_array(F16, {1, 70}, 3);
  check(cpu, a.swap_axes(0, 1), b);
  check(cpu, b, b.swap_axes(0, 1));
  check(cpu, c, a.swap_axes(0, 1));
  check(cpu, ArrayView(address_of(a, {69, 0}), F32, {70, 35}, {-70, 2}), ArrayView(c.data, F16, {35, 70}, {0, 1}));
}

TEST(Matmul, LeadingAxesBroadcastAndTheirGradientsAddUp) {
  Machine cpu;
  for (const auto& [a, b] : std::vector<std::pair<Shape, Shape>>{{{2, 3, 4, 5}, {2, 3, 5, 6}},
                                                                 {{2, 3, 4, 5}, {5, 6}},
                                                                 {{4, 5}, {3, 5, 6}},
                                                                 {{2, 1, 4, 5}, {3, 5, 6}},
                                                                 {{0, 4, 5}, {1, 5, 6}}}) {
    check(cpu, F32, a, b, true);
  }
  const Array heads = normal_array(F32, {2, 4, 3, 5}, 1);
  check(cpu, heads.swap_axes(1, 2), normal_array(F32, {5, 6}, 2), true);
}

TEST(Matmul, AVectorLosesItsAxis) {
  const Array matrices = listed_array(F32, {1, 2, 2}, {1, 2, 3, 4}), vector = listed_array(F32, {2}, {5, 6});
  EXPECT_EQ(matmul_shape(matrices, vector), (Shape{1, 2}));
  EXPECT_EQ(matmul_shape(vector, vector), Shape{});
  EXPECT_EQ(values_of(matmul(matrices, vector)), (Numbers{17, 39}));
  EXPECT_EQ(values_of(matmul(vector, matrices)), (Numbers{23, 34}));
  EXPECT_EQ(values_of(matmul(vector, vector)), Numbers{61});
  const MatmulGradients gradients = matmul_backward(listed_array(F32, {1, 2}, {1, 10}), matrices, vector);
  EXPECT_EQ(values_of(gradients.a), (Numbers{5, 6, 50, 60}));
  EXPECT_EQ(values_of(gradients.b), (Numbers{31, 42}));
}

TEST(Matmul, AddsAccBeforeItRounds) {
  const Array a = listed_array(BF16, {2, 2}, {256, 1, 256, 3}), ones = filled_array(BF16, {2, 2}, 1);
  const Array out = matmul(a, ones, {.acc = listed_array(BF16, {2}, {-256, -255})});
  EXPECT_EQ(out.dtype, BF16);
  EXPECT_EQ(values_of(out), (Numbers{1, 2, 3, 4}));
  EXPECT_EQ(values_of(matmul(a, ones, {.out_dtype = F32})), (Numbers{257, 257, 259, 259}));
  EXPECT_EQ(matmul_dtype(a, ones, {.acc = filled_array(F32, {2, 1}, 0)}), F32);
}

TEST(Matmul, NewSizesSoonStopCompiling) {
  const auto multiply = [](int64_t m, int64_t k, int64_t n) {
    const Array out = matmul(filled_array(F16, {m, k}, 1), filled_array(F16, {k, n}, 1));
    EXPECT_EQ(get(out, {m - 1, n - 1}), k);
  };
  multiply(70, 100, 90);
  const int64_t before = stats().compiles;
  for (const int more : {1, 2, 7}) multiply(70 + more, 100 + more, 90 + more);
  EXPECT_EQ(stats().compiles, before);
}

TEST(Matmul, EveryCpuTarget) {
  for (const auto& [dtype, m] : {std::pair(F32, 75), {BF16, 75}, {BF16, 1}}) {
    const Array a = normal_array(dtype, {m, 130}, 1, 2), b = normal_array(dtype, {130, 99}, 2);
    const ProductReference expected(a, b, {m, 99});
    for (const std::string& target : runtime::cpu_targets_to_test()) {
      linear::Site site(Device::cpu(), {});
      site.target = target;
      site.launch = [&](const Kernel& kernel, Arguments arguments) { kernel.run_on(site.target, arguments); };
      const Array out = filled_array(F32, {m, 99}, NAN);
      linear::run(site, linear::Product{out, a, b});
      EXPECT_TRUE(is_near(out, expected.out, kSlack)) << target;
    }
  }
}

TEST(Matmul, OnHopper) {
  Machine gpu("sm_90a");
  check(gpu, BF16, {130, 72}, {72, 136}, true);
  check(gpu, BF16, {9, 3112}, {3112, 72});  // in pieces
}

TEST(Matmul, OnAnotherGpu) {
  Machine gpu("sm_80");
  check(gpu, F32, {2, 1, 67, 33}, {2, 33, 3});
  check(gpu, BF16, {9, 2056}, {2056, 8});  // in pieces
}

TEST(Matmul, RefusesBadArguments) {
  using Invalid = std::invalid_argument;
  const Array a = filled_array(F32, {2, 3, 3}, 1), b = filled_array(F32, {3, 3, 4}, 1);
  EXPECT_REFUSED(Invalid, "leading axes must be equal or 1, but a is float32[2, 3, 3]", matmul(a, b));
  EXPECT_REFUSED(Invalid, "must agree on K", matmul(b, b));
  EXPECT_REFUSED(Invalid, "each need an axis", matmul(filled_array(F32, {}, 1), a));
  EXPECT_REFUSED(Invalid, "acc must broadcast to the product, float32[2, 3, 3]", matmul(a, a, {.acc = b}));
  EXPECT_REFUSED(Invalid, "out overlaps a", matmul_into(a, a, a));
  EXPECT_REFUSED(Invalid, "the cotangent must be float32[2, 3, 3]", matmul_backward(b, a, a));
  EXPECT_REFUSED(TypeError, "b must be float32, bfloat16 or float16, not int32", matmul(a, filled_array(I32, {3}, 1)));
  EXPECT_REFUSED(TypeError, "out_dtype must be", matmul(a, a, {.out_dtype = F64}));
}

}  // namespace
}  // namespace zellige::test::matmul_test
