#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <optional>

#include "ir/text.h"
#include "ir/views.h"
#include "passes/view_rewriter.h"
#include "passes/views.h"
#include "support/check.h"
#include "zellige/array.h"

namespace zellige::passes {
namespace {

using ir::Op;
using ir::Value;
using enum ir::OpKind;

// Why a step could not be taken, or null if it was.
using Obstacle = const char*;
constexpr Obstacle kSwizzled = "a swizzle is no strides";

// A tile access whose sides may step over elements.
struct Window {
  struct Side {
    int axis, extent;
    Value valid;
    int step = 1;
  };
  Value array;
  std::vector<Value> origin;
  std::array<Side, 2> sides;

  Side* along(int axis) { return sides[0].axis == axis ? &sides[0] : sides[1].axis == axis ? &sides[1] : nullptr; }

  // Puts `with` in place of `count` coordinates, along which no side runs.
  void splice(int first, int count, const std::vector<Value>& with) {
    origin.insert(origin.erase(origin.begin() + first, origin.begin() + first + count), with.begin(), with.end());
    for (Side& side : sides)
      if (side.axis >= first + count) side.axis += static_cast<int>(with.size()) - count;
  }
};

// A top-level array, and the positions along its leading axes that a grid takes from it.
struct Hoisted {
  Value array;
  std::vector<Value> picks;
};

class Folder : public ViewRewriter {
 public:
  using ViewRewriter::ViewRewriter;

  std::vector<FoldedViews::Note> notes;

 private:
  std::vector<Value> rewrite_access(const Op& op, std::vector<Value> operands, int number) override {
    const bool is_tile_access = op.kind == Load || op.kind == Store || op.kind == AtomicAdd;
    const Value data = ir::reads_memory(op.kind) ? op.result()
                       : is_tile_access          ? ir::TileAccess(op).tile
                                                 : ir::ElementAccess(op).value;
    notes.push_back({number, concat(op.line > 0 ? concat("line ", op.line, ": ") : "", ir::name_of(op.kind), " of ",
                                    ir::print(source_.type(data)))});
    if (op.kind == LoadPages) return fold_pages(op, std::move(operands));
    if (!is_tile_access) return copy(op, std::move(operands));

    Window window = window_of(op, operands);
    notes.back().obstacle = fold(window);
    if (!notes.back().obstacle.empty()) return copy(op, std::move(operands));
    Op folded = op;
    folded.attributes = {.row_axis = window.sides[0].axis, .col_axis = window.sides[1].axis};
    std::vector<Value> all{window.array};
    all.insert(all.end(), window.origin.begin(), window.origin.end());
    all.insert(all.end(), {window.sides[0].valid, window.sides[1].valid});
    if (op.kind != Load) all.push_back(operands.back());
    return copy(folded, std::move(all));
  }

  // Pages are no rectangle, so the views of the array and of the table can only go to the top level.
  std::vector<Value> fold_pages(Op op, std::vector<Value> operands) {
    const auto at_table = operands.end() - op.attributes.span - 1;
    Hoisted array, table;
    Obstacle obstacle = hoist(operands[0], array);
    if (obstacle == nullptr) obstacle = hoist(*at_table, table);
    if (obstacle != nullptr) {
      notes.back().obstacle = obstacle;
      return copy(op, std::move(operands));
    }
    operands[0] = array.array;
    *at_table = table.array;
    operands.insert(at_table + 1, table.picks.begin(), table.picks.end());
    operands.insert(operands.begin() + 1, array.picks.begin(), array.picks.end());
    op.attributes.span += static_cast<int>(table.picks.size());
    for (int* axis : {&op.attributes.axis, &op.attributes.row_axis, &op.attributes.col_axis})
      if (*axis != ir::kNoAxis) *axis += static_cast<int>(array.picks.size());
    return copy(op, std::move(operands));
  }

  Window window_of(const Op& op, const std::vector<Value>& operands) {
    const int rank = result_.type(operands[0]).rank();
    Window window{operands[0], {}, {}};
    for (int axis = 0; axis < rank; ++axis) window.origin.push_back(cast(operands[1 + axis]));
    for (const int side : {0, 1}) {
      const int extent = source_.type(ir::TileAccess(op).tile).extent(side);
      const int axis = side == 0 ? op.attributes.row_axis : op.attributes.col_axis;
      window.sides[side] = {extent == 1 ? ir::kNoAxis : axis, extent, cast(operands[1 + rank + side])};
    }
    return window;
  }

