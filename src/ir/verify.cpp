#include "ir/verify.h"

#include <algorithm>

#include "ir/evaluate.h"
#include "ir/shuffles.h"
#include "ir/text.h"
#include "ir/views.h"
#include "support/check.h"
#include "zellige/array.h"

namespace zellige::ir {
namespace {

using enum OpKind;

bool is_index(DType dtype) { return dtype == DType::I32 || dtype == DType::I64; }

std::string print_types(const Program& program, std::span<const Value> values) {
  std::string text;
  for (const Value value : values) text += (text.empty() ? "" : ", ") + print(program.type(value));
  return text;
}

DType with_same_bits(DType dtype) {
  using enum DType;
  return dtype == I32 ? F32 : dtype == F32 ? I32 : dtype == I64 ? F64 : I64;
}

size_t arity(OpKind kind) {
  if (kind <= Erf) return 1;
  return kind >= Fma ? 3 : 2;
}

bool accepts(OpKind kind, DType dtype) {
  if (!is_arithmetic(dtype)) return false;
  if (kind >= Exp2 && kind <= Erf) return dtype == DType::F32;
  if (kind == Floor || kind == Sqrt || kind == Div || kind == Fma) return is_float(dtype);
  if ((kind >= FloorDiv && kind <= Rem) || kind == Shl || kind == Shr) return is_integer(dtype);
  if (kind == Not || (kind >= And && kind <= Xor)) return !is_float(dtype);
  return kind == Eq || kind == Ne || kind == Select || dtype != DType::Bool;
}

void verify_type(const Type& type) {
  if (type.is_array()) {
    if (type.rank() > kMaxRank) fail<CompileError>("an array may have at most ", kMaxRank, " axes, not ", type.rank());
    for (const int64_t size : type.shape)
      if (size < kDynamic || size > kMaxAxisSize) fail<CompileError>("an array cannot have the size ", size);
    if (type.unit_axis < kNoAxis || type.unit_axis >= type.rank() || (type.aligned && type.unit_axis == kNoAxis))
      fail<CompileError>("bad unit axis in ", print(type));
  } else if (type.is_tile()) {
    const auto fits = [](int64_t size) { return size >= 1 && size <= kMaxTileElements; };
    if (type.rank() != 2 || !fits(type.shape[0]) || !fits(type.shape[1]) || !fits(type.shape[0] * type.shape[1]))
      fail<CompileError>("a tile has two sides and 1 to ", kMaxTileElements, " elements, unlike ", print(type));
  }
}

class OpVerifier {
 public:
  OpVerifier(const Program& program, const Op& op) : program_(program), op_(op) {}

  void run() {
    for (const Value result : op_.results) verify_type(type(result));
    require(op_.blocks.size() == (op_.kind == If ? 2 : op_.kind == For || op_.kind == Grid), "has the wrong blocks");
    if (op_.kind != For && op_.kind != If)
      require(op_.results.size() == !(has_effect(op_.kind) || op_.kind == Grid) ||
                  (op_.kind == ScatterAdd && op_.results.size() == 1),
              "has the wrong number of results");
    check_kind();
    require(used_ == op_.attributes, "has an attribute that it does not take");
  }

 private:
  const Type& type(Value value) const { return program_.type(value); }
  const Type& operand(size_t index) const { return type(op_.operands[index]); }
  const Type& result() const { return type(op_.result()); }

