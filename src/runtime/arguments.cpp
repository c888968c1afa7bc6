#include "runtime/arguments.h"

#include <algorithm>

#include "backend/cuda/module.h"
#include "ir/evaluate.h"
#include "ir/text.h"
#include "runtime/memory.h"
#include "support/check.h"

namespace zellige::runtime {
namespace {

constexpr int kAlignment = 16;
constexpr int64_t kMaxAlignedStride = int64_t{1} << 40;
// A class is one more than the unit axis, plus these. Only an aligned array is told to overlap itself.
constexpr int kAlignedFlag = 16, kOverlapFlag = 32;

// An axis of size 1 has any stride that we like. Preferring the last axis keeps such sizes from making new classes.
int unit_axis_of(const ArrayView& array) {
  for (int axis = array.rank - 1; axis >= 0; --axis)
    if (array.strides[axis] == 1 || (array.shape[axis] <= 1 && axis == array.rank - 1)) return axis;
  return ir::kNoAxis;
}

bool is_aligned(const ArrayView& array, int unit_axis) {
  if (unit_axis == ir::kNoAxis || array.size() == 0 || reinterpret_cast<uintptr_t>(array.data) % kAlignment != 0)
    return false;
  for (int axis = 0; axis < array.rank; ++axis) {
    if (axis == unit_axis || array.shape[axis] == 1) continue;
    const int64_t bytes = array.strides[axis] * bytes_of(array.dtype);
    if (bytes < 0 || bytes % kAlignment != 0 || bytes >= kMaxAlignedStride) return false;
  }
  return true;
}

class Checker {
 public:
  Checker(const ir::Program& program, Arguments arguments) : program_(program), arguments_(arguments) {}

  void check_scalar(size_t index) const {
    const DType dtype = type(index).dtype;
    const int64_t* integer = std::get_if<int64_t>(&arguments_[index]);
    if (is_float(dtype) ? !std::holds_alternative<double>(arguments_[index]) : integer == nullptr)
      refuse<TypeError>(index, "must be a number for ", name_of(dtype));
    if (integer != nullptr && (*integer < ir::lowest(dtype) || *integer > ir::highest(dtype)))
      refuse(index, "is ", *integer, ", which does not fit ", name_of(dtype));
  }

  const ArrayView& check_array(size_t index) const {
    const ir::Type& expected = type(index);
    const ArrayView* array = std::get_if<ArrayView>(&arguments_[index]);
    if (array == nullptr) refuse<TypeError>(index, "must be ", ir::print(expected), ", not a number");
    if (array->rank != expected.rank()) refuse(index, "must be ", ir::print(expected), ", not of rank ", array->rank);
    if (array->dtype != expected.dtype)
      refuse<TypeError>(index, "must be ", ir::print(expected), ", not ", to_string(*array));
    for (int axis = 0; axis < array->rank; ++axis) {
      const int64_t size = array->shape[axis];
      if (size < 0 || size > kMaxAxisSize || (expected.shape[axis] != ir::kDynamic && expected.shape[axis] != size))
        refuse(index, "must be ", ir::print(expected), ", not ", to_string(*array));
    }
    const auto address = reinterpret_cast<uintptr_t>(array->data);
    const bool is_misaligned = address % bytes_of(array->dtype) != 0;
    if ((address == 0 || (is_misaligned && (expected.writable || array->device.is_cuda()))) && array->size() > 0)
      refuse(index, "has a null pointer, or one that is not aligned to its dtype");
    if (expected.writable) check_overlap(index, *array);
    return *array;
  }

  template <class Error = std::invalid_argument, class... Parts>
  [[noreturn]] void refuse(size_t index, const Parts&... parts) const {
    fail<Error>("[", program_.name, "] argument ", index, " ", parts...);
  }

  const ir::Type& type(size_t index) const { return program_.type(program_.body.arguments[index]); }

 private:
  void check_overlap(size_t index, const ArrayView& array) const {
    if (may_overlap_itself(array)) refuse(index, "is written, but its strides make elements overlap");
    for (size_t other = 0; other < arguments_.size(); ++other) {
      const ArrayView* second = std::get_if<ArrayView>(&arguments_[other]);
      if (other != index && second != nullptr && second->rank <= kMaxRank && may_overlap(array, *second))
        refuse(index, "is written, but overlaps argument ", other, "; give the result its own memory");
    }
  }

