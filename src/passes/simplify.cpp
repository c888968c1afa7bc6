#include <optional>

#include "ir/evaluate.h"
#include "ir/verify.h"
#include "passes/passes.h"
#include "passes/ranges.h"
#include "passes/rewriter.h"

namespace zellige::passes {
namespace {

using ir::Op;
using ir::Scalar;
using ir::Type;
using ir::Value;
using enum ir::OpKind;

class Simplifier : public Rewriter {
 public:
  explicit Simplifier(const ir::Program& source) : Rewriter(source), source_ranges_(value_ranges(source)) {}

 private:
  std::vector<Value> rewrite(const Op& op, std::vector<Value> operands) override {
    if (op.kind == If) return rewrite_if(op, std::move(operands));
    if (op.kind == For || op.kind == Grid) return rewrite_loop(op, std::move(operands));
    if (op.results.empty()) return copy(op, std::move(operands));
    return {make(op.kind, std::move(operands), source_.type(op.result()), op.attributes)};
  }

  std::vector<Value> rewrite_if(const Op& op, std::vector<Value> operands) {
    if (const auto condition = known(operands[0])) return inline_block(op.blocks[condition->as_int() != 0 ? 0 : 1]);
    std::vector<Value> results = copy(op, std::move(operands));
    const std::vector<ir::Block>& branches = open_.back()->ops.back().blocks;
    for (size_t i = 0; i < results.size(); ++i)
      if (branches[0].yields[i] == branches[1].yields[i]) results[i] = branches[0].yields[i];
    for (size_t i = 0; i < results.size(); ++i) results[i] = fit(fold(results[i]), source_.type(op.results[i]));
    return results;
  }

  std::vector<Value> rewrite_loop(const Op& op, std::vector<Value> operands) {
    if (op.kind == For && range(operands[0]).low >= range(operands[1]).high)
      return {operands.begin() + 2, operands.end()};
    const ir::Block& body = op.blocks[0];
    Op loop{op.kind, std::move(operands), fresh_values(op.results), op.attributes, {}};
    std::vector<Value> arguments = fresh_values(body.arguments);
    std::vector<Value> results = loop.results;
    cover_new_values();
    ranges_[arguments[0].id] = range_of_counter(loop, ranges_);

    // A carried value that never changes is its initial value; remove_dead_code then drops it.
    std::vector<Value> seen_as = arguments;
    for (size_t i = 0; i < results.size(); ++i)
      if (body.yields[i] == body.arguments[1 + i] || body.yields[i] == op.operands[2 + i] ||
          source_ranges_[body.arguments[1 + i].id].is_point())
        results[i] = seen_as[1 + i] = loop.operands[2 + i];
    loop.blocks.push_back(rewrite_block(body, seen_as));
    loop.blocks[0].arguments = std::move(arguments);
    append(std::move(loop));
    return results;
  }

  void append(Op op) override {
    cover_new_values();
    for (int i = 0; i < op.results.size(); ++i) ranges_[op.results[i].id] = range_of_result(result_, op, i, ranges_);
    if (op.blocks.empty() && op.results.size() == 1) origins_[op.result().id] = op;
    Rewriter::append(std::move(op));
  }

  void cover_new_values() {
    while (ranges_.size() < result_.types.size()) ranges_.push_back(range_of_type(result_.types[ranges_.size()]));
    origins_.resize(ranges_.size());
  }

  Range range(Value value) {
    cover_new_values();
    return ranges_[value.id];
  }

  DType dtype(Value value) const { return result_.type(value).dtype; }

  // The operand of the op that made `value`, if that op is of this kind.
  Value through(ir::OpKind kind, Value value) {
    cover_new_values();
    const std::optional<Op>& origin = origins_[value.id];
    return origin && origin->kind == kind ? origin->operands[0] : Value{};
  }

  std::optional<Scalar> known(Value value) {
    cover_new_values();
    const std::optional<Op>& origin = origins_[value.id];
    if (origin && origin->kind == Constant) return origin->attributes.value;
    return {};
  }

  Value constant(Scalar value, DType dtype) { return emit(Constant, {}, Type::scalar(dtype), {.value = value}); }

  Value fit(Value value, const Type& type) {
    if (result_.type(value) == type) return value;
    const Value smaller = through(Broadcast, value);
    return emit(Broadcast, {smaller ? smaller : value}, type);
  }

  Value make(ir::OpKind kind, std::vector<Value> operands, const Type& type, ir::Attributes attributes = {}) {
    if (ir::is_elementwise(kind)) {
      for (Value& operand : operands)
        if (const Value smaller = through(Broadcast, operand)) operand = smaller;
      const Value simpler = simplify_elementwise(kind, operands, type.dtype);
      if (simpler) return fit(simpler, type);
      return fit(fold(emit(kind, operands, ir::broadcast_type(result_, operands, type.dtype))), type);
    }
    if (kind == Broadcast) return fit(operands[0], type);
    if (const Value wide = kind == Shuffle ? shuffle_before_narrowing(operands, type, attributes) : Value{})
      return make(Cast, {wide}, type);
    if (kind == Transpose && through(Transpose, operands[0])) return through(Transpose, operands[0]);
    for (int side = 0; kind == Dot && side < 2; ++side) {
      if (const Value plain = through(Transpose, operands[side])) {
        operands[side] = plain;
        (side == 0 ? attributes.transpose_a : attributes.transpose_b) ^= true;
      }
    }
    const Value result = emit(kind, operands, type, attributes);
    return kind == Constant ? result : fit(fold(result), type);
  }

