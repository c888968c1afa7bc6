// x[r, 0::2] and x[r, 1::2] between them cover whole rows, so one access and some shuffles can serve both:
//
//   a = load x[:, 0::2]              t = load x
//   b = load x[:, 1::2]              a = shuffle 0 2 4 ..., t
//   ...                              b = shuffle 1 3 5 ..., t
//   store y[:, 0::2], c              ...
//   store y[:, 1::2], d              store y, (shuffle 0 n 1 n+1 ..., c, d)
#include <algorithm>
#include <map>
#include <optional>

#include "ir/verify.h"
#include "ir/views.h"
#include "passes/passes.h"
#include "passes/rewriter.h"
#include "passes/views.h"
#include "zellige/array.h"

namespace zellige::passes {
namespace {

using ir::Op;
using ir::Type;
using ir::Value;
using enum ir::OpKind;

constexpr int kMaxStep = 4;
constexpr int64_t kMaxElements = 1 << 16;  // of a joined tile, so that it fits wherever its parts did
constexpr int kMaxDepth = 6;               // to which two values are compared
constexpr int64_t kFarAway = int64_t{1} << 40;

// A load or a store whose tile runs along the last axis of an array, in steps.
struct Stepped {
  const Op* access;
  const Op* view;
  int64_t start;
  int side;
};

// One for each start, from the least on.
using Group = std::vector<Stepped>;

class GroupFinder {
 public:
  explicit GroupFinder(const ir::Program& program) : program_(program), definitions_(ir::definitions(program)) {}

  std::vector<Group> run() && {
    ir::walk(program_.body, [&](const Op& op) {
      for (const ir::Block& block : op.blocks) search(block);
    });
    return std::move(found_);
  }

 private:
  std::optional<int64_t> constant(Value value) const {
    const Op* op = definitions_[value.id];
    return op != nullptr && op->kind == Constant ? std::optional(op->attributes.value.as_int()) : std::nullopt;
  }

  std::optional<Stepped> as_stepped(const Op& op) const {
    const Op* view = op.kind == Load || op.kind == Store ? definitions_[op.operands[0].id] : nullptr;
    if (view == nullptr || view->kind != ViewSlice) return {};
    const int axis = view->attributes.axis, step = view->attributes.step, side = op.attributes.col_axis == axis;
    const Type &array = program_.type(view->result()), &tile = program_.type(ir::TileAccess(op).tile);
    const std::optional<int64_t> start = constant(view->operands[1]);
    const bool runs_along = axis == array.rank() - 1 && (side == 1 || op.attributes.row_axis == axis);
    if (!runs_along || step < 2 || step > kMaxStep || !start || *start < 0) return {};
    const bool fits = array.shape[axis] != ir::kDynamic && array.shape[axis] <= kMaxAxisSize / step &&
                      tile.extent(side) > 1 && int64_t{step} * tile.rows() * tile.cols() <= kMaxElements;
    return fits ? std::optional(Stepped{&op, view, *start, side}) : std::nullopt;
  }

  bool are_equal(Value a, Value b, int depth = kMaxDepth) const {
    if (a == b) return true;
    const Op *first = definitions_[a.id], *second = definitions_[b.id];
    if (first == nullptr || second == nullptr || depth == 0) return false;
    const bool is_pure =
        first->kind == Constant || first->kind == Size || is_elementwise(first->kind) || is_view(first->kind);
    return is_pure && first->kind == second->kind && first->attributes == second->attributes &&
           program_.type(a) == program_.type(b) &&
           std::ranges::equal(first->operands, second->operands,
                              [&](Value x, Value y) { return are_equal(x, y, depth - 1); });
  }

  bool belongs(const Stepped& next, const Group& group) const {
    const Op &a = *group[0].access, &b = *next.access;
    const auto fits = [&](const Stepped& each) {
      return each.start != next.start && std::abs(each.start - next.start) < next.view->attributes.step;
    };
    if (a.kind != b.kind || a.attributes != b.attributes || group[0].view->attributes != next.view->attributes ||
        program_.type(a.operands[0]) != program_.type(b.operands[0]) ||
        program_.type(ir::TileAccess(a).tile) != program_.type(ir::TileAccess(b).tile))
      return false;
    for (size_t i = 1; i < a.operands.size() - (a.kind == Store); ++i)
      if (!are_equal(a.operands[i], b.operands[i])) return false;
    return are_equal(group[0].view->operands[0], next.view->operands[0]) && std::ranges::all_of(group, fits);
  }

  // Whether the group's accesses, which are to meet in one place, cannot move past `op`.
  bool parts(const Op& op, const Group& group) const {
    const Value root = root_of(definitions_, group[0].view->result());
    const bool matters = writes_memory(op.kind) || (reads_memory(op.kind) && group[0].access->kind == Store);
    const auto reaches = [&](Value each) {
      return program_.type(each).is_array() && root_of(definitions_, each) == root;
    };
    if (matters && std::ranges::any_of(op.operands, reaches)) return true;
    return std::ranges::any_of(op.blocks, [&](const ir::Block& block) {
      return std::ranges::any_of(block.ops, [&](const Op& inner) { return parts(inner, group); });
    });
  }

