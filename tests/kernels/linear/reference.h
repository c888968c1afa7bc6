// The linear kernels and their gradients, in float64 and straight from their definitions.
#pragma once

#include <numeric>

#include "kernels/linear/machine.h"

namespace zellige::test {

struct ProductReference {
  // The arrays have at least two axes. The gradients are for the cotangent `dy`.
  ProductReference(const ArrayView& a, const ArrayView& b, const Shape& shape, const Numbers& dy = {})
      : da(a.size()), db(b.size()) {
    const Numbers left = values_of(a), right = values_of(b);
    const int64_t m = a.shape[a.rank - 2], k = a.shape[a.rank - 1], n = b.shape[b.rank - 1];
    for_each_position({nullptr, a.dtype, {shape.begin(), shape.end() - 2}}, [&](const Shape& place) {
      const int64_t first_a = matrix_at(a, place) * m * k, first_b = matrix_at(b, place) * k * n;
      for (int64_t element = 0; element < m * n; ++element) {
        const double cotangent = dy.empty() ? 0 : dy[out.size()];
        double& sum = out.emplace_back();
        for (int64_t i = 0; i < k; ++i) {
          const int64_t in_a = first_a + element / n * k + i, in_b = first_b + i * n + element % n;
          sum += left[in_a] * right[in_b];
          da[in_a] += cotangent * right[in_b];
          db[in_b] += cotangent * left[in_a];
        }
      }
    });
  }

  static int64_t matrix_at(const ArrayView& array, const Shape& place) {
    int64_t number = 0;
    for (int axis = 0; axis < array.rank - 2; ++axis)
      number = number * array.shape[axis] + place[place.size() + 2 - array.rank + axis] % array.shape[axis];
    return number;
  }

  Numbers out, da, db;
};

struct NormReference {
  NormReference(const Numbers& x, const Numbers& weight, const Numbers& bias, const Numbers& dy, bool centres,
                double eps)
      : dweight(weight.size()), dbias(weight.size()) {
    const size_t n = weight.size();
    for (size_t row = 0; row < x.size(); row += n) {
      const double centre = mean.emplace_back(centres ? std::accumulate(&x[row], &x[row] + n, 0.0) / n : 0);
      double variance = 0, average_g = 0, average_g_n = 0;
      for (size_t i = 0; i < n; ++i) variance += (x[row + i] - centre) * (x[row + i] - centre) / n;
      const double scale = rstd.emplace_back(1 / std::sqrt(variance + eps));
      const auto normal = [&](size_t i) { return (x[row + i] - centre) * scale; };
      for (size_t i = 0; i < n; ++i) {
        out.push_back(normal(i) * weight[i] + bias[i]);
        dweight[i] += dy[row + i] * normal(i);
        dbias[i] += dy[row + i];
        average_g += centres ? dy[row + i] * weight[i] / n : 0;
        average_g_n += dy[row + i] * weight[i] * normal(i) / n;
      }
      for (size_t i = 0; i < n; ++i)
        dx.push_back((dy[row + i] * weight[i] - average_g - normal(i) * average_g_n) * scale);
    }
  }

  Numbers out, mean, rstd, dx, dweight, dbias;
};

}  // namespace zellige::test
