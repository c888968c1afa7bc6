// The ops of the language on tiles of three and four axes, each in terms of the same op on their planes.
#pragma once

#include <string>

#include "ir/ir.h"
#include "language/planes.h"

namespace zellige::lang {

int64_t elements_in(const Sides& sides);
std::string described(const Sides& sides);
void require_tile_sides(const Sides& sides);

// With leading sides of 1. A scalar stays one.
Expr with_rank(const Expr& tile, int rank);
// 0, 1, 2, ... as int64, along that axis of the tile.
Expr positions_in(const Expr& tile, int axis);

// Runs an op on matrices that works along one axis, such as a scan, on the planes that hold `axis`.
using LineOp = std::function<std::vector<Expr>(const std::vector<Expr>& matrices, int axis)>;
std::vector<Expr> along_lines(std::vector<Expr> tiles, int axis, const LineOp& op);
Expr along_lines(const Expr& tile, int axis, const std::function<Expr(const Expr& matrix, int axis)>& op);

// Of a tile whose padding along the axis is `identity`. `reduce` takes a matrix.
Expr reduce_planes(const Expr& tile, int axis, ir::Reduction reduction, const Expr& identity,
                   const std::function<Expr(const Expr&, int)>& reduce);
// `operands` are a, b and perhaps an accumulator.
Expr multiply_planes(std::vector<Expr> operands);
Expr pick_planes(const Expr& tile, int axis, const Expr& position);
Expr concatenate_planes(const std::vector<Expr>& tiles, int axis);

}  // namespace zellige::lang
