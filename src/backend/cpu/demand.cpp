#include "backend/cpu/demand.h"

#include <numeric>
#include <utility>

#include "backend/cpu/narrow_shape.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

constexpr int kMaxFixedSide = 64;  // up to here, loops of a fixed length gain more than stopping early would
constexpr size_t kMaxEdges = 4;

// Demand flows from each tile to those that it is made from, and only ever grows.
class Finder {
 public:
  Finder(const ir::Program& program, const Target& target)
      : program_(program),
        target_(target),
        definitions_(ir::definitions(program)),
        positions_(program.types.size()),
        flows_(program.types.size()),
        is_demanded_(program.types.size()) {
    demands_.of_tiles.resize(program.types.size());
    demands_.depths.resize(program.types.size());
  }

  Demands run() && {
    int position = 0;
    ir::walk(program_.body, [&](const Op& op) {
      ++position;
      for (const Value result : op.results) positions_[result.id] = position;
      for (const ir::Block& block : op.blocks)
        for (const Value argument : block.arguments) positions_[argument.id] = position;
    });
    ir::walk(program_.body, [&](const Op& op) { connect(op); });
    spread();
    // A dot that nothing needs may still run.
    ir::walk(program_.body, [&](const Op& op) {
      if (op.kind == OpKind::Dot && !(is_demanded_[op.result().id][0] && is_demanded_[op.result().id][1]))
        demand_all(op.result());
    });
    spread();
    return std::move(demands_);
  }

 private:
  struct Side {
    Value tile;
    int side;
  };

  void spread() {
    while (!grown_.empty()) {
      const Side from = grown_.back();
      grown_.pop_back();
      const Edges edges = demands_.of_tiles[from.tile.id][from.side].edges;
      for (const Side& to : flows_[from.tile.id][from.side]) demand(to, edges);
    }
  }

  bool is_load(Value tile) const { return definitions_[tile.id] && definitions_[tile.id]->kind == OpKind::Load; }

  // A carried tile counts as made where its loop starts, so an edge that moves with that loop never crosses a trip.
  void demand(Side to, Edges edges) {
    if (!program_.type(to.tile).is_tile()) return;
    Edges& so_far = demands_.of_tiles[to.tile.id][to.side].edges;
    const bool is_first = !std::exchange(is_demanded_[to.tile.id][to.side], true);
    if (!is_first && so_far.empty()) return;
    if (!edges.empty()) edges.insert(so_far.begin(), so_far.end());
    bool is_usable = edges.size() <= kMaxEdges;
    for (const Edge& edge : edges) is_usable &= positions_[edge.origin.id] < positions_[to.tile.id];
    if (!is_usable) edges.clear();
    if (!is_first && edges == so_far) return;
    so_far = std::move(edges);
    grown_.push_back(to);
  }

  void demand_all(Value tile) {
    for (const int side : {0, 1}) demand({tile, side}, {});
  }

  // A load may be read in its array, so only a reader that keeps to a `granule` can have less than all of one.
  void flow(Side from, Side to, int granule = 0) {
    if (granule > 0) round_to(to, granule);
    if (program_.type(to.tile).extent(to.side) == 1 || (granule == 0 && is_load(to.tile))) return demand(to, {});
    flows_[from.tile.id][from.side].push_back(to);
  }

  void flow(Value from, Value to) {
    for (const int side : {0, 1}) flow({from, side}, {to, side});
  }

  void round_to(Side tile, int granule) {
    int& so_far = demands_.of_tiles[tile.tile.id][tile.side].granule;
    so_far = std::lcm(so_far, granule);
  }

  // Where a loaded tile turns to zeros.
  Edges zeros_from(Value tile, int side) const {
    const Op* op = definitions_[tile.id];
    if (!op) return {};
    if (op->kind == OpKind::Load) return edges_of(program_, *op, side);
    using enum OpKind;
    if (op->kind != Cast && op->kind != Copy && op->kind != Transpose && op->kind != Pack) return {};
    return zeros_from(op->operands[0], op->kind == OpKind::Transpose || op->attributes.transpose_a ? 1 - side : side);
  }

