// Chosen by timing on AVX2 with 512 KiB of second-level cache; docs/linear.md has the measurements.
#include <algorithm>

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
  return shape.m > 384 && shape.k > 64 && blocks >= 2 * cpu_threads() ? kTall : 96;
}

// The matrix is read only once, so a tile is a few long runs of it.
ProductSchedule for_vector(const ProductShape& shape) {
  const bool is_column = shape.n == 1;
  const int64_t length = is_column ? shape.m : shape.n;
  const bool along_k = length == 1 || (is_column ? shape.a_runs_along_k : shape.b_runs_along_k);
  const int side = length == 1 ? 1 : along_k ? 8 : length <= 512 ? 64 : 1024;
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
