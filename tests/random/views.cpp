#include "ir/views.h"

#include <algorithm>

#include "generator.h"

namespace zellige::test {

using enum ir::OpKind;
using enum DType;

// No view but a pick touches the slot axis, so an index still keeps to its own memory. The sizes need not fit together.
Generator::ArrayInfo Generator::through_views(ArrayInfo array) {
  for (int count = dice_.between(1, 4); count > 0 && !array.shape.empty(); --count) {
    const int rank = static_cast<int>(array.shape.size()), axis = dice_.below(rank);
    const int64_t size = array.shape[axis];
    const auto is_side = [&](int other) { return other == array.row_axis || other == array.col_axis; };
    const auto is_slot = [&](int other) { return array.role == Role::Owned && other == array.slot_axis; };
    const int choice = dice_.below(100);
    if (choice < 20) {
      add_view(array, ViewPermute, {}, {.order = dice_.permutation(rank)}, {});
    } else if (is_slot(axis) || (choice < 45 && !is_side(axis))) {
      add_view(array, ViewPick, {is_slot(axis) ? counters_[0] : view_start(0, size)}, {.axis = axis}, {});
    } else if (choice < 60) {
      const int step = dice_.pick({1, 1, 1, 2, 3, -1, -2});
      const int64_t skipped = dice_.pick({0, 0, 0, 1, 8, -2}), fitting = (size - skipped - 1) / std::abs(step) + 1;
      const Value start = view_start(step > 0 ? skipped : size - 1 - skipped, 3);
      add_view(array, ViewSlice, {start}, {.axis = axis, .step = step}, {fitting + dice_.pick({0, 0, 0, 0, -3, 2})});
    } else if (choice < 75 && rank < 6) {
      const int64_t inner = dice_.pick<int64_t>({1, 2, 8, size, size / 2, size / 2});
      add_view(array, ViewReshape, {}, {.axis = axis, .span = 1}, {size / std::max<int64_t>(inner, 1), inner});
    } else if (choice < 92 && axis + 1 < rank && !is_slot(axis + 1) && !(is_side(axis) && is_side(axis + 1))) {
      add_view(array, ViewReshape, {}, {.axis = axis, .span = 2}, {size * array.shape[axis + 1]});
    } else if (choice >= 92 && !is_slot(rank - 1)) {
      add_view(array, ViewSwizzle, {}, {.axis = dice_.percent(70) ? 0 : axis, .span = dice_.pick({32, 64, 128})}, {});
    }
  }
  return array;
}

// The access once for each start of a slice with a step, as in x[r, 0::2] and x[r, 1::2]. Gives what they load.
Generator::Values Generator::by_steps(ir::Op access, const ArrayInfo& array, const Type& tile) {
  const int axis = static_cast<int>(array.shape.size()) - 1, step = dice_.pick({2, 2, 3, 4});
  const int64_t first = dice_.pick({0, 0, 0, 1, 4}), size = array.shape[axis] / step + dice_.pick({0, 0, 1});
  Values loaded;
  for (const int phase : dice_.permutation(step)) {
    const ir::Attributes slice{.axis = axis, .step = step};
    const Type view = ir::view_type(ViewSlice, type(array.value), slice, {&size, 1});
    access.operands[0] = emit(ViewSlice, {array.value, number(I64, first + phase)}, view, bound(array.value), slice);
    if (access.kind == Load) {
      loaded.push_back(emit(Load, access.operands, tile, bound(array.value), access.attributes));
      if (fuel_ > 0 && dice_.percent(15)) statements(1);
    } else {
      append(access);
      access.operands.back() = value(tile);
    }
  }
  return loaded;
}

// `first`, or one of `choices` positions from it on that the grid picks.
ir::Value Generator::view_start(int64_t first, int64_t choices) {
  const DType dtype = dice_.pick({I32, I64});
  if (dice_.percent(55)) return number(dtype, first);
  const Value chosen = with_number(Mod, cast(dice_.pick(counters_), dtype), choices + dice_.percent(15));
  return with_number(Add, with_number(Mul, chosen, dice_.pick({1, 1, 2})), first);
}

void Generator::add_view(ArrayInfo& array, ir::OpKind kind, Values operands, const ir::Attributes& attributes,
                         const std::vector<int64_t>& sizes) {
  operands.insert(operands.begin(), array.value);
  std::vector<int64_t> declared, actual;
  for (const int64_t size : sizes) {
    actual.push_back(std::max<int64_t>(size, 0));
    declared.push_back(dice_.percent(60) ? actual.back() : ir::kDynamic);
    if (declared.back() == ir::kDynamic) operands.push_back(number(I64, size));
  }
  const Type source = type(array.value);
  array.value = emit(kind, operands, ir::view_type(kind, source, attributes, declared), bound(array.value), attributes);
  array.shape = ir::view_type(kind, Type::array(source.dtype, array.shape), attributes, actual).shape;

  const int first = attributes.axis, made = static_cast<int>(sizes.size());
  const int taken = kind == ViewReshape ? attributes.span : kind == ViewPick || kind == ViewSlice ? 1 : 0;
  for (int* axis : {&array.row_axis, &array.col_axis, &array.slot_axis}) {
    if (*axis < first) continue;
    if (kind == ViewPermute)
      *axis = static_cast<int>(std::ranges::find(attributes.order, *axis) - attributes.order.begin());
    else if (*axis >= first + taken)
      *axis += made - taken;
    else
      *axis = made == 0 ? ir::kNoAxis : first + (dice_.percent(75) ? made - 1 : 0);
  }
}

}  // namespace zellige::test
