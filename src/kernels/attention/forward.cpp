// Attention's forward pass, for every target. Each grid index takes one block of queries through its visits.
//
// The order of the loop is its software pipeline: the scores of one visit start, then the values of the visit before,
// and the softmax runs while that second product does. Visits go from last to first, so that the only one that can
// cross the end of the keys is the one before the loop.
//
// With few queries, a block may hold several heads of one group, and may take just one piece of its visits.
#include "attention/forward.h"

#include "attention/repair.h"
#include "attention/shared_parameters.h"
#include "attention/softmax.h"
#include "attention/splits.h"
#include "zellige/cache.h"

namespace zellige::attend {
namespace {

using namespace lang;
using masking::as_position;
using masking::kWordBits;

constexpr int kMergedTogether = 8;

struct Parameters : SharedParameters {
  const Schedule& schedule;
  Ref out = output("out", variant.dtype, {kAnySize, kAnySize, kAnySize, variant.value_size});
  Ref lse = output("lse", DType::F32, {kAnySize, kAnySize, kAnySize});
  std::optional<Ref> lse_remainder =
      score ? std::optional(output("lse_remainder", DType::F32, {kAnySize, kAnySize, kAnySize})) : std::nullopt;
  std::optional<VisitTables> visits = tables_for(schedule.blocks);
  Expr pieces_marked = variant.splits_keys ? clamp(parameter("pieces", DType::I32), 1, kMostPieces) : Expr(1);
  Expr most_pieces = variant.is_careful() ? Expr(1) : pieces_marked;
  std::optional<Pieces> pieces =
      variant.splits_keys && !variant.is_careful()
          ? std::optional<Pieces>(std::in_place, q.size(0) * q.size(2) * most_pieces, q.size(1), variant.value_size)
          : std::nullopt;

  Expr query_blocks() const { return ceil_div(q.size(2), schedule.blocks.queries); }
  Expr first_slot(const Expr& b, const Expr& query) const { return (b * q.size(2) + query) * most_pieces; }

  // `h` is a scalar or a column.
  OnlineSoftmax::Result result_of(const OnlineSoftmax& softmax, const Expr& b, const Expr& h) const {
    const OnlineSoftmax::Result result = sinks ? softmax.finish(cast(sinks->at({h}), DType::F32)) : softmax.finish();
    if (!kv_lens && !variant.offsets) return result;
    const Expr faulty = is_out_of_range(b);
    return {where(faulty, NAN, result.factor), result.is_empty & !faulty, where(faulty, NAN, result.lse),
            result.lse_remainder};
  }

  // `put(array, tile)` writes the tile's rows to their queries and heads.
  void write(const Expr& sums, const OnlineSoftmax::Result& result,
             const std::function<void(const Ref&, const Expr&)>& put) const {
    put(lse, result.lse);
    if (lse_remainder) put(*lse_remainder, result.lse_remainder);
    put(out, where(result.is_empty, 0.0, sums * (dropout ? result.factor * dropout->gain() : result.factor)));
  }

  void write_rows(const Expr& b, const Expr& h, const Index& queries, const Expr& sums,
                  const OnlineSoftmax::Result& result) const {
    const TokenBlock block = queries_in_place(b, h, queries);
    write(sums, result, [&](const Ref& array, const Expr& tile) { block.store(array, tile); });
  }
};

// One block of queries in one sample, and in one head or one pack of them.
class QueryBlock {
 public:
  QueryBlock(const Parameters& in, const Work& work)
      : in_(in),
        shape_(in.schedule.blocks),
        packed_(in.schedule.heads_packed),
        rows_(in.schedule.rows()),
        index_(work.index) {
    b_ = work.b;
    h_ = packed_ == 1 ? work.h : work.h + cast(row_indices(rows_) % packed_, DType::I32);
    kv_head_ = trunc_div(work.h, in.group_size());
    kv_len_ = in.kv_len(b_);
    if (in.visits) {
      const VisitTables::Row row = in.visits->row(b_, work.h, work.rank);
      first_query_ = row.start;
      first_visit_ = row.first_visit;
      count_ = in.kv_lens ? in.visits->visits_before(row, kv_len_) : row.count;
    } else {
      first_query_ = as_position(work.rank * shape_.queries);
      count_ = ceil_div(kv_len_, shape_.keys);
    }
    if (!in.pieces) return;
    piece_ = work.piece;
    const Expr length = Splits(count_, kShortestPiece / shape_.keys, in.most_pieces).length;
    first_visit_ = first_visit_ + piece_ * length;
    count_ = as_position(clamp(count_ - piece_ * length, 0, length));
  }

