#include "backend/cuda/harness.h"

namespace zellige::testing::scalars_test {
namespace {

using namespace lang;

// As the bound of a loop, the negated form is one that ptxas has miscompiled.
TEST(Scalars, AQuotientIsRoundedUpWithNoNegation) {
  const Array lengths = table({0, 1, 96, 127, 128, 129, -1, -96, -128, -129, INT32_MAX, INT32_MIN + 1, INT32_MIN});
  const Array steps = numbers(DType::I32, {lengths.size()});
  for (const int divisor : {128, 96}) {
    const Kernel kernel = trace_kernel("steps", [&] {
      const Ref from = input(DType::I32, {kAnySize}), to = output(DType::I32, {kAnySize});
      grid(from.size(0), [&](const Expr& index) { to.set({index}, -floor_div(-from.at({index}), divisor)); });
    });
    expect_exact(kernel, {lengths, steps}, {steps});
    EXPECT_THAT(module_of(kernel, {lengths, steps}).kernels, ::testing::HasSubstr("divide_rounding_up<i32, "));
  }
}

}  // namespace
}  // namespace zellige::testing::scalars_test
