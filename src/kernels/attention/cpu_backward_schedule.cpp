#include "attention/schedule.h"
#include "zellige/target.h"

namespace zellige::attend {

// Blocks of 128 keys are 5% faster than those of 64, but a mask hides fewer of them.
BackwardSchedule cpu_backward_schedule(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView&,
                                       bool deterministic, bool has_mask) {
  constexpr int kHeadsThatFillMostMachines = 8;
  const int64_t heads = k.shape[0] * k.shape[1], threads = cpu_threads();
  BackwardSchedule schedule{{.blocks = {64, has_mask ? 64 : 128, true}, .cuts_short_blocks = true}};
  schedule.narrow_weights = q.dtype == DType::BF16 && target.has_bfloat16_products();
  schedule.sums_in_dq = q.dtype == DType::F32;
  schedule.sequential_keys =
      deterministic ? heads >= kHeadsThatFillMostMachines : heads % threads == 0 || heads >= 4 * threads;
  return schedule;
}

}  // namespace zellige::attend
