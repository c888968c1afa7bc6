#include "backend/cpu/products.h"

#include "backend/cpu/elementwise.h"

namespace zellige::cpu {
namespace {

Expr vpdpbusd(Expr sums, Expr left, Expr right) {
  return sums.builder->intrinsic_on_bits("llvm.x86.avx512.vpdpbusd.512", {}, {sums, left, right}, sums.type());
}

Expr vpdpwssd(Expr sums, Expr left, Expr right) {
  return sums.builder->intrinsic_on_bits("llvm.x86.avx512.vpdpwssd.512", {}, {sums, left, right}, sums.type());
}

Expr vpmaddwd(Expr sums, Expr left, Expr right) {
  return sums + sums.builder->intrinsic_on_bits("llvm.x86.avx2.pmadd.wd", {}, {left, right}, sums.type());
}

Expr vdpbf16ps(Expr sums, Expr left, Expr right) {
  return sums.builder->intrinsic_on_bits("llvm.x86.avx512bf16.dpbf16ps.512", {}, {sums, left, right}, sums.type());
}

template <bool is_signed>
Expr neon_dot(Expr sums, Expr left, Expr right) {
  Builder& builder = *sums.builder;
  return builder.intrinsic_on_bits(is_signed ? "llvm.aarch64.neon.sdot" : "llvm.aarch64.neon.udot",
                                   {sums.type(), builder.type_of(DType::I8, 16)}, {sums, left, right}, sums.type());
}

Expr bfmmla(Expr sums, Expr left, Expr right) {
  return sums.builder->intrinsic_on_bits("llvm.aarch64.neon.bfmmla", {}, {sums, left, right}, sums.type());
}

template <ProductInstruction::Emitter emit>
Expr with_operands_swapped(Expr sums, Expr left, Expr right) {
  return emit(sums, right, left);
}

Expr half_of_pairs(Expr pairs, int which) {
  return pairs.builder->bit_cast(which == 0 ? pairs << 16 : pairs & -0x10000, DType::F32);
}

// vdpbf16ps is two fused multiply-adds, of which the one on the pair's second elements comes first.
template <bool flushes>
Expr vdpbf16ps_in_float32(Expr sums, Expr left, Expr right) {
  const auto flushed = [](Expr x) { return flushes ? select(emit_abs(x) < 0x1p-126, x * 0.0, x) : x; };
  for (const int which : {1, 0}) {
    sums = flushed(
        sums.builder->multiply_add(flushed(half_of_pairs(left, which)), flushed(half_of_pairs(right, which)), sums));
  }
  return sums;
}

// A sum that is not exact goes to the neighbour whose last bit is 1.
Expr add_rounding_to_odd(Expr a, Expr b) {
  Builder& builder = *a.builder;
  const Expr nearest = a + b, from_b = nearest - a, lost = (a - (nearest - from_b)) + (b - from_b);
  const Expr bits = builder.bit_cast(nearest, DType::I32);
  const Expr truncated = bits + ((bits ^ builder.bit_cast(lost, DType::I32)) >> 31);
  return select(emit_abs(lost) > 0.0, builder.bit_cast(truncated | 1, DType::F32), nearest);
}

Expr bfmmla_in_float32(Expr sums, Expr left, Expr right) {
  Builder& builder = *sums.builder;
  for (const int pair : {0, 1}) {
    const Expr a = builder.shuffle(left, left, {pair, pair, 2 + pair, 2 + pair});
    const Expr b = builder.shuffle(right, right, {pair, 2 + pair, pair, 2 + pair});
    const auto product = [&](int which) { return half_of_pairs(a, which) * half_of_pairs(b, which); };
    sums = add_rounding_to_odd(sums, add_rounding_to_odd(product(0), product(1)));
  }
  return sums;
}

// The right operand's elements are signed.
template <int bits, bool is_left_signed>
Expr integer_products_in_int32(Expr sums, Expr left, Expr right) {
  for (int above = 0; above < 32; above += bits) {
    const auto element = [&](Expr words) { return (words << above) >> (32 - bits); };
    sums = sums + (is_left_signed ? element(left) : element(left) & ((1 << bits) - 1)) * element(right);
  }
  return sums;
}

template <ProductInstruction::Emitter bytes, ProductInstruction::Emitter int16, ProductInstruction::Emitter bfloat16>
ProductTable avx512_products() {
  using enum DType;
  static constexpr ProductInstruction kRows[] = {
      {"vpdpbusd", U8, I8, I32, 4, 0.25, bytes},
      {"vpdpbusd", I8, U8, I32, 4, 0.25, with_operands_swapped<bytes>},
      {"vpdpbusd", I8, I8, I32, 4, 0.25, bytes, nullptr, 1, true},
      {"vpdpwssd", I16, I16, I32, 2, 0.5, int16},
      {"vdpbf16ps", BF16, BF16, F32, 2, 0.5, bfloat16, vdpbf16ps_in_float32<false>}};
  return kRows;
}

}  // namespace

ProductTable avx2_products() {
  using enum DType;
  static constexpr ProductInstruction kRows[] = {{"vpmaddwd", I16, I16, I32, 2, 0.67, vpmaddwd}};
  return kRows;
}

ProductTable avx512_bf16_products() { return avx512_products<vpdpbusd, vpdpwssd, vdpbf16ps>(); }
ProductTable avx512_vnni_products() { return avx512_bf16_products().first(avx512_bf16_products().size() - 1); }

ProductTable modelled_avx512_bf16_products() {
  return avx512_products<integer_products_in_int32<8, false>, integer_products_in_int32<16, true>,
                         vdpbf16ps_in_float32<true>>();
}

// The costs follow from how many products each has. They have not been timed.
ProductTable neon_bf16_products() {
  using enum DType;
  static constexpr ProductInstruction kRows[] = {{"sdot", I8, I8, I32, 4, 0.25, neon_dot<true>},
                                                 {"udot", U8, U8, I32, 4, 0.25, neon_dot<false>},
                                                 {"bfmmla", BF16, BF16, F32, 4, 0.25, bfmmla, bfmmla_in_float32, 2}};
  return kRows;
}

}  // namespace zellige::cpu
