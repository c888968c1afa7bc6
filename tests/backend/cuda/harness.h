// Runs a kernel on the test GPU and compares all that it wrote with what the interpreter writes.
#pragma once

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "backend/cpu/harness.h"
#include "backend/cuda/module.h"
#include "emulator/gpu.h"
#include "zellige/language.h"

namespace zellige::testing {

using Arguments = std::vector<Argument>;

// Small integers at an aligned address.
inline Array numbers(DType dtype, const std::vector<int64_t>& shape) {
  return small_integers(dtype, shape, Guard::Before);
}

inline Array table(const std::vector<int>& values) {
  Array array = numbers(DType::I32, {static_cast<int64_t>(values.size())});
  std::memcpy(array.data, values.data(), values.size() * sizeof(int));
  return array;
}

// The first `cols` columns of a matrix.
inline ArrayView narrowed(ArrayView matrix, int64_t cols) {
  matrix.shape[1] = cols;
  return matrix;
}

inline lang::Ref matrix_in(DType dtype) { return lang::input(dtype, {lang::kAnySize, lang::kAnySize}); }
inline lang::Ref matrix_out(DType dtype) { return lang::output(dtype, {lang::kAnySize, lang::kAnySize}); }

inline cuda::Module module_of(const Kernel& kernel, const Arguments& arguments, const std::string& target = "sm_90a") {
  return cuda::generate(ir::parse(kernel.ir(arguments)), {target});
}

// `outputs` are dense, and hold all that the kernel writes. Returns the explanation.
inline std::string expect_exact(const Kernel& kernel, const Arguments& arguments, const std::vector<ArrayView>& outputs,
                                const std::string& target = "sm_90a") {
  std::vector<Array> expected;
  for (const ArrayView& output : outputs) {
    const size_t bytes = output.size() * bytes_of(output.dtype);
    expected.push_back(Array::empty(output.dtype, {output.size()}));
    std::memcpy(expected.back().data, output.data, bytes);
  }
  kernel.interpret(arguments);
  for (size_t i = 0; i < outputs.size(); ++i) {
    auto* bytes = static_cast<char*>(outputs[i].data);
    std::swap_ranges(bytes, bytes + outputs[i].size() * bytes_of(outputs[i].dtype),
                     static_cast<char*>(expected[i].data));
  }
  std::string explanation = kernel.explain(arguments, target);
  test::Gpu(target).run(kernel, arguments);
  for (size_t i = 0; i < outputs.size(); ++i) {
    for (int64_t j = 0; j < outputs[i].size(); ++j) {
      if (same_number(element(outputs[i], j), element(expected[i], j), outputs[i].dtype)) continue;
      ADD_FAILURE() << "element " << j << " of output " << i << " is " << number_at(outputs[i], j) << " and not "
                    << number_at(expected[i], j) << "\n"
                    << explanation;
      break;
    }
  }
  return explanation;
}

}  // namespace zellige::testing
