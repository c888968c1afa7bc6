// The meaning of each elementwise op on one element. The interpreter, constant folding and the runtime share it.
#pragma once

#include <span>

#include "ir/ir.h"

namespace zellige::ir {

// `from` is the dtype of the last operand and `to` that of the result.
Scalar evaluate(OpKind kind, DType from, DType to, std::span<const Scalar> operands);
Scalar convert(Scalar value, DType from, DType to);

Scalar read_element(const void* address, DType dtype);
void write_element(void* address, DType dtype, Scalar value);

// The limits of an integer dtype, or of bool.
int64_t lowest(DType dtype);
int64_t highest(DType dtype);

}  // namespace zellige::ir
