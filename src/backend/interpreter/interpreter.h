#pragma once

#include "ir/frame.h"
#include "ir/ir.h"

namespace zellige::interpreter {

// The oracle for the other back ends: runs one grid on host arrays, an index and an element at a time.
void run_grid(const ir::Program& program, const ir::Op& grid, const ir::Frame& frame);

}  // namespace zellige::interpreter
