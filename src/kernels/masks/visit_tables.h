// The tables of visits.h, inside a kernel.
#pragma once

#include <vector>

#include "masks/visits.h"
#include "zellige/language.h"

namespace zellige::masking {

// Constructing it declares the kernel's next four parameters.
struct VisitTables {
  BlockShape shape;
  lang::Ref rows = lang::input(DType::I32, {lang::kAnySize, lang::kAnySize, lang::kAnySize, kRowFields});
  lang::Ref starts = lang::input(DType::I32, {lang::kAnySize});
  lang::Ref tiles = lang::input(DType::I32, {lang::kAnySize});
  lang::Ref bits =
      lang::input(DType::I32, {lang::kAnySize, shape.words() * shape.outer()});  // flat, for constant offsets

  struct Row {
    lang::Expr start, first_visit, count;
  };
  Row row(const lang::Expr& b, const lang::Expr& h, const lang::Expr& rank) const;
  // How many of the row's visits start before `end`.
  lang::Expr visits_before(const Row& row, const lang::Expr& end) const;
  // Those of a whole block lie outside the table, and so cost no read.
  std::vector<lang::Expr> words_of(const lang::Expr& tile) const;
  // The same for a column of positions within the block.
  std::vector<lang::Expr> words_of(const lang::Expr& tile, const lang::Expr& positions) const;
};

}  // namespace zellige::masking
