// Bounds on what a table holds within intervals of its indices, as code in a kernel.
#pragma once

#include <vector>

#include "language/intervals/rules.h"
#include "language/lists.h"

namespace zellige::lang::intervals {

// A table as lines along one of its first `rank` axes. A line is one choice of the others among those.
struct Lines {
  Expr count() const;
  Expr length() const { return table.size(axis); }
  Expr number_of(const std::vector<Interval>& indices) const;
  std::vector<Expr> place_of(const Expr& line, const Expr& position) const;
  Expr are_inside(const std::vector<Interval>& indices) const;

  Ref table;
  int axis, rank;
};

// The minimum and maximum of each stretch of 32 entries along a table's lines. Each further level has those of 32
// stretches of the level below.
class Extremes {
 public:
  // Of one level, in scratch. It adds the grid that fills it.
  static Extremes computed(const Ref& table, int axis);
  // Of several levels. It declares a kernel parameter, which takes what `compute` gives.
  static Extremes declared(const Ref& table, int axis);
  static Array compute(const ArrayView& table, int axis, Device device, const Stream& stream);

  // It reads nothing, and its result means nothing, unless it `is_needed`.
  Interval over(const std::vector<Interval>& indices, const Expr& is_needed) const;

 private:
  Extremes(const Ref& table, int axis, int levels, const Ref& extremes)
      : lines_{table, axis, table.rank()}, levels_(levels), extremes_(extremes) {}
  static void trace_filling(DType dtype, int rank, int axis);
  void fill(const Schedule& schedule) const;

  Lines lines_;
  int levels_;
  Ref extremes_;  // [line][the stretches of each level in turn][2]
};

// Reads every entry, if there are few. Only the `varying` indices may have several values.
struct Scanned {
  Expr is_done;
  Interval bounds;
};
Scanned scan_box(const Ref& table, const std::vector<Interval>& indices, const std::vector<bool>& varying);

// Bounds on `is_listed`, from the lists themselves, if there are few of them.
struct ListBounds {
  Interval bounds;
  Expr next_block;  // the least that they hold past the positions' blocks, if the bounds are false
};
// `query` has the low ends of the intervals, and `indices` and `last_position` the rest.
ListBounds scan_lists(const Ref& table, const ListQuery& query, const std::vector<Interval>& indices,
                      const std::vector<bool>& varying, const Expr& last_position, const Expr& is_needed);

}  // namespace zellige::lang::intervals