  void search(const ir::Block& block) {
    constexpr size_t kMaxOpen = 16;
    std::vector<Group> open;
    for (const Op& op : block.ops) {
      const std::optional<Stepped> next = as_stepped(op);
      const auto own = std::ranges::find_if(open, [&](const Group& group) { return next && belongs(*next, group); });
      Group group;
      if (own != open.end()) {
        group = std::move(*own);
        open.erase(own);
      }
      std::erase_if(open, [&](const Group& other) { return parts(op, other); });
      if (!next) continue;
      group.insert(std::ranges::upper_bound(group, next->start, {}, &Stepped::start), *next);
      (group.size() == next->view->attributes.step ? found_ : open).push_back(std::move(group));
      if (open.size() > kMaxOpen) open.erase(open.begin());
    }
  }

  const ir::Program& program_;
  const std::vector<const Op*> definitions_;
  std::vector<Group> found_;
};

class Joiner : public Rewriter {
 public:
  Joiner(const ir::Program& source, const std::vector<Group>& groups) : Rewriter(source) {
    for (const Group& group : groups)
      for (int phase = 0; phase < group.size(); ++phase) members_[group[phase].access] = {&group, phase};
  }

 private:
  struct Member {
    const Group* group;
    int phase;
  };

  // Loads meet at the first of them, and stores at the last.
  std::vector<Value> rewrite(const Op& op, std::vector<Value> operands) override {
    if (!members_.contains(&op)) return copy(op, std::move(operands));
    const auto [group, phase] = members_.at(&op);
    const Stepped& own = (*group)[phase];
    const Type part = source_.type(ir::TileAccess(op).tile);
    const int step = static_cast<int>(group->size()), length = part.extent(own.side);
    Type joined = part;
    joined.shape[own.side] *= step;
    std::vector<Value>& tiles = tiles_[group];
    if (op.kind == Load) {
      if (tiles.empty()) tiles = {emit(Load, spread(*group, own, std::move(operands)), joined, op.attributes)};
      const Value indices = with(Add, with(Mul, iota(own.side, length), step), phase);
      return {emit(Shuffle, {indices, tiles[0]}, part, {.axis = own.side})};
    }
    tiles.resize(step);
    tiles[phase] = operands.back();
    if (std::ranges::count(tiles, Value{}) > 0) return {};
    const Value position = iota(own.side, step * length);
    const Value indices = binary(Add, with(Mul, with(Mod, position, step), length), with(FloorDiv, position, step));
    tiles.insert(tiles.begin(), indices);
    operands.back() = emit(Shuffle, tiles, joined, {.axis = own.side});
    return copy(op, spread(*group, own, std::move(operands)));
  }

  // One access's operands, as those of the whole group's.
  std::vector<Value> spread(const Group& group, const Stepped& own, std::vector<Value> operands) {
    const int axis = own.view->attributes.axis, step = own.view->attributes.step;
    const int64_t size = step * source_.type(own.view->result()).shape[axis];
    operands[0] = replaced({own.view->operands[0]})[0];
    if (group[0].start != 0 || result_.type(operands[0]).shape[axis] != size) {
      const ir::Attributes dense{.axis = axis, .step = 1};
      const Value start = number(group[0].start, DType::I64);
      operands[0] = emit(ViewSlice, {operands[0], start},
                         ir::view_type(ViewSlice, result_.type(operands[0]), dense, {&size, 1}), dense);
    }
    for (const int place : {1 + axis, 2 + axis + own.side}) {  // the origin, and how many are valid
      const Value wide = emit(Cast, {operands[place]}, Type::scalar(DType::I64));
      operands[place] = with(Mul, with(Min, with(Max, wide, -kFarAway), kFarAway), step);
    }
    return operands;
  }

  Value number(int64_t value, DType dtype) {
    return emit(Constant, {}, Type::scalar(dtype), {.value = ir::Scalar::from_int(value)});
  }
  Value iota(int axis, int count) {
    return emit(Iota, {}, Type::tile(DType::I32, axis == 0 ? count : 1, axis == 0 ? 1 : count), {.axis = axis});
  }
  Value binary(ir::OpKind kind, Value a, Value b) {
    const std::vector operands{a, b};
    return emit(kind, operands, ir::elementwise_type(result_, kind, operands));
  }
  Value with(ir::OpKind kind, Value a, int64_t b) { return binary(kind, a, number(b, result_.type(a).dtype)); }

  std::map<const Op*, Member> members_;
  std::map<const Group*, std::vector<Value>> tiles_;  // what it has loaded, or is to store
};

}  // namespace

std::optional<ir::Program> join_steps(const ir::Program& program) {
  const std::vector<Group> groups = GroupFinder(program).run();
  if (groups.empty()) return {};
  return remove_dead_code(Joiner(program, groups).run());
}

}  // namespace zellige::passes
