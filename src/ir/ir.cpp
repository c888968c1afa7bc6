#include "ir/ir.h"

#include <iterator>
#include <unordered_set>

#include "support/check.h"

namespace zellige::ir {

Value Program::new_value(Type type) {
  // The language holds what it traces to kMaxValues. A pass may put several values in place of each.
  constexpr size_t kMost = size_t{5} * kMaxValues;
  if (types.size() >= kMost) fail<CompileError>("[", name, "] a program may grow to at most ", kMost, " values");
  types.push_back(std::move(type));
  return {static_cast<int>(types.size()) - 1};
}

TileAccess::TileAccess(const Op& op) : array(op.operands.front()) {
  const bool loads = op.kind == OpKind::Load;
  const size_t rank = op.operands.size() - (loads ? 3 : 4);
  origin = std::span(op.operands).subspan(1, rank);
  valid_rows = op.operands[rank + 1];
  valid_cols = op.operands[rank + 2];
  tile = loads ? op.result() : op.operands.back();
}

PagedAccess::PagedAccess(const Op& op)
    : array(op.operands.front()),
      page_axis(op.attributes.axis),
      slot_axis(page_axis + 1),
      side(op.attributes.row_axis == slot_axis ? 0 : 1),
      table_indices(std::span(op.operands).last(op.attributes.span)),
      tile(op.result()) {
  const auto at_table = op.operands.end() - op.attributes.span - 1;
  table = *at_table;
  valid_rows = at_table[-2];
  valid_cols = at_table[-1];
  origin.assign(op.operands.begin() + 1, at_table - 2);
  origin.insert(origin.begin() + page_axis, Value{});
}

ElementAccess::ElementAccess(const Op& op) : array(op.operands.front()) {
  const bool loads = op.kind == OpKind::Gather;
  const size_t rank = op.operands.size() - (loads ? 1 : 3);
  indices = std::span(op.operands).subspan(1, rank);
  value = loads ? op.result() : op.operands[rank + 1];
  if (!loads) predicate = op.operands.back();
}

std::string_view name_of(OpKind kind) {
  constexpr static std::string_view kNames[] = {
      "constant",  "size",         "iota",         "broadcast",    "transpose", "reshape", "extract",    "cast",
      "bitcast",   "neg",          "abs",          "not",          "floor",     "sqrt",    "exp2",       "log2",
      "tanh",      "erf",          "add",          "sub",          "mul",       "div",     "floor_div",  "mod",
      "trunc_div", "rem",          "min",          "max",          "and",       "or",      "xor",        "shl",
      "shr",       "eq",           "ne",           "lt",           "le",        "fma",     "select",     "unpack_bits",
      "shuffle",   "scan",         "reduce",       "dot",          "load",      "store",   "atomic_add", "load_pages",
      "gather",    "scatter",      "scatter_add",  "for",          "if",        "observe", "require",    "view_slice",
      "view_pick", "view_permute", "view_reshape", "view_swizzle", "scratch",   "alloc",   "grid",       "listed",
      "copy",      "pack"};
  static_assert(std::size(kNames) == static_cast<size_t>(OpKind::Pack) + 1);
  return kNames[static_cast<int>(kind)];
}

std::string_view name_of(Reduction reduction) {
  constexpr std::string_view kNames[] = {"sum", "min", "max", "nan_max"};
  return kNames[static_cast<int>(reduction)];
}

void walk(const Block& block, const std::function<void(const Op&)>& visit) {
  for (const Op& op : block.ops) {
    visit(op);
    for (const Block& inner : op.blocks) walk(inner, visit);
  }
}

void walk_mutable(Block& block, const std::function<void(Op&)>& visit) {
  for (Op& op : block.ops) {
    visit(op);
    for (Block& inner : op.blocks) walk_mutable(inner, visit);
  }
}

std::vector<const Op*> definitions(const Program& program) {
  std::vector<const Op*> ops(program.types.size());
  walk(program.body, [&](const Op& op) {
    for (const Value result : op.results) ops[result.id] = &op;
  });
  return ops;
}

namespace {

void find_free_values(const Block& block, std::unordered_set<int>& known, std::vector<Value>& found) {
  const auto use = [&](const std::vector<Value>& values) {
    for (const Value value : values)
      if (known.insert(value.id).second) found.push_back(value);
  };
  for (const Value argument : block.arguments) known.insert(argument.id);
  for (const Op& op : block.ops) {
    use(op.operands);
    for (const Block& inner : op.blocks) find_free_values(inner, known, found);
    for (const Value result : op.results) known.insert(result.id);
  }
  use(block.yields);
}

}  // namespace

std::vector<Value> free_values(const Block& block) {
  std::unordered_set<int> known;
  std::vector<Value> found;
  find_free_values(block, known, found);
  return found;
}

std::vector<const Op*> grids(const Program& program) {
  std::vector<const Op*> found;
  for (const Op& op : program.body.ops)
    if (op.kind == OpKind::Grid) found.push_back(&op);
  return found;
}

}  // namespace zellige::ir
