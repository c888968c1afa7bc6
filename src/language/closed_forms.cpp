#include "language/closed_forms.h"

#include <cmath>
#include <numbers>

#include "language/arithmetic.h"
#include "language/extended.h"
#include "language/slopes.h"
#include "zellige/algorithms.h"

namespace zellige::lang {
namespace {

// The floats that a formula is computed in.
class Reals {
 public:
  explicit Reals(const std::vector<Expr>& operands) : result_(float_dtype(operands)) {}

  bool are_wide() const { return result_ == DType::F64; }
  Expr operator()(double number) const { return constant(number, dtype()); }
  Expr operand(const Expr& x) const { return coerce(x, dtype()); }
  Expr result(const Expr& value) const { return cast(value, result_); }
  Expr bits(const Expr& x) const { return bit_cast(operand(x), are_wide() ? DType::I64 : DType::I32); }

  // The sum of coefficient(n) * x^(2n + 1), for n below `terms`.
  Expr odd_series(const Expr& x, int terms, double (*coefficient)(int)) const {
    const Expr square = x * x;
    Expr total = (*this)(coefficient(terms - 1));
    for (int n = terms - 2; n >= 0; --n) total = total * square + (*this)(coefficient(n));
    return x * total;
  }

 private:
  DType dtype() const { return are_wide() ? DType::F64 : DType::F32; }

