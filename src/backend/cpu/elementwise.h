// The elementwise ops of the IR, on scalars and vectors alike. None calls a library, and none can trap.
#pragma once

#include "backend/cpu/builder.h"
#include "backend/cpu/target.h"
#include "ir/ir.h"

namespace zellige::cpu {

// `from` is the dtype of the last operand and `to` that of the result. Scalars and vectors may mix.
Expr emit_elementwise(const Target& target, ir::OpKind kind, DType from, DType to, const Exprs& operands);

// In convert.cpp.
Expr load_widened(const Target& target, Expr address, DType dtype, int lanes);  // to float32
Expr emit_cast(const Target& target, Expr value, DType from, DType to);

// In math.cpp. The last four take float32.
Expr emit_abs(Expr x);
Expr emit_floor(const Target& target, Expr x);
Expr emit_exp2(const Target& target, Expr x);
Expr emit_log2(Expr x);
Expr emit_tanh(const Target& target, Expr x);
Expr emit_erf(const Target& target, Expr x);

}  // namespace zellige::cpu
