#include <algorithm>

#include "generator.h"
#include "ir/verify.h"

namespace zellige::test {

using enum ir::OpKind;
using enum DType;

Generator::ArrayInfo Generator::array_for(const Type& tile, Role role, bool adds) {
  std::erase_if(arrays_, [&](const ArrayInfo& array) { return !is_in_scope(array.value); });
  std::vector<ArrayInfo> usable;
  for (const ArrayInfo& array : arrays_) {
    const bool has_axes = (tile.rows() == 1 || array.row_axis >= 0) && (tile.cols() == 1 || array.col_axis >= 0);
    const bool allowed = array.role == role || (role == Role::Read && array.role == Role::Owned);
    if (type(array.value).dtype == tile.dtype && has_axes && allowed && (!adds || array.takes_adds)) {
      // What has been written is the more telling to read.
      usable.insert(usable.end(), type(array.value).writable ? 2 : 1, array);
    }
  }
  const bool crowded = arrays_.size() >= 12;
  const ArrayInfo array =
      !usable.empty() && dice_.percent(crowded ? 95 : 35) ? dice_.pick(usable) : new_array(tile, role, adds);
  return dice_.percent(tensor_ ? 12 : 30) ? through_views(array) : array;
}

Generator::ArrayInfo Generator::new_array(const Type& tile, Role role, bool adds) {
  using Layout = HostArray::Layout;
  ArrayInfo array{.role = role};
  const bool has_rows = tile.rows() > 1 || dice_.percent(40), has_cols = tile.cols() > 1 || dice_.percent(40);
  const int rank = has_rows + has_cols + (role == Role::Owned) + dice_.pick({0, 0, 0, 0, 1, 1, 2, 3});
  std::vector<int> axes = dice_.permutation(rank);
  for (int axis = 0; axis < rank; ++axis) array.shape.push_back(dice_.pick({1, 1, 2}));
  const auto take_axis = [&](int64_t size) {
    const int axis = axes.back();
    axes.pop_back();
    array.shape[axis] = size;
    return axis;
  };
  const auto size_for = [&](int extent) {
    if (dice_.percent(1)) return 0;
    return dice_.pick({extent, extent, extent + 8, extent + 3, std::max(extent - 5, 1), 2 * extent, 2 * extent + 16});
  };
  if (has_rows) array.row_axis = take_axis(size_for(tile.rows()));
  if (has_cols) array.col_axis = take_axis(size_for(tile.cols()));
  if (role == Role::Owned) array.slot_axis = take_axis(count_);

  const bool writable = role != Role::Read;
  array.takes_adds = adds || (writable && (tile.dtype == F32 || tile.dtype == I32) && dice_.percent(15));
  const bool wild = !array.takes_adds && dice_.percent(tensor_ ? 8 : 35);
  Layout layout =
      dice_.pick({Layout::Ragged, Layout::Ragged, Layout::Strided, writable ? Layout::Strided : Layout::Repeated});
  if (dice_.percent(tensor_ ? 85 : 35)) layout = Layout::Aligned;
  const int inner = dice_.percent(75) && has_cols ? array.col_axis : dice_.percent(85) ? array.row_axis : ir::kNoAxis;
  inputs_.emplace_back(HostArray(dice_, tile.dtype, array.shape, layout, inner, wild));

  std::vector<int64_t> declared = array.shape;
  for (int64_t& size : declared) size = dice_.percent(25) ? size : ir::kDynamic;
  array.value = parameter(Type::array(tile.dtype, declared, writable), wild || writable ? kWild : kSmall);
  return arrays_.emplace_back(array);
}

// From 0 to about 7, and often known only from memory.
ir::Value Generator::index_scalar() {
  const Value counter = dice_.percent(60) ? counters_.back() : dice_.pick(counters_);
  if (dice_.percent(75)) return counter;
  const ArrayInfo table = array_for(Type::tile(I32, 1, 8), Role::Read, false);
  Values operands = {table.value};
  for (int axis = 0; axis < table.shape.size(); ++axis) {
    const bool owned = table.role == Role::Owned && axis == table.slot_axis;
    operands.push_back(owned ? counters_[0] : axis == table.col_axis ? counter : number(I32, 0));
  }
  return with_number(Mod, emit(Gather, operands, Type::scalar(I32)), 5);
}

// Mostly such that `extent` elements from it overlap an axis of `size`.
ir::Value Generator::origin(int64_t size, int extent) {
  const DType dtype = dice_.percent(80) ? I32 : I64;
  const int choice = dice_.below(100);
  if (choice < (size <= 2 ? 80 : 35)) return number(dtype, 0);
  if (choice == 99)
    return number(dtype, dice_.pick<int64_t>({INT32_MAX, INT32_MIN, INT32_MAX - 7, dtype == I64 ? 1LL << 32 : -1024,
                                              dtype == I64 ? INT64_MIN : 1024}));
  const Value index = cast(index_scalar(), dtype);
  if (extent == 1) return with_number(Mod, index, std::max<int64_t>(size, 1) + dice_.percent(15));
  const bool ragged = dice_.percent(tensor_ ? 20 : 70);
  const int step = ragged ? dice_.between(1, 3) : extent >= 32 ? dice_.pick({8, 16}) : 8;
  if (choice < 45) return number(dtype, step * dice_.between(-1, 2));
  if (choice < 55) return with_number(Mul, with_number(Mod, index, 2), extent);
  return with_number(Mul, with_number(Sub, with_number(Mod, index, 4), dice_.percent(25)), step);
}

ir::Value Generator::valid_extent(const ArrayInfo& array, int axis, Value origin, int extent) {
  const DType dtype = dice_.percent(85) ? I32 : I64;
  const int choice = dice_.below(100);
  if (choice < (extent == 1 ? 95 : 55)) return number(dtype, extent);
  if (choice < 65 && axis != ir::kNoAxis) {
    const Value size = emit(Size, {array.value}, Type::scalar(I32), kWild, {.axis = axis});
    return elementwise(Sub, {cast(size, dtype), cast(origin, dtype)});
  }
  if (choice < 78) return number(dtype, dice_.between(extent / 2, extent));
  if (choice < 82)
    return number(dtype, dice_.pick<int64_t>({0, -1, extent + 9, INT32_MAX, dtype == I64 ? 1LL << 32 : 1}));
  const Value cut = with_number(Mul, cast(index_scalar(), dtype), dice_.between(1, std::max(extent / 4, 1)));
  return elementwise(Sub, {number(dtype, extent), cut});
}

// All of it but the tile.
ir::Op Generator::tile_access(ir::OpKind kind, const ArrayInfo& array, const Type& tile) {
  ir::Op op{kind, {array.value}, {}, {.row_axis = array.row_axis, .col_axis = array.col_axis}};
  int &row_axis = op.attributes.row_axis, &col_axis = op.attributes.col_axis;
  if (row_axis >= 0 && col_axis >= 0 && dice_.percent(10)) std::swap(row_axis, col_axis);
  for (int axis = 0; axis < array.shape.size(); ++axis) {
    const bool owned = array.role == Role::Owned && axis == array.slot_axis;
    const int extent = axis == row_axis ? tile.rows() : axis == col_axis ? tile.cols() : 1;
    op.operands.push_back(owned ? counters_[0] : origin(array.shape[axis], extent));
  }
  op.operands.push_back(valid_extent(array, row_axis, op.operands[1 + row_axis], tile.rows()));
  op.operands.push_back(valid_extent(array, col_axis, op.operands[1 + col_axis], tile.cols()));
  return op;
}

// The indices of a tile range that may start before 0, as they are or as in w[k // 2] and w[2 * k + 1].
ir::Value Generator::shifted_range(Value start, int side, int length) {
  const Value position =
      elementwise(dice_.percent(70) ? Add : Sub, {cast(iota(side, length), type(start).dtype), start});
  if (dice_.percent(45)) return position;
  if (dice_.percent(70)) return with_number(FloorDiv, position, dice_.pick({2, 2, 2, 3, 4, 8, 16}));
  return with_number(Add, with_number(Mul, position, dice_.pick({2, 3})), dice_.between(-1, 1));
}

// The array, and then indices that broadcast to `type`, though not always to all of it. Many are equal.
Generator::Values Generator::any_indices(const ArrayInfo& array, const Type& type) {
  Values operands = {array.value};
  const bool are_runs = dice_.percent(30);
  for (int axis = 0; axis < array.shape.size(); ++axis) {
    if (array.role == Role::Owned && axis == array.slot_axis) {
      operands.push_back(counters_[0]);
    } else if (array.shape[axis] <= 2 || fuel_ <= 0 || are_runs) {
      const int side = axis == array.row_axis ? 0 : 1;
      const bool runs = type.is_tile() && array.shape[axis] > 2;
      const Value start = origin(array.shape[axis], runs ? type.extent(side) : 1);
      operands.push_back(runs ? shifted_range(start, side, type.extent(side)) : start);
    } else {
      const Value index = value((dice_.percent(40) ? type : narrower(type)).with_dtype(dice_.pick({I32, I32, I64})));
      operands.push_back(dice_.percent(20) ? index : with_number(Mod, index, array.shape[axis] + 1));
    }
  }
  return operands;
}

ir::Value Generator::load(const Type& type) {
  if (dice_.percent(12)) return load_pages(type);
  const ArrayInfo array = array_for(type, Role::Read, false);
  const ir::Op op = tile_access(Load, array, type);
  if (array.ends_with_side() && dice_.percent(tensor_ ? 3 : 10)) {
    Values parts = by_steps(op, array, type);
    if (parts.size() > 2 || dice_.percent(50)) return dice_.pick(parts);
    const double most = bound(parts[0]);
    parts.insert(parts.begin(), with_number(Mul, iota(1, type.cols()), 2));
    return emit(Shuffle, parts, type, most, {.axis = 1});
  }
  return emit(Load, op.operands, type, bound(array.value), op.attributes);
}

ir::Value Generator::gather(const Type& type) {
  const ArrayInfo array = array_for(type, Role::Read, false);
  const Values operands = any_indices(array, type);
  return broadcast(
      emit(Gather, operands, broadcast_type(std::span(operands).subspan(1), type.dtype), bound(array.value)), type);
}

void Generator::write(Value value) {
  if (tensor_ && type(value).dtype == F32 && dice_.percent(25)) value = cast(value, half_);
  const Type tile = type(value);
  const bool adds = (tile.dtype == F32 || tile.dtype == I32 || tile.dtype == I64) && dice_.percent(30);
  const ArrayInfo array = array_for(tile, adds && dice_.percent(60) ? Role::Added : Role::Owned, adds);
  if (array.takes_adds && tile.dtype == F32) value = tame(value, 1 << 15);
  const bool only_scatters = tile.is_scalar() || (adds && tile.dtype == I64);
  if (only_scatters || dice_.percent(tensor_ ? 5 : 20)) return scatter(array, value, adds);
  ir::Op op = tile_access(adds ? AtomicAdd : Store, array, tile);
  op.operands.push_back(value);
  if (!array.takes_adds && array.ends_with_side() && dice_.percent(tensor_ ? 3 : 10)) {
    by_steps(op, array, tile);
  } else {
    append(std::move(op));
  }
}

void Generator::scatter(const ArrayInfo& array, Value value, bool adds) {
  const Type tile = type(value);
  Values operands = any_indices(array, tile);
  if (adds && tile.dtype == F32) value = tame(value, kSmall);
  // Which of several writes to one element lands is not specified, so each gets an element of its own.
  for (int side = 0; side < 2 && !adds; ++side) {
    const int axis = side == 0 ? array.row_axis : array.col_axis, extent = tile.extent(side);
    if (extent == 1) continue;
    const int step = dice_.pick({1, 1, 2, -1});
    const Value start = cast(with_number(Add, index_scalar(), step < 0 ? extent - 3 : -1), I32);
    operands[1 + axis] = elementwise(Add, {start, with_number(Mul, iota(side, extent), step)});
  }
  operands.push_back(value);
  operands.push_back(dice_.percent(50) ? number(Bool, 1)
                                       : this->value((dice_.percent(60) ? tile : narrower(tile)).with_dtype(Bool)));
  append({adds ? ScatterAdd : Scatter, operands});
}

// An allocation is uninitialised, so each index writes the whole of its slice at once.
void Generator::fill_scratch() {
  const Type tile{Type::Kind::Tile, any_dtype(), {side(), side()}};
  const Value contents = value(tile);
  ArrayInfo array{{}, {count_, tile.rows(), tile.cols()}, Role::Owned, 1, 2, 0};
  array.value = at_top_level([&] {
    const Values sizes = {number(I32, count_), number(I64, tile.rows()), number(I32, tile.cols())};
    return emit(Alloc, sizes, ir::allocation_type(tile.dtype, 3));
  });
  const Value zero = number(I32, 0), rows = number(I32, tile.rows()), cols = number(I32, tile.cols());
  append({Store, {array.value, counters_[0], zero, zero, rows, cols, contents}, {}, {.row_axis = 1, .col_axis = 2}});
  arrays_.insert(arrays_.end(), 3, array);
}

}  // namespace zellige::test
