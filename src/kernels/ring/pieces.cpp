#include <algorithm>
#include <array>

#include "attention/range_check.h"
#include "masks/host_masks.h"
#include "masks/plan_cache.h"
#include "ring/place.h"

namespace zellige {
namespace {

using lang::Expr;
using masking::MaskData;
using Parameters = std::vector<Expr>;

constexpr int kPieceWords = static_cast<int>(PlaceWord::FirstKey) + 1;

// Where a piece starts.
struct Place {
  Array words;
  int64_t last_query, last_key;  // at which any piece starts

  Expr first_query() const { return start_in(words, PlaceWord::FirstQuery, last_query); }
  Expr first_key() const { return start_in(words, PlaceWord::FirstKey, last_key); }
};

Mask moved(const Mask& mask, const Place& place) {
  const MaskData* whole = MaskData::of(mask);
  if (whole == nullptr) return mask;
  const auto move = [&](const lang::Function& function) {
    return MaskData::trace([&](Parameters at) {
      const Expr first_query = place.first_query();
      at[masking::kQuery] = at[masking::kQuery] + first_query;
      at[masking::kRow] = at[masking::kRow] + first_query;
      at[masking::kKey] = at[masking::kKey] + place.first_key();
      return function(at);
    });
  };
  MaskData piece{move(whole->function)};
  for (const lang::Function& key : whole->sort_keys) piece.sort_keys.push_back(move(key));
  piece.seeks_sort_keys = whole->seeks_sort_keys;
  piece.buffers = whole->buffers;
  return MaskData::wrap(std::move(piece));
}

Score moved(const Score& score, const Place& place) {
  return [&](const Expr& s, const Expr& b, const Expr& h, const Expr& i, const Expr& j) {
    return score.function()({s, b, h, i + place.first_query(), j + place.first_key()});
  };
}

bool is_abstract(const ArrayView& array) { return array.device.kind == Device::Kind::Abstract; }

// Whether the mask's answers can be had now, which they cannot if it reads what JAX traces.
bool is_known(const MaskData& mask, const masking::Offset& offset) {
  if (offset.array && is_abstract(*offset.array) && mask.function.reads(masking::kQuery)) return false;
  return std::ranges::none_of(mask.function.captures(), [](const Argument& capture) {
    return std::holds_alternative<ArrayView>(capture) && is_abstract(std::get<ArrayView>(capture));
  });
}

}  // namespace

struct ShardedAttention::Data {
  AttentionOptions options;
  int64_t chunks;
  masking::Extents extents;
  masking::Offset offset;
  Mask known;  // hides no more than the whole mask does

  Place place_in(const Array& words) const {
    return {words, extents.q_len - extents.q_len / chunks, extents.kv_len - extents.kv_len / chunks};
  }
};

ShardedAttention::ShardedAttention(const ArrayView& own_q, const ArrayView& own_k, const ArrayView& own_v,
                                   int64_t devices, int64_t chunks, const AttentionOptions& options,
                                   std::vector<Mask> conjuncts) {
  if (devices < 1 || chunks < 1)
    fail("[attention] a sequence needs at least one device and one chunk, not ", devices, " and ", chunks);
  attention_shape(own_q, own_k, own_v, options.layout);  // checks their ranks
  Data data{options, chunks};
  const auto whole = [&](ArrayView shard) {
    const int axis = shard.rank - (options.layout == Layout::BHSD ? 2 : 3);
    shard.shape[axis] *= devices;
    shard.strides[axis] = 0;
    return shard;
  };
  const ArrayView q = whole(own_q), k = whole(own_k), v = whole(own_v);
  conjuncts.push_back(attend::Problem(q, k, v, data.options).mask);  // that of the segment ids
  data.options.q_segment_ids = data.options.kv_segment_ids = std::nullopt;

  Mask all;
  for (const Mask& conjunct : conjuncts) {
    data.options.mask = conjunct;
    const attend::Problem problem(q, k, v, data.options);
    data.extents = problem.extents();
    data.offset = problem.offset;
    if (MaskData::of(conjunct) == nullptr) continue;
    MaskData answers = masking::evaluate_host_masks(*MaskData::of(conjunct), data.extents, data.offset, options.stream);
    answers.function = analysis::with_list_length(answers.function, data.extents.kv_len);  // and not a piece's
    const Mask evaluated = MaskData::wrap(answers);
    all = all & evaluated;
    // A read beyond a table must not make a piece look empty.
    if (is_known(answers, data.offset) &&
        masking::is_known_sound(answers.function, {data.extents, data.offset, problem.kv_lens}))
      data.known = data.known & evaluated;
  }
  data.options.mask = all;
  attend::Problem problem(q, k, v, data.options);
  attend::RangeCheck(problem).search_score();
  data_ = std::make_shared<const Data>(std::move(data));
}

std::vector<std::vector<bool>> ShardedAttention::seen(const std::vector<int64_t>& query_chunks) const {
  const Data& data = *data_;
  std::vector<std::vector<bool>> rows(query_chunks.size(), std::vector<bool>(data.chunks, true));
  if (MaskData::of(data.known) == nullptr) return rows;
  std::array<int32_t, kPieceWords> place{};
  MaskData mask =
      MaskData::copy_of(moved(data.known, data.place_in({{place.data(), DType::I32, {kPieceWords}}, nullptr})));
  {
    const Reading reading(mask.buffers, data.options.stream);
    mask.function = masking::moved_to(Device::cpu(), mask.function, data.options.stream);
  }
  const masking::Extents piece{data.extents.batch, data.extents.heads, data.extents.q_len / data.chunks,
                               data.extents.kv_len / data.chunks};
  masking::Offset offset{data.offset.number};
  Array offsets;
  if (data.offset.array && !is_abstract(*data.offset.array))
    offset.array = offsets = scratch_copy(*data.offset.array, Device::cpu(), data.options.stream);
  for (size_t row = 0; row < rows.size(); ++row) {
    for (int64_t chunk = 0; chunk < data.chunks; ++chunk) {
      place[static_cast<int>(PlaceWord::FirstQuery)] = static_cast<int32_t>(query_chunks[row] * piece.q_len);
      place[static_cast<int>(PlaceWord::FirstKey)] = static_cast<int32_t>(chunk * piece.kv_len);
      rows[row][chunk] = masking::visits_for(mask, {piece, offset, {}, Device::cpu()}, {})->starts.size() > 0;
    }
  }
  return rows;
}

AttentionOptions ShardedAttention::piece(const Array& place, const std::optional<ArrayView>& kv_lens, bool with_sinks,
                                         const Stream& stream) const {
  AttentionOptions options = data_->options;
  options.stream = stream;
  options.mask = moved(options.mask, data_->place_in(place));
  if (options.score) options.score = moved(*options.score, data_->place_in(place));
  options.seed = ArrayView(place);
  options.kv_lens = kv_lens;
  if (!with_sinks) options.sinks.reset();
  return options;
}

}  // namespace zellige
