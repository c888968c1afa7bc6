#include "passes/view_rewriter.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "ir/verify.h"
#include "ir/views.h"
#include "zellige/array.h"

namespace zellige::passes {

using ir::Op;
using ir::Type;
using ir::Value;
using enum ir::OpKind;

namespace {

std::vector<int64_t> key_of(ir::OpKind kind, const std::vector<Value>& operands, const Type& type,
                            const ir::Attributes& all) {
  std::vector<int64_t> key{
      static_cast<int>(kind), static_cast<int>(type.dtype), type.rank(), all.value.bits, all.axis, all.step, all.span};
  key.insert(key.end(), type.shape.begin(), type.shape.end());
  key.insert(key.end(), all.order.begin(), all.order.end());
  for (const Value operand : operands) key.push_back(operand.id);
  return key;
}

}  // namespace

ViewRewriter::ViewRewriter(const ir::Program& source) : Rewriter(source), source_ranges_(value_ranges(source)) {}

std::vector<Value> ViewRewriter::rewrite(const Op& op, std::vector<Value> operands) {
  for (size_t i = 0; i < operands.size(); ++i) {
    Facts& known = facts_of(operands[i]);
    if (known.definition.results.empty()) known.range = source_ranges_[op.operands[i].id];
  }
  if (ir::reads_memory(op.kind) || ir::writes_memory(op.kind)) {
    const int number = accesses_++;
    if (std::ranges::any_of(operands, [&](Value operand) { return view_of(operand) != nullptr; }))
      return rewrite_access(op, std::move(operands), number);
  }
  if (op.kind == Size) return {cast(size_of(operands[0], op.attributes.axis), DType::I32)};
  if (op.kind == Constant || ir::is_elementwise(op.kind) || ir::is_view(op.kind))
    return {make(op.kind, std::move(operands), source_.type(op.result()), op.attributes)};
  std::vector<Value> results = copy(op, std::move(operands));
  if (op.kind == Alloc) facts_of(results[0]).is_top_level = true;
  return results;
}

ViewRewriter::Facts& ViewRewriter::facts_of(Value value) {
  const auto [found, is_new] = facts_.try_emplace(value);
  if (is_new) {
    found->second.range = range_of_type(result_.type(value));
    found->second.is_top_level = value.id < source_.body.arguments.size();  // the parameters come first
  }
  return found->second;
}

const Op* ViewRewriter::view_of(Value array) {
  const Op& definition = facts(array).definition;
  return ir::is_view(definition.kind) ? &definition : nullptr;
}

Value ViewRewriter::root_of(Value array) {
  while (const Op* view = view_of(array)) array = view->operands[0];
  return array;
}

Value ViewRewriter::make(ir::OpKind kind, std::vector<Value> operands, const Type& type,
                         const ir::Attributes& attributes) {
  const bool is_top_level =
      !type.is_tile() && std::ranges::all_of(operands, [&](Value operand) { return facts(operand).is_top_level; });
  const std::vector<int64_t> key = key_of(kind, operands, type, attributes);
  if (const auto found = top_level_.find(key); found != top_level_.end()) return found->second;

  const Op op{kind, std::move(operands), {result_.new_value(type)}, attributes, {}};
  Facts& made = facts_of(op.result());
  made.is_top_level = is_top_level;
  made.definition = op;
  if (!ir::is_view(kind)) {
    ranges_.resize(result_.types.size());
    for (const Value operand : op.operands) ranges_[operand.id] = facts(operand).range;
    made.range = range_of_result(result_, op, 0, ranges_);
    const Type& result = result_.type(op.result());
    if (kind != Constant && result.is_scalar() && ir::is_arithmetic(result.dtype) && made.range.is_point())
      return constant(made.range.low, result.dtype);
    made.factor = factor_of(op);
  }
  (is_top_level ? open_.front() : open_.back())->ops.push_back(op);
  if (is_top_level) top_level_.emplace(key, op.result());
  return op.result();
}

// Zero is a multiple of everything, and has the factor 0.
int64_t ViewRewriter::factor_of(const Op& op) {
  const Range range = facts(op.result()).range, all = range_of_type(result_.type(op.result()));
  if (!is_integer(result_.type(op.result()).dtype) || range.low == all.low) return 1;  // it may have wrapped
  if (op.kind == Constant) return range.within(-kMaxAxisSize, kMaxAxisSize) ? std::abs(range.low) : 1;
  if (op.operands.empty()) return 1;
  const int64_t a = facts(op.operands.front()).factor, b = facts(op.operands.back()).factor;
  if (op.kind == Cast) return all.high >= facts(op.operands[0]).range.high ? a : 1;
  if (op.kind == Mul) return a * b <= kMaxAxisSize ? a * b : std::max(a, b);
  return op.kind == Add || op.kind == Sub || op.kind == Mod ? std::gcd(a, b) : 1;
}

Value ViewRewriter::compute(ir::OpKind kind, std::vector<Value> operands) {
  const Type type = ir::elementwise_type(result_, kind, operands);
  return make(kind, std::move(operands), type);
}

Value ViewRewriter::constant(int64_t number, DType dtype) {
  return make(Constant, {}, Type::scalar(dtype), {.value = ir::Scalar::from_int(number)});
}

Value ViewRewriter::cast(Value value, DType dtype) {
  return result_.type(value).dtype == dtype ? value : make(Cast, {value}, result_.type(value).with_dtype(dtype));
}

Value ViewRewriter::multiply_add(Value a, Value b, Value c) { return compute(Add, {compute(Mul, {a, b}), c}); }

Value ViewRewriter::size_of(Value array, int axis) {
  if (const int64_t size = result_.type(array).shape[axis]; size != ir::kDynamic) return constant(size);
  const Op* view = view_of(array);
  if (view == nullptr) return cast(make(Size, {array}, Type::scalar(DType::I32), {.axis = axis}));
  const ir::ViewAxis from = ir::view_axes(result_, *view)[axis];
  if (!from.size) return size_of(view->operands[0], from.source_axis);
  return compute(Min, {compute(Max, {cast(from.size), constant(0)}), constant(kMaxAxisSize)});
}

Value ViewRewriter::is_inside(Value position, Value array, int axis) {
  return compute(And, {compute(Le, {constant(0), position}), compute(Lt, {position, size_of(array, axis)})});
}

int ViewRewriter::axes_made(const Op& reshape) const {
  return static_cast<int>(ir::made_sizes(result_, reshape).size());
}

std::vector<Value> ViewRewriter::unflatten(const Op& reshape, Value flat) {
  std::vector<Value> position(reshape.attributes.span, flat);
  for (int i = reshape.attributes.span - 1; i > 0; --i) {
    const Value size = size_of(reshape.operands[0], reshape.attributes.axis + i);
    position[i - 1] = compute(FloorDiv, {position[i], size});
    position[i] = compute(Mod, {position[i], size});
  }
  return position;
}

}  // namespace zellige::passes
