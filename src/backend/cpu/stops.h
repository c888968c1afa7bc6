// How far along its contracted axis each dot and each reduction must go. The language fills the padding of a short tile
// before either reads it:
//
//   f = if n < 64 { select iota < n, x, 0 } else { x }
//   s = dot f, (load V, i, 0, n, 64)
//
// Both operands are zero from `n` on, so the dot stops there. Nothing then reads what was filled in, and `f` becomes
// `x`. A reduction stops in the same way where its operand turns into the identity.
#pragma once

#include <vector>

#include "backend/cpu/edges.h"

namespace zellige::cpu {

// A dot that cannot stop at just any depth stops at a multiple of this, and so needs its operands' zeros up to there.
inline constexpr int kDepthGranule = 4;

// By the result of each dot and reduction of an oriented grid, from which it takes the fills that become needless.
std::vector<Edges> find_stops(ir::Program& program, const EdgeReader& reader);

// Finds where the tiles of an oriented grid turn into a constant.
class Tails {
 public:
  Tails(const ir::Program& program, const EdgeReader& reader);

  Edge equal_from(ir::Value tile, int side, double constant) const;
  Edge false_from(ir::Value tile, int side) const { return equal_from(tile, side, 0); }
  // If `tile` is `iota < count` along that side, which is also true before its edge.
  Edge of_comparison(ir::Value tile, int side) const;
  // Whether its scalars are made before `value` is. A carried tile counts as made where its loop starts.
  bool is_known_before(const Edge& edge, ir::Value value) const;

  const ir::Op* made_by(ir::Value value, ir::OpKind kind) const;

 private:
  bool is_constant(ir::Value value, double constant) const;
  bool holds_if_short(ir::Value condition, const Edge& edge, int extent) const;

  const ir::Program& program_;
  const EdgeReader& reader_;
  const std::vector<const ir::Op*> definitions_;
  std::vector<int> positions_;  // in program order; 0 for what comes from outside the grid
};

}  // namespace zellige::cpu
