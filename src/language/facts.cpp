#include "language/facts.h"

#include <algorithm>
#include <set>

namespace zellige::lang {
namespace {

constexpr int kProofSteps = 256;  // so that tracing stays linear

}  // namespace

using ir::OpKind;
using ir::Value;

Facts::Fact& Facts::at(Value value) {
  if (value.id >= facts_.size()) facts_.resize(value.id + 1);
  return facts_[value.id];
}

const Facts::Fact& Facts::of(Value value) const {
  static const Fact nothing;
  return value.id < facts_.size() ? facts_[value.id] : nothing;
}

void Facts::note(const ir::Op& op) {
  for (size_t i = 0; i < op.results.size(); ++i) {
    Fact fact{op.kind, op.attributes.axis, gives_no_negative(op), op.attributes.value, {}};
    if (op.blocks.empty()) fact.sources = op.operands;
    if (op.kind == OpKind::For) fact.sources.push_back(op.operands[2 + i]);
    for (const ir::Block& block : op.blocks) fact.sources.push_back(block.yields[i]);
    at(op.results[i]) = std::move(fact);
  }
}

bool Facts::gives_no_negative(const ir::Op& op) const {
  const auto holds = [&](Value operand) { return is_not_negative(operand); };
  switch (op.kind) {
    case OpKind::Constant:
      return op.attributes.value.as_int() >= 0;
    case OpKind::Size:
      return true;
    case OpKind::Max:
    case OpKind::And:
      return std::ranges::any_of(op.operands, holds);
    case OpKind::Cast:
    case OpKind::Rem:
    case OpKind::Shr:
      return holds(op.operands[0]);
    case OpKind::Add:
    case OpKind::Mul:
    case OpKind::Min:
    case OpKind::Mod:
    case OpKind::FloorDiv:
    case OpKind::TruncDiv:
      return std::ranges::all_of(op.operands, holds);
    default:
      return false;
  }
}

std::optional<ir::Scalar> Facts::constant(Value value) const {
  return of(value).kind == OpKind::Constant ? std::optional(of(value).number) : std::nullopt;
}

bool Facts::are_equal(Value a, Value b) const {
  int fuel = kProofSteps;
  return are_equal(a, b, fuel);
}

bool Facts::is_at_least(Value a, Value b) const {
  int fuel = kProofSteps;
  return is_at_least(a, b, fuel);
}

bool Facts::is_multiple(Value value, int64_t of_number, int depth) const {
  const Fact& fact = of(value);
  if (fact.kind == OpKind::Constant) return fact.number.as_int() % of_number == 0;
  const auto holds = [&](Value source) { return depth > 0 && is_multiple(source, of_number, depth - 1); };
  if (fact.kind == OpKind::Mul) return std::ranges::any_of(fact.sources, holds);
  return (fact.kind == OpKind::Min || fact.kind == OpKind::Max) && std::ranges::all_of(fact.sources, holds);
}

bool Facts::are_equal(Value a, Value b, int& fuel) const {
  if (a == b) return true;
  const Fact &x = of(a), &y = of(b);
  if (--fuel < 0 || !x.kind || x.kind != y.kind || x.axis != y.axis) return false;
  if (!ir::is_elementwise(*x.kind) && x.kind != OpKind::Size) return false;
  return std::ranges::equal(x.sources, y.sources, [&](Value p, Value q) { return are_equal(p, q, fuel); });
}

bool Facts::is_at_least(Value a, Value b, int& fuel) const {
  if (are_equal(a, b, fuel)) return true;
  const Fact &x = of(a), &y = of(b);
  if (fuel < 0) return false;
  if (x.kind == OpKind::Constant && y.kind == OpKind::Constant) return x.number.as_int() >= y.number.as_int();
  if (x.kind == OpKind::Min) return std::ranges::all_of(x.sources, [&](Value p) { return is_at_least(p, b, fuel); });
  if (y.kind == OpKind::Min && std::ranges::any_of(y.sources, [&](Value q) { return is_at_least(a, q, fuel); }))
    return true;
  return x.kind == OpKind::Max && std::ranges::any_of(x.sources, [&](Value p) { return is_at_least(p, b, fuel); });
}

// Nothing is computed from a newer value, so the search stops at `oldest`.
bool Facts::any_source(Value value, Value oldest, const std::function<bool(Value)>& matches) const {
  std::set<Value> seen;
  for (std::vector<Value> work{value}; !work.empty();) {
    const Value next = work.back();
    work.pop_back();
    if (next < oldest || !seen.insert(next).second) continue;
    if (matches(next)) return true;
    work.insert(work.end(), of(next).sources.begin(), of(next).sources.end());
  }
  return false;
}

bool Facts::is_computed_from(Value value, Value source) const {
  return any_source(value, source, [&](Value each) { return each == source; });
}

Value Facts::memory_of(Value array) const {
  const Fact& fact = of(array);
  return fact.kind && ir::is_view(*fact.kind) ? memory_of(fact.sources[0]) : array;
}

bool Facts::is_loaded_from(Value value, Value array) const {
  const Value memory = memory_of(array);
  return any_source(value, memory, [&](Value each) {
    const Fact& fact = of(each);
    return fact.kind && ir::reads_memory(*fact.kind) && memory_of(fact.sources[0]) == memory;
  });
}

}  // namespace zellige::lang
