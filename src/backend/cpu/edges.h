// Where the live part of a tile ends, along one side, in terms that can be compared while compiling. For
//
//   n = min (sub length, i), 64
//   a = load A, i, 0, n, 64        [64 x 64]
//
// the rows of `a` end at the least of two bounds: length - i, and size(A, 0) - i. That edge is within the one of `n`,
// which has only the first.
#pragma once

#include <deque>
#include <set>
#include <vector>

#include "ir/ir.h"
#include "passes/ranges.h"

namespace zellige::cpu {

// The number of positions from `origin` to an end.
struct Bound {
  ir::Value end;       // an array, a scalar, or none
  int64_t number = 0;  // the array's axis, or with no `end` the end itself
  ir::Value origin;    // none for 0
  auto operator<=>(const Bound&) const = default;
};

// The least of its bounds, rounded up to a multiple of the granule. With none, it is the tile's own end.
struct Edge {
  std::set<Bound> bounds;
  int granule = 1;

  explicit operator bool() const { return !bounds.empty(); }
  bool is_within(const Edge& other) const;  // in every run
  auto operator<=>(const Edge&) const = default;
};

// The furthest of some edges, none of which is within another. With none, it is the tile's own end.
using Edges = std::set<Edge>;

inline Edges only(const Edge& edge) { return edge ? Edges{edge} : Edges(); }
Edges furthest(Edges a, const Edges& b);

// Reads edges from the scalars of an oriented grid, and from what `source` says of its parameters.
class EdgeReader {
 public:
  EdgeReader(const ir::Program& source, const ir::Program& grid, const std::vector<ir::Value>& parameters);

  // Of the first `count` positions along a side of `extent`.
  Edge of_count(ir::Value count, int extent) const;
  // If `condition` is `count < extent`, that of the count.
  Edge of_shortness(ir::Value condition, int extent) const;
  // Of what a load or a store touches.
  Edge of_access(const ir::Op& access, int side) const;

 private:
  const ir::Op* made_in_grid(ir::Value value) const;
  const ir::Op* exact_cast(ir::Value value) const;
  ir::Value uncast(ir::Value value) const;
  Bound up_to(ir::Value end) const;
  Bound from(ir::Value origin, Bound bound) const;
  void add_bounds(ir::Value count, int extent, Edge& edge) const;

  const ir::Program& grid_;
  std::deque<ir::Op> scalar_ops_;  // copies, since the grid's ops move when a fill is taken out
  std::vector<const ir::Op*> definitions_;
  std::vector<passes::Range> ranges_;
  std::vector<bool> is_in_grid_, is_parameter_;
};

}  // namespace zellige::cpu
