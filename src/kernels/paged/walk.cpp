// The loop has the order of attention/forward.cpp, which is its software pipeline. Blocks go from last to first, so the
// only one that can reach back before the window has its values added after the loop.
#include "paged/walk.h"

#include <bit>

#include "attention/repair.h"
#include "zellige/attention.h"

namespace zellige::paged {
namespace {

using namespace lang;
using attend::OnlineSoftmax;

constexpr int kKeys = 0, kValues = 1;

}  // namespace

Expr Walk::run(const std::function<Expr()>& load_queries, const Expr& first, const Expr& end,
               OnlineSoftmax& softmax) const {
  if (in.is_careful) return run_carefully(load_queries(), first, end, softmax);
  const DType weight_dtype = tiling.narrow ? in.variant.dtype : DType::F32;
  Var sums(full(tiling.rows, in.variant.value_size(), 0.0));
  when(first < end, [&] {
    const Expr q = load_queries();
    const OnlineSoftmax::Step opening = softmax.add(finish_scores(start_scores(q, end - 1), end - 1));
    Var weights(cast(opening.weights, weight_dtype)), decay(opening.decay);

    loop(1, end - first, [&](const Expr& step) {
      const Expr block = end - 1 - as_int32(step);
      const Expr products = start_scores(q, block);
      const Expr decayed = sums * decay;
      sums = dot(weights, load(block + 1, kValues), decayed);
      const OnlineSoftmax::Step update = softmax.add(finish_scores(products, block));
      weights = cast(update.weights, weight_dtype);
      decay = update.decay;
    });

    const Expr v = without_dead_values(load(first, kValues), first);
    sums = dot(weights, v, sums * decay);
  });
  return sums;
}

Expr Walk::run_carefully(const Expr& q, const Expr& first, const Expr& end, OnlineSoftmax& softmax) const {
  Var sums(full(tiling.rows, in.variant.value_size(), 0.0));
  loop(0, end - first, [&](const Expr& step) {
    const Expr block = end - 1 - as_int32(step), scores = finish_scores(start_scores(q, block), block);
    const OnlineSoftmax::Step update = softmax.add(scores);
    const Expr weights = attend::with_hidden_marked(update.weights, scores);
    sums = attend::add_visible(tiling.narrow ? cast(weights, in.variant.dtype) : weights, load(block, kValues),
                               sums * update.decay);
  });
  return sums;
}

void Walk::run_heads(int count, const std::function<Expr(const Expr&)>& load_queries, const Expr& first,
                     const Expr& end, const Finish& finish) const {
  const int width = in.variant.value_size();
  const Ref queries = scratch(DType::F32, {count, tiling.rows, in.variant.head_size});
  const Ref sums = scratch(DType::F32, {count, tiling.rows, width});
  const Ref peaks = scratch(DType::F32, {count, tiling.rows}), totals = scratch(DType::F32, {count, tiling.rows});
  const auto column = [&](const Expr& head) { return std::vector<Index>{head, rows(0, tiling.rows)}; };
  const auto matrix = [&](const Expr& head) { return std::vector<Index>{head, rows(0, tiling.rows), cols(0, width)}; };
  const auto query = [&](const Expr& head) {
    return std::vector<Index>{head, rows(0, tiling.rows), cols(0, in.variant.head_size)};
  };
  const auto resume = [&](const Expr& head) {
    return OnlineSoftmax(peaks.load(column(head)), totals.load(column(head)), in.scaling().unit());
  };

  loop(0, count, [&](const Expr& head) {
    queries.store(query(head), load_queries(kv_head + as_int32(head)));
    sums.store(matrix(head), 0.0);
    peaks.store(column(head), -INFINITY);
    totals.store(column(head), 0.0);
  });
  loop(first, end, [&](const Expr& block) {
    loop(0, count, [&](const Expr& head) {
      Walk own = *this;
      own.kv_head = kv_head + as_int32(head);
      const Expr scores = finish_scores(own.start_scores(queries.load(query(head)), block), block);
      OnlineSoftmax softmax = resume(head);
      const OnlineSoftmax::Step step = softmax.add(scores);
      peaks.store(column(head), softmax.peak());
      totals.store(column(head), softmax.total());
      const auto add = [&](const Expr& v) {
        const Expr decayed = sums.load(matrix(head)) * step.decay;
        sums.store(matrix(head), dot(step.weights, v, decayed));
      };
      const Expr v = own.load(block, kValues);
      if (!in.variant.has_window) return add(v);
      when(
          block == first, [&] { add(without_dead_values(v, block)); }, [&] { add(v); });
    });
  });
  loop(0, count, [&](const Expr& head) { finish(kv_head + as_int32(head), sums.load(matrix(head)), resume(head)); });
}

// Slots before the window may have been given away, and 0 * NaN is NaN.
Expr Walk::without_dead_values(const Expr& v, const Expr& block) const {
  return in.variant.has_window ? where(key_of(block) + row_indices(tiling.keys) < in.first_key(lowest), 0, v) : v;
}

// The mask changes no block's number. It lets the compiler prove that positions fit 32 bits.
Expr Walk::key_of(const Expr& block) const {
  const auto blocks = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(kMaxLength / tiling.keys + 1)));
  return (cast(block, DType::I64) & (blocks - 1)) * tiling.keys;
}

Expr Walk::load(const Expr& block, int which) const {
  const Expr key = key_of(block);
  const Ref& array = which == kKeys ? in.cache : in.values;
  const Expr head = in.variant.is_separate() ? kv_head : 2 * kv_head + which;
  const int width = which == kKeys ? in.variant.head_size : in.variant.value_size();
  const Expr tile = whole(array.load_pages(in.batch.page_indices().pick(0, sequence.number),
                                           rows(key, tiling.keys, sequence.kv_len - key), {head, cols(0, width)}));
  return in.variant.has_fp8_cache() ? cast(tile, tiling.narrow ? in.variant.dtype : DType::F32) : tile;
}

Expr Walk::start_scores(const Expr& q, const Expr& block) const { return dot(q, transpose(load(block, kKeys))); }

// Keys past kv_len come after every query, so they need no test of their own.
Expr Walk::finish_scores(const Expr& products, const Expr& block) const {
  const Expr key = as_int32(key_of(block));
  Var scores(in.scaling().scaled(products));
  when((key + (tiling.keys - 1) > lowest) | (key < in.first_key(highest)), [&] {
    const Expr j = key + as_int32(col_indices(tiling.keys));
    const Expr visible = in.variant.has_window ? (j <= positions) & (j > positions - in.window) : j <= positions;
    scores = where(visible, scores, -INFINITY);
  });
  return scores;
}

}  // namespace zellige::paged
