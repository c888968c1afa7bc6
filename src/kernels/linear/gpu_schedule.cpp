// Tiles that fit the registers and the shared memory. None has been timed on a GPU.
#include <algorithm>

#include "kernels/linear/schedule.h"

namespace zellige::linear {
namespace {

bool has_tensor_cores(const std::string& target, const ProductShape& shape) {
  return target == "sm_90a" && shape.a == shape.b && shape.a != DType::F32;
}

}  // namespace

ProductSchedule gpu_product_schedule(const std::string& target, const ProductShape& shape) {
  if (has_tensor_cores(target, shape)) return {128, 128, 64, 8, {.warpgroups = 2, .stages = 4}};
  return {shape.m <= 16 ? 8 : 64, 64, 32, 8, {.warpgroups = 2}};
}

NormSchedule gpu_norm_schedule(const std::string&, const NormShape& shape) {
  constexpr int kGroups = 256;
  if (shape.width == 0 || shape.width > (shape.backward ? 8192 : 16384)) return {1, 4096, kGroups, {.warpgroups = 2}};
  const int rows = static_cast<int>(std::clamp<int64_t>(2048 / shape.width, 1, 32));
  return {rows, 0, kGroups, {.warpgroups = shape.width > 4096 ? 4 : 2}};
}

std::optional<ProductSchedule> gpu_fused_schedule(const std::string& target, const ProductShape& shape) {
  if (!has_tensor_cores(target, shape) || shape.n > 512) return std::nullopt;
  return ProductSchedule{64, static_cast<int>(shape.n), 64, 1, {.warpgroups = shape.n > 256 ? 2 : 1, .stages = 3}};
}

}  // namespace zellige::linear
