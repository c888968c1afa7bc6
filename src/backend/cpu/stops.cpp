#include "backend/cpu/stops.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "backend/cpu/dot_shape.h"
#include "backend/cpu/orient.h"
#include "ir/evaluate.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

// Whether each element of the result is one of the operand, or is zero where that is.
bool passes_zeros_on(const Op& op) {
  using enum OpKind;
  return op.kind == Copy || op.kind == Cast || op.kind == Transpose || op.kind == Pack;
}

// Of such an op, either way. A pack's sides are its depth and its width.
int side_across(const Op& op, int side) {
  return op.kind == OpKind::Transpose || op.attributes.transpose_a ? 1 - side : side;
}

int depth_side(const Op& dot, int operand) {
  return operand == 0 ? !dot.attributes.transpose_a : dot.attributes.transpose_b;
}

class StopFinder {
 public:
  StopFinder(const ir::Program& program, const EdgeReader& reader)
      : program_(program), tails_(program, reader), stops_(program.types.size()), readers_(program.types.size()) {
    const bool stops_reductions = has_dot(program);  // or else short tiles cost only what memory they touch
    ir::walk(program.body, [&](const Op& op) {
      for (const Value operand : op.operands) readers_[operand.id].push_back(&op);
      for (const ir::Block& block : op.blocks)
        for (const Value value : block.yields) readers_[value.id].push_back(&op);
      if (op.kind == OpKind::Dot) stops_[op.result().id] = stop_of_dot(op);
      if (op.kind == OpKind::Reduce && stops_reductions) stops_[op.result().id] = stop_of_reduction(op);
    });
  }

  // What can stand for each fill whose filler no one reads.
  std::map<Value, Value> needless_fills() const {
    std::map<Value, Value> found;
    ir::walk(program_.body, [&](const Op& op) {
      if (op.kind != OpKind::Select && op.kind != OpKind::Copy) return;
      const Op* select = op.kind == OpKind::Select ? &op : select_in_branch(op);
      if (!select || program_.type(select->operands[1]) != program_.type(op.result())) return;
      for (const int side : {0, 1}) {
        const Edge edge = tails_.of_comparison(select->operands[0], side);
        if (edge && is_read_within(op.result(), side, edge)) found[op.result()] = select->operands[1];
      }
    });
    return found;
  }

  std::vector<Edges> stops() && { return std::move(stops_); }

 private:
  Edges stop_of_dot(const Op& op) const {
    const bool is_long = is_long_dot(program_, op, tails_.made_by(op.operands[1], OpKind::Load) != nullptr);
    if (op.attributes.transpose_b && !is_long) return {};
    const int depth = depth_of(program_, op);
    if (depth % kDepthGranule != 0) return {};
    Edge left = tails_.equal_from(op.operands[0], depth_side(op, 0), 0);
    Edge right = tails_.equal_from(op.operands[1], depth_side(op, 1), 0);
    const bool is_exact = is_long || (op.attributes.span == 0 && program_.type(op.result()).rows() > kMaxThinRows);
    left.granule = right.granule = is_exact ? 1 : kDepthGranule;
    return furthest(only(left), only(right));
  }

  Edges stop_of_reduction(const Op& op) const {
    const ir::Reduction reduction = op.attributes.reduction;
    if (!is_float(program_.type(op.result()).dtype) && reduction != ir::Reduction::Sum) return {};
    const double identity = reduction == ir::Reduction::Sum   ? 0
                            : reduction == ir::Reduction::Min ? HUGE_VAL
                                                              : -HUGE_VAL;
    return only(tails_.equal_from(op.operands[0], op.attributes.axis, identity));
  }

  // If `copy` takes the one result of an `if` that either selects from a tile or gives it as it is.
  const Op* select_in_branch(const Op& copy) const {
    const Op* branch = tails_.made_by(copy.operands[0], OpKind::If);
    if (!branch || branch->results.size() != 1) return nullptr;
    const auto given_by = [&](int block) {
      return tails_.made_by(branch->blocks[block].yields[0], OpKind::Copy)->operands[0];
    };
    const Op* select = tails_.made_by(given_by(0), OpKind::Select);
    bool has_effect = false;
    for (const ir::Block& block : branch->blocks)
      ir::walk(block, [&](const Op& op) { has_effect |= ir::has_effect(op.kind); });
    return select && select->operands[1] == given_by(1) && !has_effect ? select : nullptr;
  }

  bool is_read_within(Value tile, int side, const Edge& edge) const {
    return std::ranges::all_of(readers_[tile.id], [&](const Op* reader) {
      if (passes_zeros_on(*reader)) return is_read_within(reader->result(), side_across(*reader, side), edge);
      if (reader->kind != OpKind::Dot && reader->kind != OpKind::Reduce) return false;
      for (int i = 0; i < reader->operands.size(); ++i) {
        const int contracted = reader->kind == OpKind::Dot ? depth_side(*reader, i) : reader->attributes.axis;
        if (reader->operands[i] == tile && (i == 2 || side != contracted)) return false;
      }
      const Edges& stop = stops_[reader->result().id];
      return !stop.empty() && std::ranges::all_of(stop, [&](const Edge& each) { return each.is_within(edge); });
    });
  }

