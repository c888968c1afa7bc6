// Rounding keeps the order of numbers. So an op that is monotone on the reals, and rounded once, takes its extremes at
// the ends of its operands, and computing it there in its own dtype needs no slack.
#include "language/intervals/rules.h"
#include "language/tracer.h"

namespace zellige::lang::intervals {
namespace {

using enum ir::OpKind;

constexpr double kSlack = 1e-5;  // for approximations, which are within a few units in the last place but not monotone

Expr computed(ir::OpKind kind, const std::vector<Expr>& operands) {
  return Tracer::current().elementwise(kind, operands);
}

Interval unless_nan(const Expr& is_known, const Interval& x) {
  return choose(is_known & (x.low <= x.high), x, anything(x.low.dtype()));
}

// With an infinite end, a NaN may lie between the corners, as in 0 * inf.
Interval at_corners(ir::OpKind kind, const Interval& a, const Interval& b, const Expr& is_monotone = true) {
  const auto along = [&](const Expr& x) {
    return hull(point(computed(kind, {x, b.low})), point(computed(kind, {x, b.high})));
  };
  const Expr largest = maximum(maximum(-a.low, a.high), maximum(-b.low, b.high));
  return unless_nan(is_monotone & (largest < INFINITY), hull(along(a.low), along(a.high)));
}

Interval rising(ir::OpKind kind, const Interval& a) {
  return unless_nan(true, {computed(kind, {a.low}), computed(kind, {a.high})});
}

Interval loosened(const Interval& x) {
  return unless_nan(true, {x.low - kSlack * (1 + abs(x.low)), x.high + kSlack * (1 + abs(x.high))});
}

// Any comparison with a NaN is false.
Interval are_equal(const Interval& a, const Interval& b) {
  return truth((a.low == b.high) & (a.high == b.low), ~((a.high < b.low) | (b.high < a.low)));
}

Interval differ(const Interval& a, const Interval& b) {
  const Interval equal = are_equal(a, b);
  return {1 - equal.high, 1 - equal.low};
}

Interval converted(const Interval& a, DType dtype) {
  if (dtype == DType::Bool) return differ(a, point(constant(0, a.low.dtype())));
  const Interval ends{as_end(cast(a.low, dtype)), as_end(cast(a.high, dtype))};
  return is_float(dtype) ? unless_nan(true, ends) : choose(a.low <= a.high, ends, anything(dtype));
}

}  // namespace

std::optional<Interval> bound_floats(ir::OpKind kind, DType dtype, const Interval& a, const Interval& b) {
  switch (kind) {
    case Cast:
      return converted(a, dtype);
    case Neg:
      return Interval{-a.high, -a.low};
    case Abs:
      return Interval{maximum(maximum(a.low, -a.high), 0), maximum(-a.low, a.high)};
    case Floor:
    case Sqrt:
      return rising(kind, a);
    case Exp2:
    case Log2:
    case Tanh:
    case Erf:
      return loosened(rising(kind, a));
    case Add:
    case Sub:
    case Mul:
      return at_corners(kind, a, b);
    case Div:
      return at_corners(kind, a, b, (b.low > 0) | (b.high < 0));
    case Min:
    case Max:
      return Interval{computed(kind, {a.low, b.low}), computed(kind, {a.high, b.high})};
    case Eq:
      return are_equal(a, b);
    case Ne:
      return differ(a, b);
    case Lt:
      return truth(a.high < b.low, ~(b.high <= a.low));
    case Le:
      return truth(a.high <= b.low, ~(b.high < a.low));
    default:
      return {};
  }
}

}  // namespace zellige::lang::intervals
