#include <algorithm>

#include "passes/passes.h"

namespace zellige::passes {
namespace {

using ir::Op;
using ir::Value;
using enum ir::OpKind;

class Liveness {
 public:
  explicit Liveness(const ir::Program& program)
      : live_(program.types.size()), is_scratch_(program.types.size()), needs_(program.types.size()) {
    work_ = program.body.yields;
    find_needs(program.body);
    while (!work_.empty()) {
      const Value value = work_.back();
      work_.pop_back();
      if (live_[value.id]) continue;
      live_[value.id] = true;
      work_.insert(work_.end(), needs_[value.id].begin(), needs_[value.id].end());
    }
  }

  void sweep(ir::Block& block) const {
    for (Op& op : block.ops) {
      for (ir::Block& inner : op.blocks) sweep(inner);
      if (op.kind == ScatterAdd && !op.results.empty() && !live_[op.result().id]) op.results.clear();
      for (size_t i = op.results.size(); !op.blocks.empty() && i-- > 0;) {
        if (live_[op.results[i].id]) continue;
        op.results.erase(op.results.begin() + i);
        for (ir::Block& inner : op.blocks) inner.yields.erase(inner.yields.begin() + i);
        if (op.kind != For) continue;
        op.operands.erase(op.operands.begin() + 2 + i);
        op.blocks[0].arguments.erase(op.blocks[0].arguments.begin() + 1 + i);
      }
    }
    std::erase_if(block.ops, [&](const Op& op) {
      if (fills_scratch(op)) return !live_[op.operands[0].id];
      return !ir::has_effect(op.kind) &&
             std::ranges::none_of(op.results, [&](Value result) { return live_[result.id]; }) &&
             std::ranges::all_of(op.blocks, [](const ir::Block& inner) { return inner.ops.empty(); });
    });
  }

 private:
  // Such a write matters only if something reads the scratch.
  bool fills_scratch(const Op& op) const {
    return (op.kind == Store || op.kind == Scatter) && is_scratch_[op.operands[0].id];
  }

  // Returns whether the block has an effect.
  bool find_needs(const ir::Block& block) {
    bool block_matters = false;
    for (const Op& op : block.ops) {
      if (op.kind == Scratch) is_scratch_[op.result().id] = true;
      if (fills_scratch(op)) {
        std::vector<Value>& needs = needs_[op.operands[0].id];
        needs.insert(needs.end(), op.operands.begin(), op.operands.end());
        needs.insert(needs.end(), to_get_here_.begin(), to_get_here_.end());
        continue;
      }
      const std::span to_run(op.operands.data(), op.kind == For ? 2 : op.operands.size());
      bool matters = ir::has_effect(op.kind);
      for (const ir::Block& inner : op.blocks) {
        to_get_here_.insert(to_get_here_.end(), to_run.begin(), to_run.end());
        matters |= find_needs(inner);
        to_get_here_.resize(to_get_here_.size() - to_run.size());
      }
      block_matters |= matters;
      if (matters) work_.insert(work_.end(), to_run.begin(), to_run.end());
      for (size_t i = 0; i < op.results.size(); ++i) {
        std::vector<Value>& needs = needs_[op.results[i].id];
        needs.assign(to_run.begin(), to_run.end());
        for (const ir::Block& inner : op.blocks) needs.push_back(inner.yields[i]);
        if (op.kind != For) continue;
        needs.push_back(op.operands[2 + i]);
        needs_[op.blocks[0].arguments[1 + i].id] = {op.results[i]};
      }
    }
    return block_matters;
  }

  std::vector<bool> live_, is_scratch_;
  std::vector<Value> to_get_here_;  // what decides whether the block at hand runs
  std::vector<std::vector<Value>> needs_;
  std::vector<Value> work_;
};

}  // namespace

ir::Program remove_dead_code(const ir::Program& program) {
  ir::Program result = program;
  Liveness(program).sweep(result.body);
  return result;
}

}  // namespace zellige::passes