  DType result_;
};

struct Tangent {
  Expr value, slope;
};

Expr of_one_float(const Expr& given, Tangent (*formula)(const Reals&, const Expr&)) {
  const Reals real({given});
  const Expr x = real.operand(given);
  const Tangent tangent = formula(real, x);
  return real.result(with_slope(tangent.value, x, tangent.slope));
}

// An odd function's value at x, from that at |x|.
Expr mirrored(const Reals& real, const Expr& x, const Expr& value) {
  return where(x == real(0), x, where(x < real(0), -value, value));
}

// The arctangent of x >= 0. Turning by a multiple of pi / 4 leaves at most tan(pi / 8) for the series.
Expr first_quadrant_angle(const Reals& real, const Expr& x) {
  const Expr is_steep = x > real(std::numbers::sqrt2 + 1), is_flat = x < real(std::numbers::sqrt2 - 1);
  const Expr rest = where(is_flat, x, where(is_steep, real(-1), x - real(1)) / where(is_steep, x, x + real(1)));
  const Expr turn = where(is_flat, real(0), where(is_steep, real(std::numbers::pi / 2), real(std::numbers::pi / 4)));
  return turn +
         real.odd_series(rest, real.are_wide() ? 21 : 9, [](int n) { return (n % 2 ? -1.0 : 1.0) / (2 * n + 1); });
}

Expr other_leg(const Reals& real, const Expr& x) { return sqrt((real(1) - x) * (real(1) + x)); }

struct Hyperbolic {
  Expr sine, cosine;
};

Hyperbolic hyperbolic(const Reals& real, const Expr& x) {
  const Expr root = nearest::exp(abs(x) * real(0.5));  // exp(|x|) overflows before its half does
  const Expr rising = root * real(0.5) * root, falling = real(0.25) / rising;
  const Expr near_zero = real.odd_series(x, real.are_wide() ? 10 : 6, [](int n) { return 1 / std::tgamma(2 * n + 2); });
  return {where(abs(x) < real(1), near_zero, mirrored(real, x, rising - falling)), rising + falling};
}

// log(1 + excess), where that tends to log(2 x). The excess may have overflowed by then.
Expr hyperbolic_angle(const Reals& real, const Expr& x, const Expr& excess) {
  const Expr is_large = x > real(0x1p28);
  return log1p(where(is_large, x - real(1), excess)) + where(is_large, real(std::numbers::ln2), real(0));
}

// erfc(x) for x >= 0.5, by the trapezoid rule on its integral over exp(-t^2) / (t^2 + x^2), with the term for that
// integrand's pole (Chiarella and Reichel, 1968). The rule's error is about exp(-(pi / step)^2).
Expr normal_tail(const Reals& real, const Expr& given) {
  const double step = real.are_wide() ? 0.5 : 0.7;
  const Expr x = minimum(given, real(30)), square = x * x;
  Expr sum = real(0);
  for (int n = real.are_wide() ? 12 : 6; n >= 0; --n) {
    const double node = n * step * n * step;
    sum = sum + real(std::exp(-node) * (n == 0 ? 1 : 2) * step * std::numbers::inv_pi) / (square + real(node));
  }
  const Expr head = floor(x * real(64)) * real(1.0 / 64);  // whose square is exact
  const Expr bell = nearest::exp(-(head * head)) * exp((head - x) * (head + x));
  const Expr pole = real(2) / (exp(x * real(2 * std::numbers::pi / step)) - real(1));
  return x * sum * bell - where(x < real(std::numbers::pi / step), pole, real(0));
}

}  // namespace

Expr tan(const Expr& x) {
  return of_one_float(x, [](const Reals& real, const Expr& y) -> Tangent {
    const Expr value = sin(y) / cos(y);
    return {value, real(1) + value * value};
  });
}

Expr asin(const Expr& x) {
  return of_one_float(x, [](const Reals& real, const Expr& y) -> Tangent {
    const Expr leg = other_leg(real, y);
    return {mirrored(real, y, first_quadrant_angle(real, abs(y) / leg)), real(1) / leg};
  });
}

Expr acos(const Expr& x) {
  return of_one_float(x, [](const Reals& real, const Expr& y) -> Tangent {
    const Expr leg = other_leg(real, y), angle = first_quadrant_angle(real, leg / abs(y));
    return {where(y < real(0), real(std::numbers::pi) - angle, angle), real(-1) / leg};
  });
}

Expr atan(const Expr& x) {
  return of_one_float(x, [](const Reals& real, const Expr& y) -> Tangent {
    return {mirrored(real, y, first_quadrant_angle(real, abs(y))), real(1) / (real(1) + y * y)};
  });
}

Expr atan2(const Expr& y, const Expr& x) {
  const Reals real({y, x});
  const Expr rise = real.operand(y), run = real.operand(x), square = rise * rise + run * run;
  const Expr ratio = where(abs(rise) == abs(run), cast(rise != real(0), rise.dtype()), abs(rise / run));
  const Expr angle = first_quadrant_angle(real, ratio);
  const Expr value = copysign(where(signbit(run), real(std::numbers::pi) - angle, angle), rise);
  const Expr is_flat = (square == real(0)) | isinf(square);
  const auto slope = [&](const Expr& side) { return stop_gradient(where(is_flat, real(0), side / square)); };
  return real.result(with_slope_of(value, rise * slope(run) - run * slope(rise)));
}

Expr sinh(const Expr& x) {
  return of_one_float(x, [](const Reals& real, const Expr& y) -> Tangent {
    const Hyperbolic both = hyperbolic(real, y);
    return {both.sine, both.cosine};
  });
}

Expr cosh(const Expr& x) {
  return of_one_float(x, [](const Reals& real, const Expr& y) -> Tangent {
    const Hyperbolic both = hyperbolic(real, y);
    return {both.cosine, both.sine};
  });
}

Expr asinh(const Expr& x) {
  return of_one_float(x, [](const Reals& real, const Expr& y) -> Tangent {
    const Expr size = abs(y), root = sqrt(real(1) + y * y);
    return {mirrored(real, y, hyperbolic_angle(real, size, size + y * y / (real(1) + root))), real(1) / root};
  });
}

Expr acosh(const Expr& x) {
  return of_one_float(x, [](const Reals& real, const Expr& y) -> Tangent {
    const Expr root = sqrt((y - real(1)) * (y + real(1)));
    return {where(y < real(1), real(NAN), hyperbolic_angle(real, y, y - real(1) + root)), real(1) / root};
  });
}

Expr atanh(const Expr& x) {
  return of_one_float(x, [](const Reals& real, const Expr& y) -> Tangent {
    const Expr size = abs(y), gap = real(1) - size;
    return {mirrored(real, y, real(0.5) * log1p((size + size) / gap)), real(1) / (gap * (real(1) + size))};
  });
}

Expr erfc(const Expr& x) {
  return of_one_float(x, [](const Reals& real, const Expr& y) -> Tangent {
    return {where(y >= real(0.5), normal_tail(real, y), real(1) - erf(y)),
            real(-2 * std::numbers::inv_sqrtpi) * exp(-(y * y))};
  });
}

Expr cbrt(const Expr& x) {
  return of_one_float(x, [](const Reals& real, const Expr& y) -> Tangent {
    const Expr size = abs(y), guess = exp2(log2(size) / real(3));
    const Expr refined = guess - (guess - size / (guess * guess)) / real(3);  // one step of Newton's
    const Expr value = mirrored(real, y, where(isinf(y), size, refined));
    return {value, real(1) / (real(3) * value * value)};
  });
}

Expr log10(const Expr& x) {
  return of_one_float(x, [](const Reals& real, const Expr& y) -> Tangent {
    // `floor(log10(n))` counts digits, so a power of ten must give a whole number.
    const Expr value = nearest::log(y) * real(std::numbers::log10e), whole = round(value);
    return {where(nearest::pow(real(10), whole) == y, whole, value), real(std::numbers::log10e) / y};
  });
}

Expr hypot(const Expr& x, const Expr& y) {
  const Reals real({x, y});
  const Expr a = real.operand(x), b = real.operand(y), larger = maximum(abs(a), abs(b));
  // A power of two keeps the squares in range and rounds nothing, so that whole triangles come out whole.
  const double limit = real.are_wide() ? 0x1p400 : 0x1p50, factor = real.are_wide() ? 0x1p600 : 0x1p80;
  const Expr scale =
      where(larger > real(limit), real(1 / factor), where(larger < real(1 / limit), real(factor), real(1)));
  const Expr length = sqrt(a * scale * (a * scale) + b * scale * (b * scale)) / scale;
  const auto slope = [&](const Expr& side) { return stop_gradient(where(length == real(0), real(0), side / length)); };
  return real.result(with_slope_of(where(isinf(a) | isinf(b), real(INFINITY), length), a * slope(a) + b * slope(b)));
}

Expr signbit(const Expr& x) {
  const Expr bits = Reals({x}).bits(x);
  return bits < constant(0, bits.dtype());
}

// On the bits, since a target may negate a NaN as it likes.
Expr copysign(const Expr& size, const Expr& sign) {
  const Reals real({size, sign});
  const Expr x = real.operand(size), bits = real.bits(x);
  const Expr flip = (bits ^ real.bits(sign)) & constant(real.are_wide() ? INT64_MIN : INT32_MIN, bits.dtype());
  return real.result(with_slope_of(bit_cast(bits ^ flip, x.dtype()), where(flip, -x, x)));
}

}  // namespace zellige::lang
