// Attention's forward pass, for every target. Each grid index takes one block of queries through its visits.
//
// The order of the loop is its software pipeline: the scores of one visit start, then the values of the visit before,
// and the softmax runs while that second product does. Visits go from last to first, so that the only one that can
// cross the end of the keys is the one before the loop.
#include "kernels/attention/forward.h"

#include "kernels/attention/shared_parameters.h"
#include "kernels/attention/softmax.h"
#include "support/lru_cache.h"

namespace zellige::attend {
namespace {

using namespace lang;
using masking::as_position;
using masking::kWordBits;

constexpr size_t kKernelsKept = 256;

struct Parameters : SharedParameters {
  const Schedule& schedule;
  Ref out = output(variant.dtype, {kAnySize, kAnySize, kAnySize, variant.value_size});
  Ref lse = output(DType::F32, {kAnySize, kAnySize, kAnySize});
  std::optional<Ref> lse_remainder =
      score ? std::optional(output(DType::F32, {kAnySize, kAnySize, kAnySize})) : std::nullopt;
  std::optional<VisitTables> visits = tables_for(schedule.blocks);

  Expr query_blocks() const { return ceil_div(q.size(2), schedule.blocks.queries); }
};

// One block of queries in one sample and head.
class QueryBlock {
 public:
  QueryBlock(const Parameters& in, const Expr& index) : in_(in), shape_(in.schedule.blocks) {
    const Work work = choose_work(index, in.q, in.query_blocks(), in.schedule.heads_together);
    b_ = work.b;
    h_ = work.h;
    kv_head_ = trunc_div(h_, in.group_size());
    kv_len_ = in.kv_len(b_);
    if (!in.visits) {
      first_query_ = as_position(work.rank * shape_.queries);
      count_ = ceil_div(kv_len_, shape_.keys);
      return;
    }
    const VisitTables::Row row = in.visits->row(b_, h_, work.rank);
    first_query_ = row.start;
    first_visit_ = row.first_visit;
    count_ = row.count;
    if (in.kv_lens) count_ = in.visits->visits_before(row, kv_len_);
  }

  void run() const {
    const Variant& variant = in_.variant;
    const DType weight_dtype = in_.schedule.narrow_weights ? variant.dtype : DType::F32;
    Var out(full(shape_.queries, variant.value_size, 0.0));
    OnlineSoftmax softmax(shape_.queries, in_.unit());

    when(count_ > 0, [&] {
      const Expr q = whole(in_.q.load({b_, h_, rows(first_query_, shape_.queries), cols(0, variant.head_size)}));
      Visit last = visit(count_ - 1, tile_of(count_ - 1));
      Var tile(tile_of(count_ - 2));  // read a step ahead, since the addresses of the bits depend on it
      const OnlineSoftmax::Step first = softmax.add(finish_scores(start_scores(q, last), last, true));
      Var weights(cast(first.weights, weight_dtype)), decay(first.decay), key(cast(last.key, DType::I32));

      loop(1, count_, [&](const Expr& step) {
        Visit next = visit(count_ - 1 - step, tile);
        tile = tile_of(count_ - 2 - step);
        const Expr scores = start_scores(q, next);
        out = add_values(out * decay, weights, key);
        const OnlineSoftmax::Step update = softmax.add(finish_scores(scores, next, false));
        weights = cast(update.weights, weight_dtype);
        decay = update.decay;
        key = cast(next.key, DType::I32);
      });
      out = add_values(out * decay, weights, key);
    });

    const OnlineSoftmax::Result result =
        in_.sinks ? softmax.finish(cast(in_.sinks->at({h_}), DType::F32)) : softmax.finish();
    const Index queries = rows(first_query_, shape_.queries);
    in_.lse.store({b_, h_, queries}, result.lse);
    if (in_.lse_remainder) in_.lse_remainder->store({b_, h_, queries}, result.lse_remainder);
    in_.out.store({b_, h_, queries, cols(0, variant.value_size)}, where(result.is_empty, 0.0, out * result.factor));
  }

 private:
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
    if (!in_.visits) return {as_position(number * shape_.keys)};
    return {as_position(in_.visits->starts.at({first_visit_ + number})), tile != masking::kWholeBlock, tile};
  }

  // Keys past kv_len need no clearing: whatever scores they give are replaced. The bits are asked for under the
  // product, which hides their latency; those of a whole block lie outside the table, and so cost no read.
  Expr start_scores(const Expr& q, Visit& at) const {
    const Expr k = in_.k.load({b_, kv_head_, rows(at.key, shape_.keys), cols(0, in_.variant.head_size)});
    const Expr scores = dot(q, transpose(whole(k)));
    if (in_.visits && !in_.mask) at.words = in_.visits->words_of(at.tile);
    return scores;
  }

  Expr finish_scores(Expr scores, const Visit& at, bool may_cross_end) const {
    const Expr row = first_query_ + row_indices(shape_.queries);
    const Expr i = row + in_.offset.of(b_), j = at.key + col_indices(shape_.keys);
    scores = in_.scaled(scores);
    if (in_.score) scores = full(shape_.queries, shape_.keys, (*in_.score)({scores, b_, h_, i, j}));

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
    return dot(weights, whole(v), out);
  }

  const Parameters& in_;
  masking::BlockShape shape_;
  Expr b_ = 0, h_ = 0, kv_head_ = 0, kv_len_ = 0, first_query_ = 0, first_visit_ = 0, count_ = 0;
};

}  // namespace

Kernel forward_kernel(const Variant& variant, const Schedule& schedule) {
  static auto& kernels = *new LruCache<const Kernel>(kKernelsKept);
  return *kernels.get(key_of(schedule) + key_of(variant), [&] {
    return trace_kernel("attention", [&] {
      const Parameters in{{variant}, schedule};
      const auto body = [&](const Expr& index) { QueryBlock(in, index).run(); };
      grid(in.q.size(0) * in.q.size(1) * in.query_blocks(), body, schedule.grid);
    });
  });
}

}  // namespace zellige::attend
