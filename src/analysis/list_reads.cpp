#include "language/function_reads.h"
#include "language/inliner.h"
#include "language/lists.h"
#include "zellige/analysis.h"

namespace zellige::analysis {
namespace {

bool has_lists(const lang::Function& function) {
  return std::ranges::count(lang::Tracer::data_of(function).program.body.ops, ir::OpKind::Listed, &ir::Op::kind) > 0;
}

std::optional<int64_t> constant_of(const lang::FunctionReads& function, ir::Value value) {
  const ir::Op* source = function.definitions[value.id];
  if (source == nullptr || source->kind != ir::OpKind::Constant) return {};
  return source->attributes.value.as_int();
}

}  // namespace

lang::Function with_list_length(const lang::Function& function, int64_t length) {
  if (!has_lists(function)) return function;
  const lang::FunctionReads reads(function);
  const ir::Block& body = reads.program.body;
  std::vector<DType> parameters(reads.data.parameters);
  for (size_t i = 0; i < parameters.size(); ++i) parameters[i] = reads.program.type(body.arguments[i]).dtype;
  return lang::Function::trace(parameters, [&](const std::vector<lang::Expr>& arguments) {
    lang::Inliner values(function, lang::capture_all(function), arguments);
    for (const ir::Op& op : body.ops) {
      std::vector<lang::Expr> operands = values.operands_of(op);
      // A capture, so that a new length compiles nothing.
      if (op.kind == ir::OpKind::Listed && constant_of(reads, op.operands.back()) == lang::kNoLength)
        operands.back() = lang::Tracer::current().capture(length, DType::I64);
      values.run(op, std::move(operands));
    }
    return values.expr(body.yields[0]);
  });
}

std::vector<ListRead> list_reads(const lang::Function& function) {
  if (!has_lists(function)) return {};
  const lang::FunctionReads reads(function);
  std::vector<ListRead> found;
  for (const ir::Op& op : reads.program.body.ops) {
    if (op.kind == ir::OpKind::Listed)
      found.push_back(
          {reads.table_of(op), std::max<int64_t>(constant_of(reads, op.operands.end()[-2]).value_or(1), 1)});
  }
  return found;
}

}  // namespace zellige::analysis
