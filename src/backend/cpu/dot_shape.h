// How a dot of an oriented grid is cut up.
//
// A right operand that is worth it is first packed: cut into panels as wide as the register tile, which then lie one
// below the other as float32. The dot then reads each from consecutive cache lines.
#pragma once

#include "backend/cpu/layout.h"

namespace zellige::cpu {

// A dot keeps this many rows by this many vectors of its result in registers.
struct RegisterTile {
  int rows = 1;
  int vectors = 1;
};

struct DotShape {
  DotShape(const ir::Type& result, int depth, const Target& target, bool is_narrow = false);
  DotShape(const ir::Program& program, const ir::Op& dot, const Target& target);

  int panel_cols() const { return tile.vectors * result.lanes; }
  int panels() const { return ceil_div(result.vectors(), tile.vectors); }
  // For the vectors that are left of a panel whose width is known only at run time.
  RegisterTile narrower_tile(int vectors) const;
  int row_granule() const;  // of all those tiles
  ir::Type packed_type() const;
  // Whether a band of the left operand stays in the cache while the panels pass, rather than the other way round.
  bool goes_by_bands() const;

  Layout result;
  int depth;
  RegisterTile tile;
};

int depth_of(const ir::Program& program, const ir::Op& dot);

// A dot reads its right operand once for every few rows of the left. Up to this many, packing it does not pay.
inline constexpr int kMaxRowsWithoutPacking = 12;
// Nor does it for a tile that is dense and aligned already, and fits the first-level cache.
inline constexpr int kMaxElementsWithoutPacking = 8192;

// Up to this many rows, a dot reads its right operand where it lies, either way round, and widens it in registers.
inline constexpr int kMaxThinRows = 8;

// How many rows of its right operand a dot in thin_dot.cpp takes together.
int rows_at_once(const ir::Program& program, const ir::Op& dot, const Target& target);

// Whether long_dot.cpp takes it, given whether its right operand is a plain load.
bool is_long_dot(const ir::Program& program, const ir::Op& dot, bool loads_right);

// A spare row keeps the panels from starting in the same set of the cache.
constexpr int rows_in_panel(int depth) { return depth + 1; }

}  // namespace zellige::cpu
