#pragma once

#include "ir/frame.h"
#include "ir/ir.h"

namespace zellige::interpreter {

using Observer = std::function<void(const std::string& name, const ArrayView& value)>;

// The oracle for the other back ends: runs one grid on host arrays, an index and an element at a time.
void run_grid(const ir::Program& program, const ir::Op& grid, const ir::Frame& frame, const Observer& observer = {});

}  // namespace zellige::interpreter
