#include "linear/norm.h"

#include <algorithm>

#include "linear/product.h"

namespace zellige::linear {

using namespace lang;

Shape Norm::out_shape() const {
  Shape shape = shape_of(x);
  shape.back() = width();
  return shape;
}

Array multiply_out(const Site& site, const Norm& norm) {
  Array rows = site.scratch(DType::F32, norm.out_shape());
  const int rank = std::max(norm.x.rank, 2);
  run(site, Product{with_rank(rows, rank), with_rank(norm.x, rank), with_rank(*norm.w, rank)});
  return rows;
}

void fold_rows(ArrayView& x, NormOutputs& outputs, std::optional<ArrayView>& other) {
  std::vector<ArrayView*> arrays = {&x, &outputs.out};
  for (std::optional<ArrayView>* array : {&outputs.mean, &outputs.rstd, &other})
    if (*array) arrays.push_back(&**array);
  fold_leading_axes(arrays, x.rank - 1);
}

Expr RowBlock::load(const Ref& array, const Expr& col, int cols) const {
  return whole(cast(array.load(tile(col, cols)), DType::F32));
}

RowBlocks::RowBlocks(const Ref& x, int rows) : rows_(rows) {
  for (int axis = 0; axis < x.rank() - 1; ++axis) sizes_.push_back(x.size(axis));
  sizes_.back() = ceil_div(sizes_.back(), rows);
}

RowBlock RowBlocks::operator[](const Expr& number) const {
  Place place = unravel(number, sizes_);
  const Expr start = place.back() * rows_;
  place.pop_back();
  return {place, start, rows_};
}

void grid_of_rows(const Ref& x, int rows, const std::function<void(const RowBlock&)>& body, const Schedule& schedule) {
  std::vector<Tiling> axes;
  axes.reserve(x.rank() - 1);
  for (int axis = 0; axis < x.rank() - 1; ++axis) axes.push_back(tiled(x.size(axis), axis == x.rank() - 2 ? rows : 1));
  const auto one_block = [&](const std::vector<TileRange>& at) {
    Place place;
    for (size_t axis = 0; axis + 1 < at.size(); ++axis) place.push_back(at[axis].start);
    body({place, at.back().start, rows});
  };
  grid(axes, one_block, schedule);
}

Expr load_columns(const Ref& vector, const Expr& col, int count) {
  return whole(cast(vector.load({cols(col, count)}), DType::F32));
}

}  // namespace zellige::linear
