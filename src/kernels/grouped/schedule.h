// The tiles of the grouped products. In both shapes `batch` is the number of groups, and the rows are those of all.
#pragma once

#include <vector>

#include "linear/site.h"

namespace zellige::grouped {

// The groups of up to `most` rows that no earlier class takes. Each class is a kernel.
struct SizeClass {
  int64_t most;
  linear::ProductSchedule tile;
};

// The rows are the shape's `m`.
std::vector<SizeClass> size_classes(const linear::Site& site, const linear::ProductShape& shape);

// The rows are the shape's `k`.
linear::ProductSchedule outer_product_tile(const linear::Site& site, const linear::ProductShape& shape);

}  // namespace zellige::grouped
