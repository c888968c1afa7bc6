// How much of each large tile matters. What a store drops at its array's end need not be computed, and a dot need not
// go past the end of both of its operands, where it would add 0 * 0:
//
//   for ...
//     a   = load A, i, k     [384 x 256]     rows up to the end of C; columns up to the end of A and of B
//     b   = load B, k, j     [256 x 256]
//     sum = dot a, b, sum
//   store C, i, j, sum
//
// So a tile that hangs over the edge costs little more than its live part, and its loads still need no copy. The rest
// of such a tile holds whatever the arena held.
#pragma once

#include <array>
#include <set>
#include <vector>

#include "backend/cpu/target.h"
#include "ir/ir.h"

namespace zellige::cpu {

// The number of positions from `origin` to the end of an array's axis.
struct Edge {
  ir::Value array;
  int axis = 0;
  ir::Value origin;
  auto operator<=>(const Edge&) const = default;
};

// One side of a tile matters as far as the furthest of some edges; with none, all of it does.
using Edges = std::set<Edge>;

struct Demand {
  Edges edges;
  int granule = 1;  // of a load: its readers round up to a multiple of this
};

// A dot and a pack that stop short along the contracted axis stop at a multiple of this; so do the rows of a loop nest.
inline constexpr int kDepthGranule = 4;

struct Demands {
  std::vector<std::array<Demand, 2>> of_tiles;  // by value, then by side. Their origins are known where they are made
  std::vector<Edges> depths;                    // by the result of a dot
};

Demands find_demands(const ir::Program& program, const Target& target);

// Where one side of a load or a store leaves its array; none if the tile is too small to care, or never does.
Edges edges_of(const ir::Program& program, const ir::Op& access, int side);

}  // namespace zellige::cpu
