// The first of a few block shapes that fits the registers and the shared memory. gpu_choices.h has others.
#include <algorithm>
#include <optional>

#include "attention/forward.h"
#include "attention/gpu_choices.h"
#include "gpu_traits.h"

namespace zellige::attend {
namespace {

using gpu::kWarpgroupRows;
using gpu::padded;
using masking::BlockShape;

constexpr int kHeadsTogether = 4;
constexpr int kIndicesWanted = 1024;  // several for each multiprocessor
constexpr int kStages = 2;
// The keys that repay a whole tile of sums on its way to the merge, or a gather of packed queries.
constexpr int kLongPiece = 1024;

// Each warpgroup takes 64 queries. It holds their output, one visit's scores, and the weights of the visit before.
// Values too wide for that are split by columns.
Schedule for_wgmma(int64_t q_len, int64_t head_size, int64_t value_size) {
  constexpr int64_t kSharedBytes = 216 * 1024;
  const bool by_columns = value_size > 256;
  BlockShape blocks{by_columns || q_len <= kWarpgroupRows ? kWarpgroupRows : 2 * kWarpgroupRows,
                    value_size <= 128 ? 128 : 64};
  const auto bytes = [&] {
    return 2 * (blocks.queries * padded(head_size) + kStages * blocks.keys * (padded(head_size) + padded(value_size)));
  };
  while (bytes() > kSharedBytes && blocks.keys > masking::kWordBits) blocks.keys /= 2;
  if (bytes() > kSharedBytes) blocks.queries = kWarpgroupRows;
  const int warpgroups = by_columns ? 2 : blocks.queries / kWarpgroupRows;
  Schedule schedule{blocks, kHeadsTogether, true, {.dynamic = true, .warpgroups = warpgroups, .stages = kStages}};
  schedule.grid.skips_ones = q_len > kWarpgroupRows && value_size > 64 && !by_columns;
  return schedule;
}

// With narrow heads the softmax takes longer than the products, and a third warpgroup hides more of it than a pipeline
// does. As blocks of their own they also cover each other's starts and ends. Head sizes up to 32 have not been timed
// so.
Schedule for_narrow_heads() {
  const lang::Schedule grid{.dynamic = true, .warpgroups = 1, .stages = 1, .blocks_at_once = 3};
  return {.blocks = {kWarpgroupRows, 128},
          .heads_together = kHeadsTogether,
          .narrow_weights = true,
          .grid = grid,
          .overlaps_steps = false};
}

// Keys and values have one stage each, and each lands while the other is multiplied. A warp with 32 queries uses each
// piece of them twice. A multiprocessor needs eight warps, so a block of four takes at most half of its shared memory.
std::optional<Schedule> for_mma(const Target& target, int64_t q_len, int64_t head_size, int64_t value_size,
                                DType dtype) {
  struct Choice {
    BlockShape blocks;
    int warpgroups, sharing;  // the blocks on a multiprocessor
  };
  constexpr int kRegistersForTiles = 192;
  constexpr Choice kChoices[] = {{{128, 128}, 1, 2}, {{128, 64}, 1, 2}, {{64, 64}, 1, 2}, {{128, 64}, 2, 1},
                                 {{128, 32}, 2, 1},  {{64, 32}, 1, 1},  {{32, 32}, 1, 1}};
  for (const auto& [blocks, warpgroups, sharing] : kChoices) {
    const int64_t elements =
        blocks.queries * padded(head_size) + blocks.keys * (padded(head_size) + padded(value_size));
    const int64_t registers =
        blocks.queries * (padded(value_size) + blocks.keys) / (gpu::kWarpgroupThreads * warpgroups);
    const bool fits =
        sharing * elements * bytes_of(dtype) <= gpu::tile_bytes_on(target) && registers <= kRegistersForTiles;
    if (fits && (blocks.queries <= kWarpgroupRows || q_len > kWarpgroupRows))
      return Schedule{blocks, kHeadsTogether, true, {.dynamic = true, .warpgroups = warpgroups, .stages = 1}};
  }
  return std::nullopt;
}

// Shared memory holds the queries, the float32 weights, and the keys or the values.
Schedule for_plain_layout(const Target& target, int64_t q_len, int64_t width, DType dtype) {
  const int64_t shared_bytes = gpu::plain_tile_bytes_on(target);
  for (const BlockShape blocks : {BlockShape{64, 64}, BlockShape{32, 32}}) {
    const int64_t bytes = (blocks.queries + blocks.keys) * width * bytes_of(dtype) + 4 * blocks.queries * blocks.keys;
    if (q_len > 16 && blocks.queries * width <= 8192 && bytes <= shared_bytes) {
      return {blocks, kHeadsTogether, false, {.warpgroups = 2}};
    }
  }
  return {{8, 32}, kHeadsTogether, false, {.warpgroups = 1}};
}

Schedule for_length(const Target& target, int64_t q_len, const ArrayView& q, const ArrayView& v) {
  const gpu::Products products = gpu::products_on(target, q.dtype);
  std::optional<Schedule> tensor;
  if (products == gpu::Products::Wgmma) tensor = for_wgmma(q_len, q.shape[3], v.shape[3]);
  if (products == gpu::Products::Mma) tensor = for_mma(target, q_len, q.shape[3], v.shape[3], q.dtype);
  return tensor.value_or(for_plain_layout(target, q_len, std::max(q.shape[3], v.shape[3]), q.dtype));
}

Schedule for_few_queries(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView& v) {
  const int64_t length = q.shape[2];
  Schedule schedule = for_length(target, length, q, v);
  schedule.indices_wanted = kIndicesWanted;
  const int queries = length == 1 ? 1 : length <= 4 ? 4 : kFewQueries;
  schedule.heads_packed = heads_to_pack(q, k, queries, schedule.blocks.queries);
  if (schedule.heads_packed > 1) {
    schedule.blocks.queries = queries;
  } else if (schedule.narrow_weights && gpu::products_on(target, q.dtype) == gpu::Products::Mma) {
    schedule.blocks.queries = kFewQueries;
  }
  return schedule;
}

// A chunk that would leave rows of a tile idle fills them with other heads of its group.
std::optional<Schedule> with_packed_heads(const Target& target, const ArrayView& q, const ArrayView& k,
                                          const ArrayView& v) {
  if (q.shape[2] > kWarpgroupRows || k.shape[2] < kLongPiece) return std::nullopt;
  const int queries = q.shape[2] <= 32 ? 32 : kWarpgroupRows;
  const int heads = heads_to_pack(q, k, queries, for_length(target, 2 * kWarpgroupRows, q, v).blocks.queries);
  if (heads == 1) return std::nullopt;
  Schedule schedule = for_length(target, int64_t{queries} * heads, q, v);
  schedule.heads_packed = heads_to_pack(q, k, queries, schedule.blocks.queries);
  schedule.blocks.queries = queries;
  return schedule;
}

}  // namespace

Schedule gpu_tiles(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView& v) {
  return q.shape[2] <= kFewQueries ? for_few_queries(target, q, k, v) : for_length(target, q.shape[2], q, v);
}

Schedule gpu_schedule(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView& v,
                      const Demands& demands) {
  const int64_t length = q.shape[2];
  Schedule schedule = gpu_tiles(target, q, k, v);
  if (length <= kFewQueries) return schedule;
  if (!demands.mask_reads_head) schedule = with_packed_heads(target, q, k, v).value_or(schedule);
  if (gpu::products_on(target, q.dtype) == gpu::Products::Wgmma && length > kWarpgroupRows) {
    const int64_t width = std::max(q.shape[3], v.shape[3]);
    if (width > 32 && width <= 64 && !demands.is_heavy) schedule = for_narrow_heads();
    apply_gpu_choices(Pass::Forward, width, schedule);
  }

  // Two or more blocks of one warpgroup share a multiprocessor.
  const int sharing = schedule.grid.warpgroups == 1 ? std::max(schedule.grid.blocks_at_once, 2) : 1;
  const int slots = target.multiprocessors * sharing;
  const int64_t indices = schedule.indices(q);
  const int pieces = gpu::parts_to_fill(slots, indices, std::min<int64_t>(k.shape[2] / kLongPiece, kMostPieces));
  if (pieces > 1) schedule.indices_wanted = static_cast<int>(indices * pieces);
  return schedule;
}

}  // namespace zellige::attend
