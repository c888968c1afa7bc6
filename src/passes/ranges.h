#pragma once

#include <cstdint>
#include <vector>

#include "ir/ir.h"

namespace zellige::passes {

// Both ends are included.
struct Range {
  int64_t low = INT64_MIN;
  int64_t high = INT64_MAX;

  bool within(int64_t lowest, int64_t highest) const { return low >= lowest && high <= highest; }
};

// Bounds on every element of each integer and bool value, by id, that hold in every run.
std::vector<Range> value_ranges(const ir::Program& program);

}  // namespace zellige::passes
