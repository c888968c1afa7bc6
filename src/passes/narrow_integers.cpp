// Each op that can be is computed in int32 between casts. `simplify` then cancels the casts that meet.
#include <algorithm>

#include "passes/passes.h"
#include "passes/ranges.h"
#include "passes/rewriter.h"

namespace zellige::passes {
namespace {

using ir::Op;
using ir::Value;
using enum ir::OpKind;

class Narrower : public Rewriter {
 public:
  explicit Narrower(const ir::Program& source) : Rewriter(source), ranges_(value_ranges(source)) {}

 private:
  bool is_wide(Value old) const { return source_.type(old).dtype == DType::I64; }
  bool can_narrow(Value old) const { return is_wide(old) && ranges_[old.id].within(INT32_MIN, INT32_MAX); }
  Value cast(Value value, DType dtype) { return emit(Cast, {value}, result_.type(value).with_dtype(dtype)); }

  std::vector<Value> rewrite(const Op& op, std::vector<Value> operands) override {
    if (op.kind == For && can_narrow(op.operands[0]) && can_narrow(op.operands[1]))
      return narrow_loop(op, std::move(operands));
    if (ir::reads_memory(op.kind) || ir::writes_memory(op.kind)) {
      const bool whole_tile = op.kind == Load || op.kind == Store || op.kind == AtomicAdd;
      const int indices = op.kind == LoadPages ? static_cast<int>(operands.size()) - 1
                                               : source_.type(op.operands[0]).rank() + (whole_tile ? 2 : 0);
      for (int i = 1; i <= indices; ++i)
        if (!source_.type(op.operands[i]).is_array() && can_narrow(op.operands[i]))
          operands[i] = cast(operands[i], DType::I32);
    }
    if (!can_narrow(op)) return copy(op, std::move(operands));

    for (size_t i = 0; i < operands.size(); ++i)
      if (is_wide(op.operands[i])) operands[i] = cast(operands[i], DType::I32);
    const ir::Type& type = source_.type(op.result());
    if (!is_wide(op.result())) return {emit(op.kind, std::move(operands), type, op.attributes)};
    return {cast(emit(op.kind, std::move(operands), type.with_dtype(DType::I32), op.attributes), DType::I64)};
  }

  bool can_narrow(const Op& op) const {
    const bool converts = op.kind == Cast || op.kind == Bitcast;
    const bool computes =
        (ir::is_elementwise(op.kind) && !converts) || op.kind == Reduce || op.kind == Transpose || op.kind == Shuffle;
    const auto fits = [&](Value old) { return !is_wide(old) || can_narrow(old); };
    return computes && is_wide(op.operands.back()) && fits(op.result()) && std::ranges::all_of(op.operands, fits);
  }

  std::vector<Value> narrow_loop(const Op& op, std::vector<Value> operands) {
    for (const int bound : {0, 1}) operands[bound] = cast(operands[bound], DType::I32);
    ir::Block body = rewrite_block(op.blocks[0], fresh_values(op.blocks[0].arguments));
    const Value wide_counter = body.arguments[0];
    body.arguments[0] = result_.new_value(ir::Type::scalar(DType::I32));
    body.ops.insert(body.ops.begin(), Op{Cast, {body.arguments[0]}, {wide_counter}, {}, {}});
    std::vector<Value> results = fresh_values(op.results);
    append({For, std::move(operands), results, {}, {std::move(body)}});
    return results;
  }

  std::vector<Range> ranges_;
};

}  // namespace

ir::Program narrow_integers(const ir::Program& program) { return Narrower(program).run(); }

}  // namespace zellige::passes
