#pragma once

#include <functional>
#include <vector>

#include "refusal.h"
#include "test_arrays.h"
#include "zellige/zellige.h"

namespace zellige::test {

// Runs a kernel whose last argument is its result, interpreted and compiled, which must agree.
inline std::vector<double> run(const Kernel& kernel, std::vector<Argument> arguments, DType dtype,
                               const std::vector<int64_t>& shape) {
  const Array interpreted = filled_array(dtype, shape, -7), compiled = filled_array(dtype, shape, -7);
  arguments.emplace_back(interpreted);
  kernel.interpret(arguments);
  arguments.back() = compiled;
  kernel(arguments);
  EXPECT_THAT(values_of(compiled), testing::Pointwise(testing::NanSensitiveDoubleNear(1e-4), values_of(interpreted)));
  return values_of(compiled);
}

// A kernel of one grid index, from a matrix to a matrix.
inline Kernel single(const std::function<void(const lang::Ref&, const lang::Ref&)>& body) {
  using namespace lang;
  return trace_kernel("single", [&] {
    const Ref x = input(DType::F32, {kAnySize, kAnySize}), y = output(DType::F32, {kAnySize, kAnySize});
    grid(1, [&](const Expr&) { body(x, y); });
  });
}

}  // namespace zellige::test
