// The instructions that multiply elements narrower than float32. Each target lists those that beat its float32
// multiply-add, and a dot takes the first that holds its operands. A new one is a row in products.cpp and an emitter.
//
// Each takes a group of neighbours along the contracted axis from both operands, and adds their products to one sum.
// With a depth of 2, a 32-bit word holds a pair:
//
//   sums[c] += left[k] * right[k][c] + left[k + 1] * right[k + 1][c]
#pragma once

#include <span>
#include <string_view>

#include "backend/cpu/builder.h"

namespace zellige::cpu {

struct ProductInstruction {
  // The operands are vectors of int32 words, whatever those hold.
  using Emitter = Expr (*)(Expr sums, Expr left, Expr right);

  std::string_view name;
  DType left, right, sums;
  int depth;    // elements in a group
  double cost;  // of a product, as a share of float32's on the same CPU
  Emitter emit;
  // If the instruction takes subnormals as zero: the same roundings in the same order, by instructions that do not.
  Emitter emit_without_flushing = nullptr;
  // With 1, `left` has one group in every lane. With 2, each operand has two groups of 64 bits, and the sums are 2 x 2.
  int rows = 1;
  bool offsets_left = false;  // it wants unsigned bytes there, so they get 128 more, and the sums start lower

  int group_bytes() const { return depth * bytes_of(left); }
};

using ProductTable = std::span<const ProductInstruction>;  // the cheapest first

ProductTable avx2_products();
ProductTable avx512_vnni_products();
ProductTable avx512_bf16_products();
ProductTable modelled_avx512_bf16_products();  // in instructions that every CPU has
ProductTable neon_bf16_products();

}  // namespace zellige::cpu
