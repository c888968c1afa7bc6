#include "masks/read_check.h"

#include <algorithm>

#include "zellige/support.h"
#include "zellige/target.h"

namespace zellige::masking {
namespace {

using analysis::Bounds;

bool is_on_host(const std::optional<ArrayView>& array) { return !array || array->device.is_cpu(); }

bool is_empty(const Extents& extents) {
  return extents.q_len == 0 || extents.kv_len == 0 || extents.batch == 0 || extents.heads == 0;
}

// In the order of a mask's parameters.
std::array<Bounds, kParameters> ranges_of(const Pairs& pairs) {
  const auto& [extents, offset, kv_lens, sequences] = pairs;
  Bounds offsets{offset.number, offset.number};
  if (offset.array && offset.array->device.is_cpu()) {
    offsets = {kMaxOffset, -kMaxOffset};
    for (int64_t b = 0; b < offset.array->shape[0]; ++b) {
      const int64_t own = std::clamp(integer_at(*offset.array, {b}), -kMaxOffset, kMaxOffset);
      offsets = {std::min(offsets.low, own), std::max(offsets.high, own)};
    }
  } else if (offset.array) {
    offsets = {-kMaxOffset, kMaxOffset};
  }
  return {{{0, extents.batch.value_or(1) - 1},
           {0, extents.heads.value_or(1) - 1},
           {offsets.low, offsets.high + extents.q_len - 1},
           {0, extents.kv_len - 1},
           {0, extents.q_len - 1}}};
}

using Proof = bool (*)(const lang::Function&, const analysis::Domain&);

// `function` is a score function, or the mask itself. With a mask, only the pairs that it may show count.
bool holds(Proof proof, const lang::Function& function, bool is_score, const lang::Function* mask,
           const std::array<Bounds, kParameters>& ranges) {
  const Bounds i = ranges[kQuery], j = ranges[kKey];
  analysis::Domain domain{ranges, kQuery, kKey, {i.low - j.high, i.high - j.low}};
  if (mask != nullptr) domain.difference = analysis::difference_where_true(*mask, domain);
  const std::array of_score{Bounds{}, ranges[kBatch], ranges[kHead], i, j};
  if (is_score) domain = {of_score, kQuery + 1, kKey + 1, domain.difference};
  return proof(function, domain);
}

}  // namespace

std::array<analysis::Number, kParameters> point_of(const Pair& pair, const Offset& offset) {
  analysis::Number i;
  if (is_on_host(offset.array)) i = pair.row + (offset.array ? integer_at(*offset.array, {pair.b}) : offset.number);
  return {pair.b, pair.h, i, pair.key, pair.row};
}

void refuse_stray(std::string_view what, const std::string& read, const Pair& pair, const Offset& offset) {
  const analysis::Number i = point_of(pair, offset)[kQuery];
  fail(what, " reads ", read, ", at b=", pair.b, ", h=", pair.h, i ? concat(", i=", std::get<int64_t>(*i)) : "",
       ", j=", pair.key, "; lengthen the table, bound the index, or hide the pair");
}

std::vector<Pair> corners_of(const Pairs& pairs) {
  const Extents& extents = pairs.extents;
  if (pairs.kv_lens || pairs.sequences != nullptr) return {};
  const int64_t b = extents.batch.value_or(1) - 1, h = extents.heads.value_or(1) - 1;
  const int64_t row = extents.q_len - 1, key = extents.kv_len - 1;
  return {{b, h, row, key}, {b, h, row, 0}, {b, h, 0, key}};
}

// From the cheapest proof to the dearest, whose answer is kept and so is found for all lengths. A machine that is
// precompiled for may have other lengths, and its tables on a GPU, so it needs the kernels of the careful path unless
// that one holds.
bool is_proven(const lang::Function& given, const lang::Function* mask, const Pairs& pairs) {
  if (count_tables(given) == 0 || is_empty(pairs.extents)) return true;
  const bool is_score = &given != mask;
  const lang::Function function = analysis::with_list_length(given, pairs.extents.kv_len);
  auto ranges = ranges_of(pairs);
  if (!is_precompiling() && (holds(analysis::stays_inside, function, is_score, nullptr, ranges) ||
                             (mask != nullptr && holds(analysis::stays_inside, function, is_score, mask, ranges))))
    return true;
  ranges[kQuery] = {-kMaxOffset, kMaxOffset + kMaxLength};
  ranges[kKey] = ranges[kRow] = {0, kMaxLength};
  return holds(analysis::stays_inside_by_parts, function, is_score, mask, ranges);
}

lang::Function strays_of(const lang::Function& mask, const Extents& extents) {
  return analysis::depends_on_stray(analysis::with_list_length(mask, extents.kv_len));
}

Pairs as_read_by(const lang::Function& mask, Pairs pairs) {
  if (!mask.reads(kQuery)) pairs.offset = {};
  return pairs;
}

bool is_known_sound(const lang::Function& mask, const Pairs& given) {
  if (is_proven(mask, &mask, given)) return true;
  Pairs pairs = as_read_by(mask, given);
  if (!is_on_host(pairs.kv_lens)) pairs.kv_lens.reset();
  return !reads_device(mask, pairs.offset) && !find_pair(strays_of(mask, pairs.extents), {}, pairs);
}

bool check_reads(const lang::Function& mask, const Pairs& given, std::string_view what) {
  if (is_proven(mask, &mask, given)) return true;
  const Pairs pairs = as_read_by(mask, given);
  const lang::Function fitted = analysis::with_list_length(mask, pairs.extents.kv_len);
  const lang::Function strays = analysis::depends_on_stray(fitted);
  const auto refuse = [&](const Pair& pair) {
    refuse_stray(what, analysis::describe_stray(fitted, point_of(pair, pairs.offset)), pair, pairs.offset);
  };
  if (pairs.sequences != nullptr && !pairs.sequences->is_on_host()) return false;
  for (const Pair& pair : corners_of(pairs))
    if (analysis::is_true_at(strays, point_of(pair, pairs.offset))) refuse(pair);
  if (reads_device(mask, pairs.offset) || !is_on_host(pairs.kv_lens)) return is_known_sound(mask, pairs);
  if (const std::optional<Pair> pair = find_pair(strays, {}, pairs)) refuse(*pair);
  return true;
}

}  // namespace zellige::masking
