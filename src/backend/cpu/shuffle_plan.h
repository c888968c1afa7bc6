// How a shuffle moves its elements. One whose indices are known and run along the lanes becomes shuffle instructions,
// in the loop that reads it. With 4 lanes, the interleaving of a and b is
//
//   vector      0             1             2             3
//   elements    a0 b0 a1 b1   a2 b2 a3 b3   a4 b4 a5 b5   a6 b6 a7 b7
//
// so vectors 0, 2, ... take the same lanes from a and b, each time 4 columns further on, and so do vectors 1, 3, ...
// That is a period of 2, with one case in each phase. A concatenation has a period of 1, and a case for each tile.
#pragma once

#include <optional>
#include <vector>

#include "backend/cpu/target.h"
#include "ir/shuffles.h"

namespace zellige::cpu {

// Successive vectors of a result that take the same lanes from their sources.
struct ShuffleCase {
  struct Source {
    int tile = 0;
    int col = 0;   // of the vector that the first of them reads: a multiple of the lanes
    int step = 0;  // columns from one to the next
  };
  static constexpr int kZero = -1, kPadding = -2;

  int count = 1;
  std::vector<Source> sources;
  std::vector<int> picks;  // for each lane, one of the two above, or a lane of the sources laid end to end
};

struct ShufflePlan {
  enum class Path : uint8_t {
    Rows,      // it moves whole rows
    Shuffles,  // shuffle instructions, and its indices are never computed
    // The rest read tiles that are in memory.
    Elements,  // all lanes of a vector take the same element
    Permutes,  // from one or two vectors, by an instruction that takes indices
    Gathers,
  };

  ShufflePlan(const ir::Program& program, const ir::Definitions& definition, const ir::Op& op, const Target& target);

  // Of `count` vectors of a row, which start at the column `col` and lie `step` columns apart.
  std::vector<ShuffleCase> cases(int col, int step, int count) const;

  ir::ShuffleOperands operands;
  int lanes;
  std::optional<std::vector<int64_t>> indices;
  Path path = Path::Gathers;
  int period = 1;  // in vectors. A loop that takes a multiple of it in each trip need not test for the phase
  // How many copies of the work that makes its tiles it needs, if it does that work itself. 0 if it should not.
  int copies = 0;
};

}  // namespace zellige::cpu
