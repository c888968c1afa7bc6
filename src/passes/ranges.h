#pragma once

#include <cstdint>
#include <vector>

#include "ir/ir.h"
#include "zellige/analysis.h"

namespace zellige::passes {

using Range = analysis::Bounds;

// Bounds on every element of each integer and bool value, by id, that hold in every run.
std::vector<Range> value_ranges(const ir::Program& program);

// The steps of that, for a pass that needs ranges as it builds. `ranges` covers the op's operands and yields.
Range range_of_type(const ir::Type& type);
Range range_of_counter(const ir::Op& loop_or_grid, const std::vector<Range>& ranges);
Range range_of_result(const ir::Program& program, const ir::Op& op, int result, const std::vector<Range>& ranges);

}  // namespace zellige::passes
