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

// float16 and the 8-bit floats. All below `overflow` is finite, and what is too large becomes `overflow`.
struct SmallFloat {
  int sign_bit, fraction_bits, bias;
  int overflow, nan;  // as bits; the first is infinity unless they are equal
};

constexpr SmallFloat small_float(DType dtype) {
  if (dtype == DType::F8E4M3) return {7, 3, 7, 0x7F, 0x7F};
  return dtype == DType::F8E5M2 ? SmallFloat{7, 2, 15, 0x7C, 0x7E} : SmallFloat{15, 10, 15, 0x7C00, 0x7E00};
}

// The limits of an integer dtype, or of bool.
int64_t lowest(DType dtype);
int64_t highest(DType dtype);

}  // namespace zellige::ir
