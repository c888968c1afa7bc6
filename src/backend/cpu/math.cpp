// The polynomials are minimax fits on the stated intervals, highest power first.
#include <cmath>
#include <initializer_list>
#include <numbers>

#include "backend/cpu/elementwise.h"

namespace zellige::cpu {
namespace {

constexpr int kMantissaBits = 23;
constexpr int kExponentBias = 127;

Expr polynomial(Expr x, std::initializer_list<double> coefficients) {
  Expr sum;
  for (const double coefficient : coefficients) {
    sum = sum ? x.builder->multiply_add(sum, x, x.like(coefficient)) : x.like(coefficient);
  }
  return sum;
}

Expr with_sign_of(Expr magnitude, Expr sign) {
  return sign.builder->intrinsic("llvm.copysign", {sign.type()}, {magnitude, sign});
}

// 2^x on [0, 1], within 8.3e-8.
Expr exp2_of_fraction(Expr x) {
  return polynomial(x, {0.00186712958, 0.00901703164, 0.0557999127, 0.240164444, 0.693151295, 1});
}

Expr exp2_by_scalef(Expr x) {
  Builder& builder = *x.builder;
  const Expr zero = x.like(0), every_lane = builder.constant(builder.int_type(16), -1);
  const Expr round_down = builder.constant(builder.int_type(32), 9), usual_rounding = round_down.like(4);
  const Expr fraction =
      builder.intrinsic("llvm.x86.avx512.mask.reduce.ps.512", {}, {x, round_down, zero, every_lane, usual_rounding});
  const Expr result = builder.intrinsic("llvm.x86.avx512.mask.scalef.ps.512", {},
                                        {exp2_of_fraction(fraction), x, zero, every_lane, usual_rounding});
  // Each subnormal would cost over a hundred cycles, here and wherever it is used.
  return select(builder.compare(LLVMIntSGE, LLVMRealUGE, x, x.like(1 - kExponentBias)), result, zero);
}

}  // namespace

Expr emit_abs(Expr x) {
  return x.is_float() ? x.builder->intrinsic("llvm.fabs", {x.type()}, {x}) : select(x < 0, -x, x);
}

Expr emit_floor(const Target& target, Expr x) {
  if (target.has_floor) return x.builder->intrinsic("llvm.floor", {x.type()}, {x});
  const double first_without_fraction = LLVMGetTypeKind(x.element_type()) == LLVMFloatTypeKind ? 0x1p23 : 0x1p52;
  const Expr magnitude = emit_abs(x);
  const Expr nearest = with_sign_of(magnitude + first_without_fraction - first_without_fraction, x);
  return select(magnitude < first_without_fraction, select(nearest > x, nearest - 1, nearest), x);
}

Expr emit_exp2(const Target& target, Expr x) {
  if (target.has_scalef && x.lanes() == target.lanes) return exp2_by_scalef(x);
  Builder& builder = *x.builder;
  // The two ends become the exponent fields of zero and infinity.
  x = at_most(at_least(x, -kExponentBias), kExponentBias + 1);
  const Expr whole = emit_floor(target, x);
  // The addition leaves the biased exponent in the lowest bits.
  const Expr scale = builder.bit_cast(whole + (0x1p23 + kExponentBias), DType::I32) << kMantissaBits;
  return exp2_of_fraction(x - whole) * builder.bit_cast(scale, DType::F32);
}

Expr emit_log2(Expr x) {
  Builder& builder = *x.builder;
  const Expr subnormal = x < 0x1p-126;
  const Expr bits = builder.bit_cast(select(subnormal, x * 0x1p23, x), DType::I32);
  // x = 2^exponent * mantissa, with the mantissa between sqrt(1/2) and sqrt(2).
  const Expr exponent = (bits - std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2)) >> kMantissaBits;
  const Expr mantissa = builder.bit_cast(bits - (exponent << kMantissaBits), DType::F32);
  const Expr whole = builder.cast(LLVMSIToFP, select(subnormal, exponent - kMantissaBits, exponent), x.element_type());
  // log2(m) = 2 atanh(s) / ln(2), with |s| below 0.1716.
  const Expr s = (mantissa - 1) / (mantissa + 1);
  const Expr result =
      builder.multiply_add(polynomial(s * s, {0.431742281, 0.576714158, 0.961798847, 2.88539004}), s, whole);
  const Expr special = select(equal(x, 0), x.like(-HUGE_VAL), select(x < 0, x.like(double{NAN}), x));
  return select((x > 0) & (x < HUGE_VAL), result, special);
}

Expr emit_tanh(const Target& target, Expr x) {
  const Expr magnitude = emit_abs(x), square = x * x;
  const Expr correction = polynomial(square, {-0.00571704702, 0.020650588, -0.0537435003, 0.133314908, -0.333332837});
  const Expr small = x.builder->multiply_add(correction * square, magnitude, magnitude);
  const Expr large =
      x.like(1) - x.like(2) / (emit_exp2(target, at_most(magnitude, 10) * (2 * std::numbers::log2e)) + 1);
  return with_sign_of(select(magnitude < 0.625, small, large), x);
}

Expr emit_erf(const Target& target, Expr x) {
  const Expr magnitude = emit_abs(x);
  const Expr correction = polynomial(
      x * x, {7.85386073e-05, -0.000801019371, 0.00518832775, -0.026853811, 0.112835854, -0.37612626, 0.128379166});
  const Expr small = x.builder->multiply_add(correction, magnitude, magnitude);
  // log2(1 - erf(x)) on [1, 4]; from there on erf rounds to 1.
  const Expr log_of_rest = polynomial(
      at_most(magnitude, 4),
      {0.000267726515, -0.00424095523, 0.0314584188, -0.148651481, -0.920765042, -1.62597501, -0.000510312617});
  return with_sign_of(select(magnitude < 1, small, x.like(1) - emit_exp2(target, log_of_rest)), x);
}

}  // namespace zellige::cpu
