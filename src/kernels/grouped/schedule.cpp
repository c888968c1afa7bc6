#include "grouped/schedule.h"

#include <algorithm>
#include <numeric>

namespace zellige::grouped {
namespace {

using linear::ProductSchedule;
using linear::ProductShape;

constexpr int64_t kAnyRows = int64_t{1} << 62;

// But the depth is not cut, and indices differ in cost.
ProductSchedule as_for_matmul(const linear::Site& site, const ProductShape& shape) {
  ProductSchedule tile = site.schedule_for(shape);
  tile.pieces = tile.row_blocks_together = 1;
  tile.grid.dynamic = true;
  return tile;
}

// Chosen by timing on a Zen 5. A short group is bound by reading its matrix, so its tile follows the matrix through
// memory and does not pack it. A tile costs little more than its live rows, so a few heights serve all.
std::vector<SizeClass> cpu_size_classes(const ProductShape& shape) {
  const auto tile = [](int rows, int cols, int depth) {
    return ProductSchedule{rows, cols, depth, 1, {.dynamic = true}};
  };
  const SizeClass tall{kAnyRows, tile(258, 256, 128)};
  if (!shape.b_runs_along_k) return {{4, tile(4, 512, 256)}, {12, tile(12, 256, 16)}, {48, tile(48, 512, 32)}, tall};
  const int dividing = static_cast<int>(std::gcd(shape.k, 1024)), depth = dividing >= 128 ? dividing : 256;
  return {{4, tile(4, 64, depth)}, {8, tile(8, 64, depth)}, {32, tile(32, 64, 128)}, tall};
}

}  // namespace

// On a GPU each class would be a launch that leaves most multiprocessors idle, so one tile suits the mean size.
std::vector<SizeClass> size_classes(const linear::Site& site, const ProductShape& shape) {
  if (site.is_cpu()) return cpu_size_classes(shape);
  ProductShape mean = shape;
  mean.batch = std::min(shape.batch, shape.m);
  mean.m = ceil_div(shape.m, mean.batch);
  return {{kAnyRows, as_for_matmul(site, mean)}};
}

ProductSchedule outer_product_tile(const linear::Site& site, const ProductShape& shape) {
  ProductShape mean = shape;
  mean.k = ceil_div(shape.k, shape.batch);
  return as_for_matmul(site, mean);
}

}  // namespace zellige::grouped
