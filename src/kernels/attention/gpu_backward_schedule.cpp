// The first of a few block shapes that fits the registers and the shared memory. None has been timed on a GPU.
#include <algorithm>
#include <bit>

#include "kernels/attention/schedule.h"

namespace zellige::attend {
namespace {

constexpr int kHeadsTogether = 4;
constexpr int kElementsPrepared = 4096;  // 32 for each thread, all in flight at once

// A block holds the gradients of `outer` positions, and visits `inner` of the other kind at a time.
BackwardSchedule with_blocks(int outer, int inner, bool narrow_weights, const lang::Schedule& grid) {
  return {{{inner, outer, true}, kHeadsTogether, narrow_weights, grid}, {outer, inner}, grid};
}

// Two warpgroups hold dK and dV in at most 128 registers a thread: 64 keys each, or half the columns of the same 64.
BackwardSchedule for_tensor_cores(int64_t width) {
  return with_blocks(width <= 128 ? 128 : 64, 64, true, {.dynamic = true, .warpgroups = 2, .stages = 2});
}

// Shared memory holds both of the block's own operands, one or both of a visit's, and two tiles of float32 weights.
BackwardSchedule for_plain_layout(const std::string& target, int64_t head_size, int64_t value_size, DType dtype) {
  constexpr int64_t kElementsInRegisters = 64 * 256;
  const int64_t shared_bytes = (target == "sm_75" ? 60 : 92) * 1024, both = head_size + value_size;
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

}  // namespace

BackwardSchedule gpu_backward_schedule(const std::string& target, const ArrayView& q, const ArrayView&,
                                       const ArrayView& v) {
  const int64_t width = std::max(q.shape[3], v.shape[3]);
  const bool tensor_cores = target == "sm_90a" && q.dtype != DType::F32 && width <= 256;
  BackwardSchedule schedule =
      tensor_cores ? for_tensor_cores(width) : for_plain_layout(target, q.shape[3], v.shape[3], q.dtype);
  schedule.rows_prepared = kElementsPrepared / std::bit_ceil(std::max<uint32_t>(width, 64));
  return schedule;
}

}  // namespace zellige::attend
