// The operands of a tile access by name, whether or not it goes through pages.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "ir/ir.h"

namespace zellige::cuda {

constexpr bool accesses_tile(ir::OpKind kind) {
  return ir::loads_tile(kind) || kind == ir::OpKind::Store || kind == ir::OpKind::AtomicAdd;
}

struct Access {
  explicit Access(const ir::Op& op) : array(op.operands[0]), axes{op.attributes.row_axis, op.attributes.col_axis} {
    const auto take = [&](const auto& parts) {
      origin.assign(parts.origin.begin(), parts.origin.end());
      valid = {parts.valid_rows, parts.valid_cols};
      tile = parts.tile;
    };
    op.kind == ir::OpKind::LoadPages ? take(pages.emplace(op)) : take(ir::TileAccess(op));
  }

  bool is_paged(int side) const { return pages && pages->side == side; }
  // Whether the table decides the place along an axis of the array, and the origin does not.
  bool is_looked_up(int axis) const { return pages && (axis == pages->page_axis || axis == pages->slot_axis); }

  ir::Value array;
  std::array<int, 2> axes;  // of the array, along each side of the tile
  std::vector<ir::Value> origin;
  std::array<ir::Value, 2> valid;
  ir::Value tile;
  std::optional<ir::PagedAccess> pages;
};

}  // namespace zellige::cuda
