#include "backend/cpu/orient.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "backend/cpu/narrow_shape.h"
#include "backend/cpu/prepare.h"
#include "support/check.h"

namespace zellige::cpu {
namespace {

using ir::Block;
using ir::Op;
using ir::OpKind;
using ir::Type;
using ir::Value;

constexpr size_t kMaxClustersTried = 4;
constexpr double kLeastGainOfMixing = 0.001;  // less is within what the estimate leaves out
constexpr int kMinDepthForRowSums = 16;
constexpr int kAsFloat32 = -1;  // in place of a product instruction's row

bool has_one_element(const Type& type) { return type.rows() == 1 && type.cols() == 1; }

Type transpose_if(bool transposed, const Type& type) {
  return transposed && type.is_tile() ? Type::tile(type.dtype, type.cols(), type.rows()) : type;
}

class Orienter {
 public:
  Orienter(const ir::Program& source, const std::vector<bool>& transposed, const Target& target)
      : source_(source), source_definitions_(ir::definitions(source)), transposed_(transposed), target_(target) {
    out_.name = source.name;
    out_.types = source.types;
    forms_.resize(source.types.size());
    for (int id = 0; id < forms_.size(); ++id) forms_[id].value = {id};
  }

  OrientedGrid run() && {
    out_.body = rewrite_block(source_.body);
    OrientedGrid grid = {std::move(out_)};
    ir::walk(source_.body, [&](const Op& op) {
      if (op.kind == OpKind::Dot && forms_[op.result().id].transposed)
        grid.transposed_dots.insert(forms_[op.result().id].value);
    });
    return grid;
  }

 private:
  // A value of the source is `value`, or its transpose.
  struct Form {
    Value value;
    bool transposed = false;
  };

  struct Definition {
    int depth = 0;  // of the block, among those being built
    OpKind kind = OpKind::Constant;
  };

  enum class Variant : uint8_t { Transposed, Widened };

  bool prefers_transposed(const Type& type, Value like) const {
    return is_matrix(type) ? transposed_[like.id] : type.rows() > 1;
  }
  bool prefers_transposed(Value value) const { return prefers_transposed(source_.type(value), value); }
  int innermost() const { return static_cast<int>(open_.size()) - 1; }

  Value append(int depth, Op op, const Type& type) {
    const Value result = out_.new_value(type);
    definitions_[result] = {depth, op.kind};
    op.results = {result};
    open_[depth].ops.push_back(std::move(op));
    return result;
  }

  Value copy(Value value) {
    const Type type = out_.type(value);
    return type.is_tile() ? append(innermost(), {OpKind::Copy, {value}}, type) : value;
  }

  // Made once, in the block that defines `value`.
  Value variant_of(Value value, Variant variant) {
    Value& made = variants_[{value, variant}];
    if (made) return made;
    const Definition definition = definitions_.at(value);
    const Type type = out_.type(value);
    if (variant == Variant::Widened) {
      return made = append(definition.depth, {OpKind::Cast, {value}}, type.with_dtype(DType::F32));
    }
    // Every iota is first made as 1 x n.
    Op op = definition.kind == OpKind::Iota ? Op{OpKind::Iota} : Op{OpKind::Transpose, {value}};
    return made = append(definition.depth, std::move(op), transpose_if(true, type));
  }

  Value turn(Form form, bool transposed) {
    const bool fits = form.transposed == transposed || has_one_element(out_.type(form.value));
    return fits ? form.value : variant_of(form.value, Variant::Transposed);
  }

  Value get(Value value, bool transposed) { return turn(forms_[value.id], transposed); }
  Value get_preferred(Value value) { return get(value, prefers_transposed(value)); }

  Form widened(Value value) {
    Form form = forms_[value.id];
    if (source_.type(value).dtype != DType::F32) form.value = variant_of(form.value, Variant::Widened);
    return form;
  }

