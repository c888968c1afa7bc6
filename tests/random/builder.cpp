#include "builder.h"

#include <algorithm>
#include <cmath>

#include "ir/evaluate.h"
#include "ir/verify.h"

namespace zellige::test {

using ir::Type;
using ir::Value;
using enum ir::OpKind;

std::vector<Value> Builder::visible() const {
  std::vector<Value> values;
  for (const ir::Block* block : open_) {
    values.insert(values.end(), block->arguments.begin(), block->arguments.end());
    for (const ir::Op& op : block->ops) {
      if (op.kind != Constant) values.insert(values.end(), op.results.begin(), op.results.end());
    }
  }
  std::erase_if(values, [&](Value value) { return program_.type(value).is_array() || hidden_.contains(value); });
  return values;
}

bool Builder::is_in_scope(Value value) const {
  const auto gives = [&](const ir::Op& op) { return std::ranges::count(op.results, value) > 0; };
  return std::ranges::any_of(open_, [&](const ir::Block* block) {
    return std::ranges::count(block->arguments, value) > 0 || std::ranges::any_of(block->ops, gives);
  });
}

Type Builder::broadcast_type(std::span<const Value> operands, DType dtype) const {
  return ir::broadcast_type(program_, operands, dtype);
}

Value Builder::new_value(const Type& type, double bound) {
  // The comparison also turns the NaN of 0 * kWild away.
  bounds_.push_back(type.dtype == DType::Bool ? 1 : bound <= kExact ? bound : kWild);
  used_.push_back(false);
  return program_.new_value(type);
}

Value Builder::parameter(const Type& type, double bound) {
  const Value value = new_value(type, bound);
  program_.body.arguments.push_back(value);
  return value;
}

void Builder::append(ir::Op op) {
  for (const Value operand : op.operands) used_[operand.id] = true;
  open_.back()->ops.push_back(std::move(op));
}

Value Builder::emit(ir::OpKind kind, std::vector<Value> operands, const Type& type, double bound,
                    const ir::Attributes& attributes) {
  const Value result = new_value(type, bound);
  append({kind, std::move(operands), {result}, attributes});
  return result;
}

ir::Block Builder::block(std::vector<Value> arguments, const std::function<std::vector<Value>()>& body) {
  ir::Block block{std::move(arguments)};
  open_.push_back(&block);
  block.yields = body();
  open_.pop_back();
  return block;
}

Value Builder::at_top_level(const std::function<Value()>& make) {
  open_.push_back(&program_.body);
  const Value value = make();
  open_.pop_back();
  return value;
}

Value Builder::constant(DType dtype, ir::Scalar value) {
  const double size = std::abs(ir::convert(value, dtype, DType::F64).as_float());
  return emit(Constant, {}, Type::scalar(dtype), size == std::floor(size) ? size : kWild, {.value = value});
}

Value Builder::number(DType dtype, int64_t value) {
  return constant(dtype, ir::convert(ir::Scalar::from_int(value), DType::I64, dtype));
}

Value Builder::elementwise(ir::OpKind kind, std::vector<Value> operands) {
  const double first = bound(operands.front()), last = bound(operands.back());
  double result = kWild;
  if (kind == Neg || kind == Abs || kind == Floor || kind == FloorDiv || kind == TruncDiv) result = first;
  if (kind == Mod || kind == Rem) result = std::max(last - 1, 0.);
  if (kind == Add || kind == Sub) result = first + last;
  if (kind == Mul) result = first * last;
  if (kind == Min || kind == Max) result = std::max(first, last);
  if (kind == Fma) result = first * bound(operands[1]) + last;
  if (kind == Select) result = std::max(bound(operands[1]), last);
  const Type type = ir::elementwise_type(program_, kind, operands);
  return emit(kind, std::move(operands), type, result);
}

Value Builder::with_number(ir::OpKind kind, Value value, int64_t operand) {
  return elementwise(kind, {value, number(type(value).dtype, operand)});
}

Value Builder::cast(Value value, DType dtype) {
  if (type(value).dtype == dtype) return value;
  double result = bound(value);
  if (is_float8(dtype)) {
    if (result > 8) result = result > 448 ? kWild : result * 1.125;
  } else if (dtype == DType::F16 || dtype == DType::BF16) {
    if (result > 256) result *= 1.01;  // it may round up
    if (dtype == DType::F16 && result > 65504) result = kWild;
  } else if (!is_float(dtype) && (ir::lowest(dtype) == 0 || result > static_cast<double>(ir::highest(dtype)))) {
    result = static_cast<double>(ir::highest(dtype)) + 1;
  }
  return emit(Cast, {value}, type(value).with_dtype(dtype), result);
}

Value Builder::iota(int axis, int size) {
  return emit(Iota, {}, Type::tile(DType::I32, axis == 0 ? size : 1, axis == 0 ? 1 : size), size, {.axis = axis});
}

Value Builder::broadcast(Value value, const Type& type) {
  return this->type(value) == type ? value : emit(Broadcast, {value}, type, bound(value));
}

Value Builder::tame(Value value, double limit) {
  if (bound(value) <= limit) return value;
  // The modulus is odd, since large floats are all multiples of a power of two.
  const Value small = with_number(Sub, with_number(Mod, cast(value, DType::I32), 7), 3);
  bound(small) = 3;
  return cast(small, type(value).dtype);
}

}  // namespace zellige::test
