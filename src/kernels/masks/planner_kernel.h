#pragma once

#include <optional>

#include "masks/visits.h"
#include "zellige/function.h"
#include "zellige/kernel.h"

namespace zellige::masking {

// The kernel that finds the visits of n rows, counted through all samples and heads. Its named parameters are:
//
//   rows [n, kRowFields], starts [n * inner blocks], tiles [n * inner blocks], bits [n * inner blocks or 0, words,
//   outer] first_row, and the span of rows that the n are spread over heads, outer_len, inner_len and q_offset, as
//   planned; group_size, in blocks
//
// Each row has room for every inner block, so rows need nothing from each other. Tiles are not shared.
Kernel planner_kernel(const lang::Function& mask, BlockShape shape, std::optional<DType> offset_dtype, bool brief);

}  // namespace zellige::masking
