#include <algorithm>
#include <optional>

#include "language/function_reads.h"
#include "language/inliner.h"
#include "zellige/analysis.h"

namespace zellige::analysis {
namespace {

using namespace lang;

bool reads_table(const ir::Op& op) { return op.kind == ir::OpKind::Gather || op.kind == ir::OpKind::Listed; }

// Enough to see through the ways in which a negative index is counted from the end.
struct IndexFact {
  int parameter = -1;  // that the value equals
  std::optional<int64_t> number;
  bool is_false = false;
};

IndexFact fact_after(const ir::Op& op, const ir::Program& program, const std::vector<IndexFact>& facts) {
  const auto of = [&](int operand) { return facts[op.operands[operand].id]; };
  const DType dtype = program.type(op.result()).dtype;
  if (op.kind == ir::OpKind::Lt) return {.is_false = of(0).parameter >= 0 && of(1).number.value_or(1) <= 0};
  if (dtype != DType::I32 && dtype != DType::I64) return {};
  switch (op.kind) {
    case ir::OpKind::Constant:
      return {.number = op.attributes.value.as_int()};
    case ir::OpKind::Cast:
      return {.parameter = of(0).parameter, .number = of(0).number == 0 ? of(0).number : std::nullopt};
    case ir::OpKind::Min:
    case ir::OpKind::Max:
      if (!of(0).number || !of(1).number) return {};
      return {.number = op.kind == ir::OpKind::Min ? std::min(of(0).number, of(1).number)
                                                   : std::max(of(0).number, of(1).number)};
    case ir::OpKind::Select:
      return of(0).is_false ? of(2) : IndexFact();
    default:
      return {};
  }
}

}  // namespace

std::vector<int> direct_indices(const Function& function, int place) {
  const Tracer::FunctionData& data = Tracer::data_of(function);
  const ir::Block& body = data.program.body;
  std::vector<IndexFact> facts(data.program.types.size());
  for (int i = 0; i < body.arguments.size(); ++i) {
    IndexFact& fact = facts[body.arguments[i].id];
    if (i < data.parameters) {
      fact.parameter = data.program.type(body.arguments[i]).dtype == DType::I64 ? i : -1;
    } else if (const auto* number = std::get_if<int64_t>(&data.captures[i - data.parameters])) {
      fact.number = *number;
    }
  }
  std::vector<int> indices(std::get<ArrayView>(data.captures.at(place)).rank, -1);
  bool is_first = true;
  for (const ir::Op& op : body.ops) {
    facts[op.result().id] = fact_after(op, data.program, facts);
    if (!reads_table(op) || op.operands[0] != body.arguments[data.parameters + place]) continue;
    for (int axis = 0; axis < indices.size(); ++axis) {
      const int parameter = axis < FunctionReads::count_indices(op) ? facts[op.operands[axis + 1].id].parameter : -1;
      indices[axis] = is_first || indices[axis] == parameter ? parameter : -1;
    }
    is_first = false;
  }
  return indices;
}

Expr inline_over_parts(const Function& function, const std::vector<Array>& parts, const std::vector<Expr>& arguments,
                       const std::vector<Expr>& local) {
  Tracer& tracer = Tracer::current();
  const Tracer::FunctionData& data = Tracer::data_of(function);
  const ir::Block& body = data.program.body;
  const auto first_capture = body.arguments.begin() + data.parameters;
  std::vector<Captured> captures;
  for (int place = 0; place < data.captures.size(); ++place) {
    const ir::Type& type = data.program.type(first_capture[place]);
    captures.push_back(type.is_array() ? Captured(tracer.capture(parts.at(place)))
                                       : Captured(tracer.capture(data.captures[place], type.dtype)));
  }
  // Of the second, only the indices stay alive.
  Inliner whole(function, captures, arguments), part(function, captures, local);
  for (const ir::Op& op : body.ops) {
    part.run(op);
    if (!reads_table(op)) {
      whole.run(op);
      continue;
    }
    const size_t place = std::find(first_capture, body.arguments.end(), op.operands[0]) - first_capture;
    std::vector<Expr> operands = whole.operands_of(op);
    for (int axis = 0; axis < FunctionReads::count_indices(op); ++axis) {
      const bool is_cut = parts[place].shape[axis] != std::get<ArrayView>(data.captures[place]).shape[axis];
      if (is_cut) operands[axis] = part.expr(op.operands[axis + 1]);
    }
    whole.run(op, std::move(operands));
  }
  return whole.expr(body.yields[0]);
}

}  // namespace zellige::analysis
