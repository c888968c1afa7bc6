#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "zellige/function.h"

namespace zellige::attend {

// Sums the gradients of the tables that a score function reads.
//
// Float atomics round in whatever order they land. Where the bits must repeat, a first pass finds the largest term, and
// the second adds each term as an int64 in units of `largest * terms / 2^62`. That sum cannot overflow and has no
// order.
class TableGradients {
 public:
  // Declares a flat float32 output for each table; `places` are as BackwardVariant::tables.
  explicit TableGradients(const std::vector<int>& places);

  bool empty() const { return tables_.empty(); }

  // Outside any grid, in this order. Only repeatable sums call the middle two.
  void clear();
  void begin_measuring(const lang::Expr& blocks);
  void end_measuring(const std::function<lang::Expr()>& terms);
  void finish() const;

  // In the first pass, where `block` is the grid's index. `measure` gives, as a 1 x 1 tile, whether a term is not
  // finite.
  void reset_block(const lang::Expr& block) const;
  lang::Expr measure(const lang::Expr& block, const std::vector<lang::Derivative::Read>& reads,
                     const lang::Expr& counts) const;
  // In the second. `counts` is false for pairs of no weight, whose terms may be NaN.
  void add(const std::vector<lang::Derivative::Read>& reads, const lang::Expr& counts) const;
  // For the careful kernel, after all of the above: the terms that repeatable sums, or `counts`, may have left out.
  void add_non_finite(const std::vector<lang::Derivative::Read>& reads, const lang::Expr& counts) const;

 private:
  struct Table {
    int place;
    lang::Ref gradient;
    std::optional<lang::Ref> integers;
  };

  std::vector<Table> tables_;
  std::optional<lang::Ref> largest_;  // [tables, blocks]
  std::optional<lang::Ref> units_;    // [tables]
};

}  // namespace zellige::attend
