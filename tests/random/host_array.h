#pragma once

#include <string>
#include <vector>

#include "dice.h"
#include "ir/ir.h"
#include "zellige/array.h"

namespace zellige::test {

inline constexpr int kSmall = 3;

// An integer from -kSmall to kSmall, or 0 to kSmall if the dtype has no sign.
ir::Scalar small_value(Dice& dice, DType dtype);
// Often an extreme, a fraction, an infinity or NaN.
ir::Scalar wild_value(Dice& dice, DType dtype);

// Random data in a random layout, with gaps and margins that nothing may change. Copies are deep.
class HostArray {
 public:
  enum class Layout : uint8_t {
    Aligned,   // what TMA needs
    Ragged,    // has a unit axis, but any base and padding
    Strided,   // any steps, negative ones too
    Repeated,  // the same with one stride of 0, so that it cannot be written
  };

  // `inner` is the axis with the smallest stride.
  HostArray(Dice& dice, DType dtype, const std::vector<int64_t>& shape, Layout layout, int inner, bool wild);

  ArrayView view();
  // Empty if the memory of both holds the same values. Zeros of both signs are the same, and so are all NaNs.
  std::string difference(const HostArray& expected) const;
  std::string describe() const;

 private:
  struct alignas(16) Chunk {
    unsigned char bytes[16];
  };

  ir::Scalar element(int64_t position) const;
  std::string name_position(int64_t position) const;

  DType dtype_;
  std::vector<int64_t> shape_, strides_;
  int64_t first_ = 0, length_ = 0;  // in elements of the memory
  std::vector<Chunk> memory_;
};

}  // namespace zellige::test
