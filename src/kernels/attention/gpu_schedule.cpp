#include <algorithm>

#include "kernels/attention/schedule.h"

namespace zellige::attend {

Schedule gpu_schedule(const std::string& target, const ArrayView& q, const ArrayView&, const ArrayView& v) {
  const int64_t width = std::max(q.shape[3], v.shape[3]);
  if (target != "sm_90a" || q.dtype == DType::F32) return {.blocks = {width <= 128 ? 32 : 16, 32}, .heads_together = 4};
  const masking::BlockShape blocks{width <= 256 ? 128 : 64, width <= 128 ? 128 : width <= 256 ? 64 : 32};
  return {blocks, 4, true, {.dynamic = true, .warpgroups = 2, .stages = 2}};
}

}  // namespace zellige::attend
