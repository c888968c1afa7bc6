#include "runtime/top_level.h"

#include <algorithm>
#include <bit>
#include <set>

#include "ir/evaluate.h"
#include "ir/views.h"
#include "runtime/arguments.h"
#include "support/check.h"

namespace zellige::runtime {
namespace {

using ir::Op;
using ir::Value;
using enum ir::OpKind;

constexpr char kNotStrided = kMaxRank + 1;  // the class of no argument

ir::Scalar evaluate_scalar(const ir::Program& program, const Op& op, const ir::Frame& frame) {
  if (op.kind == Constant) return op.attributes.value;
  if (op.kind == Size) return ir::Scalar::from_int(frame.array(op.operands[0]).shape[op.attributes.axis]);
  ir::Scalar operands[3];
  for (size_t i = 0; i < op.operands.size(); ++i) operands[i] = frame.scalar(op.operands[i]);
  return ir::evaluate(op.kind, program.type(op.operands.back()).dtype, program.type(op.result()).dtype,
                      {operands, op.operands.size()});
}

std::string message_of(const Op& requirement, const ir::Frame& frame) {
  std::string message = requirement.attributes.text;
  size_t at = 0;
  for (const Value number : std::span(requirement.operands).subspan(1)) {
    at = message.find("{}", at);
    if (at != std::string::npos) message.replace(at, 2, concat(frame.scalar(number).as_int()));
  }
  return message;
}

bool is_empty(const ArrayView& array) {
  return std::count(array.shape.begin(), array.shape.begin() + array.rank, 0) > 0;
}

// From the last new axis back, each is cut from a run of the source's axes that follow each other in memory.
bool find_reshaped_strides(const ArrayView& source, int first, int span, ArrayView& view) {
  int unused = first + span;
  int64_t left = 1, stride = 1;
  for (int axis = first + span + view.rank - source.rank; axis-- > first;) {
    while (left % view.shape[axis] != 0) {
      if (unused-- == first) return false;
      if (source.shape[unused] == 1) continue;
      if (left == 1) stride = source.strides[unused];
      if (source.strides[unused] != stride * left) return false;
      left *= source.shape[unused];
    }
    view.strides[axis] = stride;
    stride *= view.shape[axis];
    left /= view.shape[axis];
  }
  return true;
}

// Moves the view's base and gives it the strides of the axes that it makes. False if that is not all there is to it.
bool find_strides(const Op& op, const ArrayView& source, const ir::Frame& frame, ArrayView& view) {
  const int axis = op.attributes.axis;
  if (op.kind == ViewPermute || op.kind == ViewSwizzle) return op.kind == ViewPermute;
  if (op.kind == ViewReshape) return find_reshaped_strides(source, axis, op.attributes.span, view);
  const auto is_inside = [&](int64_t position) { return position >= 0 && position < source.shape[axis]; };
  const int64_t start = frame.scalar(op.operands[1]).as_int();
  if (!is_inside(start)) return false;
  view.data = static_cast<char*>(view.data) + start * source.strides[axis] * bytes_of(view.dtype);
  if (op.kind == ViewPick || view.shape[axis] == 1) return true;
  if (!is_inside(start + (view.shape[axis] - 1) * op.attributes.step)) return false;
  view.strides[axis] = source.strides[axis] * op.attributes.step;
  return true;
}

ArrayView evaluate_view(const ir::Program& program, const Op& op, const ir::Frame& frame) {
  const ArrayView& source = frame.array(op.operands[0]);
  const std::vector<int64_t> shape = ir::view_shape(program, op, std::span(source.shape).first(source.rank),
                                                    [&](Value size) { return frame.scalar(size).as_int(); });
  const std::vector<ir::ViewAxis> axes = ir::view_axes(program, op);
  ArrayView view = source;
  view.rank = static_cast<int>(shape.size());
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = axes[axis].source_axis == ir::kNoAxis ? 0 : source.strides[axes[axis].source_axis];
  }
  if (is_empty(view)) return view;
  if (source.data == nullptr || is_empty(source) || !find_strides(op, source, frame, view)) view.data = nullptr;
  return view;
}

}  // namespace

