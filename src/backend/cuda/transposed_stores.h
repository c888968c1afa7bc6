#pragma once

#include "backend/cuda/module.h"
#include "ir/ir.h"

namespace zellige::cuda {

// A store of a transposed fragment becomes a store of the fragment with the axes swapped, which can be staged for TMA.
// Other tiles are better transposed first, since then both sides are coalesced. Values keep their numbers.
ir::Program fold_transposed_stores(ir::Program program, const Target& target);

}  // namespace zellige::cuda
