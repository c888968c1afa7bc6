// Bounds on the result of each elementwise op, from bounds on its operands, as code in a kernel.
//
// The ends of an integer's or a bool's interval are int64. Those of a float's have the dtype that it is computed in,
// and both are NaN if it may be.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "ir/evaluate.h"
#include "zellige/function.h"

namespace zellige::lang::intervals {

inline Expr wide(const Expr& x) { return cast(x, DType::I64); }
inline Expr as_end(const Expr& x) { return is_float(x.dtype()) ? cast(x, ir::computed_as(x.dtype())) : wide(x); }
inline Interval point(const Expr& x) { return {as_end(x), as_end(x)}; }
inline Interval truth(const Expr& always, const Expr& sometimes) { return {wide(always), wide(sometimes)}; }

inline Interval anything(DType dtype) {
  return is_float(dtype) ? point(constant(NAN, ir::computed_as(dtype)))
                         : Interval{wide(ir::lowest(dtype)), wide(ir::highest(dtype))};
}

inline Expr is_point(const Interval& x) { return x.low == x.high; }
inline Expr is_within(const Interval& x, int64_t low, int64_t high) { return (x.low >= low) & (x.high <= high); }
inline Expr has_bits(const Interval& x, int bits) {
  return is_within(x, 1 - (int64_t{1} << bits), (int64_t{1} << bits) - 1);
}

inline Interval choose(const Expr& condition, const Interval& a, const Interval& b) {
  return {where(condition, a.low, b.low), where(condition, a.high, b.high)};
}
inline Interval hull(const Interval& a, const Interval& b) { return {minimum(a.low, b.low), maximum(a.high, b.high)}; }

inline std::vector<Expr> low_ends(const std::vector<Interval>& intervals) {
  std::vector<Expr> ends;
  ends.reserve(intervals.size());
  for (const Interval& each : intervals) ends.push_back(each.low);
  return ends;
}

// `dtype` is the result's. An op of one operand is given it twice.
Interval bound_integers(ir::OpKind kind, DType dtype, const Interval& a, const Interval& b);
// For an op that takes or gives floats. None if there is no rule for it.
std::optional<Interval> bound_floats(ir::OpKind kind, DType dtype, const Interval& a, const Interval& b);

}  // namespace zellige::lang::intervals
