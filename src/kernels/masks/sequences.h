// Packed sequences, cut into blocks that each lie within one of them. The planner, the search for stray reads and
// attention then take each block as they would one of a sample with its sequence's lengths. For lengths of 130 and 20,
// in arrays of 160 tokens and with blocks of 64 queries:
//
//   sequence  first  count   queries     keys
//   0         0      3       0, 130      0, 130      three entries alike, one for each block
//   1         3      1       130, 20     130, 20
//   2         4      1       150, 10     0, 0        tokens of no sequence, which see nothing and so get zeros
//
// Where the host cannot read the lengths, the table has room for any, and its last entries have no tokens.
#pragma once

#include <optional>
#include <vector>

#include "masks/mask_data.h"
#include "masks/visits.h"
#include "zellige/signature.h"

namespace zellige::masking {

// That table, inside a kernel. Constructing it declares the kernel's next parameter.
class SequenceBlocks {
 public:
  struct Tokens {
    lang::Expr origin, length;

    lang::Ref of(const lang::Ref& array, int axis = 2) const { return array.slice(axis, origin, length); }
  };
  struct Entry {
    lang::Expr sequence;
    lang::Expr first, count;  // of its sequence's entries
    Tokens queries, keys;
  };

  explicit SequenceBlocks(const std::string& name);
  static std::optional<SequenceBlocks> declare_if(bool is_packed, const std::string& name) {
    return is_packed ? std::optional(SequenceBlocks(name)) : std::nullopt;
  }

  lang::Expr size() const { return table_.size(0); }
  Entry operator[](const lang::Expr& number) const;
  // Of any entry. It reads them all, inside a grid.
  lang::Expr most_keys() const;

 private:
  lang::Ref table_;
};

class Sequences {
 public:
  // One side's tokens. The arrays are integers on one device.
  struct Bounds {
    ArrayView cumulative;           // [B + 1]
    std::optional<ArrayView> used;  // [B]: how many of each sequence's first tokens count
    int64_t total = 0;

    // These read the host's arrays.
    int64_t origin(int64_t sequence) const { return integer_at(cumulative, {sequence}); }
    int64_t length(int64_t sequence) const;
  };

  // On the host, the bounds must have been checked. On a device, all from the first faulty sequence on is left out.
  Sequences(const Bounds& queries, const Bounds& keys, const Stream& stream);

  int64_t count() const { return queries.cumulative.shape[0] - 1; }
  bool is_on_host() const { return queries.cumulative.device.is_cpu(); }
  // No sequence is longer. On a device those are the totals.
  Extents extents(int64_t heads) const { return {count(), heads, longest_queries_, longest_keys_}; }

  // The table for blocks of that shape's outer side.
  Array blocks(BlockShape shape) const;
  // After a call of `blocks`, fills with NaN what that left out. Each array has three axes, and the first two lists
  // have their tokens along the first.
  void spoil(const std::vector<ArrayView>& by_query, const std::vector<ArrayView>& by_key,
             const std::vector<ArrayView>& sums) const;

  const Bounds queries, keys;
  std::optional<ArrayView> offsets;  // q_offset, [B], if a device should check it too

 private:
  int64_t count_blocks(const Bounds& side, int size) const;

  const Stream& stream_;
  int64_t longest_queries_, longest_keys_;
  Array faults_;
};

}  // namespace zellige::masking