  void require(bool holds, std::string_view fault) const {
    if (!holds) fail<CompileError>(name_of(op_.kind), " of (", print_types(program_, op_.operands), ") ", fault);
  }
  void require_operands(size_t count) const { require(op_.operands.size() == count, "has the wrong operand count"); }
  void require_result(const Type& expected) const {
    if (result() != expected) require(false, concat("gives ", print(expected), ", not ", print(result())));
  }
  void require_indices(std::span<const Value> values) const {
    for (const Value value : values)
      require(type(value).is_scalar() && is_index(type(value).dtype), "needs int32 or int64 scalars as indices");
  }
  void require_types(std::span<const Value> values, std::string_view what) const {
    if (!std::ranges::equal(values, op_.results, [&](Value a, Value b) { return type(a) == type(b); }))
      require(false, concat("gives (", print_types(program_, op_.results), "), but its ", what, " are (",
                            print_types(program_, values), ")"));
  }
  int tile_axis() {
    used_.axis = op_.attributes.axis;
    require(used_.axis == 0 || used_.axis == 1, "needs axis 0 or 1");
    return used_.axis;
  }
  const Type& accessed_array(size_t other_operands) const {
    require(!op_.operands.empty() && operand(0).is_array(), "needs an array first");
    require(op_.operands.size() == 1 + operand(0).rank() + other_operands, "needs one index for each axis");
    require(operand(0).writable || !writes_memory(op_.kind), "writes to an array that is only an input");
    const DType dtype = operand(0).dtype;
    if (op_.kind == AtomicAdd) require(dtype == DType::F32 || dtype == DType::I32, "needs float32 or int32");
    if (op_.kind == ScatterAdd) require(dtype == DType::F32 || is_index(dtype), "needs float32, int32 or int64");
    return operand(0);
  }

  void check_kind() {
    if (op_.kind == Cast) {
      require_operands(1);
      return require_result(broadcast_type(program_, op_.operands, result().dtype));
    }
    if (is_elementwise(op_.kind)) return require_result(elementwise_type(program_, op_.kind, op_.operands));
    if (is_view(op_.kind)) {
      verify_view(program_, op_);
      used_ = op_.attributes;
      return require_indices(std::span(op_.operands).subspan(1));
    }
    switch (op_.kind) {
      case Constant:
        return check_constant();
      case Size:
        require_operands(1);
        used_.axis = op_.attributes.axis;
        require(operand(0).is_array() && used_.axis >= 0 && used_.axis < operand(0).rank(), "needs an array's axis");
        return require_result(Type::scalar(DType::I32));
      case Iota:
        require_operands(0);
        return require_result(tile_axis() == 0 ? Type::tile(DType::I32, result().rows(), 1)
                                               : Type::tile(DType::I32, 1, result().cols()));
      case Broadcast: {
        require_operands(1);
        require(result().is_tile(), "must give a tile");
        const Value both[] = {op_.operands[0], op_.result()};
        return require_result(broadcast_type(program_, both, operand(0).dtype));
      }
      case Transpose:
        require_operands(1);
        require(operand(0).is_tile(), "needs a tile");
        return require_result(Type::tile(operand(0).dtype, operand(0).cols(), operand(0).rows()));
      case Reshape:
        require_operands(1);
        require(operand(0).is_tile() && operand(0).rows() * operand(0).cols() == result().rows() * result().cols(),
                concat("cannot give the ", result().rows() * result().cols(), " elements of ", print(result())));
        return require_result(Type::tile(operand(0).dtype, result().rows(), result().cols()));
      case Extract:
        require_operands(1);
        require(operand(0) == Type::tile(operand(0).dtype, 1, 1), "needs a tile of one element");
        return require_result(Type::scalar(operand(0).dtype));
      case Scan:
        require_operands(1);
        require(operand(0).is_tile() && accepts(Add, operand(0).dtype), "needs a tile of a dtype that it can add");
        tile_axis();
        return require_result(operand(0));
      case Observe:
        require_operands(3);
        require(!operand(0).is_array(), "needs a scalar or a tile");
        return check_text_and_integers();
      case Require:
        require(!op_.operands.empty() && operand(0) == Type::scalar(DType::Bool), "needs a bool scalar");
        return check_text_and_integers();
      case Scratch:
        require_operands(0);
        return require_result(scratch_type(result().dtype, result().shape));
      case UnpackBits:
        return check_unpack_bits();
      case Shuffle:
        return require_result(shuffle_type(program_, op_.operands, tile_axis()));
      case Reduce:
        return check_reduce();
      case Dot:
        return check_dot();
      case Load:
      case Store:
      case AtomicAdd:
        return check_tile_access();
      case LoadPages:
        return check_paged_access();
      case Gather:
      case Scatter:
      case ScatterAdd:
        return check_element_access();
      case Listed:
        require(is_integer(accessed_array(2).dtype) && operand(0).rank() > 0, "needs lists of integers");
        for (const Value value : std::span(op_.operands).subspan(1))
          require(type(value) == Type::scalar(DType::I64), "needs int64 scalars");
        return require_result(Type::scalar(DType::Bool));
      case For:
        return check_for();
      case If:
        return check_if();
      case Alloc:
        require_indices(op_.operands);
        return check_alloc();
      default:
        return check_grid();
    }
  }

