// How the planner and attention, both kernels, come by positions. Each is bounded here, so that the compiler can prove
// that arithmetic on them fits 32 bits.
#pragma once

#include <optional>
#include <vector>

#include "zellige/masks.h"
#include "zellige/signature.h"

namespace zellige::masking {

// `x` is known to be a position already.
inline lang::Expr as_position(const lang::Expr& x) { return cast(x, DType::I64) & (kMaxLength - 1); }
inline lang::Expr as_length(const lang::Expr& x) { return clamp(cast(x, DType::I64), 0, kMaxLength); }

// A word of a bit tile in which only the first `count` keys are visible.
inline lang::Expr lowest_bits(const lang::Expr& count) { return (1 << cast(clamp(count, 0, 32), DType::I32)) - 1; }

inline std::optional<DType> dtype_of(const std::optional<ArrayView>& array) {
  return array ? std::optional(array->dtype) : std::nullopt;
}

// q_offset: one number, or an array with one for each sample.
struct Offset {
  int64_t number = 0;
  std::optional<ArrayView> array;  // [B]

  std::optional<DType> dtype() const { return dtype_of(array); }
  Argument argument() const { return array ? Argument(*array) : Argument(number); }
  std::optional<int64_t> known() const { return array ? std::nullopt : std::optional(number); }
};

// Declares the kernel parameter `q_offset`, which takes an Offset's argument.
class OffsetParameter {
 public:
  explicit OffsetParameter(std::optional<DType> dtype) {
    if (dtype) {
      array_ = lang::input("q_offset", *dtype, {lang::kAnySize});
    } else {
      number_ = lang::parameter("q_offset", DType::I32);
    }
  }

  lang::Expr of(const lang::Expr& b) const {
    return clamp(cast(array_ ? array_->at({b}) : number_, DType::I64), -kMaxOffset, kMaxOffset);
  }

  // The host has checked a number.
  lang::Expr is_out_of_range(const lang::Expr& b) const {
    return array_ ? cast(array_->at({b}), DType::I64) != of(b) : lang::Expr(false);
  }

 private:
  std::optional<lang::Ref> array_;
  lang::Expr number_ = 0;
};

}  // namespace zellige::masking
