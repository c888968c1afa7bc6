#pragma once

#include "grouped/groups.h"

namespace zellige::grouped {

// out [T, N] = x [T, K] @ w [G, K, N], where each group of rows takes its own matrix.
void multiply_rows(const Groups& groups, const ArrayView& out, const ArrayView& x, const ArrayView& w);

// out [G, K, N] = the sum over each group's rows of the outer products of x [T, K] and y [T, N].
void sum_outer_products(const Groups& groups, const ArrayView& out, const ArrayView& x, const ArrayView& y);

}  // namespace zellige::grouped
