#include <algorithm>

#include "generator.h"
#include "ir/evaluate.h"

namespace zellige::test {

using enum ir::OpKind;
using enum DType;

int Generator::side() { return dice_.pick(sides_); }

DType Generator::any_dtype() {
  if (tensor_ && dice_.percent(85)) return dice_.pick({F32, F32, half_});
  return dice_.percent(50) ? arithmetic_dtype() : static_cast<DType>(dice_.below(static_cast<int>(F64) + 1));
}

DType Generator::arithmetic_dtype() {
  return tensor_ && dice_.percent(70) ? F32 : dice_.pick({Bool, I32, I32, I64, F32, F32, F64});
}

ir::Type Generator::any_type() {
  const Type tile{Type::Kind::Tile, any_dtype(), {side(), side()}};
  return dice_.percent(75) ? tile : narrower(tile);
}

// Something that broadcasts to `type`.
ir::Type Generator::narrower(const Type& type) {
  if (type.is_scalar() || dice_.percent(25)) return Type::scalar(type.dtype);
  Type vector = type;
  vector.shape[dice_.below(2)] = 1;
  return vector;
}

ir::Value Generator::value(const Type& type) {
  if (dice_.percent(fuel_ > 0 ? 30 : 55)) {
    if (const std::optional<Value> found = reuse(type)) return *found;
  }
  if (fuel_-- <= 0) return leaf(type);
  const bool is_vector = type.is_tile() && (type.rows() == 1 || type.cols() == 1);
  if (is_vector && ir::is_arithmetic(type.dtype) && type.dtype != Bool && dice_.percent(45)) return reduce(type);
  if (type.is_tile() && type.dtype == Bool && dice_.percent(20)) return unpack_bits(type);
  if (type.is_tile() && type.dtype == F32 && dice_.percent(tensor_ ? 40 : 20)) {
    double growth = 0;
    return dice_.percent(40) ? accumulation(type) : dot(type, {}, growth);
  }

  if (dice_.percent(tensor_ ? 8 : 18)) return rearrangement(type);
  const int choice = dice_.below(100);
  if (choice < 8 && depth() < kMaxDepth) return carry_through_loop(type);
  if (choice < 13 && depth() < kMaxDepth) return choose_by_branch(type);
  if (choice < 20) return gather(type);
  if (choice < 27 && type.is_tile()) {
    const Value other = value(Type::tile(type.dtype, type.cols(), type.rows()));
    return emit(Transpose, {other}, type, bound(other));
  }
  if (choice < 32 && type.is_tile()) return broadcast(value(narrower(type)), type);
  if (choice < 40) return leaf(type);
  if (choice < 52 || !ir::is_arithmetic(type.dtype)) return cast(value(type.with_dtype(any_dtype())), type.dtype);
  return type.dtype == F32 && dice_.percent(25) ? approximation(type) : arithmetic(type);
}

std::optional<ir::Value> Generator::reuse(const Type& type) {
  Values same, castable;
  for (const Value candidate : visible()) {
    const Type other = this->type(candidate);
    if (other.with_dtype(type.dtype) == type) (other == type ? same : castable).push_back(candidate);
  }
  if (!same.empty()) return dice_.pick(same);
  if (!castable.empty() && dice_.percent(60)) return cast(dice_.pick(castable), type.dtype);
  return std::nullopt;
}

ir::Value Generator::leaf(const Type& type) {
  if (type.is_scalar()) {
    if (dice_.percent(30)) return gather(type);
    if (!ir::is_arithmetic(type.dtype) || dice_.percent(20)) return cast(index_scalar(), type.dtype);
    if (dice_.percent(25)) return scalar_parameter(type.dtype);
    return constant(type.dtype, (dice_.percent(30) ? wild_value : small_value)(dice_, type.dtype));
  }
  if (dice_.percent(85)) return load(type);
  const Value rows = iota(0, type.rows()), cols = iota(1, type.cols());
  const Value shifted = elementwise(Add, {rows, cast(index_scalar(), I32)});
  return cast(elementwise(type.dtype == Bool ? Le : Sub, {cols, shifted}), type.dtype);
}

ir::Value Generator::scalar_parameter(DType dtype) {
  const bool wild = dice_.percent(30);
  const ir::Scalar given = (wild ? wild_value : small_value)(dice_, dtype);
  if (is_float(dtype)) {
    inputs_.emplace_back(given.as_float());
  } else {
    inputs_.emplace_back(given.as_int());
  }
  return parameter(Type::scalar(dtype), wild ? kWild : kSmall);
}

ir::Value Generator::arithmetic(const Type& type) {
  const auto other = [&](DType dtype) { return value((dice_.percent(50) ? type : narrower(type)).with_dtype(dtype)); };
  const auto binary = [&](ir::OpKind kind, DType dtype) {
    Values operands = {value(type.with_dtype(dtype)), other(dtype)};
    if (dice_.percent(30)) std::swap(operands[0], operands[1]);
    // The sign of a zero is not always specified, and a division would show it.
    if (kind == Div) operands[1] = elementwise(Abs, {operands[1]});
    return elementwise(kind, operands);
  };
  const DType dtype = type.dtype;
  if (dice_.percent(12)) return elementwise(Select, {other(Bool), value(type), other(dtype)});
  if (dtype == Bool) {
    const DType compared = arithmetic_dtype();
    if (compared != Bool) return binary(dice_.pick({Eq, Ne, Lt, Le}), compared);
    return dice_.percent(20) ? elementwise(Not, {value(type)}) : binary(dice_.pick({And, Or, Xor, Eq, Ne}), Bool);
  }
  if (dice_.percent(15)) {
    // Of a float that is no NaN and no negative zero, whose bits are not specified.
    if (!is_float(dtype) && dice_.percent(25))
      return elementwise(Bitcast, {cast(value(type), dtype == I32 ? F32 : F64)});
    return elementwise(is_float(dtype) ? dice_.pick({Neg, Abs, Floor, Sqrt}) : dice_.pick({Neg, Abs, Not}),
                       {value(type)});
  }
  if (dice_.percent(60)) return binary(dice_.pick({Add, Add, Sub, Mul, Min, Max}), dtype);
  if (!is_float(dtype)) return binary(dice_.pick({FloorDiv, Mod, TruncDiv, Rem, And, Or, Xor, Shl, Shr}), dtype);
  if (dice_.percent(40)) return binary(Div, dtype);
  return elementwise(Fma, {tame(value(type), 1 << 14), tame(other(dtype), 1 << 7), tame(other(dtype), 1 << 20)});
}

// Rounds a function of a few integers so coarsely that its last bits cannot matter.
ir::Value Generator::approximation(const Type& type) {
  const ir::OpKind kind = dice_.pick({Exp2, Log2, Tanh, Erf});
  Value x = tame(value(type), kSmall);
  if (kind == Log2) x = with_number(Add, x, kSmall + 1);
  const Value scaled = hide(with_number(Mul, hide(elementwise(kind, {x})), 9));
  const Value rounded =
      elementwise(Floor, {hide(elementwise(Add, {scaled, constant(F32, ir::Scalar::from_float(0.4375))}))});
  bound(rounded) = 72;
  return rounded;
}

ir::Value Generator::unpack_bits(const Type& type) {
  const int axis = dice_.below(2);
  Type word = type.with_dtype(I32);
  word.shape[axis] = 1;
  Values words;
  for (int bit = 0; bit < type.extent(axis); bit += 32) words.push_back(with_number(Mul, value(word), 0x2545F491));
  return emit(UnpackBits, words, type, 1, {.axis = axis});
}

// As the language does for a tile that may be short.
ir::Value Generator::fill_padding(Value tile, int axis) {
  const int length = type(tile).extent(axis);
  const Value count = with_number(Sub, with_number(Add, cast(index_scalar(), I32), length), 2);
  const Value is_short = with_number(Lt, count, length), zero = number(type(tile).dtype, 0);
  const ir::Block fills = block({}, [&] {
    return Values{elementwise(Select, {elementwise(Lt, {iota(axis, length), count}), tile, zero})};
  });
  const Value filled = new_value(type(tile), bound(tile));
  append({If, {is_short}, {filled}, {}, {fills, block({}, [&] { return Values{tile}; })}});
  return filled;
}

ir::Value Generator::reduce(const Type& type) {
  using enum ir::Reduction;
  const int axis = type.rows() != 1 ? 1 : type.cols() != 1 ? 0 : dice_.below(2);
  const ir::Reduction reduction =
      dice_.pick({Sum, Sum, ir::Reduction::Min, ir::Reduction::Max, is_float(type.dtype) ? NanMax : Sum});
  Type whole = type;
  const int length = side();
  whole.shape[axis] = length;
  Value operand = dice_.percent(tensor_ ? 5 : 30) ? interleaved_terms(whole, axis) : value(whole);
  if (reduction == Sum && is_float(type.dtype)) operand = tame(operand, kExact / length);
  if (dice_.percent(25)) operand = fill_padding(operand, axis);
  return emit(Reduce, {operand}, type, bound(operand) * (reduction == Sum ? length : 1),
              {.axis = axis, .reduction = reduction});
}

ir::Value Generator::dot_operand(DType dtype, int rows, int cols, double limit, bool& transposed) {
  if (half_ == F32) limit = std::min(limit, 2048.);
  transposed = dice_.percent(35);
  const Type type = transposed ? Type::tile(dtype, cols, rows) : Type::tile(dtype, rows, cols);
  if (tensor_ && fuel_-- > 0 && dice_.percent(transposed ? 10 : 40)) {
    double growth = 0;
    return cast(tame(dot(type.with_dtype(F32), {}, growth), limit), dtype);
  }
  if (dice_.percent(65)) return tame(load(type), limit);
  if (dtype == F32 && dice_.percent(40)) {
    const int axis = dice_.below(2);
    const bool turns = dice_.percent(30);
    const Type made = turns ? Type::tile(dtype, type.cols(), type.rows()) : type;
    Value computed = tame(dice_.percent(50) ? interleaved_terms(made, axis != turns) : value(made), limit);
    if (turns) computed = emit(Transpose, {computed}, type, bound(computed));
    return dice_.percent(50) ? fill_padding(computed, axis) : computed;
  }
  return dice_.percent(50) ? tame(value(type), limit) : cast(tame(value(type.with_dtype(F32)), limit), dtype);
}

ir::Value Generator::dot(const Type& type, Value sum, double& growth) {
  // Small enough that a few such products, in loops of kMaxSteps, stay below kExact.
  constexpr double kLargestProduct = 1 << 16;
  const int depth = side();
  const auto dtype = [&] { return dice_.percent(tensor_ ? 96 : 40) ? half_ : dice_.pick({F32, F32, F32, BF16, F16}); };
  const DType first = dtype(), second = dice_.percent(90) ? first : dtype();
  ir::Attributes flags;
  const Value a = dot_operand(first, type.rows(), depth, kLargestProduct / depth / kSmall / 1.01, flags.transpose_a);
  const Value b =
      dot_operand(second, depth, type.cols(),
                  std::max<double>(kLargestProduct / depth / std::max(bound(a), 1.), kSmall), flags.transpose_b);
  const double product = bound(a) * bound(b) * depth;
  growth += product;
  if (!sum) return emit(Dot, {a, b}, type, product, flags);
  if (dice_.percent(85)) return emit(Dot, {a, b, sum}, type, kWild, flags);
  return elementwise(Add, {sum, emit(Dot, {a, b}, type, product, flags)});
}

}  // namespace zellige::test