  // Appends `op` with its operands, attributes and result all transposed or all not.
  void rewrite_as(Op op, bool transposed) {
    for (Value& operand : op.operands) operand = get(operand, transposed);
    if (transposed) {
      std::swap(op.attributes.row_axis, op.attributes.col_axis);
      if (op.kind == OpKind::Reduce || op.kind == OpKind::UnpackBits || op.kind == OpKind::Shuffle)
        op.attributes.axis = 1 - op.attributes.axis;
    }
    define(std::move(op), transposed);
  }

  void define(Op op, bool transposed) {
    if (op.results.empty() || !source_.type(op.result()).is_tile()) {
      open_.back().ops.push_back(std::move(op));
    } else {
      const Value result = op.result();
      forms_[result.id] = {append(innermost(), std::move(op), transpose_if(transposed, source_.type(result))),
                           transposed};
    }
  }

  void rewrite_elementwise(const Op& op) {
    const Type& type = source_.type(op.result());
    const auto varies = [&](Value operand) { return !has_one_element(source_.type(operand)); };
    // With one tile among its operands, it follows that tile: cast(load) may then feed a dot as it lies.
    if (is_matrix(type) && std::ranges::count_if(op.operands, varies) == 1) {
      rewrite_as(op, forms_[std::ranges::find_if(op.operands, varies)->id].transposed);
    } else {
      rewrite_as(op, prefers_transposed(op.result()));
    }
  }

  // It follows a matrix among its operands. A vector that it looks elements up in lies along the lanes.
  void rewrite_shuffle(const Op& op) {
    const auto found =
        std::ranges::find_if(op.operands, [&](Value operand) { return is_matrix(source_.type(operand)); });
    const bool has_one_line = source_.type(op.operands[1]).extent(1 - op.attributes.axis) == 1;
    const bool follows = found != op.operands.end() && !has_one_line;
    rewrite_as(op, follows        ? forms_[found->id].transposed
                   : has_one_line ? op.attributes.axis == 0
                                  : prefers_transposed(op.result()));
  }

  void rewrite_tile_access(Op op) {
    const ir::TileAccess access(op);
    const Type& tile = source_.type(access.tile);
    const int unit_axis = source_.type(access.array).unit_axis;
    bool transposed = prefers_transposed(access.tile);
    if (is_matrix(tile) && (op.attributes.row_axis == unit_axis || op.attributes.col_axis == unit_axis)) {
      transposed = op.attributes.col_axis != unit_axis;
    }
    const size_t valid_rows = 1 + access.origin.size();
    if (transposed) std::swap(op.operands[valid_rows], op.operands[valid_rows + 1]);
    rewrite_as(std::move(op), transposed);
  }

  void rewrite_load_pages(Op op) {
    const ir::PagedAccess access(op);
    if (access.side == 1) std::swap(op.operands[access.origin.size()], op.operands[access.origin.size() + 1]);
    rewrite_as(std::move(op), access.side == 1);
  }

  void rewrite_element_access(const Op& op) {
    int rows = 1, cols = 1;
    for (const Value operand : op.operands) {
      rows = std::max(rows, source_.type(operand).rows());
      cols = std::max(cols, source_.type(operand).cols());
    }
    const Type domain = Type::tile(DType::Bool, rows, cols);
    const std::optional<int> side =
        op.kind != OpKind::ScatterAdd && is_matrix(domain) ? side_along_memory(op) : std::nullopt;
    rewrite_as(op, side ? *side == 0 : prefers_transposed(domain, ir::ElementAccess(op).value));
  }

  // The side along which a gather or scatter moves on its array's axis of stride 1 and on no other, if the other side
  // moves on some other axis. Its rows are then likely to be whole vectors, which are worth a transpose.
  std::optional<int> side_along_memory(const Op& op) const {
    const ir::ElementAccess access(op);
    const int unit_axis = source_.type(access.array).unit_axis;
    if (unit_axis == ir::kNoAxis) return {};
    const Type& along = source_.type(access.indices[unit_axis]);
    if (is_matrix(along) || has_one_element(along)) return {};
    const int side = along.rows() > 1 ? 0 : 1;
    const auto moves = [&](Value index) { return source_.type(index).extent(side) > 1; };
    const bool is_long = along.extent(side) >= target_.lanes;
    return is_long && std::ranges::count_if(access.indices, moves) == 1 ? std::optional(side) : std::nullopt;
  }

