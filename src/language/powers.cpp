#include <cmath>
#include <optional>

#include "ir/evaluate.h"
#include "language/arithmetic.h"
#include "language/extended.h"
#include "language/ranks.h"
#include "language/slopes.h"
#include "language/tracer.h"
#include "support/check.h"

namespace zellige::lang {
namespace {

using enum DType;

std::optional<double> plain_number(const Expr& x) {
  if (!Tracer::is_number(x)) return {};
  const ir::Scalar number = Tracer::number_of(x);
  return is_float(x.dtype()) ? number.as_float() : static_cast<double>(number.as_int());
}

Expr multiply_out(const Expr& base, int64_t exponent) {
  if (exponent == 1) return base;
  if (exponent == 0) {
    const Expr one = constant(1, base.dtype());
    return base.is_scalar() ? one : TileShape::of(base).given_to(broadcast_to(one, base.sides()));
  }
  const Expr even = multiply_out(base * base, exponent / 2);
  return exponent % 2 == 0 ? even : even * base;
}

// A float64, exact while that can be.
Expr power_of_integers(const Expr& base, const Expr& exponent) {
  const Expr size = abs(coerce(exponent, I64));
  const Expr bits = minimum(size, constant(2046, I64) + (size & 1));  // float64 has overflowed before
  Expr square = coerce(base, F64), result = constant(1, F64);
  for (int bit = 0; bit < 11; ++bit, square = square * square) result = where(bits >> bit & 1, result * square, result);
  return where(exponent < constant(0, I64), constant(1, F64) / result, result);
}

// How x^y is found for x >= 0. It may give anything where y * log(x) is NaN.
using Magnitude = Expr (*)(const Expr& x, const Expr& y);

Expr quick_magnitude(const Expr& x, const Expr& y) { return exp2(y * log2(x)); }

// C's pow, with all its special cases.
Expr signed_power(const Expr& x, const Expr& y, Magnitude magnitude) {
  const auto number = [&](double value) { return constant(value, x.dtype()); };
  const Expr is_one = (y == number(0)) | ((abs(x) == number(1)) & (isinf(y) | (x > number(0))));
  const Expr size = where(is_one, number(1), magnitude(abs(x), y));
  const Expr is_whole = floor(y) == y, is_odd = is_whole & (floor(y * number(0.5)) * number(2) != y);
  const Expr has_sign = (x < number(0)) | (number(1) / x < number(0));
  return where((x < number(0)) & isfinite(x) & ~is_whole, number(NAN), where(has_sign & is_odd, -size, size));
}

Expr power_of_floats(const Expr& x, const Expr& y, Magnitude magnitude) {
  const Expr value = signed_power(x, y, magnitude), zero = constant(0, x.dtype()), one = constant(1, x.dtype());
  if (!Tracer::current().is_function()) return value;
  const Expr by_base = where(y == zero, zero, y * signed_power(x, y - one, quick_magnitude));
  const Expr by_exponent = value * log(where(x == zero, one, x));
  return with_slope_of(value, x * stop_gradient(by_base) + y * stop_gradient(by_exponent));
}

Expr square_root(const Expr& x) {
  const Expr infinity = constant(INFINITY, x.dtype()), is_lowest = x == -infinity;
  return sqrt(where(is_lowest, infinity, x));
}

}  // namespace

Expr pow(const Expr& base, const Expr& exponent) {
  const DType dtype = common_dtype({base, exponent}), wide = dtype == F64 ? F64 : F32;
  const std::optional<double> number = plain_number(exponent);
  if (number && *number >= 0 && *number <= 64 && *number == std::floor(*number))
    return multiply_out(cast(base, dtype), static_cast<int>(*number));
  if (number == 0.5) return square_root(coerce(base, wide));
  if (number == -0.5) return constant(1, wide) / abs(square_root(coerce(base, wide)));  // as in attention's scale
  if (!is_float(dtype)) return power_of_integers(base, exponent);
  const Expr x = coerce(base, wide), y = coerce(exponent, wide);
  return power_of_floats(x, y, dtype == F64 ? extended::pow : quick_magnitude);
}

Expr nearest::pow(const Expr& base, const Expr& exponent) {
  const std::optional<double> number = plain_number(exponent);
  const DType wide = common_dtype({base, exponent}) == F64 ? F64 : F32;
  const Expr x = coerce(base, wide);
  if (number == 0.5 || number == 0 || number == 1 || number == 2) return lang::pow(x, exponent);  // one rounding
  const Expr y = coerce(exponent, wide);
  return power_of_floats(x, y, extended::pow);
}

Expr integer_pow(const Expr& base, const Expr& exponent) {
  const DType dtype = common_dtype({base, exponent});
  if (!is_integer(dtype)) fail<CompileError>("integer_pow takes integers, not ", name_of(dtype));
  if (const std::optional<double> number = plain_number(exponent); number && *number >= 0)
    return multiply_out(cast(base, dtype), Tracer::number_of(exponent).as_int());
  const Expr x = cast(base, dtype), y = coerce(exponent, dtype), zero = constant(0, dtype), one = constant(1, dtype);
  if (plain_number(base) == 2) return one << y;
  Expr square = x, result = one;
  for (int bit = 0; bit < 8 * bytes_of(dtype) - (ir::lowest(dtype) < 0); ++bit, square = square * square)
    result = where(y >> bit & 1, result * square, result);
  return where((y < zero) & (abs(x) != one), zero, result);
}

}  // namespace zellige::lang
