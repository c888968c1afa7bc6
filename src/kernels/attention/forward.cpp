// Attention's forward pass, for every target. Each grid index takes one block of queries through its visits.
//
// The order of the loop is its software pipeline: the scores of one visit start, then the values of the visit before,
// and the softmax runs while that second product does. Visits go from last to first, so that the only one that can
// cross the end of the keys is the one before the loop.
#include "kernels/attention/forward.h"

#include <bit>

#include "kernels/attention/positions.h"
#include "kernels/attention/softmax.h"
#include "support/lru_cache.h"

namespace zellige::attend {
namespace {

using namespace lang;
using masking::as_length;
using masking::as_position;
using masking::kWordBits;

constexpr size_t kKernelsKept = 256;

std::optional<Ref> vector_of(std::optional<DType> dtype) {
  return dtype ? std::optional(input(*dtype, {kAnySize})) : std::nullopt;
}

std::optional<Captures> captures_of(const std::optional<Function>& function) {
  return function ? std::optional(Captures(*function)) : std::nullopt;
}

struct Tables {
  masking::BlockShape shape;
  Ref rows = input(DType::I32, {kAnySize, kAnySize, kAnySize, masking::kRowFields});
  Ref keys = input(DType::I32, {kAnySize});
  Ref tiles = input(DType::I32, {kAnySize});
  Ref bits = input(DType::I32, {kAnySize, shape.words() * shape.queries});  // flat, so that offsets are constants
};

struct Parameters {
  const Variant& variant;
  Ref q = input(variant.dtype, {kAnySize, kAnySize, kAnySize, variant.head_size});
  Ref k = input(variant.dtype, {kAnySize, kAnySize, kAnySize, variant.head_size});
  Ref v = input(variant.dtype, {kAnySize, kAnySize, kAnySize, variant.value_size});
  Ref out = output(variant.dtype, {kAnySize, kAnySize, kAnySize, variant.value_size});
  Ref lse = output(DType::F32, {kAnySize, kAnySize, kAnySize});
  Expr scale = parameter(DType::F32);
  Expr soft_cap = parameter(DType::F32);
  masking::OffsetParameter offset{variant.offsets};
  std::optional<Ref> sinks = vector_of(variant.sinks);
  std::optional<Ref> kv_lens = vector_of(variant.kv_lens);
  std::optional<Tables> visits = variant.has_visits ? std::optional(Tables{variant.schedule.blocks}) : std::nullopt;
  std::optional<Captures> score = captures_of(variant.score);
  std::optional<Captures> mask = captures_of(variant.inline_mask);

  Expr query_blocks() const { return ceil_div(q.size(2), variant.schedule.blocks.queries); }
  bool folds_scale() const { return !variant.scales_first && !variant.has_soft_cap && !score; }
};

// One block of queries in one sample and head.
class QueryBlock {
 public:
  QueryBlock(const Parameters& in, const Expr& index) : in_(in), shape_(in.variant.schedule.blocks) {
    const Expr rank = choose_head(index);
    kv_len_ = as_length(in.kv_lens ? minimum(in.kv_lens->at({b_}), in.k.size(2)) : in.k.size(2));
    if (!in.visits) {
      first_query_ = as_position(rank * shape_.queries);
      count_ = ceil_div(kv_len_, shape_.keys);
      return;
    }
    const auto field = [&](int which) { return in.visits->rows.at({b_, h_, rank, which}); };
    first_query_ = as_position(field(masking::kFirstQuery));
    first_visit_ = field(masking::kFirstVisit) & (INT32_MAX >> 1);
    count_ = as_position(field(masking::kVisitCount));
    if (in.kv_lens) drop_visits_past_the_end();
  }

  void run() const {
    const Variant& variant = in_.variant;
    const DType weight_dtype = variant.schedule.narrow_weights ? variant.dtype : DType::F32;
    Var out(full(shape_.queries, variant.value_size, 0.0));
    OnlineSoftmax softmax(shape_.queries, in_.folds_scale() ? in_.scale : Expr(1.0));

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
    in_.out.store({b_, h_, queries, cols(0, variant.value_size)}, where(result.is_empty, 0.0, out * result.factor));
  }

 private:
  struct Visit {
    Expr key;
    Expr is_partial = false;
    Expr tile = masking::kWholeBlock;
    std::vector<Expr> words;
  };

