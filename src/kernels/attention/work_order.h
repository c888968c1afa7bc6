// Which block each index of attention's grids takes.
#pragma once

#include <functional>

#include "masks/sequences.h"
#include "zellige/language.h"

namespace zellige::attend {

struct Work {
  lang::Expr b, h;       // of a pack of heads, the first
  lang::Expr rank;       // of the block within its head
  lang::Expr piece = 0;  // of the block's visits
  lang::Expr index = 0;  // in the grid
};

// The `blocks` of each sample and head of `array`, a rank at a time within a band of heads. A grid of several axes
// cannot say this, since the last band may be narrower.
struct WorkOrder {
  lang::Ref array;
  lang::Expr blocks;
  int together = 1;       // heads in a band
  lang::Expr pieces = 1;  // of each block
  int packed = 1;         // heads in one block
  // If the blocks are those of packed sequences, each sequence's heads come before the next sequence.
  std::optional<masking::SequenceBlocks> sequences;

  Work operator[](const lang::Expr& index) const;
  void grid(const std::function<void(const Work&)>& body, const lang::Schedule& schedule = {}) const;
};

}  // namespace zellige::attend
