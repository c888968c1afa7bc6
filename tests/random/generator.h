// Random programs over the whole IR, with their arguments. The IR allows each only one result, so every back end must
// match the interpreter exactly: whatever may be reassociated or fused works on small integers, and the indices of a
// grid share no memory but through atomic adds.
//
// A program grows backwards from its stores. `value` supplies a given type, by reusing what is in scope or by a random
// op whose operands it supplies in turn, until the grid's fuel runs out.
#pragma once

#include <algorithm>
#include <optional>
#include <variant>
#include <vector>

#include "builder.h"
#include "dice.h"
#include "host_array.h"

namespace zellige::test {

using Inputs = std::vector<std::variant<HostArray, int64_t, double>>;

struct RandomProgram {
  ir::Program program;
  Inputs inputs;
};

class Generator : Builder {
 public:
  // Odd seeds favour what tensor cores and TMA take, and even ones awkward shapes and every dtype. With `tf32`, most
  // products are of float32, and all their operands are exact in tf32.
  static RandomProgram generate(uint64_t seed, bool tf32 = false);

 private:
  using Type = ir::Type;
  using Value = ir::Value;
  using Values = std::vector<ir::Value>;

  static constexpr int kMaxSteps = 4;
  static constexpr int kMaxDepth = 3;  // a grid, and two levels of loops or branches

  // How the current grid may use an array.
  enum class Role : uint8_t {
    Read,
    Owned,  // each index has its own slice along `slot_axis`
    Added,  // atomic adds only
  };
  struct ArrayInfo {
    Value value;
    std::vector<int64_t> shape;
    Role role = Role::Read;
    int row_axis = ir::kNoAxis, col_axis = ir::kNoAxis, slot_axis = ir::kNoAxis;
    bool takes_adds = false;  // so it must go on holding small integers

    bool ends_with_side() const { return !shape.empty() && std::max(row_axis, col_axis) == std::ssize(shape) - 1; }
  };

  explicit Generator(uint64_t seed) : dice_(seed), tensor_(seed % 2) {}

  // generator.cpp: control flow.
  void grid();
  void statements(int count);
  Values loop(const Values& initial, const Values& carried, const std::function<Values()>& body);
  Values branch(const std::function<Values()>& arm);
  Value carry_through_loop(const Type& type);
  Value choose_by_branch(const Type& type);
  Value accumulate(Value sum, double& growth);
  Value accumulation(const Type& type);

  // values.cpp: arithmetic.
  int side();
  DType any_dtype();
  DType arithmetic_dtype();
  Type any_type();
  Type narrower(const Type& type);
  Value value(const Type& type);
  std::optional<Value> reuse(const Type& type);
  Value leaf(const Type& type);
  Value scalar_parameter(DType dtype);
  Value arithmetic(const Type& type);
  Value approximation(const Type& type);
  Value unpack_bits(const Type& type);
  Value fill_padding(Value tile, int axis);
  Value reduce(const Type& type);
  Value dot_operand(DType dtype, int rows, int cols, double limit, bool& transposed);
  Value dot(const Type& type, Value sum, double& growth);

  // accesses.cpp: memory.
  ArrayInfo array_for(const Type& tile, Role role, bool adds);
  ArrayInfo new_array(const Type& tile, Role role, bool adds);
  Value index_scalar();
  Value origin(int64_t size, int extent);
  Value valid_extent(const ArrayInfo& array, int axis, Value origin, int extent);
  ir::Op tile_access(ir::OpKind kind, const ArrayInfo& array, const Type& tile);
  Value shifted_range(Value start, int side, int length);
  Values any_indices(const ArrayInfo& array, const Type& type);
  Value load(const Type& type);
  Value gather(const Type& type);
  void write(Value value);
  void scatter(const ArrayInfo& array, Value value, bool adds);
  void fill_scratch();

  // pages.cpp.
  Value load_pages(const Type& type);

  // rearrangements.cpp.
  Value rearrangement(const Type& type);
  Value reshape(const Type& type);
  Value shuffle(const Type& type);
  Value interleaving(const Type& type, int axis);
  Value interleaved_terms(const Type& type, int axis);
  Value shuffle_of(Value indices, Type part, const std::vector<int>& lengths, int axis);
  Value scan(const Type& type);
  void fill_block_scratch(const Type& tile);
  void observe(Value value);

  // views.cpp.
  ArrayInfo through_views(ArrayInfo array);
  Values by_steps(ir::Op access, const ArrayInfo& array, const Type& tile);
  Value view_start(int64_t first, int64_t choices);
  void add_view(ArrayInfo& array, ir::OpKind kind, Values operands, const ir::Attributes& attributes,
                const std::vector<int64_t>& sizes);

  Dice dice_;
  bool tensor_;
  Inputs inputs_;
  std::vector<int> sides_;
  DType half_ = DType::BF16;  // of most products
  std::vector<ArrayInfo> arrays_;

  int count_ = 0;    // of the current grid
  Values counters_;  // its index, and the counters of the open loops
  int fuel_ = 0;
};

}  // namespace zellige::test
