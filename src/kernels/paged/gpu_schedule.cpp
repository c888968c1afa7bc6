// The tiles are those of attention on contiguous arrays. None has been timed on a GPU.
#include <algorithm>

#include "kernels/attention/schedule.h"
#include "kernels/paged/schedule.h"

namespace zellige::paged {
namespace {

constexpr int kShortestSplit = 512;  // keys

Tiling tiling_for(const std::string& target, const Model& model, int queries) {
  const DType dtype = model.has_fp8_cache() || model.cache_dtype == model.dtype ? model.dtype : DType::F32;
  const ArrayView like(nullptr, dtype, {1, 1, queries, model.head_size});
  const attend::Schedule schedule = attend::gpu_schedule(target, like, like, like);
  return {schedule.blocks.queries, schedule.blocks.keys, schedule.narrow_weights, schedule.grid};
}

}  // namespace

Schedule gpu_schedule(const std::string& target, const Model& model) {
  const Tiling decode = tiling_for(target, model, model.group);
  return {.few_queries = 16,
          .decode = decode,
          .shortest_split = kShortestSplit / decode.keys,
          .most_splits = std::clamp(256 / model.kv_heads, 16, 64),
          .decode_workers = 4096,
          .prefill = tiling_for(target, model, 1024),
          .heads_together = 4,
          .merged_together = 32,
          .merge_workers = 2048,
          .planned_together = 128};
}

}  // namespace zellige::paged