  void run() const {
    const Variant& variant = in_.variant;
    Var out(full(rows_, variant.value_size, 0.0));
    // Dropout leaves no registers for a fused exponent.
    OnlineSoftmax softmax(rows_, in_.scaling().unit(), in_.schedule.narrow_weights && !in_.dropout,
                          in_.schedule.lets_peak_lag);

    when(count_ > 0, [&] {
      const Expr q = load_queries();
      if (variant.is_careful() || !in_.schedule.overlaps_steps) return run_in_turn(q, softmax, out);
      Visit last = visit(count_ - 1, tile_of(count_ - 1));
      Var tile(tile_of(count_ - 2));  // read a step ahead, since the addresses of the bits depend on it
      const OnlineSoftmax::Step first = weigh(softmax, start_scores(q, last), last, true);
      Var weights(first.weights), decay(first.decay), key(cast(last.key, DType::I32));

      loop(1, count_, [&](const Expr& step) {
        Visit next = visit(count_ - 1 - step, tile);
        tile = tile_of(count_ - 2 - step);
        const Expr scores = start_scores(q, next);
        out = add_values(out * decay, weights, key);
        const OnlineSoftmax::Step update = weigh(softmax, scores, next, false);
        weights = update.weights;
        decay = update.decay;
        key = cast(next.key, DType::I32);
      });
      out = add_values(out * decay, weights, key);
    });

    if (variant.repair == Repair::Marks) in_.marks->store({index_, rows(0, rows_)}, is_spoilt(out));
    if (in_.pieces) return store_piece(out, softmax);
    finish(out, in_.result_of(softmax, b_, h_));
  }

 private:
  // Without the pipeline, which halves the code to compile and holds one tile less.
  void run_in_turn(const Expr& q, OnlineSoftmax& softmax, Var& out) const {
    loop(0, count_, [&](const Expr& step) {
      Visit at = visit(count_ - 1 - step, tile_of(count_ - 1 - step));
      const OnlineSoftmax::Step update = weigh(softmax, start_scores(q, at), at, true);
      out = add_values(out * update.decay, update.weights, at.key);
    });
  }

  // Within the block, of each row of its tiles.
  Expr query_of_row() const { return floor_div(row_indices(rows_), packed_); }

  Expr load_queries() const {
    const int width = in_.variant.head_size;
    if (packed_ > 1) return in_.q.at({b_, h_, first_query_ + query_of_row(), col_indices(width)});
    return in_.queries_in_place(b_, h_, rows(first_query_, rows_)).load(in_.q, width);
  }

  void store_piece(const Expr& sums, const OnlineSoftmax& softmax) const {
    const Expr query = first_query_ + query_of_row();
    in_.pieces->store(in_.first_slot(b_, query) + piece_, h_, query < in_.q.size(2), sums, softmax);
  }

  void finish(const Expr& sums, const OnlineSoftmax::Result& result) const {
    if (packed_ == 1) return in_.write_rows(b_, h_, rows(first_query_, rows_), sums, result);
    in_.write(sums, result, [&](const Ref& array, const Expr& tile) {
      std::vector<Expr> place{b_, h_, first_query_ + query_of_row()};
      if (array.rank() == 4) place.push_back(col_indices(tile.cols()));
      array.set(place, tile);
    });
  }

  struct Visit {
    Expr key;
    Expr is_partial = false;
    Expr tile = masking::kWholeBlock;
    std::vector<Expr> words;
  };

  Expr tile_of(const Expr& number) const {
    return in_.visits ? in_.visits->tiles.at({first_visit_ + number}) : Expr(masking::kWholeBlock);
  }

  Visit visit(const Expr& number, const Expr& tile) const {
    if (!in_.visits) return {as_position((first_visit_ + number) * shape_.keys)};
    return {as_position(in_.visits->starts.at({first_visit_ + number})), tile != masking::kWholeBlock, tile};
  }

  // Keys past kv_len need no clearing: whatever scores they give are replaced. The bits are asked for under the
  // product, which hides their latency; those of a whole block lie outside the table, and so cost no read.
  Expr start_scores(const Expr& q, Visit& at) const {
    const Expr k = in_.k.load({b_, kv_head_, rows(at.key, shape_.keys), cols(0, in_.variant.head_size)});
    const Expr scores = dot(q, transpose(whole(k)));
    if (in_.visits && !in_.mask) at.words = words_of(at);
    return scores;
  }

  std::vector<Expr> words_of(const Visit& at) const {
    return packed_ == 1 ? in_.visits->words_of(at.tile) : in_.visits->words_of(at.tile, query_of_row());
  }

