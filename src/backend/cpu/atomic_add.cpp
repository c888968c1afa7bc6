// An atomic instruction for each element would cost twenty times the addition. So memory is cut into stripes, each with
// a lock of the launch, and a row is added as vectors while its stripe is held. No thread ever holds two.
#include <bit>

#include "backend/cpu/compile.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

constexpr int kStripeBits = 12;
constexpr int kElementBytes = 4;

Expr lock_of(const Context& context, Expr stripe) {
  constexpr auto kGoldenRatio = static_cast<int64_t>(0x9E3779B97F4A7C15);  // scatters neighbouring stripes
  constexpr int kLockBits = std::countr_zero(unsigned{kLocks});
  const Expr number = context.builder.binary(LLVMLShr, stripe * kGoldenRatio, stripe.like(64 - kLockBits));
  return context.builder.advance(context.locks, number * int{sizeof(int32_t)});
}

void add_elements(const Context& context, Expr to, Expr from, Expr count, DType dtype) {
  Builder& builder = context.builder;
  const auto add = [&](Expr element, int lanes) {
    const Expr offset = element * kElementBytes, sum = builder.advance(to, offset);
    builder.store(sum, builder.load(sum, dtype, lanes) + builder.load(builder.advance(from, offset), dtype, lanes));
  };
  const int lanes = context.target.lanes;
  const Expr vectors = count / lanes;
  builder.loop(count.like(0), vectors, [&](Expr vector) { add(vector * lanes, lanes); });
  builder.loop(vectors * lanes, count, [&](Expr element) { add(element, 1); });
}

}  // namespace

void emit_locked_add(const Context& context, Expr to, Expr from, Expr bytes, DType dtype) {
  Builder& builder = context.builder;
  const Expr start = builder.cast(LLVMPtrToInt, to, builder.type_of(DType::I64));
  // An element belongs to the stripe of its first byte.
  const auto first_element_of = [&](Expr stripe) {
    return at_most(at_least((stripe << kStripeBits) - start + (kElementBytes - 1), 0), bytes) / kElementBytes;
  };
  builder.loop(start >> kStripeBits, ((start + bytes - 1) >> kStripeBits) + 1, [&](Expr stripe) {
    const Expr first = first_element_of(stripe), offset = first * kElementBytes;
    builder.while_locked(lock_of(context, stripe), [&] {
      add_elements(context, builder.advance(to, offset), builder.advance(from, offset),
                   first_element_of(stripe + 1) - first, dtype);
    });
  });
}

}  // namespace zellige::cpu
