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

enum class Kind : uint8_t { Bits, Uniform, Normal };

// Each kind starts from a state of its own, so draws of two kinds are independent.
Expr draw(Kind kind, const Expr& seed, const std::vector<Expr>& counters) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  if (counters.empty()) fail<CompileError>("random numbers need a counter, such as a range's indices");
  Expr state = mix_bits(as_counter(seed));
  if (kind != Kind::Bits) state = mix_bits(mix_bits(state) ^ constant(static_cast<int>(kind), DType::I64));
  for (const Expr& counter : counters) state = mix_bits(state + multiplied(as_counter(counter) + 1, kGoldenRatio));
  return state;
}

}  // namespace

// The finalisers of SplitMix64 and of MurmurHash3.
Expr mix_bits(const Expr& x) {
  if (x.dtype() == DType::I64)
    return folded(multiplied(folded(multiplied(folded(x, 30), 0xBF58476D1CE4E5B9), 27), 0x94D049BB133111EB), 31);
  if (x.dtype() != DType::I32) fail<CompileError>("mix_bits takes int32 or int64, not ", name_of(x.dtype()));
  return folded(multiplied(folded(multiplied(folded(x, 16), 0x85EBCA6B), 13), 0xC2B2AE35), 16);
}

Expr mix_pair(const Expr& row, const Expr& col, const Expr& second_row) {
  return multiplied(folded(multiplied(row ^ col, 0x85EBCA6B), 15) ^ second_row, 0xC2B2AE35);
}

Expr random_bits(const Expr& seed, const std::vector<Expr>& counters) { return draw(Kind::Bits, seed, counters); }

Expr random_uniform(const Expr& seed, const std::vector<Expr>& counters) {
  return fraction_of(top_bits(draw(Kind::Uniform, seed, counters), 24));
}

// Box and Muller's transform.
Expr random_normal(const Expr& seed, const std::vector<Expr>& counters) {
  const Expr bits = draw(Kind::Normal, seed, counters);
  const Expr radius = sqrt(maximum(-2 * log(fraction_of(top_bits(bits, 24) + 1)), 0));
  return radius * cos(fraction_of(bits & 0xFFFFFF) * (2 * std::numbers::pi));
}

}  // namespace zellige::lang
