#pragma once

#include <vector>

#include "ir/ir.h"

namespace zellige::passes {

// Copies a program op by op, in order, into a new one. A pass overrides `rewrite` to emit something else instead.
class Rewriter {
 public:
  explicit Rewriter(const ir::Program& source) : source_(source), replacements_(source.types.size()) {}
  virtual ~Rewriter() = default;

  ir::Program run();
  // The values of the ops that are copied keep their ids, as they must once the runtime has the source.
  ir::Program run_keeping_ids();

 protected:
  // `op` is the source's; `operands` are the new program's. Returns what stands for its results.
  virtual std::vector<ir::Value> rewrite(const ir::Op& op, std::vector<ir::Value> operands) = 0;

  // Emits `op` with these operands, and with its blocks rewritten.
  std::vector<ir::Value> copy(const ir::Op& op, std::vector<ir::Value> operands);
  // Rewrites the block's ops into the current one, and returns its yields. Its arguments must have been replaced.
  std::vector<ir::Value> inline_block(const ir::Block& block);
  ir::Block rewrite_block(const ir::Block& block, std::vector<ir::Value> arguments);

  virtual void append(ir::Op op) { open_.back()->ops.push_back(std::move(op)); }
  ir::Value emit(ir::OpKind kind, std::vector<ir::Value> operands, ir::Type type,
                 const ir::Attributes& attributes = {});

  std::vector<ir::Value> fresh_values(const std::vector<ir::Value>& like);
  std::vector<ir::Value> replaced(const std::vector<ir::Value>& values) const;
  void replace(ir::Value old, ir::Value with) { replacements_[old.id] = with; }

  const ir::Program& source_;
  ir::Program result_;
  std::vector<ir::Block*> open_;  // the new blocks being filled, outermost first

 private:
  std::vector<ir::Value> replacements_;
  bool keeps_ids_ = false;
};

}  // namespace zellige::passes
