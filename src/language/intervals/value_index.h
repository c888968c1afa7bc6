// Where each value occurs along a table's lines, for tables whose entries come in no order.
//
// It is a hash table for each line, of the positions at which a run of equal entries starts. For the ids
// 7 7 7 2 2 9 7 7, the bucket of 7 holds 0 and 6. Values that share a bucket seem to occur in each other's places too,
// which costs only time. In a table of lists, a position has a whole list of entries, and runs go slot by slot.
#pragma once

#include <vector>

#include "language/intervals/tables.h"

namespace zellige::lang::intervals {

class ValueIndex {
 public:
  // Declares the kernel's next parameters, which take what `compute` gives. A table of lists has one axis more than
  // `lines` counts.
  explicit ValueIndex(const Lines& lines);
  static std::vector<Array> compute(const ArrayView& table, int axis, bool has_lists, Device device,
                                    const Stream& stream);

  // Calls its argument with each of some values.
  using Values = std::function<void(const std::function<void(const Expr&)>&)>;
  // None of the values occurs from the start of the interval along the lines up to this position. It gives that start
  // if there would be too much to read, or unless it `is_needed`.
  Expr first_occurrence(const std::vector<Interval>& indices, const Values& values, const Expr& is_needed) const;

 private:
  Lines lines_;
  Ref buckets_;  // [line][bucket][2]: where its starts begin and end
  Ref starts_;   // [line][any]
};

}  // namespace zellige::lang::intervals
