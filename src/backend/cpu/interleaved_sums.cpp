#include <algorithm>
#include <utility>

#include "backend/cpu/orient.h"
#include "backend/cpu/prepare.h"
#include "ir/shuffles.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::Type;
using ir::Value;
using enum ir::OpKind;

constexpr int kMaxPhases = 8;
constexpr int kMaxOps = 64;  // in all the phases together

// Phase p of n is the positions p, p + n, p + 2n, ... along the axis of the sum.
class SumRewriter {
 public:
  SumRewriter(ir::Program& program, const BlockIndex& index, const ir::Definitions& definition)
      : program_(program), index_(index), definition_(definition) {}

  std::vector<Op> rewrite(const Op& sum) && {
    const Value terms = sum.operands[0];
    const int axis = sum.attributes.axis;
    if (sum.attributes.reduction != ir::Reduction::Sum || !is_matrix(program_.type(terms))) return {};
    if (!find_phases(terms, axis) || phases_ < 2 || matrices_ * phases_ > kMaxOps) return {};
    Value total = phase_of(terms, axis, 0);
    for (int phase = 1; phase < phases_; ++phase) {
      const Value next = phase_of(terms, axis, phase);
      Op both{Add, {total, next}};
      if (sum.attributes.text == kFromDot) both = {Fma, {ops_.back().operands[0], ops_.back().operands[1], total}};
      total = add(std::move(both), program_.type(next));
    }
    ops_.push_back(sum);
    ops_.back().operands = {total};
    return std::move(ops_);
  }

 private:
  // The tile of a shuffle that is all of this phase of it, if there is one.
  Value whole_phase(const Op& shuffle, const std::vector<int64_t>& indices, int phase, int phases) const {
    const ir::ShuffleOperands operands(program_, shuffle);
    const auto first = operands.place_of(indices[phase]);
    if (!first || first->position != 0) return {};
    const int length = program_.type(operands.tiles[first->tile]).extent(operands.axis);
    if (int64_t{length} * phases != indices.size()) return {};
    for (int i = 0; i < length; ++i)
      if (indices[i * phases + phase] != indices[phase] + i) return {};
    return operands.tiles[first->tile];
  }

  // Whether each matrix that goes into `value` serves nothing else, and stems from known shuffles along the axis.
  bool find_phases(Value value, int axis) {
    if (!is_matrix(program_.type(value))) return true;
    const Op* op = index_.definition(value);
    if (op == nullptr || index_.uses_of(value) > 1 || ++matrices_ > kMaxOps) return false;
    if (op->kind == Transpose) return find_phases(op->operands[0], 1 - axis);
    if (is_elementwise(op->kind))
      return std::ranges::all_of(op->operands, [&](Value operand) { return find_phases(operand, axis); });
    if (op->kind != Shuffle || op->attributes.axis != axis) return false;
    const auto indices = ir::known_indices(program_, definition_, *op);
    if (!indices) return false;
    const int phases = static_cast<int>(indices->size()) / program_.type(op->operands[1]).extent(axis);
    bool interleaves = phases > 1 && phases <= kMaxPhases && phases < indices->size();
    for (int phase = 0; interleaves && phase < phases; ++phase)
      interleaves = bool{whole_phase(*op, *indices, phase, phases)};
    if (interleaves && (phases_ == 1 || phases < phases_)) phases_ = phases;
    return true;
  }

  Value phase_of(Value value, int axis, int phase) {
    Type type = program_.type(value);
    if (type.extent(axis) == 1) return value;
    const bool is_vector = !is_matrix(type);
    type.shape[axis] /= phases_;
    if (is_vector) return add({Shuffle, {positions(axis, type.extent(axis), phase), value}, {}, {.axis = axis}}, type);
    Op op = *index_.definition(value);
    if (op.kind == Shuffle) {
      if (const Value tile = whole_phase(op, *ir::known_indices(program_, definition_, op), phase, phases_))
        return tile;
      op.operands[0] = phase_of(op.operands[0], axis, phase);
    } else {
      const bool meets_matrix =
          std::ranges::any_of(op.operands, [&](Value each) { return is_matrix(program_.type(each)); });
      for (Value& operand : op.operands) {
        const bool may_shrink = meets_matrix && program_.type(operand).extent(axis) > 1;
        const Value same = may_shrink ? constant_in_phase(operand, phase) : Value{};
        operand = same ? same : phase_of(operand, op.kind == Transpose ? 1 - axis : axis, phase);
      }
    }
    return add(std::move(op), type);
  }

  // Such as a shift by `k % 2 * 4`.
  Value constant_in_phase(Value vector, int phase) {
    const auto known = ir::known_elements(program_, definition_, vector);
    const DType dtype = program_.type(vector).dtype;
    if (!known || !ir::is_arithmetic(dtype)) return {};
    for (size_t i = phase; i < known->size(); i += phases_)
      if ((*known)[i] != (*known)[phase]) return {};
    return number((*known)[phase], dtype);
  }

  Value number(int64_t value, DType dtype = DType::I32) {
    return add({Constant, {}, {}, {.value = ir::Scalar::from_int(value)}}, Type::scalar(dtype));
  }

  Value positions(int axis, int count, int phase) {
    const Type type = Type::tile(DType::I32, axis == 0 ? count : 1, axis == 0 ? 1 : count);
    const Value steps = add({Mul, {add({Iota, {}, {}, {.axis = axis}}, type), number(phases_)}}, type);
    return add({Add, {steps, number(phase)}}, type);
  }

  Value add(Op op, Type type) { return append(program_, ops_, std::move(op), std::move(type)); }

  ir::Program& program_;
  const BlockIndex& index_;
  const ir::Definitions& definition_;
  int phases_ = 1, matrices_ = 0;
  std::vector<Op> ops_;
};

}  // namespace

// A block's ops move only once all that can see them has been rewritten, so the definitions last as long as needed.
void sum_without_interleaving(ir::Program& grid) {
  const std::vector<const Op*> definitions = ir::definitions(grid);
  const ir::Definitions definition = [&](Value value) { return definitions[value.id]; };
  for_each_block_with(Reduce, grid.body, [&](ir::Block& block) {
    const BlockIndex index(block);
    replace_ops(block, Reduce, [&](const Op& sum) { return SumRewriter(grid, index, definition).rewrite(sum); });
  });
}

}  // namespace zellige::cpu
