#include <algorithm>

#include "kernels/paged/schedule.h"

namespace zellige::paged {

Schedule cpu_schedule(const std::string&, const Model& model) {
  return {.few_queries = 16,
          .decode = {std::min(model.group, 128), 64},
          .shortest_split = 8,
          .most_splits = std::clamp(256 / model.kv_heads, 16, 64),
          .decode_workers = 2048,
          .prefill = {64, 64},
          .heads_together = 1,
          .merged_together = 4,
          .merge_workers = 256,
          .planned_together = 32};
}

}  // namespace zellige::paged
