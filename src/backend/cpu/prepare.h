// Rewrites that put a grid's work into forms that the CPU's loops can fuse, before it is oriented.
#pragma once

#include <utility>
#include <vector>

#include "ir/ir.h"

namespace zellige::cpu {

// All three of the following. The result's body is that of the grid, and values keep their ids.
ir::Program prepare(const ir::Program& program, const ir::Op& grid);

// A gather such as w[n, k // 2], whose indices are a start and known offsets close to it, becomes a load and a shuffle.
// `source` is the whole program. In compact_gathers.cpp.
void load_compact_gathers(ir::Program& grid, const ir::Program& source);

// A product of a vector and a computed matrix becomes a multiplication and a sum, into whose loop the matrix fuses. In
// sums.cpp, as is the next.
void sum_vector_products(ir::Program& grid);

// The language fills a short tile's padding in a branch, which would part a reduction from the work that makes its
// tile. So each side of that branch gets a copy of both.
void reduce_within_branches(ir::Program& grid);

inline ir::Value append(ir::Program& program, std::vector<ir::Op>& ops, ir::Op op, const ir::Type& type) {
  op.results = {program.new_value(type)};
  return ops.emplace_back(std::move(op)).result();
}

}  // namespace zellige::cpu
