// Scalars that lie in a device's memory. The host cannot wait for them, so each grid reads them itself.
#pragma once

#include <vector>

#include "ir/ir.h"

namespace zellige::passes {

// Takes a program that reads elements at its top level, which is not yet valid. Moves those reads, and the arithmetic
// on them, to the start of each grid. Throws CompileError if the host needs one, or if its array is written.
ir::Program sink_loads(ir::Program program);

// The scalar parameters that the host does not need, by number.
std::vector<int> loadable_parameters(const ir::Program& program);

// The program that takes an array of no axes in place of each of these parameters.
ir::Program load_parameters(ir::Program program, const std::vector<int>& numbers);

}  // namespace zellige::passes
