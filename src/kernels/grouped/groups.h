// Where each group's rows lie. The sizes may hold anything, so a first kernel turns them into bounds that can be
// trusted.
#pragma once

#include <optional>
#include <vector>

#include "linear/checks.h"
#include "linear/site.h"

namespace zellige::grouped {

class Groups {
 public:
  // Of `rows` rows. On the host it refuses faulty sizes.
  Groups(const linear::Site& site, const linear::Checks& checks, const ArrayView& sizes, int64_t rows);

  // Whether a group may have from `least` to `most` rows.
  bool may_have(int64_t least, int64_t most) const;
  // Fills the rows of `out` that belong to no group with zeros, or all of them with NaN if the sizes are faulty.
  void fill_unowned_rows(const ArrayView& out) const;

  const linear::Site& site;
  const int64_t count, rows;
  const Array bounds;  // the argument of a kernel's Bounds

 private:
  std::optional<std::vector<int64_t>> known_sizes_;
};

// Constructing one declares a kernel's parameter "bounds".
class Bounds {
 public:
  Bounds();

  lang::Expr count() const { return array_.size(0) - 2; }
  lang::Expr is_faulty() const { return array_.at({count() + 1}) != 0; }
  // Unless it is faulty. Group `count()` starts where the last one ends.
  lang::Expr start(const lang::Expr& group) const { return array_.at({group}); }
  // 0 if it is faulty.
  lang::Expr size(const lang::Expr& group) const { return where(is_faulty(), 0, start(group + 1) - start(group)); }

 private:
  lang::Ref array_;
};

}  // namespace zellige::grouped
