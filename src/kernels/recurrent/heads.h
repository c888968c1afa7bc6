// The gated delta rule and SSD, which are one recurrence on a state S [K, V] for each head:
//
//   S *= exp(g)      S += outer(k, u)      out = q @ S
//
// The delta rule has u = beta * (v - k @ S). SSD has u = beta * v, with q = C, k = B, v = x, beta = dt and g = dt * A.
// A chunk of tokens takes a few matrix products. With `between[i, j]` the decay from token j to token i, and S the
// state before the chunk:
//
//   error   = v - from_start * (k @ S)                  SSD: v
//   overlap = beta * between * (k @ k.T), for j < i
//   u       = inverse(1 + overlap) @ (beta * error)     SSD: beta * error
//   out     = from_start * (q @ S) + (between * (q @ k.T)) @ u
//   S       = across * S + k.T @ (to_end * u)
//
// The columns of S do not affect each other, so an index of a grid takes a block of them.
#pragma once

#include <optional>

#include "recurrent/mamba.h"

namespace zellige::recurrent {

struct HeadVariant {
  bool operator==(const HeadVariant&) const = default;

  bool is_ssd, normalizes;
  int key_size, block;
  int chunk;  // a power of two; 1 takes token by token
};

void trace_heads(const Signature& signature, const HeadVariant& variant);
// It takes the number "parts": how many indices share the heads of a group, and so the gradients of q and k.
void trace_heads_backward(const Signature& signature, const HeadVariant& variant);

// The rest is shared by the two passes.

struct HeadNames {
  explicit HeadNames(const HeadVariant& variant)
      : q(variant.is_ssd ? "C" : "q"), k(variant.is_ssd ? "B" : "k"), v(variant.is_ssd ? "x" : "v") {}

  std::string_view q, k, v;
};

// Of a chunk's pairs of tokens (i, j), those with j < i, and those with j <= i.
Expr is_earlier(int chunk);
Expr is_not_later(int chunk);

// Each is the exponential of a sum of g, never of a difference of sums, which strong decays would make imprecise.
struct Decays {
  explicit Decays(const Expr& g);

  Expr between;             // zero for j > i
  Expr from_start, to_end;  // columns
  Expr across;              // 1 x 1
};

// Rows of q or k, as the recurrence takes them.
struct Vectors {
  Expr values;
  std::optional<Expr> inverse_norm;
};

// A chunk of one head. Past its end all is zero, which leaves the state as it is.
struct HeadChunk {
  Vectors q, k;
  Expr v, g, beta;
  Expr dt_slope = 0;  // of SSD
};

// What a chunk adds to the state.
struct Update {
  Expr error;
  std::optional<Expr> inverse;  // of the delta rule

  Expr u(const Expr& beta) const { return inverse ? dot(*inverse, beta * error) : beta * error; }
};

// One block of the columns of one head.
class Head {
 public:
  // `number` counts through the heads, and through the blocks of each.
  Head(const Parameters& parameters, const HeadVariant& variant, const Expr& number);
  static Expr count(const Parameters& parameters, const HeadVariant& variant);

  StateTile state_of(const Sequence& sequence) const;
  HeadChunk load(const Chunk& chunk) const;
  Update update(const HeadChunk& in, const Decays& decays, const Expr& state) const;
  static Expr read(const HeadChunk& in, const Decays& decays, const Expr& state, const Expr& u);
  static Expr advanced(const HeadChunk& in, const Decays& decays, const Expr& state, const Expr& u);

  const Parameters& parameters;
  const HeadVariant& variant;
  const HeadNames names;
  const Expr blocks, head, block;
  const Indices key_columns, columns;
  const MambaEnds ends;
};

}  // namespace zellige::recurrent