  void check_constant() {
    require_operands(0);
    const DType dtype = result().dtype;
    require(result().is_scalar() && is_arithmetic(dtype), "must be a scalar of an arithmetic dtype");
    used_.value = op_.attributes.value;
    require(convert(used_.value, dtype, dtype) == used_.value, "has a value that its dtype cannot hold");
  }

  void check_alloc() const {
    Type expected = allocation_type(result().dtype, static_cast<int>(op_.operands.size()));
    expected.aligned = result().aligned;
    require_result(expected);
  }

  void check_text_and_integers() {
    require_indices(std::span(op_.operands).subspan(1));
    used_.text = op_.attributes.text;
    if (used_.text.size() > kMaxTextLength) require(false, concat("takes at most ", kMaxTextLength, " bytes of text"));
  }

  void check_unpack_bits() {
    const int axis = tile_axis();
    require(result().is_tile() && result().dtype == DType::Bool, "must give a bool tile");
    require(op_.operands.size() == (result().extent(axis) + 31) / 32, "needs one word for each 32 bits");
    const Type word = Type::tile(DType::I32, axis == 1 ? result().rows() : 1, axis == 1 ? 1 : result().cols());
    for (const Value value : op_.operands) require(type(value) == word, concat("needs words of ", print(word)));
  }

  void check_reduce() {
    require_operands(1);
    Type reduced = operand(0);
    used_.reduction = op_.attributes.reduction;
    require(reduced.is_tile() && accepts(used_.reduction == Reduction::NanMax ? Div : Add, reduced.dtype),
            "needs a tile of a dtype that it can reduce");
    reduced.shape[tile_axis()] = 1;
    require_result(reduced);
  }

  void check_dot() {
    require(op_.operands.size() == 2 || op_.operands.size() == 3, "has the wrong operand count");
    const Type &a = operand(0), &b = operand(1);
    for (const Type* side : {&a, &b})
      require(side->is_tile() && feeds_dot(side->dtype), "needs tiles of float32, bfloat16 or float16");
    used_.transpose_a = op_.attributes.transpose_a;
    used_.transpose_b = op_.attributes.transpose_b;
    require(a.extent(!used_.transpose_a) == b.extent(used_.transpose_b), "contracts axes of different sizes");
    require_result(Type::tile(DType::F32, a.extent(used_.transpose_a), b.extent(!used_.transpose_b)));
    require(op_.operands.size() == 2 || operand(2) == result(), "needs an accumulator of the result's type");
  }

  void check_tile_access() {
    const Type& array = accessed_array(op_.kind == Load ? 2 : 3);
    require_indices(std::span(op_.operands).subspan(1, array.rank() + 2));
    check_sides(array, type(TileAccess(op_).tile));
  }

  void check_paged_access() {
    const int pages = used_.axis = op_.attributes.axis;
    used_.span = op_.attributes.span;
    require(used_.span >= 0 && used_.span < kMaxRank, "needs the count of the table's indices");
    const Type& array = accessed_array(2 + used_.span);
    require(pages >= 0 && pages < array.rank() - 1 && array.shape[pages + 1] >= 1,
            "needs an axis of pages, and then one of slots whose size is pinned");
    check_sides(array, result());
    require((used_.row_axis == pages + 1 || used_.col_axis == pages + 1) && used_.row_axis != pages &&
                used_.col_axis != pages,
            "needs one side of the tile along the slots, and none along the pages");
    const PagedAccess access(op_);
    const Type& table = type(access.table);
    require(table.is_array() && is_index(table.dtype) && table.rank() == used_.span + 1,
            "needs a table of int32 or int64, and an index for each of its axes but the last");
    require_indices(std::span(op_.operands).subspan(1, array.rank() + 1));
    require_indices(access.table_indices);
  }

