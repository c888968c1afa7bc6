// From a mask to its visits, on whichever device, with caching.
#pragma once

#include <memory>

#include "kernels/attention/mask_data.h"
#include "kernels/attention/positions.h"
#include "kernels/attention/visits.h"
#include "support/lru_cache.h"

namespace zellige::masking {

// On a GPU, a plan that could need more than this for its bit tiles keeps none.
inline constexpr int64_t kBitPoolBytes = 256 << 20;

struct PlanState {
  explicit PlanState(const Extents& extents) : extents(extents) {}

  Extents extents;
  LruCache<const Visits> visits{16};  // by block shape, device and offset
};

struct Request {
  Extents extents;
  Offset offset;
  BlockShape shape;
  Device device;
  int64_t bit_pool_bytes = kBitPoolBytes;
};

// The mask has no host masks and has passed check_mask. Its tables are on the host or on the request's device, unless
// that is the host. If the result has a `buffer`, read it under a Reading.
std::shared_ptr<const Visits> visits_for(const MaskData& mask, const Request& request, const Stream& stream);

// Lets the work that is enqueued during its life read shared buffers.
class Reading {
 public:
  Reading(Buffers buffers, const Stream& stream);
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;
  ~Reading();

 private:
  Buffers buffers_;
  void* stream_;
};

// The function with all its tables on `device`, for one call.
lang::Function moved_to(Device device, const lang::Function& function, const Stream& stream);

}  // namespace zellige::masking
