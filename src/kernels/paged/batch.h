// How a kernel reads a PagedBatch. The tables may hold anything, so every number that leaves here is bounded.
#pragma once

#include <functional>
#include <vector>

#include "zellige/language.h"
#include "zellige/named_arguments.h"
#include "zellige/paged.h"

namespace zellige::paged {

// int32 scalars, or vectors of them.
struct Sequence {
  lang::Expr number, first_row, q_len, kv_len;

  // Negative if there are more queries than keys.
  lang::Expr first_position() const { return kv_len - q_len; }
};

// Constructing one declares the kernel's next parameters, for which `arguments` gives the arguments.
class Tables {
 public:
  // `tokens` is how many rows there are.
  explicit Tables(const lang::Expr& tokens);
  static void add_arguments(const PagedBatch& batch, NamedArguments& arguments);

  const lang::Ref& page_indices() const { return page_indices_; }
  // How many sequences are said to be live.
  lang::Expr claimed() const;
  Sequence sequence(const lang::Expr& number) const;

  // Whether num_seqs is out of range, or a live sequence's rows run backwards or leave the array.
  lang::Expr is_broken() const;
  // Whether it has new tokens, and either a length that cannot be or no page for the `window` keys up to one of them.
  lang::Expr is_faulty(const Sequence& sequence, const lang::Expr& pages, const lang::Expr& page_size,
                       const lang::Expr& window) const;

 protected:
  // The second takes a vector of numbers.
  lang::Expr has_bad_count() const { return num_seqs_.at({0}) != claimed(); }
  lang::Expr has_bad_rows(const lang::Expr& number) const;

  lang::Ref kv_lens_, page_indices_, cu_q_lens_, num_seqs_;
  lang::Expr tokens_;
};

// The tables, and the work that they ask for.
class Batch : public Tables {
 public:
  // Each sequence has `kinds` kinds of work, which `plan` counts.
  Batch(const lang::Expr& tokens, int kinds);
  static void add_arguments(const PagedBatch& batch, NamedArguments& arguments);

  // A grid that must run before the calls below. A broken batch has no work, so each row has at most one owner. One
  // index counts, and further ones call `beside` for each live sequence.
  void plan(int together, const std::function<std::vector<lang::Expr>(const Sequence&)>& count,
            const std::function<void(const Sequence&)>& beside = {}) const;

  lang::Expr total(int kind) const;
  // How much work of this kind the earlier sequences have.
  lang::Expr before(int kind, const Sequence& sequence) const;
  // Of an item below total(kind).
  Sequence owner(int kind, const lang::Expr& item) const;
  // The rows that have an owner are consecutive.
  lang::Expr first_row() const;
  lang::Expr end_row() const;

 private:
  void count_work(int together, const std::function<std::vector<lang::Expr>(const Sequence&)>& count) const;
  lang::Expr live() const { return live_.at({0}); }

  lang::Expr search_steps_;
  int kinds_;
  lang::Ref live_;
  lang::Ref ends_;  // [kinds, N]: the running sums of the counts
};

}  // namespace zellige::paged
