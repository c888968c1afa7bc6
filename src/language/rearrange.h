#pragma once

#include <string_view>
#include <vector>

#include "zellige/language.h"

namespace zellige::lang {

// A tile in a step's scratch, from where its elements can be loaded in another order. Outside it they read zero.
class Spilled {
 public:
  Spilled(DType dtype, int rows, int cols);
  explicit Spilled(const Expr& tile);  // with its padding as it is

  void store(const Expr& tile) const;
  // These give tiles with no extents, which are as long as the spilled one across the axis.
  Expr run(int axis, const Expr& start, int count) const;
  Expr at(int axis, const Expr& positions) const;
  const Ref& array() const { return array_; }

 private:
  Ref array_;
  int sides_[2];
};

// 0, 1, 2, ... along the axis, as int32.
Expr positions_along(int axis, int count);
void require_tile_and_axis(std::string_view what, const Expr& tile, int axis);
// The tile, with these extents along the axis and across it.
Expr with_extents(const Expr& tile, int axis, const Extent& along, const Extent& across);
// Broadcast to one shape, and with the extents of them all.
std::vector<Expr> aligned(std::string_view what, const std::vector<Expr>& tiles, int axis);

}  // namespace zellige::lang
