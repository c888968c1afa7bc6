// Runs a test on the CPU and on each kind of GPU, and compares what it gives with float64.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "emulator/gpu.h"
#include "test_arrays.h"
#include "zellige/errors.h"
#include "zellige/linear.h"

namespace zellige::test {

using Shape = std::vector<int64_t>;
using Numbers = std::vector<double>;

inline Shape shape_of(const ArrayView& array) { return {array.shape.begin(), array.shape.begin() + array.rank}; }

// Within one rounding to the array's dtype, and `slack` times the largest expected value.
inline ::testing::AssertionResult is_near(const ArrayView& array, const Numbers& expected, double slack) {
  const Numbers actual = values_of(array);
  if (actual.size() != expected.size()) return ::testing::AssertionFailure() << "it is " << to_string(array);
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  const double rounding = array.dtype == DType::BF16 ? 0x1p-8 : array.dtype == DType::F16 ? 0x1p-11 : 0x1p-24;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected[i]) <= rounding * std::abs(expected[i]) + slack * std::max(largest, 1.0))
      continue;
    return ::testing::AssertionFailure() << "element " << i << " of " << to_string(array) << " is " << actual[i]
                                         << ", not " << expected[i];
  }
  return ::testing::AssertionSuccess();
}

class Machine {
 public:
  // "cpu", or the architecture of a GPU.
  explicit Machine(const std::string& name = "cpu") {
    if (name != "cpu") gpu_.emplace(name);
  }

  Stream stream() const { return gpu_ ? gpu_->stream() : Stream(); }
  ArrayView put(const ArrayView& host) { return gpu_ ? kept_.emplace_back(gpu_->put(host)) : host; }
  std::optional<ArrayView> put(const std::optional<Array>& host) {
    return host ? std::optional(put(ArrayView(*host))) : std::nullopt;
  }
  Array fetch(const Array& array) const { return gpu_ ? gpu_->fetched(array) : array; }

 private:
  std::optional<Gpu> gpu_;
  std::vector<Array> kept_;
};

}  // namespace zellige::test
