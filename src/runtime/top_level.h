// The host's part of a call: all of a program's top level but its grids.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ir/frame.h"
#include "zellige/kernel.h"

namespace zellige::runtime {

using Allocate = std::function<ArrayView(DType dtype, const std::vector<int64_t>& shape)>;

// Takes checked arguments. Throws std::invalid_argument if a `require` fails or a grid is too large. A view that has
// elements, but is no base and strides, gets its shape and a null pointer.
ir::Frame evaluate_top_level(const ir::Program& program, Arguments arguments, const Allocate& allocate);

// The same, with allocations that must not be read.
ir::Frame evaluate_without_memory(const ir::Program& program, Arguments arguments);

// Integers of the top level that depend only on the first arguments, which it checks.
std::vector<int64_t> evaluate_sizes(const ir::Program& program, Arguments first, std::span<const ir::Value> sizes);

// The arrays of the top level that are no parameters, but are classed in each call as parameters are: the views that
// grids use, and the allocations whose alignment matters.
class DerivedArrays {
 public:
  DerivedArrays() = default;
  explicit DerivedArrays(const ir::Program& program);

  // A letter for each.
  std::string classes(const ir::Program& program, Arguments arguments) const;
  // The program with their classes, and before those its parameters', filled in.
  ir::Program specialize(const ir::Program& program, const std::string& classes) const;

 private:
  struct Derived {
    ir::Value array;
    bool is_view, is_tiled;
  };
  std::vector<Derived> arrays_;
};

}  // namespace zellige::runtime