  // Made once for each shape of panel, in the block that defines the tile.
  Value packed(Form form, bool transposed, const DotShape& shape) {
    const bool turns = form.transposed != transposed;
    Value& made = packs_[{form.value, turns, shape.panel_cols(), kAsFloat32}];
    if (made) return made;
    return made = append(definitions_.at(form.value).depth, {OpKind::Pack, {form.value}, {}, {.transpose_a = turns}},
                         shape.packed_type());
  }

  // As `packed`, for either operand of a narrow dot.
  Value narrow_packed(Value tile, bool transposed, ir::Attributes attributes, int panel_cols) {
    const Form form = forms_[tile.id];
    attributes.transpose_a = form.transposed != transposed;
    attributes.span = panel_cols;
    Value& made = packs_[{form.value, attributes.transpose_a, panel_cols, attributes.step}];
    if (made) return made;
    Op pack = {OpKind::Pack, {form.value}, {}, attributes};
    const Type type = NarrowPack(out_, pack, target_).type();
    return made = append(definitions_.at(form.value).depth, std::move(pack), type);
  }

  // `flags` say whether the left operand and the right are transposed.
  bool try_to_rewrite_as_narrow(Op op, bool transposed, std::array<bool, 2> flags, const DotShape& shape) {
    const std::optional<NarrowChoice> choice = choose_narrow(
        source_, source_definitions_, {op.operands[transposed], op.operands[!transposed]}, shape, target_);
    if (!choice) return false;
    op.operands[0] = narrow_packed(choice->sources[0], !flags[0], choice->attributes, 0);
    op.operands[1] = narrow_packed(choice->sources[1], flags[1], choice->attributes, shape.panel_cols());
    if (op.operands.size() > 2) op.operands[2] = get(op.operands[2], transposed);
    op.attributes = choice->attributes;
    op.attributes.transpose_a = true;
    op.attributes.span = shape.depth;
    define(std::move(op), transposed);
    return true;
  }

  // A right operand as it was before any widening, if a dot with this result should read that where it lies. What is
  // made outside the innermost loop is better prepared once.
  std::optional<Form> thin_operand(Value tile, const Layout& result) const {
    if (result.rows > kMaxThinRows || result.cols == 1 || !is_matrix(source_.type(tile))) return {};
    for (const Op* op = source_definitions_[tile.id]; op && op->kind == OpKind::Cast;
         op = source_definitions_[tile.id]) {
      const DType from = source_.type(op->operands[0]).dtype;
      const bool is_exact = is_float(from) || from == DType::I8 || from == DType::U8;
      if (!is_exact || bytes_of(from) >= bytes_of(source_.type(tile).dtype)) break;
      tile = op->operands[0];
    }
    const Form form = forms_[tile.id];
    return definitions_.at(form.value).depth >= loop_depth_ ? std::optional(form) : std::nullopt;
  }

  void rewrite_as_inner_dot(const Op& op, Value left, Value right, bool transposed) {
    const Type type = transpose_if(transposed, source_.type(op.result()));
    Value sums = append(innermost(), {OpKind::Dot, {left, right}, {}, {.transpose_b = true}, {}, op.line}, type);
    if (op.operands.size() > 2)
      sums = append(innermost(), {OpKind::Add, {sums, get(op.operands[2], transposed)}}, type);
    forms_[op.result().id] = {sums, transposed};
  }

  Value right_operand(Value tile, bool transposed, const DotShape& shape) {
    const Type& type = source_.type(tile);
    const bool is_far = loads_tile(definitions_.at(forms_[tile.id].value).kind) ||
                        type.rows() * type.cols() > kMaxElementsWithoutPacking;
    if (is_matrix(type) && is_far && shape.result.rows > kMaxRowsWithoutPacking)
      return packed(forms_[tile.id], transposed, shape);
    return turn(widened(tile), transposed);
  }

