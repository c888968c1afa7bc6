// The sizes and choices that fit paged attention to a target. They see only the model and never the batch, its padding
// or the threads, which is why none of those changes a sequence's bits.
#pragma once

#include "zellige/language.h"

namespace zellige::paged {

struct Model {
  DType dtype, cache_dtype;
  int kv_heads, group, head_size, page_size;
  int separate_value_size = 0;  // if the values have an array of their own

  bool is_separate() const { return separate_value_size > 0; }
  int value_size() const { return is_separate() ? separate_value_size : head_size; }
  int heads() const { return kv_heads * group; }
  bool has_fp8_cache() const { return is_float8(cache_dtype); }
  bool operator==(const Model&) const = default;
};

struct Tiling {
  int rows, keys;
  // Whether the softmax's weights, and an fp8 cache, take the queries' dtype, as tensor cores need. Otherwise float32.
  bool narrow = false;
  lang::Schedule grid{.dynamic = true};

  bool operator==(const Tiling&) const = default;
};

struct Schedule {
  // A sequence with up to this many queries is a decode. Its tiles' rows go through each token's whole head group.
  int few_queries;
  Tiling decode;
  int shortest_split;  // in blocks of decode.keys
  int most_splits;     // of all of a sequence's queries together; at least few_queries
  // Only the device knows how many pieces there are, so at most this many indices of a grid take them in turn.
  int decode_workers;

  // The rows of a prefill's tile are queries of one head.
  Tiling prefill;
  int heads_together;  // work goes out longest first within this many heads

  int merged_together;  // pieces in a tile of the merge
  int merge_workers;
  int planned_together;  // sequences in a tile of the first grid

  int decode_heads = 1;  // key heads that take turns within a piece; it divides kv_heads

  bool operator==(const Schedule&) const = default;
};

Schedule cpu_schedule(const Target& target, const Model& model);
Schedule gpu_schedule(const Target& target, const Model& model);

}  // namespace zellige::paged
