// Tiles that fit the registers and the shared memory. None has been timed on a GPU.
#include <algorithm>
#include <bit>

#include "kernels/linear/schedule.h"

namespace zellige::linear {
namespace {

constexpr int kMultiprocessors = 132;  // of an H100
// Blocks in flight then cover a square of the result, and share the most of both operands in L2.
constexpr int kRowBlocksTogether = 16;

// The widest rows that stay in registers. ptxas spills at 40,960 and 16,384.
constexpr int64_t kWidestForward = 32768, kWidestBackward = 12288;
constexpr int kChunk = 4096;

bool has_tensor_cores(const std::string& target, const ProductShape& shape) {
  return target == "sm_90a" && shape.a == shape.b && shape.a != DType::F32;
}

bool fills_gpu(const ProductShape& shape, int rows, int cols) {
  const int64_t blocks = shape.batch * ((shape.m + rows - 1) / rows) * ((shape.n + cols - 1) / cols);
  return shape.m > rows / 2 && shape.n > cols / 2 && 4 * blocks >= 3 * kMultiprocessors;
}

}  // namespace

ProductSchedule gpu_product_schedule(const std::string& target, const ProductShape& shape) {
  if (!has_tensor_cores(target, shape)) {
    if (fills_gpu(shape, 128, 128)) return {128, 128, 16, kRowBlocksTogether, {.warpgroups = 2}};
    return {shape.m <= 16 ? 8 : 64, 64, 32, kRowBlocksTogether, {.warpgroups = 2}};
  }
  if (fills_gpu(shape, 128, 256)) return {128, 256, 64, kRowBlocksTogether, {.warpgroups = 2, .stages = 4}};
  if (fills_gpu(shape, 128, 128)) return {128, 128, 64, kRowBlocksTogether, {.warpgroups = 2, .stages = 6}};
  return {64, 64, 64, kRowBlocksTogether, {.warpgroups = 1, .stages = 6}};
}

NormSchedule gpu_norm_schedule(const std::string&, const NormShape& shape) {
  constexpr int kGroups = 2 * kMultiprocessors;
  if (shape.width == 0 || shape.width > (shape.backward ? kWidestBackward : kWidestForward))
    return {1, kChunk, kGroups, {.warpgroups = 2}};
  const int rows = static_cast<int>(4096 / std::bit_ceil(std::clamp<uint64_t>(shape.width, 64, 4096)));
  return {rows, 0, kGroups};
}

// Each warpgroup holds 64 whole rows if they fit its registers, and otherwise two share 64. Tall blocks read b less
// often.
std::optional<ProductSchedule> gpu_fused_schedule(const std::string& target, const ProductShape& shape) {
  if (!has_tensor_cores(target, shape) || shape.n < 2 || shape.n > 768) return std::nullopt;
  const int cols = static_cast<int>(shape.n), rows = cols <= 400 && fills_gpu(shape, 128, cols) ? 128 : 64;
  return ProductSchedule{
      rows, cols, cols <= 256 ? 64 : 32, 1, {.warpgroups = rows == 128 || cols > 256 ? 2 : 1, .stages = 5}};
}

}  // namespace zellige::linear
