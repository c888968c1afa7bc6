#pragma once

#include <algorithm>
#include <vector>

#include "language/tracer.h"
#include "support/check.h"

namespace zellige::lang {

// A function, with the means to find what its gathers read.
struct FunctionReads {
  explicit FunctionReads(const Function& function)
      : data(Tracer::data_of(function)), program(data.program), definitions(ir::definitions(program)) {}

  // How many indices an op gives a table, after its first operand. A list is read whole.
  static int count_indices(const ir::Op& op) {
    const int operands = static_cast<int>(op.operands.size());
    return op.kind == ir::OpKind::Gather ? operands - 1 : op.kind == ir::OpKind::Listed ? operands - 4 : 0;
  }

  // Of an op that reads a table or its size.
  const ArrayView& table_of(const ir::Op& op) const {
    const std::vector<ir::Value>& arguments = program.body.arguments;
    return std::get<ArrayView>(
        data.captures[std::ranges::find(arguments, op.operands[0]) - arguments.begin() - data.parameters]);
  }

  // As the user wrote it: Table::at turns each index x into select(x < 0, x + size, x).
  ir::Value index_of(const ir::Op& gather, int axis) const {
    const ir::Op* wrap = definitions[gather.operands[1 + axis].id];
    ZL_ASSERT(wrap != nullptr && wrap->kind == ir::OpKind::Select);
    return wrap->operands[2];
  }

  const Tracer::FunctionData& data;
  const ir::Program& program;
  std::vector<const ir::Op*> definitions;
};

}  // namespace zellige::lang
