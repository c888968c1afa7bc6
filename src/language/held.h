// Where the planes of a tile are kept once they are computed: a few as matrices of their own, more in a step's scratch.
#pragma once

#include "ir/ir.h"
#include "language/planes.h"

namespace zellige::lang {

using PlaneResults = std::function<std::vector<Expr>(PlaneReader&, const Plane&)>;

// Runs `compute` now on each plane, and gives the tiles that its matrices make up. They have those matrices' sides and
// extents along `axes`, and those of `shape` along the others.
std::vector<Expr> from_planes(const TileShape& shape, PlaneAxes axes, const PlaneResults& compute);
// The same elements, computed now. No extents.
Expr held(const Expr& tile);
// The tile of these sides whose planes along `axes` are `parts`, in row-major order.
Expr from_parts(const std::vector<Expr>& parts, const Sides& sides, PlaneAxes axes);

// The matrix whose rows count the axes before `boundary`, and whose columns count the rest; and back. No extents.
Expr folded_at(const Expr& tile, int boundary);
Expr unfolded_at(const Expr& matrix, const Sides& sides, int boundary);

// The values as which a loop or a branch carries a scalar or tile. They depend only on its sides.
std::vector<Expr> carried_parts(const Expr& tile);
Expr from_carried_parts(const std::vector<Expr>& parts, const Sides& sides);

// A recipe runs later than it was written, and the array that it loads may change in between. Only the end of the grid
// shows whether it does. So this reads both the array and a copy that is taken now, and `settle_reads` keeps one.
Expr as_loaded_now(const Expr& tile, const Ref& array);
void settle_reads(ir::Block& grid);

}  // namespace zellige::lang
