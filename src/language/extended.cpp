// Where float64 is too short for a step, a number is held as the sum of two (Dekker, 1971). That needs each op to round
// by itself, which the IR promises. It uses no fma, which a target may round twice.
#include "language/extended.h"

#include <cmath>
#include <numbers>

#include "language/tracer.h"
#include "zellige/algorithms.h"

namespace zellige::lang::extended {
namespace {

using enum DType;

Expr real(double number) { return constant(number, F64); }
Expr whole_number(int number) { return constant(number, I32); }
Expr nearest_whole(const Expr& x) { return floor(x + real(0.5)); }

struct Pair {
  Expr high, low;
  Expr rounded() const { return high + low; }
};

Pair ln2() { return {real(std::numbers::ln2), real(0x1.abc9e3b39803fp-56)}; }
Pair log2e() { return {real(std::numbers::log2e), real(0x1.777d0ffda0d24p-56)}; }
Pair two_pi() { return {real(2 * std::numbers::pi), real(0x1.1a62633145c07p-52)}; }

Pair exact_sum(const Expr& a, const Expr& b) {
  const Expr sum = a + b, from_b = sum - a;
  return {sum, (a - (sum - from_b)) + (b - from_b)};
}

Pair halves(const Expr& x) {
  const Expr shifted = x * real(0x1p27 + 1), high = shifted - (shifted - x);
  return {high, x - high};
}

// Of factors below 2^996.
Pair exact_product(const Expr& a, const Expr& b) {
  const Pair x = halves(a), y = halves(b);
  const Expr product = a * b;
  return {product, ((x.high * y.high - product) + x.high * y.low + x.low * y.high) + x.low * y.low};
}

Pair plus(const Pair& a, const Pair& b) {
  const Pair sum = exact_sum(a.high, b.high);
  return {sum.high, sum.low + (a.low + b.low)};
}

Pair times(const Pair& a, const Expr& b) {
  const Pair product = exact_product(a.high, b);
  return {product.high, product.low + a.low * b};
}

Pair times(const Pair& a, const Pair& b) {
  const Pair product = times(a, b.high);
  return {product.high, product.low + a.high * b.low};
}

Pair normalised(const Pair& x) { return exact_sum(x.high, x.low); }

// The sum of coefficient(n) * x^n, for n below `terms`.
Expr series(const Expr& x, int terms, double (*coefficient)(int)) {
  Expr total = constant(coefficient(terms - 1), x.dtype());
  for (int n = terms - 2; n >= 0; --n) total = total * x + constant(coefficient(n), x.dtype());
  return total;
}

double inverse_factorial(int n) {
  double factorial = 1;
  for (int factor = 2; factor <= n; ++factor) factorial *= factor;
  return 1 / factorial;
}

// 2^n, for an int32 that makes it a normal number.
Expr power_of_two(const Expr& n, DType dtype = F64) {
  if (dtype == F32) return bit_cast((n + whole_number(127)) << whole_number(23), F32);
  return bit_cast(cast(n + whole_number(1023), I64) << constant(52, I64), F64);
}

// x * 2^n, for n up to twice as far from zero. Only the last product can round.
Expr scaled(const Expr& x, const Expr& n) {
  const Expr half = n >> whole_number(1);
  return x * power_of_two(half, x.dtype()) * power_of_two(n - half, x.dtype());
}

// A number is 2^exponent * mantissa, with a mantissa from about 0.71 to 1.41.
struct Reduced {
  Expr exponent, mantissa;
};

Expr nearest_exponent(const Expr& x) { return cast(floor(lang::log2(cast(x, F32)) + single(0.5)), I32); }

// In float32 alone, since a score function may take it of each pair, and some GPUs are slow at float64.
Reduced reduced_single(const Expr& x) {
  const Expr exponent = nearest_exponent(x);
  return {cast(exponent, F32), scaled(x, -exponent)};
}

Reduced reduced(const Expr& x) {
  Expr rest = x, exponent = whole_number(0);
  for (const int step : {512, 256, 128, 64}) {  // into float32's range
    const Expr is_large = rest > real(std::ldexp(1.0, step)), is_small = rest < real(std::ldexp(1.0, -step));
    rest = rest * where(is_large, real(std::ldexp(1.0, -step)), where(is_small, real(std::ldexp(1.0, step)), real(1)));
    exponent = exponent + where(is_large, whole_number(step), where(is_small, whole_number(-step), whole_number(0)));
  }
  const Expr last = nearest_exponent(rest);
  return {cast(exponent + last, F64), rest * power_of_two(-last)};
}

// The logarithm of m is twice the inverse hyperbolic tangent of (m - 1) / (m + 1).
Pair single_log(const Expr& m) {
  const Expr above = m - single(1), z = above / (m + single(1)), square = z * z;
  return {above, z * (square * series(square, 4, [](int n) { return 2.0 / (2 * n + 3); }) - above)};
}

Expr short_log(const Expr& m) {
  const Expr z = (m - real(1)) / (m + real(1));
  return z * series(z * z, 8, [](int n) { return 2.0 / (2 * n + 1); });
}

Pair long_log(const Expr& m) {
  const Pair below = exact_sum(m, real(1));
  const Expr above = m - real(1), z = above / below.high, square = z * z;
  const Pair back = times(below, z);
  const Expr z_low = ((above - back.high) - back.low) / below.high;
  const Pair cubic = times(times(exact_product(z, z), z), Pair{real(2.0 / 3), real(0x1.5555555555555p-55)});
  const Expr tail = z * square * square * series(square, 11, [](int n) { return 2.0 / (2 * n + 5); });
  return normalised(plus({z + z, (z_low + z_low) * (real(1) + square) + tail}, cubic));
}

Pair long_log_of(const Reduced& x) { return normalised(plus(times(ln2(), x.exponent), long_log(x.mantissa))); }

// `logarithm` wherever x is positive and finite.
Expr with_log_corners(const Expr& x, const Expr& logarithm) {
  const Expr zero = constant(0, x.dtype()), infinity = constant(INFINITY, x.dtype());
  return where(x > zero, where(x < infinity, logarithm, x), where(x == zero, -infinity, constant(NAN, x.dtype())));
}

// Of a float64, as a float32.
Expr short_exp2(const Expr& given) {
  const Expr x = clamp(given, real(-200), real(200)), n = nearest_whole(x);
  return cast(series((x - n) * ln2().high, 12, inverse_factorial) * power_of_two(cast(n, I32)), F32);
}

// e^x is 2^n * (1 + excess).
struct Exponential {
  Expr n;
  Pair excess;
  Expr value() const { return scaled(plus({real(1), real(0)}, excess).rounded(), n); }
};

// Of n * ln 2 + r, where |r| is at most about half of ln 2.
Exponential exponential(const Expr& n, const Pair& r) {
  const Pair square = exact_product(r.high, r.high), half_square{square.high * real(0.5), square.low * real(0.5)};
  const Expr tail = square.high * r.high * series(r.high, 13, [](int n) { return inverse_factorial(n + 3); });
  return {cast(n, I32), normalised(plus({r.high, r.low * (real(1) + r.high + half_square.high) + tail}, half_square))};
}

Exponential exponential(const Pair& given) {
  const Expr high = clamp(given.high, real(-750), real(750)), n = nearest_whole(high * log2e().high);
  return exponential(n, normalised(plus({high, where(high == given.high, given.low, real(0))}, times(ln2(), -n))));
}

}  // namespace

Expr exp(const Expr& x) {
  return x.dtype() == F32 ? short_exp2(cast(x, F64) * log2e().high) : exponential({x, real(0)}).value();
}

Expr exp2(const Expr& x) {
  if (x.dtype() == F32) return short_exp2(cast(x, F64));
  const Expr bounded = clamp(x, real(-1080), real(1080)), n = nearest_whole(bounded);
  return exponential(n, times(ln2(), bounded - n)).value();
}

Expr log(const Expr& x) {
  if (x.dtype() == F64) return with_log_corners(x, long_log_of(reduced(x)).high);
  constexpr double kShortLn2 = 0x1.62e4p-1;  // whose product with any exponent is exact
  const Reduced parts = reduced_single(x);
  const Pair of_exponent{parts.exponent * single(kShortLn2), parts.exponent * single(std::numbers::ln2 - kShortLn2)};
  return with_log_corners(x, plus(of_exponent, single_log(parts.mantissa)).rounded());
}

Expr log2(const Expr& x) {
  if (x.dtype() == F32) {
    const Reduced parts = reduced_single(x);
    return with_log_corners(x, parts.exponent + single_log(parts.mantissa).rounded() * single(std::numbers::log2e));
  }
  const Reduced parts = reduced(x);
  return with_log_corners(x, plus({parts.exponent, real(0)}, times(long_log(parts.mantissa), log2e())).rounded());
}

Expr pow(const Expr& x, const Expr& y) {
  if (x.dtype() == F32) {
    const Reduced parts = reduced_single(x);
    const Expr logarithm = cast(parts.exponent, F64) + short_log(cast(parts.mantissa, F64)) * log2e().high;
    return short_exp2(cast(y, F64) * with_log_corners(cast(x, F64), logarithm));
  }
  const Pair logarithm = long_log_of(reduced(x));
  const Expr low = times(logarithm, clamp(y, real(-0x1p900), real(0x1p900))).low;
  return exponential({y * with_log_corners(x, logarithm.high), low}).value();
}

Expr expm1(const Expr& x) {
  const Exponential e = exponential({maximum(x, real(-50)), real(0)});
  const Expr power = power_of_two(e.n);
  const Pair sum = plus(exact_sum(power, real(-1)), {e.excess.high * power, e.excess.low * power});
  return where(x < real(50), sum.rounded(), e.value());
}

Expr log1p(const Expr& x) {
  const Pair sum = exact_sum(real(1), x), logarithm = long_log_of(reduced(sum.high));
  return with_log_corners(sum.high, logarithm.high + (logarithm.low + sum.low / sum.high));
}

Expr tanh(const Expr& x) {
  const Expr excess = extended::expm1(minimum(abs(x), real(22)) * real(2)), size = excess / (excess + real(2));
  return where(x < real(0), -size, size);
}

// 2 / sqrt(pi) * x * exp(-x^2) * (1 + 2x^2 / 3 * (1 + 2x^2 / 5 * (1 + ...))), which has no terms that cancel.
Expr erf(const Expr& x) {
  constexpr double kSaturated = 5.9;
  const Expr bounded = clamp(x, real(-kSaturated), real(kSaturated)), square = bounded * bounded;
  Expr total = real(1);
  for (int n = 100; n > 0; --n) total = real(1) + total * (square * real(2.0 / (2 * n + 1)));
  const Expr value = bounded * real(2 * std::numbers::inv_sqrtpi) * extended::exp(-square) * total;
  return where(abs(x) >= real(kSaturated), sign(x), clamp(value, real(-1), real(1)));
}

Expr shifted_sine(const Expr& x, int quarters) {
  const auto fraction = [](const Expr& y) { return y - round(y); };
  Pair turns{real(0), real(0)};
  for (const double part : kTurnsPerRadian) {
    const Pair product = exact_product(x, real(part));
    turns = plus(turns, exact_sum(fraction(product.high), fraction(product.low)));
  }
  const Expr quadrant = nearest_whole(turns.high * real(4)), side = cast(quadrant, I32) + whole_number(quarters);
  const Pair rest = normalised(times(exact_sum(turns.high - quadrant * real(0.25), turns.low), two_pi()));
  const Expr angle = where(abs(x) < real(0x1p-500), x, rest.high), square = -(angle * angle);
  const Expr odd_tail = angle * square * series(square, 9, [](int n) { return inverse_factorial(2 * n + 3); });
  const Expr even_tail = square * series(square, 9, [](int n) { return inverse_factorial(2 * n + 2); });
  const Expr size =
      where(side & whole_number(1), real(1) + (even_tail - angle * rest.low), angle + (odd_tail + rest.low));
  return where(abs(x) < real(0x1p128), where(side & whole_number(2), -size, size), real(NAN));
}

// What a rounded quotient leaves over fits in a float64, so each round takes 52 bits off exactly.
Expr fmod(const Expr& x, const Expr& y) {
  const Expr scale = where(abs(y) > real(0x1p800), real(0x1p-200), real(1)), divisor = abs(y) * scale;
  Expr rest = abs(x) * scale;
  const Expr is_within_reach = rest < divisor * real(0x1p100);
  for (int step = 0; step < 2; ++step) {
    const Pair taken = exact_product(floor(rest / divisor), divisor);
    rest = (rest - taken.high) - taken.low;
  }
  rest = where(rest < real(0), rest + divisor, rest) / scale;
  return where(abs(x) < abs(y), x, where(is_within_reach, where(x < real(0), -rest, rest), real(NAN)));
}

}  // namespace zellige::lang::extended
