// Finds the pairs at which a mask or a score function depends on a read beyond a table (zellige/analysis.h).
#pragma once

#include <optional>
#include <vector>

#include "masks/planner.h"
#include "masks/sequences.h"

namespace zellige::masking {

// All the pairs that a mask is asked about.
struct Pairs {
  Extents extents;
  Offset offset;
  std::optional<ArrayView> kv_lens;  // [B]
  const Sequences* sequences =
      nullptr;  // if the samples are packed. The arrays then hold one sample of all their tokens
};

struct Pair {
  int64_t b = 0, h = 0, row = 0, key = 0;
};

// From a place in the arrays to one in its sequence, if the samples are packed, and back. These read the host's arrays.
Pair within_sequence(const Pair& pair, const Sequences* sequences);
Pair in_arrays(const Pair& pair, const Sequences* sequences);

// A pair at which `wanted`, a function of a mask's parameters, is true, and `also` too. All they read is on the host.
std::optional<Pair> find_pair(const lang::Function& wanted, const std::optional<lang::Function>& also,
                              const Pairs& pairs);

// The same search on the device of these arrays, which are [B, H, S, any]. For each pair, it fills the query's row in
// each of `by_query`, and the key's in each of `by_key`, with NaN.
void fill_pairs_with_nan(const lang::Function& wanted, const Pairs& pairs, const std::vector<ArrayView>& by_query,
                         const std::vector<ArrayView>& by_key, const Stream& stream);

}  // namespace zellige::masking
