#include "host_array.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ir/evaluate.h"
#include "support/check.h"

namespace zellige::test {
namespace {

std::string list(const std::vector<int64_t>& numbers) {
  std::string text;
  for (const int64_t number : numbers) text += concat(text.empty() ? "" : ", ", number);
  return concat("[", text, "]");
}

ir::Scalar from_integer(int64_t value, DType dtype) {
  return ir::convert(ir::Scalar::from_int(value), DType::I64, dtype);
}

}  // namespace

ir::Scalar small_value(Dice& dice, DType dtype) {
  if (dtype == DType::Bool) return ir::Scalar::from_int(dice.below(2));
  return from_integer(dice.between(is_float(dtype) || ir::lowest(dtype) < 0 ? -kSmall : 0, kSmall), dtype);
}

ir::Scalar wild_value(Dice& dice, DType dtype) {
  if (dice.percent(30) || dtype == DType::Bool) return small_value(dice, dtype);
  const int shift = dice.below(64);
  const int64_t integer = static_cast<int64_t>(dice.bits()) >> shift;
  if (!is_float(dtype)) {
    return from_integer(
        dice.percent(70) ? integer : dice.pick<int64_t>({ir::lowest(dtype), ir::highest(dtype), 31, 32, 64}), dtype);
  }
  const double value = dice.percent(90)
                           ? std::ldexp(static_cast<double>(integer), -dice.below(24))
                           : dice.pick<double>({INFINITY, -INFINITY, NAN, -0.0, 0.5, 0x1p31, -0x1p63, 65520});
  return ir::convert(ir::Scalar::from_float(value), DType::F64, dtype);
}

HostArray::HostArray(Dice& dice, DType dtype, const std::vector<int64_t>& shape, Layout layout, int inner, bool wild)
    : dtype_(dtype), shape_(shape), strides_(shape.size()) {
  const int64_t per_chunk = sizeof(Chunk) / bytes_of(dtype);
  const bool strided = layout >= Layout::Strided;
  std::vector<int> order = dice.permutation(static_cast<int>(shape.size()));
  std::stable_partition(order.begin(), order.end(), [&](int axis) { return axis == inner; });
  first_ = layout == Layout::Aligned ? per_chunk : dice.between(1, 9);
  int64_t step = strided ? dice.between(1, 2) : 1;
  for (const int axis : order) {
    strides_[axis] = step;
    if (strided && dice.percent(30)) {
      strides_[axis] = -step;
      first_ += step * std::max<int64_t>(shape[axis] - 1, 0);
    }
    step = step * std::max<int64_t>(shape[axis], 1) + dice.pick({0, 0, 1, 5});
    if (layout == Layout::Aligned) step = (step + per_chunk - 1) / per_chunk * per_chunk;
  }
  if (layout == Layout::Repeated && !shape.empty()) strides_[dice.below(shape.size())] = 0;

  length_ = step + 32;
  memory_.resize(length_ / per_chunk + 1);
  // Drawing each element would take longer than running the program.
  std::vector<Chunk> samples(61);
  for (Chunk& sample : samples) ir::write_element(&sample, dtype, (wild ? wild_value : small_value)(dice, dtype));
  if (dtype == DType::Bool) samples[0].bytes[0] = 0x80;
  auto* bytes = reinterpret_cast<char*>(memory_.data());
  const int width = bytes_of(dtype);
  for (int64_t i = 0; i < length_; ++i) std::memcpy(bytes + i * width, samples.data() + dice.below(61), width);
}

ArrayView HostArray::view() {
  return {reinterpret_cast<char*>(memory_.data()) + first_ * bytes_of(dtype_), dtype_, shape_, strides_};
}

ir::Scalar HostArray::element(int64_t position) const {
  return ir::read_element(reinterpret_cast<const char*>(memory_.data()) + position * bytes_of(dtype_), dtype_);
}

std::string HostArray::name_position(int64_t position) const {
  int64_t count = 1;
  for (const int64_t size : shape_) count *= size;
  std::vector<int64_t> index(shape_.size());
  for (int64_t number = 0; number < count; ++number) {
    int64_t at = first_, rest = number;
    for (size_t axis = 0; axis < index.size(); rest /= shape_[axis++]) {
      index[axis] = rest % shape_[axis];
      at += index[axis] * strides_[axis];
    }
    if (at == position) return list(index);
  }
  return concat("the gap at offset ", position - first_);
}

std::string HostArray::difference(const HostArray& expected) const {
  if (std::memcmp(memory_.data(), expected.memory_.data(), memory_.size() * sizeof(Chunk)) == 0) return "";
  for (int64_t i = 0; i < length_; ++i) {
    const ir::Scalar got = element(i), wanted = expected.element(i);
    const double x = got.as_float(), y = wanted.as_float();
    if (is_float(dtype_) ? x == y || (std::isnan(x) && std::isnan(y)) : got == wanted) continue;
    return concat(name_position(i), " holds ",
                  is_float(dtype_) ? concat(x, ", not ", y) : concat(got.bits, ", not ", wanted.bits));
  }
  return "";
}

std::string HostArray::describe() const {
  return concat(name_of(dtype_), list(shape_), ", strides ", list(strides_), ", ", first_ * bytes_of(dtype_) % 16,
                " bytes past a multiple of 16");
}

}  // namespace zellige::test
