// A value of a function depends on one side's position, on the other's, on both or on neither. There are two kinds of
// key:
//
//   ids[i] == ids[j], i % 48 <= j % 48    a value of one side, where it meets the other side, if a table or a remainder
//                                         has taken it out of the order of positions
//   (i - j) % 4                           a remainder of both sides gives that of each: i % 4 and j % 4
//
// These are guesses. The caller tries them, and drops one that gains nothing.

#include <algorithm>

#include "language/inliner.h"
#include "support/check.h"
#include "zellige/analysis.h"

namespace zellige::analysis {
namespace {

using ir::Op;
using ir::Value;
using lang::Expr;
using enum ir::OpKind;

constexpr int kNeither = 0, kBoth = 3;
constexpr int only(int side) { return 1 << side; }

// Floats that differ by less than its inverse sort as equal, which costs only speed.
constexpr double kFloatResolution = 0x1p24;

class Finder {
 public:
  Finder(const lang::Function& function, int most)
      : function_(function),
        program_(lang::Tracer::data_of(function).program),
        most_(most),
        definitions_(ir::definitions(program_)),
        sides_(program_.types.size()),
        shufflers_(program_.types.size()) {}

  FoundKeys run(const std::array<std::vector<int>, 2>& positions) {
    const std::vector<Value>& parameters = program_.body.arguments;
    for (const int side : {0, 1})
      for (const int position : positions[side]) sides_[parameters.at(position).id] = only(side);
    for (const Op& op : program_.body.ops) {
      const int id = op.result().id;
      for (const Value operand : op.operands) {
        sides_[id] |= sides_[operand.id];
        if (shufflers_[operand.id] != nullptr) shufflers_[id] = shufflers_[operand.id];
      }
      if (sides_[id] == kBoth) {
        add_values(op.operands);
        if (modulus_of(op)) add_remainders(op);
      } else if (sides_[id] != kNeither && (op.kind == Gather || modulus_of(op))) {
        shufflers_[id] = &op;
      }
    }
    add_values(program_.body.yields);
    return std::move(found_);
  }

 private:
  lang::Function trace_alike(const lang::Function::Body& body) const {
    std::vector<DType> dtypes(lang::Tracer::data_of(function_).parameters);
    for (size_t i = 0; i < dtypes.size(); ++i) dtypes[i] = program_.type(program_.body.arguments[i]).dtype;
    return lang::Function::trace(dtypes, body);
  }

  // `x & 7` counts as a remainder.
  Value modulus_of(const Op& op) const {
    const bool is_bit_mask = op.kind == And && program_.type(op.result()).dtype != DType::Bool;
    if (is_bit_mask && sides_[op.operands[0].id] == kNeither) return op.operands[0];
    const bool may_be_one = is_bit_mask || op.kind == Mod || op.kind == Rem;
    return may_be_one && sides_[op.operands[1].id] == kNeither ? op.operands[1] : Value();
  }

  std::string describe(const Op& shuffler) const {
    if (shuffler.kind == Gather) return "a table";
    const Op* modulus = definitions_[modulus_of(shuffler).id];
    while (modulus != nullptr && modulus->kind == Cast) modulus = definitions_[modulus->operands[0].id];
    const bool is_known = modulus != nullptr && modulus->kind == Constant && shuffler.kind != And;
    return is_known ? concat("a remainder modulo ", modulus->attributes.value.as_int()) : "a remainder";
  }

  void add_values(const std::vector<Value>& values) {
    std::vector<int> candidate;
    for (const Value value : values) {
      if (sides_[value.id] == kBoth || shufflers_[value.id] == nullptr || found_.keys.size() == most_) continue;
      const bool is_real = is_float(program_.type(value).dtype);
      const lang::Function key = trace_alike([&](const std::vector<Expr>& at) {
        const Expr x = lang::inline_value(function_, at, value);
        return cast(is_real ? cast(x, DType::F64) * lang::constant(kFloatResolution, DType::F64) : x, DType::I64);
      });
      candidate.push_back(static_cast<int>(found_.keys.size()));
      found_.keys.push_back({sides_[value.id] == only(0) ? 0 : 1, key, describe(*shufflers_[value.id]),
                             is_real ? std::nullopt : std::optional(Term{value.id}), program_.type(value).dtype});
    }
    if (!candidate.empty()) found_.candidates.push_back(std::move(candidate));
  }

  // The first value of that side alone from which `value` is computed.
  Value term_of(Value value, int side) const {
    while (sides_[value.id] == kBoth) {
      value = *std::ranges::find_if(definitions_[value.id]->operands,
                                    [&](Value operand) { return (sides_[operand.id] & only(side)) != 0; });
    }
    return value;
  }

  void add_remainders(const Op& op) {
    if (found_.keys.size() + 2 > most_) return;
    std::vector<int>& candidate = found_.candidates.emplace_back();
    for (const int side : {0, 1}) {
      const lang::Function key = trace_alike([&](const std::vector<Expr>& at) {
        const Expr term = cast(lang::inline_value(function_, at, term_of(op.result(), side)), DType::I64);
        const Expr modulus = cast(lang::inline_value(function_, at, modulus_of(op)), DType::I64);
        return op.kind == And ? term & modulus : term % modulus;
      });
      candidate.push_back(static_cast<int>(found_.keys.size()));
      found_.keys.push_back({side, key, describe(op)});
    }
  }

  const lang::Function& function_;
  const ir::Program& program_;
  size_t most_;
  std::vector<const Op*> definitions_;
  std::vector<int> sides_;            // of each value, a bit for each side that it depends on
  std::vector<const Op*> shufflers_;  // of each value, the last table read or remainder on the way to it
  FoundKeys found_;
};

}  // namespace

FoundKeys find_sort_keys(const lang::Function& function, const std::array<std::vector<int>, 2>& sides, int most) {
  return Finder(function, most).run(sides);
}

Expr inline_knowing(const lang::Function& function, const std::vector<Expr>& arguments,
                    const std::map<Term, Expr>& known) {
  const ir::Program& program = lang::Tracer::data_of(function).program;
  std::map<Value, Expr> values;
  for (const auto& [term, given] : known) {
    const Value value{static_cast<int>(term)};
    if (value.id < 0 || value.id >= program.types.size()) fail("the term is not one of this function's");
    values.emplace(value, given);
  }
  return lang::inline_value(function, arguments, program.body.yields[0], values);
}

}  // namespace zellige::analysis
