// The tables that tell attention which blocks to visit. For a causal mask over 3 x 3 blocks of 64:
//
//   rows     (128, 0, 3)  (64, 3, 2)  (0, 5, 1)     first query, first visit and count; the longest first
//   keys     0  64  128   0  64       0             each visit's first key, ascending within a row
//   tiles    -1 -1  0     -1 0        0             its bit tile, or kWholeBlock
//   bits     one tile, the triangle, which the three partly masked blocks share
//
// Whole means wholly visible within the lengths: attention itself hides the keys past the end.
#pragma once

#include <cstdint>
#include <memory>

#include "runtime/cuda/memory.h"
#include "zellige/array.h"

namespace zellige::masking {

inline constexpr int kWordBits = 32;
inline constexpr int kWholeBlock = -1;
enum RowField : uint8_t { kFirstQuery, kFirstVisit, kVisitCount, kRowFields };

struct BlockShape {
  int queries = 64;
  int keys = 64;  // a multiple of kWordBits

  int words() const { return keys / kWordBits; }
};

// All are int32.
struct Visits {
  Array rows;   // [batch or 1, heads or 1, query blocks, kRowFields]
  Array keys;   // [visits]
  Array tiles;  // [visits]
  Array bits;   // [tiles, words, queries]: bit k of word w is key 32 w + k
  // False if the tiles might not have fitted their pool; attention must then evaluate the mask on partly masked blocks.
  bool has_bits = true;
  std::shared_ptr<runtime::cuda::SharedBuffer> buffer;  // holds tables on a GPU that outlast their call
};

constexpr int64_t blocks_in(int64_t length, int64_t block) { return (length + block - 1) / block; }

}  // namespace zellige::masking
