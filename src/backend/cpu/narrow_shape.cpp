#include "backend/cpu/narrow_shape.h"

#include "backend/cpu/demand.h"
#include "backend/cpu/orient.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

constexpr int kMinNarrowDepth = 8;
constexpr int kMaxIntegerDepth = INT32_MAX / (255 * 255);

bool is_byte(DType dtype) { return dtype == DType::I8 || dtype == DType::U8; }

// Every byte is exact in bfloat16, which is how the language multiplies them.
ir::Value before_cast(const ir::Program& program, const std::vector<const ir::Op*>& definitions, ir::Value tile,
                      DType wanted) {
  const ir::Op* cast = definitions[tile.id];
  if (cast == nullptr || cast->kind != ir::OpKind::Cast) return wanted == DType::BF16 ? tile : ir::Value();
  const DType from = program.type(cast->operands[0]).dtype;
  if (wanted == DType::BF16) return from == DType::F32 ? cast->operands[0] : tile;
  return is_byte(from) && (from == wanted || wanted == DType::I16) ? cast->operands[0] : ir::Value();
}

// With a multiple of four cache lines, a walk across the rows would crowd into few cache sets.
int64_t uncrowded(int64_t pitch) { return pitch % (4 * kCacheLine) == 0 ? pitch + kCacheLine : pitch; }

}  // namespace

const ProductInstruction* instruction_of(const ir::Op& op, const Target& target) {
  const bool may_have_one = op.kind == ir::OpKind::Dot || op.kind == ir::OpKind::Pack;
  return may_have_one && !op.attributes.text.empty() ? &target.products[op.attributes.step] : nullptr;
}

const Target& plainest_target(const ir::Program& program, const Target& target) {
  if (target.extends.empty()) return target;
  bool may_be_narrow = false;
  ir::walk(program.body, [&](const ir::Op& op) {
    may_be_narrow |= op.kind == ir::OpKind::Dot && program.type(op.operands[0]).dtype == DType::BF16 &&
                     program.type(op.operands[1]).dtype == DType::BF16;
  });
  return may_be_narrow ? target : find_target(target.extends);
}

std::optional<NarrowChoice> choose_narrow(const ir::Program& program, const std::vector<const ir::Op*>& definitions,
                                          std::array<ir::Value, 2> operands, const DotShape& shape,
                                          const Target& target) {
  if (shape.result.rows <= kMaxThinRows || shape.result.cols == 1 || shape.depth < kMinNarrowDepth) return {};
  if (program.type(operands[0]).dtype != DType::BF16 || program.type(operands[1]).dtype != DType::BF16) return {};
  for (int row = 0; row < target.products.size(); ++row) {
    const ProductInstruction& instruction = target.products[row];
    const ir::Value left = before_cast(program, definitions, operands[0], instruction.left);
    const ir::Value right = before_cast(program, definitions, operands[1], instruction.right);
    if (left && right && (is_float(instruction.sums) || shape.depth <= kMaxIntegerDepth))
      return NarrowChoice{{left, right}, {.step = row, .text = std::string(instruction.name)}};
  }
  return {};
}

NarrowPack::NarrowPack(const ir::Program& program, const ir::Op& pack, const Target& target)
    : instruction(*instruction_of(pack, target)),
      lanes(target.lanes),
      is_turned(pack.attributes.transpose_a),
      panel_cols(pack.attributes.span),
      dtype(panel_cols > 0 ? instruction.right : instruction.left),
      depth(program.type(pack.operands[0]).extent(is_turned)),
      width(program.type(pack.operands[0]).extent(!is_turned)),
      group_pitch(instruction.group_bytes()),
      width_pitch(instruction.group_bytes()) {
  const int64_t along_depth = round_up(int64_t{depth} * bytes_of(dtype), 4 * lanes);
  const int64_t groups = round_up(int64_t{depth} * bytes_of(dtype), 4 * kGroup) / instruction.group_bytes();
  if (panel_cols > 0) {
    group_pitch *= panel_cols;
    first_sums = groups * group_pitch;
    panel_pitch = first_sums + 4 * panel_cols;
    staging = kStart + ceil_div(width, panel_cols) * panel_pitch;
    staging_pitch = is_turned ? uncrowded(along_depth) : 0;
    bytes = staging + lanes * staging_pitch;
  } else if (is_turned) {
    width_pitch = uncrowded(along_depth);
    bytes = kStart + width * width_pitch;
  } else {
    group_pitch = uncrowded(round_up(width, lanes) * width_pitch);
    bytes = kStart + groups * group_pitch;
  }
}

ir::Type NarrowPack::type() const { return ir::Type::tile(DType::I32, ceil_div(bytes, kCacheLine), kCacheLine / 4); }

int NarrowPack::granule(int side) const {
  if (side == 0) return is_turned ? 4 * lanes / bytes_of(dtype) : kDepthGranule;
  return is_turned ? 1 : lanes;
}

}  // namespace zellige::cpu
