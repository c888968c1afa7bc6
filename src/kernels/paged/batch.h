// How a kernel reads a PagedBatch. The tables may hold anything, so every number that leaves here is bounded.
#pragma once

#include <functional>
#include <vector>

#include "zellige/language.h"
#include "zellige/paged.h"

namespace zellige::paged {

// int32 scalars, or vectors of them.
struct Sequence {
  lang::Expr number, first_row, q_len, kv_len;

  // Negative if there are more queries than keys.
  lang::Expr first_position() const { return kv_len - q_len; }
};

// Constructing one declares the kernel's next parameters, for which `arguments` gives the arguments.
class Batch {
 public:
  // `tokens` is how many rows there are. Each sequence has `kinds` kinds of work, which `plan` counts.
  Batch(const lang::Expr& tokens, int kinds);
  static std::vector<Argument> arguments(const PagedBatch& batch);

  const lang::Ref& page_indices() const { return page_indices_; }

  // A grid of one index, which must run before the calls below. It ends the batch at the first sequence whose rows run
  // backwards or leave the array, so that each row has at most one owner.
  void plan(int together, const std::function<std::vector<lang::Expr>(const Sequence&)>& count) const;

  lang::Expr total(int kind) const;
  // How much work of this kind the earlier sequences have.
  lang::Expr before(int kind, const Sequence& sequence) const;
  // Of an item below total(kind).
  Sequence owner(int kind, const lang::Expr& item) const;
  // The rows that have an owner are consecutive.
  lang::Expr first_row() const;
  lang::Expr end_row() const;

 private:
  Sequence sequence(const lang::Expr& number) const;
  lang::Expr live() const { return live_.at({0}); }

  lang::Ref kv_lens_, page_indices_, cu_q_lens_, num_seqs_;
  lang::Expr search_steps_, tokens_;
  int kinds_;
  lang::Ref live_;
  lang::Ref ends_;  // [kinds, N]: the running sums of the counts
};

}  // namespace zellige::paged
