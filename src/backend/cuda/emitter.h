// What the lowering of every op shares: the names of values and parameters, and the statement being written.
#pragma once

#include <map>
#include <string>

#include "backend/cuda/facts.h"
#include "backend/cuda/low.h"
#include "backend/cuda/placement.h"
#include "support/check.h"

namespace zellige::cuda {

// A thread holds at most this many elements of a tile. What does not fit in registers is in local memory.
inline constexpr int kMaxElementsPerThread = 1024;

// A tile's variable, and how to read it.
struct Registers {
  int variable = low::kNone;
  std::string name;
  DType dtype = DType::F32;
  bool packed = false;  // pairs of 16-bit floats in u32, as wgmma takes them
};

class Emitter {
 public:
  Emitter(const Facts& facts, const Placement& placement, const Budget& budget, low::Kernel& kernel)
      : facts(facts), placement(placement), budget(budget), kernel(kernel) {}

  const Facts& facts;
  const Placement& placement;
  const Budget& budget;
  low::Kernel& kernel;

  // Statements. Lines and effects gather in the open one until it is finished.
  void begin_role(low::Role& role);
  low::Block* switch_to(low::Block* block);
  template <class... Parts>
  void line(const Parts&... parts) {
    open_.code.push_back(concat(parts...));
  }
  low::Effects& effects() { return open_.effects; }
  low::Statement& finish(std::string summary = "", low::Statement::Kind kind = low::Statement::Kind::Compute);
  void add(low::Statement::Kind kind, int buffer = low::kNone);

  // Names.
  std::string name(ir::Value value) const { return concat("v", facts.number(value)); }
  std::string fresh_name(std::string_view stem) { return concat(stem, fresh_names_++); }
  std::string scalar(ir::Value value);
  // Gives a name to C++ that depends on the thread alone.
  std::string thread_constant(std::string_view stem, const std::string& expression);

  // Arrays.
  std::string pointer(ir::Value array);
  std::string size(ir::Value array, int axis);
  // That an index lies within an axis; empty if it always does.
  std::string inside(ir::Value array, int axis, ir::Value index, const std::string& element);
  // `index` steps along an axis, in elements.
  std::string steps(ir::Value array, int axis, const std::string& index);
  std::string tensor_map(ir::Value array, const TensorMapLayout& layout);
  std::string parameter(const Parameter& parameter, std::string_view type, const std::string& name);
  // The element at `address` if `live` holds, and otherwise zero.
  std::string read(ir::Value array, const std::string& address, const std::string& live);
  // Writes or adds, as `op` does, if `live` holds.
  std::string write(const ir::Op& op, const std::string& address, const std::string& element, const std::string& live);

  // Tiles.
  RegisterLayout layout(ir::Value tile) const { return {placement.home(tile).distribution, facts.extents(tile)}; }
  RegisterLayout layout(const ir::Op& op) const { return {placement.distributions.at(&op), facts.domain(op)}; }
  Registers declare(const std::string& name, DType dtype, const RegisterLayout& layout);
  const Registers& declare(ir::Value tile);
  void bind(ir::Value tile, const Registers& registers) { registers_[tile] = registers; }
  const Registers& registers(ir::Value tile) const { return registers_.at(tile); }

  int new_buffer(const std::string& name, const SharedLayout& layout);
  int new_buffer(ir::Value value, const SharedLayout& layout);
  int new_buffer(ir::Value tile) { return new_buffer(tile, *placement.home(tile).shared); }
  int buffer(ir::Value tile) const { return buffers_.at(tile); }
  std::string address(int buffer, const std::string& row, const std::string& col) const;
  std::string read_buffer(int buffer, const std::string& row, const std::string& col);

 private:
  low::Role* role_ = nullptr;
  low::Block* block_ = nullptr;
  low::Statement open_;
  int fresh_names_ = 0;
  std::map<std::string, std::string> thread_constants_;
  std::set<std::string> parameters_;
  std::map<ir::Value, Registers> registers_;
  std::map<ir::Value, int> buffers_;
};

std::string literal(ir::Scalar value, DType dtype);

// Joins the parts that are not empty.
std::string join(const std::vector<std::string>& parts, std::string_view separator);

// Whether loops over a layout's elements are unrolled, which keeps its arrays in registers.
bool is_unrolled(const RegisterLayout& layout);

}  // namespace zellige::cuda