  // A matrix that meets a vector is read only once, so if the contracted axis lies along its lanes, it stays that way.
  bool try_to_rewrite_as_row_sums(const Op& op) {
    const Type& type = source_.type(op.result());
    const int matrix = type.cols() == 1 ? 0 : 1;
    // Whether each operand must be transposed for the contracted axis to be its columns.
    const bool flags[] = {op.attributes.transpose_a, !op.attributes.transpose_b};
    const Type shape = transpose_if(flags[matrix], source_.type(op.operands[matrix]).with_dtype(DType::F32));
    if (is_matrix(type) || shape.cols() < kMinDepthForRowSums) return false;
    if (is_matrix(shape) && forms_[op.operands[matrix].id].transposed != flags[matrix]) return false;
    Op products = {OpKind::Mul};
    for (const int i : {0, 1}) products.operands.push_back(turn(widened(op.operands[i]), flags[i]));
    const Type column = Type::tile(DType::F32, shape.rows(), 1);
    Op sums = {OpKind::Reduce, {append(innermost(), std::move(products), shape)}, {}, {.axis = 1, .text = kFromDot}, {},
               op.line};
    Form result = {append(innermost(), std::move(sums), column), matrix == 1};
    if (op.operands.size() > 2)
      result.value = append(innermost(), {OpKind::Add, {result.value, get(op.operands[2], result.transposed)}}, column);
    forms_[op.result().id] = result;
    return true;
  }

  // (a b)' = b' a'.
  void rewrite_dot(Op op) {
    const Type& type = source_.type(op.result());
    const bool transposed = prefers_transposed(op.result());
    const bool flags[] = {op.attributes.transpose_a != transposed, op.attributes.transpose_b != transposed};
    const int left = transposed ? 1 : 0, right = 1 - left;
    const int depth = source_.type(op.operands[0]).extent(op.attributes.transpose_a ? 0 : 1);
    const DotShape shape(transpose_if(transposed, type), depth, target_);
    if (try_to_rewrite_as_narrow(op, transposed, {flags[left], flags[right]},
                                 {transpose_if(transposed, type), depth, target_, true}))
      return;
    const Form a = widened(op.operands[left]);
    const std::optional<Form> thin = thin_operand(op.operands[right], shape.result);
    const bool is_turned = thin && thin->transposed != flags[right];
    if (is_turned && depth % target_.lanes == 0)
      return rewrite_as_inner_dot(op, turn(a, flags[left]), thin->value, transposed);
    if (try_to_rewrite_as_row_sums(op)) return;
    op.operands[1] = thin && !is_turned ? thin->value : right_operand(op.operands[right], flags[right], shape);
    op.operands[0] = a.value;
    if (op.operands.size() > 2) op.operands[2] = get(op.operands[2], transposed);
    op.attributes = {.transpose_a = flags[left] != a.transposed};
    define(std::move(op), transposed);
  }

  // Replaces a block argument or a result of control flow, and binds the old one to a copy of the new.
  void receive(Value& value) {
    const Type& type = source_.type(value);
    if (!type.is_tile()) return;
    const bool transposed = prefers_transposed(value);
    Form& form = forms_[value.id];
    value = out_.new_value(transpose_if(transposed, type));
    form = {copy(value), transposed};
  }

  void send(std::vector<Value>& values) {
    for (Value& value : values) value = get_preferred(value);
    for (Value& value : values) value = copy(value);
  }

  Block rewrite_block(const Block& block) {
    open_.emplace_back();
    std::vector<Value> arguments = block.arguments, yields = block.yields;
    for (Value& argument : arguments) receive(argument);
    for (const Op& op : block.ops) rewrite(op);
    send(yields);
    Block result = {std::move(arguments), std::move(open_.back().ops), std::move(yields)};
    open_.pop_back();
    return result;
  }

