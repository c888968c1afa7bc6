#include <algorithm>
#include <map>
#include <utility>

#include "backend/cpu/orient.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

constexpr int64_t kMinRecomputedElements = 4096;  // a smaller tile stays in the first-level cache
constexpr int kMaxOps = 3, kMaxLoads = 2, kMaxReaders = 4;

class Recomputer {
 public:
  explicit Recomputer(ir::Program& program) : program_(program) {}

  void rewrite(ir::Block& block) {
    const std::map<Value, int> readers = count_readers(block);
    std::vector<Op> ops;
    for (Op& op : block.ops) {
      for (ir::Block& inner : op.blocks) rewrite(inner);
      const auto found = op.results.empty() ? readers.end() : readers.find(op.result());
      if (op.kind == OpKind::Load) recipes_[op.result()] = {.loads = 1};
      if (found != readers.end() && found->second <= kMaxReaders && try_to_note(op)) continue;
      ops.push_back(with_own_operands(std::move(op), ops));
    }
    block.ops = std::move(ops);
  }

 private:
  struct Recipe {
    Op op;
    int ops = 0, loads = 0;
  };

  // A reader that cannot fuse a tile counts as too many.
  std::map<Value, int> count_readers(const ir::Block& block) const {
    std::map<Value, int> readers;
    for (const Op& op : block.ops) {
      const bool fuses = op.kind == OpKind::Reduce || op.kind == OpKind::Store || is_elementwise(op.kind);
      for (const Value operand : op.operands) readers[operand] += fuses ? 1 : kMaxReaders + 1;
      for (const ir::Block& inner : op.blocks)
        for (const Value value : ir::free_values(inner)) readers[value] += kMaxReaders + 1;
    }
    return readers;
  }

  bool try_to_note(const Op& op) {
    using enum OpKind;
    const ir::Type& type = program_.type(op.result());
    const bool widens = op.kind == Cast && type.dtype == DType::F32 && is_float(program_.type(op.operands[0]).dtype);
    if (!(widens || op.kind == Add || op.kind == Sub || op.kind == Mul) ||
        type.rows() * type.cols() < kMinRecomputedElements)
      return false;
    Recipe recipe = {op, 1};
    for (const Value operand : op.operands) {
      if (program_.type(operand).shape != type.shape) continue;
      const auto found = recipes_.find(operand);
      if (found == recipes_.end()) return false;
      recipe.ops += found->second.ops;
      recipe.loads += found->second.loads;
    }
    if (recipe.loads == 0 || recipe.loads > kMaxLoads || recipe.ops > kMaxOps) return false;
    recipes_[op.result()] = std::move(recipe);
    return true;
  }

  // Appends to `ops` a copy of whatever gives `op` an operand that is computed again.
  Op with_own_operands(Op op, std::vector<Op>& ops) {
    for (size_t i = 0; i < op.operands.size(); ++i) {
      const Value shared = op.operands[i];
      const auto found = recipes_.find(shared);
      if (found == recipes_.end() || found->second.ops == 0) continue;
      Op own = with_own_operands(found->second.op, ops);
      own.results = {program_.new_value(program_.type(shared))};
      std::ranges::replace(op.operands, shared, own.result());
      ops.push_back(std::move(own));
    }
    return op;
  }

  ir::Program& program_;
  std::map<Value, Recipe> recipes_;
};

}  // namespace

void recompute_cheap_tiles(ir::Program& program) {
  if (!has_dot(program)) Recomputer(program).rewrite(program.body);
}

}  // namespace zellige::cpu
