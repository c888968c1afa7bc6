// Random numbers from counters. They take integer arithmetic alone, so all targets agree whatever their tiles.
#include <numbers>

#include "support/check.h"
#include "zellige/algorithms.h"

namespace zellige::lang {
namespace {

// The language's own right shift copies the sign.
Expr top_bits(const Expr& x, int count) {
  return (x >> (8 * bytes_of(x.dtype()) - count)) & ((int64_t{1} << count) - 1);
}

Expr folded(const Expr& x, int shift) { return x ^ top_bits(x, 8 * bytes_of(x.dtype()) - shift); }
Expr multiplied(const Expr& x, uint64_t factor) { return x * constant(factor, x.dtype()); }

Expr as_counter(const Expr& x) {
  if (!is_integer(x.dtype())) fail<CompileError>("a seed or a counter must be an integer, not ", name_of(x.dtype()));
  return cast(x, DType::I64);
}

Expr fraction_of(const Expr& bits24) { return cast(cast(bits24, DType::I32), DType::F32) * 0x1p-24; }

}  // namespace

// The finalisers of SplitMix64 and of MurmurHash3.
Expr mix_bits(const Expr& x) {
  if (x.dtype() == DType::I64)
    return folded(multiplied(folded(multiplied(folded(x, 30), 0xBF58476D1CE4E5B9), 27), 0x94D049BB133111EB), 31);
  if (x.dtype() != DType::I32) fail<CompileError>("mix_bits takes int32 or int64, not ", name_of(x.dtype()));
  return folded(multiplied(folded(multiplied(folded(x, 16), 0x85EBCA6B), 13), 0xC2B2AE35), 16);
}

Expr random_bits(const Expr& seed, const std::vector<Expr>& counters) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  if (counters.empty()) fail<CompileError>("random numbers need a counter, such as a range's indices");
  Expr state = mix_bits(as_counter(seed));
  for (const Expr& counter : counters) state = mix_bits(state + multiplied(as_counter(counter) + 1, kGoldenRatio));
  return state;
}

Expr random_uniform(const Expr& seed, const std::vector<Expr>& counters) {
  return fraction_of(top_bits(random_bits(seed, counters), 24));
}

// Box and Muller's transform.
Expr random_normal(const Expr& seed, const std::vector<Expr>& counters) {
  const Expr bits = random_bits(seed, counters);
  const Expr radius = sqrt(maximum(-2 * log(fraction_of(top_bits(bits, 24) + 1)), 0));
  return radius * cos(fraction_of(bits & 0xFFFFFF) * (2 * std::numbers::pi));
}

}  // namespace zellige::lang
