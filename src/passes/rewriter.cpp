#include "passes/rewriter.h"

namespace zellige::passes {

using ir::Value;

ir::Program Rewriter::run() {
  result_.name = source_.name;
  result_.body = rewrite_block(source_.body, fresh_values(source_.body.arguments));
  return std::move(result_);
}

ir::Program Rewriter::run_keeping_ids() {
  keeps_ids_ = true;
  result_.types = source_.types;
  return run();
}

std::vector<Value> Rewriter::copy(const ir::Op& op, std::vector<Value> operands) {
  ir::Op fresh{op.kind, std::move(operands), fresh_values(op.results), op.attributes, {}};
  for (const ir::Block& block : op.blocks) fresh.blocks.push_back(rewrite_block(block, fresh_values(block.arguments)));
  std::vector<Value> results = fresh.results;
  append(std::move(fresh));
  return results;
}

std::vector<Value> Rewriter::inline_block(const ir::Block& block) {
  for (const ir::Op& op : block.ops) {
    const size_t first = open_.back()->ops.size();
    const std::vector<Value> results = rewrite(op, replaced(op.operands));
    for (ir::Op& made : std::span(open_.back()->ops).subspan(first))
      if (made.line == 0) made.line = op.line;
    for (size_t i = 0; i < results.size(); ++i) replace(op.results[i], results[i]);
  }
  return replaced(block.yields);
}

ir::Block Rewriter::rewrite_block(const ir::Block& block, std::vector<Value> arguments) {
  ir::Block fresh{std::move(arguments), {}, {}};
  for (size_t i = 0; i < block.arguments.size(); ++i) replace(block.arguments[i], fresh.arguments[i]);
  open_.push_back(&fresh);
  fresh.yields = inline_block(block);
  open_.pop_back();
  return fresh;
}

Value Rewriter::emit(ir::OpKind kind, std::vector<Value> operands, ir::Type type, const ir::Attributes& attributes) {
  const Value result = result_.new_value(std::move(type));
  append({kind, std::move(operands), {result}, attributes, {}});
  return result;
}

std::vector<Value> Rewriter::fresh_values(const std::vector<Value>& like) {
  if (keeps_ids_) return like;
  std::vector<Value> values;
  values.reserve(like.size());
  for (const Value value : like) values.push_back(result_.new_value(source_.type(value)));
  return values;
}

std::vector<Value> Rewriter::replaced(const std::vector<Value>& values) const {
  std::vector<Value> fresh;
  fresh.reserve(values.size());
  for (const Value value : values) fresh.push_back(replacements_[value.id]);
  return fresh;
}

}  // namespace zellige::passes
