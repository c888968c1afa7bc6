// Host arrays for tests, filled and read as doubles.
#pragma once

#include <functional>
#include <random>
#include <vector>

#include "ir/evaluate.h"
#include "zellige/array.h"

namespace zellige::test {

inline void* address_of(const ArrayView& array, const std::vector<int64_t>& position) {
  int64_t offset = 0;
  for (int axis = 0; axis < array.rank; ++axis) offset += position.at(axis) * array.strides[axis];
  return static_cast<char*>(array.data) + offset * bytes_of(array.dtype);
}

inline double get(const ArrayView& array, const std::vector<int64_t>& position) {
  return ir::convert(ir::read_element(address_of(array, position), array.dtype), array.dtype, DType::F64).as_float();
}

inline void set(const ArrayView& array, const std::vector<int64_t>& position, double value) {
  ir::write_element(address_of(array, position), array.dtype,
                    ir::convert(ir::Scalar::from_float(value), DType::F64, array.dtype));
}

// In row-major order.
inline void for_each_position(const ArrayView& array, const std::function<void(const std::vector<int64_t>&)>& visit) {
  std::vector<int64_t> position(array.rank);
  for (int64_t left = array.size(); left > 0; --left) {
    visit(position);
    for (int axis = array.rank - 1; axis >= 0 && ++position[axis] == array.shape[axis]; --axis) position[axis] = 0;
  }
}

inline Array array_of(DType dtype, const std::vector<int64_t>& shape,
                      const std::function<double(const std::vector<int64_t>&)>& value) {
  Array array = Array::empty(dtype, shape);
  for_each_position(array, [&](const std::vector<int64_t>& position) { set(array, position, value(position)); });
  return array;
}

inline Array filled_array(DType dtype, const std::vector<int64_t>& shape, double value) {
  return array_of(dtype, shape, [&](const auto&) { return value; });
}

inline Array listed_array(DType dtype, const std::vector<int64_t>& shape, const std::vector<double>& values) {
  size_t next = 0;
  return array_of(dtype, shape, [&](const auto&) { return values.at(next++); });
}

inline Array normal_array(DType dtype, const std::vector<int64_t>& shape, unsigned seed, double mean = 0) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal(mean);
  return array_of(dtype, shape, [&](const auto&) { return normal(random); });
}

inline std::vector<double> values_of(const ArrayView& array) {
  std::vector<double> values;
  for_each_position(array, [&](const std::vector<int64_t>& position) { values.push_back(get(array, position)); });
  return values;
}

}  // namespace zellige::test
