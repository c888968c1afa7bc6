#include <algorithm>

#include "kernels/linear/schedule.h"

namespace zellige::linear {

ProductSchedule cpu_product_schedule(const std::string&, const ProductShape& shape) {
  const int rows = shape.m == 1 ? 1 : shape.m <= 12 ? 6 : 96;
  const int cols = shape.n == 1 ? 1 : shape.n <= 32 ? 16 : 128;
  return {rows, cols, shape.k <= 64 ? 16 : 128};
}

NormSchedule cpu_norm_schedule(const std::string&, const NormShape& shape) {
  if (shape.width == 0 || shape.width > 32768) return {.rows = 1, .chunk = 4096, .groups = 64};
  return {.rows = static_cast<int>(std::clamp<int64_t>(2048 / shape.width, 1, 64)), .groups = 64};
}

std::optional<ProductSchedule> cpu_fused_schedule(const std::string&, const ProductShape& shape) {
  if (shape.n > 1024) return std::nullopt;
  return ProductSchedule{shape.m <= 12 ? 6 : 96, static_cast<int>(shape.n), 128};
}

}  // namespace zellige::linear
