#include "kernels/attention/schedule.h"
#include "runtime/executable.h"

namespace zellige::attend {

BackwardSchedule cpu_backward_schedule(const std::string&, const ArrayView&, const ArrayView& k, const ArrayView&,
                                       bool deterministic) {
  constexpr int kHeadsThatFillMostMachines = 8;
  const int64_t heads = k.shape[0] * k.shape[1], threads = runtime::cpu_threads();
  BackwardSchedule schedule{{.blocks = {64, 64, true}}};
  schedule.sequential_keys =
      deterministic ? heads >= kHeadsThatFillMostMachines : heads % threads == 0 || heads >= 4 * threads;
  return schedule;
}

}  // namespace zellige::attend
