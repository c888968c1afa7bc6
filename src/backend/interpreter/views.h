// Views as plain index maps, one element at a time.
#pragma once

#include <functional>
#include <vector>

#include "ir/ir.h"

namespace zellige::interpreter {

// One op that views an array, with the values that its operands had.
class View {
 public:
  View(const ir::Program& program, const ir::Op& op, std::vector<int64_t> source_shape,
       const std::function<int64_t(ir::Value)>& integer);

  ir::Value source() const { return op_->operands[0]; }
  const std::vector<int64_t>& shape() const { return shape_; }

  // Turns a position in the view into one in its source. False if it is outside the view.
  bool map(std::vector<int64_t>& position) const;

 private:
  const ir::Op* op_;
  std::vector<int64_t> source_shape_, shape_;
  int element_bytes_;
  int64_t start_ = 0;
};

}  // namespace zellige::interpreter
