// Chosen by timing on Zen 3 and Zen 5; docs/linear.md has the measurements.
#include <algorithm>
#include <bit>

#include "linear/schedule.h"
#include "zellige/target.h"

namespace zellige::linear {
namespace {

constexpr int kDepth = 128, kShallow = 16, kTall = 258;
constexpr int64_t kMaxWholeRow = 1 << 17, kMaxWholeRowBackward = 1 << 16;
constexpr int64_t kMaxFusedWidth = 1024;

// Multiples of the 6 rows that a dot keeps in registers, or common sizes, which then need no copy. A tall tile spreads
// the packing of b over more rows, so it is taken whenever that leaves each thread some blocks.
int rows_for(const ProductShape& shape, int cols) {
  if (shape.m <= 48) return shape.m <= 12 ? 6 : shape.m <= 16 ? 16 : shape.m <= 32 ? 32 : 48;
  const int64_t blocks = shape.batch * ceil_div(shape.m, kTall) * ceil_div(shape.n, cols);
  return shape.m > 192 && shape.k > 64 && blocks >= 2 * cpu_threads() ? kTall : 96;
}

// Beside a few rows or columns, the other matrix is read only once. A tile takes as much of each of its rows
// as leaves the small operand in the first-level cache. `threads` is 0 for a schedule that may not depend on them.
std::optional<ProductSchedule> for_few_rows(const ProductShape& shape, int threads) {
  constexpr int kMostFew = 8, kLeastInBatch = 1 << 13;  // elements of the large matrix
  const bool is_column = shape.n < shape.m, along_k = is_column ? shape.a_runs_along_k : shape.b_runs_along_k;
  const int64_t length = std::max(shape.m, shape.n);
  if (std::min(shape.m, shape.n) > kMostFew || length == 1) return {};
  if (shape.batch > 1 && length * shape.k < kLeastInBatch) return {};
  const int few = static_cast<int>(std::bit_ceil<uint64_t>(std::min(shape.m, shape.n)));
  const bool is_plenty = threads > 0 && shape.batch * length >= 256 * threads;
  // With more than one row, another tile might lead the compiler to add in another order.
  const int side = along_k ? (few > 1 ? 64 : is_plenty ? 128 : 32) : few == kMostFew ? 512 : 1024;
  return ProductSchedule{is_column ? side : few, is_column ? few : side, along_k ? 8192 / few : 256};
}

// For two vectors, or a batch of vectors and small matrices.
ProductSchedule for_vector(const ProductShape& shape) {
  const bool is_column = shape.n == 1;
  const int64_t length = is_column ? shape.m : shape.n;
  const bool along_k = length == 1 || (is_column ? shape.a_runs_along_k : shape.b_runs_along_k);
  const int side = length == 1 ? 1 : along_k ? 8 : 64;
  const int depth = !along_k ? 4 : shape.k <= 64 ? kShallow : 256;
  return {is_column ? side : 1, is_column ? 1 : side, depth};
}

ProductSchedule for_matrices(const ProductShape& shape) {
  const int cols = shape.n <= 16 ? 16 : shape.n <= 32 ? 32 : shape.n <= 128 ? 64 : 256;
  // A few rows read b where it lies, and can follow only so many of its rows at once.
  const bool is_shallow = shape.k <= 64 || (shape.m <= 12 && !shape.b_runs_along_k);
  return {rows_for(shape, cols), cols, is_shallow ? kShallow : kDepth, 1, {.dynamic = !is_shallow}};
}

}  // namespace

ProductSchedule cpu_product_schedule(const Target&, const ProductShape& shape) {
  constexpr int kIndicesWanted = 32;
  if (std::optional<ProductSchedule> cut = for_few_rows(shape, 0)) {
    const int64_t most = pieces_for(shape, cut->rows, cut->cols, kIndicesWanted);
    cut->pieces = static_cast<int>(std::min(most, ceil_div(shape.k, cut->depth)));
    return cut->pieces > 1 ? *cut : *for_few_rows(shape, cpu_threads());
  }
  const bool has_vector = shape.m == 1 || shape.n == 1;
  const ProductSchedule whole = has_vector ? for_vector(shape) : for_matrices(shape);
  // Pieces keep the threads busy, so their tiles may be large. Those do not depend on the threads.
  ProductSchedule cut = whole;
  if (!has_vector && shape.m > 48) {
    cut.rows = shape.m <= 64 ? 64 : shape.m <= 128 ? 128 : kTall;
    if (shape.n > 64 && shape.n <= 128) cut.cols = 128;
  }
  cut.pieces = pieces_for(shape, cut.rows, cut.cols, kIndicesWanted);
  return cut.pieces > 1 ? cut : whole;
}

NormSchedule cpu_norm_schedule(const Target&, const NormShape& shape) {
  constexpr int kGroups = 64;
  if (shape.width == 0 || shape.width > (shape.backward ? kMaxWholeRowBackward : kMaxWholeRow))
    return {.rows = 1, .chunk = 4096, .groups = kGroups};
  return {.rows = static_cast<int>(std::clamp<int64_t>(1000 / shape.width, 1, 64)), .groups = kGroups};
}

std::optional<ProductSchedule> cpu_fused_schedule(const Target&, const ProductShape& shape) {
  if (shape.n > kMaxFusedWidth || shape.m == 1 || shape.n == 1) return std::nullopt;
  const int cols = static_cast<int>(shape.n);
  return ProductSchedule{rows_for(shape, cols), cols, shape.k <= 64 ? kShallow : kDepth, 1, {.dynamic = true}};
}

}  // namespace zellige::linear