  // Returns the block's rank within its head. The runtime bounds a grid, so 32 bits suffice.
  Expr choose_head(const Expr& wide_index) {
    const auto narrow = [](const Expr& x) { return cast(x, DType::I32); };
    const int together = in_.variant.schedule.heads_together;
    const Expr index = narrow(wide_index), blocks = narrow(in_.query_blocks()), heads = narrow(in_.q.size(1));
    const Expr first_plane = trunc_div(trunc_div(index, blocks), together) * together;
    const Expr planes = clamp(narrow(in_.q.size(0)) * heads - first_plane, 1, together);
    const Expr place = index - first_plane * blocks;
    const Expr plane = (first_plane + trunc_rem(place, planes)) & INT32_MAX;
    b_ = trunc_div(plane, heads);
    h_ = trunc_rem(plane, heads);
    kv_head_ = trunc_div(h_, trunc_div(in_.q.size(1), in_.k.size(1)));
    return as_position(trunc_div(place, planes));
  }

  // A binary search.
  void drop_visits_past_the_end() {
    const int steps = std::bit_width(static_cast<uint64_t>(kMaxLength / shape_.keys));
    Var kept(constant(0, DType::I32));
    loop(0, steps, [&](const Expr& step) {
      const Expr more = kept + ((1 << (steps - 1)) >> cast(step, DType::I32));
      kept = where((more <= count_) & (in_.visits->keys.at({first_visit_ + more - 1}) < kv_len_), more, kept);
    });
    count_ = as_position(kept);
  }

  Expr tile_of(const Expr& number) const {
    return in_.visits ? in_.visits->tiles.at({first_visit_ + number}) : Expr(masking::kWholeBlock);
  }

  Visit visit(const Expr& number, const Expr& tile) const {
    if (!in_.visits) return {as_position(number * shape_.keys)};
    return {as_position(in_.visits->keys.at({first_visit_ + number})), tile != masking::kWholeBlock, tile};
  }

  // Keys past kv_len need no clearing: whatever scores they give are replaced. The bits are asked for under the
  // product, which hides their latency; those of a whole block lie outside the table, and so cost no read.
  Expr start_scores(const Expr& q, Visit& at) const {
    const Expr k = in_.k.load({b_, kv_head_, rows(at.key, shape_.keys), cols(0, in_.variant.head_size)});
    const Expr scores = dot(q, transpose(whole(k)));
    for (int word = 0; word < shape_.words() && in_.visits && !in_.mask; ++word)
      at.words.push_back(whole(in_.visits->bits.load({at.tile, rows(word * shape_.queries, shape_.queries)})));
    return scores;
  }

  Expr finish_scores(Expr scores, const Visit& at, bool may_cross_end) const {
    const Expr row = first_query_ + row_indices(shape_.queries);
    const Expr i = row + in_.offset.of(b_), j = at.key + col_indices(shape_.keys);
    if (in_.variant.has_soft_cap) {
      scores = in_.soft_cap * tanh(scores * (in_.scale / in_.soft_cap));
    } else if (!in_.folds_scale()) {
      scores = scores * in_.scale;
    }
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

std::string key_of(const Variant& variant) {
  const Schedule& schedule = variant.schedule;
  const auto code = [](std::optional<DType> dtype) { return dtype ? static_cast<int>(*dtype) : -1; };
  const int numbers[] = {
      code(variant.dtype),      variant.head_size,       variant.value_size,      schedule.blocks.queries,
      schedule.blocks.keys,     schedule.heads_together, schedule.narrow_weights, schedule.grid.dynamic,
      schedule.grid.warpgroups, schedule.grid.stages,    variant.has_visits,      variant.scales_first,
      variant.has_soft_cap,     code(variant.sinks),     code(variant.kv_lens),   code(variant.offsets)};
  std::string key(reinterpret_cast<const char*>(numbers), sizeof numbers);
  if (variant.score) key += "score " + variant.score->text();
  if (variant.inline_mask) key += "mask " + variant.inline_mask->text();
  return key;
}

}  // namespace

Kernel forward_kernel(const Variant& variant) {
  static auto& kernels = *new LruCache<const Kernel>(kKernelsKept);
  return *kernels.get(key_of(variant), [&] {
    return trace_kernel("attention", [&] {
      const Parameters in{variant};
      grid(
          in.q.size(0) * in.q.size(1) * in.query_blocks(), [&](const Expr& index) { QueryBlock(in, index).run(); },
          variant.schedule.grid);
    });
  });
}

}  // namespace zellige::attend
