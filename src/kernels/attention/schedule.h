// The sizes and choices that fit attention's one algorithm to a target.
#pragma once

#include <string>

#include "kernels/attention/visits.h"
#include "zellige/language.h"

namespace zellige::attend {

struct Schedule {
  masking::BlockShape blocks;
  // Work goes out longest first within this many heads: few enough for their keys and values to stay in cache.
  int heads_together = 1;
  // Whether the softmax's weights are rounded to the values' dtype, which tensor cores need.
  bool narrow_weights = false;
  lang::Schedule grid{.dynamic = true};
};

// q, k and v are [B, H, S, D]. Every distinct schedule is a compile, so lengths should fall into only a few classes.
Schedule cpu_schedule(const std::string& target, const ArrayView& q, const ArrayView& k, const ArrayView& v);
Schedule gpu_schedule(const std::string& target, const ArrayView& q, const ArrayView& k, const ArrayView& v);

}  // namespace zellige::attend
