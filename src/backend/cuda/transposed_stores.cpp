#include "backend/cuda/transposed_stores.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "backend/cuda/placement.h"

namespace zellige::cuda {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

constexpr int kMaxOpsBetween = 32;

// The ops between some transposes and one store, which serve nothing else.
class Chain {
 public:
  Chain(const Facts& facts, const Op& store) : facts_(facts), whole_(follow(ir::TileAccess(store).tile)) {}

  bool starts_at_fragment(const Target& target) const {
    if (!whole_ || sources_.empty()) return false;
    const Placement placement = place(facts_, target, {});
    return std::ranges::any_of(sources_, [&](Value source) {
      return placement.home(source).distribution.fragment && std::ranges::min(facts_.extents(source)) > 1;
    });
  }

  const std::vector<const Op*>& ops() const { return ops_; }

 private:
  bool follow(Value value) {
    if (facts_.extents(value) == Extents{1, 1}) return true;
    const Op* op = facts_.definition(value);
    if (op && op->kind == OpKind::Transpose) {
      sources_.push_back(op->operands[0]);
      return true;
    }
    if (!op || !ir::is_elementwise(op->kind) || facts_.uses(value).size() > 1 || ops_.size() == kMaxOpsBetween)
      return false;
    ops_.push_back(op);
    return std::ranges::all_of(op->operands, [&](Value operand) { return follow(operand); });
  }

  const Facts& facts_;
  std::vector<const Op*> ops_;
  std::vector<Value> sources_;
  bool whole_;
};

}  // namespace

ir::Program fold_transposed_stores(ir::Program program, const Target& target) {
  OpSet turned;
  for (const Op* grid : ir::grids(program)) {
    const Facts facts(program, *grid);
    for (const Op* op : facts.ops()) {
      if (op->kind != OpKind::Store && op->kind != OpKind::AtomicAdd) continue;
      const Chain chain(facts, *op);
      if (!chain.starts_at_fragment(target)) continue;
      turned.insert(op);
      turned.insert(chain.ops().begin(), chain.ops().end());
    }
  }
  const std::vector<const Op*> definitions = ir::definitions(program);
  ir::walk_mutable(program.body, [&](Op& op) {
    if (!turned.contains(&op)) return;
    for (Value& operand : op.operands) {
      const Op* source = definitions[operand.id];
      if (source && source->kind == OpKind::Transpose) operand = source->operands[0];
    }
    if (!op.results.empty()) {
      std::ranges::reverse(program.types[op.result().id].shape);
      return;
    }
    std::swap(op.attributes.row_axis, op.attributes.col_axis);
    std::swap(op.operands.end()[-3], op.operands.end()[-2]);  // the valid rows and columns
  });
  return program;
}

}  // namespace zellige::cuda
