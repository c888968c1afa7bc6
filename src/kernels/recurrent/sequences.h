// While tracing: how the recurrent kernels find their sequences, and walk through them in either direction.
#pragma once

#include <functional>
#include <vector>

#include "recurrent/parameters.h"

namespace zellige::recurrent {

using lang::Expr;
using lang::Index;
using lang::Ref;
using lang::Var;
using Indices = std::vector<Index>;

// As float32, with zeros outside the array.
Expr load_floats(const Ref& array, const Indices& indices);
// A copy in the step's scratch, from which single rows can be loaded.
Ref staged(const Expr& tile);
// exp(x), rounded well near 0. A weak decay is applied thousands of times, so an error in its last bits adds up.
Expr exp_of_decay(const Expr& x);
Expr silu(const Expr& x);
Expr slope_of_silu(const Expr& x);

// Up to `size` neighbouring tokens of one sequence, which are the rows of its tiles.
struct Chunk {
  Expr row, start, count;  // where it lies in an array [batch, T, ...]
  int size;

  Expr is_real() const;  // a column, false past `count`
  // `rest` indexes the axes after those two.
  Expr load(const Ref& array, const Indices& rest) const { return load_floats(array, at({}, rest)); }
  void store(const Ref& array, const Indices& rest, const Expr& tile) const { array.store(at({}, rest), tile); }
  Indices at(Indices before, const Indices& rest) const;
};

// The tokens from `begin` up to `end` in a row of the batch.
struct Tokens {
  Expr row, begin, end;

  Expr chunks(int size) const { return lang::ceil_div(end - begin, size); }
  Chunk chunk(const Expr& number, int size) const;
  void for_each_chunk(int size, const std::function<void(const Chunk&)>& body) const;
};

struct Sequence : Tokens {
  Expr number;
};

// A grid over each sequence and each of `places` parts of its work. `tokens` is any array [batch, T, ...].
void grid_of_sequences(const Parameters& parameters, const Ref& tokens, const Expr& places,
                       const std::function<void(const Sequence&, const Expr& place)>& body);

// The part of a sequence's state that one index of a grid carries, and its way into and out of the call's arrays.
struct StateTile {
  const Parameters& parameters;
  Indices at;
  int rows, cols;

  Expr initial() const;
  void store_final(const Expr& state) const;
  Expr final_cotangent() const;
  void store_initial_gradient(const Expr& gradient) const;
};

// A backward pass needs the states from the last to the first. It runs forwards once, keeps the state before each span
// of tokens, and works out those within a span again when it gets there.
class Checkpoints {
 public:
  using Visit = std::function<void(Var& state, const Tokens& span)>;

  // Outside the grid.
  Checkpoints(const Ref& tokens, const Expr& places, int span, int rows, int cols);
  // `advance` takes the state through a span. `undo` gets each span, from the last on, with the state before it.
  void retrace(const Sequence& sequence, const Expr& place, const StateTile& tile, const Visit& advance,
               const Visit& undo) const;

 private:
  int span_;
  Ref states_;
};

}  // namespace zellige::recurrent
