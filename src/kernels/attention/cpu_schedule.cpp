#include "kernels/attention/schedule.h"

namespace zellige::attend {

Schedule cpu_schedule(const std::string&, const ArrayView& q, const ArrayView&, const ArrayView&) {
  return {.blocks = {q.shape[2] <= 16 ? 16 : 64, 64}};
}

}  // namespace zellige::attend
