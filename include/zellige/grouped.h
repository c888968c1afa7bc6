// Products in which each group of rows has its own matrix, as in a mixture of experts. See docs/grouped.md.
//
// x is [T, K] and w is [G, K, N], each float32, bfloat16 or float16 with any strides. group_sizes is int32 or int64
// [G], on the same device: the first group_sizes[0] rows of x are multiplied by w[0], the next by w[1], and so on.
// Rows past the last group give zeros. A size that is negative, or runs past x, is refused on the host. On a GPU the
// call waits for nothing, and all of its results are NaN.
#pragma once

#include <optional>

#include "zellige/array.h"

namespace zellige {

// The result is [T, N], in the dtype that x and w share, or else float32.
Array grouped_matmul(const ArrayView& x, const ArrayView& w, const ArrayView& group_sizes, const Stream& stream = {});
// `out` may have any of the three dtypes.
void grouped_matmul_into(const ArrayView& out, const ArrayView& x, const ArrayView& w, const ArrayView& group_sizes,
                         const Stream& stream = {});

// Each has the shape and dtype of what it is the gradient of. One that is left out is not computed.
struct GroupedGradientViews {
  std::optional<ArrayView> x, w;
};

void grouped_matmul_backward_into(const GroupedGradientViews& gradients, const ArrayView& cotangent, const ArrayView& x,
                                  const ArrayView& w, const ArrayView& group_sizes, const Stream& stream = {});

}  // namespace zellige
