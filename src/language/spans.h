// Intervals of integers that have no limit. Those of passes/ranges.h follow the IR's, which wrap.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "ir/ir.h"

namespace zellige::lang {

// A long double holds each int64 exactly, and rounds only what lies beyond them.
struct Span {
  long double low = INFINITY, high = -INFINITY;

  static Span of(long double x) { return {x, x}; }
  static Span within(long double size) { return {-size, size}; }

  bool is_empty() const { return low > high; }
  bool fits_int64() const { return low >= INT64_MIN && high <= INT64_MAX; }
  long double size() const { return std::max(-low, high); }
  // How far each end lies from that of the other.
  Span beyond(const Span& other) const { return other.is_empty() ? Span() : Span{low - other.low, high - other.high}; }

  Span operator|(const Span& other) const { return {std::min(low, other.low), std::max(high, other.high)}; }
  Span operator&(const Span& other) const {
    const Span both{std::max(low, other.low), std::min(high, other.high)};
    return both.is_empty() ? Span() : both;
  }
  bool operator==(const Span&) const = default;
};

// Of an elementwise op on integers. `b` is the last operand, and for a Select `a` is the last but one.
Span span_of(ir::OpKind kind, const Span& a, const Span& b);

}  // namespace zellige::lang
