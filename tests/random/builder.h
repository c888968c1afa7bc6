// Builds IR while keeping track of which values are small integers, whose sums are exact in any order.
#pragma once

#include <functional>
#include <limits>
#include <set>
#include <vector>

#include "ir/ir.h"

namespace zellige::test {

// A value's bound is the largest magnitude it can have, if it is known to be an integer, and otherwise this.
inline constexpr double kWild = std::numeric_limits<double>::infinity();
// Sums below this are exact in float32, with bits to spare for tensor cores, which truncate.
inline constexpr double kExact = 1 << 22;

class Builder {
 public:
  Builder() : open_{&program_.body} { program_.name = "random"; }

  ir::Program finish() { return std::move(program_); }

  ir::Type type(ir::Value value) const { return program_.type(value); }
  ir::Type broadcast_type(std::span<const ir::Value> operands, DType dtype) const;
  double& bound(ir::Value value) { return bounds_[value.id]; }
  // The scalars and tiles in scope, oldest first.
  std::vector<ir::Value> visible() const;
  // Keeps a value whose last bits are not specified from being used again.
  ir::Value hide(ir::Value value) { return *hidden_.insert(value).first; }
  bool is_in_scope(ir::Value value) const;
  bool is_used(ir::Value value) const { return used_[value.id]; }
  // 0 at the top level, and 1 directly in a grid.
  int depth() const { return static_cast<int>(open_.size()) - 1; }

  ir::Value new_value(const ir::Type& type, double bound = kWild);
  ir::Value parameter(const ir::Type& type, double bound = kWild);
  void append(ir::Op op);
  ir::Value emit(ir::OpKind kind, std::vector<ir::Value> operands, const ir::Type& type, double bound = kWild,
                 const ir::Attributes& attributes = {});
  // `body` returns the yields.
  ir::Block block(std::vector<ir::Value> arguments, const std::function<std::vector<ir::Value>()>& body);
  // Lets `make` emit before the grid that is being built.
  ir::Value at_top_level(const std::function<ir::Value()>& make);

  ir::Value constant(DType dtype, ir::Scalar value);
  ir::Value number(DType dtype, int64_t value);
  ir::Value elementwise(ir::OpKind kind, std::vector<ir::Value> operands);
  // `kind` of the value and a number.
  ir::Value with_number(ir::OpKind kind, ir::Value value, int64_t operand);
  ir::Value cast(ir::Value value, DType dtype);
  ir::Value iota(int axis, int size);
  ir::Value broadcast(ir::Value value, const ir::Type& type);
  // The value itself if its bound is within `limit`, and otherwise one from -3 to 3 that depends on it.
  ir::Value tame(ir::Value value, double limit);

 private:
  ir::Program program_;
  std::vector<ir::Block*> open_;
  std::vector<double> bounds_;
  std::vector<bool> used_;
  std::set<ir::Value> hidden_;
};

}  // namespace zellige::test
