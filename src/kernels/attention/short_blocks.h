// The last block of queries, or of keys, may be short. A GPU computes all of it, and hides the pairs past the end. A
// CPU is told where it ends, and stops there.
#pragma once

#include <optional>

#include "zellige/language.h"

namespace zellige::attend {

// Each `count` is how many positions are left from the block's first. Unless it `cuts`, all of these do nothing.
struct ShortBlocks {
  std::optional<lang::Expr> valid(const lang::Expr& count) const { return cuts ? std::optional(count) : std::nullopt; }

  lang::Expr limited(const lang::Expr& tile, int axis, const lang::Expr& count) const {
    return cuts ? limit(tile, axis, count) : tile;
  }

  // For an operand of a product. The product would clear it too, but only after any rounding, which then takes a pass.
  lang::Expr cleared(const lang::Expr& tile, int axis, const lang::Expr& count) const {
    if (!cuts) return tile;
    const int side = tile.side(axis);
    lang::Var result(whole(tile));
    lang::when(count < side, [&] {
      result = where((axis == 0 ? lang::row_indices(side) : lang::col_indices(side)) < count, result, 0.0);
    });
    return result;
  }

  bool cuts;
};

}  // namespace zellige::attend
