#include "backend/cpu/demand.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/cpu/fusion.h"
#include "backend/cpu/narrow_shape.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

constexpr size_t kMaxEdges = 6;

// Demand flows from each tile to those that it is made from, and only ever grows.
class Finder {
 public:
  Finder(const ir::Program& program, const EdgeReader& reader, const Target& target, std::vector<Edges> stops)
      : program_(program),
        reader_(reader),
        target_(target),
        tails_(program, reader),
        definitions_(ir::definitions(program)),
        flows_(program.types.size()),
        is_demanded_(program.types.size()) {
    demands_.of_tiles.resize(program.types.size());
    demands_.depths = std::move(stops);
    demands_.stops_late.resize(program.types.size());
  }

  Demands run() && {
    std::vector<Value> results;
    ir::walk(program_.body, [&](const Op& op) {
      connect(op);
      if (op.kind == OpKind::Reduce) {
        const auto is_known = [&](const Edge& edge) { return tails_.is_known_before(edge, op.operands[0]); };
        demands_.stops_late[op.result().id] = !std::ranges::all_of(demands_.depths[op.result().id], is_known);
      }
      results.insert(results.end(), op.results.begin(), op.results.end());
    });
    spread();
    // What nothing needs may still run.
    std::ranges::reverse(results);
    for (const Value result : results) {
      for (const int side : {0, 1}) {
        if (!is_demanded_[result.id][side]) demand({result, side}, {});
      }
      spread();
    }
    return std::move(demands_);
  }

 private:
  struct Side {
    Value tile;
    int side;
  };

  struct Flow {
    Side to;
    int granule = 1;  // to which its edges are rounded on the way
  };

  void spread() {
    while (!grown_.empty()) {
      const Side from = grown_.back();
      grown_.pop_back();
      const Edges edges = demands_.of_tiles[from.tile.id][from.side].edges;
      for (const Flow& flow : flows_[from.tile.id][from.side]) demand(flow.to, rounded(edges, flow.granule));
    }
  }

  static Edges rounded(const Edges& edges, int granule) {
    Edges result;
    for (Edge edge : edges) {
      edge.granule = std::lcm(edge.granule, granule);
      result = result.empty() ? only(edge) : furthest(result, only(edge));
    }
    return result;
  }

  bool is_load(Value tile) const { return tails_.made_by(tile, OpKind::Load) != nullptr; }

  // An edge that moves with a loop never crosses a trip, since it is not known where the loop starts.
  void demand(Side to, Edges edges) {
    if (!program_.type(to.tile).is_tile()) return;
    Edges& so_far = demands_.of_tiles[to.tile.id][to.side].edges;
    if (std::exchange(is_demanded_[to.tile.id][to.side], true)) {
      edges = furthest(so_far, edges);
      if (edges == so_far) return;
    }
    const auto is_known = [&](const Edge& edge) { return tails_.is_known_before(edge, to.tile); };
    if (edges.size() > kMaxEdges || !std::ranges::all_of(edges, is_known)) edges.clear();
    so_far = std::move(edges);
    grown_.push_back(to);
  }

  void demand_all(Value tile) {
    for (const int side : {0, 1}) demand({tile, side}, {});
  }

  // A load may be read in its array, so a reader that has less than all of one must keep to a `granule`. Loops over a
  // tile keep to its rows exactly.
  bool may_have_part(Side tile, int granule) {
    if (granule > 0) {
      int& so_far = demands_.of_tiles[tile.tile.id][tile.side].granule;
      so_far = std::lcm(so_far, granule);
    }
    return program_.type(tile.tile).extent(tile.side) > 1 && (granule > 0 || tile.side == 0 || !is_load(tile.tile));
  }

  void flow(Side from, Side to, int granule = 0) {
    may_have_part(to, granule) ? flows_[from.tile.id][from.side].push_back({to}) : demand(to, {});
  }

  void flow(Value from, Value to) {
    for (const int side : {0, 1}) flow({from, side}, {to, side});
  }

  void demand_part(Side to, const Edges& edges, int granule = 0) {
    demand(to, may_have_part(to, granule) ? edges : Edges());
  }

  // What a dot fuses, it reads for whole register tiles.
  void demand_loads_under(Value tile, size_t ops) {
    const Op* op = definitions_[tile.id];
    if (!op || !program_.type(tile).is_tile()) return;
    if (op->kind == OpKind::Load) return demand_all(tile);
    if (op->kind == OpKind::Broadcast) return demand_loads_under(op->operands[0], ops);
    for (const Value operand : op->operands) {
      if (ops > 0 && is_elementwise(op->kind)) demand_loads_under(operand, ops - 1);
    }
  }

