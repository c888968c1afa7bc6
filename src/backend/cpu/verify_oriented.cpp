#include "backend/cpu/narrow_shape.h"
#include "backend/cpu/orient.h"
#include "ir/verify.h"
#include "support/check.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

class OrientedVerifier {
 public:
  OrientedVerifier(const ir::Program& program, const Target& target)
      : program_(program), target_(target), definitions_(ir::definitions(program)) {}

  void check(const Op& op) const {
    if (instruction_of(op, target_)) return check_narrow(op);
    for (size_t i = 0; i < op.operands.size(); ++i) {
      const Value operand = op.operands[i];
      if (is_made_by(OpKind::Pack, operand)) require(op, op.kind == OpKind::Dot && i == 1, "reads a packed tile");
      if (is_carried(operand)) require(op, op.kind == OpKind::Copy, "reads a carried tile that has not been copied");
    }
    switch (op.kind) {
      using enum OpKind;
      case Copy:
        return require(op, type(op.result()).is_tile() && type(op.result()) == type(op.operands[0]),
                       "changes its type");
      case Pack:
        return require(op, is_matrix(type(op.operands[0])) && type(op.result()).dtype == DType::F32, "packs no matrix");
      case Dot:
        return check_dot(op);
      case For:
      case If:
        check_copies(op, op.operands);
        for (const ir::Block& block : op.blocks) check_copies(op, block.yields);
        return;
      case Load:
      case Store:
      case AtomicAdd:
        check_access(op);
        break;
      case Reshape:
      case Extract:
      case Scan:
      case Observe:
        return require(op, false, "should have been expanded");
      default:
        break;
    }
    Op plain = op;
    if (op.kind == OpKind::Reduce) plain.attributes.text.clear();  // kFromDot
    ir::verify_op(program_, plain);
  }

 private:
  const ir::Type& type(Value value) const { return program_.type(value); }

  static void require(const Op& op, bool holds, std::string_view otherwise) {
    if (!holds) fail<CompileError>(name_of(op.kind), " ", otherwise);
  }

  bool is_made_by(OpKind kind, Value value) const {
    return definitions_[value.id] != nullptr && definitions_[value.id]->kind == kind;
  }

  // A block's argument, or a result of control flow.
  bool is_carried(Value value) const {
    return type(value).is_tile() && (definitions_[value.id] == nullptr || !definitions_[value.id]->blocks.empty());
  }

  void check_copies(const Op& op, const std::vector<Value>& values) const {
    for (const Value value : values)
      require(op, !type(value).is_tile() || is_made_by(OpKind::Copy, value), "carries a tile that is not a copy");
  }

  void check_access(const Op& op) const {
    const ir::TileAccess access(op);
    const ir::Type& tile = type(access.tile);
    const int unit_axis = type(access.array).unit_axis;
    const bool runs_down = is_matrix(tile) ? op.attributes.row_axis == unit_axis : tile.rows() > 1;
    require(op, !runs_down, "has its lanes across memory");
  }

  void check_dot(const Op& op) const {
    const DotShape shape(program_, op, target_);
    const ir::Type &left = type(op.operands[0]), &right = type(op.operands[1]);
    require(op, left.dtype == DType::F32, "has a left operand that is not float32");
    if (right.dtype != DType::F32 || op.attributes.transpose_b)
      require(op, shape.result.rows <= kMaxThinRows, "has too many rows to read its right operand as it lies");
    require(op, !(op.attributes.transpose_a && op.attributes.transpose_b), "transposes both operands");
    require(op, left.extent(op.attributes.transpose_a) == shape.result.rows, "has other rows than its left operand");
    const int turned = op.attributes.transpose_b;
    const bool fits = is_made_by(OpKind::Pack, op.operands[1])
                          ? right == shape.packed_type() && turned == 0
                          : right.extent(turned) == shape.depth && right.extent(1 - turned) == shape.result.cols;
    require(op, fits, "has a right operand of the wrong shape");
    require(op, op.operands.size() == 2 || type(op.operands[2]) == type(op.result()), "adds to a tile of another type");
  }

  void check_narrow(const Op& op) const {
    if (op.kind == OpKind::Pack)
      return require(op, type(op.result()) == NarrowPack(program_, op, target_).type(), "has the wrong size");
    const DotShape shape(program_, op, target_);
    for (const int i : {0, 1}) {
      const Op* made = definitions_[op.operands[i].id];
      require(op,
              is_made_by(OpKind::Pack, op.operands[i]) && instruction_of(*made, target_) == instruction_of(op, target_),
              "has an operand that is not packed for its instruction");
      const NarrowPack pack(program_, *made, target_);
      require(op,
              pack.depth == shape.depth && pack.width == type(op.result()).extent(i) &&
                  pack.panel_cols == i * shape.panel_cols(),
              "has an operand of the wrong shape");
    }
  }

  const ir::Program& program_;
  const Target& target_;
  const std::vector<const Op*> definitions_;
};

}  // namespace

void verify_oriented(const ir::Program& program, const Target& target) {
  const OrientedVerifier verifier(program, target);
  try {
    ir::walk(program.body, [&](const Op& op) { verifier.check(op); });
  } catch (const CompileError& error) {
    ZL_UNREACHABLE("the oriented grid of ", program.name, " is broken: ", error.what());
  }
}

}  // namespace zellige::cpu
