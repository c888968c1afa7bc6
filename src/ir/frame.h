#pragma once

#include <vector>

#include "ir/ir.h"
#include "zellige/array.h"

namespace zellige::ir {

// The top-level values of a program in one call: its arguments, size arithmetic and allocations.
class Frame {
 public:
  explicit Frame(const Program& program) : scalars_(program.types.size()) {
    arrays_.reserve(program.body.arguments.size());
  }

  Scalar scalar(Value value) const { return scalars_[value.id]; }
  const ArrayView& array(Value value) const { return arrays_[scalars_[value.id].as_int()]; }

  void set(Value value, Scalar scalar) { scalars_[value.id] = scalar; }
  void set(Value value, const ArrayView& array) {
    scalars_[value.id] = Scalar::from_int(static_cast<int64_t>(arrays_.size()));
    arrays_.push_back(array);
  }

 private:
  std::vector<Scalar> scalars_;  // for an array, its place in arrays_
  std::vector<ArrayView> arrays_;
};

}  // namespace zellige::ir
