// From a mask to its visits, on whichever device. plan_cache.h keeps them.
#pragma once

#include <memory>

#include "masks/mask_data.h"
#include "masks/positions.h"
#include "masks/visits.h"

namespace zellige::masking {

// On a GPU, a plan that could need more than this for its bit tiles keeps none.
inline constexpr int64_t kBitPoolBytes = 256 << 20;

struct Request {
  Extents extents;
  Offset offset;
  BlockShape shape;
  Device device;
  int64_t bit_pool_bytes = kBitPoolBytes;
  // What the call's queries take. A GPU's pools keep in proportion to that, and so do not grow with length squared.
  std::optional<int64_t> query_bytes;
  // Of packed sequences, on the device: their blocks of this shape (sequences.h), which are then the rows.
  std::optional<ArrayView> sequence_blocks;
};

// How many samples and heads a function can tell apart; 1 stands for all of them.
struct Planes {
  int64_t batch = 1, heads = 1;
};
Planes planes_of(const lang::Function& function, const Extents& extents, const Offset& offset);

int count_tables(const lang::Function& function);
// Whether the host would have to wait for something that it reads.
bool reads_device(const lang::Function& function, const Offset& offset = {});

// The mask's tables are on the host or on the request's device, unless that is the host. Visits that outlast their call
// on a GPU have a `buffer`, which is to be read under a Reading.
Visits plan_visits(const lang::Function& mask, const Request& request, const Stream& stream, bool outlasts_call);
// A copy, for one call, of visits that were planned on the host.
Visits upload_visits(const Visits& visits, const lang::Function& mask, const Request& request, const Stream& stream);

// Keys for the average query.
struct Workload {
  double visited = 0, visible = 0;
};
// An estimate from a few rows of blocks, on the host. No size may be 0.
Workload sample_workload(const lang::Function& mask, const Extents& extents);

// How many blocks of the average row bounds leave open; likewise an estimate. It evaluates no pair.
double sample_open_blocks(const lang::Function& mask, const Extents& extents, const Offset& offset);

// The function with all its tables on `device`, for one call.
lang::Function moved_to(Device device, const lang::Function& function, const Stream& stream);

}  // namespace zellige::masking