  // Returns why the window is no strides, or nothing.
  std::string fold(Window& window) {
    Obstacle stopped = nullptr;
    while (const Op* view = view_of(window.array)) {
      if (is_better_on_host(*view, window)) break;
      Window below = window;
      if ((stopped = descend(*view, below)) != nullptr) break;
      window = below;
      window.array = view->operands[0];
    }
    if (view_of(window.array) == nullptr && window.sides[0].step == 1 && window.sides[1].step == 1) return "";

    Hoisted hoisted;
    if (const Obstacle obstacle = hoist(window.array, hoisted)) {
      if (obstacle == kSwizzled || stopped == nullptr) return obstacle;
      const Value raised = raise_slice(window.array);
      if (!raised || raised == window.array) return concat(stopped, ", and ", obstacle);
      window.array = raised;
      return fold(window);
    }
    window.array = hoisted.array;
    window.splice(0, 0, hoisted.picks);
    for (Window::Side& side : window.sides)
      if (side.step != 1 && !take_steps(window, side))
        return "the start of a slice with a step changes within the grid, and maybe not by whole steps";
    return "";
  }

  // A step needs the host anyway. And the host sees whether a start is aligned, where a back end would have to doubt
  // it.
  bool is_better_on_host(const Op& view, Window& window) {
    if (view.kind != ViewSlice || window.along(view.attributes.axis) == nullptr) return false;
    const bool has_unknown_start = !facts(view.operands[1]).range.is_point() && !result_.type(view.result()).writable;
    Hoisted hoisted;
    return (view.attributes.step != 1 || has_unknown_start) && hoist(view.result(), hoisted) == nullptr;
  }

  // Says the same access in terms of the view's source.
  Obstacle descend(const Op& view, Window& window) {
    const int axis = view.attributes.axis;
    if (view.kind == ViewSwizzle) return kSwizzled;
    if (view.kind == ViewReshape) return descend_reshape(view, window);
    if (view.kind == ViewPick) {
      window.splice(axis, 0, {cast(view.operands[1])});
    } else if (view.kind == ViewPermute) {
      const std::vector<Value> origin = window.origin;
      for (size_t i = 0; i < origin.size(); ++i) window.origin[view.attributes.order[i]] = origin[i];
      for (Window::Side& side : window.sides)
        if (side.axis != ir::kNoAxis) side.axis = view.attributes.order[side.axis];
    } else {
      if (const Obstacle obstacle = clip(window, axis)) return obstacle;
      if (Window::Side* side = window.along(axis)) {
        if (std::abs(int64_t{side->step} * view.attributes.step) > kMaxAxisSize) return "its steps are too long";
        side->step *= view.attributes.step;
      }
      window.origin[axis] = multiply_add(window.origin[axis], constant(view.attributes.step), cast(view.operands[1]));
    }
    return nullptr;
  }

  Obstacle descend_reshape(const Op& view, Window& window) {
    const int first = view.attributes.axis, made = axes_made(view), span = view.attributes.span;
    Value flat = constant(0);
    Window::Side* side = nullptr;
    for (int axis = first; axis < first + made; ++axis) {
      if (side != nullptr) return "the tile runs along an axis of a reshape that is not its last";
      side = window.along(axis);
      if (const Obstacle obstacle = clip(window, axis)) return obstacle;
      flat = multiply_add(flat, size_of(window.array, axis), window.origin[axis]);
    }
    if (side != nullptr && span != 1) {
      const int64_t line = span == 0 ? 1 : result_.type(view.operands[0]).shape[first + span - 1];
      if (line == ir::kDynamic || side->step != 1 || std::gcd(line, facts(flat).factor) < side->extent)
        return "the tile may cross from one line to the next of the axes that a reshape joins";
    }
    if (span == 0) keep_if(window, compute(Eq, {flat, constant(0)}));
    if (side != nullptr) side->axis = ir::kNoAxis;
    window.splice(first, made, unflatten(view, flat));
    if (side != nullptr) side->axis = first + span - 1;
    return nullptr;
  }

  // Has the valid extents do what the view's own ends did along this axis. They can cut only the far end of a tile.
  Obstacle clip(Window& window, int axis) {
    const Value start = window.origin[axis];
    Window::Side* side = window.along(axis);
    if (side == nullptr) {
      keep_if(window, is_inside(start, window.array, axis));
      return nullptr;
    }
    if (side->step < 0 || facts(start).range.low < 0) return "the tile may begin outside the view";
    const Value left = compute(Sub, {size_of(window.array, axis), start});
    const Value room = compute(FloorDiv, {compute(Add, {left, constant(side->step - 1)}), constant(side->step)});
    side->valid = compute(Min, {side->valid, room});
    return nullptr;
  }

  void keep_if(Window& window, Value condition) {
    window.sides[0].valid = compute(Select, {condition, window.sides[0].valid, constant(0)});
  }

