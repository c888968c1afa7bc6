#pragma once

#include <cstdint>
#include <vector>

#include "ir/ir.h"

namespace zellige::passes {

inline constexpr int kMaxBatchLevels = 8;

// The program that does the work of a nest of `levels` loops over this one, in the same number of grids.
//
// Bit l of `mapped[p]` says that array parameter p differs along level l, where level 0 is outermost. Such a parameter
// gains one leading axis, which counts through its own levels in row-major order. A writable one must have all levels.
// The size of each level becomes a further int32 parameter.
ir::Program batch(const ir::Program& program, int levels, const std::vector<uint32_t>& mapped);

}  // namespace zellige::passes
