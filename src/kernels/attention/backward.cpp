// Attention's backward pass, for every target: the elementwise grids, and the order of all of them.
#include "attention/backward.h"

#include <cmath>
#include <numbers>

#include "attention/backward_parameters.h"
#include "attention/repair.h"
#include "zellige/cache.h"
#include "zellige/support.h"

namespace zellige::attend {
namespace {

using namespace lang;

constexpr int kSinkStretch = 256;

using TileBody = void(const BackwardParameters& in, const Expr& b, const Expr& h, const Index& tokens);

Expr tiles_in(const BackwardParameters& in, const Ref& array) {
  return ceil_div(array.size(2), in.schedule.rows_prepared);
}

void run_tile(const BackwardParameters& in, const Ref& array, const Work& work, TileBody* body) {
  const Expr first = masking::as_position(work.rank * in.schedule.rows_prepared);
  body(in, work.b, work.h, rows(first, in.schedule.rows_prepared, in.short_blocks.valid(array.size(2) - first)));
}

void add_tile_grid(const BackwardParameters& in, const Ref& array, TileBody* body) {
  WorkOrder{array, tiles_in(in, array)}.grid([&](const Work& work) { run_tile(in, array, work, body); });
}

void prepare(const BackwardParameters& in, const Expr& b, const Expr& h, const Index& queries) {
  const TokenBlock block = in.queries_in_place(b, h, queries), in_order{b, h, queries};
  const int width = in.variant.value_size;
  // All is loaded before anything is stored, so that the loads overlap.
  const Expr lse = block.load(in.lse), remainder = block.load(in.lse_remainder), d_lse = block.load(in.d_lse);
  const Expr out = cast(block.load(in.out, width), DType::F32);
  const Expr d_out = cast(in_order.load(in.d_out, width), DType::F32);
  Expr shift = in.fuses_exponent() ? lse * -std::numbers::log2e : -lse;
  // The careful products take only the finite part of an operand, so the rest reaches its visible pairs from here.
  if (in.variant.is_careful()) shift = shift + poison_of(d_out) + poison_of(in_order.load(in.q, in.variant.head_size));
  // A row that sees nothing, or that the loss does not use, gets weights and a delta of 0 whatever else it holds. One
  // that sees only its sink has a result of 0, which no cotangent moves.
  const Expr is_idle = (lse == -INFINITY) | (sum(abs(d_out), 1) + abs(d_lse) == 0.0);
  const Expr delta = sum(in.sinks ? where(out == 0.0, 0.0, out * d_out) : out * d_out, 1) - d_lse;
  in.statistics.store({b, h, +kShift, queries}, where(is_idle, -INFINITY, shift));
  in.statistics.store({b, h, +kRemainder, queries}, remainder);
  in.statistics.store({b, h, +kDelta, queries}, where(is_idle, 0.0, delta));
  if (in.dq_sum) in.dq_sum->store({b, h, queries, cols(0, in.variant.head_size)}, 0.0);
  if (!in.variant.is_careful()) in.marks->set({b, trunc_div(h, in.group_size())}, false);
}

void finish_dq(const BackwardParameters& in, const Expr& b, const Expr& h, const Index& queries) {
  in.store_dq(b, h, queries, TokenBlock{b, h, queries}.load(*in.dq_sum, in.variant.head_size));
}

void add_up_shares(const BackwardParameters& in, const Expr& b, const Expr& h, const Index& keys) {
  const auto add_up = [&](const Ref& shares, const Ref& gradient, int width) {
    Var total(full(keys.size, width, 0.0));
    loop(0, in.shares, [&](const Expr& share) {
      total += TokenBlock{b, h * in.shares + share, keys}.load(shares, width);
    });
    in.keys_in_place(b, h, keys).store(gradient, total);
  };
  add_up(*in.dk_shares, in.dk, in.variant.head_size);
  add_up(*in.dv_shares, in.dv, in.variant.value_size);
}

// A sink is a key whose value is zero.
void add_sink_grid(const BackwardParameters& in) {
  grid(in.d_sinks->size(0), [&](const Expr& h) {
    const Expr sink = cast(in.sinks->at({h}), DType::F32);
    Var total(full(1, kSinkStretch, 0.0));
    loop(0, in.q.size(0), [&](const Expr& b) {
      loop(tiled(in.q.size(2), kSinkStretch), [&](const TileRange& stretch) {
        const Index queries = cols(stretch.start, kSinkStretch);
        const auto statistic = [&](RowStatistic which) { return whole(in.statistics.load({b, h, +which, queries})); };
        const Expr row = queries.start + col_indices(kSinkStretch);
        const Expr lse = in.variant.left_in_place.queries ? in.lse.at({b, h, in.query_positions->at({b, h, row})})
                                                          : whole(in.lse.load({b, h, queries}));
        const Expr counts = (row < in.q.size(2)) & (statistic(kShift) != -INFINITY);
        total += where(counts, exp(sink - lse - statistic(kRemainder)) * statistic(kDelta), 0.0);
      });
    });
    in.d_sinks->store({h}, -sum(total, 1));
  });
}

void trace_backward(BackwardParameters& in) {
  add_tile_grid(in, in.q, prepare);
  if (in.schedule.has_two_passes) {
    const auto real = [](const Expr& size) { return cast(size, DType::F64); };
    const Expr planes = in.q.size(0) * in.q.size(1);
    in.tables.begin_measuring(planes * in.query_blocks());
    add_query_grid(in);
    in.tables.end_measuring([&] {
      return real(planes) * real(in.q.size(2)) *
             real(in.query_sequences ? in.query_sequences->most_keys() : in.k.size(2));
    });
  } else {
    in.tables.clear();
  }
  add_key_grid(in);
  if (in.dk_shares) add_tile_grid(in, in.k, add_up_shares);
  if (in.dq_sum) add_tile_grid(in, in.q, finish_dq);
  if (in.sinks) add_sink_grid(in);
  in.tables.finish();
}

// All the grids above as one, so that clean data costs one short launch. An index takes a key head and its group, since
// dQ is a sum over all their keys. The sinks' gradients are right as they are.
void trace_repair(const BackwardParameters& in) {
  const auto redo = [&](const Expr& b, const Expr& kv_head) {
    const auto for_each_head = [&](const Expr& blocks, const std::function<void(const Work&)>& body) {
      loop(kv_head * in.group_size(), (kv_head + 1) * in.group_size(), [&](const Expr& h) {
        loop(0, blocks, [&](const Expr& rank) {
          body({b, cast(h, DType::I32) & INT32_MAX, masking::as_position(rank)});
        });
      });
    };
    for_each_head(tiles_in(in, in.q), [&](const Work& work) { run_tile(in, in.q, work, prepare); });
    loop(0, in.key_blocks(), [&](const Expr& rank) { run_key_block(in, {b, kv_head, masking::as_position(rank)}); });
    if (in.dq_sum)
      return for_each_head(tiles_in(in, in.q), [&](const Work& work) { run_tile(in, in.q, work, finish_dq); });
    for_each_head(in.query_blocks(), [&](const Work& work) { run_query_block(in, work); });
  };
  lang::Schedule hints = in.schedule.grid;
  hints.rare = true;
  const auto redo_if_marked = [&](const Work& work) {
    when(in.marks->at({work.b, work.h}), [&] { redo(work.b, work.h); });
  };
  WorkOrder{in.k, 1}.grid(redo_if_marked, hints);
}

}  // namespace

BackwardParameters BackwardParameters::for_block(Work& work, bool is_of_keys) const {
  BackwardParameters own = *this;
  const std::optional<SequenceBlocks>& blocks = is_of_keys ? key_sequences : query_sequences;
  if (!blocks) return own;
  const SequenceBlocks::Entry entry = own.enter_sequence(*blocks, is_of_keys ? own.by_keys : own.by_queries, work);
  for (Ref* array : {&own.lse, &own.d_out, &own.dq}) *array = entry.queries.of(*array);
  for (Ref* array : {&own.dk, &own.dv}) *array = entry.keys.of(*array);
  own.statistics = entry.queries.of(statistics, 3);
  if (dq_sum) own.dq_sum = entry.queries.of(*dq_sum);
  return own;
}

void BackwardParameters::store_dq(const Expr& b, const Expr& h, const Index& queries, const Expr& sums) const {
  // Here a fused exponent is off by as much as rounding to bfloat16.
  constexpr double kLargestFusedLse = 0x1p15;
  const TokenBlock block = queries_in_place(b, h, queries);
  const Expr kv_head = trunc_div(h, group_size());
  if (fuses_exponent()) {
    const Expr size = abs(block.load(lse));
    mark(b, kv_head, (size > kLargestFusedLse) & (size < INFINITY));
  }
  mark(b, kv_head, short_blocks.limited(is_spoilt(sums), 0, q.size(2) - queries.start));
  block.store(dq, sums * gain(b, scale));
}

Kernel backward_kernel(const Variant& variant, BackwardVariant backward) {
  // The kernel takes the values of these as arguments.
  if (backward.schedule.sequential_keys) backward.schedule.sequential_keys = true;
  backward.schedule.shares = std::min(backward.schedule.shares, 2);
  const auto trace = [](const Variant& variant, const BackwardVariant& backward) {
    BackwardParameters in{{variant}, backward};
    variant.is_careful() ? trace_repair(in) : trace_backward(in);
  };
  return cached_kernel(variant.is_careful() ? "attention_backward_repair" : "attention_backward", trace, variant,
                       backward);
}

}  // namespace zellige::attend
