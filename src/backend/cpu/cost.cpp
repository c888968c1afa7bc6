#include <algorithm>

#include "backend/cpu/dot_shape.h"
#include "backend/cpu/fusion.h"
#include "backend/cpu/layout.h"
#include "backend/cpu/narrow_shape.h"
#include "backend/cpu/orient.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;

constexpr double kAssumedTrips = 8;  // unless there are known to be fewer
constexpr double kCyclesToTransposeVector = 4;
constexpr double kCyclesToCombineLanes = 8;

class CostModel {
 public:
  CostModel(const ir::Program& program, const std::vector<passes::Range>& ranges, const Target& target)
      : program_(program), ranges_(ranges), target_(target) {}

  double of(const ir::Block& block) const {
    double total = 0;
    for (const Op& op : block.ops) total += of(op);
    return total;
  }

 private:
  double vectors_in(const ir::Type& type) const {
    const Layout layout(type, target_);
    return static_cast<double>(layout.rows) * layout.vectors();
  }

  double trips_of(const Op& loop) const {
    const int begin = loop.operands[0].id, end = loop.operands[1].id;
    if (std::max(begin, end) >= ranges_.size()) return kAssumedTrips;
    return std::clamp(static_cast<double>(ranges_[end].high) - static_cast<double>(ranges_[begin].low), 1.0,
                      kAssumedTrips);
  }

  double of(const Op& op) const {
    if (op.kind == OpKind::For) return trips_of(op) * of(op.blocks[0]);
    if (op.kind == OpKind::Scratch) return 0;
    if (op.kind == OpKind::If) return std::max(of(op.blocks[0]), of(op.blocks[1]));
    const ir::Type domain = domain_of(program_, op);
    const double vectors = vectors_in(domain);
    if (const ProductInstruction* instruction = instruction_of(op, target_)) {
      if (op.kind == OpKind::Dot) return vectors * op.attributes.span / 2 * instruction->cost;
      return (NarrowPack(program_, op, target_).transposes() ? kCyclesToTransposeVector : 1) * vectors;
    }
    switch (op.kind) {
      case OpKind::Transpose:
        return is_alias(program_, op) ? 0 : kCyclesToTransposeVector * vectors;
      case OpKind::Reduce:
        return vectors + (op.attributes.axis == 1 ? kCyclesToCombineLanes * domain.rows() : 0);
      case OpKind::Dot:
        if (op.attributes.transpose_b)
          return domain.cols() * (vectors_in(program_.type(op.operands[0])) / 2 + domain.rows());
        return vectors * DotShape(program_, op, target_).depth / 2;
      case OpKind::Pack:
        return (op.attributes.transpose_a ? kCyclesToTransposeVector : 0.5) * vectors;
      case OpKind::Gather:
        return is_scattered(program_, op) ? vectors * target_.lanes : vectors;
      case OpKind::Copy:
        return 0;
      default:
        return vectors / 2;
    }
  }

  const ir::Program& program_;
  const std::vector<passes::Range>& ranges_;
  const Target& target_;
};

}  // namespace

bool is_scattered(const ir::Program& program, const Op& gather) {
  const ir::ElementAccess access(gather);
  for (int axis = 0; axis < access.indices.size(); ++axis) {
    if (program.type(access.indices[axis]).cols() > 1 && axis != program.type(access.array).unit_axis) return true;
  }
  return false;
}

double estimate_cost(const ir::Program& program, const std::vector<passes::Range>& ranges, const Target& target) {
  return CostModel(program, ranges, target).of(program.body);
}

}  // namespace zellige::cpu
