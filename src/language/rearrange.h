#pragma once

#include <string_view>
#include <vector>

#include "zellige/language.h"

namespace zellige::lang {

// A tile in a step's scratch, from where its elements can be loaded in another order. Outside it they read zero.
class Spilled {
 public:
  // For `at` along this axis. It then lies outermost in memory, so that a CPU gathers whole vectors across it.
  static Spilled for_gathers(const Expr& tile, int axis);
  Spilled(DType dtype, int rows, int cols, int gathered_axis = 0);
  explicit Spilled(const Expr& tile);  // with its padding as it is

  void store(const Expr& tile) const;
  // These give tiles with no extents, which are as long as the spilled one across the axis.
  Expr run(int axis, const Expr& start, int count) const;
  Expr at(int axis, const Expr& positions) const;
  Expr elements(const Expr& row, const Expr& col) const;

 private:
  std::vector<Index> block(int axis, const Expr& start, int count) const;

  int sides_[2];
  bool is_turned_;
  Ref array_;
};

// The elements at these positions along the axis, of the tiles laid end to end with their padding, and zero outside
// them all. The result has no extents.
Expr shuffle(const std::vector<Expr>& tiles, int axis, const Expr& indices);
// Where a store puts `tile`: each slice less its `positions_skipped`.
std::vector<Index> moved_inside(std::vector<Index> indices, const Expr& tile);
// 0, 1, 2, ... along the axis, as int32.
Expr positions_along(int axis, int count);
void require_tile_and_axis(std::string_view what, const Expr& tile, int axis);
// The tile, with these extents along the axis and across it.
Expr with_extents(const Expr& tile, int axis, const Extent& along, const Extent& across);
// Broadcast to one shape, and with the extents of them all.
std::vector<Expr> aligned(std::string_view what, const std::vector<Expr>& tiles, int axis);

}  // namespace zellige::lang
