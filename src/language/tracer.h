#pragma once

#include <map>
#include <vector>

#include "ir/ir.h"
#include "language/facts.h"
#include "language/planes.h"
#include "zellige/function.h"
#include "zellige/range.h"

namespace zellige::lang {

struct Function::Data {
  ir::Program program;  // takes the parameters, then the captures
  int parameters = 0;
  std::string text;
  std::vector<Argument> captures;
  std::vector<std::shared_ptr<void>> owners;  // of each capture; null for numbers and borrowed tables
  std::vector<bool> reads;
};

// Builds the IR of one kernel or function, and is the only code that sees inside the language's types. While it lives
// it is its thread's current tracer.
class Tracer {
 public:
  enum class Mode : uint8_t { Kernel, Function };
  using FunctionData = Function::Data;

  Tracer(std::string name, Mode mode);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  static Tracer& current();
  static Tracer* current_or_null();
  bool is_function() const { return mode_ == Mode::Function; }
  bool is_in_grid() const { return open_.size() > 1; }

  Kernel finish_kernel();
  Function finish_function(const Expr& result, int parameters);
  static const FunctionData& data_of(const Function& function) { return *function.data_; }
  // `function` declares the same captures as `source`, and takes their values from it.
  static Function with_captures_of(const Function& source, const Function& function);

  // Plain numbers.
  static bool is_number(const Expr& x) { return x.trace_ == 0; }
  static ir::Scalar number_of(const Expr& x);  // an int64, or a double for a float dtype
  Expr constant(ir::Scalar value, DType dtype);
  Expr integer(int64_t value, DType dtype = DType::I64) { return constant(ir::Scalar::from_int(value), dtype); }
  // In a function, makes a plain number a capture; otherwise a constant.
  Expr lift(const Expr& number, DType dtype);

  // Parameters.
  Expr add_scalar(DType dtype);
  Ref add_array(ir::Type type);
  void describe_last_parameter(ir::Parameter parameter);
  // The size that `result` was given for this axis, if the array is one.
  std::optional<Expr> stated_size(const Ref& array, int axis) const;
  Expr capture(const Argument& number, DType dtype);
  Ref capture(const Array& table);
  void require_top_level_of_kernel(std::string_view what) const;

  // Ops.
  ir::Value value_of(const Expr& x);
  ir::Value value_of(const Ref& array) const;
  std::vector<ir::Value> values_of(const std::vector<Expr>& all);
  Expr expr_of(ir::Value value) const;
  Ref ref_of(ir::Value value) const;
  const ir::Program& program() const { return program_; }
  const ir::Block& open_block() const { return *open_.back(); }
  ir::Value new_value(ir::Type type);
  void append(ir::Op op);
  ir::Value emit(ir::OpKind kind, std::vector<ir::Value> operands, ir::Type type,
                 const ir::Attributes& attributes = {});
  // With no promotion. `dtype` matters only to Cast.
  Expr elementwise(ir::OpKind kind, const std::vector<Expr>& operands, DType dtype = DType::F32);
  // The op that gives the value, if it is in an open block. Lasts until the next op.
  const ir::Op* definition(ir::Value value) const;
  // Traces `body` into the block that was open at that depth, ahead of the op that is being traced there.
  size_t depth() const { return open_.size(); }
  void at_depth(size_t depth, const std::function<void()>& body);
  void outside_grids(const std::function<void()>& body) { at_depth(1, body); }
  // Traces `body`, which returns the yields, into a new block.
  ir::Block block(std::vector<ir::Value> arguments, const std::function<std::vector<ir::Value>()>& body);

  // A tile of three or four axes is no value of the IR. It has a token, which no op defines, for the facts about it.
  Expr add_recipe(DType dtype, const Sides& sides, const std::vector<Expr>& operands, Recipe recipe);
  Recipe& recipe_of(const Expr& tile) { return recipes_.at(token_of(tile)); }
  ir::Value token_of(const Expr& x);  // of any other Expr, its value
  struct LateRead {
    ir::Value array, direct, copied;
  };
  std::vector<LateRead> late_reads;

  Facts& facts() { return facts_; }
  std::optional<int64_t> known(const Expr& integer);

  // Padding; extents.h has the rules.
  Extent extent(const Expr& x, int axis) const;
  Expr with_extent(Expr x, int axis, const Extent& extent);
  static bool has_padding(const Expr& x, int axis) { return x.extents_[axis].first >= 0 || x.extents_[axis].end >= 0; }
  static bool adds_no_extent(const Expr& x, const Expr& to, int axis) {
    return x.extents_[axis] == Expr::Ids{} || x.extents_[axis] == to.extents_[axis + to.rank_ - x.rank_];
  }
  static bool is_zero_padded(const Expr& x) { return x.zero_padded_; }
  static Expr with_zero_padding(Expr x, bool is_zero = true);
  static Expr without_extents(Expr x);

  // What each Extent::axis stands for.
  struct LoopAxis {
    Expr length;
    int line;
    Extent extent;  // of the step's range
  };
  std::vector<LoopAxis> loop_axes;

  // The live Vars, oldest first.
  std::vector<Var*> vars;
  // Of the source that is being traced, for the ops to come.
  int line = 0;

 private:
  ir::Value add_parameter(ir::Type type);
  std::optional<Expr> fold(ir::OpKind kind, const std::vector<ir::Value>& operands, DType dtype);
  void require_own(uint64_t trace) const;

  Mode mode_;
  uint64_t id_;
  Tracer* outer_;
  ir::Program program_;
  std::vector<ir::Block*> open_;
  std::map<std::pair<DType, int64_t>, ir::Value> constants_;
  Facts facts_;
  std::map<ir::Value, Recipe> recipes_;
  std::vector<Argument> captures_;
  std::vector<std::shared_ptr<void>> owners_;
};

void substitute(ir::Block& block, const std::map<ir::Value, ir::Value>& replacements);

// A constant, because a plain number in a scalar function would become an argument.
inline Expr single(double number) { return constant(number, DType::F32); }

}  // namespace zellige::lang
