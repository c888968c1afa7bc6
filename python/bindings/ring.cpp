// Attention over a sequence that is cut into chunks. The options are given once, by position in the whole sequence, and
// are moved from there to each piece: a chunk of queries with a chunk of keys.
#include <algorithm>
#include <array>

#include "attention/range_check.h"
#include "bindings.h"
#include "masks/host_masks.h"
#include "masks/plan_cache.h"
#include "options.h"
#include "runtime/memory.h"

namespace zellige::python {
namespace {

using lang::Expr;
using masking::MaskData;
using Parameters = std::vector<Expr>;

// A piece's place is these int32 words. They are read at run time, so all pieces share their kernels, and JAX needs no
// program for each device. As a seed, they give dropout the pattern of the whole sequence.
enum Word : uint8_t { kSeedHigh, kSeedLow, kFirstQuery, kFirstKey, kWords };

// Where a piece starts. The bounds let the compiler keep positions in 32 bits, and prove reads of tables in range.
struct Place {
  Array words;
  int64_t last_query, last_key;  // at which any piece starts

  Expr first_query() const { return read(kFirstQuery, last_query); }
  Expr first_key() const { return read(kFirstKey, last_key); }
  Expr read(Word word, int64_t last) const {
    return clamp(cast(lang::Table(words)(lang::constant(+word, DType::I64)), DType::I64), 0, last);
  }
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

class ShardedAttention {
 public:
  // `shards` are one device's q, k and v, and `chunks` counts those of all devices. The mask is the `&` of `conjuncts`.
  ShardedAttention(const std::vector<Array>& shards, int64_t devices, int64_t chunks, const Options& options,
                   std::vector<Mask> conjuncts)
      : options_(options), chunks_(chunks) {
    // Only the shapes matter.
    const auto whole = [&](ArrayView shard) {
      const int axis = shard.rank - (options.layout == Layout::BHSD ? 2 : 3);
      shard.shape[axis] *= devices;
      shard.strides[axis] = 0;
      return shard;
    };
    const ArrayView q = whole(shards.at(0)), k = whole(shards.at(1)), v = whole(shards.at(2));
    conjuncts.push_back(attend::Problem(q, k, v, options_).mask);  // that of the segment ids
    options_.q_segment_ids = options_.kv_segment_ids = std::nullopt;

    Mask all;
    for (const Mask& conjunct : conjuncts) {
      options_.mask = conjunct;
      const attend::Problem problem(q, k, v, options_);
      extents_ = problem.extents();
      offset_ = problem.offset;
      if (MaskData::of(conjunct) == nullptr) continue;
      const Mask evaluated =
          MaskData::wrap(masking::evaluate_host_masks(*MaskData::of(conjunct), extents_, offset_, options.stream));
      all = all & evaluated;
      // A read beyond a table must not make a piece look empty.
      const MaskData& data = *MaskData::of(evaluated);
      if (is_known(data, offset_) && masking::is_known_sound(data.function, {extents_, offset_, problem.kv_lens}))
        known_ = known_ & evaluated;
    }
    options_.mask = all;
    // Every device refuses the call now, so that none is left waiting for one that refused a piece.
    attend::Problem problem(q, k, v, options_);
    attend::RangeCheck(problem).search_score();
  }

  // For each of these chunks of queries, the chunks of keys in which it may see something.
  std::vector<std::vector<bool>> seen(const std::vector<int64_t>& query_chunks) const {
    std::vector<std::vector<bool>> rows(query_chunks.size(), std::vector<bool>(chunks_, true));
    if (MaskData::of(known_) == nullptr) return rows;
    std::array<int32_t, kWords> place{};
    MaskData mask = MaskData::copy_of(moved(known_, place_in({{place.data(), DType::I32, {kWords}}, nullptr})));
    {
      const Reading reading(mask.buffers, options_.stream);
      mask.function = masking::moved_to(Device::cpu(), mask.function, options_.stream);
    }
    const masking::Extents piece{extents_.batch, extents_.heads, extents_.q_len / chunks_, extents_.kv_len / chunks_};
    masking::Offset offset{offset_.number};
    Array offsets;
    if (offset_.array && !is_abstract(*offset_.array))
      offset.array = offsets = scratch_copy(*offset_.array, Device::cpu(), options_.stream);
    for (size_t row = 0; row < rows.size(); ++row) {
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        place[kFirstQuery] = static_cast<int32_t>(query_chunks[row] * piece.q_len);
        place[kFirstKey] = static_cast<int32_t>(chunk * piece.kv_len);
        rows[row][chunk] = masking::visits_for(mask, {piece, offset, {}, Device::cpu()}, {})->starts.size() > 0;
      }
    }
    return rows;
  }

  // `kv_lens` count from the piece's first key.
  Options piece(const Array& place, const Array* kv_lens, bool with_sinks, const Stream& stream) const {
    Options options = options_;
    options.stream = stream;
    options.mask = moved(options_.mask, place_in(place));
    if (options_.score) options.score = moved(*options_.score, place_in(place));
    options.seed = options.keep(place);
    options.kv_lens = kv_lens != nullptr ? std::optional(options.keep(*kv_lens)) : std::nullopt;
    if (!with_sinks) options.sinks.reset();
    return options;
  }

 private:
  Place place_in(const Array& words) const {
    return {words, extents_.q_len - extents_.q_len / chunks_, extents_.kv_len - extents_.kv_len / chunks_};
  }

  Options options_;
  int64_t chunks_;
  masking::Extents extents_;
  masking::Offset offset_;
  Mask known_;  // hides no more than the whole mask does
};

}  // namespace

void bind_ring(nb::module_& module) {
  nb::class_<ShardedAttention>(module, "ShardedAttention")
      .def(nb::init<const std::vector<Array>&, int64_t, int64_t, const Options&, std::vector<Mask>>(), WithoutGil())
      .def("seen", &ShardedAttention::seen, WithoutGil())
      .def("piece", &ShardedAttention::piece, nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
}

}  // namespace zellige::python
