#include "language/spans.h"

#include <functional>

namespace zellige::lang {
namespace {

Span at_corners(const Span& a, const Span& b, const auto& op) {
  return Span::of(op(a.low, b.low)) | Span::of(op(a.low, b.high)) | Span::of(op(a.high, b.low)) |
         Span::of(op(a.high, b.high));
}

int as_shift(long double amount) { return static_cast<int>(std::clamp(amount, 0.0L, 64.0L)); }

// The numbers of no more bits than those of `x` have.
Span with_bits_of(const Span& x) {
  const long double top = std::ldexp(1.0L, std::ilogb(std::max({x.high, -1 - x.low, 1.0L})) + 1);
  return {x.low < 0 ? -top : 0, top - 1};
}

}  // namespace

Span span_of(ir::OpKind kind, const Span& a, const Span& b) {
  using enum ir::OpKind;
  using Real = long double;
  if (a.is_empty() || b.is_empty()) return {};
  switch (kind) {
    case Neg:
      return {-a.high, -a.low};
    case Not:
      return {-1 - a.high, -1 - a.low};
    case Abs:
      return {0, a.size()};
    case Add:
      return {a.low + b.low, a.high + b.high};
    case Sub:
      return {a.low - b.high, a.high - b.low};
    case Mul:
      return at_corners(a, b, std::multiplies());
    case Shl:
      return at_corners(a, b, [](Real x, Real y) { return std::ldexp(x, as_shift(y)); });
    case Shr:
      return at_corners(a, b, [](Real x, Real y) { return std::floor(std::ldexp(x, -as_shift(y))); });
    case FloorDiv:
      return b.low > 0 ? at_corners(a, b, [](Real x, Real y) { return std::floor(x / y); }) : Span::within(a.size());
    case TruncDiv:
    case Rem:
      return Span::within(a.size());
    case Mod:
      return {std::min(b.low + 1, 0.0L), std::max(b.high - 1, 0.0L)};
    case Min:
      return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Max:
      return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case And:
      if (a.low < 0 && b.low < 0) return with_bits_of(a | b);
      return {0, a.low < 0 ? b.high : b.low < 0 ? a.high : std::min(a.high, b.high)};
    case Or:
    case Xor:
      return with_bits_of(a | b);
    default:  // a cast, or a choice
      return a | b;
  }
}

}  // namespace zellige::lang
