// What the back end needs to know about one grid, whatever the target.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "backend/cuda/layout.h"
#include "ir/ir.h"

namespace zellige::cuda {

struct Use {
  const ir::Op* op = nullptr;        // for a yield, the `for` or `if` that takes it
  const ir::Block* block = nullptr;  // where the use happens
  int index = 0;                     // among the operands, or the yields
  bool yield = false;
};

using OpSet = std::unordered_set<const ir::Op*>;

// Some ops, with all that they depend on: operands, carried values, and the loops and branches around them.
struct Slice {
  std::vector<bool> values;
  OpSet ops;

  bool has(ir::Value value) const { return values[value.id]; }
  bool has(const ir::Op& op) const { return ops.contains(&op); }
};

// The axis of an operand, as it is stored, that the dot contracts.
inline int contracted_axis(const ir::Op& dot, int operand) {
  return operand == 0 ? (dot.attributes.transpose_a ? 0 : 1) : (dot.attributes.transpose_b ? 1 : 0);
}

class Facts {
 public:
  // Values are numbered as in `printed`, which has the same ones in any order.
  Facts(const ir::Program& program, const ir::Op& grid, const ir::Program* printed = nullptr);

  const ir::Program& program() const { return program_; }
  const ir::Op& grid() const { return grid_; }
  const ir::Type& type(ir::Value value) const { return program_.type(value); }
  Extents extents(ir::Value value) const { return {type(value).rows(), type(value).cols()}; }
  // What an op's elements range over: its result, what it reduces or what it writes.
  Extents domain(const ir::Op& op) const;
  int depth(const ir::Op& dot) const { return extents(dot.operands[0])[contracted_axis(dot, 0)]; }

  // The ops that the grid's writes depend on, in program order. Uses and accesses count only these.
  const std::vector<const ir::Op*>& ops() const { return ops_; }
  bool has(ir::OpKind kind) const;
  const Slice& live() const { return live_; }
  const std::vector<Use>& uses(ir::Value value) const { return uses_[value.id]; }
  const std::vector<const ir::Op*>& accesses(ir::Value array) const { return accesses_.at(array); }
  bool is_scratch(ir::Value array) const;
  bool is_written(ir::Value array) const;  // scratch always counts as written
  // Whether it writes memory or gathers from memory that the grid writes, and so cannot run ahead of its place.
  bool keeps_memory_order(const ir::Op& op) const;

  const ir::Op* definition(ir::Value value) const { return definitions_[value.id]; }
  const ir::Block* block_of(ir::Value value) const { return blocks_[value.id]; }  // null outside the grid
  const ir::Op& parent(const ir::Op& op) const { return *parents_.at(&op); }
  bool in_loop(const ir::Op& op) const;
  std::optional<int64_t> constant(ir::Value integer) const;
  bool is_multiple(ir::Value integer, int power_of_two) const;

  // The value's number in the printed IR.
  int number(ir::Value value) const { return numbers_[value.id]; }
  // Such as "%7 = load bfloat16[64x64] of %0".
  std::string describe(const ir::Op& op) const;

  // The operands of `given` ops are someone else's business. Some values may be `wanted` as well.
  Slice slice(const OpSet& roots, const OpSet& given = {}, std::vector<ir::Value> wanted = {}) const;

 private:
  void number_values(const ir::Block& block);
  void index_block(const ir::Op& owner, const ir::Block& block);
  void record_uses(const ir::Op& owner, const ir::Block& block);
  void count_zero_bits(const ir::Op& op);

  const ir::Program& program_;
  const ir::Op& grid_;
  std::vector<const ir::Op*> definitions_;
  std::vector<const ir::Block*> blocks_;
  std::unordered_map<const ir::Block*, const ir::Op*> owners_;
  std::unordered_map<const ir::Op*, const ir::Op*> parents_;
  std::vector<int> numbers_;
  int next_number_ = 0;
  std::vector<int> zero_bits_;
  Slice live_;
  std::vector<const ir::Op*> ops_;
  std::vector<std::vector<Use>> uses_;
  std::map<ir::Value, std::vector<const ir::Op*>> accesses_;
};

}  // namespace zellige::cuda
