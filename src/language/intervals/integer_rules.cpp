#include "language/intervals/rules.h"
#include "language/tracer.h"
#include "support/check.h"

namespace zellige::lang::intervals {
namespace {

using enum ir::OpKind;

Interval negation(const Interval& x) { return {1 - x.high, 1 - x.low}; }

Interval provided(const Expr& condition, const Interval& x) { return choose(condition, x, anything(DType::I64)); }

Interval product(const Interval& a, const Interval& b) {
  const Expr corners[] = {a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high};
  return provided(has_bits(a, 31) & has_bits(b, 31),
                  {minimum(minimum(corners[0], corners[1]), minimum(corners[2], corners[3])),
                   maximum(maximum(corners[0], corners[1]), maximum(corners[2], corners[3]))});
}

Interval remainder(const Interval& a, const Interval& b) {
  const Expr one_period = is_point(b) & (floor_div(a.low, b.low) == floor_div(a.high, b.low));
  return provided(b.low > 0, choose(one_period, {a.low % b.low, a.high % b.low}, {0, b.high - 1}));
}

Interval equality(const Interval& a, const Interval& b) {
  return truth((a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high));
}

Interval bitwise(ir::OpKind kind, const Interval& a, const Interval& b) {
  const Expr exact = Tracer::current().elementwise(kind, {a.low, b.low});
  const Interval loose = kind == And
                             ? provided((a.low >= 0) | (b.low >= 0), {0, where(b.low >= 0, b.high, a.high)})
                             : provided(is_within(a, 0, INT32_MAX) & is_within(b, 0, INT32_MAX), {0, a.high + b.high});
  return choose(is_point(a) & is_point(b), {exact, exact}, loose);
}

// As if in int64; the caller deals with a narrower dtype.
Interval bound(ir::OpKind kind, DType dtype, const Interval& a, const Interval& b) {
  const bool is_bool = dtype == DType::Bool;
  switch (kind) {
    case Cast:
      return is_bool ? negation(equality(a, {0, 0})) : a;
    case Neg:
      return provided(has_bits(a, 62), {-a.high, -a.low});
    case Abs:
      return provided(has_bits(a, 62), {maximum(maximum(a.low, -a.high), 0), maximum(-a.low, a.high)});
    case Not:
      return is_bool ? negation(a) : Interval{~a.high, ~a.low};
    case Add:
      return provided(has_bits(a, 62) & has_bits(b, 62), {a.low + b.low, a.high + b.high});
    case Sub:
      return provided(has_bits(a, 62) & has_bits(b, 62), {a.low - b.high, a.high - b.low});
    case Mul:
      return product(a, b);
    case FloorDiv:
      return provided(is_point(b) & (b.low > 0), {floor_div(a.low, b.low), floor_div(a.high, b.low)});
    case TruncDiv:
      return provided(is_point(b) & (b.low > 0), {trunc_div(a.low, b.low), trunc_div(a.high, b.low)});
    case Mod:
      return remainder(a, b);
    case Rem:
      return provided(a.low >= 0, remainder(a, b));
    case Min:
      return {minimum(a.low, b.low), minimum(a.high, b.high)};
    case Max:
      return {maximum(a.low, b.low), maximum(a.high, b.high)};
    case And:
      return is_bool ? bound(Min, dtype, a, b) : bitwise(kind, a, b);
    case Or:
      return is_bool ? bound(Max, dtype, a, b) : bitwise(kind, a, b);
    case Xor:
      return is_bool ? negation(equality(a, b)) : bitwise(kind, a, b);
    case Shl:
      return provided(is_within(b, 0, 30), product(a, {1 << b.low, 1 << b.high}));
    case Shr:
      return provided(is_point(b), {a.low >> b.low, a.high >> b.low});
    case Eq:
      return equality(a, b);
    case Ne:
      return negation(equality(a, b));
    case Lt:
      return truth(a.high < b.low, a.low < b.high);
    case Le:
      return truth(a.high <= b.low, a.low <= b.high);
    default:
      ZL_UNREACHABLE(ir::name_of(kind), " on integers");
  }
}

}  // namespace

Interval bound_integers(ir::OpKind kind, DType dtype, const Interval& a, const Interval& b) {
  const Interval result = bound(kind, dtype, a, b);
  if (dtype == DType::Bool || dtype == DType::I64) return result;
  return choose(is_within(result, ir::lowest(dtype), ir::highest(dtype)), result, anything(dtype));
}

}  // namespace zellige::lang::intervals
