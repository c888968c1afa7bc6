#include "backend/cpu/edges.h"

#include <algorithm>

#include "backend/cpu/dot_shape.h"
#include "ir/evaluate.h"

namespace zellige::cpu {

using ir::Op;
using ir::OpKind;
using ir::Value;

bool Edge::is_within(const Edge& other) const {
  return !other || (std::ranges::includes(bounds, other.bounds) && other.granule % granule == 0);
}

Edges furthest(Edges a, const Edges& b) {
  if (a.empty() || b.empty()) return {};
  for (const Edge& edge : b) {
    if (std::ranges::any_of(a, [&](const Edge& other) { return edge.is_within(other); })) continue;
    std::erase_if(a, [&](const Edge& other) { return other.is_within(edge); });
    a.insert(edge);
  }
  return a;
}

EdgeReader::EdgeReader(const ir::Program& source, const ir::Program& grid, const std::vector<Value>& parameters)
    : grid_(grid),
      definitions_(ir::definitions(source)),
      ranges_(passes::value_ranges(source)),
      is_in_grid_(grid.types.size()),
      is_parameter_(grid.types.size()) {
  for (const Value parameter : parameters) is_parameter_[parameter.id] = true;
  definitions_.resize(grid.types.size());
  for (size_t id = ranges_.size(); id < grid.types.size(); ++id)
    ranges_.push_back(passes::range_of_type(grid.types[id]));
  ir::walk(grid.body, [&](const Op& op) {
    if (!op.blocks.empty() || op.results.empty() || !grid.type(op.result()).is_scalar()) return;
    const int id = op.result().id;
    is_in_grid_[id] = true;
    definitions_[id] = &scalar_ops_.emplace_back(op);
    if (id >= source.types.size()) ranges_[id] = passes::range_of_result(grid, op, 0, ranges_);
  });
}

Edge EdgeReader::of_count(Value count, int extent) const {
  Edge edge;
  if (extent > kMaxThinRows && !is_float(grid_.type(count).dtype)) add_bounds(count, extent, edge);
  return edge;
}

Edge EdgeReader::of_shortness(Value condition, int extent) const {
  const Op* op = definitions_[condition.id];
  if (!op || op->kind != OpKind::Lt) return {};
  return ranges_[op->operands[1].id].low >= extent ? of_count(op->operands[0], extent) : Edge();
}

Edge EdgeReader::of_access(const Op& op, int side) const {
  const ir::TileAccess access(op);
  const int extent = grid_.type(access.tile).extent(side);
  if (extent <= kMaxThinRows) return {};
  Edge edge = of_count(side == 0 ? access.valid_rows : access.valid_cols, extent);
  const int axis = side == 0 ? op.attributes.row_axis : op.attributes.col_axis;
  const int64_t pinned = grid_.type(access.array).shape[axis];
  const Value origin = access.origin[axis];
  if (pinned == ir::kDynamic) {
    edge.bounds.insert(from(origin, {access.array, axis}));
  } else if (pinned != extent && ranges_[origin.id].high > pinned - extent) {
    edge.bounds.insert(from(origin, {{}, pinned}));
  }
  return edge;
}

const Op* EdgeReader::made_in_grid(Value value) const {
  return is_in_grid_[value.id] ? definitions_[value.id] : nullptr;
}

const Op* EdgeReader::exact_cast(Value value) const {
  const Op* op = definitions_[value.id];
  if (!op || op->kind != OpKind::Cast) return nullptr;
  const DType from = grid_.type(op->operands[0]).dtype, to = grid_.type(value).dtype;
  const bool is_index = from == DType::I32 || from == DType::I64;
  return is_index && ranges_[op->operands[0].id].within(ir::lowest(to), ir::highest(to)) ? op : nullptr;
}

// What a parameter was made from is out of the grid's reach.
Value EdgeReader::uncast(Value value) const {
  while (is_in_grid_[value.id] && exact_cast(value)) value = definitions_[value.id]->operands[0];
  return value;
}

Bound EdgeReader::up_to(Value end) const {
  if (ranges_[end.id].is_point()) return {{}, ranges_[end.id].low};
  Value size = end;
  while (const Op* cast = exact_cast(size)) size = cast->operands[0];
  const Op* op = definitions_[size.id];
  if (op && op->kind == OpKind::Size && is_parameter_[op->operands[0].id])
    return {op->operands[0], op->attributes.axis};
  return {uncast(end)};
}

Bound EdgeReader::from(Value origin, Bound bound) const {
  if (!ranges_[origin.id].within(0, 0)) bound.origin = uncast(origin);
  return bound;
}

void EdgeReader::add_bounds(Value count, int extent, Edge& edge) const {
  if (ranges_[count.id].low >= extent) return;
  const Op* op = made_in_grid(uncast(count));
  const OpKind kind = op ? op->kind : OpKind::Constant;
  if (kind == OpKind::Min) {
    for (const Value operand : op->operands) add_bounds(operand, extent, edge);
    return;
  }
  for (int i = 0; kind == OpKind::Max && i < 2; ++i) {
    if (ranges_[op->operands[i].id].high <= 0) return add_bounds(op->operands[1 - i], extent, edge);
  }
  const DType dtype = grid_.type(uncast(count)).dtype;
  const passes::Range range = ranges_[uncast(count).id];
  const bool may_wrap = range.low == ir::lowest(dtype) && range.high == ir::highest(dtype);
  edge.bounds.insert(kind == OpKind::Sub && !may_wrap ? from(op->operands[1], up_to(op->operands[0])) : up_to(count));
}

}  // namespace zellige::cpu
