// The sizes and choices that fit the linear kernels to a target. Every distinct schedule is a compile, so sizes should
// fall into only a few classes. `depth`, `pieces`, `chunk` and `groups` shape the sums, so they may not depend on the
// threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "zellige/language.h"
#include "zellige/support.h"

namespace zellige::linear {

// `batch` products of [m, k] by [k, n].
struct ProductShape {
  int64_t batch, m, n, k;
  DType a, b, out;
  bool a_runs_along_k = true, b_runs_along_k = false;  // in memory
};

struct ProductSchedule {
  int rows, cols, depth;
  int row_blocks_together = 1;  // indices go down this many blocks before they go across, to share b in the cache
  lang::Schedule grid;
  int pieces = 1;  // into which the contracted axis is cut, for a second grid to add up. Any above 1 share a kernel

  bool operator==(const ProductSchedule&) const = default;
};

// Enough pieces to bring a grid of such tiles up to about `wanted` indices, if they can be long enough to repay the
// sum.
inline int pieces_for(const ProductShape& shape, int rows, int cols, int wanted) {
  // The sums of a large result leave the cache.
  const int64_t shortest = std::max<int64_t>(1024, shape.batch * shape.m * shape.n / 64);
  const int64_t blocks = shape.batch * ceil_div(shape.m, rows) * ceil_div(shape.n, cols);
  return static_cast<int>(std::max<int64_t>(std::min(wanted / blocks, shape.k / shortest), 1));
}

struct NormShape {
  int64_t rows, width;
  DType dtype;
  bool backward;
};

struct NormSchedule {
  int rows;        // in a tile
  int chunk = 0;   // if not 0, a row is too wide to hold, and is read twice in pieces of this many columns
  int groups = 1;  // backward: at most this many partial sums of the gradients of weight and bias
  lang::Schedule grid;

  bool operator==(const NormSchedule&) const = default;
};

ProductSchedule cpu_product_schedule(const Target& target, const ProductShape& shape);
ProductSchedule gpu_product_schedule(const Target& target, const ProductShape& shape);

NormSchedule cpu_norm_schedule(const Target& target, const NormShape& shape);
NormSchedule gpu_norm_schedule(const Target& target, const NormShape& shape);

// For a product that is normalised where it stands, so `cols` is n. None if the two are better run one after the other.
std::optional<ProductSchedule> cpu_fused_schedule(const Target& target, const ProductShape& shape);
std::optional<ProductSchedule> gpu_fused_schedule(const Target& target, const ProductShape& shape);

}  // namespace zellige::linear
