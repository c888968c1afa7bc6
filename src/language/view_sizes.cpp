#include "language/view_sizes.h"

#include <algorithm>

#include "ir/views.h"
#include "support/check.h"

namespace zellige::lang {

using ir::OpKind;
using ir::Value;

Expr ViewSizes::settle(const Expr& size) {
  if (!size.is_scalar() || !is_integer(size.dtype()))
    fail<CompileError>("the size of a view must be an integer scalar");
  return tracer_.expr_of(settle(tracer_.value_of(cast(size, DType::I64))));
}

std::vector<Expr> ViewSizes::shape_of(const Ref& array) {
  std::vector<Expr> shape;
  shape.reserve(array.rank());
  for (int axis = 0; axis < array.rank(); ++axis) shape.push_back(settle(array.size(axis)));
  return shape;
}

std::optional<int64_t> ViewSizes::known(const Expr& x) const {
  const ir::Op* op = tracer_.definition(tracer_.value_of(x));
  return op != nullptr && op->kind == OpKind::Constant ? std::optional(op->attributes.value.as_int()) : std::nullopt;
}

void ViewSizes::require(const Expr& condition, const std::string& message, const std::vector<Expr>& numbers) {
  const Expr holds = tracer_.expr_of(settle(tracer_.value_of(condition)));
  if (known(holds) == 1) return;
  // Only the numbers that the host can know and the tracer cannot are left to the launch.
  const bool waits = !known(holds) && is_top_level(tracer_.value_of(holds));
  std::string text = message;
  std::vector<Expr> left;
  size_t at = 0;
  for (const Expr& given : numbers) {
    const Expr number = settle(given);
    at = text.find("{}", at);
    if (waits && !known(number) && is_top_level(tracer_.value_of(number))) {
      left.push_back(number);
      at += 2;
    } else {
      text.replace(at, 2, known(number) ? concat(*known(number)) : "?");
    }
  }
  if (known(holds)) fail<CompileError>(text);
  if (!waits)
    fail<CompileError>(
        "the sizes of a reshape, a tiling or a swizzle are checked before the grid runs, so they cannot ",
        "depend on its index, on a loop or on memory; give the slices under it sizes that do not");
  tracer_.outside_grids([&] { lang::require(holds, text, left); });
}

bool ViewSizes::is_top_level(Value value) const {
  const ir::Block& top = tracer_.program().body;
  return std::ranges::count(top.arguments, value) > 0 ||
         std::ranges::any_of(top.ops, [&](const ir::Op& op) { return std::ranges::count(op.results, value) > 0; });
}

Value ViewSizes::settle(Value value) {
  if (const auto found = settled_.find(value); found != settled_.end()) return found->second;
  const ir::Op* op = tracer_.definition(value);
  Value result = value;
  if (op != nullptr && op->kind == OpKind::Size) {
    result = settle_size(op->operands[0], op->attributes.axis);
  } else if (op != nullptr && ir::is_elementwise(op->kind)) {
    ir::Op copy = *op;
    for (Value& operand : copy.operands) operand = settle(operand);
    result = settle_op(std::move(copy));
  }
  settled_[result] = result;
  return settled_[value] = result;
}

Value ViewSizes::settle_size(Value array, int axis) {
  if (const int64_t size = tracer_.program().type(array).shape[axis]; size != ir::kDynamic)
    return tracer_.value_of(tracer_.integer(size, DType::I32));
  const ir::Op* view = tracer_.definition(array);
  if (view == nullptr || !ir::is_view(view->kind)) return settle_op({OpKind::Size, {array}, {}, {.axis = axis}, {}});
  const ir::ViewAxis from = ir::view_axes(tracer_.program(), *view)[axis];
  if (!from.size) return settle_size(view->operands[0], from.source_axis);
  return settle(tracer_.value_of(cast(clamp(tracer_.expr_of(from.size), 0, kMaxAxisSize), DType::I32)));
}

// The op's operands are settled. It is a Size, which need not have a result yet, or an elementwise op.
Value ViewSizes::settle_op(ir::Op op) {
  const DType dtype = op.kind == OpKind::Size ? DType::I32 : tracer_.program().type(op.result()).dtype;
  std::vector<int> key{static_cast<int>(op.kind), static_cast<int>(dtype), op.attributes.axis};
  for (const Value operand : op.operands) key.push_back(operand.id);
  const auto [found, is_new] = computed_.try_emplace(key);
  Value& result = found->second;
  if (!is_new) return result;
  if (!std::ranges::all_of(op.operands, [&](Value operand) { return is_top_level(operand); })) {
    if (op.kind == OpKind::Size) fail<CompileError>("an array is used outside the block that defines it");
    return result = op.result();
  }
  tracer_.outside_grids([&] {
    if (op.kind == OpKind::Size) {
      result = tracer_.emit(op.kind, op.operands, ir::Type::scalar(dtype), op.attributes);
      return;
    }
    std::vector<Expr> operands;
    for (const Value operand : op.operands) operands.push_back(tracer_.expr_of(operand));
    result = tracer_.value_of(tracer_.elementwise(op.kind, operands, dtype));
  });
  return result;
}

}  // namespace zellige::lang
