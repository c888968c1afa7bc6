// The scalar arithmetic with which a loop finds where some of its loads will read in a later iteration.
#pragma once

#include <set>
#include <vector>

#include "backend/cuda/facts.h"

namespace zellige::cuda {

struct Lookahead {
  // The loads stand directly in the body of one loop.
  Lookahead(const Facts& facts, const std::vector<const ir::Op*>& loads);

  bool is_possible = true;         // it needs no nested block, and no memory that the grid writes
  std::vector<const ir::Op*> ops;  // of the body, in order
  std::set<int> carried;           // places among the loop's carried values
  std::set<ir::Value> operands;    // of the loads, that change with the iteration
  std::vector<ir::Value> inputs;   // from before the loop
};

}  // namespace zellige::cuda
