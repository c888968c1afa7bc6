#include "backend/cpu/prepare.h"

#include <algorithm>
#include <utility>

#include "passes/ranges.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::Value;
using enum ir::OpKind;

void remove_dead_tiles(const ir::Program& program, ir::Block& block, std::vector<bool>& is_used) {
  for (const Value value : block.yields) is_used[value.id] = true;
  std::vector<Op> kept;
  for (auto op = block.ops.rbegin(); op != block.ops.rend(); ++op) {
    const bool gives_tile =
        (op->blocks.empty() || fills_padding(*op)) && op->results.size() == 1 && program.type(op->result()).is_tile();
    if (gives_tile && !is_used[op->result().id]) continue;
    for (const Value operand : op->operands) is_used[operand.id] = true;
    for (ir::Block& inner : op->blocks) remove_dead_tiles(program, inner, is_used);
    kept.push_back(std::move(*op));
  }
  std::ranges::reverse(kept);
  block.ops = std::move(kept);
}

bool has(const ir::Program& program, ir::OpKind kind) {
  bool found = false;
  ir::walk(program.body, [&](const Op& op) { found |= op.kind == kind; });
  return found;
}

// In `x @ w.astype(bfloat16)`, small integers are exact in the 16-bit float, so they need not go by way of it.
void skip_exact_roundings(ir::Program& grid) {
  constexpr int64_t kMostExact = 256;
  const std::vector<const Op*> definitions = ir::definitions(grid);
  std::vector<passes::Range> ranges;
  ir::walk_mutable(grid.body, [&](Op& op) {
    const Op* first =
        op.kind == Cast && grid.type(op.result()).dtype == DType::F32 ? definitions[op.operands[0].id] : nullptr;
    if (first == nullptr || first->kind != Cast || !ir::feeds_dot(grid.type(first->result()).dtype)) return;
    if (!is_integer(grid.type(first->operands[0]).dtype)) return;
    if (ranges.empty()) ranges = passes::value_ranges(grid);
    if (ranges[first->operands[0].id].within(-kMostExact, kMostExact)) op.operands = first->operands;
  });
}

}  // namespace

ir::Program prepare(const ir::Program& program, const Op& grid) {
  ir::Program prepared{program.name, program.types, grid.blocks[0]};
  const auto sweep = [&] {
    if (prepared.types.size() == program.types.size()) return;
    std::vector<bool> is_used(prepared.types.size());
    remove_dead_tiles(prepared, prepared.body, is_used);
  };
  load_compact_gathers(prepared, program);
  sum_vector_products(prepared);
  sweep();
  reduce_within_branches(prepared);
  if (prepared.types.size() == program.types.size() && !has(prepared, Shuffle)) return prepared;
  skip_exact_roundings(prepared);
  sweep();
  sum_without_interleaving(prepared);
  sweep();
  return prepared;
}

Value append(ir::Program& program, std::vector<Op>& ops, Op op, ir::Type type) {
  op.results = {program.new_value(std::move(type))};
  return ops.emplace_back(std::move(op)).result();
}

void for_each_block_with(ir::OpKind kind, ir::Block& block, const std::function<void(ir::Block&)>& visit) {
  for (Op& op : block.ops)
    for (ir::Block& inner : op.blocks) for_each_block_with(kind, inner, visit);
  if (std::ranges::count(block.ops, kind, &Op::kind) > 0) visit(block);
}

void for_each_use(const Op& op, const std::function<void(Value)>& visit) {
  std::ranges::for_each(op.operands, visit);
  for (const ir::Block& block : op.blocks) {
    for (const Op& inner : block.ops) for_each_use(inner, visit);
    std::ranges::for_each(block.yields, visit);
  }
}

bool fills_padding(const Op& op) {
  const auto is_pointwise = [](const Op& inner) { return is_elementwise(inner.kind) || inner.kind == Iota; };
  return op.kind == If && op.blocks[1].ops.empty() && std::ranges::all_of(op.blocks[0].ops, is_pointwise);
}

BlockIndex::BlockIndex(const ir::Block& block) : block_(block) {
  for (size_t i = 0; i < block.ops.size(); ++i) {
    if (block.ops[i].results.size() == 1) places_[block.ops[i].result()] = i;
    for_each_use(block.ops[i], [&](Value value) { ++uses_[value]; });
  }
  for (const Value value : block.yields) ++uses_[value];
}

std::optional<size_t> BlockIndex::place_of(Value value) const {
  const auto found = places_.find(value);
  return found == places_.end() ? std::nullopt : std::optional(found->second);
}

const Op* BlockIndex::definition(Value value) const {
  const std::optional<size_t> place = place_of(value);
  return place ? &block_.ops[*place] : nullptr;
}

void replace_ops(ir::Block& block, ir::OpKind kind, const std::function<std::vector<Op>(const Op&)>& rewrite) {
  std::map<size_t, std::vector<Op>> replacements;
  for (size_t i = 0; i < block.ops.size(); ++i) {
    std::vector<Op> ops = block.ops[i].kind == kind ? rewrite(block.ops[i]) : std::vector<Op>();
    if (ops.empty()) continue;
    ops.back().results = block.ops[i].results;
    replacements[i] = std::move(ops);
  }
  if (replacements.empty()) return;
  std::vector<Op> all;
  for (size_t i = 0; i < block.ops.size(); ++i) {
    if (replacements.contains(i)) {
      std::ranges::move(replacements[i], std::back_inserter(all));
    } else {
      all.push_back(std::move(block.ops[i]));
    }
  }
  block.ops = std::move(all);
}

}  // namespace zellige::cpu
