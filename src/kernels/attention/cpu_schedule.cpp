#include "kernels/attention/schedule.h"

namespace zellige::attend {

// 64 x 64 is as fast as any larger block, and finer for masks. A few queries get a smaller one, in which the back end
// runs its lanes along the keys.
Schedule cpu_schedule(const std::string&, const ArrayView& q, const ArrayView&, const ArrayView&) {
  const int64_t length = q.shape[2];
  const int queries = length <= 4 ? 4 : length <= 16 ? 8 : length <= 32 ? 32 : 64;
  return {.blocks = {queries, 64}};
}

}  // namespace zellige::attend
