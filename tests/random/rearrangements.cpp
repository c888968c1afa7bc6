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
