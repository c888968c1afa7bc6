// How a load or a store moves a tile that is inside its array. One at the edge goes through the arena.
#pragma once

#include <cstdint>

#include "backend/cpu/context.h"

namespace zellige::cpu {

// An array this large will have left the caches before anyone reads it, so fetching its old lines is all waste.
inline constexpr int64_t kMinStreamedArrayBytes = 32 << 20;
// With rows a multiple of this apart, a column falls into so few sets of the cache that it pushes itself out.
inline constexpr int kCrowdingPitch = 1024;

// Masked stores are slow on some CPUs that lack AVX-512.
constexpr bool moves_every_other(int lanes, int element_bytes, bool stores) {
  return (element_bytes == 2 || element_bytes == 4) && (!stores || lanes == 16);
}

enum class AccessPath : uint8_t {
  InPlace,
  Streamed,  // in place, and past the caches if the array is large
  // The rest go through the arena.
  Short,        // one row, so short that copying it takes less code than choosing
  Padded,       // whole vectors would run past the end of its rows
  Overwritten,  // a load that is still needed after its array has changed
  Locked,       // an atomic_add of whole rows
  Strided,      // element by element
  Contended,    // an atomic_add, element by element, since another on the same array cannot take the locks
};

AccessPath path_of(const GridPlan& plan, const ir::Op& access);
// Whether a strided one tests for a stride of 2.
bool may_move_every_other(const GridPlan& plan, const ir::Op& access);

}  // namespace zellige::cpu