  void rewrite_control_flow(const Op& op) {
    Op rewritten = {op.kind, op.operands, op.results};
    const int outer = std::exchange(loop_depth_, op.kind == OpKind::For ? innermost() + 1 : loop_depth_);
    for (const Block& block : op.blocks) rewritten.blocks.push_back(rewrite_block(block));
    loop_depth_ = outer;
    send(rewritten.operands);
    const size_t place = open_.back().ops.size();
    open_.back().ops.push_back(std::move(rewritten));
    std::vector<Value> results = op.results;
    for (Value& result : results) receive(result);
    open_.back().ops[place].results = std::move(results);
  }

  void rewrite(const Op& op) {
    switch (op.kind) {
      using enum OpKind;
      case Transpose:
        forms_[op.result().id] = {forms_[op.operands[0].id].value, !forms_[op.operands[0].id].transposed};
        return;
      case Iota:
        return define({Iota, {}, op.results, {.axis = 1}}, op.attributes.axis == 0);
      case Constant:
      case Size:
      case Scratch:
      case Broadcast:
      case UnpackBits:
        return rewrite_as(op, prefers_transposed(op.result()));
      case Shuffle:
        return rewrite_shuffle(op);
      case Reduce:
        return rewrite_as(op, forms_[op.operands[0].id].transposed);
      case Dot:
        return rewrite_dot(op);
      case Load:
      case Store:
      case AtomicAdd:
        return rewrite_tile_access(op);
      case LoadPages:
        return rewrite_load_pages(op);
      case Gather:
      case Scatter:
      case ScatterAdd:
        return rewrite_element_access(op);
      case For:
      case If:
        return rewrite_control_flow(op);
      default:
        ZL_ASSERT(is_elementwise(op.kind), name_of(op.kind), " inside a grid");
        return rewrite_elementwise(op);
    }
  }

  const ir::Program& source_;
  const std::vector<const Op*> source_definitions_;
  const std::vector<bool>& transposed_;  // by id in the source: what each matrix prefers
  const Target& target_;
  ir::Program out_;
  std::vector<Form> forms_;                  // by id in the source
  std::map<Value, Definition> definitions_;  // of the new tiles
  std::map<std::pair<Value, Variant>, Value> variants_;
  std::map<std::tuple<Value, bool, int, int>, Value> packs_;
  std::vector<Block> open_;  // the blocks being built, outermost first
  int loop_depth_ = 0;       // of the innermost among them that is a loop
};

}  // namespace

OrientedGrid orient(const ir::Program& program, const Op& grid, const Target& target) {
  const ir::Program prepared = prepare(program, grid);
  OrientedGrid best;
  std::vector<bool> best_choice;
  double least = HUGE_VAL;
  const std::vector<passes::Range> ranges = passes::value_ranges(program);
  const auto consider = [&](const std::vector<bool>& choice, bool mostly_transposed, double least_gain) {
    OrientedGrid grid = Orienter(prepared, choice, target).run();
    const double cost = estimate_cost(grid.program, ranges, target);
    if (cost * (1 + least_gain) >= least) return;
    best = std::move(grid);
    best.transposed = mostly_transposed;
    best_choice = choice;
    least = cost;
  };
  for (const bool transposed : {false, true}) consider(std::vector(prepared.types.size(), transposed), transposed, 0);
  const std::vector<std::vector<Value>> clusters = clusters_of_dots(prepared);
  for (size_t i = 0; clusters.size() > 1 && i < std::min(clusters.size(), kMaxClustersTried); ++i) {
    std::vector<bool> choice = best_choice;
    for (const Value value : clusters[i]) choice[value.id].flip();
    consider(choice, best.transposed, kLeastGainOfMixing);
  }
  recompute_cheap_tiles(best.program);
  verify_oriented(best.program, target);
  return best;
}

bool has_dot(const ir::Program& program) {
  bool found = false;
  ir::walk(program.body, [&](const Op& op) { found |= op.kind == OpKind::Dot; });
  return found;
}

}  // namespace zellige::cpu
