// Splits of 256 and of 1,024 keys were no faster on an H100.
#include <algorithm>
#include <bit>

#include "attention/schedule.h"
#include "gpu_traits.h"
#include "paged/schedule.h"

namespace zellige::paged {
namespace {

using gpu::kWarpgroupRows;

constexpr int kShortestSplit = 512;  // keys
constexpr int kBlocksAtOnce = 256;   // nearly two on each of Hopper's 132 multiprocessors

bool has_one_dtype(const Model& model) { return model.has_fp8_cache() || model.cache_dtype == model.dtype; }

bool uses_wgmma(const Target& target, const Model& model) {
  return has_one_dtype(model) && gpu::products_on(target, model.dtype) == gpu::Products::Wgmma;
}

Tiling like_attention(const Target& target, const Model& model, int queries) {
  const auto like = [&](int width) {
    return ArrayView(nullptr, has_one_dtype(model) ? model.dtype : DType::F32, {1, 1, queries, width});
  };
  const AllowTf32 precision(AllowTf32::is_allowed() && has_one_dtype(model));  // tensor cores take no mixture
  attend::Schedule schedule =
      attend::gpu_tiles(target, like(model.head_size), like(model.head_size), like(model.value_size()));
  // Keys and values that come from one array share a ring, which needs the stages of both of attention's.
  if (uses_wgmma(target, model) && !model.is_separate()) schedule.grid.stages *= 2;
  // Without TMA the keys pass through registers too, or their pages do.
  if (model.page_size % 8 != 0 || !uses_wgmma(target, model)) schedule.blocks.keys = std::min(schedule.blocks.keys, 64);
  return {schedule.blocks.queries, schedule.blocks.keys, schedule.narrow_weights, schedule.grid};
}

// Memory bounds a decode. With mma.sync its blocks are small, and several share a multiprocessor. With wgmma two blocks
// share a multiprocessor, so that one loads while the other starts or ends a piece, and the ring takes all that the
// queries and the widened tiles leave of a block's half.
Tiling decode_tiling(const Target& target, const Model& model) {
  constexpr int kSharedBytes = 112 * 1024, kTileBytes = 16 * 1024;
  const Tiling usual = like_attention(target, model, model.group);
  const int width = std::max(model.head_size, model.value_size());
  if (!uses_wgmma(target, model) || width > 128) return usual;
  const int line_bytes = 2 * static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max(width, 64))));
  const int ring_bytes = kSharedBytes - kWarpgroupRows * line_bytes - (model.has_fp8_cache() ? 2 * kTileBytes : 0);
  const int stages = ring_bytes / (model.has_fp8_cache() ? kTileBytes / 2 : kTileBytes) / (model.is_separate() ? 2 : 1);
  return {kWarpgroupRows, kTileBytes / line_bytes, true, {.dynamic = true, .warpgroups = 1, .stages = stages}};
}

}  // namespace

Schedule gpu_schedule(const Target& target, const Model& model) {
  const Tiling decode = decode_tiling(target, model);
  return {.few_queries = 16,
          .decode = decode,
          .shortest_split = kShortestSplit / decode.keys,
          .most_splits = std::clamp(kBlocksAtOnce / model.kv_heads, 16, 128),
          .decode_workers = 8 * kBlocksAtOnce,
          .prefill = like_attention(target, model, 1024),
          .heads_together = 4,
          .merged_together = 32,
          .merge_workers = 2048,
          .planned_together = 128};
}

}  // namespace zellige::paged
