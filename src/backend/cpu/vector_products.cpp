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
    const int axis = contracted[matrix];
    const Type shape = program_.type(dot.operands[matrix]).with_dtype(DType::F32);
    if (is_matrix(type) || !is_matrix(shape) || shape.extent(axis) < kMinDepth || !is_computed(dot.operands[matrix]))
      return {};

    Value vector = widened(dot.operands[1 - matrix]);
    if (contracted[1 - matrix] != axis) vector = transposed(vector);
    const Value products = append(program_, ops_, {Mul, {widened(dot.operands[matrix]), vector}}, shape);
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

  // Bytes are exact in the 16-bit floats, so they need not go by way of one.
  Value widened(Value tile) {
    const Type type = program_.type(tile).with_dtype(DType::F32);
    if (program_.type(tile) == type) return tile;
    const Op* op = index_.definition(tile);
    if (op != nullptr && op->kind == Cast && bytes_of(program_.type(op->operands[0]).dtype) == 1)
      tile = op->operands[0];
    return append(program_, ops_, {Cast, {tile}}, type);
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
