// Scales queries and keys to unit length with a kernel of its own, and then calls attention on them.
#include <zellige/zellige.h>

#include <cmath>
#include <cstdio>
#include <exception>
#include <vector>

namespace zl = zellige;

namespace {

constexpr int kLength = 100, kWidth = 24;

zl::Kernel unit_rows() {
  using namespace zl::lang;
  return trace_kernel("unit_rows", [] {
    const Ref x = input(zl::DType::F32, {kAnySize, kWidth}), y = output(zl::DType::F32, {kAnySize, kWidth});
    grid(ceil_div(x.size(0), 16), [&](const Expr& block) {
      const std::vector<Index> place = {rows(block * 16, 16), cols(0, kWidth)};
      const Expr tile = x.load(place);
      y.store(place, tile * rsqrt(sum(tile * tile, 1)));
    });
  });
}

}  // namespace

int main() try {
  // Every row points the same way, so all visible keys get equal weights.
  std::vector<float> x, v;
  for (int row = 0; row < kLength; ++row) {
    for (int col = 0; col < kWidth; ++col) x.push_back(static_cast<float>((row + 1) * (col + 1)));
    v.push_back(static_cast<float>(row));
  }
  const zl::Array unit = zl::Array::empty(zl::DType::F32, {kLength, kWidth});
  unit_rows()(std::vector<zl::Argument>{zl::ArrayView(x.data(), zl::DType::F32, {kLength, kWidth}), unit});

  const zl::ArrayView qk = unit.insert_axis(0), values(v.data(), zl::DType::F32, {1, kLength, 1});
  const zl::Array out = zl::attention(qk, qk, values, {.mask = zl::masks::causal()}).out;

  const double got = static_cast<const float*>(out.data)[60];
  std::printf("query 60 gives %.4f; the mean of 0 to 60 is 30\n", got);
  return std::abs(got - 30) < 1e-3 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
