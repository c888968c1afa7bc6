#pragma once

#include "ir/ir.h"

namespace zellige::ir {

// Throws CompileError unless the program keeps every rule of ir.h.
void verify(const Program& program);

// The rules that concern one op's types and attributes alone.
void verify_op(const Program& program, const Op& op);

// The shape that `operands` broadcast to, with the given dtype. Throws CompileError if they do not.
Type broadcast_type(const Program& program, std::span<const Value> operands, DType dtype);

// The result type of an elementwise op other than Cast.
Type elementwise_type(const Program& program, OpKind kind, std::span<const Value> operands);

// The result type of Alloc: all sizes dynamic, and the last axis of unit stride.
Type allocation_type(DType dtype, int rank);

// The result type of Scratch. Throws CompileError unless it has 1 to kMaxTileElements elements.
Type scratch_type(DType dtype, const std::vector<int64_t>& shape);

}  // namespace zellige::ir
