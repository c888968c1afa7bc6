#include "backend/cuda/lookahead.h"

#include <algorithm>

namespace zellige::cuda {

using ir::Op;
using ir::OpKind;
using ir::Value;

Lookahead::Lookahead(const Facts& facts, const std::vector<const Op*>& loads) {
  const Op& loop = facts.parent(*loads.front());
  const ir::Block& body = loop.blocks[0];
  const auto varies = [&](Value value) {
    const Op* op = facts.definition(value);
    return facts.block_of(value) == &body && !(op && (op->kind == OpKind::Constant || op->kind == OpKind::Size));
  };
  std::vector<Value> wanted;
  for (const Op* load : loads) wanted.insert(wanted.end(), load->operands.begin(), load->operands.end());
  std::ranges::copy_if(wanted, std::inserter(operands, operands.end()), varies);

  std::set<Value> seen;
  OpSet needed;
  while (!wanted.empty()) {
    const Value value = wanted.back();
    wanted.pop_back();
    if (!seen.insert(value).second) continue;
    const Op* op = facts.definition(value);
    if (!varies(value)) {
      if (facts.block_of(value) != &body) inputs.push_back(value);
    } else if (op) {
      is_possible = op->blocks.empty() && !facts.keeps_memory_order(*op);
      if (!is_possible) return;
      needed.insert(op);
      wanted.insert(wanted.end(), op->operands.begin(), op->operands.end());
    } else if (value != body.arguments[0]) {
      const int place = static_cast<int>(std::ranges::find(body.arguments, value) - body.arguments.begin()) - 1;
      carried.insert(place);
      wanted.insert(wanted.end(), {loop.operands[place + 2], body.yields[place]});
    }
  }
  for (const Op& op : body.ops) {
    if (needed.contains(&op)) ops.push_back(&op);
  }
}

}  // namespace zellige::cuda
