// Planning on a GPU, or for a recording. All rows are planned at once, and the tables are used as the kernel leaves
// them, since packing them would mean waiting. So their sizes are fixed beforehand:
//
// - Bit tiles get room for every block, or none. Without them, attention evaluates the mask in partly masked blocks.
// - Visits get room for every block if that fits a pool. Otherwise the rows are counted and take the pool in turn.
#include <algorithm>

#include "masks/plan_launcher.h"
#include "zellige/analysis.h"
#include "zellige/target.h"

namespace zellige::masking {
namespace {

constexpr int64_t kSmallestBitPool = 4 << 20;
// The pool of visits.
constexpr int64_t kSmallestPool = 1 << 19, kLargestPool = 1 << 29, kPooledPerRow = 256, kPooledPerEntry = 4;
constexpr int64_t kQueryBytesPerVisit = 64;

// It cannot wait for a count, so it goes by what is known: the sizes of the call, and of the mask's tables.
int64_t pool_of_visits(const PlanLauncher& planner) {
  int64_t visits = std::max({kSmallestPool, kPooledPerRow * planner.row_count(),
                             planner.request.query_bytes.value_or(0) / kQueryBytesPerVisit});
  for (const Argument& capture : planner.mask.captures()) {
    if (const auto* table = std::get_if<ArrayView>(&capture))
      visits = std::max(visits, kPooledPerEntry * std::min(table->size(), kLargestPool));
  }
  const BlockShape& shape = planner.request.shape;
  const int64_t query_blocks = shape.by_keys ? planner.inner_blocks : planner.outer_blocks;
  double listed = 0;
  for (const auto& [table, size] : analysis::list_reads(planner.mask)) {
    const int64_t lists = table.rank > 1 ? table.shape[table.rank - 2] : 1, slots = table.shape[table.rank - 1];
    listed += static_cast<double>(planner.planes.batch * planner.planes.heads * (query_blocks + lists)) *
              static_cast<double>(slots * (ceil_div(size, shape.keys) + 1));
  }
  return static_cast<int64_t>(std::min<double>(static_cast<double>(visits) + listed, kLargestPool));
}

}  // namespace

Visits plan_on_device(PlanLauncher planner, bool outlasts_call) {
  const Device device = planner.request.device;
  const int64_t blocks = planner.row_count() * planner.inner_blocks, pool = pool_of_visits(planner);
  const int64_t bit_pool = std::min(planner.request.bit_pool_bytes,
                                    std::max(kSmallestBitPool, planner.request.query_bytes.value_or(INT64_MAX)));
  const bool has_bits = blocks * planner.tile_size() * static_cast<int64_t>(sizeof(int32_t)) <= bit_pool;
  const bool is_counted = !has_bits && blocks > pool;
  Visits visits = planner.allocate(planner.row_count(), is_counted ? pool + planner.inner_blocks : blocks,
                                   has_bits ? blocks : 0, device, outlasts_call);
  visits.has_bits = has_bits;
  planner.prepare(device, is_counted);
  const Array places = is_counted || is_precompiling() ? planner.allocate_places(planner.row_count(), device) : Array();
  if (is_counted) planner.launch(visits, {.rows = planner.row_count(), .places = places, .job = Job::Count});
  if (is_counted || is_precompiling()) {
    const Kernel kernel = placing_kernel(planner.request.shape.inner());
    const std::vector<Argument> arguments{places, visits.starts, visits.tiles, pool};
    is_counted ? kernel(arguments, planner.stream) : kernel.precompile(arguments);
  }
  planner.launch(visits, is_counted ? PlanLaunch{.rows = planner.row_count(), .places = places, .every_block = pool}
                                    : PlanLaunch{.rows = planner.row_count()});
  return planner.finish(visits);
}

}  // namespace zellige::masking
