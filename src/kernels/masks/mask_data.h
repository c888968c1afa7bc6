#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "zellige/masks.h"
#include "zellige/memory.h"

namespace zellige::masking {

struct PlanState;

// The parameters of a mask's function. kRow is the query's place in the call, and kQuery is that plus q_offset.
enum Parameter : uint8_t { kBatch, kHead, kQuery, kKey, kRow, kParameters };

using Buffers = std::vector<KeptBuffer>;

struct MaskData {
  // After the parameters above it takes one bool for each host mask: that mask's answer.
  lang::Function function;
  std::vector<HostMask> host_masks;
  std::vector<std::array<int64_t, 4>> dense_shapes;
  bool holds_host_answers = false;  // a plan's, which are right only without an offset
  Buffers buffers;                  // a plan's copies of tables on a GPU
  std::shared_ptr<PlanState> plan;
  // The user's keys to sort by, over the parameters above: none, or that of the queries and that of the keys.
  std::vector<lang::Function> sort_keys;
  bool seeks_sort_keys = true;  // in `function`, if there are none

  // `function`, then the sort keys.
  std::vector<lang::Function> functions() const;
  // As in a plan of no mask, which is worth nothing more once its sizes have been checked.
  // One that forbids sorting still does something: that carries over to segment ids.
  bool does_nothing() const;
  void replace_tables(const std::function<Array(const Array&)>& replace);

  // Null if every key is visible.
  static const MaskData* of(const Mask& mask) { return mask.data_.get(); }
  // With a function even then.
  static MaskData copy_of(const Mask& mask);
  static Mask wrap(MaskData data);
  // `body` gets the parameters above, and `extra` bools.
  static lang::Function trace(const lang::Function::Body& body, size_t extra = 0);
};

// The sizes that a mask is applied to. A plan may leave out the first two.
struct Extents {
  std::optional<int64_t> batch, heads;
  int64_t q_len = 0, kv_len = 0;
};

// Refuses a mask that does not fit these sizes. `offset` is left out if it is an array.
void check_mask(const MaskData& mask, const Extents& extents, std::optional<int64_t> offset, std::string_view op);

// Refuses a plan that was made for other sizes.
void check_plan(const PlanState& plan, const Extents& extents, std::string_view op);

// q_ids[b, row] == kv_ids[b, j], where B may be left out.
Mask same_segment(const ArrayView& q_ids, const ArrayView& kv_ids);

}  // namespace zellige::masking
