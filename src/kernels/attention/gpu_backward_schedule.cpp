#include <algorithm>

#include "kernels/attention/schedule.h"

namespace zellige::attend {

BackwardSchedule gpu_backward_schedule(const std::string& target, const ArrayView& q, const ArrayView&,
                                       const ArrayView& v, bool) {
  const int64_t width = std::max(q.shape[3], v.shape[3]);
  if (target != "sm_90a" || q.dtype == DType::F32 || width > 256) {
    const int outer = width <= 128 ? 32 : 8;
    return {{{32, outer, true}, 4, false, {.warpgroups = 2}}, {outer, 32}, {.warpgroups = 2}, 16};
  }
  const lang::Schedule grid{.dynamic = true, .warpgroups = 2, .stages = 2};
  const int outer = width <= 128 ? 128 : 64;
  return {{{64, outer, true}, 4, true, grid}, {outer, 64}, grid, 16};
}

}  // namespace zellige::attend
