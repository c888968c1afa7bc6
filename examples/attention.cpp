// Plans a mask, draws it, runs attention under it, and checks one row against a plain loop.
#include <cmath>
#include <cstdio>
#include <exception>
#include <random>
#include <vector>

#include "zellige/zellige.h"

namespace zl = zellige;

namespace {

constexpr int64_t kHeads = 4, kLength = 500, kHeadSize = 64;

std::vector<float> random_values(unsigned seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(kHeads * kLength * kHeadSize);
  for (float& value : values) value = normal(engine);
  return values;
}

// Element 0 of the first head's result for query i.
double by_hand(const std::vector<float>& q, const std::vector<float>& k, const std::vector<float>& v, int64_t i) {
  double weights = 0, sum = 0;
  for (int64_t j = 0; j < kLength; ++j) {
    if (i % 48 > j % 48) continue;
    double score = 0;
    for (int64_t d = 0; d < kHeadSize; ++d) score += q[i * kHeadSize + d] * k[j * kHeadSize + d];
    const double weight = std::exp(score / std::sqrt(kHeadSize));
    weights += weight;
    sum += weight * v[j * kHeadSize];
  }
  return sum / weights;
}

}  // namespace

int main() try {
  const std::vector<float> q = random_values(1), k = random_values(2), v = random_values(3);
  const auto view = [](const std::vector<float>& values) {
    return zl::ArrayView(values.data(), zl::DType::F32, {kHeads, kLength, kHeadSize});
  };

  const zl::Mask mask = [](auto /*b*/, auto /*h*/, auto i, auto j) { return i % 48 <= j % 48; };
  const zl::Plan plan(mask, kLength, kLength);
  std::puts(plan.picture().c_str());

  const zl::Array out = zl::attention(view(q), view(k), view(v), {.mask = plan}).out;

  const double got = static_cast<const float*>(out.data)[100 * kHeadSize], expected = by_hand(q, k, v, 100);
  std::printf("out[0, 100, 0] is %.6f; a plain loop gives %.6f\n", got, expected);
  return std::abs(got - expected) < 1e-5 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
