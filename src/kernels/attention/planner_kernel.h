#pragma once

#include <optional>

#include "kernels/attention/visits.h"
#include "zellige/function.h"
#include "zellige/kernel.h"

namespace zellige::masking {

// The kernel that finds the visits of a run of rows, where a row is one block of queries in one sample and head. Its
// arguments are:
//
//   rows [n, kRowFields], keys [n * key blocks], tiles [n * key blocks], bits [n * key blocks or 0, words, queries],
//   the number of the first row, the heads planned, q_len, kv_len, the key blocks in a group, the offset, the captures
//
// Each row has room for every key block, so rows need nothing from each other. Tiles are not shared.
Kernel planner_kernel(const lang::Function& mask, BlockShape shape, std::optional<DType> offset_dtype, bool brief);

}  // namespace zellige::masking
