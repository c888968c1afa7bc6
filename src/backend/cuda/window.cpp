#include "backend/cuda/window.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace zellige::cuda {

using ir::Op;
using ir::Value;

std::string valid_count(Emitter& emitter, const Op& access, int axis) {
  const Value valid = Access(access).valid[axis];
  const int64_t extent = emitter.facts.domain(access)[axis];
  if (const auto known = emitter.facts.constant(valid)) return concat(std::clamp<int64_t>(*known, 0, extent));
  return concat("clamp_to(", emitter.scalar(valid), ", ", extent, ")");
}

std::string coordinate(Emitter& emitter, const Op& access, int array_axis) {
  const Value origin = Access(access).origin[array_axis];
  const std::string text = emitter.scalar(origin);
  return emitter.facts.type(origin).dtype == DType::I32 ? text : concat("narrowed(", text, ")");
}

Window::Window(Emitter& emitter, const Op& access)
    : emitter_(emitter), op_(access), access_(access), name_(emitter.fresh_name("w")) {
  const Value array = access.operands[0];
  const Extents& axes = access_.axes;
  std::vector<std::string> checks, steps;
  for (int axis = 0; axis < emitter.facts.type(array).rank(); ++axis) {
    if (access_.is_looked_up(axis)) continue;
    const std::string origin = coordinate(emitter, access, axis);
    steps.push_back(emitter.steps(array, axis, origin));
    if (axis != axes[0] && axis != axes[1]) checks.push_back(emitter.inside(array, axis, access_.origin[axis], origin));
  }
  std::string inside = join(checks, " && ");
  // Kept apart, it leaves the spans constant more often, and their tests then hold no registers.
  if (emitter.placement.mma && !inside.empty()) {
    inside_ = name_ + "_inside";
    emitter.line("const bool ", inside_, " = ", std::exchange(inside, ""), ";");
  }
  for (int side = 0; side < 2; ++side) {
    std::string valid = valid_count(emitter, access, side);
    if (side == 0 && !inside.empty()) valid = concat(inside, " ? ", valid, " : 0");
    const bool runs = axes[side] != ir::kNoAxis;
    if (!runs && valid == "1") continue;
    spans_[side] = name_ + (side == 0 ? "_rows" : "_cols");
    if (access_.is_paged(side)) {
      emitter.line("const Span ", spans_[side], " = {0, u32(", valid, ")};");
      continue;
    }
    emitter.line("const Span ", spans_[side], " = live_span(", runs ? coordinate(emitter, access, axes[side]) : "0",
                 ", ", valid, ", ", runs ? emitter.size(array, axes[side]) : "1", ");");
  }
  const std::string offset = join(steps, " + ");
  emitter.line("const auto ", name_, " = moved(", emitter.pointer(array), ", ", offset.empty() ? "0" : offset, ");");
  if (access_.pages) open_table();
}

int64_t Window::page_size() const { return emitter_.facts.type(access_.array).shape[access_.pages->slot_axis]; }

void Window::open_table() {
  const ir::PagedAccess& pages = *access_.pages;
  const int last = static_cast<int>(pages.table_indices.size());
  std::vector<std::string> checks, steps;
  for (int axis = 0; axis < last; ++axis) {
    const std::string index = emitter_.scalar(pages.table_indices[axis]);
    checks.push_back(emitter_.inside(pages.table, axis, pages.table_indices[axis], index));
    steps.push_back(emitter_.steps(pages.table, axis, index));
  }
  const std::string inside = join(checks, " && "), offset = join(steps, " + ");
  emitter_.line("const auto ", name_, "_table = page_table<", page_size(), ">(moved(", emitter_.pointer(pages.table),
                ", ", offset.empty() ? "0" : offset, "), ", inside.empty() ? "true" : inside, ", ",
                emitter_.steps(pages.table, last, "1"), ", ", emitter_.size(pages.table, last), ", ",
                emitter_.size(pages.array, pages.page_axis), ", ", emitter_.scalar(pages.origin[pages.slot_axis]),
                ");");
}

std::string Window::page(const std::string& line) const {
  return concat("page_of(", name_, "_table, ", line, ", within(", line, ", ", spans_[access_.pages->side], "))");
}

std::string Window::slot(const std::string& line) const { return concat("slot_of(", name_, "_table, ", line, ")"); }

std::string Window::is_live(const std::string& row, const std::string& col, const std::string& page) const {
  const auto within = [&](int side, const std::string& position) {
    if (access_.is_paged(side)) return page + " >= 0";
    return spans_[side].empty() ? "" : concat("within(", position, ", ", spans_[side], ")");
  };
  return join({inside_, within(0, row), within(1, col)}, " && ");
}

std::string Window::address(const std::string& row, const std::string& col, const std::string& page) const {
  const auto along = [&](int side, const std::string& position) {
    if (!access_.is_paged(side)) return emitter_.steps(access_.array, access_.axes[side], position);
    return concat(emitter_.steps(access_.array, access_.pages->page_axis, page), " + ",
                  emitter_.steps(access_.array, access_.axes[side], slot(position)));
  };
  const std::string offset = join({along(0, row), along(1, col)}, " + ");
  return offset.empty() ? name_ : concat("moved(", name_, ", ", offset, ")");
}

std::string Window::is_whole() const {
  const auto covers = [&](int side) {
    return spans_[side].empty() ? "" : concat(spans_[side], ".count == ", emitter_.facts.domain(op_)[side]);
  };
  return join({inside_, covers(0), covers(1)}, " && ");
}

std::string Window::has_whole_runs(int run) const {
  const Value array = op_.operands[0];
  const ir::Type& type = emitter_.facts.type(array);
  const Value origin = access_.origin[op_.attributes.col_axis];
  std::vector<std::string> conditions = {concat("(", spans_[1], ".first | ", spans_[1], ".count) % ", run, " == 0")};
  if (!type.aligned || !emitter_.facts.is_multiple(origin, run))
    conditions.push_back(concat("is_aligned(as_run<", run, ">(", name_, "))"));
  if (!type.aligned && !access_.pages && emitter_.facts.domain(op_)[0] > 1)
    conditions.push_back(concat(emitter_.steps(array, op_.attributes.row_axis, "1"), " % ", run, " == 0"));
  if (!type.aligned && access_.pages) {
    for (const int axis : {access_.pages->page_axis, access_.pages->slot_axis})
      conditions.push_back(concat(emitter_.steps(array, axis, "1"), " % ", run, " == 0"));
  }
  return join(conditions, " && ");
}

}  // namespace zellige::cuda
