#include "language/dependence.h"

#include <algorithm>

namespace zellige::lang {

Dependence::Dependence(const ir::Block& block) {
  ir::walk(block, [&](const ir::Op& op) {
    for (size_t i = 0; i < op.results.size(); ++i) {
      const ir::Value result = op.results[i];
      if (op.blocks.empty()) sources_[*computed_.insert(result).first] = op.operands;
      for (const ir::Block& inner : op.blocks) add(result, inner.yields[i]);
      if (op.kind != ir::OpKind::For) continue;
      add(result, op.operands[2 + i]);
      add(op.blocks[0].arguments[1 + i], result);
    }
    if (op.kind == ir::OpKind::For) sources_[op.blocks[0].arguments[0]] = {op.operands[0], op.operands[1]};
  });
}

std::set<ir::Value> Dependence::sources_of(ir::Value value) const {
  std::set<ir::Value> found;
  for (std::vector<ir::Value> work{value}; !work.empty();) {
    const ir::Value next = work.back();
    work.pop_back();
    const auto sources = sources_.find(next);
    if (found.insert(next).second && sources != sources_.end())
      work.insert(work.end(), sources->second.begin(), sources->second.end());
  }
  return found;
}

bool Dependence::is_computed_from(ir::Value value, ir::Value source) const {
  return std::ranges::any_of(
      sources_of(value), [&](ir::Value step) { return computed_.contains(step) && sources_of(step).contains(source); });
}

}  // namespace zellige::lang
