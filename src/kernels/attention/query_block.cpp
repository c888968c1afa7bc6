#include "attention/query_block.h"

#include "attention/repair.h"

namespace zellige::attend {

using namespace lang;
using masking::as_position;
using masking::kWordBits;

QueryBlock::QueryBlock(const ForwardParameters& in, const Work& work)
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
  if (in.schedule.most_visits > 0) count_ = minimum(count_, in.schedule.most_visits);
  if (!in.pieces) return;
  piece_ = work.piece;
  const Expr length = Splits(count_, kShortestPiece / shape_.keys, in.most_pieces).length;
  first_visit_ = first_visit_ + piece_ * length;
  count_ = as_position(clamp(count_ - piece_ * length, 0, length));
}

Expr QueryBlock::query_of_row() const { return floor_div(row_indices(rows_), packed_); }

Expr QueryBlock::load_queries() const {
  const int width = in_.variant.head_size;
  if (packed_ > 1) return in_.q.at({b_, h_, first_query_ + query_of_row(), col_indices(width)});
  return in_.queries_in_place(b_, h_, rows(first_query_, rows_)).load(in_.q, width);
}

void QueryBlock::store_piece(const Expr& sums, const OnlineSoftmax& softmax) const {
  const Expr query = first_query_ + query_of_row();
  in_.pieces->store(in_.first_slot(b_, query) + piece_, h_, query < in_.q.size(2), sums, softmax);
}

void QueryBlock::finish(const Expr& sums, const OnlineSoftmax::Result& result) const {
  if (packed_ == 1) return in_.write_rows(b_, h_, rows(first_query_, rows_), sums, result);
  in_.write(sums, result, [&](const Ref& array, const Expr& tile) {
    std::vector<Expr> place{b_, h_, first_query_ + query_of_row()};
    if (array.rank() == 4) place.push_back(col_indices(tile.cols()));
    array.set(place, tile);
  });
}

void QueryBlock::store(const Expr& sums, const OnlineSoftmax& softmax) const {
  if (in_.variant.repair == Repair::Marks) {
    if (in_.short_blocks.cuts) in_.marks->store({index_, rows(0, rows_)}, false);
    const std::optional<Expr> valid = in_.short_blocks.valid((in_.q.size(2) - first_query_) * packed_);
    in_.marks->store({index_, rows(0, rows_, valid)}, is_spoilt(sums));
  }
  if (in_.pieces) return store_piece(sums, softmax);
  finish(sums, in_.result_of(softmax, b_, h_));
}

Expr QueryBlock::tile_of(const Expr& number) const {
  return in_.visits ? in_.visits->tiles.at({first_visit_ + number}) : Expr(masking::kWholeBlock);
}

QueryBlock::Visit QueryBlock::visit(const Expr& number, const Expr& tile) const {
  if (!in_.visits) return {as_position((first_visit_ + number) * shape_.keys)};
  return {as_position(in_.visits->starts.at({first_visit_ + number})), tile != masking::kWholeBlock, tile};
}

// Keys past kv_len need no clearing: whatever scores they give are replaced. The bits are asked for under the
// product, which hides their latency; those of a whole block lie outside the table, and so cost no read.
Expr QueryBlock::start_scores(const Expr& q, Visit& at) const {
  const Expr k = in_.k.load({b_, kv_head_, rows(at.key, shape_.keys), cols(0, in_.variant.head_size)});
  const Expr scores = dot(q, transpose(whole(k)));
  if (in_.visits && !in_.mask) at.words = words_of(at);
  return scores;
}

std::vector<Expr> QueryBlock::words_of(const Visit& at) const {
  return packed_ == 1 ? in_.visits->words_of(at.tile) : in_.visits->words_of(at.tile, query_of_row());
}

OnlineSoftmax::Step QueryBlock::weigh(OnlineSoftmax& softmax, const Expr& products, const Visit& at,
                                      bool may_cross_end) const {
  const ShortBlocks& ends = in_.short_blocks;
  const Expr scores = finish_scores(products, at, may_cross_end && !ends.cuts);
  const OnlineSoftmax::Step step = softmax.add(ends.limited(scores, 1, kv_len_ - at.key));
  const Expr kept = ends.cleared(drop(step.weights, at), 1, kv_len_ - at.key);
  const DType dtype = in_.schedule.narrow_weights ? in_.variant.dtype : DType::F32;
  return {cast(in_.variant.is_careful() ? with_hidden_marked(kept, scores) : kept, dtype), step.decay};
}

Expr QueryBlock::finish_scores(Expr scores, const Visit& at, bool may_cross_end) const {
  const Expr row = first_query_ + query_of_row();
  const Expr i = in_.query_position(b_, h_, row), j = at.key + col_indices(shape_.keys);
  scores = in_.scaling().scaled(scores);
  if (in_.score) {
    const std::vector<Expr> arguments{scores, in_.sample(b_), h_, i, in_.key_position(b_, kv_head_, j)};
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
      if (in_.mask) visible = (*in_.mask)({in_.sample(b_), h_, i, j, row});
      if (may_cross_end) visible = visible & (j < kv_len_);
    }
    masked = where(visible, masked, -INFINITY);
  });
  return masked;
}

Expr QueryBlock::drop(const Expr& weights, const Visit& at) const {
  if (!in_.dropout) return weights;
  const Expr i = in_.query_position(b_, h_, first_query_ + query_of_row());
  const Expr j = in_.key_position(b_, kv_head_, at.key + col_indices(shape_.keys));
  return where(in_.dropout->keeps(in_.sample(b_), h_, i, j), weights, 0.0);
}

Expr QueryBlock::visible_bits(const Visit& at, const Expr& keys_left, bool may_cross_end) const {
  std::vector<Expr> words = at.words;
  for (int word = 0; word < shape_.words() && may_cross_end; ++word)
    words[word] = where(at.is_partial, words[word], -1) & masking::lowest_bits(keys_left - word * kWordBits);
  return unpack_bits(words, shape_.keys);
}

// Values past kv_len do need clearing, since 0 * NaN is NaN.
Expr QueryBlock::add_values(const Expr& out, const Expr& weights, const Expr& key) const {
  std::optional<Expr> valid = in_.kv_lens ? std::optional(kv_len_ - as_position(key)) : std::nullopt;
  if (in_.short_blocks.cuts) valid = kv_len_ - key;
  const Expr v = in_.v.load(
      {b_, kv_head_, rows(in_.sequence ? as_position(key) : key, shape_.keys, valid), cols(0, in_.variant.value_size)});
  return in_.variant.is_careful() ? add_visible(weights, whole(v), out) : dot(weights, whole(v), out);
}

}  // namespace zellige::attend
