#include "ir/shuffles.h"

#include <algorithm>
#include <map>

#include "ir/evaluate.h"
#include "ir/text.h"
#include "support/check.h"

namespace zellige::ir {
namespace {

constexpr size_t kMaxEvaluatedOps = 64;

class Evaluator {
 public:
  using Elements = std::optional<std::vector<int64_t>>;

  Evaluator(const Program& program, const Definitions& definition) : program_(program), definition_(definition) {}

  const Elements& elements_of(Value value) {
    const auto [found, is_new] = known_.try_emplace(value);
    if (is_new && known_.size() <= kMaxEvaluatedOps) found->second = compute(value);
    return found->second;
  }

 private:
  Elements compute(Value value) {
    using enum OpKind;
    const Type& type = program_.type(value);
    const Op* op = definition_(value);
    if (op == nullptr || is_float(type.dtype) || std::min(type.rows(), type.cols()) > 1) return {};
    const bool only_moves = op->kind == Broadcast || op->kind == Transpose;
    if (op->kind != Constant && op->kind != Iota && op->kind != Shuffle && !only_moves && !is_elementwise(op->kind))
      return {};
    std::vector<std::span<const int64_t>> operands;
    for (const Value operand : op->operands) {
      const Elements& known = elements_of(operand);
      if (!known) return {};
      operands.emplace_back(*known);
    }
    if (op->kind == Shuffle) return shuffled(*op, operands);
    std::vector<int64_t> elements(static_cast<size_t>(type.rows()) * type.cols());
    std::vector<Scalar> scalars(operands.size());
    for (int i = 0; i < elements.size(); ++i) {
      for (size_t k = 0; k < operands.size(); ++k) scalars[k] = Scalar::from_int(operands[k][i % operands[k].size()]);
      if (op->kind == Constant || op->kind == Iota) {
        elements[i] = op->attributes.value.as_int() + i;
      } else {
        const DType from = program_.type(op->operands.back()).dtype;
        elements[i] = (only_moves ? scalars[0] : evaluate(op->kind, from, type.dtype, scalars)).as_int();
      }
    }
    return elements;
  }

  Elements shuffled(const Op& op, const std::vector<std::span<const int64_t>>& operands) const {
    if (program_.type(op.result()).extent(1 - op.attributes.axis) > 1) return {};
    const ShuffleOperands parts(program_, op);
    std::vector<int64_t> elements;
    for (const int64_t index : operands[0]) {
      const auto place = parts.place_of(index);
      elements.push_back(place ? operands[1 + place->tile][place->position] : 0);
    }
    return elements;
  }

  const Program& program_;
  const Definitions& definition_;
  std::map<Value, Elements> known_;
};

}  // namespace

ShuffleOperands::ShuffleOperands(const Program& program, const Op& op)
    : axis(op.attributes.axis), indices(op.operands[0]), tiles(std::span(op.operands).subspan(1)), starts{0} {
  for (const Value tile : tiles) starts.push_back(starts.back() + program.type(tile).extent(axis));
}

std::optional<ShuffleOperands::Place> ShuffleOperands::place_of(int64_t index) const {
  if (index < 0 || index >= starts.back()) return {};
  const auto start = std::ranges::upper_bound(starts, index) - 1;
  return Place{static_cast<int>(start - starts.begin()), static_cast<int>(index - *start)};
}

Type shuffle_type(const Program& program, std::span<const Value> operands, int axis) {
  if (operands.size() < 2) fail<CompileError>("a shuffle needs indices and a tile");
  const Type &indices = program.type(operands[0]), &first = program.type(operands[1]);
  if (indices.is_array() || indices.dtype != DType::I32) fail<CompileError>("a shuffle needs int32 indices");
  const int lines = first.extent(1 - axis), index_lines = indices.extent(1 - axis);
  int64_t length = 0;
  for (const Value tile : operands.subspan(1)) {
    const Type& type = program.type(tile);
    if (!type.is_tile() || type.dtype != first.dtype || type.extent(1 - axis) != lines)
      fail<CompileError>("a shuffle cannot join ", print(first), " and ", print(type), " along axis ", axis);
    length += type.extent(axis);
  }
  if (length * lines > kMaxTileElements) fail<CompileError>("a tile may have at most ", kMaxTileElements, " elements");
  if (lines != index_lines && std::min(lines, index_lines) > 1)
    fail<CompileError>("indices of ", print(indices), " do not line up with ", print(first), " across axis ", axis);
  Type result = Type::tile(first.dtype, indices.rows(), indices.cols());
  result.shape[1 - axis] = std::max(lines, index_lines);
  return result;
}

std::optional<std::vector<int64_t>> known_elements(const Program& program, const Definitions& definition, Value value) {
  return Evaluator(program, definition).elements_of(value);
}

std::optional<std::vector<int64_t>> known_indices(const Program& program, const Definitions& definition, const Op& op) {
  if (program.type(op.operands[0]).extent(1 - op.attributes.axis) > 1) return {};
  return known_elements(program, definition, op.operands[0]);
}

}  // namespace zellige::ir
