// The steps that forward.cpp is written in. All that differs between attention's variants is behind them.
#pragma once

#include <vector>

#include "attention/forward_parameters.h"

namespace zellige::attend {

// One block of queries in one sample, and in one head or one pack of them.
class QueryBlock {
 public:
  struct Visit {
    lang::Expr key;
    lang::Expr is_partial = false;
    lang::Expr tile = masking::kWholeBlock;
    std::vector<lang::Expr> words;
  };

  QueryBlock(const ForwardParameters& in, const Work& work);

  const lang::Expr& visit_count() const { return count_; }
  lang::Expr tile_of(const lang::Expr& number) const;  // which tile has that visit's bits
  Visit visit(const lang::Expr& number, const lang::Expr& tile) const;

  lang::Expr load_queries() const;
  lang::Expr start_scores(const lang::Expr& q, Visit& at) const;
  // Scales, changes and masks the scores, and adds them to the softmax. The weights come as `add_values` takes them.
  OnlineSoftmax::Step weigh(OnlineSoftmax& softmax, const lang::Expr& products, const Visit& at,
                            bool may_cross_end) const;
  lang::Expr add_values(const lang::Expr& out, const lang::Expr& weights, const lang::Expr& key) const;
  // Writes the result, or this piece's part of it.
  void store(const lang::Expr& sums, const OnlineSoftmax& softmax) const;

 private:
  lang::Expr query_of_row() const;  // within the block, of each row of its tiles
  std::vector<lang::Expr> words_of(const Visit& at) const;
  lang::Expr finish_scores(lang::Expr scores, const Visit& at, bool may_cross_end) const;
  lang::Expr drop(const lang::Expr& weights, const Visit& at) const;
  lang::Expr visible_bits(const Visit& at, const lang::Expr& keys_left, bool may_cross_end) const;
  void store_piece(const lang::Expr& sums, const OnlineSoftmax& softmax) const;
  void finish(const lang::Expr& sums, const OnlineSoftmax::Result& result) const;

  const ForwardParameters& in_;
  masking::BlockShape shape_;
  int packed_, rows_;
  lang::Expr index_, piece_ = 0, b_ = 0, h_ = 0, kv_head_ = 0, kv_len_ = 0, first_query_ = 0, first_visit_ = 0,
                     count_ = 0;
};

}  // namespace zellige::attend
