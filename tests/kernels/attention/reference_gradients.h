// Attention's gradients in float64. A score function's slopes come from central differences.
#pragma once

#include "kernels/attention/example.h"

namespace zellige::test {

struct ExactGradients {
  std::vector<double> q, k, v, sinks;
  std::vector<double> scores;  // [B, H, Sq, Sk], with respect to what the score function returns
};

inline ExactGradients exact_gradients(const AttentionCotangents& cotangents, const ArrayView& q, const ArrayView& k,
                                      const ArrayView& v, const Reference& reference) {
  const std::vector<double> qs = values_of(q), ks = values_of(k), vs = values_of(v), d_outs = values_of(cotangents.out);
  const int64_t heads = q.shape[1], queries = q.shape[2], keys = k.shape[2], depth = q.shape[3], width = v.shape[3];
  const int64_t rows = q.shape[0] * heads * queries;
  const double scale = reference.scale.value_or(1 / std::sqrt(depth));
  using Zeros = std::vector<double>;
  ExactGradients exact{Zeros(qs.size()), Zeros(ks.size()), Zeros(vs.size()), Zeros(reference.sinks.size()),
                       Zeros(rows * keys)};
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t b = row / queries / heads, h = row / queries % heads, i = row % queries;
    const int64_t first_key = (b * k.shape[1] + h / (heads / k.shape[1])) * keys;
    std::vector<double> weights(keys, -INFINITY), slopes(keys, scale), d_weights(keys);
    for (int64_t j = 0; j < keys; ++j) {
      if (reference.visible && !reference.visible(b, h, i, j)) continue;
      double score = 0;
      for (int64_t d = 0; d < depth; ++d) score += scale * qs[row * depth + d] * ks[(first_key + j) * depth + d];
      for (int64_t d = 0; d < width; ++d) d_weights[j] += d_outs[row * width + d] * vs[(first_key + j) * width + d];
      weights[j] = reference.score ? reference.score(score, b, h, i, j) : score;
      if (reference.score)
        slopes[j] *= (reference.score(score + 1e-6, b, h, i, j) - reference.score(score - 1e-6, b, h, i, j)) / 2e-6;
    }
    weights.push_back(reference.sinks.empty() ? -INFINITY : reference.sinks[h]);
    const double peak = *std::max_element(weights.begin(), weights.end());
    if (peak == -INFINITY) continue;
    double total = 0, delta = cotangents.lse ? -get(*cotangents.lse, {b, h, i}) : 0;
    for (double& weight : weights) total += weight = std::exp(weight - peak);
    for (int64_t j = 0; j < keys; ++j) delta += (weights[j] /= total) * d_weights[j];
    if (!reference.sinks.empty()) exact.sinks[h] -= weights[keys] / total * delta;
    for (int64_t j = 0; j < keys; ++j) {
      if (weights[j] == 0) continue;
      const double d_score = exact.scores[row * keys + j] = weights[j] * (d_weights[j] - delta);
      for (int64_t d = 0; d < width; ++d) exact.v[(first_key + j) * width + d] += weights[j] * d_outs[row * width + d];
      for (int64_t d = 0; d < depth; ++d) {
        exact.q[row * depth + d] += d_score * slopes[j] * ks[(first_key + j) * depth + d];
        exact.k[(first_key + j) * depth + d] += d_score * slopes[j] * qs[row * depth + d];
      }
    }
  }
  return exact;
}

// Sums of terms of either sign are judged against the largest entry. `dtype` is that of the inputs.
inline testing::AssertionResult is_close(const char* name, const ArrayView& got, const std::vector<double>& exact,
                                         DType dtype) {
  const std::vector<double> values = values_of(got);
  if (values.size() != exact.size()) return testing::AssertionFailure() << name << " has the wrong size";
  double largest = 1;
  for (const double value : exact) largest = std::max(largest, std::abs(value));
  const double tolerance = dtype == DType::F32 ? 2e-5 : dtype == DType::F16 ? 4e-3 : 3e-2;
  for (size_t i = 0; i < values.size(); ++i)
    if (!(std::abs(values[i] - exact[i]) <= tolerance * largest))
      return testing::AssertionFailure() << name << "[" << i << "] is " << values[i] << ", not " << exact[i];
  return testing::AssertionSuccess();
}

// `got` holds host arrays.
inline testing::AssertionResult matches(const AttentionGradients& got, const ExactGradients& exact) {
  for (const auto& [name, array, values] :
       {std::tuple("dq", &got.q, &exact.q), {"dk", &got.k, &exact.k}, {"dv", &got.v, &exact.v}})
    if (testing::AssertionResult close = is_close(name, *array, *values, got.q.dtype); !close) return close;
  return exact.sinks.empty() ? testing::AssertionSuccess() : is_close("d_sinks", got.sinks, exact.sinks, got.q.dtype);
}

struct Training : Example {
  explicit Training(const Sizes& s = {})
      : Example(s),
        d_out(normal_array(s.dtype, {s.batch, s.heads, s.queries, s.width}, 4, 0.2)),
        d_lse(normal_array(DType::F32, {s.batch, s.heads, s.queries}, 5, -1)) {}

  AttentionGradients gradients(AttentionOptions options, const std::vector<ArrayView>& tables = {}) const {
    options.return_lse = true;
    return attention_backward({d_out, d_lse}, attention(q, k, v, options), q, k, v, options, tables);
  }

  ExactGradients exact(const Reference& reference) const { return exact_gradients({d_out, d_lse}, q, k, v, reference); }

  // Both with and without `deterministic`.
  testing::AssertionResult trains(AttentionOptions options, const Reference& reference = {}) const {
    const ExactGradients wanted = exact(reference);
    if (testing::AssertionResult close = matches(gradients(options), wanted); !close) return close;
    options.deterministic = true;
    return matches(gradients(options), wanted) << " (deterministic)";
  }

  Array d_out, d_lse;
};

}  // namespace zellige::test