  void check_sides(const Type& array, const Type& tile) {
    require(tile.is_tile() && tile.dtype == array.dtype, "needs a tile of the array's dtype");
    used_.row_axis = op_.attributes.row_axis;
    used_.col_axis = op_.attributes.col_axis;
    const auto fits = [&](int axis, int side) {
      return axis == kNoAxis ? side == 1 : axis >= 0 && axis < array.rank();
    };
    require(fits(used_.row_axis, tile.rows()) && fits(used_.col_axis, tile.cols()) &&
                (used_.row_axis != used_.col_axis || used_.row_axis == kNoAxis),
            "needs a different axis of the array for each side of the tile");
  }

  void check_element_access() {
    const Type& array = accessed_array(op_.kind == Gather ? 0 : 2);
    const ElementAccess access(op_);
    for (const Value index : access.indices) require(is_index(type(index).dtype), "needs int32 or int64 indices");
    const Type shape = broadcast_type(program_, std::span(op_.operands).subspan(1), array.dtype);
    if (op_.kind == Gather) return require_result(shape);
    require(type(access.value).dtype == array.dtype, "needs a value of the array's dtype");
    require(type(access.predicate).dtype == DType::Bool, "needs a bool predicate");
    if (op_.kind != ScatterAdd) return;
    used_.reduction = op_.attributes.reduction;
    require(used_.reduction != Reduction::NanMax, "needs a sum, min or max");
    if (op_.results.empty()) return;
    require(shape.is_scalar(), "gives the old value only of one element");
    require_result(shape);
  }

  void check_yields() const {
    for (const Value value : op_.results) require(!type(value).is_array(), "cannot give an array");
    for (const Block& block : op_.blocks) require_types(block.yields, "yields");
  }

  void check_for() const {
    const Block& body = op_.blocks[0];
    require(op_.operands.size() >= 2 && !body.arguments.empty(), "needs bounds and a counter");
    require_indices(std::span(op_.operands).first(2));
    require(operand(0) == operand(1) && operand(0) == type(body.arguments[0]), "needs one dtype for its counter");
    require_types(std::span(op_.operands).subspan(2), "initial values");
    require_types(std::span(body.arguments).subspan(1), "carried values");
    check_yields();
  }

  void check_if() const {
    require_operands(1);
    require(operand(0) == Type::scalar(DType::Bool), "needs a bool scalar");
    require(op_.blocks[0].arguments.empty() && op_.blocks[1].arguments.empty(), "takes no block arguments");
    check_yields();
  }

  void check_grid() {
    require_operands(1);
    require_indices(op_.operands);
    const std::vector<Value>& arguments = op_.blocks[0].arguments;
    require(arguments.size() == 1 && type(arguments[0]) == Type::scalar(DType::I32), "needs an int32 index");
    check_yields();
    const GridSchedule& schedule = used_.schedule = op_.attributes.schedule;
    require(schedule.warpgroups >= 0 && schedule.warpgroups <= 4 && schedule.stages >= 0 && schedule.stages <= 16,
            "may have at most 4 warpgroups and 16 stages");
    require(schedule.blocks_at_once >= 0 && schedule.blocks_at_once <= 4, "may have at most 4 blocks at once");
  }

  const Program& program_;
  const Op& op_;
  Attributes used_;
};

class ScopeVerifier {
 public:
  explicit ScopeVerifier(const Program& program) : program_(program), states_(program.types.size(), State::Unseen) {}

  void check(const Block& block, int depth) {
    if (depth > kMaxNesting) fail<CompileError>("blocks may nest at most ", kMaxNesting, " deep");
    define(block.arguments);
    for (const Op& op : block.ops) {
      use(op.operands);
      for (const Block& inner : op.blocks) check(inner, depth + 1);
      define(op.results);
      verify_op(program_, op);
      check_placement(op, depth);
    }
    use(block.yields);
    for (const Value argument : block.arguments) state(argument) = State::Gone;
    for (const Op& op : block.ops)
      for (const Value result : op.results) state(result) = State::Gone;
  }

 private:
  enum class State : uint8_t { Unseen, Visible, Gone };

  State& state(Value value) {
    if (!value || value.id >= states_.size()) fail<CompileError>("a value has no type");
    return states_[value.id];
  }
  void define(const std::vector<Value>& values) {
    for (const Value value : values) {
      if (state(value) != State::Unseen) fail<CompileError>("a value is defined twice");
      state(value) = State::Visible;
    }
  }
  void use(const std::vector<Value>& values) {
    for (const Value value : values)
      if (state(value) != State::Visible) fail<CompileError>("a value is used outside the block that defines it");
  }

