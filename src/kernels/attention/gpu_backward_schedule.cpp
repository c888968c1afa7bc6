// The first of a few block shapes that fits the registers and the shared memory. gpu_choices.h has others.
#include <algorithm>
#include <bit>
#include <optional>

#include "attention/gpu_choices.h"
#include "gpu_traits.h"

namespace zellige::attend {
namespace {

constexpr int kKeyHeadsTogether = 4;
constexpr int kElementsPrepared = 2048;  // 16 for each thread; of more, ptxas would not keep all in flight at once

// A block holds the gradients of `outer` positions, and visits `inner` of the other kind at a time.
BackwardSchedule with_blocks(int outer, int inner, bool narrow_weights, const lang::Schedule& grid) {
  return {{{inner, outer, true}, kKeyHeadsTogether, narrow_weights, grid}, {outer, inner}, grid};
}

// Whether 128 queries at a time fit the registers, and are there to take.
bool takes_long_steps(const ArrayView& q, const ArrayView& v, const Demands& demands) {
  return std::max(q.shape[3], v.shape[3]) <= 64 && q.shape[2] > 64 && !demands.is_heavy && q.dtype != DType::F32;
}

// With wide heads, adding to dQ takes longer than a step's products. With few keys, clearing and rounding its sum does.
bool gains_by_two_passes(const Target& target, const ArrayView& q, const ArrayView& k, int64_t width, bool has_mask) {
  const int64_t few_keys = has_mask && width > 64 ? 1024 : 512;
  const int64_t query_blocks = q.shape[0] * q.shape[1] * ceil_div(q.shape[2], 128);
  return (width > 128 || k.shape[2] <= few_keys) && 2 * query_blocks >= target.multiprocessors;
}

// Two warpgroups hold dK and dV: 64 keys each, or half the columns of the same 64.
BackwardSchedule backward_for_wgmma(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                    const Demands& demands) {
  const int64_t width = std::max(q.shape[3], v.shape[3]), both = gpu::padded(q.shape[3]) + gpu::padded(v.shape[3]);
  BackwardSchedule schedule =
      with_blocks(width <= 128 ? 128 : 64, 64, true, {.dynamic = true, .warpgroups = 2, .stages = 2});
  schedule.has_two_passes = gains_by_two_passes(target, q, k, width, demands.has_mask);
  apply_gpu_choices(Pass::Backward, width, schedule);
  schedule.has_two_passes |= demands.deterministic;
  schedule.query_blocks = {128, both <= 384 ? 64 : 32};
  if (width <= 128) schedule.dv_order = schedule.has_two_passes ? DvOrder::AfterDs : DvOrder::Last;
  if (takes_long_steps(q, v, demands)) {
    schedule.blocks.queries = schedule.query_blocks.keys = 128;
    schedule.dv_order = DvOrder::AfterDs;
  }
  // Without dQ, each warpgroup has room for its own keys, and no tile passes through shared memory.
  if (width > 128 && both <= 320 && schedule.has_two_passes) {
    schedule.blocks = {32, 128, true};
    schedule.grid.stages = 4;
    schedule.dv_order = DvOrder::AfterDs;
  }
  return schedule;
}

// Shared memory holds the block's own two operands, three tiles of a visit's, and dS; and P too, if warps share keys.
// Where there is room for a fourth tile, a step has one barrier less.
std::optional<BackwardSchedule> backward_for_mma(const Target& target, const ArrayView& q, const ArrayView& v,
                                                 const Demands& demands) {
  constexpr int kRegistersForGradients = 128, kWarpRows = 16;
  const int64_t first = gpu::padded(q.shape[3]), both = first + gpu::padded(v.shape[3]);
  for (const auto& [outer, inner] : {std::pair(128, 128), {128, 64}, {128, 32}, {64, 64}, {64, 32}, {32, 32}}) {
    if (inner == 128 && !takes_long_steps(q, v, demands)) continue;
    const int warpgroups = outer > 32 ? 2 : 1, weights = outer == 4 * warpgroups * kWarpRows ? 1 : 2;
    const int64_t elements = outer * both + inner * (first + both + weights * outer);
    if (outer * both > kRegistersForGradients * gpu::kWarpgroupThreads * warpgroups ||
        elements * bytes_of(q.dtype) > gpu::tile_bytes_on(target))
      continue;
    BackwardSchedule schedule =
        with_blocks(outer, inner, true, {.dynamic = true, .warpgroups = warpgroups, .stages = 2});
    schedule.adds_dq_at_once = true;
    if (weights == 1 && inner <= 64) schedule.dv_order = DvOrder::Last;
    return schedule;
  }
  return std::nullopt;
}

// Shared memory holds both of the block's own operands, one or both of a visit's, and two tiles of float32 weights.
BackwardSchedule backward_for_plain_layout(const Target& target, int64_t head_size, int64_t value_size, DType dtype) {
  constexpr int64_t kElementsInRegisters = 64 * 256;
  const int64_t shared_bytes = gpu::plain_tile_bytes_on(target), both = head_size + value_size;
  BackwardSchedule schedule;
  for (const auto& [outer, inner] : {std::pair(64, 64), {64, 32}, {32, 32}, {16, 32}, {8, 32}, {4, 32}}) {
    const auto fits = [&, outer = outer, inner = inner](int64_t visited) {
      return (outer * both + inner * visited) * bytes_of(dtype) + 2 * 4 * outer * inner <= shared_bytes;
    };
    schedule = with_blocks(outer, inner, false, {.warpgroups = 2});
    schedule.loads_twice = !fits(both);
    if (outer * both <= kElementsInRegisters && fits(std::max(head_size, value_size))) break;
  }
  return schedule;
}

// Under a mask the blocks of keys differ in length, and it takes two waves of them to even out.
int shares_to_fill(const Target& target, const ArrayView& q, const ArrayView& k, masking::BlockShape blocks,
                   bool has_mask) {
  constexpr int kFewestSteps = 8;  // that repay a share's own sums
  const int64_t steps = q.shape[1] / std::max<int64_t>(k.shape[1], 1) * ceil_div(q.shape[2], blocks.queries);
  const int64_t indices = k.shape[0] * k.shape[1] * ceil_div(k.shape[2], blocks.keys);
  return gpu::parts_to_fill(int64_t{target.multiprocessors} * (has_mask ? 2 : 1), indices,
                            std::min<int64_t>(steps / kFewestSteps, kMostShares));
}

}  // namespace

BackwardSchedule gpu_backward_schedule(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                       const Demands& demands) {
  const int64_t width = std::max(q.shape[3], v.shape[3]);
  const gpu::Products products = width <= 256 ? gpu::products_on(target, q.dtype) : gpu::Products::Plain;
  std::optional<BackwardSchedule> tensor;
  if (products == gpu::Products::Wgmma) tensor = backward_for_wgmma(target, q, k, v, demands);
  if (products == gpu::Products::Mma) tensor = backward_for_mma(target, q, v, demands);
  BackwardSchedule schedule = tensor.value_or(backward_for_plain_layout(target, q.shape[3], v.shape[3], q.dtype));
  schedule.shares = shares_to_fill(target, q, k, schedule.blocks, demands.has_mask);
  schedule.rows_prepared = kElementsPrepared / std::bit_ceil(std::max<uint32_t>(width, 64));
  return schedule;
}

}  // namespace zellige::attend
