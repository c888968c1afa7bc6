// What is derived from a mask is kept in its plan or, if the mask reads no array, by the process.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "masks/planner.h"
#include "zellige/cache.h"

namespace zellige::masking {

struct Sorting;

inline constexpr size_t kDerivationsKept = 16;

struct PlanState {
  explicit PlanState(const Extents& extents) : extents(extents) {}

  Extents extents;
  // The last q_offset at which the mask was found to depend on no read beyond a table.
  std::atomic<int64_t> sound_offset = INT64_MIN;
  LruCache<const Visits> visits{kDerivationsKept};     // by block shape, device and offset
  LruCache<const Sorting> sortings{kDerivationsKept};  // by offset
};

// The mask has no host masks and has passed check_mask. Otherwise as plan_visits. The tokens stay in their order.
std::shared_ptr<const Visits> visits_for(const MaskData& mask, const Request& request, const Stream& stream);

// What tells this use of the mask from others in its cache. None if it reads arrays that may change.
std::optional<std::string> cache_key(const MaskData& mask, const Extents& extents, const Offset& offset);

// Looks up something that lies on `device`, and completes the key under which to insert it if it is missing.
template <class Value>
std::shared_ptr<Value> find_on(Device device, const Stream& stream, LruCache<Value>& cache, std::string& key) {
  if (!device.is_cuda()) return cache.find(key.insert(0, "cpu "));
  if (std::shared_ptr<Value> found = cache.find(key.insert(0, std::to_string(device.index) + " "))) return found;
  // What is made during a capture exists only in the graph's replays.
  const std::optional<uint64_t> capture = capture_id(device, stream);
  return capture ? cache.find(key.insert(0, "capture " + std::to_string(*capture) + " ")) : nullptr;
}

// A copy of a table that outlasts the call. On a GPU its memory is added to `buffers`.
Array snapshot(const Array& table, Device device, Buffers& buffers, const Stream& stream);

}  // namespace zellige::masking
