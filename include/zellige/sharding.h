// One device's part of an attention call that spans many. Masks, score functions and dropout are given once, by
// position in the whole call, and are moved from there to each part. Sending arrays between devices is the caller's
// job.
//
// A part's `place` is an array of int32 words, which the kernels read at run time, so all parts share one program.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "zellige/attention.h"

namespace zellige {

// As a seed, a place gives dropout the pattern of the whole call. A piece of a sequence needs only the first four.
enum class PlaceWord : uint8_t { SeedHigh, SeedLow, FirstQuery, FirstKey, FirstSample, FirstHead };

// Attention over a sequence that is cut into chunks. A piece is a chunk of queries with a chunk of keys.
class ShardedAttention {
 public:
  // q, k and v are one device's, and only their shapes matter. `chunks` counts those of all devices. The mask is the
  // `&` of `conjuncts`. The arrays of `options` must outlive this and its pieces. Refuses now what any piece would, so
  // that no device is left waiting for one that refused.
  ShardedAttention(const ArrayView& q, const ArrayView& k, const ArrayView& v, int64_t devices, int64_t chunks,
                   const AttentionOptions& options, std::vector<Mask> conjuncts);

  // For each of these chunks of queries, the chunks of keys in which it may see something.
  std::vector<std::vector<bool>> seen(const std::vector<int64_t>& query_chunks) const;

  // The options for one piece. `kv_lens` count from its first key.
  AttentionOptions piece(const Array& place, const std::optional<ArrayView>& kv_lens, bool with_sinks,
                         const Stream& stream) const;

 private:
  struct Data;
  std::shared_ptr<const Data> data_;
};

// For each axis of a dense table, "b" or "h" if that is its index wherever the options' functions read it, and
// otherwise
// "*". It can be cut along the first two kinds.
std::string axes_read(const AttentionOptions& options, const ArrayView& table);

// The options for a shard of the batch and the heads, whose functions still see the whole call's `b` and `h`. They read
// each of `parts` in place of that entry of `tables`. No shard starts after `last_sample` or `last_head`.
AttentionOptions on_shard(AttentionOptions options, const std::vector<Array>& tables, const std::vector<Array>& parts,
                          const Array& place, int64_t last_sample, int64_t last_head);

}  // namespace zellige
