#pragma once

#include <optional>

#include "kernels/attention/schedule.h"
#include "zellige/function.h"
#include "zellige/kernel.h"

namespace zellige::attend {

// All that attention's code depends on. Lengths, offsets, and a mask that comes as bit tiles are not part of it.
struct Variant {
  DType dtype = DType::F32;
  int head_size = 0, value_size = 0;
  Schedule schedule;
  bool has_visits = false;
  bool scales_first = false;  // the scale is not a plain positive number
  bool has_soft_cap = false;
  std::optional<DType> sinks, kv_lens, offsets;
  std::optional<lang::Function> score;
  std::optional<lang::Function> inline_mask;  // for visits without bits
};

// Its arguments are, leaving out what the variant lacks:
//
//   q, k, v, out [B, H, S, D], lse [B, H, S] or empty, scale, soft cap, q_offset, sinks [H], kv_lens [B],
//   the visits' rows [B, H, ...], keys, tiles and bits, the score's captures, the mask's captures
Kernel forward_kernel(const Variant& variant);

}  // namespace zellige::attend