  const ir::Program& program_;
  Arguments arguments_;
};

}  // namespace

char class_of(const ArrayView& array, bool alignment_matters) {
  const int unit_axis = unit_axis_of(array);
  if (!alignment_matters || !is_aligned(array, unit_axis)) return static_cast<char>(unit_axis + 1);
  return static_cast<char>(unit_axis + 1 + kAlignedFlag + (may_overlap_itself(array) ? kOverlapFlag : 0));
}

void set_class(ir::Type& type, char letter) {
  type.unit_axis = letter % kAlignedFlag - 1;
  type.aligned = letter >= kAlignedFlag;
}

ArrayView suited_to(const ir::Type& type, ArrayView array) {
  for (int axis = 0; axis < array.rank; ++axis)
    if (array.shape[axis] <= 1) array.strides[axis] = axis == type.unit_axis ? 1 : kAlignment;
  return array;
}

std::vector<bool> tiled_arrays(const ir::Program& program) {
  std::vector<bool> tiled(program.types.size());
  const auto mark = [&](const ir::Op& access) {
    tiled[access.operands[0].id] = is_float(program.type(access.operands[0]).dtype);
  };
  ir::walk(program.body, [&](const ir::Op& op) {
    if (zellige::cuda::asks_for_alignment(program, op)) mark(op);
    if (op.kind != ir::OpKind::For) return;
    const std::vector<ir::Op>& body = op.blocks[0].ops;
    if (std::ranges::find(body, ir::OpKind::Dot, &ir::Op::kind) == body.end()) return;
    for (const ir::Op& inner : body)
      if (ir::loads_tile(inner.kind)) mark(inner);
  });
  return tiled;
}

ArgumentClasses check_arguments(const ir::Program& program, Arguments arguments, const std::vector<bool>& tiled) {
  if (arguments.size() != program.body.arguments.size())
    fail("[", program.name, "] takes ", program.body.arguments.size(), " arguments, not ", arguments.size());
  const Checker checker(program, arguments);
  ArgumentClasses result{{}, std::string(arguments.size(), 0)};
  bool has_device = false;
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (!checker.type(index).is_array()) {
      checker.check_scalar(index);
      continue;
    }
    const ArrayView& array = checker.check_array(index);
    if (has_device && array.device != result.device)
      checker.refuse(index, "is on ", to_string(array.device), ", but earlier ones are on ", to_string(result.device));
    has_device = true;
    result.device = array.device;
    result.classes[index] = class_of(array, tiled[program.body.arguments[index].id]);
  }
  return result;
}

void check_first_arguments(const ir::Program& program, Arguments first) {
  const Checker checker(program, first);
  for (size_t index = 0; index < first.size(); ++index) {
    if (checker.type(index).is_array()) {
      checker.check_array(index);
    } else {
      checker.check_scalar(index);
    }
  }
}

void forget_alignment(std::string& classes) {
  for (char& letter : classes) letter %= kAlignedFlag;
}

std::string unaligned_where_overlapping(std::string classes) {
  for (char& letter : classes)
    if (letter >= kOverlapFlag) letter %= kAlignedFlag;
  return classes;
}

ir::Program specialize(ir::Program program, const std::string& classes) {
  for (size_t index = 0; index < classes.size(); ++index) {
    ir::Type& type = program.types[program.body.arguments[index].id];
    if (type.is_array()) set_class(type, classes[index]);
  }
  return program;
}

ir::Frame bind_arguments(const ir::Program& program, Arguments arguments) {
  ir::Frame frame(program);
  for (size_t index = 0; index < arguments.size(); ++index) {
    const ir::Value parameter = program.body.arguments[index];
    const ir::Type& type = program.type(parameter);
    if (const auto* integer = std::get_if<int64_t>(&arguments[index])) {
      frame.set(parameter, ir::Scalar::from_int(*integer));
    } else if (const auto* real = std::get_if<double>(&arguments[index])) {
      frame.set(parameter, ir::convert(ir::Scalar::from_float(*real), DType::F64, type.dtype));
    } else {
      frame.set(parameter, suited_to(type, std::get<ArrayView>(arguments[index])));
    }
  }
  return frame;
}

}  // namespace zellige::runtime