  void connect_inner_dot(const Op& op) {
    demand_all(op.operands[0]);
    demand({op.operands[1], 1}, {});
    flow({op.result(), 1}, {op.operands[1], 0}, rows_at_once(program_, op, target_));
  }

  void connect_long_dot(const Op& op) {
    const bool left_turned = op.attributes.transpose_a, right_turned = op.attributes.transpose_b;
    demand({op.operands[0], left_turned}, {});
    for (const Side side : {Side{op.operands[0], !left_turned}, Side{op.operands[1], right_turned}})
      demand_part(side, demands_.depths[op.result().id], 1);
    flow({op.result(), 1}, {op.operands[1], !right_turned}, 1);
  }

  void connect_dot(const Op& op) {
    if (op.operands.size() > 2) {
      flow(op.result(), op.operands[2]);
      demand_loads_under(op.operands[2], kMaxFusedIntoDot);
    }
    if (is_long_dot(program_, op, is_load(op.operands[1]))) return connect_long_dot(op);
    if (op.attributes.transpose_b) return connect_inner_dot(op);
    const DotShape shape(program_, op, target_);
    const bool turned = op.attributes.transpose_a;
    const Value left = op.operands[0], right = op.operands[1];
    flow({op.result(), 0}, {left, turned}, turned ? shape.row_granule() : 1);
    flow({op.result(), 1}, {right, 1}, shape.panel_cols());
    for (const Side side : {Side{left, !turned}, Side{right, 0}}) demand_part(side, demands_.depths[op.result().id], 1);
  }

  void connect_pack(const Op& op) {
    const Value pack = op.result(), tile = op.operands[0];
    const bool turned = op.attributes.transpose_a;
    if (const ProductInstruction* instruction = instruction_of(op, target_)) {
      const NarrowPack narrow(program_, op, target_);
      for (const int side : {0, 1}) flow({pack, side}, {tile, side ^ turned}, narrow.granule(side));
      // It then adds up all that it packs.
      if (instruction->offsets_left) flows_[pack.id][0].push_back({{tile, turned}, narrow.granule(0)});
      return;
    }
    flow({pack, 0}, {tile, turned}, turned ? kGroup : 1);
    flow({pack, 1}, {tile, !turned}, turned ? 1 : program_.type(pack).cols());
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

  void connect_write(const Op& op) {
    const bool is_tile_access = op.kind == OpKind::Store || op.kind == OpKind::AtomicAdd;
    for (const int side : {0, 1}) {
      const Edges& edges = demands_.of_writes[&op][side] =
          only(is_tile_access ? reader_.of_access(op, side) : tails_.false_from(op.operands.back(), side));
      for (const Value operand : op.operands) demand_part({operand, side}, edges);
    }
  }

  void connect(const Op& op) {
    if (op.kind == OpKind::Dot) return connect_dot(op);
    if (op.kind == OpKind::Pack) return connect_pack(op);
    if (!op.blocks.empty()) return connect_control_flow(op);
    if (ir::writes_memory(op.kind)) return connect_write(op);
    if (op.kind == OpKind::Reduce) {
      const int axis = op.attributes.axis;
      demand_part({op.operands[0], axis}, demands_.depths[op.result().id]);
      flow({op.result(), 1 - axis}, {op.operands[0], 1 - axis});
    } else if (op.kind == OpKind::Transpose) {
      for (const int side : {0, 1}) flow({op.result(), side}, {op.operands[0], 1 - side});
    } else if (is_elementwise(op.kind) || op.kind == OpKind::Broadcast || op.kind == OpKind::Copy ||
               op.kind == OpKind::Gather) {
      for (const Value operand : op.operands) flow(op.result(), operand);
    } else {
      for (const Value operand : op.operands) demand_all(operand);
    }
  }

  const ir::Program& program_;
  const EdgeReader& reader_;
  const Target& target_;
  const Tails tails_;
  const std::vector<const Op*> definitions_;
  std::vector<std::array<std::vector<Flow>, 2>> flows_;
  std::vector<std::array<bool, 2>> is_demanded_;
  std::vector<Side> grown_;
  Demands demands_;
};

}  // namespace

const Edges& Demands::of_op(const Op& op, int side) const {
  if (ir::writes_memory(op.kind)) return of_writes.at(&op)[side];
  const int id = op.result().id;
  return op.kind == OpKind::Reduce && op.attributes.axis == side ? depths[id] : of_tiles[id][side].edges;
}

Demands find_demands(ir::Program& program, const EdgeReader& reader, const Target& target) {
  std::vector<Edges> stops = find_stops(program, reader);
  return Finder(program, reader, target, std::move(stops)).run();
}

}  // namespace zellige::cpu
