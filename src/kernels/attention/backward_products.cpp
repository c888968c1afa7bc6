// With weights P = softmax(S) and delta = rowsum(dO * O) - dLSE, one pair of blocks gives
//
//   dP = dO V^T     dS = P * (dP - delta)     dV += P^T dO     dK += dS^T Q     dQ += dS K
//
// Dropout zeroes and scales the same elements of dP, and of the P in dV.
//
// The grid by keys computes the scores transposed, so that P^T and dS^T feed their products as they stand.
#include <array>
#include <cmath>
#include <numbers>

#include "attention/backward_parameters.h"
#include "attention/repair.h"

namespace zellige::attend {
namespace {

using namespace lang;
using masking::as_length;
using masking::as_position;
using masking::kWordBits;

// Gives a vector along the queries.
using Statistics = std::function<Expr(RowStatistic)>;

Statistics statistics_of(const BackwardParameters& in, const Work& work, const Index& queries) {
  return [&in, work, queries](RowStatistic which) {
    return whole(in.statistics.load({work.b, work.h, +which, queries}));
  };
}

// One visit: a tile whose rows are outer positions, and whose columns are inner ones.
class Pair {
 public:
  struct Place {
    Expr b, h, kv_head, kv_len;
    Expr outer, inner;
    Expr tile;
    Expr poison;  // of the keys, for the careful kernel
  };

  // Construct it under the product of the scores, which hides the latency of what it loads.
  Pair(const BackwardParameters& in, const std::optional<VisitTables>& visits, masking::BlockShape shape,
       const Place& at)
      : in_(in), shape_(shape), at_(at) {
    if (visits && !in.mask) words_ = visits->words_of(at.tile);
  }

  // Gives the weights that met the values, less the gain of dropout.
  Expr weigh(const Expr& products, const Statistics& statistic) {
    const Expr outer = at_.outer + row_indices(shape_.outer()), inner = at_.inner + col_indices(shape_.inner());
    const Expr &row = shape_.by_keys ? inner : outer, &key = shape_.by_keys ? outer : inner;
    const Expr i = in_.query_position(at_.b, at_.h, row), j = in_.key_position(at_.b, at_.kv_head, key);
    scaled_ = in_.scaling().scaled(products);
    const std::vector<Expr> arguments{scaled_, in_.sample(at_.b), at_.h, i, j};
    Expr exponent = 0;
    if (in_.score) {
      derivative_.emplace(*in_.score, arguments);
      exponent = (tile_of(derivative_->value()) + statistic(kShift) - statistic(kRemainder)) * std::numbers::log2e;
    } else if (in_.fuses_exponent()) {
      exponent = fma(scaled_, in_.scaling().unit() * std::numbers::log2e, statistic(kShift));
    } else {
      exponent = (scaled_ * in_.scaling().unit() + statistic(kShift)) * std::numbers::log2e;
    }

    if (in_.variant.is_careful()) {
      exponent = minimum(exponent + at_.poison, 0.0);  // even if a huge score came out otherwise the first time
      exponent = where(statistic(kShift) == -INFINITY, -INFINITY, exponent);
      if (derivative_) exponent = where(in_.score_hides(arguments, derivative_->value()), -INFINITY, exponent);
    }

    Var masked(exponent);
    const Expr q_len = as_length(in_.q.size(2));
    // Keys past kv_lens have gradients of 0, and a table's gradient is no product.
    const bool hides_ends = !in_.short_blocks.cuts || in_.kv_lens || !in_.tables.empty();
    const Expr outer_left = hides_ends ? (shape_.by_keys ? at_.kv_len : q_len) - at_.outer : Expr(shape_.outer());
    const Expr inner_left = hides_ends ? (shape_.by_keys ? q_len : at_.kv_len) - at_.inner : Expr(shape_.inner());
    const Expr is_partial = at_.tile != masking::kWholeBlock;
    when(is_partial | (outer_left < shape_.outer()) | (inner_left < shape_.inner()), [&] {
      std::vector<Expr> words;
      for (int word = 0; word < shape_.words(); ++word) {
        const Expr inside =
            where(row_indices(shape_.outer()) < outer_left, masking::lowest_bits(inner_left - word * kWordBits), 0);
        words.push_back(words_.empty() ? inside : where(is_partial, words_[word], -1) & inside);
      }
      Expr visible = unpack_bits(words, shape_.inner());
      if (in_.mask) visible = visible & (*in_.mask)({in_.sample(at_.b), at_.h, i, key, row});
      masked = where(visible, masked, -INFINITY);
    });
    weights_ = exp2(masked);
    // Taking the cap's slope now spares holding the scores under the next product.
    gains_ = derivative_ ? weights_ : through_cap(weights_);
    if (!in_.dropout) return weights_;
    kept_ = in_.dropout->keeps(in_.sample(at_.b), at_.h, i, j);
    return where(kept_, weights_, 0.0);
  }