ir::Frame evaluate_top_level(const ir::Program& program, Arguments arguments, const Allocate& allocate) {
  ir::Frame frame = bind_arguments(program, arguments);
  const auto integer = [&](Value value) { return frame.scalar(value).as_int(); };
  for (const Op& op : program.body.ops) {
    if (op.kind == Grid) {
      if (integer(op.operands[0]) > INT32_MAX)
        fail("[", program.name, "] a grid may have at most ", INT32_MAX, " indices, not ", integer(op.operands[0]));
    } else if (op.kind == Require) {
      if (integer(op.operands[0]) == 0) fail("[", program.name, "] ", message_of(op, frame));
    } else if (op.kind == Alloc) {
      std::vector<int64_t> shape(op.operands.size());
      std::ranges::transform(op.operands, shape.begin(), integer);
      const ir::Type& type = program.type(op.result());
      frame.set(op.result(), suited_to(type, allocate(type.dtype, shape)));
    } else if (ir::is_view(op.kind)) {
      frame.set(op.result(), suited_to(program.type(op.result()), evaluate_view(program, op, frame)));
    } else {
      frame.set(op.result(), evaluate_scalar(program, op, frame));
    }
  }
  return frame;
}

ir::Frame evaluate_without_memory(const ir::Program& program, Arguments arguments) {
  return evaluate_top_level(program, arguments, [](DType dtype, const std::vector<int64_t>& shape) {
    constexpr uintptr_t kLikeAnAllocation = uintptr_t{1} << 20;
    return ArrayView(std::bit_cast<void*>(kLikeAnAllocation), dtype, shape);
  });
}

std::vector<int64_t> evaluate_sizes(const ir::Program& program, Arguments first, std::span<const Value> sizes) {
  check_first_arguments(program, first);
  ir::Frame frame = bind_arguments(program, first);
  std::vector<bool> is_known(program.types.size());
  for (size_t i = 0; i < first.size(); ++i) is_known[program.body.arguments[i].id] = true;
  const auto knows = [&](Value value) -> bool { return is_known[value.id]; };
  for (const Op& op : program.body.ops) {
    const bool is_scalar = op.kind == Constant || op.kind == Size || ir::is_elementwise(op.kind);
    if (!is_scalar || !std::ranges::all_of(op.operands, knows)) continue;
    frame.set(op.result(), evaluate_scalar(program, op, frame));
    is_known[op.result().id] = true;
  }
  if (!std::ranges::all_of(sizes, knows))
    fail<CompileError>("[", program.name, "] a result's size comes from that of scratch");
  std::vector<int64_t> numbers;
  for (const Value size : sizes) numbers.push_back(frame.scalar(size).as_int());
  return numbers;
}

DerivedArrays::DerivedArrays(const ir::Program& program) {
  const std::vector<bool> tiled = tiled_arrays(program);
  std::set<Value> accessed;
  ir::walk(program.body, [&](const Op& op) {
    if (ir::reads_memory(op.kind) || ir::writes_memory(op.kind)) accessed.insert(op.operands[0]);
    if (op.kind == LoadPages) accessed.insert(ir::PagedAccess(op).table);
  });
  for (const Op& op : program.body.ops) {
    if (ir::is_view(op.kind) ? accessed.contains(op.result()) : op.kind == Alloc && tiled[op.result().id])
      arrays_.push_back({op.result(), op.kind != Alloc, tiled[op.result().id]});
  }
}

std::string DerivedArrays::classes(const ir::Program& program, Arguments arguments) const {
  if (arrays_.empty()) return "";
  const ir::Frame frame = evaluate_without_memory(program, arguments);
  std::string classes;
  for (const Derived& derived : arrays_) {
    const ArrayView& array = frame.array(derived.array);
    classes += array.data == nullptr && !is_empty(array) ? kNotStrided : class_of(array, derived.is_tiled);
  }
  return classes;
}

ir::Program DerivedArrays::specialize(const ir::Program& program, const std::string& classes) const {
  const size_t parameters = program.body.arguments.size();
  ir::Program result = runtime::specialize(program, classes.substr(0, parameters));
  for (size_t i = 0; i < arrays_.size(); ++i) {
    ir::Type& type = result.types[arrays_[i].array.id];
    type.strided = arrays_[i].is_view && classes[parameters + i] != kNotStrided;
    if (classes[parameters + i] != kNotStrided) set_class(type, classes[parameters + i]);
  }
  return result;
}

}  // namespace zellige::runtime
