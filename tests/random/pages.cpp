#include <algorithm>

#include "generator.h"

namespace zellige::test {

using enum ir::OpKind;
using enum DType;

// Arrays hold small integers of both signs, so a table's entries are often no page.
ir::Value Generator::load_pages(const Type& type) {
  using Layout = HostArray::Layout;
  const int side = dice_.percent(80) ? 0 : 1, length = type.extent(side), width = type.extent(1 - side);
  const int64_t slots = dice_.pick({1, 3, 8, 8, 16, 16, 16, 32, length, 2 * length});
  const int pages = dice_.percent(20) ? 1 : 0;
  const bool has_across = width > 1 || dice_.percent(50);

  std::vector<int64_t> shape(pages + 2, 2);
  shape[pages] = dice_.pick({3, 9, 9});
  shape[pages + 1] = slots;
  if (dice_.percent(40)) shape.push_back(2);
  if (has_across) shape.push_back(dice_.pick({width, width, width, width + 8, std::max(width - 3, 1)}));
  const int rank = static_cast<int>(shape.size()), across = has_across ? rank - 1 : ir::kNoAxis;
  const auto add_input = [&](DType dtype, const std::vector<int64_t>& sizes, const std::vector<int64_t>& declared,
                             int inner, bool wild) {
    const Layout layout =
        dice_.percent(tensor_ ? 85 : 40) ? Layout::Aligned : dice_.pick({Layout::Ragged, Layout::Strided});
    inputs_.emplace_back(HostArray(dice_, dtype, sizes, layout, inner, wild));
    return ArrayInfo{parameter(Type::array(dtype, declared), wild ? kWild : kSmall), sizes};
  };
  std::vector<int64_t> declared = shape;
  for (int axis = 0; axis < rank; ++axis)
    if (axis != pages + 1 && dice_.percent(60)) declared[axis] = ir::kDynamic;
  ArrayInfo array = add_input(type.dtype, shape, declared, dice_.percent(85) ? across : pages + 1, dice_.percent(10));
  if (dice_.percent(15)) add_view(array, ViewSlice, {view_start(0, 2)}, {.axis = pages, .step = 1}, {shape[pages]});

  std::vector<int64_t> entries(dice_.pick({0, 1, 1, 2}), 2);
  entries.push_back(dice_.pick({1, 2, 3}) * length / slots + dice_.pick({0, 1, 1}));
  ArrayInfo table = add_input(dice_.pick({I32, I32, I64}), entries, std::vector(entries.size(), ir::kDynamic),
                              static_cast<int>(entries.size()) - 1, dice_.percent(10));
  if (dice_.percent(30)) table = through_views(table);
  if (table.shape.empty()) add_view(table, ViewReshape, {}, {}, {1});

  Values operands = {array.value};
  for (int axis = 0; axis < rank; ++axis) {
    if (axis == pages + 1)
      operands.push_back(dice_.percent(50) ? with_number(Mul, with_number(Mod, index_scalar(), 2), length)
                                           : origin(2 * length + 2, length));
    else if (axis != pages)
      operands.push_back(axis == across && dice_.percent(70) ? number(I32, 0)
                                                             : origin(shape[axis], axis == across ? width : 1));
  }
  for (const int extent : {type.rows(), type.cols()}) operands.push_back(valid_extent(array, ir::kNoAxis, {}, extent));
  operands.push_back(table.value);
  const int span = static_cast<int>(table.shape.size()) - 1;
  for (int axis = 0; axis < span; ++axis) operands.push_back(origin(table.shape[axis], 1));
  return emit(LoadPages, operands, type, bound(array.value),
              {.axis = pages,
               .row_axis = side == 0 ? pages + 1 : across,
               .col_axis = side == 0 ? across : pages + 1,
               .span = span});
}

}  // namespace zellige::test