  void check_placement(const Op& op, int depth) const {
    const bool is_function = !program_.body.yields.empty();
    const bool top_level_only = op.kind == Require || op.kind == Alloc || op.kind == Grid;
    if (!op.results.empty() && program_.type(op.result()).strided && (depth > 0 || !is_view(op.kind)))
      fail<CompileError>("only a view at the top level can be strided");
    if (op.kind == Listed && !is_function) fail<CompileError>("listed must stand in a scalar function");
    if (depth > 0) {
      if (top_level_only) fail<CompileError>(name_of(op.kind), " cannot stand inside a grid");
      return;
    }
    const bool scalar = is_elementwise(op.kind) || op.kind == Constant || op.kind == Size;
    if (!scalar && !(is_function ? op.kind == Gather || op.kind == Listed : top_level_only || is_view(op.kind)))
      fail<CompileError>(name_of(op.kind),
                         is_function ? " cannot stand in a scalar function" : " must stand in a grid");
  }

  const Program& program_;
  std::vector<State> states_;
};

}  // namespace

Type allocation_type(DType dtype, int rank) {
  Type type = Type::array(dtype, std::vector<int64_t>(rank, kDynamic), true);
  type.unit_axis = rank - 1;
  return type;
}

Type scratch_type(DType dtype, const std::vector<int64_t>& shape) {
  Type type = Type::array(dtype, shape, true);
  type.unit_axis = type.rank() - 1;
  int64_t elements = 1;
  for (const int64_t size : shape) {
    if (size < 1 || size > kMaxTileElements || (elements *= size) > kMaxTileElements)
      fail<CompileError>("a block's scratch has 1 to ", kMaxTileElements, " elements, unlike ", print(type));
  }
  return type;
}

Type broadcast_type(const Program& program, std::span<const Value> operands, DType dtype) {
  Type result = Type::scalar(dtype);
  for (const Value operand : operands) {
    const Type& type = program.type(operand);
    if (type.is_array()) fail<CompileError>("an array stands where a scalar or a tile is needed");
    if (type.is_scalar()) continue;
    if (result.is_scalar()) result = type.with_dtype(dtype);
    for (const int axis : {0, 1}) {
      if (result.shape[axis] == 1) result.shape[axis] = type.shape[axis];
      if (type.shape[axis] != 1 && type.shape[axis] != result.shape[axis])
        fail<CompileError>("the shapes of ", print_types(program, operands), " do not broadcast");
    }
  }
  return result;
}

Type elementwise_type(const Program& program, OpKind kind, std::span<const Value> operands) {
  if (operands.size() != arity(kind)) fail<CompileError>(name_of(kind), " has the wrong operand count");
  const DType dtype = program.type(operands.back()).dtype;
  for (size_t i = 0; i < operands.size(); ++i) {
    const DType expected = kind == Select && i == 0 ? DType::Bool : dtype;
    if (program.type(operands[i]).dtype != expected || !accepts(kind, dtype))
      fail<CompileError>(name_of(kind), " does not take (", print_types(program, operands), ")");
  }
  if (kind == Bitcast) return broadcast_type(program, operands, with_same_bits(dtype));
  return broadcast_type(program, operands, is_comparison(kind) ? DType::Bool : dtype);
}

void verify_op(const Program& program, const Op& op) { OpVerifier(program, op).run(); }

void verify(const Program& program) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; };
  const std::string& name = program.name;
  if (name.empty() || name.size() > kMaxNameLength || !is_letter(name[0]) ||
      !std::ranges::all_of(name, [&](char c) { return is_letter(c) || (c >= '0' && c <= '9'); }))
    fail<CompileError>("a program's name must be an identifier of at most ", kMaxNameLength, " ASCII characters");
  for (const Type& type : program.types) verify_type(type);
  ScopeVerifier(program).check(program.body, 0);
  for (const Value parameter : program.body.arguments) {
    const Type& type = program.type(parameter);
    if (type.is_tile() || (type.is_scalar() && !is_arithmetic(type.dtype)))
      fail<CompileError>("a parameter cannot be ", print(type));
  }
}

}  // namespace zellige::ir
