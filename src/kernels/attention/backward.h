#pragma once

#include <vector>

#include "attention/variant.h"
#include "zellige/kernel.h"

namespace zellige::attend {

// What the backward pass needs to know of each query. A weight is exp(score + shift - remainder), or, where the
// exponent is fused, exp2(log2(e) * score + shift).
enum RowStatistic : uint8_t { kShift, kRemainder, kDelta, kRowStatistics };

struct BackwardVariant {
  BackwardSchedule schedule;
  // For each gradient wanted, the table's place among the score function's captures, or -1 if it is not there.
  std::vector<int> tables;

  bool operator==(const BackwardVariant&) const = default;
};

// Its arguments are those of SharedParameters, whose marks are [B, Hkv]. Then, leaving out what the variant lacks:
//
//   out, lse, its remainder or empty, d_out, d_lse or empty, dq, dk, dv, d_sinks or empty, each table's flat gradient,
//   scratch for the statistics [B, H, kRowStatistics, Sq], scratch for the sum of dq, sequential_keys, shares, the
//   visits by keys, those by queries
Kernel backward_kernel(const Variant& variant, BackwardVariant backward);

}  // namespace zellige::attend