  // Narrow integers are computed as int32, and whoever reads them widens them again. So their casts should meet.
  Value shuffle_before_narrowing(std::vector<Value> operands, const Type& type, const ir::Attributes& attributes) {
    if (!is_integer(type.dtype) || bytes_of(type.dtype) >= 4) return {};
    for (Value& tile : std::span(operands).subspan(1)) {
      tile = through(Cast, tile);
      if (!tile || dtype(tile) != DType::I32) return {};
    }
    return emit(Shuffle, std::move(operands), type.with_dtype(DType::I32), attributes);
  }

  // A scalar constant, if the value can be only that.
  Value fold(Value value) {
    const Range bounds = range(value);
    return bounds.is_point() && ir::is_arithmetic(dtype(value)) ? constant(Scalar::from_int(bounds.low), dtype(value))
                                                                : value;
  }

  // An equal value, perhaps of a smaller shape, or none.
  Value simplify_elementwise(ir::OpKind kind, const std::vector<Value>& operands, DType to) {
    std::vector<Scalar> values;
    for (const Value operand : operands)
      if (const auto value = known(operand)) values.push_back(*value);
    if (values.size() == operands.size() && ir::is_arithmetic(to))
      return constant(ir::evaluate(kind, dtype(operands.back()), to, values), to);

    if (kind == Cast) return simplify_cast(operands[0], to);
    if (kind == Not) return through(Not, operands[0]);
    if (kind == Select) {
      if (const auto condition = known(operands[0])) return operands[condition->as_int() != 0 ? 1 : 2];
      return operands[1] == operands[2] ? operands[1] : Value{};
    }
    if (is_float(dtype(operands[0]))) return {};
    if (kind == Abs && range(operands[0]).low >= 0) return operands[0];
    if (operands.size() != 2) return {};
    const bool commutes = kind == Add || kind == Mul || (kind >= Min && kind <= Xor);
    const Value simpler = simplify_integers(kind, operands[0], operands[1]);
    return !simpler && commutes ? simplify_integers(kind, operands[1], operands[0]) : simpler;
  }

  Value simplify_cast(Value x, DType to) {
    if (dtype(x) == to) return x;
    const Value first = through(Cast, x);
    if (!first) return {};
    const DType from = dtype(first), middle = dtype(x);
    const bool loses_nothing = is_float(from)
                                   ? is_float(middle) && bytes_of(middle) > bytes_of(from)
                                   : !is_float(middle) && range(first).within(ir::lowest(middle), ir::highest(middle));
    return loses_nothing ? make(Cast, {first}, result_.type(first).with_dtype(to)) : Value{};
  }

  Value binary(ir::OpKind kind, Value a, Value b) {
    const Value operands[] = {a, b};
    return make(kind, {a, b}, ir::elementwise_type(result_, kind, operands));
  }

  Value simplify_integers(ir::OpKind kind, Value a, Value b) {
    const Range x = range(a), y = range(b);
    const auto b_is = [&](int64_t number) { return y.within(number, number); };
    switch (kind) {
      case Add:
      case Sub:
      case Or:
      case Xor:
      case Shl:
      case Shr:
        return b_is(0) ? a : Value{};
      case Mul:
        return b_is(1) ? a : Value{};
      case And:
        return a == b || b_is(dtype(a) == DType::Bool ? 1 : -1) ? a : simplify_low_bits(a, b);
      case Min:
        return a == b || x.high <= y.low ? a : Value{};
      case Max:
        return a == b || x.low >= y.high ? a : Value{};
      case FloorDiv:
      case TruncDiv:
      case Mod:
      case Rem:
        return simplify_division(kind, a, b);
      default:
        return {};
    }
  }

  // How many of its lowest bits are zero for certain.
  int zero_bits(Value value, int depth = 4) {
    if (const auto number = known(value)) return std::countr_zero(static_cast<uint64_t>(number->as_int()));
    const std::optional<Op>& op = origins_[value.id];
    if (!op || depth == 0 || op->operands.empty() || !is_integer(dtype(op->operands[0]))) return 0;
    if (op->kind != Cast && op->kind != Mul && op->kind != Add && op->kind != Sub) return 0;
    const int a = zero_bits(op->operands.front(), depth - 1), b = zero_bits(op->operands.back(), depth - 1);
    return op->kind == Mul ? a + b : std::min(a, b);
  }

  // In `r.indices % 2`, the start of the range does not matter, and without it the tile is a constant.
  Value simplify_low_bits(Value sum, Value mask) {
    if (!result_.type(sum).is_tile() || !through(Add, sum) || range(mask).low < 0) return {};
    const std::vector<Value> terms = origins_[sum.id]->operands;
    const int bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(range(mask).high)));
    for (const int i : {0, 1})
      if (zero_bits(terms[i]) >= bits) return binary(And, terms[1 - i], mask);
    return {};
  }

  Value simplify_division(ir::OpKind kind, Value a, Value b) {
    const Range x = range(a), y = range(b);
    const bool floors = kind == FloorDiv || kind == Mod;
    const bool wants_quotient = kind == FloorDiv || kind == TruncDiv;
    if (!wants_quotient && x.low >= 0 && x.high < y.low) return a;
    const auto divisor = static_cast<uint64_t>(y.low);
    if (y.is_point() && y.low > 0 && std::has_single_bit(divisor) && (floors || x.low >= 0)) {
      return wants_quotient ? binary(Shr, a, constant(Scalar::from_int(std::countr_zero(divisor)), dtype(a)))
                            : binary(And, a, constant(Scalar::from_int(y.low - 1), dtype(a)));
    }
    return floors && x.low >= 0 && y.low >= 0 ? binary(wants_quotient ? TruncDiv : Rem, a, b) : Value{};
  }

  std::vector<Range> source_ranges_, ranges_;
  std::vector<std::optional<Op>> origins_;
};

}  // namespace

ir::Program simplify(const ir::Program& program) { return Simplifier(program).run(); }

}  // namespace zellige::passes
