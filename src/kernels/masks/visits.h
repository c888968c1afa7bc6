// The tables that tell attention which blocks to visit. A row is one block of queries, which visits blocks of keys; for
// the backward pass it is the other way round. For a causal mask over 3 x 3 blocks of 64:
//
//   rows     (128, 0, 3)  (64, 3, 2)  (0, 5, 1)     first position, first visit and count; the longest first
//   starts   0  64  128   0  64       0             each visit's first position, ascending within a row
//   tiles    -1 -1  0     -1 0        0             its bit tile, or kWholeBlock
//   bits     one tile, the triangle, which the three partly masked blocks share
//
// Whole means wholly visible within the lengths: attention itself hides what lies past the end.
#pragma once

#include <cstdint>
#include <optional>

#include "zellige/array.h"
#include "zellige/memory.h"
#include "zellige/support.h"

namespace zellige::masking {

inline constexpr int kWordBits = 32;
inline constexpr int kWholeBlock = -1;
enum RowField : uint8_t { kRowStart, kFirstVisit, kVisitCount, kRowFields };

struct BlockShape {
  int queries = 64;
  int keys = 64;
  bool by_keys = false;  // rows are blocks of keys; they then come in the same order for every head

  int outer() const { return by_keys ? keys : queries; }
  int inner() const { return by_keys ? queries : keys; }
  int words() const { return ceil_div(inner(), kWordBits); }
  bool operator==(const BlockShape&) const = default;
};

// All are int32.
struct Visits {
  Array rows;    // [batch or 1, heads or 1, outer blocks, kRowFields]
  Array starts;  // [visits]
  Array tiles;   // [visits]
  Array bits;    // [tiles, words, outer]: bit k of word w is inner position 32 w + k
  // False if the tiles might not have fitted their pool; attention must then evaluate the mask on partly masked blocks.
  bool has_bits = true;
  std::optional<KeptBuffer> buffer;  // holds tables on a GPU that outlast their call

  ArrayView flat_bits() const {
    return {bits.data, bits.dtype, {bits.shape[0], bits.shape[1] * bits.shape[2]}, bits.device};
  }
};

}  // namespace zellige::masking
