// Runs a program on every CPU target and compares all that it wrote with what the interpreter writes.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "ir/evaluate.h"
#include "ir/text.h"
#include "runtime/executable.h"
#include "support/check.h"
#include "zellige/kernel.h"

namespace zellige::testing {

enum class Guard : uint8_t { Before, After };

// A dense array with an unreadable page right beside it.
inline Array guarded(DType dtype, const std::vector<int64_t>& shape, Guard guard = Guard::After) {
  const size_t page = sysconf(_SC_PAGESIZE), bytes = ArrayView(nullptr, dtype, shape).size() * bytes_of(dtype);
  const size_t usable = (bytes / page + 1) * page, total = usable + 2 * page;
  auto* region = static_cast<char*>(mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(region + page, usable, PROT_READ | PROT_WRITE);
  return {ArrayView(region + page + (guard == Guard::After ? usable - bytes : 0), dtype, shape),
          std::shared_ptr<void>(region, [total](void* start) { munmap(start, total); })};
}

// Elements are numbered in the order of memory, so these also serve a view with its axes swapped.
inline void* address_of(const ArrayView& array, int64_t i) {
  return static_cast<char*>(array.data) + i * bytes_of(array.dtype);
}
inline ir::Scalar element(const ArrayView& array, int64_t i) {
  return ir::read_element(address_of(array, i), array.dtype);
}
inline double number_at(const ArrayView& array, int64_t i) {
  return ir::convert(element(array, i), array.dtype, DType::F64).as_float();
}
inline void set_number(const ArrayView& array, int64_t i, double number) {
  ir::write_element(address_of(array, i), array.dtype,
                    ir::convert(ir::Scalar::from_float(number), DType::F64, array.dtype));
}

// Sums of products of these are exact in any order.
inline Array small_integers(DType dtype, const std::vector<int64_t>& shape, Guard guard = Guard::After) {
  static std::mt19937 random(1);
  Array array = guarded(dtype, shape, guard);
  for (int64_t i = 0; i < array.size(); ++i) set_number(array, i, static_cast<int>(random() % 6) - 2);
  return array;
}

// Replaces each $name.
inline std::string fill_in(std::string text, const std::vector<std::pair<std::string, std::string>>& values) {
  for (const auto& [name, value] : values) {
    for (size_t at = 0; (at = text.find('$' + name, at)) != std::string::npos;)
      text.replace(at, name.size() + 1, value);
  }
  return text;
}

inline bool same_number(ir::Scalar a, ir::Scalar b, DType dtype) {
  if (!is_float(dtype)) return a == b;
  return a.as_float() == b.as_float() || (std::isnan(a.as_float()) && std::isnan(b.as_float()));
}

// `output` is the argument that the kernel writes. It ends up holding the result.
inline void expect_as_interpreted(const Kernel& kernel, const std::vector<Argument>& arguments, const ArrayView& output,
                                  const std::vector<std::string>& targets = runtime::cpu_targets_to_test()) {
  const size_t bytes = output.size() * bytes_of(output.dtype);
  const std::string before(static_cast<const char*>(output.data), bytes);
  kernel.interpret(arguments);
  std::vector<ir::Scalar> expected(output.size());
  for (int64_t i = 0; i < output.size(); ++i) expected[i] = element(output, i);
  for (const std::string& target : targets) {
    std::memcpy(output.data, before.data(), bytes);
    kernel.run_on(target, arguments);
    for (int64_t i = 0; i < output.size(); ++i) {
      ASSERT_TRUE(same_number(element(output, i), expected[i], output.dtype))
          << "on " << target << ", element " << i << " is " << number_at(output, i) << " and not "
          << ir::convert(expected[i], output.dtype, DType::F64).as_float() << "\n"
          << kernel.ir(arguments);
    }
  }
}

}  // namespace zellige::testing
