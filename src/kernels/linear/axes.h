// Leading axes. The host folds away as many as the strides allow, and a kernel counts through the rest.
#pragma once

#include <cstdint>
#include <vector>

#include "zellige/cache.h"
#include "zellige/signature.h"

namespace zellige::linear {

using Shape = std::vector<int64_t>;

Shape shape_of(const ArrayView& array, int without_last = 0);
ArrayView with_rank(ArrayView array, int rank);  // by leading axes of size 1
void remove_axis(ArrayView& array, int axis);    // of size 1

// Makes `inner` count through `outer` too, which is left with size 1.
struct Fold {
  ArrayView* array;
  int outer, inner;
};
// Does all the folds, or none if the strides rule one out.
bool try_to_fold(const std::vector<Fold>& folds);

// The arrays share their first `axes` axes. Leaves at least one of those, and as few as it can.
void fold_leading_axes(const std::vector<ArrayView*>& arrays, int axes);

// The rest is for tracing.
using Place = std::vector<lang::Expr>;

// Declares a parameter of this array's dtype and rank. The size of its last axis may be pinned.
lang::Ref input_like(const std::string& name, ArrayType array, int64_t last = lang::kAnySize);
lang::Ref output_like(const std::string& name, ArrayType array, int64_t last = lang::kAnySize);
// The same, if there is such an array.
std::optional<lang::Ref> optional_input(const std::string& name, std::optional<ArrayType> array,
                                        int64_t last = lang::kAnySize);
std::optional<lang::Ref> optional_output(const std::string& name, std::optional<ArrayType> array,
                                         int64_t last = lang::kAnySize);

lang::Expr product_of(const Place& sizes);
Place unravel(lang::Expr index, const Place& sizes);  // in row-major order
std::vector<lang::Index> at(const Place& leading, const std::vector<lang::Index>& last);

}  // namespace zellige::linear
