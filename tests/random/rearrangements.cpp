// The ops that move elements about within a block.
#include "generator.h"
#include "ir/verify.h"

namespace zellige::test {

using enum ir::OpKind;
using enum DType;

ir::Value Generator::rearrangement(const Type& type) {
  if (type.is_scalar()) {
    const Value tile = value(Type::tile(type.dtype, 1, 1));
    return emit(Extract, {tile}, type, bound(tile));
  }
  if (dice_.percent(55)) return shuffle(type);
  if (dice_.percent(35)) {
    fill_block_scratch(type);
    return load(type);
  }
  return ir::is_arithmetic(type.dtype) && type.dtype != Bool && dice_.percent(60) ? scan(type) : reshape(type);
}

ir::Value Generator::reshape(const Type& type) {
  const int elements = type.rows() * type.cols();
  std::vector<int> heights;
  for (int height = 1; height <= elements; ++height)
    if (elements % height == 0 && height <= 512 && elements / height <= 512) heights.push_back(height);
  const int height = dice_.pick(heights);
  const Value source = value(Type::tile(type.dtype, height, elements / height));
  return emit(Reshape, {source}, type, bound(source));
}

// Most are what the language makes of slices and joins, whose indices a back end can work out.
ir::Value Generator::shuffle(const Type& type) {
  const int axis = dice_.percent(70), length = type.extent(axis);
  const Value position = iota(axis, length);
  const auto scaled = [&](int step, int start) { return with_number(Add, with_number(Mul, position, step), start); };
  std::vector<int> lengths{length};
  Type part = type;
  Value indices = position;
  switch (dice_.below(8)) {
    case 0: {  // a slice, which may leave its tile
      const int step = dice_.pick({1, 1, 2, 2, 3, 4, -1, -2}), start = dice_.pick({0, 0, 1, 3, 16, -2});
      const int reach = (length - 1) * std::abs(step);
      lengths = {std::min(reach + dice_.pick({1, 2, 4, 17}), 512)};
      indices = scaled(step, step > 0 ? start : reach + start);
      break;
    }
    case 1: {  // a concatenation
      const int first = dice_.percent(60) ? (length + 1) / 2 : dice_.between(1, length);
      lengths = {first, std::max(length - first, 1)};
      if (dice_.percent(20)) lengths.insert(lengths.begin(), dice_.pick({1, 16}));
      break;
    }
    case 2:
    case 3:
      return interleaving(type, axis);
    case 4:
      indices = dice_.percent(70) ? with_number(Xor, position, dice_.pick({1, 2, 7, 16, 32}))
                                  : with_number(Mod, scaled(dice_.pick({1, 7}), dice_.below(9)), length);
      break;
    case 5:  // a shift that is known only as it runs
      indices = elementwise(Add, {position, with_number(Rem, value(Type::scalar(I32)), 9)});
      break;
    default: {
      lengths = {dice_.percent(50) ? side() : dice_.pick({4, 16, 24})};
      if (dice_.percent(20)) lengths.push_back(side());
      Type shape = type.with_dtype(I32);
      if (dice_.percent(50)) (dice_.percent(50) ? shape : part).shape[1 - axis] = 1;
      indices = value(shape.rows() * shape.cols() == 1 && dice_.percent(50) ? Type::scalar(I32) : shape);
      if (dice_.percent(80)) indices = with_number(Mod, indices, lengths[0] + 2);
    }
  }
  return shuffle_of(indices, part, lengths, axis);
}

// Of several tiles, or of one with itself.
ir::Value Generator::interleaving(const Type& type, int axis) {
  const int count = dice_.pick({2, 2, 2, 3, 4, 8}), each = (type.extent(axis) + count - 1) / count;
  const std::vector<int> lengths(count < 8 && dice_.percent(70) ? count : 1, each);
  const Value position = iota(axis, type.extent(axis));
  Value indices = with_number(FloorDiv, position, count);
  if (lengths.size() > 1)
    indices = elementwise(Add, {indices, with_number(Mul, with_number(Mod, position, count), each)});
  return shuffle_of(indices, type, lengths, axis);
}

// As packed weights are on their way to a sum: interleaved, and met by a vector or by another shuffle.
ir::Value Generator::interleaved_terms(const Type& type, int axis) {
  const Value terms = hide(interleaving(type, axis));
  const Value other = dice_.percent(30) ? hide(interleaving(type, axis)) : value(narrower(type));
  return hide(elementwise(dice_.pick({Add, Sub, Max}), {terms, other}));
}

ir::Value Generator::shuffle_of(Value indices, Type part, const std::vector<int>& lengths, int axis) {
  Values operands{indices};
  double most = 0;
  for (const int each : lengths) {
    part.shape[axis] = each;
    operands.push_back(value(part));
    most = std::max(most, bound(operands.back()));
  }
  Type type = Type::tile(part.dtype, this->type(indices).rows(), this->type(indices).cols());
  type.shape[1 - axis] = std::max(type.extent(1 - axis), part.extent(1 - axis));
  return emit(Shuffle, operands, type, most, {.axis = axis});
}

ir::Value Generator::scan(const Type& type) {
  const int axis = dice_.below(2), length = type.extent(axis);
  Value terms = value(type);
  if (is_float(type.dtype)) terms = tame(terms, kExact / length);
  return emit(Scan, {terms}, type, bound(terms) * length, {.axis = axis});
}

// It starts uninitialised, so all of it is written at once. Until its block ends it is then an array like any other.
void Generator::fill_block_scratch(const Type& tile) {
  const bool takes_adds = (tile.dtype == F32 || tile.dtype == I32) && dice_.percent(30);
  const Value contents = takes_adds ? tame(value(tile), kSmall) : value(tile);
  const int row_axis = dice_.percent(30), col_axis = 1 - row_axis;
  ArrayInfo array{{}, {tile.extent(row_axis), tile.extent(col_axis)}, Role::Owned, row_axis, col_axis};
  array.takes_adds = takes_adds;
  array.value = emit(Scratch, {}, ir::scratch_type(tile.dtype, array.shape));
  const Value zero = number(I32, 0), rows = number(I32, tile.rows()), cols = number(I32, tile.cols());
  append({Store, {array.value, zero, zero, rows, cols, contents}, {}, {.row_axis = row_axis, .col_axis = col_axis}});
  arrays_.insert(arrays_.end(), 4, array);
}

void Generator::observe(Value value) {
  append({Observe, {value, number(I32, type(value).rows()), index_scalar()}, {}, {.text = "a \"name\"\n"}});
}

}  // namespace zellige::test