  // The gradient of the scaled products, given that of the weights.
  Expr pull_back(const Expr& d_weights, const Expr& delta) {
    Expr gradient = gains_ * ((in_.dropout ? where(kept_, d_weights * in_.dropout->gain(), 0.0) : d_weights) - delta);
    if (!derivative_) return in_.variant.is_careful() ? where(counts(), gradient, 0.0) : gradient;
    const Derivative::Cotangents cotangents = derivative_->pull_back(gradient);
    reads_ = cotangents.reads;
    gradient = through_cap(tile_of(cotangents.parameters[0].value_or(0.0)));
    // A score function's slope may be infinite or NaN where the pair is hidden.
    return where(counts(), gradient, 0.0);
  }

  // A weight of NaN may be a hidden pair's, which only the careful kernel can tell.
  Expr counts_for_tables() const { return in_.variant.is_careful() ? counts() : weights_ > 0.0; }
  const std::vector<Derivative::Read>& reads() const { return reads_; }

 private:
  Expr counts() const { return weights_ != 0.0; }
  Expr tile_of(const Expr& x) const { return full(shape_.outer(), shape_.inner(), x); }

  Expr through_cap(const Expr& gradient) const {
    if (!in_.variant.has_soft_cap) return gradient;
    const Expr tanh = scaled_ * (1.0 / in_.soft_cap);
    return gradient * ((1.0 - tanh) * (1.0 + tanh));
  }

  const BackwardParameters& in_;
  masking::BlockShape shape_;
  Place at_;
  Expr scaled_ = 0, weights_ = 0, gains_ = 0, kept_ = true;
  std::vector<Expr> words_;
  std::optional<Derivative> derivative_;
  std::vector<Derivative::Read> reads_;
};

// Calls `body` with the first position and the bit tile of each of a row's visits. Without tables, a visit's number is
// that of its block, and all are whole.
void for_each_visit(const std::optional<VisitTables>& visits, masking::BlockShape shape, const VisitTables::Row& row,
                    const std::function<void(const Expr& start, const Expr& tile)>& body) {
  if (!visits) {
    return loop(0, row.count, [&](const Expr& step) {
      body(as_position((row.first_visit + step) * shape.inner()), masking::kWholeBlock);
    });
  }
  // Read a step ahead, since addresses depend on them.
  Var next_start(visits->starts.at({row.first_visit})), next_tile(visits->tiles.at({row.first_visit}));
  loop(0, row.count, [&](const Expr& step) {
    const Expr start = next_start, tile = next_tile;
    next_start = visits->starts.at({row.first_visit + step + 1});
    next_tile = visits->tiles.at({row.first_visit + step + 1});
    // Rounding down changes nothing, but shows that TMA may start there.
    body(as_position(start) & -kWordBits, tile);
  });
}

VisitTables::Row row_of(const std::optional<VisitTables>& visits, masking::BlockShape shape, const Work& work,
                        const Expr& inner_len) {
  if (visits) return visits->row(work.b, work.h, work.rank);
  return {as_position(work.rank * shape.outer()), 0, ceil_div(as_length(inner_len), shape.inner())};
}

// For an operand that the gradient of a hidden pair is multiplied by.
Expr harmless(const BackwardParameters& in, const Expr& tile) {
  return in.variant.is_careful() ? finite_part(tile) : tile;
}

Expr load_queries(const BackwardParameters& in, const Ref& array, const Work& work, const Expr& start, int count,
                  int width) {
  const Index queries = rows(start, count, in.short_blocks.valid(in.q.size(2) - start));
  return harmless(in, whole(array.load({work.b, work.h, queries, cols(0, width)})));
}

// What lies past kv_len is cleared, since 0 * NaN is NaN.
Expr load_keys(const BackwardParameters& in, const Ref& array, const Work& work, const Expr& start, int count,
               int width) {
  const bool clears = in.kv_lens || in.short_blocks.cuts;
  const std::optional<Expr> valid = clears ? std::optional(in.kv_len(work.b) - start) : std::nullopt;
  return in.keys_in_place(work.b, work.h, rows(start, count, valid)).load(array, width);
}

// One of the equal stretches into which the visits of a group's heads are cut, when laid end to end.
class Share {
 public:
  Share(const BackwardParameters& in, const Expr& number)
      : is_whole_(!in.dk_shares),
        count_(in.shares),
        group_(cast(in.group_size(), DType::I64)),
        begin_(number * group_) {}

