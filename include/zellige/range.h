// Tile ranges: the positions that one step of a loop covers.
//
//   grid({tiled(x.size(0), 64), tiled(x.size(1), 32)}, [&](const std::vector<TileRange>& at) {
//     const TileRange &r = at[0], &c = at[1];
//     y.store({rows(r), cols(c)}, x.load({rows(r - 1), cols(c)}) + x.load({rows(r + 1), cols(c)}));
//   });
#pragma once

#include <optional>

#include "zellige/expr.h"

namespace zellige::lang {

// How much of one axis of a tile is real. Each bound is an int64 scalar, which may be negative, and is absent if it
// leaves nothing out.
struct Extent {
  static constexpr int kAnyAxis = -1;     // lines up with everything
  static constexpr int kWholeAxis = -2;   // all of an array's axis: lines up with a loop over as many positions
  static constexpr int kSortedAxis = -3;  // of a sorted slice: places in it count from `first`
  // These two line up with everything too. A store to a slice that starts before its array moves such a tile inside:
  static constexpr int kRankedAxis = -4;  // of top_k: all the way
  static constexpr int kJoinedAxis = -5;  // of concatenate: as far as its padding allows

  // Reductions and products take the positions in [first, end). A slice that crosses an edge of its array has less.
  std::optional<Expr> first, end;
  // Stores take this many, whatever arrays the tile came from. It is at least `end`.
  std::optional<Expr> length;
  int axis = kAnyAxis;  // otherwise, which loop's range it runs along

  static Extent of_length(const Expr& length) { return {{}, length, length}; }
  Expr count(int side) const;  // of the positions that a reduction takes, in a tile of that side
  bool has_bounds_of(const Extent& other) const;
};

Extent extent_of(const Expr& tile, int axis);
Expr with_extent(const Expr& tile, int axis, const Extent& extent);

// A tile that a range loads is as long as the range. Where that leaves the array, at either edge, it holds zeros.
struct TileRange {
  Expr start = 0;
  int capacity = 1;
  Extent extent;
  std::optional<Expr> loop_end;  // of all the steps together; absent once shifted

  Expr size() const { return extent.end.value_or(capacity); }  // less than `capacity` in a short last step
  Expr stop() const { return start + size(); }
  TileRange operator+(const Expr& shift) const;
  TileRange operator-(const Expr& shift) const { return *this + -shift; }
};

// The positions from `begin` up to `end`, `tile` at a time.
class Tiling {
 public:
  Tiling(const Expr& begin, const Expr& end, int tile);

  const Expr& steps() const { return steps_; }
  TileRange operator[](const Expr& step) const;
  Tiling reversed() const;  // the same ranges, from the last on

 private:
  Expr begin_, end_, length_, steps_;
  int tile_, line_;
  bool is_reversed_ = false;
};

inline Tiling tiled(const Expr& size, int tile) { return {0, size, tile}; }

}  // namespace zellige::lang
