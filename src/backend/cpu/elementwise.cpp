#include "backend/cpu/elementwise.h"

#include <algorithm>
#include <bit>

#include "support/check.h"

namespace zellige::cpu {
namespace {

using ir::OpKind;

// The upper half of the unsigned product of int64 lanes, from the 32-bit multiplications that vector units have.
Expr high_product(Expr a, uint64_t b) {
  const auto low = [](Expr x) { return x & int64_t{UINT32_MAX}; };
  const auto high = [](Expr x) { return x.builder->binary(LLVMLShr, x, x.like(32)); };
  const int64_t b_low = b & UINT32_MAX, b_high = b >> 32;
  const Expr first = high(a) * b_low + high(low(a) * b_low), second = low(a) * b_high + low(first);
  return high(a) * b_high + high(first) + high(second);
}

// For a magnitude that is no power of two. The reciprocal is rounded up, by too little to show in 63 bits.
Expr quotient_by_reciprocal(Expr a, uint64_t magnitude, bool negative) {
  const int shift = std::bit_width(magnitude) - 1;
  uint64_t reciprocal = 0, rest = uint64_t{1} << shift;  // long division of 2^(64 + shift)
  for (int bit = 0; bit < 64; ++bit) {
    rest *= 2;
    reciprocal = 2 * reciprocal + (rest >= magnitude);
    rest %= magnitude;
  }
  const Expr size = a.builder->binary(LLVMLShr, high_product(emit_abs(a), reciprocal + 1), a.like(shift));
  return select(negative ? a >= 0 : a < 0, -size, size);
}

Expr truncated_quotient(Expr a, Expr b, DType dtype) {
  Builder& builder = *a.builder;
  if (a.lanes() == 1 && b.lanes() == 1) return a / b;
  // LLVM keeps only two cases in vectors: a power of two, and an int32 constant.
  if (dtype == DType::I64 && LLVMIsAConstantInt(b.ref) && b.lanes() == 1) {
    const int64_t divisor = LLVMConstIntGetSExtValue(b.ref);
    const uint64_t magnitude = divisor < 0 ? -static_cast<uint64_t>(divisor) : divisor;
    if (!std::has_single_bit(magnitude)) return quotient_by_reciprocal(a, magnitude, divisor < 0);
  }
  if (dtype == DType::I64 || LLVMIsConstant(b.ref)) return a / b;
  // float64 holds the quotient of two int32 values closely enough to truncate it.
  LLVMTypeRef wide = builder.type_of(DType::F64);
  const Expr quotient = builder.cast(LLVMSIToFP, a, wide) / builder.cast(LLVMSIToFP, b, wide);
  return builder.cast(LLVMFPToSI, quotient, a.element_type());
}

Expr divide(OpKind kind, Expr a, Expr b, DType dtype) {
  const Expr would_trap = below(b + 1, 2);  // b is 0 or -1
  const Expr divisor = select(would_trap, b.like(1), b);
  Expr quotient = truncated_quotient(a, divisor, dtype);
  Expr remainder = a - quotient * divisor;
  if (kind == OpKind::FloorDiv || kind == OpKind::Mod) {
    const Expr rounded_up = unequal(remainder, 0) & ((remainder ^ divisor) < 0);
    if (kind == OpKind::Mod) return select(rounded_up, remainder + divisor, remainder);
    quotient = select(rounded_up, quotient - 1, quotient);
  }
  if (kind == OpKind::Rem) return remainder;
  return select(would_trap, a * b, quotient);
}

Expr shift(const Target& target, OpKind kind, Expr a, Expr amount, DType dtype) {
  // x86's shifts of vectors treat an amount out of range as the IR does.
  const int lanes = std::max(a.lanes(), amount.lanes());
  if (dtype == DType::I32 && lanes == target.lanes && has_x86_vectors(target) && !amount.is_constant()) {
    const std::string name = concat("llvm.x86.", lanes == 16 ? "avx512." : "avx2.",
                                    kind == OpKind::Shr ? "psrav" : "psllv", lanes == 16 ? ".d.512" : ".d.256");
    return a.builder->intrinsic(name, {}, {a.builder->splat(a, lanes), a.builder->splat(amount, lanes)});
  }
  const int bits = 8 * bytes_of(dtype);
  const Expr in_range = below(amount, bits);
  if (kind == OpKind::Shr) return a >> select(in_range, amount, bits - 1);
  return select(in_range, a << (amount & (bits - 1)), 0);
}

// `result` already is NaN wherever the first operand is.
Expr spread_nan(Expr result, Expr second) {
  return second.is_float() ? select(is_nan(second), second, result) : result;
}

}  // namespace

Expr emit_elementwise(const Target& target, OpKind kind, DType from, DType to, const Exprs& operands) {
  const Expr a = operands.front(), b = operands.size() > 1 ? operands[1] : Expr{};
  Builder& builder = *a.builder;
  // clang-format off
  switch (kind) {
    using enum OpKind;
    case Cast: return emit_cast(target, a, from, to);
    case Bitcast: return builder.bit_cast(a, to);
    case Neg: return -a;
    case Abs: return emit_abs(a);
    case Not: return ~a;
    case Floor: return emit_floor(target, a);
    case Sqrt: return builder.intrinsic("llvm.sqrt", {a.type()}, {a});
    case Exp2: return emit_exp2(target, a);
    case Log2: return emit_log2(a);
    case Tanh: return emit_tanh(target, a);
    case Erf: return emit_erf(target, a);
    case Add: return a + b;
    case Sub: return a - b;
    case Mul: return a * b;
    case Div: return a / b;
    case FloorDiv: case Mod: case TruncDiv: case Rem: return divide(kind, a, b, from);
    case Min: return spread_nan(at_most(a, b), b);
    case Max: return spread_nan(at_least(a, b), b);
    case And: return a & b;
    case Or: return a | b;
    case Xor: return a ^ b;
    case Shl: case Shr: return shift(target, kind, a, b, from);
    case Eq: return equal(a, b);
    case Ne: return unequal(a, b);
    case Lt: return a < b;
    case Le: return a <= b;
    case Fma: return builder.multiply_add(a, b, operands[2]);
    case Select: return select(a, b, operands[2]);
    default: ZL_UNREACHABLE(name_of(kind), " is not elementwise");
  }
  // clang-format on
}

}  // namespace zellige::cpu
