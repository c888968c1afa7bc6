// Rewrites a grid so that the rest of the back end knows one case only: vector lanes run along the columns of a tile.
//
// Every tile may be kept as written or transposed, since the IR is closed under that. For s = dot(q, k, transpose_b)
// and m = reduce(s, axis 1), with q loaded before a loop and k inside it:
//
//   as written                                   transposed
//     q = load             [M x D]                 q  = load               [M x D]
//     for ...                                      q' = transpose q        [D x M]    once
//       k  = load          [N x D]                 for ...
//       k' = transpose k   [D x N]  every step       k  = load             [N x D]    read where it lies
//       s  = dot q, k'     [M x N]                   s' = dot k, q'        [N x M]
//       m  = reduce s, 1   [M x 1]  across lanes     m' = reduce s', 0     [1 x M]    lane by lane
//
// Both forms are built, and estimate_cost picks one. Since a dot takes its left operand either way round, the
// tiles around each dot's result may then be turned by themselves, if that costs less. In every form:
//   - a tile is loaded and stored in the orientation that it has in memory, and a vector as 1 x n;
//   - the operands of a dot are float32, and the right one is not flagged as transposed, but may be a `pack`
//     (dot_shape.h). Only with few rows may it be narrower, or be flagged, and then the left is not;
//   - or else the dot is narrow, and both of its operands are packs (narrow_shape.h);
//   - a conversion or transposition sits outside every loop that does not define its operand;
//   - each tile that enters or leaves a `for` or an `if` goes through a `copy` on both sides,
//     so all that meet in one carried value can always share a buffer. buffers.h makes most of the copies free.
#pragma once

#include <set>
#include <vector>

#include "backend/cpu/target.h"
#include "ir/ir.h"
#include "passes/ranges.h"

namespace zellige::cpu {

// The text of a sum that stands for a dot with a vector.
inline constexpr const char* kFromDot = "dot";

struct OrientedGrid {
  // Its body is that of the grid. Top-level values keep the ids that they have in the source program.
  ir::Program program;
  bool transposed = false;              // but for some clusters
  std::set<ir::Value> transposed_dots;  // their results
};

OrientedGrid orient(const ir::Program& program, const ir::Op& grid, const Target& target);

inline bool is_matrix(const ir::Type& type) { return type.rows() > 1 && type.cols() > 1; }

// For each large dot, the matrices that elementwise ops, accumulators and control flow tie to its result, so that they
// are best all turned the same way. Dots may share a cluster. In clusters.cpp.
std::vector<std::vector<ir::Value>> clusters_of_dots(const ir::Program& program);

// Throws InternalError unless an oriented grid keeps the rules above. In verify_oriented.cpp.
void verify_oriented(const ir::Program& program, const Target& target);

// Whether arithmetic bounds the grid's speed, as it is taken to if there is a dot, rather than memory.
bool has_dot(const ir::Program& program);

// Gives each reader its own copy of a large tile that is only an instruction or two away from a load, such as x - mean.
// That fuses into the reader, and costs less than writing the tile and reading it back. In recompute.cpp.
void recompute_cheap_tiles(ir::Program& program);

// Whether a gather's lanes differ in more than the index on the unit axis, so that no one vector holds them. In
// cost.cpp.
bool is_scattered(const ir::Program& program, const ir::Op& gather);

// Rough cycles for one index of an oriented grid. `ranges` are those of its source. In cost.cpp.
double estimate_cost(const ir::Program& program, const std::vector<passes::Range>& ranges, const Target& target);

}  // namespace zellige::cpu
