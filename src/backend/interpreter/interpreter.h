#pragma once

#include "ir/frame.h"
#include "ir/ir.h"

namespace zellige::interpreter {

using Observer = std::function<void(const std::string& name, const ArrayView& value)>;

// The oracle for the other back ends: runs the grids on host arrays, an index and an element at a time. Of a program
// with a signature, it throws std::invalid_argument for what audit.h finds.
void run(const ir::Program& program, const ir::Frame& frame, const Observer& observer = {});

}  // namespace zellige::interpreter