  // The weights come as the values' product takes them.
  OnlineSoftmax::Step weigh(OnlineSoftmax& softmax, const Expr& products, const Visit& at, bool may_cross_end) const {
    const Expr scores = finish_scores(products, at, may_cross_end);
    const OnlineSoftmax::Step step = softmax.add(scores);
    const Expr kept = drop(step.weights, at);
    const DType dtype = in_.schedule.narrow_weights ? in_.variant.dtype : DType::F32;
    return {cast(in_.variant.is_careful() ? with_hidden_marked(kept, scores) : kept, dtype), step.decay};
  }

  Expr finish_scores(Expr scores, const Visit& at, bool may_cross_end) const {
    const Expr row = first_query_ + query_of_row();
    const Expr i = in_.query_position(b_, h_, row), j = at.key + col_indices(shape_.keys);
    scores = in_.scaling().scaled(scores);
    if (in_.score) {
      const std::vector<Expr> arguments{scores, b_, h_, i, in_.key_position(b_, kv_head_, j)};
      scores = full(rows_, shape_.keys, (*in_.score)(arguments));
      if (in_.variant.is_careful()) scores = where(in_.score_hides(arguments, scores), -INFINITY, scores);
    }

    Var masked(scores);
    const Expr keys_left = may_cross_end ? kv_len_ - at.key : Expr(shape_.keys);
    when(at.is_partial | (keys_left < shape_.keys), [&] {
      Expr visible = true;
      if (!at.words.empty()) {
        visible = visible_bits(at, keys_left, may_cross_end);
      } else {
        if (in_.mask) visible = (*in_.mask)({b_, h_, i, j, row});
        if (may_cross_end) visible = visible & (j < kv_len_);
      }
      masked = where(visible, masked, -INFINITY);
    });
    return masked;
  }

  Expr drop(const Expr& weights, const Visit& at) const {
    if (!in_.dropout) return weights;
    const Expr i = in_.query_position(b_, h_, first_query_ + query_of_row());
    const Expr j = in_.key_position(b_, kv_head_, at.key + col_indices(shape_.keys));
    return where(in_.dropout->keeps(b_, h_, i, j), weights, 0.0);
  }

  Expr visible_bits(const Visit& at, const Expr& keys_left, bool may_cross_end) const {
    std::vector<Expr> words = at.words;
    for (int word = 0; word < shape_.words() && may_cross_end; ++word)
      words[word] = where(at.is_partial, words[word], -1) & masking::lowest_bits(keys_left - word * kWordBits);
    return unpack_bits(words, shape_.keys);
  }

  // Values past kv_len do need clearing, since 0 * NaN is NaN.
  Expr add_values(const Expr& out, const Expr& weights, const Expr& key) const {
    const std::optional<Expr> valid = in_.kv_lens ? std::optional(kv_len_ - as_position(key)) : std::nullopt;
    const Expr v = in_.v.load({b_, kv_head_, rows(key, shape_.keys, valid), cols(0, in_.variant.value_size)});
    return in_.variant.is_careful() ? add_visible(weights, whole(v), out) : dot(weights, whole(v), out);
  }

  const Parameters& in_;
  masking::BlockShape shape_;
  int packed_, rows_;
  Expr index_, piece_ = 0, b_ = 0, h_ = 0, kv_head_ = 0, kv_len_ = 0, first_query_ = 0, first_visit_ = 0, count_ = 0;
};

void merge_pieces(const Parameters& in, const Work& work) {
  OnlineSoftmax softmax(1, in.scaling().unit());
  const Expr sums =
      in.pieces->merge(in.first_slot(work.b, work.rank), in.most_pieces, work.h, kMergedTogether, softmax);
  in.write_rows(work.b, work.h, rows(work.rank, 1), sums, in.result_of(softmax, work.b, work.h));
}

void trace_forward(const Variant& variant, const Schedule& schedule) {
  const Parameters in{{variant}, schedule};
  const WorkOrder blocks{in.q, in.query_blocks(), schedule.heads_together, in.most_pieces, schedule.heads_packed};
  if (variant.is_careful()) {
    const auto redo = [&](const Expr& index) { QueryBlock(in, blocks[index]).run(); };
    return for_each_marked(*in.marks, schedule.rows(), in.pieces_marked, schedule.grid, redo);
  }
  blocks.grid([&](const Work& work) { QueryBlock(in, work).run(); }, schedule.grid);
  if (in.pieces) WorkOrder{in.q, in.q.size(2)}.grid([&](const Work& query) { merge_pieces(in, query); });
}

}  // namespace

Kernel forward_kernel(const Variant& variant, Schedule schedule) {
  schedule.indices_wanted = 0;  // it decides only an argument
  return cached_kernel(variant.is_careful() ? "attention_repair" : "attention", trace_forward, variant, schedule);
}

}  // namespace zellige::attend
