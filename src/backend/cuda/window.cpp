#include "backend/cuda/window.h"

#include <algorithm>
#include <vector>

namespace zellige::cuda {

using ir::Op;
using ir::Value;

std::string valid_count(Emitter& emitter, const Op& access, int axis) {
  const ir::TileAccess parts(access);
  const Value valid = axis == 0 ? parts.valid_rows : parts.valid_cols;
  const int64_t extent = emitter.facts.domain(access)[axis];
  if (const auto known = emitter.facts.constant(valid)) return concat(std::clamp<int64_t>(*known, 0, extent));
  return concat("clamp_to(", emitter.scalar(valid), ", ", extent, ")");
}

std::string coordinate(Emitter& emitter, const Op& access, int array_axis) {
  const Value origin = ir::TileAccess(access).origin[array_axis];
  const std::string text = emitter.scalar(origin);
  return emitter.facts.type(origin).dtype == DType::I32 ? text : concat("narrowed(", text, ")");
}

Window::Window(Emitter& emitter, const Op& access) : emitter_(emitter), op_(access), name_(emitter.fresh_name("w")) {
  const Value array = access.operands[0];
  const Extents axes = {access.attributes.row_axis, access.attributes.col_axis};
  std::vector<std::string> checks, steps;
  for (int axis = 0; axis < emitter.facts.type(array).rank(); ++axis) {
    const std::string origin = coordinate(emitter, access, axis);
    steps.push_back(emitter.steps(array, axis, origin));
    if (axis != axes[0] && axis != axes[1])
      checks.push_back(emitter.inside(array, axis, ir::TileAccess(access).origin[axis], origin));
  }
  const std::string inside = join(checks, " && ");
  for (int side = 0; side < 2; ++side) {
    std::string valid = valid_count(emitter, access, side);
    if (side == 0 && !inside.empty()) valid = concat(inside, " ? ", valid, " : 0");
    const bool runs = axes[side] != ir::kNoAxis;
    if (!runs && valid == "1") continue;
    spans_[side] = name_ + (side == 0 ? "_rows" : "_cols");
    emitter.line("const Span ", spans_[side], " = live_span(", runs ? coordinate(emitter, access, axes[side]) : "0",
                 ", ", valid, ", ", runs ? emitter.size(array, axes[side]) : "1", ");");
  }
  const std::string offset = join(steps, " + ");
  emitter.line("const auto ", name_, " = moved(", emitter.pointer(array), ", ", offset.empty() ? "0" : offset, ");");
}

std::string Window::is_live(const std::string& row, const std::string& col) const {
  const auto within = [](const std::string& position, const std::string& span) {
    return span.empty() ? "" : concat("within(", position, ", ", span, ")");
  };
  return join({within(row, spans_[0]), within(col, spans_[1])}, " && ");
}

std::string Window::address(const std::string& row, const std::string& col) const {
  const Value array = op_.operands[0];
  const std::string offset =
      join({emitter_.steps(array, op_.attributes.row_axis, row), emitter_.steps(array, op_.attributes.col_axis, col)},
           " + ");
  return offset.empty() ? name_ : concat("moved(", name_, ", ", offset, ")");
}

std::string Window::has_whole_runs(int run) const {
  const Value array = op_.operands[0];
  const ir::Type& type = emitter_.facts.type(array);
  const Value origin = ir::TileAccess(op_).origin[op_.attributes.col_axis];
  std::vector<std::string> conditions = {concat("(", spans_[1], ".first | ", spans_[1], ".count) % ", run, " == 0")};
  if (!type.aligned || !emitter_.facts.is_multiple(origin, run))
    conditions.push_back(concat("is_aligned(as_run<", run, ">(", name_, "))"));
  if (!type.aligned && emitter_.facts.domain(op_)[0] > 1)
    conditions.push_back(concat(emitter_.steps(array, op_.attributes.row_axis, "1"), " % ", run, " == 0"));
  return join(conditions, " && ");
}

}  // namespace zellige::cuda
