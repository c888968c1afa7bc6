#include "passes/batch.h"

#include <map>

#include "ir/verify.h"
#include "ir/views.h"
#include "passes/rewriter.h"
#include "support/check.h"

namespace zellige::passes {
namespace {

using ir::Op;
using ir::Type;
using ir::Value;
using enum ir::OpKind;

class Batcher : public Rewriter {
 public:
  Batcher(const ir::Program& source, int levels) : Rewriter(source), all_levels_((1u << levels) - 1), sizes_(levels) {}

  ir::Program run(const std::vector<uint32_t>& mapped) {
    result_.name = source_.name;
    std::vector<Value> parameters = fresh_values(source_.body.arguments);
    for (size_t i = 0; i < parameters.size(); ++i) {
      Type& type = result_.types[parameters[i].id];
      ZL_ASSERT(type.writable ? mapped[i] == all_levels_ : mapped[i] == 0 || type.is_array());
      if (mapped[i] == 0) continue;
      type = Type::array(type.dtype, type.shape, type.writable);
      type.shape.insert(type.shape.begin(), ir::kDynamic);
      levels_of_[parameters[i]] = mapped[i];
    }
    for (Value& size : sizes_) size = parameters.emplace_back(result_.new_value(Type::scalar(DType::I32)));
    result_.body = rewrite_block(source_.body, std::move(parameters));
    return std::move(result_);
  }

 private:
  Value scalar(ir::OpKind kind, std::vector<Value> operands, DType dtype = DType::I32) {
    return emit(kind, std::move(operands), Type::scalar(dtype));
  }
  Value constant(int value) {
    return emit(Constant, {}, Type::scalar(DType::I32), {.value = ir::Scalar::from_int(value)});
  }

  // In int64, held just past what the runtime takes, so that it refuses a product that would have wrapped.
  Value times_all_sizes(Value count) {
    const Value limit = emit(Constant, {}, Type::scalar(DType::I64), {.value = ir::Scalar::from_int(int64_t{1} << 31)});
    Value product = scalar(Cast, {count}, DType::I64);
    for (const Value size : sizes_)
      product = scalar(Mul, {scalar(Min, {product, limit}, DType::I64), scalar(Cast, {size}, DType::I64)}, DType::I64);
    return product;
  }

  std::vector<Value> rewrite(const Op& op, std::vector<Value> operands) override {
    if (op.kind == Grid) return rewrite_grid(op, operands[0]);
    if (op.kind == Alloc) {
      operands.insert(operands.begin(), times_all_sizes(constant(1)));
      const Type type = ir::allocation_type(source_.type(op.result()).dtype, static_cast<int>(operands.size()));
      const Value array = emit(Alloc, std::move(operands), type);
      levels_of_[array] = all_levels_;
      return {array};
    }
    if (op.kind == LoadPages) return rewrite_pages(op, std::move(operands));
    if (operands.empty() || !levels_of_.contains(operands[0])) return copy(op, std::move(operands));
    if (ir::is_view(op.kind)) {
      const uint32_t levels = levels_of_[operands[0]];
      const ir::Attributes attributes = ir::with_leading_axes(op.kind, op.attributes, 1);
      const Type type = ir::view_type(op.kind, result_.type(operands[0]), attributes, ir::made_sizes(source_, op));
      const Value view = emit(op.kind, std::move(operands), type, attributes);
      levels_of_[view] = levels;
      return {view};
    }
    return shift(op, std::move(operands));
  }

  // For an op whose array has gained an axis.
  std::vector<Value> shift(Op op, std::vector<Value> operands) {
    if (op.kind == Size || op.kind == LoadPages) ++op.attributes.axis;
    if (op.kind != Size) operands.insert(operands.begin() + 1, places_.at(levels_of_[operands[0]]));
    for (int* axis : {&op.attributes.row_axis, &op.attributes.col_axis}) *axis += *axis != ir::kNoAxis;
    return copy(op, std::move(operands));
  }

  std::vector<Value> rewrite_pages(Op op, std::vector<Value> operands) {
    const auto table = operands.end() - op.attributes.span - 1;
    if (levels_of_.contains(*table)) {
      operands.insert(table + 1, places_.at(levels_of_[*table]));
      ++op.attributes.span;
    }
    return levels_of_.contains(operands[0]) ? shift(op, std::move(operands)) : copy(op, std::move(operands));
  }

  std::vector<Value> rewrite_grid(const Op& op, Value count) {
    const Value total = times_all_sizes(count), each = scalar(Cast, {count});
    ir::Block body{{result_.new_value(Type::scalar(DType::I32))}, {}, {}};
    open_.push_back(&body);
    const Value divisor = scalar(Max, {each, constant(1)});
    replace(op.blocks[0].arguments[0], scalar(Rem, {body.arguments[0], divisor}));
    Value rest = scalar(TruncDiv, {body.arguments[0], divisor});
    std::vector<Value> counters(sizes_.size());
    for (size_t level = sizes_.size(); level-- > 0;) {
      counters[level] = level == 0 ? rest : scalar(Rem, {rest, sizes_[level]});
      rest = scalar(TruncDiv, {rest, sizes_[level]});
    }
    places_.clear();
    for (const auto& [array, levels] : levels_of_) {
      if (places_.contains(levels)) continue;
      Value place = constant(0);
      for (size_t level = 0; level < sizes_.size(); ++level)
        if ((levels >> level & 1) != 0) place = scalar(Add, {scalar(Mul, {place, sizes_[level]}), counters[level]});
      places_[levels] = place;
    }
    inline_block(op.blocks[0]);
    open_.pop_back();
    append({Grid, {total}, {}, op.attributes, {std::move(body)}});
    return {};
  }

  uint32_t all_levels_;
  std::vector<Value> sizes_;
  std::map<Value, uint32_t> levels_of_;  // of the new program's arrays that gained an axis
  std::map<uint32_t, Value> places_;     // along that axis, in the current grid
};

}  // namespace

ir::Program batch(const ir::Program& program, int levels, const std::vector<uint32_t>& mapped) {
  ZL_ASSERT(levels >= 1 && levels <= kMaxBatchLevels && mapped.size() == program.body.arguments.size());
  return Batcher(program, levels).run(mapped);
}

}  // namespace zellige::passes
