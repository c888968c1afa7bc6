// How much of each tile matters. What a store drops need not be computed, nor what lies past the stop of a dot or a
// reduction (stops.h):
//
//   for ...
//     a   = load A, i, k     [384 x 256]     rows up to the end of C; columns up to the end of A and of B
//     b   = load B, k, j     [256 x 256]
//     sum = dot a, b, sum
//   store C, i, j, sum
//
// So a tile that is short, or hangs over its array's edge, costs little more than its live part, and its loads still
// need no copy. The rest of such a tile holds whatever the arena held.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "backend/cpu/stops.h"
#include "backend/cpu/target.h"

namespace zellige::cpu {

struct Demand {
  Edges edges;
  int granule = 1;  // of a load: its readers round up to a multiple of this
};

struct Demands {
  // How far the loops of an op must go along a side of its domain. They may go further along the lanes, but past that
  // many rows, a load that they read may lie outside its array.
  const Edges& of_op(const ir::Op& op, int side) const;

  std::vector<std::array<Demand, 2>> of_tiles;  // by value, then by side. Their scalars are known where they are made
  std::vector<Edges> depths;                    // by the result of a dot or a reduction: its stop
  std::vector<bool> stops_late;  // by the result of a reduction: whether its stop is known only after its tile is made
  std::map<const ir::Op*, std::array<Edges, 2>> of_writes;
};

// It takes needless fills from the program.
Demands find_demands(ir::Program& program, const EdgeReader& reader, const Target& target);

}  // namespace zellige::cpu
