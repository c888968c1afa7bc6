#include <algorithm>
#include <map>

#include "passes/passes.h"
#include "passes/rewriter.h"

namespace zellige::passes {
namespace {

using ir::Op;
using ir::Value;
using enum ir::OpKind;

class Sharer : public Rewriter {
 public:
  using Rewriter::Rewriter;

 private:
  using Key = std::vector<int64_t>;
  struct Scope {
    ir::OpKind owner;
    std::map<Key, Value> computed;
  };

  // Whether equal operands give an equal result, at any time. A load or a dot is not shared, for it is a step of the
  // kernel's pipeline, and holds a buffer while it lives.
  bool is_pure(const Op& op) const {
    if (op.kind == Gather) return !source_.type(op.operands[0]).writable;
    return op.kind <= Reduce;
  }

  int depth_of(Value value) const { return value.id < depths_.size() ? depths_[value.id] : 0; }

  void set_depth(const std::vector<Value>& values, int depth) {
    depths_.resize(result_.types.size());
    for (const Value value : values) depths_[value.id] = depth;
  }

  // Just outside the outermost loop that the op does not depend on. Leaving only a branch would add work.
  int home_of(const Op& op, const std::vector<Value>& operands) const {
    if (op.kind == Constant) return 0;
    int depth = op.kind == Gather ? 1 : 0;  // the top level runs on the host, which cannot read the arrays
    for (const Value operand : operands) depth = std::max(depth, depth_of(operand));
    const int current = static_cast<int>(scopes_.size()) - 1;
    while (depth < current && scopes_[depth + 1].owner == If) ++depth;
    return std::min(depth, current);
  }

  std::vector<Value> rewrite(const Op& op, std::vector<Value> operands) override {
    const int current = static_cast<int>(scopes_.size()) - 1;
    if (!is_pure(op)) {
      Op fresh{op.kind, std::move(operands), fresh_values(op.results), op.attributes, {}};
      for (const ir::Block& block : op.blocks) {
        std::vector<Value> arguments = fresh_values(block.arguments);
        set_depth(arguments, current + 1);
        scopes_.push_back({op.kind, {}});
        fresh.blocks.push_back(rewrite_block(block, std::move(arguments)));
        scopes_.pop_back();
      }
      set_depth(fresh.results, current);
      append(std::move(fresh));
      return open_.back()->ops.back().results;
    }

    const ir::Type& type = source_.type(op.result());
    Key key{static_cast<int>(op.kind),
            static_cast<int>(type.dtype),
            type.rank(),
            type.rows(),
            type.cols(),
            op.attributes.value.bits,
            op.attributes.axis,
            static_cast<int>(op.attributes.reduction)};
    for (const Value operand : operands) key.push_back(operand.id);
    for (int depth = type.is_scalar() ? 0 : current; depth <= current; ++depth)
      if (const auto found = scopes_[depth].computed.find(key); found != scopes_[depth].computed.end())
        return {found->second};

    const int home = type.is_scalar() ? home_of(op, operands) : current;
    const Value result = result_.new_value(type);
    set_depth({result}, home);
    scopes_[home].computed.emplace(std::move(key), result);
    open_[home]->ops.push_back({op.kind, std::move(operands), {result}, op.attributes, {}});
    return {result};
  }

  std::vector<Scope> scopes_{{Grid, {}}};
  std::vector<int> depths_;
};

void rename(ir::Block& block, const std::map<Value, Value>& names) {
  const auto rename_all = [&](std::vector<Value>& values) {
    for (Value& value : values)
      if (const auto found = names.find(value); found != names.end()) value = found->second;
  };
  for (Op& op : block.ops) {
    rename_all(op.operands);
    for (ir::Block& inner : op.blocks) rename(inner, names);
  }
  rename_all(block.yields);
}

// What a grid takes from the top level becomes a launch parameter, and a constant should not.
void copy_constants_into_grids(ir::Program& program) {
  std::map<Value, const Op*> constants;
  for (Op& op : program.body.ops) {
    if (op.kind == Constant) constants[op.result()] = &op;
    if (op.kind != Grid) continue;
    ir::Block& body = op.blocks[0];
    std::map<Value, Value> copies;
    std::vector<Op> ops;
    for (const Value value : ir::free_values(body)) {
      if (!constants.contains(value)) continue;
      ops.push_back(*constants[value]);
      ops.back().results[0] = copies[value] = program.new_value(program.type(value));
    }
    rename(body, copies);
    body.ops.insert(body.ops.begin(), ops.begin(), ops.end());
  }
}

}  // namespace

ir::Program share_and_hoist(const ir::Program& program) {
  ir::Program result = Sharer(program).run();
  copy_constants_into_grids(result);
  return result;
}

}  // namespace zellige::passes
