#pragma once

#include "attention/variant.h"
#include "zellige/kernel.h"

namespace zellige::attend {

inline constexpr int kShortestPiece = 512;  // of keys
inline constexpr int kMostPieces = 64;

// Its arguments are those of SharedParameters, whose marks have a row for each index of the grid and a column for each
// row of its tiles. Then, leaving out what the variant lacks:
//
//   out [B, H, S, Dv], lse [B, H, S] or empty, likewise the lse's remainder if there is a score function, the visits,
//   and the most pieces to cut the keys into
Kernel forward_kernel(const Variant& variant, Schedule schedule);

}  // namespace zellige::attend