  void connect_inner_dot(const Op& op) {
    demand_all(op.operands[0]);
    demand({op.operands[1], 1}, {});
    flow({op.result(), 1}, {op.operands[1], 0}, rows_at_once(program_, op, target_));
  }

  void connect_dot(const Op& op) {
    if (op.attributes.transpose_b) return connect_inner_dot(op);
    const DotShape shape(program_, op, target_);
    const bool turned = op.attributes.transpose_a;
    const Value left = op.operands[0], right = op.operands[1];
    flow({op.result(), 0}, {left, turned}, turned ? shape.tile.rows : 1);
    flow({op.result(), 1}, {right, 1}, shape.panel_cols());
    if (op.operands.size() > 2) flow(op.result(), op.operands[2]);

    Edges& depth = demands_.depths[op.result().id];
    const Edges of_left = zeros_from(left, !turned), of_right = zeros_from(right, 0);
    if (!of_left.empty() && !of_right.empty() && shape.depth % kDepthGranule == 0)
      depth = {*of_left.begin(), *of_right.begin()};
    for (const Side side : {Side{left, !turned}, Side{right, 0}}) {
      round_to(side, kDepthGranule);
      demand(side, depth);
    }
  }

  void connect_control_flow(const Op& op) {
    for (size_t i = 0; i < op.results.size(); ++i) {
      if (op.kind == OpKind::If) {
        for (const ir::Block& block : op.blocks) flow(op.results[i], block.yields[i]);
        continue;
      }
      const Value argument = op.blocks[0].arguments[1 + i];
      flow(op.results[i], argument);
      flow(argument, op.operands[2 + i]);
      flow(argument, op.blocks[0].yields[i]);
    }
  }

  void connect(const Op& op) {
    if (op.kind == OpKind::Dot) return connect_dot(op);
    if (!op.blocks.empty()) return connect_control_flow(op);
    if (op.kind == OpKind::Pack && instruction_of(op, target_)) {
      const NarrowPack pack(program_, op, target_);
      for (const int side : {0, 1})
        flow({op.result(), side}, {op.operands[0], side ^ pack.is_turned}, pack.granule(side));
    } else if (op.kind == OpKind::Pack) {
      const bool turned = op.attributes.transpose_a;
      flow({op.result(), 0}, {op.operands[0], turned}, kDepthGranule);
      flow({op.result(), 1}, {op.operands[0], !turned}, turned ? 1 : program_.type(op.result()).cols());
    } else if (op.kind == OpKind::Store || op.kind == OpKind::AtomicAdd) {
      const Value tile = op.operands.back();
      for (const int side : {0, 1}) demand({tile, side}, is_load(tile) ? Edges() : edges_of(program_, op, side));
    } else if (op.kind == OpKind::Reduce) {
      demand({op.operands[0], op.attributes.axis}, {});
      flow({op.result(), 1 - op.attributes.axis}, {op.operands[0], 1 - op.attributes.axis});
    } else if (op.kind == OpKind::Transpose) {
      for (const int side : {0, 1}) flow({op.result(), side}, {op.operands[0], 1 - side});
    } else if (is_elementwise(op.kind) || op.kind == OpKind::Broadcast || op.kind == OpKind::Copy) {
      for (const Value operand : op.operands) flow(op.result(), operand);
    } else {
      for (const Value operand : op.operands) demand_all(operand);
    }
  }

  const ir::Program& program_;
  const Target& target_;
  const std::vector<const Op*> definitions_;
  std::vector<int> positions_;  // in program order; 0 for what comes from outside the grid
  std::vector<std::array<std::vector<Side>, 2>> flows_;
  std::vector<std::array<bool, 2>> is_demanded_;
  std::vector<Side> grown_;
  Demands demands_;
};

}  // namespace

Demands find_demands(const ir::Program& program, const Target& target) { return Finder(program, target).run(); }

Edges edges_of(const ir::Program& program, const Op& op, int side) {
  const ir::TileAccess access(op);
  const int axis = side == 0 ? op.attributes.row_axis : op.attributes.col_axis;
  const int extent = program.type(access.tile).extent(side);
  if (extent <= kMaxFixedSide || program.type(access.array).shape[axis] == extent) return {};
  return {{access.array, axis, access.origin[axis]}};
}

}  // namespace zellige::cpu
