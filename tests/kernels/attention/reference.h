// Attention in float64, a row at a time, sharing nothing with the kernel.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "test_arrays.h"
#include "zellige/attention.h"

namespace zellige::test {

// `i` is the row, without any offset.
struct Reference {
  std::function<bool(int64_t b, int64_t h, int64_t i, int64_t j)> visible;
  std::function<double(double score, int64_t b, int64_t h, int64_t i, int64_t j)> score;
  std::optional<double> scale;
  std::vector<double> sinks;
};

// All are host arrays in [B, H, S, D]; lse is [B, H, S].
inline testing::AssertionResult matches(const ArrayView& out, const std::optional<ArrayView>& lse, const ArrayView& q,
                                        const ArrayView& k, const ArrayView& v, const Reference& reference = {}) {
  const std::vector<double> qs = values_of(q), ks = values_of(k), vs = values_of(v), outs = values_of(out);
  const int64_t heads = q.shape[1], queries = q.shape[2], keys = k.shape[2], depth = q.shape[3], width = v.shape[3];
  const double tolerance = q.dtype == DType::F32 ? 2e-5 : q.dtype == DType::F16 ? 2e-3 : 1.2e-2;
  for (int64_t row = 0; row < q.shape[0] * heads * queries; ++row) {
    const int64_t b = row / queries / heads, h = row / queries % heads, i = row % queries;
    const int64_t first_key = (b * k.shape[1] + h / (heads / k.shape[1])) * keys;
    std::vector<double> scores(keys, -INFINITY);
    for (int64_t j = 0; j < keys; ++j) {
      if (reference.visible && !reference.visible(b, h, i, j)) continue;
      double score = 0;
      for (int64_t d = 0; d < depth; ++d) score += qs[row * depth + d] * ks[(first_key + j) * depth + d];
      score *= reference.scale.value_or(1 / std::sqrt(depth));
      scores[j] = reference.score ? reference.score(score, b, h, i, j) : score;
    }
    scores.push_back(reference.sinks.empty() ? -INFINITY : reference.sinks[h]);
    const double peak = *std::max_element(scores.begin(), scores.end());
    double total = 0;
    std::vector<double> sums(width);
    for (int64_t j = 0; j <= keys; ++j) {
      if (scores[j] == -INFINITY) continue;
      const double weight = std::exp(scores[j] - peak);
      total += weight;
      for (int64_t d = 0; d < width && j < keys; ++d) sums[d] += weight * vs[(first_key + j) * width + d];
    }
    for (int64_t d = 0; d <= width; ++d) {
      if (d == width && !lse) break;
      const double expected = d == width ? peak + std::log(total) : total == 0 ? 0 : sums[d] / total;
      const double got = d == width ? get(*lse, {b, h, i}) : outs[row * width + d];
      const double allowed = total == 0 ? 0 : (d == width ? 2e-5 : tolerance) * (1 + std::abs(expected));
      if (got != expected && !(std::abs(got - expected) <= allowed)) {
        return testing::AssertionFailure() << (d == width ? "lse" : "out") << " at " << b << ", " << h << ", " << i
                                           << ", " << d << " is " << got << ", not " << expected;
      }
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace zellige::test
