// A value of a mask depends on the query's position, on the key's, on both or on neither. There are two kinds of key:
//
//   ids[i] == ids[j], i % 48 <= j % 48    a value of one side, where it meets the other side, if a table or a remainder
//                                         has taken it out of the order of positions
//   (i - j) % 4                           a remainder of both sides gives that of each: i % 4 and j % 4
//
// These are guesses. One that empties no block is tried and dropped.
#include "kernels/attention/sort_keys.h"

#include <algorithm>

#include "language/inliner.h"
#include "support/check.h"

namespace zellige::masking {
namespace {

using ir::Op;
using ir::Value;
using lang::Expr;
using enum ir::OpKind;

constexpr int kNeither = 0, kBoth = 3;
constexpr int only(Side side) { return 1 << side; }

// Floats that differ by less than its inverse sort as equal, which costs only speed.
constexpr double kFloatResolution = 0x1p24;

class Finder {
 public:
  Finder(const lang::Function& mask, int most)
      : mask_(mask),
        program_(lang::Tracer::data_of(mask).program),
        most_(most),
        definitions_(ir::definitions(program_)),
        sides_(program_.types.size()),
        shufflers_(program_.types.size()) {}

  FoundKeys run() {
    const std::vector<Value>& parameters = program_.body.arguments;
    sides_[parameters[kQuery].id] = sides_[parameters[kRow].id] = only(kQueries);
    sides_[parameters[kKey].id] = only(kKeys);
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
    KeyChoice candidate;
    for (const Value value : values) {
      if (sides_[value.id] == kBoth || shufflers_[value.id] == nullptr || found_.keys.size() == most_) continue;
      const bool is_real = is_float(program_.type(value).dtype);
      const lang::Function key = MaskData::trace([&](const std::vector<Expr>& at) {
        const Expr x = lang::inline_value(mask_, at, value);
        return cast(is_real ? cast(x, DType::F64) * lang::constant(kFloatResolution, DType::F64) : x, DType::I64);
      });
      candidate.push_back(static_cast<int>(found_.keys.size()));
      found_.keys.push_back({sides_[value.id] == only(kQueries) ? kQueries : kKeys, key,
                             describe(*shufflers_[value.id]), is_real ? std::nullopt : std::optional(value)});
    }
    if (!candidate.empty()) found_.candidates.push_back(std::move(candidate));
  }

  // The first value of that side alone from which `value` is computed.
  Value term_of(Value value, Side side) const {
    while (sides_[value.id] == kBoth) {
      value = *std::ranges::find_if(definitions_[value.id]->operands,
                                    [&](Value operand) { return (sides_[operand.id] & only(side)) != 0; });
    }
    return value;
  }

  void add_remainders(const Op& op) {
    if (found_.keys.size() + 2 > most_) return;
    KeyChoice& candidate = found_.candidates.emplace_back();
    for (const Side side : {kQueries, kKeys}) {
      const lang::Function key = MaskData::trace([&](const std::vector<Expr>& at) {
        const Expr term = cast(lang::inline_value(mask_, at, term_of(op.result(), side)), DType::I64);
        const Expr modulus = cast(lang::inline_value(mask_, at, modulus_of(op)), DType::I64);
        return op.kind == And ? term & modulus : term % modulus;
      });
      candidate.push_back(static_cast<int>(found_.keys.size()));
      found_.keys.push_back({side, key, describe(op)});
    }
  }

  const lang::Function& mask_;
  const ir::Program& program_;
  size_t most_;
  std::vector<const Op*> definitions_;
  std::vector<int> sides_;            // of each value, a bit for each Side that it depends on
  std::vector<const Op*> shufflers_;  // of each value, the last table read or remainder on the way to it
  FoundKeys found_;
};

}  // namespace

FoundKeys find_sort_keys(const lang::Function& mask, int most) { return Finder(mask, most).run(); }

}  // namespace zellige::masking
