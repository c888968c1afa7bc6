#include "attention/range_check.h"

#include <algorithm>
#include <cmath>

#include "masks/host_masks.h"
#include "masks/plan_cache.h"
#include "zellige/support.h"
#include "zellige/target.h"

namespace zellige::attend {
namespace {

using masking::MaskData;
using masking::Pair;

constexpr int kScoreParameter = 0;

void require_entries(std::string_view name, const std::optional<ArrayView>& array, int64_t low, int64_t high) {
  for (int64_t b = 0; array && array->device.is_cpu() && b < array->shape[0]; ++b) {
    const int64_t value = integer_at(*array, {b});
    if (value < low || value > high)
      fail("[attention] ", name, " must be from ", low, " to ", high, ", but is ", value, " for sample ", b);
  }
}

// What the score function is given.
double score_of(const Problem& problem, const Pair& given) {
  const Pair pair = in_arrays(given, problem.sequences);
  const int64_t kv_head = pair.h / (problem.q.shape[1] / problem.k.shape[1]);
  double score = 0;
  for (int64_t d = 0; d < problem.q.shape[3]; ++d) {
    score += float_at(problem.q, {pair.b, pair.h, pair.row, d}) * float_at(problem.k, {pair.b, kv_head, pair.key, d}) *
             problem.scale;
  }
  const std::optional<double> cap = problem.options.soft_cap;
  return static_cast<float>(cap ? *cap * std::tanh(score / *cap) : score);
}

std::optional<Pair> first_row_of_nan(const ArrayView& rows) {
  for (int64_t b = 0; b < rows.shape[0]; ++b)
    for (int64_t h = 0; h < rows.shape[1]; ++h)
      for (int64_t row = 0; row < rows.shape[2]; ++row)
        if (std::isnan(float_at(rows, {b, h, row}))) return Pair{b, h, row};
  return {};
}

}  // namespace

RangeCheck::RangeCheck(Problem& problem)
    : problem_(problem), pairs_{problem.extents(), problem.offset, problem.kv_lens, problem.sequences} {
  require_entries("kv_lens", problem.kv_lens, 0, problem.k.shape[2]);
  if (problem.reads_offsets) require_entries("q_offset", problem.offset.array, -kMaxOffset, kMaxOffset);
  check_mask();
  if (problem.options.score) check_score();
}

// Segment ids have been checked by their shapes. They can only hide pairs.
void RangeCheck::check_mask() {
  const MaskData* given = MaskData::of(problem_.options.mask);
  if (given == nullptr) return;
  const std::optional<int64_t> offset = problem_.offset.known();
  const bool remembers = given->plan && offset && !is_precompiling();
  if (remembers && given->plan->sound_offset == *offset) return;
  if (masking::is_proven(given->function, &given->function, pairs_)) return;
  if (remembers && masking::is_known_sound(given->function, {pairs_.extents, pairs_.offset})) {
    given->plan->sound_offset = *offset;
    return;
  }
  evaluate_host_masks();
  searches_mask_ =
      !masking::check_reads(MaskData::of(problem_.mask)->function, pairs_, "[attention] the mask") || is_precompiling();
}

void RangeCheck::check_score() {
  const lang::Function& score = problem_.options.score->function();
  const MaskData* mask = MaskData::of(problem_.options.mask);
  if (masking::is_proven(score, mask != nullptr ? &mask->function : nullptr, pairs_)) return;
  problem_.guarded_score = analysis::with_nan_for_strays(score);
  evaluate_host_masks();
  if (problem_.q.device.is_cpu()) return;
  for (const Pair& pair : masking::corners_of(pairs_)) check_score_at(pair, {});
}

// Here, so that they are asked only once.
void RangeCheck::evaluate_host_masks() {
  const MaskData* mask = MaskData::of(problem_.mask);
  if (mask == nullptr || mask->host_masks.empty()) return;
  problem_.mask =
      MaskData::wrap(masking::evaluate_host_masks(*mask, pairs_.extents, pairs_.offset, problem_.options.stream));
}

void RangeCheck::check_score_at(const Pair& pair, std::optional<double> score) const {
  const auto point = masking::point_of(pair, pairs_.offset);
  const MaskData* mask = MaskData::of(problem_.mask);
  if (mask != nullptr && !analysis::is_true_at(mask->function, point)) return;
  const lang::Function& function = problem_.options.score->function();
  const std::array arguments{analysis::Number(score), point[masking::kBatch], point[masking::kHead],
                             point[masking::kQuery], point[masking::kKey]};
  if (analysis::is_true_at(analysis::depends_on_stray(function), arguments))
    masking::refuse_stray("[attention] the score function", analysis::describe_stray(function, arguments), pair,
                          pairs_.offset);
}

void RangeCheck::search_score() const {
  if (!problem_.guarded_score || !problem_.q.device.is_cpu()) return;
  const lang::Function strays = analysis::depends_on_stray(problem_.options.score->function());
  if (strays.reads(kScoreParameter)) return;
  const lang::Function wanted = MaskData::trace([&](const std::vector<lang::Expr>& at) {
    return strays({0.0, at[masking::kBatch], at[masking::kHead], at[masking::kQuery], at[masking::kKey]});
  });
  const MaskData* mask = MaskData::of(problem_.mask);
  if (const auto pair = find_pair(wanted, mask != nullptr ? std::optional(mask->function) : std::nullopt, pairs_))
    check_score_at(*pair, {});
}

// The NaN may just as well come from the data.
void RangeCheck::explain_nan(const ArrayView& rows) const {
  std::optional<Pair> pair = first_row_of_nan(rows);
  if (!pair) return;
  search_score();
  if (!analysis::depends_on_stray(problem_.options.score->function()).reads(kScoreParameter)) return;
  int64_t keys = pairs_.kv_lens ? integer_at(*pairs_.kv_lens, {pair->b}) : pairs_.extents.kv_len;
  if (const masking::Sequences* sequences = pairs_.sequences) {
    pair = within_sequence(*pair, sequences);
    keys = pair->row >= 0 && pair->row < sequences->queries.length(pair->b) ? sequences->keys.length(pair->b) : 0;
  }
  for (; pair->key < keys; ++pair->key) check_score_at(*pair, score_of(problem_, *pair));
}

void RangeCheck::finish(const AttentionOutputs& outputs) const {
  if (!searches_mask_ && !problem_.guarded_score) return;
  std::vector<ArrayView> by_query{problem_.canonical(outputs.out)};
  if (outputs.lse) by_query.push_back(problem_.canonical(*outputs.lse).insert_axis(3));
  finish(by_query, {});
}

// The lse of such a query is NaN already, and spoils the gradients of the keys that the mask did show it.
void RangeCheck::finish(const AttentionGradientViews& gradients) const {
  if (!searches_mask_ && !problem_.guarded_score) return;
  finish({problem_.canonical(gradients.q)}, {problem_.canonical(gradients.k), problem_.canonical(gradients.v)});
}

void RangeCheck::finish(const std::vector<ArrayView>& by_query, const std::vector<ArrayView>& by_key) const {
  if (problem_.guarded_score && problem_.q.device.is_cpu()) explain_nan(by_query[0]);
  if (!searches_mask_) return;
  const MaskData& mask = *MaskData::of(problem_.mask);
  const Reading reading(mask.buffers, problem_.options.stream);
  masking::fill_pairs_with_nan(masking::strays_of(mask.function, pairs_.extents),
                               masking::as_read_by(mask.function, pairs_), by_query, by_key, problem_.options.stream);
}

}  // namespace zellige::attend
