// The rules for tiles of which only a part is real. zellige/range.h says what an Extent holds.
//
// With x of 8 elements and a tile of 4, the second step of a grid over them loads:
//
//   load           tile         reductions take   stores take
//   x[r + 1]       5 6 7 0      all               all            a range is as long as its loop says
//   x[5 : 9]       5 6 7 (0)    5 6 7             all            a slice stops at its array's edges
//   x[r], of 7     4 5 6 (0)    4 5 6             4 5 6          a short last step
#pragma once

#include <vector>

#include "zellige/range.h"

namespace zellige::lang {

// Refuses two axes that do not belong together, and otherwise gives the one that stands for both.
int common_axis(int a, int b, int side);

// The least of two extents of an axis of this side.
Extent meet(const Extent& a, const Extent& b, int side);

// Gives `result` the least extents of those operands that are not broadcast.
Expr inherit_extents(Expr result, const std::vector<Expr>& operands);

// The position from which places along the axis count, if that is not the tile's start.
std::optional<Expr> origin_of(const Expr& tile, int axis);

// Refuses a tile of indices into such an axis.
void require_unsorted_origin(const Expr& tile, int axis);

// Which positions along the tile's axis lie in [first, end), as bools that broadcast to it.
Expr is_within(const Extent& extent, const Expr& tile, int axis);

// `tile` within [first, end) along the axis, and `filler` elsewhere, in a branch that interior tiles skip. The result
// has no extents.
Expr fill_outside(const Expr& tile, int axis, const Extent& extent, const Expr& filler);

}  // namespace zellige::lang
