// Attention's forward pass, for every target. Each grid index takes one block of queries through its visits.
// With few queries, a block may hold several heads of one group, and may take just one piece of its visits.
#include "attention/forward.h"

#include "attention/query_block.h"
#include "attention/repair.h"
#include "zellige/cache.h"

namespace zellige::attend {
namespace {

using namespace lang;

constexpr int kMergedTogether = 8;

// The plain loop. It compiles to half the code of the one below, and holds one tile less.
void visit_in_turn(const QueryBlock& block, OnlineSoftmax& softmax, Var& out, bool upwards) {
  const Expr q = block.load_queries(), count = block.visit_count();
  loop(0, count, [&](const Expr& step) {
    const auto number = [&] { return upwards ? step : count - 1 - step; };
    QueryBlock::Visit at = block.visit(number(), block.tile_of(number()));
    const OnlineSoftmax::Step update = block.weigh(softmax, block.start_scores(q, at), at, true);
    out = block.add_values(out * update.decay, update.weights, at.key);
  });
}

// The same from the last visit to the first, as a software pipeline: the scores of one visit start, then the values of
// the visit before, and the softmax runs while that second product does. The only visit that can cross the end of the
// keys is the one before the loop.
void visit_overlapped(const QueryBlock& block, OnlineSoftmax& softmax, Var& out) {
  const Expr q = block.load_queries(), count = block.visit_count();
  QueryBlock::Visit last = block.visit(count - 1, block.tile_of(count - 1));
  Var tile(block.tile_of(count - 2));  // read a step ahead, since the addresses of the bits depend on it
  const OnlineSoftmax::Step first = block.weigh(softmax, block.start_scores(q, last), last, true);
  Var weights(first.weights), decay(first.decay), key(cast(last.key, DType::I32));

  loop(1, count, [&](const Expr& step) {
    QueryBlock::Visit next = block.visit(count - 1 - step, tile);
    tile = block.tile_of(count - 2 - step);
    const Expr scores = block.start_scores(q, next);
    out = block.add_values(out * decay, weights, key);
    const OnlineSoftmax::Step update = block.weigh(softmax, scores, next, false);
    weights = update.weights;
    decay = update.decay;
    key = cast(next.key, DType::I32);
  });
  out = block.add_values(out * decay, weights, key);
}

void attend_block(const ForwardParameters& all, Work work) {
  const ForwardParameters in = all.for_block(work);
  const Schedule& schedule = in.schedule;
  const QueryBlock block(in, work);
  Var out(full(schedule.rows(), in.variant.value_size, 0.0));
  // Dropout leaves no registers for a fused exponent.
  OnlineSoftmax softmax(schedule.rows(), in.scaling().unit(), schedule.narrow_weights && !in.dropout,
                        schedule.grid.skips_ones);
  if (in.short_blocks.cuts) {
    // Upwards is up to 20% faster on short heads, and 10% slower under a long window.
    visit_in_turn(block, softmax, out, !in.visits || schedule.most_visits > 0);
  } else {
    const bool overlaps = schedule.overlaps_steps && !in.variant.is_careful();
    when(block.visit_count() > 0,
         [&] { overlaps ? visit_overlapped(block, softmax, out) : visit_in_turn(block, softmax, out, false); });
  }
  block.store(out, softmax);
}

void merge_pieces(const ForwardParameters& in, const Work& work) {
  OnlineSoftmax softmax(1, in.scaling().unit());
  const Expr sums =
      in.pieces->merge(in.first_slot(work.b, work.rank), in.most_pieces, work.h, kMergedTogether, softmax);
  in.write_rows(work.b, work.h, rows(work.rank, 1), sums, in.result_of(softmax, work.b, work.h));
}

void trace_forward(const Variant& variant, const Schedule& schedule) {
  const ForwardParameters in{{variant}, schedule};
  const WorkOrder blocks{in.q,           in.query_blocks(),     schedule.heads_together,
                         in.most_pieces, schedule.heads_packed, in.sequences};
  if (variant.is_careful()) {
    const auto redo = [&](const Expr& index) { attend_block(in, blocks[index]); };
    return for_each_marked(*in.marks, schedule.rows(), in.pieces_marked, schedule.grid, redo);
  }
  blocks.grid([&](const Work& work) { attend_block(in, work); }, schedule.grid);
  if (in.pieces) WorkOrder{in.q, in.q.size(2)}.grid([&](const Work& query) { merge_pieces(in, query); });
}

}  // namespace

Kernel forward_kernel(const Variant& variant, Schedule schedule) {
  schedule.indices_wanted = 0;  // it decides only an argument
  return cached_kernel(variant.is_careful() ? "attention_repair" : "attention", trace_forward, variant, schedule);
}

}  // namespace zellige::attend
