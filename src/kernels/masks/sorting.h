// Whether to sort a mask's tokens, by what, and the mask as it is afterwards.
#pragma once

#include <memory>
#include <string>

#include "masks/token_order.h"
#include "zellige/cache.h"

namespace zellige::masking {

// What sorting must repay, counted in pairs of a query and a key. The defaults are a CPU's.
struct SortingCosts {
  double query = 16, key = 32;  // of moving one token's rows there, and its results back
  double head = 0;              // the least that is worth saving in each head
};

struct Sorting {
  Orders orders;
  Mask mask;  // over places in those orders, with any offset built in
  std::string description;
  int64_t heads_sharing_keys = 0;  // each run of so many heads has one order of keys; 0 for all
  // For one that was chosen: by which of the mask's keys, and the pairs that it saves in each head.
  KeyChoice choice;
  double pairs_saved = 0;

  struct Upload {
    Orders orders;
    Buffers buffers;
  };
  mutable LruCache<const Upload> uploads{16};  // by GPU
};

// Null if the tokens are best left as they are. The mask has passed check_mask. The result lies on the host unless
// sorting needs arrays that are on the tokens' device.
std::shared_ptr<const Sorting> sorting_for(const MaskData& mask, const Tokens& tokens, const Stream& stream,
                                           const SortingCosts& costs = {});

// Read them under a Reading of the buffers.
Sorting::Upload orders_on(Device device, const Sorting& sorting, const Stream& stream);

}  // namespace zellige::masking
