// Rewrites that put a grid's work into forms that the CPU's loops can fuse, before it is oriented.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "ir/ir.h"

namespace zellige::cpu {

// The four below, in turn. The result's body is that of the grid, and values keep their ids.
ir::Program prepare(const ir::Program& program, const ir::Op& grid);

// A gather such as w[n, k // 2], whose indices are a start and known offsets close to it, becomes a load and a shuffle.
// `source` is the whole program. In compact_gathers.cpp.
void load_compact_gathers(ir::Program& grid, const ir::Program& source);

// A product of a vector and a computed matrix becomes a multiplication and a sum, into whose loop the matrix fuses. In
// vector_products.cpp.
void sum_vector_products(ir::Program& grid);

// The language fills a short tile's padding in a branch, which would part a reduction from the work that makes its
// tile. So each side of that branch gets a copy of both. In branch_reductions.cpp.
void reduce_within_branches(ir::Program& grid);

// A sum takes its terms in any order. So rather than interleave matrices along its axis, it parts the vectors that they
// meet: sum(x * interleave(a, b)) is sum(x[0::2] * a + x[1::2] * b). In interleaved_sums.cpp.
void sum_without_interleaving(ir::Program& grid);

// The rest is what those share.
ir::Value append(ir::Program& program, std::vector<ir::Op>& ops, ir::Op op, ir::Type type);
// Each after those nested in it.
void for_each_block_with(ir::OpKind kind, ir::Block& block, const std::function<void(ir::Block&)>& visit);
void for_each_use(const ir::Op& op, const std::function<void(ir::Value)>& visit);
bool fills_padding(const ir::Op& op);

// Where a block defines its values, and how often it uses any. Ops may change in place, but must not move.
class BlockIndex {
 public:
  explicit BlockIndex(const ir::Block& block);
  std::optional<size_t> place_of(ir::Value value) const;  // only of an op's one result
  const ir::Op* definition(ir::Value value) const;
  int uses_of(ir::Value value) const { return uses_.at(value); }

 private:
  const ir::Block& block_;
  std::map<ir::Value, size_t> places_;
  std::map<ir::Value, int> uses_;
};

// Puts what `rewrite` gives in place of each op of this kind, unless that is nothing. Its last op takes over the
// result.
void replace_ops(ir::Block& block, ir::OpKind kind, const std::function<std::vector<ir::Op>(const ir::Op&)>& rewrite);

}  // namespace zellige::cpu
