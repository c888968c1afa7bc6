// The values of the tile language, and arithmetic on them. Using one records an op in the kernel or function that this
// thread is tracing; nothing is computed. Faults throw CompileError.
#pragma once

#include <concepts>
#include <cstdint>
#include <utility>
#include <vector>

#include "zellige/dtype.h"

namespace zellige::lang {

inline constexpr int kMaxTileRank = 4;

// A scalar, or a tile of two to four axes. Operands broadcast as in NumPy, and their dtypes promote as in JAX.
//
// A tile loaded at an array's edge is partly padding. It remembers how much of each axis is valid, and so
// does whatever is computed from it; reductions and products then leave the padding out. See zellige/range.h.
class Expr {
 public:
  // A plain number takes the dtype of what it meets. By itself it is an int64 or a float32.
  Expr(bool value) : dtype_(DType::Bool), integer_(value) {}
  Expr(std::integral auto value) : dtype_(DType::I64), integer_(static_cast<int64_t>(value)) {}
  Expr(std::floating_point auto value) : dtype_(DType::F32), real_(static_cast<double>(value)) {}
  Expr(const void*) = delete;

  DType dtype() const { return dtype_; }
  int rank() const { return rank_; }
  bool is_scalar() const { return rank_ == 0; }
  std::vector<int> sides() const { return {sides_, sides_ + rank_}; }
  int side(int axis) const { return axis >= 0 && axis < rank_ ? sides_[axis] : 1; }
  // The last two sides.
  int rows() const { return side(rank_ - 2); }
  int cols() const { return side(rank_ - 1); }

 private:
  friend class Tracer;

  // An Extent, with the id of each bound, or -1.
  struct Ids {
    int first = -1, end = -1, length = -1, axis = -1;
    bool operator==(const Ids&) const = default;
  };

  DType dtype_;
  int64_t integer_ = 0;
  double real_ = 0;
  uint64_t trace_ = 0;  // 0 for a plain number
  int id_ = -1;
  int rank_ = 0;
  int sides_[kMaxTileRank] = {};
  Ids extents_[kMaxTileRank];
  bool zero_padded_ = false;
};

// A number of exactly this dtype, compiled in.
Expr constant(const Expr& number, DType dtype);
Expr cast(const Expr& x, DType dtype);

Expr operator-(const Expr& x);
Expr operator~(const Expr& x);
Expr operator!(const Expr& x);
Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator*(const Expr& a, const Expr& b);
Expr operator/(const Expr& a, const Expr& b);  // floats only; for integers, say which division you mean
Expr operator%(const Expr& a, const Expr& b);  // floors, as in Python
Expr operator&(const Expr& a, const Expr& b);
Expr operator|(const Expr& a, const Expr& b);
Expr operator^(const Expr& a, const Expr& b);
Expr operator<<(const Expr& a, const Expr& b);
Expr operator>>(const Expr& a, const Expr& b);
Expr operator==(const Expr& a, const Expr& b);
Expr operator!=(const Expr& a, const Expr& b);
Expr operator<(const Expr& a, const Expr& b);
Expr operator<=(const Expr& a, const Expr& b);
Expr operator>(const Expr& a, const Expr& b);
Expr operator>=(const Expr& a, const Expr& b);

// An integer divisor of 0 gives 0.
Expr floor_div(const Expr& a, const Expr& b);
Expr ceil_div(const Expr& a, const Expr& b);
Expr trunc_div(const Expr& a, const Expr& b);
Expr trunc_rem(const Expr& a, const Expr& b);
Expr true_div(const Expr& a, const Expr& b);  // Python's `/`: integers give float32

Expr where(const Expr& condition, const Expr& if_true, const Expr& if_false);
Expr minimum(const Expr& a, const Expr& b);
Expr maximum(const Expr& a, const Expr& b);
Expr clamp(const Expr& x, const Expr& low, const Expr& high);
Expr fma(const Expr& a, const Expr& b, const Expr& c);
Expr abs(const Expr& x);
Expr floor(const Expr& x);
Expr ceil(const Expr& x);
Expr round(const Expr& x);  // halves go to the even neighbour
Expr trunc(const Expr& x);
Expr sign(const Expr& x);
Expr sqrt(const Expr& x);
Expr rsqrt(const Expr& x);
Expr isnan(const Expr& x);
Expr isinf(const Expr& x);
Expr isfinite(const Expr& x);

// These compute in float64 if they are given that, and otherwise in float32.
Expr exp(const Expr& x);
Expr exp2(const Expr& x);
Expr log(const Expr& x);
Expr log2(const Expr& x);
Expr tanh(const Expr& x);
Expr erf(const Expr& x);
Expr expm1(const Expr& x);
Expr log1p(const Expr& x);
Expr sigmoid(const Expr& x);
Expr sin(const Expr& x);
Expr cos(const Expr& x);
// A plain whole exponent from 0 to 64 keeps the dtype, and so does float64. Any other power of integers is a
// float64, exact up to 2^53. All else gives float32.
Expr pow(const Expr& base, const Expr& exponent);
// An integer, which wraps. A negative exponent gives the fraction's whole part.
Expr integer_pow(const Expr& base, const Expr& exponent);

// The same value, through which a score function passes no gradient.
Expr stop_gradient(const Expr& x);

}  // namespace zellige::lang
