// Random inputs of awkward sizes, far from zero mean.
#pragma once

#include "kernels/attention/reference.h"

namespace zellige::test {

struct Sizes {
  int64_t queries = 150, keys = 211, depth = 16, width = 16, batch = 2, heads = 4, kv_heads = 2;
  DType dtype = DType::F32;
};

struct Example {
  explicit Example(const Sizes& s = {})
      : q(normal_array(s.dtype, {s.batch, s.heads, s.queries, s.depth}, 1, 0.3)),
        k(normal_array(s.dtype, {s.batch, s.kv_heads, s.keys, s.depth}, 2, -0.5)),
        v(normal_array(s.dtype, {s.batch, s.kv_heads, s.keys, s.width}, 3, 3)) {}

  testing::AssertionResult check(AttentionOptions options, const Reference& reference = {}) const {
    options.return_lse = true;
    const AttentionResult result = attention(q, k, v, options);
    return matches(result.out, result.lse, q, k, v, reference);
  }

  Array q, k, v;
};

// Serves as the traced mask and as the plain one.
inline constexpr auto kModulo = [](auto, auto, auto i, auto j) { return i % 48 <= j % 48; };
inline constexpr auto kCausal = [](auto, auto, auto i, auto j) { return j <= i; };

}  // namespace zellige::test
