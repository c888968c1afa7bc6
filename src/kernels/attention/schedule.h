// The sizes and choices that fit attention's one algorithm to a target.
#pragma once

#include <algorithm>
#include <optional>

#include "masks/visits.h"
#include "zellige/language.h"

namespace zellige::attend {

struct Schedule {
  masking::BlockShape blocks;
  // Work goes out longest first within this many heads: few enough for their keys and values to stay in cache.
  int heads_together = 1;
  // Whether the softmax's weights are rounded to the values' dtype, which tensor cores need.
  bool narrow_weights = false;
  // With `skips_ones`, a row's peak follows only those scores that would weigh much, so most steps have a decay of 1.
  lang::Schedule grid{.dynamic = true};
  // For short runs of queries. A tile's rows then hold this many heads of one group for each query, which read each key
  // once.
  int heads_packed = 1;
  // The keys are cut into pieces until there are about this many indices, for a second grid to merge; 0 for never.
  int indices_wanted = 0;
  bool cuts_short_blocks = false;  // see short_blocks.h
  int most_visits = 0;             // forward: if the keys are so few, the compiler is told; 0 for any number
  bool overlaps_steps = true;      // forward: a step's softmax runs under the product of the step before
  // Backward: dQ comes from a grid by queries, which takes two more products, but keeps no float32 sum in memory.
  // Tables' gradients are then summed as integers, so no order of floats is left to chance.
  bool has_two_passes = false;

  int rows() const { return blocks.queries * heads_packed; }
  // Of the forward pass, before any keys are cut.
  int64_t indices(const ArrayView& q) const {
    return q.shape[0] * q.shape[1] / heads_packed * ceil_div(q.shape[2], blocks.queries);
  }
  bool operator==(const Schedule&) const = default;
};

inline constexpr int kFewQueries = 16;
inline constexpr int kMostShares = 256;

// The most heads that divide the group and, with `queries` each, fit in `rows`.
inline int heads_to_pack(const ArrayView& q, const ArrayView& k, int queries, int rows) {
  const int64_t group = q.shape[1] / std::max<int64_t>(k.shape[1], 1);
  int heads = std::max(rows / queries, 1);
  while (group % heads != 0) --heads;
  return heads;
}

// Where dV's product stands in a step of the backward pass.
enum class DvOrder : uint8_t {
  First,    // as soon as the weights are there
  AfterDs,  // so that fewer tiles are held at once, and it runs while warpgroups wait for each other's dS
  Last,     // so that it runs while dQ leaves
};

// The backward pass. Its blocks go by keys, and the queries in one are a multiple of 32.
struct BackwardSchedule : Schedule {
  masking::BlockShape query_blocks;  // for the grid by queries
  lang::Schedule query_grid{.dynamic = true};
  int rows_prepared = 64;  // queries in a tile of the elementwise grids
  // Whether one index takes all the keys of a key head in turn, so that the adds into dQ have a fixed order and stay in
  // one cache. If it is set, the kernel reads it at run time, so that a short last batch costs no compile.
  std::optional<bool> sequential_keys;
  // A visit loads its first operand again for its last product, and so never holds two at once.
  bool loads_twice = false;
  DvOrder dv_order = DvOrder::First;
  bool adds_dq_at_once = false;  // where products block, the adds then travel under those that follow
  bool sums_in_dq = false;       // which must be float32 and in the kernel's order, and then needs no scratch
  // How many indices share the visits of each block of keys, each with a sum of its own for a later grid to add up.
  int shares = 1;

  bool operator==(const BackwardSchedule&) const = default;
};

// What a GPU's schedule needs to know of a call, beside its sizes.
struct Demands {
  bool has_mask = false, mask_reads_head = false;
  bool is_heavy = false;  // a score function, a soft cap or dropout takes registers of its own
  bool deterministic = false;
};

// q, k and v are [B, H, S, D]. Every distinct schedule is a compile, so lengths should fall into only a few classes.
Schedule cpu_schedule(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView& v);
// The tiles that fit the GPU, and then the same adjusted to fill it.
Schedule gpu_tiles(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView& v);
Schedule gpu_schedule(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView& v,
                      const Demands& demands);
// If `deterministic`, the choice must not depend on the number of threads.
BackwardSchedule cpu_backward_schedule(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                       bool deterministic, bool has_mask);
BackwardSchedule gpu_backward_schedule(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                       const Demands& demands);

}  // namespace zellige::attend
