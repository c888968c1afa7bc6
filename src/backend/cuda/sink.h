#pragma once

#include "backend/cuda/module.h"

namespace zellige::cuda {

// mma.sync blocks its warp, so a product that starts early gains nothing and only holds its result's registers for
// longer. In grids that use it, this moves each product without an accumulator down to its first use; and likewise each
// load that a loop may start ahead, whose place then says when it must have landed.
ir::Program sink_to_uses(ir::Program program, const Target& target);

}  // namespace zellige::cuda
