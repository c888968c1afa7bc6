#include <algorithm>
#include <cmath>

#include "backend/cpu/elementwise.h"
#include "ir/evaluate.h"

namespace zellige::cpu {
namespace {

using enum DType;

constexpr int kFloat32Infinity = 0x7f800000;
constexpr int kFloat16Infinity = 0x7c00;
constexpr int kExtraMantissaBits = 13;        // of float32 over float16
constexpr int kExtraBias = (127 - 15) << 23;  // likewise, in float32's exponent field

bool is_signed(DType dtype) { return ir::lowest(dtype) < 0; }

Expr widen_float16(const Target& target, Expr value) {
  Builder& builder = *value.builder;
  if (target.has_float16) {
    return builder.cast(LLVMFPExt, builder.cast(LLVMBitCast, value, builder.half_type()), builder.type_of(F32));
  }
  const Expr bits = builder.resize(value, I32, false), magnitude = bits & 0x7fff;
  const Expr shifted = magnitude << kExtraMantissaBits;
  const Expr normal = select(magnitude < kFloat16Infinity, shifted + kExtraBias, shifted | kFloat32Infinity);
  const Expr subnormal = builder.bit_cast(builder.cast(LLVMSIToFP, magnitude, builder.type_of(F32)) * 0x1p-24, I32);
  return builder.bit_cast(select(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16), F32);
}

// Both go by way of float16, of which e5m2 is the upper byte.
Expr widen_float8(const Target& target, Expr value, DType from) {
  const Expr bits = value.builder->resize(value, I16, true);
  if (from == F8E5M2) return widen_float16(target, bits << 8);
  // These bits are 256 times too small. Only those of a NaN carry into the top of the exponent.
  const Expr moved = (bits << 7) & ~0x4000;
  return widen_float16(target, moved | ((moved + 0x80) & 0x4000)) * 256.0;
}

// Drops the lowest `count` bits, rounding to nearest even.
Expr round_off(Expr bits, int count) { return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count; }

Expr narrow_to_small_float(const Target& target, Expr value, DType to) {
  Builder& builder = *value.builder;
  if (to == F16 && target.has_float16)
    return builder.bit_cast(builder.cast(LLVMFPTrunc, value, builder.half_type()), F16);
  const ir::SmallFloat format = ir::small_float(to);
  const int dropped = 23 - format.fraction_bits;
  const Expr magnitude = emit_abs(value);
  const Expr normal = round_off(builder.bit_cast(magnitude, I32) - ((127 - format.bias) << 23), dropped);
  // The last place of `step` is worth as much as that of a subnormal, so the addition does the rounding.
  const float smallest_normal = std::ldexp(1.0F, 1 - format.bias), step = std::ldexp(smallest_normal, dropped);
  const Expr subnormal = builder.bit_cast(magnitude + double{step}, I32) - std::bit_cast<int32_t>(step);
  const Expr number = select(magnitude < double{smallest_normal}, subnormal, at_most(normal, format.overflow));
  const Expr sign = (builder.bit_cast(value, I32) >> (31 - format.sign_bit)) & (1 << format.sign_bit);
  return builder.resize(select(is_nan(value), number.like(format.nan), number) | sign, to);
}

Expr narrow_to_bfloat16(Expr value) {
  Builder& builder = *value.builder;
  const Expr bits = builder.bit_cast(value, I32);
  return builder.resize(select(is_nan(value), (bits >> 16) | 0x40, round_off(bits, 16)), BF16);
}

Expr float_to_integer(Expr value, DType to) {
  Builder& builder = *value.builder;
  const Expr too_large = value >= static_cast<double>(ir::highest(to)) + 1;
  const Expr safe = select(too_large | is_nan(value), value.like(0), at_least(value, ir::lowest(to)));
  const Expr whole =
      builder.resize(builder.cast(LLVMFPToSI, safe, builder.type_of(to == U32 || to == I64 ? I64 : I32)), to);
  return select(too_large, whole.like(ir::highest(to)), whole);
}

Expr integer_to_float(Expr value, DType from, DType to) {
  Builder& builder = *value.builder;
  if (bytes_of(from) < 4)
    return builder.cast(LLVMSIToFP, builder.resize(value, I32, is_signed(from)), builder.type_of(to));
  return builder.cast(is_signed(from) ? LLVMSIToFP : LLVMUIToFP, value, builder.type_of(to));
}

}  // namespace

Expr load_widened(const Target& target, Expr address, DType dtype, int lanes) {
  return emit_cast(target, address.builder->load(address, dtype, lanes), dtype, F32);
}

Expr emit_cast(const Target& target, Expr value, DType from, DType to) {
  Builder& builder = *value.builder;
  if (from == to) return value;
  if (is_float8(from)) return emit_cast(target, widen_float8(target, value, from), F32, to);
  if (from == F16) return emit_cast(target, widen_float16(target, value), F32, to);
  if (from == BF16) return emit_cast(target, builder.bit_cast(builder.resize(value, I32, false) << 16, F32), F32, to);
  if (to == Bool) return unequal(value, 0);
  if (is_float(to) && !ir::is_arithmetic(to)) {
    const Expr single = emit_cast(target, value, from, F32);
    return to == BF16 ? narrow_to_bfloat16(single) : narrow_to_small_float(target, single, to);
  }
  if (!is_float(from))
    return is_float(to) ? integer_to_float(value, from, to) : builder.resize(value, to, is_signed(from));
  if (!is_float(to)) return float_to_integer(value, to);
  return builder.cast(to == F64 ? LLVMFPExt : LLVMFPTrunc, value, builder.type_of(to));
}

}  // namespace zellige::cpu
