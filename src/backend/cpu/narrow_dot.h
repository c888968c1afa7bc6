// The inner loop of a narrow dot (narrow_shape.h). dot.cpp has the loops around it.
#pragma once

#include <functional>

#include "backend/cpu/context.h"
#include "backend/cpu/narrow_shape.h"

namespace zellige::cpu {

class NarrowProducts {
 public:
  NarrowProducts(const Context& context, const ir::Op& dot);

  // Whether the operands are so small that the instruction could meet a subnormal, in them or in a sum.
  Expr may_flush() const;
  // The same bits where it would not, at about float32's speed.
  NarrowProducts without_flushing() const;
  // The rows of a register tile. The slower way takes few, to keep its code short.
  int rows_in_tile(RegisterTile usual) const;

  // The float32 sums of a register tile, row by row. A trip covers kDepthGranule of the depth.
  Exprs sums_of_tile(Expr row, Expr panel, Expr col_in_panel, RegisterTile tile, Expr trips,
                     const std::function<void(Expr trip)>& on_each_trip) const;

 private:
  Exprs by_rows(const Exprs& sums, RegisterTile tile) const;

  Builder& builder_;
  const NarrowPack left_, right_;
  const ProductInstruction& instruction_;
  const Expr left_start_, right_start_;
  ProductInstruction::Emitter emit_;
};

}  // namespace zellige::cpu