  // A pick that depends on the grid is put off, by keeping its axis in front of the others.
  Obstacle hoist(Value array, Hoisted& hoisted) {
    const Op* view = view_of(array);
    if (view == nullptr) {
      hoisted = {array, {}};
      return facts(array).is_top_level ? nullptr : "a block's scratch takes no other strides";
    }
    if (view->kind == ViewSwizzle) return kSwizzled;
    if (const Obstacle obstacle = hoist(view->operands[0], hoisted)) return obstacle;
    const int leading = static_cast<int>(hoisted.picks.size());
    std::vector<Value> operands = view->operands;
    operands[0] = hoisted.array;
    if (!varies(*view)) {
      if (leading + result_.type(array).rank() > kMaxRank) return "it needs too many axes";
      hoisted.array = make_view(view->kind, operands, ir::with_leading_axes(view->kind, view->attributes, leading),
                                ir::made_sizes(result_, *view));
      return nullptr;
    }
    if (view->kind != ViewPick) return "the start or the size of a slice changes within the grid";
    std::vector<int> order(result_.type(hoisted.array).rank());
    std::iota(order.begin(), order.end(), 0);
    const auto picked = order.begin() + leading + view->attributes.axis;
    std::rotate(order.begin() + leading, picked, picked + 1);
    if (view->attributes.axis != 0) hoisted.array = make_view(ViewPermute, {hoisted.array}, {.order = order}, {});
    hoisted.picks.push_back(cast(operands[1]));
    return nullptr;
  }

  bool varies(const Op& view) {
    return !std::ranges::all_of(std::span(view.operands).subspan(1), [&](Value x) { return facts(x).is_top_level; });
  }

  // The same view, with the last slice that depends on the grid on top. None if a view above it touches its axis.
  Value raise_slice(Value array) {
    const Op* view = view_of(array);
    if (view == nullptr || view->kind == ViewSwizzle) return {};
    if (view->kind == ViewSlice && varies(*view)) return array;
    const Value below = raise_slice(view->operands[0]);
    if (!below) return {};
    const Op& slice = *view_of(below);
    const std::vector<ir::ViewAxis> axes = ir::view_axes(result_, *view);
    const auto kept = std::ranges::find(axes, slice.attributes.axis, &ir::ViewAxis::source_axis);
    if (kept == axes.end()) return {};
    std::vector<Value> lower = view->operands, upper = slice.operands;
    lower[0] = slice.operands[0];
    upper[0] = make_view(view->kind, lower, view->attributes, ir::made_sizes(result_, *view));
    return make_view(ViewSlice, upper, {.axis = static_cast<int>(kept - axes.begin()), .step = slice.attributes.step},
                     ir::made_sizes(result_, slice));
  }

  // Puts a top-level slice, of all the positions that the side's steps can reach, in place of those steps.
  bool take_steps(Window& window, Window::Side& side) {
    Value& origin = window.origin[side.axis];
    const std::optional<Value> phase = phase_of(origin, std::abs(side.step));
    if (!phase) return false;
    const Value step = constant(side.step), size = size_of(window.array, side.axis);
    const Value end = side.step > 0 ? constant(0) : compute(Sub, {size, constant(1)});
    const Value start = compute(Add, {end, compute(Mod, {compute(Sub, {*phase, end}), step})});
    const Value stop = side.step > 0 ? size : constant(-1);
    const Value count = compute(Neg, {compute(FloorDiv, {compute(Sub, {start, stop}), step})});
    window.array =
        make_view(ViewSlice, {window.array, start, count}, {.axis = side.axis, .step = side.step}, {ir::kDynamic});
    origin = compute(FloorDiv, {compute(Sub, {origin, start}), step});
    return true;
  }

  // A top-level value that differs from this one by a multiple of `step`. The multiple is kept small enough that a sum
  // which wraps is outside every array either way.
  std::optional<Value> phase_of(Value value, int step, int depth = 8) {
    constexpr int64_t kSmall = int64_t{1} << 53;
    const Facts& known = facts(value);
    if (known.is_top_level) return value;
    if (step == 1 || (known.factor % step == 0 && known.range.within(-kSmall, kSmall))) return constant(0);
    const Op& op = known.definition;
    const bool only_adds =
        op.kind == Add || op.kind == Sub ||
        (op.kind == Mul && facts(op.operands[1]).range.within(-1, 1) && facts(op.operands[1]).is_top_level);
    if (!only_adds || depth == 0) return {};
    const auto a = phase_of(op.operands[0], step, depth - 1), b = phase_of(op.operands[1], step, depth - 1);
    return a && b ? std::optional(compute(op.kind, {*a, *b})) : std::nullopt;
  }

  Value make_view(ir::OpKind kind, std::vector<Value> operands, const ir::Attributes& attributes,
                  const std::vector<int64_t>& made) {
    const ir::Type type = ir::view_type(kind, result_.type(operands[0]), attributes, made);
    return make(kind, std::move(operands), type, attributes);
  }
};

}  // namespace

bool has_views(const ir::Program& program) {
  bool found = false;
  ir::walk(program.body, [&](const Op& op) { found |= ir::is_view(op.kind); });
  return found;
}

FoldedViews fold_views(const ir::Program& program) {
  const std::optional<ir::Program> joined = join_steps(program);
  Folder folder(joined ? *joined : program);
  ir::Program folded = folder.run();
  return {std::move(folded), std::move(folder.notes)};
}

}  // namespace zellige::passes
