#include <algorithm>
#include <utility>

#include "backend/cpu/orient.h"
#include "backend/cpu/prepare.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::Type;
using ir::Value;
using enum ir::OpKind;

constexpr int kMinDepth = 16;

class ProductRewriter {
 public:
  ProductRewriter(ir::Program& program, const ir::Block& block) : program_(program), index_(block) {}

  // The ops that stand for a dot, or none if it stays.
  std::vector<Op> rewrite(const Op& dot) {
    const Type type = program_.type(dot.result());
    const int matrix = type.cols() == 1 ? 0 : 1;
    const int contracted[] = {!dot.attributes.transpose_a, dot.attributes.transpose_b};
    int axis = contracted[matrix];
    Type shape = program_.type(dot.operands[matrix]).with_dtype(DType::F32);
    if (is_matrix(type) || !is_matrix(shape) || shape.extent(axis) < kMinDepth) return {};
    if (!is_computed(dot.operands[matrix]) && !adds_rows_of_bytes(dot.operands[matrix], axis)) return {};

    Value factor = dot.operands[matrix];
    if (const Value plain = filled_before_transposing(factor)) {
      factor = plain;
      axis = 1 - axis;
      std::ranges::reverse(shape.shape);
    }
    Value vector = widened(dot.operands[1 - matrix]);
    if (contracted[1 - matrix] != axis) vector = transposed(vector);
    const Value products = append(program_, ops_, {Mul, {widened(factor), vector}}, shape);
    Type reduced = shape;
    reduced.shape[axis] = 1;
    Value sums =
        append(program_, ops_, {Reduce, {products}, {}, {.axis = axis, .text = kFromDot}, {}, dot.line}, reduced);
    if (reduced != type) sums = transposed(sums);
    if (dot.operands.size() > 2) append(program_, ops_, {Add, {sums, dot.operands[2]}}, type);
    return std::exchange(ops_, {});
  }

 private:
  // A dot widens floats and bytes itself.
  bool is_computed(Value tile) const {
    const Op* op = index_.definition(tile);
    if (op == nullptr) return false;
    if (fills_padding(*op)) return is_computed(op->blocks[1].yields[0]);
    if (op->kind != Transpose && op->kind != Cast) return is_elementwise(op->kind) || op->kind == Shuffle;
    const DType from = program_.type(op->operands[0]).dtype;
    return (op->kind == Cast && !is_float(from) && bytes_of(from) > 1) || is_computed(op->operands[0]);
  }

  // Where the contracted axis runs across memory, a sum of bytes is faster than a dot, and steadier.
  bool adds_rows_of_bytes(Value tile, int axis) const {
    const Op* cast = index_.definition(tile);
    const Op* load = cast != nullptr && cast->kind == Cast ? index_.definition(cast->operands[0]) : nullptr;
    if (load == nullptr || load->kind != Load) return false;
    const Type& array = program_.type(load->operands[0]);
    const int kept = axis == 0 ? load->attributes.col_axis : load->attributes.row_axis;
    return is_integer(array.dtype) && kept == array.unit_axis;
  }

  // In `x @ (w * s).T`, the branch that fills the padding hides the transposition, which would part the loop in two.
  // This gives the same branch on `w * s`, or none if the tile is no such thing.
  Value filled_before_transposing(Value tile) {
    const Op* fill = index_.definition(tile);
    const Op* turn = fill != nullptr && fills_padding(*fill) ? index_.definition(fill->blocks[1].yields[0]) : nullptr;
    if (turn == nullptr || turn->kind != Transpose) return {};
    std::map<Value, Value> turned{{turn->result(), turn->operands[0]}};
    const auto try_to_turn = [&](Value& value) {
      const bool can = turned.contains(value);
      if (can) value = turned[value];
      return can || program_.type(value).is_scalar();
    };
    Op branch{If, fill->operands, {}, {}, {{{}, {}, fill->blocks[0].yields}, {{}, {}, turn->operands}}};
    for (Op op : fill->blocks[0].ops) {
      if (!std::ranges::all_of(op.operands, try_to_turn)) return {};
      const Value original = op.result();
      Type type = program_.type(original);
      std::ranges::reverse(type.shape);
      if (op.kind == Iota) op.attributes.axis = 1 - op.attributes.axis;
      turned[original] = append(program_, branch.blocks[0].ops, std::move(op), type);
    }
    if (!try_to_turn(branch.blocks[0].yields[0])) return {};
    return append(program_, ops_, std::move(branch), program_.type(turn->operands[0]));
  }

  Value widened(Value tile) {
    const Type type = program_.type(tile).with_dtype(DType::F32);
    return program_.type(tile) == type ? tile : append(program_, ops_, {Cast, {tile}}, type);
  }

  Value transposed(Value vector) {
    const Type type = program_.type(vector);
    return append(program_, ops_, {Transpose, {vector}}, Type::tile(type.dtype, type.cols(), type.rows()));
  }

  ir::Program& program_;
  const BlockIndex index_;
  std::vector<Op> ops_;
};

}  // namespace

void sum_vector_products(ir::Program& grid) {
  for_each_block_with(Dot, grid.body, [&](ir::Block& block) {
    ProductRewriter rewriter(grid, block);
    replace_ops(block, Dot, [&](const Op& dot) { return rewriter.rewrite(dot); });
  });
}

}  // namespace zellige::cpu
