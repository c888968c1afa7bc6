// Causal attention for a ragged batch of prefills and decodes, over keys and values kept in pages. See docs/paged.md.
//
// All of a call's arrays are on one device, and may have any strides. On the host, a
// call with faulty tables is refused and writes nothing. On a GPU it waits for nothing: a faulty sequence's rows are
// NaN, and none of its tokens is written. A fault in cu_q_lens or num_seqs is one of every sequence.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "zellige/array.h"

namespace zellige {

inline constexpr int64_t kMaxPageSize = 256;
inline constexpr int64_t kMaxPagedHeadSize = 576;
inline constexpr int kMaxMergedParts = 16;

// In float32, bfloat16, float16 or fp8.
struct PagedCache {
  // [pages, page_size, 2 * Hkv, D], where index 2h holds the keys of head h and 2h + 1 its values.
  PagedCache(const ArrayView& kv_pages) : pages(kv_pages) {}
  // [pages, page_size, Hkv, D] and [pages, page_size, Hkv, Dv], of one dtype. They may share memory.
  PagedCache(const ArrayView& k_pages, const ArrayView& v_pages) : pages(k_pages), value_pages(v_pages) {}

  int64_t heads() const { return value_pages ? pages.shape[2] : pages.shape[2] / 2; }
  int64_t value_size() const { return value_pages.value_or(pages).shape[3]; }

  ArrayView pages;  // the keys, and the values too unless they have their own
  std::optional<ArrayView> value_pages;
};

// The tables of up to N sequences, all int32.
struct PagedBatch {
  ArrayView kv_lens;       // [N]: each sequence's keys, those of its new tokens included
  ArrayView page_indices;  // [N, pages_per_seq]: key j is in page [s, j / page_size], at slot j % page_size
  ArrayView cu_q_lens;     // [N + 1]: the new tokens of sequence s are the rows from entry s up to entry s + 1
  ArrayView num_seqs;      // [1]: how many sequences are live
};

// The true keys and values are those in the cache times these.
struct CacheScales {
  double k = 1, v = 1;
};

struct PagedOptions {
  std::optional<double> scale;            // D ** -0.5 by default
  std::optional<int64_t> sliding_window;  // how many keys a query sees, its own included
  std::optional<double> soft_cap;         // scores become soft_cap * tanh(score / soft_cap)
  std::optional<ArrayView> sinks;         // [Hq]: one more score in each row, whose weight goes to no value
  CacheScales scales;
  bool return_lse = false;
  Stream stream;
};

// Attention over some of the keys, in the caller's memory. `lse` is float32, of out's shape less its last axis.
struct PartView {
  ArrayView out, lse;
};

struct Part {
  Array out, lse;
  operator PartView() const { return {out, lse}; }
};

// q is [T, Hq, D], and the result [T, Hq, Dv]. A sequence's queries are the last of its positions. Rows that no live
// sequence owns give zeros. The bits of a sequence's result depend on nothing else in the batch, nor on the threads.
Part paged_attention(const ArrayView& q, const PagedCache& cache, const PagedBatch& batch,
                     const PagedOptions& options = {});
void paged_attention_into(const ArrayView& out, const std::optional<ArrayView>& lse, const ArrayView& q,
                          const PagedCache& cache, const PagedBatch& batch, const PagedOptions& options = {});

// Writes the new tokens' keys [T, Hkv, D] and values [T, Hkv, Dv], each divided by its scale, into their pages. An fp8
// cache saturates. The batch is the one that paged_attention then takes. Tokens that go to one slot must be equal: the
// host refuses others, and a device stores NaN where they differ.
void append_kv(const ArrayView& k, const ArrayView& v, const PagedCache& cache, const PagedBatch& batch,
               const CacheScales& scales = {}, const Stream& stream = {});

// Reads the tables on the host, waiting for the stream, and throws std::invalid_argument at their first fault. Of q and
// the cache it reads only the shapes.
void validate_pages(const ArrayView& q, const PagedCache& cache, const PagedBatch& batch,
                    const PagedOptions& options = {});

// Attention over all the keys, from its parts over disjoint sets of them. A part whose lse is -inf counts for nothing,
// whatever its `out` holds. The result has the dtype that the parts share, or else float32.
Part merge_attention(const std::vector<PartView>& parts, const Stream& stream = {});
void merge_attention_into(const PartView& result, const std::vector<PartView>& parts, const Stream& stream = {});

// There is a gradient for each part, with its shapes and dtypes.
std::vector<Part> merge_attention_backward(const PartView& cotangent, const std::vector<PartView>& parts,
                                           const Stream& stream = {});
void merge_attention_backward_into(const std::vector<PartView>& gradients, const PartView& cotangent,
                                   const std::vector<PartView>& parts, const Stream& stream = {});

}  // namespace zellige
