// Tiles that fit the registers and the shared memory.
#include <algorithm>
#include <bit>

#include "gpu_traits.h"
#include "linear/schedule.h"

namespace zellige::linear {
namespace {

// Blocks in flight then cover a square of the result, and share the most of both operands in L2.
constexpr int kRowBlocksTogether = 16;

// The widest rows that stay in registers. ptxas spills at 40,960 and 16,384.
constexpr int64_t kWidestForward = 32768, kWidestBackward = 12288;
constexpr int kChunk = 4096;

gpu::Products products_of(const Target& target, const ProductShape& shape) {
  return shape.a == shape.b ? gpu::products_on(target, shape.a) : gpu::Products::Plain;
}

bool fills_gpu(const Target& target, const ProductShape& shape, int rows, int cols) {
  const int64_t blocks = shape.batch * ceil_div(shape.m, rows) * ceil_div(shape.n, cols);
  return shape.m > rows / 2 && shape.n > cols / 2 && 4 * blocks >= 3 * target.multiprocessors;
}

// The deepest steps of which three stages fit, for each of the blocks that share a multiprocessor. A step has a
// barrier.
ProductSchedule for_mma(const Target& target, DType dtype, int rows, int cols, int warpgroups, int together) {
  constexpr int kStages = 3;
  const int room = gpu::tile_bytes_on(target) * warpgroups / 2;
  int depth = 64;
  while (depth > 16 && kStages * depth * (rows + cols) * bytes_of(dtype) > room) depth /= 2;
  return {rows, cols, depth, together, {.warpgroups = warpgroups, .stages = kStages}};
}

ProductSchedule tiles_for(const Target& target, const ProductShape& shape) {
  const gpu::Products products = products_of(target, shape);
  if (products == gpu::Products::Mma) {
    // In the first two, each warp has 64 x 64.
    if (fills_gpu(target, shape, 128, 256)) return for_mma(target, shape.a, 128, 256, 2, kRowBlocksTogether);
    if (fills_gpu(target, shape, 128, 128)) return for_mma(target, shape.a, 128, 128, 1, kRowBlocksTogether);
    return for_mma(target, shape.a, shape.m <= 16 ? 16 : 64, 64, 1, kRowBlocksTogether);
  }
  if (products == gpu::Products::Plain) {
    if (fills_gpu(target, shape, 128, 128)) return {128, 128, 16, kRowBlocksTogether, {.warpgroups = 2}};
    return {shape.m <= 16 ? 8 : 64, 64, 32, kRowBlocksTogether, {.warpgroups = 2}};
  }
  if (fills_gpu(target, shape, 128, 256)) return {128, 256, 64, kRowBlocksTogether, {.warpgroups = 2, .stages = 4}};
  if (fills_gpu(target, shape, 128, 128)) return {128, 128, 64, kRowBlocksTogether, {.warpgroups = 2, .stages = 6}};
  return {64, 64, 64, kRowBlocksTogether, {.warpgroups = 1, .stages = 6}};
}

}  // namespace

ProductSchedule gpu_product_schedule(const Target& target, const ProductShape& shape) {
  ProductSchedule schedule = tiles_for(target, shape);
  schedule.pieces = pieces_for(shape, schedule.rows, schedule.cols, target.multiprocessors);
  return schedule;
}

NormSchedule gpu_norm_schedule(const Target& target, const NormShape& shape) {
  const int groups = 2 * target.multiprocessors;
  if (shape.width == 0 || shape.width > (shape.backward ? kWidestBackward : kWidestForward))
    return {1, kChunk, groups, {.warpgroups = 2}};
  const int rows = static_cast<int>(4096 / std::bit_ceil(std::clamp<uint64_t>(shape.width, 64, 4096)));
  return {rows, 0, groups};
}

// Each warpgroup holds 64 whole rows if they fit its registers, and otherwise two share 64. Tall blocks read b less
// often.
std::optional<ProductSchedule> gpu_fused_schedule(const Target& target, const ProductShape& shape) {
  const gpu::Products products = products_of(target, shape);
  if (products == gpu::Products::Plain || shape.n < 2 || shape.n > 768) return std::nullopt;
  const int cols = static_cast<int>(shape.n);
  if (products == gpu::Products::Mma) {
    if (cols * bytes_of(shape.a) > 2048) return std::nullopt;  // two stages would not fit
    const int rows = cols > 512 ? 32 : cols <= 256 && fills_gpu(target, shape, 128, cols) ? 128 : 64;
    return for_mma(target, shape.a, rows, cols, rows * cols > 128 * 128 ? 2 : 1, 1);
  }
  const int rows = cols <= 400 && fills_gpu(target, shape, 128, cols) ? 128 : 64;
  return ProductSchedule{
      rows, cols, cols <= 256 ? 64 : 32, 1, {.warpgroups = rows == 128 || cols > 256 ? 2 : 1, .stages = 5}};
}

}  // namespace zellige::linear
