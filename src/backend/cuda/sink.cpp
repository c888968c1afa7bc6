#include "backend/cuda/sink.h"

#include <algorithm>
#include <set>

#include "backend/cuda/placement.h"

namespace zellige::cuda {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

bool reads(const Op& op, Value value) {
  return std::ranges::count(op.operands, value) || std::ranges::any_of(op.blocks, [&](const ir::Block& block) {
           return std::ranges::count(block.yields, value) ||
                  std::ranges::any_of(block.ops, [&](const Op& inner) { return reads(inner, value); });
         });
}

void sink(ir::Block& block, const std::set<Value>& results) {
  for (auto op = block.ops.end(); op != block.ops.begin();) {
    for (ir::Block& nested : (--op)->blocks) sink(nested, results);
    if (op->results.empty() || !results.contains(op->result())) continue;
    std::rotate(op, op + 1, std::find_if(op + 1, block.ops.end(), [&](const Op& o) { return reads(o, op->result()); }));
  }
}

bool may_go_ahead(const Facts& facts, const Op* op) {
  return op && ir::loads_tile(op->kind) && facts.in_loop(*op) && facts.type(op->operands[0]).aligned &&
         !facts.is_written(op->operands[0]);
}

}  // namespace

ir::Program sink_to_uses(ir::Program program, const Target& target) {
  std::set<Value> products, loads;
  for (const Op* grid : ir::grids(program)) {
    const Facts facts(program, *grid);
    if (!suits_mma(facts, target)) continue;
    for (const Op* op : facts.ops()) {
      if (op->kind == OpKind::Dot && op->operands.size() == 2) products.insert(op->result());
      if (may_go_ahead(facts, op->kind == OpKind::Cast ? facts.definition(op->operands[0]) : op))
        loads.insert(op->result());
    }
  }
  sink(program.body, products);
  sink(program.body, loads);
  return program;
}

}  // namespace zellige::cuda
