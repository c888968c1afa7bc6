#include "backend/cpu/access_path.h"

#include <functional>

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;

constexpr int kShortRow = 4 * kCacheLine;
constexpr int kMinStreamedRowBytes = 1024;

bool runs_along_unit_axis(const ir::Program& program, const Op& access) {
  const int axis = access.attributes.col_axis;
  return axis != ir::kNoAxis && axis == program.type(access.operands[0]).unit_axis;
}

bool holds_for_all_accesses(const ir::Program& program, ir::Value array, const std::function<bool(const Op&)>& test) {
  bool holds = true;
  ir::walk(program.body, [&](const Op& op) {
    if ((reads_memory(op.kind) || writes_memory(op.kind)) && op.operands[0] == array) holds &= test(op);
  });
  return holds;
}

}  // namespace

bool may_move_every_other(const GridPlan& plan, const Op& op) {
  const ir::Program& program = plan.oriented.program;
  const ir::Type& tile = program.type(ir::TileAccess(op).tile);
  return op.kind != OpKind::AtomicAdd && program.type(op.operands[0]).unit_axis == ir::kNoAxis &&
         tile.cols() >= plan.target.lanes &&
         moves_every_other(plan.target.lanes, bytes_of(tile.dtype), op.kind == OpKind::Store);
}

AccessPath path_of(const GridPlan& plan, const Op& op) {
  using enum AccessPath;
  const ir::Program& program = plan.oriented.program;
  const ir::TileAccess access(op);
  const Layout tile(program.type(access.tile), plan.target);
  if (tile.cols > 1 && !runs_along_unit_axis(program, op)) return Strided;
  if (op.kind == OpKind::AtomicAdd) {
    // Locks exclude only each other, so every addition to the array must be able to use them.
    const auto can_lock = [&](const Op& other) {
      return other.kind == OpKind::AtomicAdd ? runs_along_unit_axis(program, other) : other.kind != OpKind::ScatterAdd;
    };
    return holds_for_all_accesses(program, access.array, can_lock) ? Locked : Contended;
  }
  if (tile.rows == 1 && tile.pitch() <= kShortRow) return Short;
  if (tile.is_padded() && plan.fusion.read_as_vectors[access.tile.id]) return Padded;
  if (op.kind == OpKind::Load) return plan.fusion.outlasts_a_write[access.tile.id] ? Overwritten : InPlace;
  const bool may_stream =
      tile.element_bytes > 1 && tile.cols * tile.element_bytes >= kMinStreamedRowBytes &&
      !plan.fusion.is_scratch(access.array) && !has_dot(program) &&
      holds_for_all_accesses(program, access.array, [](const Op& other) { return other.kind == OpKind::Store; });
  return may_stream ? Streamed : InPlace;
}

}  // namespace zellige::cpu
