#pragma once

#include "attention/softmax.h"
#include "paged/parameters.h"

namespace zellige::paged {

inline lang::Expr as_int32(const lang::Expr& x) { return cast(x, DType::I32); }

// One tile of queries on its way through some of its sequence's blocks of keys. Prefills and decodes differ only in
// what the rows of the tile are.
struct Walk {
  const Parameters& in;
  const Tiling& tiling;
  Sequence sequence;
  lang::Expr kv_head;
  lang::Expr positions;        // of the rows
  lang::Expr lowest, highest;  // bounds on the positions of the rows that matter

  // Gives the sums of the weighted values over the blocks [first, end). `load_queries` runs only if there are any.
  lang::Expr run(const std::function<lang::Expr()>& load_queries, const lang::Expr& first, const lang::Expr& end,
                 attend::OnlineSoftmax& softmax) const;

  // The same for `count` key heads from `kv_head` on, which take turns at each block, so that a page is read in one go.
  // Both functions are called for each key head.
  using Finish = std::function<void(const lang::Expr& kv_head, const lang::Expr& sums, const attend::OnlineSoftmax&)>;
  void run_heads(int count, const std::function<lang::Expr(const lang::Expr& kv_head)>& load_queries,
                 const lang::Expr& first, const lang::Expr& end, const Finish& finish) const;

 private:
  lang::Expr run_carefully(const lang::Expr& q, const lang::Expr& first, const lang::Expr& end,
                           attend::OnlineSoftmax& softmax) const;
  lang::Expr without_dead_values(const lang::Expr& v, const lang::Expr& block) const;
  lang::Expr key_of(const lang::Expr& block) const;
  lang::Expr load(const lang::Expr& block, int which) const;
  lang::Expr start_scores(const lang::Expr& q, const lang::Expr& block) const;
  lang::Expr finish_scores(const lang::Expr& products, const lang::Expr& block) const;
};

}  // namespace zellige::paged