  const ir::Program& program_;
  const Tails tails_;
  std::vector<Edges> stops_;
  std::vector<std::vector<const Op*>> readers_;
};

// An `if` goes with the copy of its result.
void replace(ir::Block& block, const std::map<Value, Value>& stand_ins) {
  const auto is_replaced = [&](const Op& op) { return op.results.size() == 1 && stand_ins.contains(op.result()); };
  std::set<Value> branches;
  for (const Op& op : block.ops) {
    if (op.kind == OpKind::Copy && is_replaced(op)) branches.insert(op.operands[0]);
  }
  std::erase_if(block.ops, [&](const Op& op) {
    return is_replaced(op) || (op.kind == OpKind::If && !op.results.empty() && branches.contains(op.result()));
  });
  for (Op& op : block.ops) {
    for (Value& operand : op.operands)
      while (stand_ins.contains(operand)) operand = stand_ins.at(operand);
    for (ir::Block& inner : op.blocks) replace(inner, stand_ins);
  }
}

}  // namespace

std::vector<Edges> find_stops(ir::Program& program, const EdgeReader& reader) {
  StopFinder finder(program, reader);
  replace(program.body, finder.needless_fills());
  return std::move(finder).stops();
}

Tails::Tails(const ir::Program& program, const EdgeReader& reader)
    : program_(program), reader_(reader), definitions_(ir::definitions(program)), positions_(program.types.size()) {
  int position = 0;
  ir::walk(program.body, [&](const Op& op) {
    ++position;
    for (const Value result : op.results) positions_[result.id] = position;
    for (const ir::Block& block : op.blocks)
      for (const Value argument : block.arguments) positions_[argument.id] = position;
  });
}

const Op* Tails::made_by(Value value, OpKind kind) const {
  const Op* op = definitions_[value.id];
  return op && op->kind == kind ? op : nullptr;
}

bool Tails::is_known_before(const Edge& edge, Value value) const {
  const auto is_earlier = [&](Value scalar) { return !scalar || positions_[scalar.id] < positions_[value.id]; };
  return std::ranges::all_of(edge.bounds,
                             [&](const Bound& bound) { return is_earlier(bound.end) && is_earlier(bound.origin); });
}

bool Tails::is_constant(Value value, double constant) const {
  const Op* op = made_by(value, OpKind::Constant);
  if (!op) return false;
  const ir::Scalar given = op->attributes.value;
  return is_float(program_.type(value).dtype) ? given.as_float() == constant : given.as_int() == 0 && constant == 0;
}

Edge Tails::of_comparison(Value tile, int side) const {
  if (const Op* turn = made_by(tile, OpKind::Transpose)) return of_comparison(turn->operands[0], 1 - side);
  const Op* less = made_by(tile, OpKind::Lt);
  if (!less || !program_.type(less->operands[1]).is_scalar()) return {};
  Value positions = less->operands[0];
  if (const Op* cast = made_by(positions, OpKind::Cast); cast && program_.type(positions).dtype == DType::I64)
    positions = cast->operands[0];
  if (!made_by(positions, OpKind::Iota)) return {};
  return reader_.of_count(less->operands[1], program_.type(tile).extent(side));
}

bool Tails::holds_if_short(Value condition, const Edge& edge, int extent) const {
  if (const Op* either = made_by(condition, OpKind::Or))
    return std::ranges::any_of(either->operands, [&](Value each) { return holds_if_short(each, edge, extent); });
  return reader_.of_shortness(condition, extent).is_within(edge);
}

Edge Tails::equal_from(Value tile, int side, double constant) const {
  const Op* op = definitions_[tile.id];
  if (!op || !program_.type(tile).is_tile()) return {};
  const int extent = program_.type(tile).extent(side);
  if (op->kind == OpKind::Copy || (constant == 0 && passes_zeros_on(*op)))
    return equal_from(op->operands[0], side_across(*op, side), constant);
  switch (op->kind) {
    case OpKind::Load:
      return constant == 0 ? reader_.of_access(*op, side) : Edge();
    case OpKind::Lt:
      return constant == 0 ? of_comparison(tile, side) : Edge();
    case OpKind::And: {
      if (constant != 0) return {};
      Edge least = false_from(op->operands[0], side);
      least.bounds.merge(false_from(op->operands[1], side).bounds);
      return least;
    }
    case OpKind::Select:
      return is_constant(op->operands[2], constant) ? false_from(op->operands[0], side) : Edge();
    case OpKind::If: {
      const size_t number = std::ranges::find(op->results, tile) - op->results.begin();
      const Edge edge = equal_from(op->blocks[0].yields[number], side, constant);
      return edge && is_known_before(edge, tile) && holds_if_short(op->operands[0], edge, extent) ? edge : Edge();
    }
    default:
      return {};
  }
}

}  // namespace zellige::cpu
