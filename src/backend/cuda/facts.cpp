#include "backend/cuda/facts.h"

#include <algorithm>
#include <bit>

#include "ir/text.h"
#include "support/check.h"

namespace zellige::cuda {

using ir::Block;
using ir::Op;
using ir::OpKind;
using ir::Value;

namespace {

constexpr int kEnoughZeroBits = 16;

int place_of(const std::vector<Value>& values, Value value) {
  return static_cast<int>(std::ranges::find(values, value) - values.begin());
}

}  // namespace

Facts::Facts(const ir::Program& program, const Op& grid, const ir::Program* printed)
    : program_(program),
      grid_(grid),
      definitions_(ir::definitions(program)),
      blocks_(program.types.size()),
      numbers_(program.types.size()),
      zero_bits_(program.types.size()),
      uses_(program.types.size()) {
  number_values(printed ? printed->body : program.body);
  ir::walk(program.body, [&](const Op& op) { count_zero_bits(op); });
  index_block(grid, grid.blocks[0]);
  OpSet writes;
  ir::walk(grid.blocks[0], [&](const Op& op) {
    if (ir::writes_memory(op.kind)) writes.insert(&op);
  });
  live_ = slice(writes);
  record_uses(grid, grid.blocks[0]);
}

void Facts::number_values(const Block& block) {
  for (Value argument : block.arguments) numbers_[argument.id] = next_number_++;
  for (const Op& op : block.ops) {
    for (Value result : op.results) numbers_[result.id] = next_number_++;
    for (const Block& nested : op.blocks) number_values(nested);
  }
}

void Facts::index_block(const Op& owner, const Block& block) {
  owners_[&block] = &owner;
  for (Value argument : block.arguments) blocks_[argument.id] = &block;
  for (const Op& op : block.ops) {
    parents_[&op] = &owner;
    for (Value result : op.results) blocks_[result.id] = &block;
    for (const Block& nested : op.blocks) index_block(op, nested);
  }
}

void Facts::record_uses(const Op& owner, const Block& block) {
  for (const Op& op : block.ops) {
    if (!live_.has(op)) continue;
    ops_.push_back(&op);
    if (ir::reads_memory(op.kind) || ir::writes_memory(op.kind)) accesses_[op.operands[0]].push_back(&op);
    for (int i = 0; i < op.operands.size(); ++i) {
      const bool dead = op.kind == OpKind::For && i >= 2 && !live_.has(op.results[i - 2]);
      if (!dead) uses_[op.operands[i].id].push_back({&op, &block, i, false});
    }
    for (const Block& nested : op.blocks) record_uses(op, nested);
  }
  for (int i = 0; i < block.yields.size(); ++i) {
    if (live_.has(owner.results[i])) uses_[block.yields[i].id].push_back({&owner, &block, i, true});
  }
}

void Facts::count_zero_bits(const Op& op) {
  if (op.results.size() != 1 || !is_integer(type(op.result()).dtype)) return;
  const auto of = [&](int operand) { return zero_bits_[op.operands[operand].id]; };
  int bits = 0;
  using enum OpKind;
  if (const auto value = constant(op.result())) {
    bits = std::countr_zero(static_cast<uint64_t>(*value));
  } else if (op.kind == Cast || op.kind == Neg || op.kind == Abs) {
    bits = of(0);
  } else if (op.kind == Add || op.kind == Sub || op.kind == Min || op.kind == Max || op.kind == Mod || op.kind == Rem) {
    bits = std::min(of(0), of(1));
  } else if (op.kind == Select) {
    bits = std::min(of(1), of(2));
  } else if (op.kind == And) {
    bits = std::max(of(0), of(1));
  } else if (op.kind == Mul) {
    bits = of(0) + of(1);
  } else if (op.kind == Shl) {
    bits = of(0) + std::clamp<int64_t>(constant(op.operands[1]).value_or(0), 0, kEnoughZeroBits);
  }
  zero_bits_[op.result().id] = std::min(bits, kEnoughZeroBits);
}

Extents Facts::domain(const Op& op) const {
  if (op.kind == OpKind::Reduce) return extents(op.operands[0]);
  if (!op.results.empty()) return extents(op.result());
  Extents all = {1, 1};
  for (Value operand : op.operands) {
    all = {std::max(all[0], type(operand).rows()), std::max(all[1], type(operand).cols())};
  }
  return all;
}

bool Facts::has(OpKind kind) const { return std::ranges::find(ops_, kind, &Op::kind) != ops_.end(); }

bool Facts::is_scratch(Value array) const { return definition(array) && definition(array)->kind == OpKind::Scratch; }

bool Facts::is_written(Value array) const {
  if (is_scratch(array)) return true;
  const auto found = accesses_.find(array);
  return found != accesses_.end() &&
         std::ranges::any_of(found->second, [](const Op* op) { return ir::writes_memory(op->kind); });
}

bool Facts::keeps_memory_order(const Op& op) const {
  return ir::writes_memory(op.kind) || (op.kind == OpKind::Gather && is_written(op.operands[0]));
}

bool Facts::in_loop(const Op& op) const {
  const Op* parent = parents_.at(&op);
  return parent != &grid_ && (parent->kind == OpKind::For || in_loop(*parent));
}

std::optional<int64_t> Facts::constant(Value integer) const {
  const Op* op = definition(integer);
  if (op && op->kind == OpKind::Constant) return op->attributes.value.as_int();
  if (op && op->kind == OpKind::Size) {
    const int64_t size = type(op->operands[0]).shape[op->attributes.axis];
    if (size != ir::kDynamic) return size;
  }
  return std::nullopt;
}

bool Facts::is_multiple(Value integer, int power_of_two) const { return 1 << zero_bits_[integer.id] >= power_of_two; }

std::string Facts::describe(const Op& op) const {
  const std::string_view name = ir::name_of(op.kind);
  if (ir::writes_memory(op.kind)) {
    const bool tile = op.kind == OpKind::Store || op.kind == OpKind::AtomicAdd;
    const Value value = tile ? ir::TileAccess(op).tile : ir::ElementAccess(op).value;
    return concat(name, " of %", number(value), " ", ir::print(type(value)), " to %", number(op.operands[0]));
  }
  if (!op.blocks.empty()) return std::string(name);
  return concat("%", number(op.result()), " = ", name, " ", ir::print(type(op.result())),
                ir::reads_memory(op.kind) ? concat(" of %", number(op.operands[0])) : "");
}

Slice Facts::slice(const OpSet& roots, const OpSet& given, std::vector<Value> wanted) const {
  Slice slice{std::vector<bool>(program_.types.size()), {}};
  const auto keep = [&](const Op* op) {
    for (; op != &grid_ && slice.ops.insert(op).second; op = parents_.at(op)) {
      const size_t operands = given.contains(op) ? 0 : op->kind == OpKind::For ? 2 : op->operands.size();
      wanted.insert(wanted.end(), op->operands.begin(), op->operands.begin() + operands);
    }
  };
  for (const Op* root : roots) keep(root);
  while (!wanted.empty()) {
    const Value value = wanted.back();
    wanted.pop_back();
    if (slice.has(value)) continue;
    slice.values[value.id] = true;
    if (!block_of(value)) continue;
    const Op* op = definition(value) ? definition(value) : owners_.at(block_of(value));
    keep(op);
    if (op->kind == OpKind::If) {
      for (const Block& arm : op->blocks) wanted.push_back(arm.yields[place_of(op->results, value)]);
    } else if (op->kind == OpKind::For) {
      const Block& body = op->blocks[0];
      const int i = definition(value) ? place_of(op->results, value) : place_of(body.arguments, value) - 1;
      if (i < 0) continue;
      wanted.insert(wanted.end(), {op->operands[i + 2], body.arguments[i + 1], body.yields[i], op->results[i]});
    }
  }
  return slice;
}

}  // namespace zellige::cuda
