#include "kernels/paged/batch.h"

#include <bit>
#include <deque>

#include "zellige/attention.h"

namespace zellige::paged {

using namespace lang;

Batch::Batch(const Expr& tokens, int kinds)
    : kv_lens_(input(DType::I32, {kAnySize})),
      page_indices_(input(DType::I32, {kAnySize, kAnySize})),
      cu_q_lens_(input(DType::I32, {kAnySize})),
      num_seqs_(input(DType::I32, {1})),
      search_steps_(parameter(DType::I32)),
      tokens_(tokens),
      kinds_(kinds),
      live_(scratch(DType::I32, {1})),
      ends_(scratch(DType::I32, {kinds, kv_lens_.size(0)})) {}

std::vector<Argument> Batch::arguments(const PagedBatch& batch) {
  const auto steps = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(batch.kv_lens.shape[0])));
  return {batch.kv_lens, batch.page_indices, batch.cu_q_lens, batch.num_seqs, steps};
}

Sequence Batch::sequence(const Expr& number) const {
  const auto bounded = [](const Expr& x) { return clamp(x, 0, kMaxLength); };
  const Expr first_row = bounded(cu_q_lens_.at({number}));
  return {number, first_row, bounded(cu_q_lens_.at({number + 1}) - first_row), bounded(kv_lens_.at({number}))};
}

void Batch::plan(int together, const std::function<std::vector<Expr>(const Sequence&)>& count) const {
  grid(1, [&](const Expr&) {
    const Expr claimed = cast(clamp(cast(num_seqs_.at({0}), DType::I64), 0, kv_lens_.size(0)), DType::I32);
    Var live(full(1, 1, claimed));
    std::deque<Var> totals;
    for (int kind = 0; kind < kinds_; ++kind) totals.emplace_back(full(1, 1, constant(0, DType::I32)));

    loop(0, ceil_div(claimed, together), [&](const Expr& step) {
      const Expr number = cast(step * together + col_indices(together), DType::I32);
      const Expr begin = cu_q_lens_.at({number}), end = cu_q_lens_.at({number + 1});
      const Expr is_sound = (begin >= 0) & (begin <= end) & (end <= cast(tokens_, DType::I32));
      live = minimum(live, min(where(is_sound, claimed, number), 1));
      const std::vector<Expr> counts = count(sequence(number));
      for (int kind = 0; kind < kinds_; ++kind) {
        const Expr own = where(number < live, counts[kind], 0);
        ends_.store({kind, cols(step * together, together)}, totals[kind] + cumsum(own, 1));
        totals[kind] += sum(own, 1);
      }
    });
    live_.store({cols(0, 1)}, live);
  });
}

// Here and below, position -1 reads as zero.
Expr Batch::total(int kind) const { return ends_.at({kind, live() - 1}); }

Expr Batch::before(int kind, const Sequence& sequence) const { return ends_.at({kind, sequence.number - 1}); }

// A binary search.
Sequence Batch::owner(int kind, const Expr& item) const {
  const Expr count = live();
  Var passed(constant(0, DType::I32));
  loop(0, search_steps_, [&](const Expr& step) {
    const Expr more = passed + (1 << (search_steps_ - 1 - cast(step, DType::I32)));
    passed = where((more < count) & (ends_.at({kind, more - 1}) <= item), more, passed);
  });
  return sequence(passed);
}

Expr Batch::first_row() const { return where(live() > 0, cu_q_lens_.at({0}), 0); }
Expr Batch::end_row() const { return where(live() > 0, cu_q_lens_.at({live()}), 0); }

}  // namespace zellige::paged
