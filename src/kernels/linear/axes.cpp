#include "linear/axes.h"

#include <algorithm>

namespace zellige::linear {
namespace {

bool is_possible(const Fold& fold) {
  const ArrayView& array = *fold.array;
  const int64_t outer = array.shape[fold.outer], inner = array.shape[fold.inner];
  if (outer <= 1 || inner <= 1) return true;
  return outer * inner <= kMaxAxisSize && array.strides[fold.outer] == inner * array.strides[fold.inner];
}

Shape declared_shape(ArrayType array, int64_t last) {
  Shape shape(array.rank, lang::kAnySize);
  shape.back() = last;
  return shape;
}

}  // namespace

Shape shape_of(const ArrayView& array, int without_last) {
  return {array.shape.begin(), array.shape.begin() + array.rank - without_last};
}

ArrayView with_rank(ArrayView array, int rank) {
  while (array.rank < rank) array = array.insert_axis(0);
  return array;
}

void remove_axis(ArrayView& array, int axis) {
  std::shift_left(array.shape.begin() + axis, array.shape.end(), 1);
  std::shift_left(array.strides.begin() + axis, array.strides.end(), 1);
  --array.rank;
}

bool try_to_fold(const std::vector<Fold>& folds) {
  if (!std::ranges::all_of(folds, is_possible)) return false;
  for (const auto& [array, outer, inner] : folds) {
    if (array->shape[inner] == 1) array->strides[inner] = array->strides[outer];
    array->shape[inner] *= array->shape[outer];
    array->shape[outer] = 1;
  }
  return true;
}

void fold_leading_axes(const std::vector<ArrayView*>& arrays, int axes) {
  if (axes == 0) {
    for (ArrayView* array : arrays) *array = array->insert_axis(0);
  }
  for (int axis = axes - 2; axis >= 0; --axis) {
    std::vector<Fold> folds;
    folds.reserve(arrays.size());
    for (ArrayView* array : arrays) folds.push_back({array, axis, axis + 1});
    if (!try_to_fold(folds)) continue;
    for (ArrayView* array : arrays) remove_axis(*array, axis);
  }
}

lang::Ref input_like(const std::string& name, ArrayType array, int64_t last) {
  return lang::input(name, array.dtype, declared_shape(array, last));
}

lang::Ref output_like(const std::string& name, ArrayType array, int64_t last) {
  return lang::output(name, array.dtype, declared_shape(array, last));
}

std::optional<lang::Ref> optional_input(const std::string& name, std::optional<ArrayType> array, int64_t last) {
  return array ? std::optional(input_like(name, *array, last)) : std::nullopt;
}

std::optional<lang::Ref> optional_output(const std::string& name, std::optional<ArrayType> array, int64_t last) {
  return array ? std::optional(output_like(name, *array, last)) : std::nullopt;
}

lang::Expr product_of(const Place& sizes) {
  lang::Expr product = 1;
  for (const lang::Expr& size : sizes) product = product * size;
  return product;
}

Place unravel(lang::Expr index, const Place& sizes) {
  Place place(sizes.size(), 0);
  for (size_t axis = sizes.size(); axis-- > 1;) {
    place[axis] = lang::trunc_rem(index, sizes[axis]);
    index = lang::trunc_div(index, sizes[axis]);
  }
  if (!place.empty()) place[0] = index;
  return place;
}

std::vector<lang::Index> at(const Place& leading, const std::vector<lang::Index>& last) {
  std::vector<lang::Index> indices(leading.begin(), leading.end());
  indices.insert(indices.end(), last.begin(), last.end());
  return indices;
}

}  // namespace zellige::linear
