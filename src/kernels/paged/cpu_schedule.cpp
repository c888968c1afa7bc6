#include <algorithm>

#include "paged/schedule.h"
#include "zellige/target.h"

namespace zellige::paged {

// A small head group is bound by memory, where one head's rows lie far apart. So a piece takes many heads through each
// block, and a block is short enough to be read where it lies in a page of 16.
Schedule cpu_schedule(const Target& target, const Model& model) {
  const bool streams = model.group <= 8;
  int heads = streams ? std::min(model.kv_heads, 16) : 1;
  while (model.kv_heads % heads != 0) --heads;
  const int keys = streams ? 16 : 64;
  const bool narrow = target.has_bfloat16_products() && model.dtype == DType::BF16 &&
                      (model.cache_dtype == DType::BF16 || model.has_fp8_cache());
  return {.few_queries = 16,
          .decode = {std::min(model.group, 128), keys, narrow && !streams},
          .shortest_split = 512 / keys,
          .most_splits = std::clamp(256 * heads / model.kv_heads, 16, 64),
          .decode_workers = 2048,
          .prefill = {64, 64, narrow},
          .heads_together = 1,
          .merged_together = 4,
          .merge_workers = 256,
          .planned_together = 32,
          .decode_heads = heads};
}

}  // namespace zellige::paged
