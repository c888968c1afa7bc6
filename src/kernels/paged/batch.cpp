#include "paged/batch.h"

#include <bit>
#include <deque>

#include "zellige/attention.h"
#include "zellige/signature.h"

namespace zellige::paged {

using namespace lang;

namespace {

// A GPU waits for memory at each step, so a long table goes in long runs.
constexpr int kShortRun = 128, kLongRun = 2048;

// Whether `is_bad` holds for any number from `begin` up to `end`. It is given a run of them, as an index and as a
// vector.
Expr any_between(const Expr& begin, const Expr& end, const std::function<Expr(const Index&, const Expr&)>& is_bad) {
  Var has_any(false);
  const auto search = [&](int run) {
    Var found(full(1, run, constant(0, DType::I32)));
    loop(0, ceil_div(end - begin, run), [&](const Expr& step) {
      const Expr first = begin + step * run, number = cast(first + col_indices(run), DType::I32);
      found = found | cast((number < end) & is_bad(cols(first, run), number), DType::I32);
    });
    has_any = to_scalar(max(found, 1)) != 0;
  };
  when(
      end - begin > 2 * kShortRun, [&] { search(kLongRun); }, [&] { search(kShortRun); });
  return has_any;
}

}  // namespace

Tables::Tables(const Expr& tokens)
    : kv_lens_(input("kv_lens", DType::I32, {kAnySize})),
      page_indices_(input("page_indices", DType::I32, {kAnySize, kAnySize})),
      cu_q_lens_(input("cu_q_lens", DType::I32, {kAnySize})),
      num_seqs_(input("num_seqs", DType::I32, {1})),
      tokens_(tokens) {}

void Tables::add_arguments(const PagedBatch& batch, NamedArguments& arguments) {
  arguments.add("kv_lens", batch.kv_lens).add("page_indices", batch.page_indices);
  arguments.add("cu_q_lens", batch.cu_q_lens).add("num_seqs", batch.num_seqs);
}

Expr Tables::claimed() const {
  return cast(clamp(cast(num_seqs_.at({0}), DType::I64), 0, kv_lens_.size(0)), DType::I32);
}

Sequence Tables::sequence(const Expr& number) const {
  const auto bounded = [](const Expr& x) { return clamp(x, 0, kMaxLength); };
  const Expr first_row = bounded(cu_q_lens_.at({number}));
  return {number, first_row, bounded(cu_q_lens_.at({number + 1}) - first_row), bounded(kv_lens_.at({number}))};
}

Expr Tables::has_bad_rows(const Expr& number) const {
  const Expr begin = cu_q_lens_.at({number}), end = cu_q_lens_.at({number + 1});
  return (begin < 0) | (begin > end) | (end > cast(tokens_, DType::I32));
}

Expr Tables::is_broken() const {
  const Expr bad_rows =
      any_between(0, claimed(), [&](const Index&, const Expr& number) { return has_bad_rows(number); });
  return bad_rows | has_bad_count();
}

Expr Tables::is_faulty(const Sequence& sequence, const Expr& pages, const Expr& page_size, const Expr& window) const {
  const Expr has_bad_length =
      (sequence.first_position() < 0) | (kv_lens_.at({sequence.number}) > page_indices_.size(1) * page_size);
  const Expr begin = trunc_div(maximum(sequence.first_position() - window + 1, 0), page_size);
  const Expr end = where(has_bad_length | (sequence.q_len == 0), begin, ceil_div(sequence.kv_len, page_size));
  const Expr lacks_page = any_between(begin, end, [&](const Index& entries, const Expr&) {
    const Expr page = whole(page_indices_.load({sequence.number, entries}));
    return (page < 0) | (page >= cast(pages, DType::I32));
  });
  return (sequence.q_len > 0) & (has_bad_length | lacks_page);
}

Batch::Batch(const Expr& tokens, int kinds)
    : Tables(tokens),
      search_steps_(parameter("search_steps", DType::I32)),
      kinds_(kinds),
      live_(scratch(DType::I32, {1})),
      ends_(scratch(DType::I32, {kinds, kv_lens_.size(0)})) {}

void Batch::add_arguments(const PagedBatch& batch, NamedArguments& arguments) {
  Tables::add_arguments(batch, arguments);
  const auto steps = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(batch.kv_lens.shape[0])));
  arguments.add("search_steps", steps);
}

void Batch::plan(int together, const std::function<std::vector<Expr>(const Sequence&)>& count,
                 const std::function<void(const Sequence&)>& beside) const {
  if (!beside) return grid(1, [&](const Expr&) { count_work(together, count); });
  grid(kv_lens_.size(0) + 1, [&](const Expr& index) {
    when(index == 0, [&] { count_work(together, count); });
    when((index > 0) & (index <= claimed()), [&] { beside(sequence(cast(index - 1, DType::I32))); });
  });
}

void Batch::count_work(int together, const std::function<std::vector<Expr>(const Sequence&)>& count) const {
  const Expr claimed = Tables::claimed();
  Var live(full(1, 1, where(has_bad_count(), 0, claimed)));
  std::deque<Var> totals;
  for (int kind = 0; kind < kinds_; ++kind) totals.emplace_back(full(1, 1, constant(0, DType::I32)));

  loop(0, ceil_div(claimed, together), [&](const Expr& step) {
    const Expr number = cast(step * together + col_indices(together), DType::I32);
    live = minimum(live, min(where((number < claimed) & has_bad_rows(number), 0, claimed), 1));
    const std::vector<Expr> counts = count(sequence(number));
    for (int kind = 0; kind < kinds_; ++kind) {
      const Expr own = where(number < live, counts[kind], 0);
      ends_.store({kind, cols(step * together, together)}, totals[kind] + cumsum(own, 1, DType::I32));
      totals[kind] += sum(own, 1, DType::I32);
    }
  });
  live_.store({cols(0, 1)}, live);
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
