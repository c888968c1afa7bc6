// What the two Mambas do around their recurrence: the step sizes before it, and D and z after it.
#pragma once

#include "recurrent/call.h"
#include "recurrent/sequences.h"

namespace zellige::recurrent {

// Names dt and its options, D and z. x has been named, and its third axis is that of D.
void add_mamba_inputs(Call& call, const MambaInputs& inputs);
// Names the cotangents, and all gradients but those of dt, B and C. Those of A, D and dt_bias come in `parts`.
void add_mamba_gradients(Call& call, const MambaGradients& gradients, const RecurrentViews& cotangents, int64_t parts);

// While tracing: those steps for one head, or for a block of channels.
class MambaEnds {
 public:
  struct Steps {
    Expr size, slope;  // the slope with respect to dt. Both are zero past the chunk's end
  };

  // `own` indexes D and the last axis of dt, and `columns` the axes of x after the tokens.
  MambaEnds(const Parameters& parameters, const Index& own, Indices columns)
      : parameters_(parameters), own_(own), columns_(std::move(columns)) {}

  Steps steps(const Chunk& chunk) const;
  // From y, which the recurrence gives.
  Expr output(const Chunk& chunk, const Expr& y, const Expr& x) const;
  // The cotangent of y. It also stores the gradient of z, if there is one; only that needs y.
  Expr undo_output(const Chunk& chunk, const std::function<Expr()>& y, const Expr& x) const;
  // Adds D * term: the skip connection, in either direction.
  Expr with_skip(const Expr& tile, const Expr& term) const;
  // Stores one part of the gradients of D and dt_bias, where the call has them.
  void store_totals(const Expr& part, const Expr& d_skip, const Expr& d_bias) const;

 private:
  const Parameters& parameters_;
  Index own_;
  Indices columns_;
};

}  // namespace zellige::recurrent
