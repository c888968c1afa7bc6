#include "backend/interpreter/views.h"

#include "ir/views.h"

namespace zellige::interpreter {
namespace {

using enum ir::OpKind;

int64_t multiply_add(int64_t a, int64_t b, int64_t c) { return static_cast<uint64_t>(a) * b + c; }

}  // namespace

View::View(const ir::Program& program, const ir::Op& op, std::vector<int64_t> source_shape,
           const std::function<int64_t(ir::Value)>& integer)
    : op_(&op),
      source_shape_(std::move(source_shape)),
      shape_(ir::view_shape(program, op, source_shape_, integer)),
      element_bytes_(bytes_of(program.type(op.result()).dtype)) {
  if (op.kind == ViewSlice || op.kind == ViewPick) start_ = integer(op.operands[1]);
}

bool View::map(std::vector<int64_t>& position) const {
  for (size_t axis = 0; axis < shape_.size(); ++axis)
    if (position[axis] < 0 || position[axis] >= shape_[axis]) return false;
  const ir::Attributes& attributes = op_->attributes;
  const int first = attributes.axis;
  const auto flatten = [&](size_t end) {
    int64_t flat = 0;
    for (size_t axis = first; axis < end; ++axis) flat = multiply_add(flat, shape_[axis], position[axis]);
    return flat;
  };

  if (op_->kind == ViewSlice) {
    position[first] = multiply_add(position[first], attributes.step, start_);
  } else if (op_->kind == ViewPick) {
    position.insert(position.begin() + first, start_);
  } else if (op_->kind == ViewPermute) {
    const std::vector<int64_t> seen = position;
    for (size_t axis = 0; axis < seen.size(); ++axis) position[attributes.order[axis]] = seen[axis];
  } else if (op_->kind == ViewSwizzle) {
    const uint64_t row_offset = static_cast<uint64_t>(flatten(shape_.size() - 1)) * attributes.span;
    const uint64_t flipped = (row_offset >> 7) % (attributes.span / 16) << 4;
    position.back() = static_cast<int64_t>((position.back() * element_bytes_) ^ flipped) / element_bytes_;
  } else {
    const size_t end = first + attributes.span + shape_.size() - source_shape_.size();
    int64_t flat = flatten(end);
    position.erase(position.begin() + first, position.begin() + end);
    for (int axis = first + attributes.span; axis-- > first;) {
      if (source_shape_[axis] == 0 || flat < 0) return false;
      position.insert(position.begin() + first, flat % source_shape_[axis]);
      flat /= source_shape_[axis];
    }
    return flat == 0;
  }
  return true;
}

}  // namespace zellige::interpreter
