#include "masks/host_masks.h"

#include <algorithm>

#include "masks/tile_set.h"
#include "masks/visits.h"
#include "zellige/memory.h"

namespace zellige::masking {
namespace {

using lang::Expr;

constexpr BlockShape kHostBlock;
constexpr int64_t kMaxPairs = int64_t{1} << 40;

// A bit tile for every block, empty and whole ones included.
struct Answers {
  Array tiles;  // [batch or 1, heads or 1, query blocks, key blocks]
  Array bits;

  Expr visible(const std::vector<Expr>& at) const {
    const auto plane = [&](Parameter axis) {
      return tiles.shape[axis] == 1 ? lang::constant(0, DType::I64) : at[axis];
    };
    const Expr &row = at[kRow], &key = at[kKey];
    const Expr tile = lang::Table(tiles)(plane(kBatch), plane(kHead), floor_div(row, kHostBlock.queries),
                                         floor_div(key, kHostBlock.keys));
    const Expr word = lang::Table(bits)(tile, floor_div(key % kHostBlock.keys, kWordBits), row % kHostBlock.queries);
    return cast(word >> key % kWordBits & 1, DType::Bool);
  }
};

std::vector<int64_t> offsets_on_host(const Offset& offset, const Stream& stream) {
  if (!offset.array) return {offset.number};
  const Array copy = scratch_copy(*offset.array, Device::cpu(), stream);
  std::vector<int64_t> offsets(copy.shape[0]);
  for (int64_t b = 0; b < copy.shape[0]; ++b) offsets[b] = std::clamp(integer_at(copy, {b}), -kMaxOffset, kMaxOffset);
  return offsets;
}

void pack_strip(const HostMask::Strip& strip, TileSet& set, int32_t* numbers) {
  for (int64_t first = 0; first < strip.keys; first += kHostBlock.keys) {
    int32_t tile[kHostBlock.keys / kWordBits][kHostBlock.queries] = {};
    for (int64_t row = 0; row < strip.queries; ++row) {
      const uint8_t* visible = strip.visible + row * strip.keys + first;
      for (int key = 0; key < std::min<int64_t>(kHostBlock.keys, strip.keys - first); ++key)
        tile[key / kWordBits][row] |= static_cast<int32_t>(visible[key] != 0) << key % kWordBits;
    }
    *numbers++ = set.insert(tile[0]);
  }
}

Answers evaluate(const HostMask& mask, const Extents& extents, const std::vector<int64_t>& offsets) {
  const int64_t batch = mask.reads_batch || offsets.size() != 1 ? extents.batch.value_or(1) : 1;
  const int64_t heads = mask.reads_head ? extents.heads.value_or(1) : 1;
  if (static_cast<double>(batch * heads) * static_cast<double>(extents.q_len * extents.kv_len) > kMaxPairs)
    fail("a mask that is evaluated on the host may have at most 2^40 pairs; write it so that it can be traced");
  const int64_t query_blocks = ceil_div(extents.q_len, kHostBlock.queries),
                key_blocks = ceil_div(extents.kv_len, kHostBlock.keys);
  const Array tiles = Array::empty(DType::I32, {batch, heads, query_blocks, key_blocks});
  TileSet set(kHostBlock.words(), kHostBlock.queries);
  std::vector<uint8_t> visible(std::min<int64_t>(kHostBlock.queries, extents.q_len) * extents.kv_len);
  HostMask::Strip strip{.keys = extents.kv_len, .visible = visible.data(), .total = batch * heads * query_blocks};
  for (; strip.number < strip.total && strip.keys > 0; ++strip.number) {
    const int64_t first_row = strip.number % query_blocks * kHostBlock.queries;
    strip.batch = strip.number / query_blocks / heads;
    strip.head = strip.number / query_blocks % heads;
    strip.first_query = first_row + offsets[offsets.size() == 1 ? 0 : strip.batch];
    strip.queries = std::min<int64_t>(kHostBlock.queries, extents.q_len - first_row);
    mask.fill(strip);
    pack_strip(strip, set, static_cast<int32_t*>(tiles.data) + strip.number * key_blocks);
  }
  return {tiles, set.as_array()};
}

}  // namespace

MaskData evaluate_host_masks(const MaskData& mask, const Extents& extents, const Offset& offset, const Stream& stream) {
  if (mask.host_masks.empty()) return mask;
  const std::vector<int64_t> offsets = offsets_on_host(offset, stream);
  std::vector<Answers> answers;
  answers.reserve(mask.host_masks.size());
  for (const HostMask& host : mask.host_masks) answers.push_back(evaluate(host, extents, offsets));
  MaskData result = mask;
  result.host_masks.clear();
  result.seeks_sort_keys = false;  // it would find only the remainders that look up the answers
  result.function = MaskData::trace([&](const std::vector<Expr>& at) {
    std::vector<Expr> all = at;
    for (const Answers& one : answers) all.push_back(one.visible(at));
    return mask.function(all);
  });
  return result;
}

}  // namespace zellige::masking
