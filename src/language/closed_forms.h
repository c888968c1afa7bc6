// The rest of NumPy's functions of floats. Each states its slope, and is within a few units in the last place. It
// computes in float64 if it is given that, and otherwise in float32.
#pragma once

#include "zellige/expr.h"

namespace zellige::lang {

Expr tan(const Expr& x);
Expr asin(const Expr& x);
Expr acos(const Expr& x);
Expr atan(const Expr& x);
Expr atan2(const Expr& y, const Expr& x);
Expr sinh(const Expr& x);
Expr cosh(const Expr& x);
Expr asinh(const Expr& x);
Expr acosh(const Expr& x);
Expr atanh(const Expr& x);
Expr erfc(const Expr& x);
Expr cbrt(const Expr& x);
Expr log10(const Expr& x);
Expr hypot(const Expr& x, const Expr& y);

// These compare values and read no bits, so they take any NaN for positive.
Expr signbit(const Expr& x);
Expr copysign(const Expr& size, const Expr& sign);

}  // namespace zellige::lang