  Expr first_member() const { return is_whole_ ? 0 : as_position(trunc_div(begin_, count_)); }
  Expr end_member() const { return is_whole_ ? group_ : as_position(ceil_div(begin_ + group_, count_)); }

  VisitTables::Row part_of(VisitTables::Row row, const Expr& member) const {
    if (is_whole_) return row;
    // A row has at most 2^19 visits, so this fits 32 bits.
    const auto visits_before = [&](const Expr& place) {
      const Expr fraction = cast(clamp(place - member * count_, 0, count_), DType::I32);
      return as_position(trunc_div(cast(row.count, DType::I32) * fraction, count_));
    };
    const Expr first = visits_before(begin_);
    return {row.start, row.first_visit + first, as_position(visits_before(begin_ + group_) - first)};
  }

 private:
  bool is_whole_;
  Expr count_, group_;
  Expr begin_;  // a head is `count_` long
};

}  // namespace

// `work.h` is a key head. Its query heads take their turns, and add into the same dK and dV.
void run_key_block(const BackwardParameters& all, Work work) {
  const BackwardParameters in = all.for_block(work, true);
  const Share share(in, work.piece);
  const ShortBlocks& ends = in.short_blocks;
  const DvOrder order = in.schedule.dv_order;
  const masking::BlockShape shape = in.schedule.blocks;
  const int head_size = in.variant.head_size, value_size = in.variant.value_size;
  const Expr first_head = work.h * in.group_size(), kv_len = in.kv_len(work.b);
  const Expr key = row_of(in.by_keys, shape, {work.b, first_head, work.rank}, 0).start;
  const Expr given_k = load_keys(in, in.k, work, key, shape.keys, head_size), k = harmless(in, given_k);
  const Expr poison = poison_of(given_k);
  const Expr v = load_keys(in, in.v, work, key, shape.keys, value_size);
  Var dk(full(shape.keys, head_size, 0.0)), dv(full(shape.keys, value_size, 0.0));

  loop(share.first_member(), where(key < kv_len, share.end_member(), 0), [&](const Expr& member) {
    const Work head{work.b, cast(first_head + member, DType::I32) & INT32_MAX, work.rank};
    const auto visit = [&](const Expr& query, const Expr& tile) {
      const auto load_q = [&] { return load_queries(in, in.q, head, query, shape.queries, head_size); };
      const Expr q = load_q();
      const Expr products = dot(k, transpose(q));
      Pair pair(in, in.by_keys, shape, {head.b, head.h, work.h, kv_len, key, query, tile, poison});
      const Expr d_out = load_queries(in, in.d_out, head, query, shape.queries, value_size);
      const Expr d_weights = dot(v, transpose(d_out));
      const Statistics statistic = statistics_of(in, head, cols(query, shape.queries));
      const Expr queries_left = in.q.size(2) - query;
      Expr weights = ends.cleared(pair.weigh(products, statistic), 1, queries_left);
      if (order == DvOrder::Last) weights = cast(weights, in.weight_dtype());
      const auto add_to_dv = [&] { dv = dot(cast(weights, in.weight_dtype()), d_out, dv); };
      if (order == DvOrder::First) add_to_dv();
      const Expr gradient = pair.pull_back(d_weights, statistic(kDelta));
      const Expr d_scores = cast(ends.cleared(gradient, 1, queries_left), in.weight_dtype());
      if (order == DvOrder::AfterDs) add_to_dv();
      if (in.variant.is_careful()) {
        in.tables.add_non_finite(pair.reads(), pair.counts_for_tables());
      } else {
        in.tables.add(pair.reads(), pair.counts_for_tables());
      }

      const Expr for_dq = ends.cuts ? cast(ends.cleared(gradient, 0, kv_len - key), in.weight_dtype()) : d_scores;
      const std::optional<Expr> dq = in.dq_sum ? std::optional(dot(transpose(for_dq), k)) : std::nullopt;
      const auto add_to_dq = [&] {
        if (dq) in.dq_sum->atomic_add({head.b, head.h, rows(query, shape.queries), cols(0, head_size)}, *dq);
      };
      if (in.schedule.adds_dq_at_once) add_to_dq();
      dk = dot(d_scores, in.schedule.loads_twice ? load_q() : q, dk);
      if (order == DvOrder::Last) add_to_dv();
      if (!in.schedule.adds_dq_at_once) add_to_dq();
    };
    for_each_visit(in.by_keys, shape, share.part_of(row_of(in.by_keys, shape, head, in.q.size(2)), member), visit);
  });
  const Index keys = rows(key, shape.keys);
  const TokenBlock block =
      in.dk_shares ? TokenBlock{work.b, work.h * in.shares + work.piece, keys} : in.keys_in_place(work.b, work.h, keys);
  in.mark(work.b, work.h, ends.limited(is_spoilt(dk) | is_spoilt(dv), 0, in.k.size(2) - key));
  block.store(in.dk_shares.value_or(in.dk), dk * in.gain(work.b, in.scale));
  block.store(in.dv_shares.value_or(in.dv), dv * in.gain(work.b, in.dropout ? in.dropout->gain() : Expr(1.0)));
}

void run_query_block(const BackwardParameters& all, Work work) {
  const BackwardParameters in = all.for_block(work, false);
  const masking::BlockShape shape = in.schedule.query_blocks;
  const int head_size = in.variant.head_size, value_size = in.variant.value_size;
  const Work kv_head{work.b, trunc_div(work.h, in.group_size()), 0};
  const Expr kv_len = in.kv_len(work.b);
  VisitTables::Row row = row_of(in.by_queries, shape, work, kv_len);
  if (in.by_queries && in.kv_lens) row.count = in.by_queries->visits_before(row, kv_len);
  const Expr q = load_queries(in, in.q, work, row.start, shape.queries, head_size);
  const Expr d_out = load_queries(in, in.d_out, work, row.start, shape.queries, value_size);
  const Statistics load = statistics_of(in, work, rows(row.start, shape.queries));
  const std::array statistics{load(kShift), load(kRemainder), load(kDelta)};
  if (!in.variant.is_careful()) in.tables.reset_block(work.index);
  Var dq(full(shape.queries, head_size, 0.0));

  for_each_visit(in.by_queries, shape, row, [&](const Expr& key, const Expr& tile) {
    const auto load_k = [&] { return load_keys(in, in.k, kv_head, key, shape.keys, head_size); };
    const Expr given_k = load_k(), k = harmless(in, given_k);
    const Expr products = dot(q, transpose(k));
    Pair pair(in, in.by_queries, shape,
              {work.b, work.h, kv_head.h, kv_len, row.start, key, tile, transpose(poison_of(given_k))});
    const Expr d_weights = dot(d_out, transpose(load_keys(in, in.v, kv_head, key, shape.keys, value_size)));
    pair.weigh(products, [&](RowStatistic which) { return statistics[which]; });
    const Expr gradient = pair.pull_back(d_weights, statistics[kDelta]);
    const Expr d_scores = cast(in.short_blocks.cleared(gradient, 1, kv_len - key), in.weight_dtype());
    if (!in.variant.is_careful() && !in.tables.empty())
      in.mark(work.b, kv_head.h, in.tables.measure(work.index, pair.reads(), pair.counts_for_tables()));
    dq = dot(d_scores, in.schedule.loads_twice ? harmless(in, load_k()) : k, dq);
  });
  in.store_dq(work.b, work.h, rows(row.start, shape.queries), dq);
}

void add_key_grid(const BackwardParameters& in) {
  const Expr blocks = in.key_blocks();
  const int together = in.schedule.heads_together;
  const auto one_block = [&](const Work& work) { run_key_block(in, work); };
  if (!in.sequential_keys)
    return WorkOrder{in.k, blocks, together, in.shares, 1, in.key_sequences}.grid(one_block, in.schedule.grid);
  const Expr runs = in.key_sequences ? blocks : where(*in.sequential_keys, 1, blocks);
  const auto one_run = [&](const Work& work) {
    Expr run_length = blocks;
    if (in.key_sequences) {  // each sequence's first block takes them all
      const SequenceBlocks::Entry entry = (*in.key_sequences)[work.rank];
      run_length = where(work.rank == entry.first, entry.count, 0);
    }
    loop(0, where(*in.sequential_keys, run_length, 1), [&](const Expr& step) {
      one_block({work.b, work.h, as_position(work.rank + step)});
    });
  };
  WorkOrder{in.k, runs, together, 1, 1, in.key_sequences}.grid(one_run, in.schedule.grid);
}

void add_query_grid(const BackwardParameters& in) {
  const WorkOrder blocks{in.q, in.query_blocks(), in.schedule.heads_together, 1, 1, in.query_sequences};
  blocks.grid([&](const Work& work) { run_query_block(in, work); }, in.schedule.query_grid);
}

}  // namespace zellige::attend
