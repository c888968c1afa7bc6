// Slices, gathers and joins of tiles, and constant arrays.
#include "language/rearrange.h"

#include <algorithm>
#include <numeric>

#include "ir/evaluate.h"
#include "ir/shuffles.h"
#include "language/arithmetic.h"
#include "language/extents.h"
#include "language/ranks.h"
#include "language/tracer.h"
#include "support/check.h"
#include "zellige/algorithms.h"

namespace zellige::lang {
namespace {

Extent with_each_bound(const Extent& extent, const std::function<Expr(const Expr&)>& change) {
  const auto changed = [&](const std::optional<Expr>& bound) { return bound ? std::optional(change(*bound)) : bound; };
  Extent result{changed(extent.first), changed(extent.end)};
  const bool is_plain = extent.has_bounds_of({extent.first, extent.end, extent.end});
  result.length = is_plain ? result.end : changed(extent.length);
  return result;
}

Expr zero_padded(const Expr& tile) {
  if (Tracer::is_zero_padded(tile)) return whole(tile);
  return fill_outside(fill_outside(tile, 0, extent_of(tile, 0), 0), 1, extent_of(tile, 1), 0);
}

// So that its places, which count from its first element, are its positions.
Expr ranked(const Expr& sorted, int axis) {
  const Expr moved = concatenate({sorted}, axis);
  Extent along = extent_of(moved, axis);
  along.axis = Extent::kRankedAxis;
  return with_extent(moved, axis, along);
}

// Whether the indices are 0, 1, 2, ... along the whole of the tile's axis.
bool counts_along(const Expr& indices, const Expr& tile, int axis) {
  Tracer& tracer = Tracer::current();
  if (!is_integer(indices.dtype()) || indices.side(1 - axis) > 1 || indices.side(axis) != tile.side(axis)) return false;
  const auto definition = [&](ir::Value value) { return tracer.definition(value); };
  const auto known = ir::known_elements(tracer.program(), definition, tracer.value_of(indices));
  std::vector<int64_t> counting(tile.side(axis));
  std::iota(counting.begin(), counting.end(), 0);
  return known == counting;
}

int checked_side(int64_t count) {
  if (count > ir::kMaxTileElements) fail<CompileError>("a tile may have at most ", ir::kMaxTileElements, " elements");
  return static_cast<int>(count);
}

}  // namespace

// A turned tile's lines have an odd length, so that a GPU's threads meet different banks of shared memory.
Spilled::Spilled(DType dtype, int rows, int cols, int gathered_axis)
    : sides_{rows, cols},
      is_turned_(gathered_axis == 1 && rows >= 8 && int64_t{rows | 1} * cols <= ir::kMaxTileElements),
      array_(is_turned_ ? scratch(dtype, {cols, rows | 1}) : scratch(dtype, {rows, cols})) {}

Spilled::Spilled(const Expr& tile) : Spilled(tile.dtype(), tile.rows(), tile.cols()) { store(tile); }

Spilled Spilled::for_gathers(const Expr& tile, int axis) {
  const Spilled spilled(tile.dtype(), tile.rows(), tile.cols(), axis);
  spilled.store(tile);
  return spilled;
}

std::vector<Index> Spilled::block(int axis, const Expr& start, int count) const {
  std::vector<Index> indices{rows(0, sides_[0]), cols(0, sides_[1])};
  indices[axis] = axis == 0 ? rows(start, count) : cols(start, count);
  if (is_turned_) std::swap(indices[0], indices[1]);
  return indices;
}

void Spilled::store(const Expr& tile) const { array_.store(block(0, 0, sides_[0]), whole(tile)); }

Expr Spilled::run(int axis, const Expr& start, int count) const {
  return whole(array_.load(block(axis, start, count)));
}

Expr Spilled::at(int axis, const Expr& positions) const {
  const Expr across = positions_along(1 - axis, sides_[1 - axis]);
  return whole(axis == 0 ? elements(positions, across) : elements(across, positions));
}

Expr Spilled::elements(const Expr& row, const Expr& col) const {
  return is_turned_ ? array_.at({col, row}) : array_.at({row, col});
}

Expr shuffle(const std::vector<Expr>& tiles, int axis, const Expr& indices) {
  if (!is_integer(indices.dtype())) fail<CompileError>("an index must be an integer, not ", name_of(indices.dtype()));
  Tracer& tracer = Tracer::current();
  const bool fits = ir::computed_as(indices.dtype()) == DType::I32;
  const Expr inside = fits ? indices : clamp(cast(indices, DType::I64), -1, ir::kMaxTileElements);
  std::vector<ir::Value> operands = tracer.values_of(tiles);
  operands.insert(operands.begin(), tracer.value_of(cast(inside, DType::I32)));
  const ir::Type type = ir::shuffle_type(tracer.program(), operands, axis);
  return tracer.expr_of(tracer.emit(ir::OpKind::Shuffle, std::move(operands), type, {.axis = axis}));
}

std::optional<Expr> positions_skipped(const Expr& start, const Expr& count, const Extent& stored, int side) {
  Tracer& tracer = Tracer::current();
  if (stored.axis >= Extent::kSortedAxis || stored.first || !is_integer(start.dtype())) return {};
  const Expr first = cast(start, DType::I64), all = cast(count, DType::I64);
  if (tracer.facts().is_not_negative(tracer.value_of(first))) return {};
  return maximum(minimum(-first, stored.axis == Extent::kRankedAxis ? all : all - stored.count(side)), 0);
}

std::vector<Index> moved_inside(std::vector<Index> indices, const Expr& tile) {
  int rank = 2;
  for (const Index& index : indices) rank = std::max(rank, index.tile_axis + 1);
  for (Index& index : indices) {
    const int side = index.tile_axis - (rank - tile.rank());  // they line up at their last axes
    const bool is_slice = index.tile_axis >= 0 && (!index.extent || index.extent->axis < 0);
    if (!is_slice || side < 0 || tile.side(side) != index.size) continue;
    if (extent_of(tile, side).axis >= Extent::kSortedAxis) continue;
    const Expr count = minimum(index.valid.value_or(index.size), index.size);
    const std::optional<Expr> skipped = positions_skipped(index.start, count, extent_of(tile, side), index.size);
    if (!skipped) continue;
    index.start = index.start + *skipped;
    index.valid = count - *skipped;
    index.loop_end = {};
  }
  return indices;
}

Expr positions_along(int axis, int count) {
  return cast(axis == 0 ? row_indices(count) : col_indices(count), DType::I32);
}

void require_tile_and_axis(std::string_view what, const Expr& tile, int axis) {
  if (axis < 0 || axis >= tile.rank()) fail<CompileError>(what, " needs a tile, and one of its axes");
}

Expr with_extents(const Expr& tile, int axis, const Extent& along, const Extent& across) {
  return with_extent(with_extent(tile, axis, along), 1 - axis, across);
}

std::vector<Expr> aligned(std::string_view what, const std::vector<Expr>& tiles, int axis) {
  if (tiles.empty()) fail<CompileError>(what, " needs at least one tile");
  int height = 1, width = 1;
  for (const Expr& tile : tiles) {
    require_tile_and_axis(what, tile, axis);
    height = std::max(height, tile.rows());
    width = std::max(width, tile.cols());
  }
  std::vector<Expr> result;
  result.reserve(tiles.size());
  const Expr first = inherit_extents(full(height, width, tiles[0]), tiles);
  for (const Expr& tile : tiles)
    result.push_back(with_extents(full(height, width, tile), 0, extent_of(first, 0), extent_of(first, 1)));
  return result;
}

Expr slice(const Expr& tile, int axis, int start, int count, int step) {
  require_tile_and_axis("slice", tile, axis);
  if (tile.rank() > 2)
    return along_lines(tile, axis, [&](const Expr& x, int along) { return slice(x, along, start, count, step); });
  const int side = tile.side(axis);
  const int64_t last = start + int64_t{count - 1} * step;
  if (count < 1 || step == 0 || std::min<int64_t>(start, last) < 0 || std::max<int64_t>(start, last) >= side)
    fail<CompileError>("a slice of a tile must have positions, all of them inside its ", side);
  if (origin_of(tile, axis)) return slice(ranked(tile, axis), axis, start, count, step);
  if (count == side && step == 1) return tile;
  if (step < 0 && Tracer::has_padding(tile, axis))
    fail<CompileError>("this axis of the tile may be short, so a slice of it cannot run backwards");
  const Expr part = shuffle({tile}, axis, positions_along(axis, count) * step + start);
  const Extent own = extent_of(tile, axis);
  Extent along =
      with_each_bound(own, [&](const Expr& bound) { return clamp(ceil_div(bound - start, step), 0, count); });
  if (own.axis < Extent::kSortedAxis) along.axis = own.axis;
  return Tracer::with_zero_padding(with_extents(part, axis, along, extent_of(tile, 1 - axis)),
                                   Tracer::is_zero_padded(tile));
}

Expr pick(const Expr& tile, int axis, const Expr& position) {
  require_tile_and_axis("pick", tile, axis);
  if (tile.rank() > 2) return pick_planes(tile, axis, position);
  if (origin_of(tile, axis)) return pick(ranked(tile, axis), axis, position);
  const Expr line = shuffle({fill_outside(tile, axis, extent_of(tile, axis), 0)}, axis, position);
  return with_extent(line, 1 - axis, extent_of(tile, 1 - axis));
}

Expr gather(const Expr& tile, const Expr& row, const Expr& col) {
  require_tile_and_axis("gather", tile, 0);
  if (has_planes({tile, row, col})) return gather(tile, std::vector{row, col});
  for (const int axis : {0, 1}) require_unsorted_origin(tile, axis);
  for (const int axis : {1, 0}) {
    const Expr &along = axis == 0 ? row : col, &across = axis == 0 ? col : row;
    if ((along.is_scalar() && across.is_scalar()) || !counts_along(across, tile, 1 - axis)) continue;
    return inherit_extents(shuffle({zero_padded(tile)}, axis, along), {row, col});
  }
  return Spilled(zero_padded(tile)).elements(row, col);
}

Expr concatenate(const std::vector<Expr>& tiles, int axis) {
  if (tiles.empty()) fail<CompileError>("concatenate needs at least one tile");
  if (has_planes(tiles)) return concatenate_planes(tiles, axis);
  int64_t side = 0;
  for (const Expr& tile : tiles) {
    require_tile_and_axis("concatenate", tile, axis);
    if (tile.side(1 - axis) != tiles[0].side(1 - axis))
      fail<CompileError>("tiles of ", tiles[0].side(1 - axis), " and ", tile.side(1 - axis),
                         " positions across the axis cannot be concatenated");
    side += tile.side(axis);
  }
  const DType dtype = common_dtype(tiles);
  const Expr position = positions_along(axis, checked_side(side));
  const bool has_gaps = std::ranges::any_of(tiles, [&](const Expr& tile) { return Tracer::has_padding(tile, axis); });

  // Past each tile's end, the indices skip the padding that lies before the next element.
  std::vector<Expr> parts;
  Expr indices = position, end = constant(0, DType::I64);
  Extent across = extent_of(tiles[0], 1 - axis);
  int start = 0;
  for (const Expr& tile : tiles) {
    const Extent own = extent_of(tile, axis);
    const int length = tile.side(axis);
    if (has_gaps) {
      const Expr skipped = cast(start + clamp(own.first.value_or(0), 0, length) - end, DType::I32);
      indices = where(position >= cast(end, DType::I32), position + skipped, indices);
    }
    parts.push_back(cast(tile, dtype));
    start += length;
    end = end + own.count(length);
    across = meet(across, extent_of(tile, 1 - axis), tile.side(1 - axis));
  }
  if (has_gaps) indices = where(position < cast(end, DType::I32), indices, -1);
  return with_extents(shuffle(parts, axis, indices), axis, {{}, end, end, Extent::kJoinedAxis}, across);
}

Expr interleave(const std::vector<Expr>& tiles, int axis) {
  if (has_planes(tiles))
    return along_lines(tiles, axis, [](const auto& x, int along) { return std::vector{interleave(x, along)}; })[0];
  std::vector<Expr> parts = aligned("interleave", tiles, axis);
  const int count = static_cast<int>(parts.size()), side = parts[0].side(axis);
  const Extent along = with_each_bound(extent_of(parts[0], axis), [&](const Expr& bound) { return bound * count; });
  const Extent across = extent_of(parts[0], 1 - axis);
  const DType dtype = common_dtype(parts);
  for (Expr& part : parts) part = cast(part, dtype);
  const Expr position = positions_along(axis, checked_side(int64_t{count} * side));
  return with_extents(shuffle(parts, axis, position % count * side + floor_div(position, count)), axis, along, across);
}

Ref constant_array(const ArrayView& values) {
  Tracer& tracer = Tracer::current();
  tracer.require_top_level_of_kernel("a constant array");
  if (!values.device.is_cpu())
    fail<CompileError>("a constant array must be on the host, not ", to_string(values.device));
  if (values.size() > kMaxConstantElements)
    fail<CompileError>("a constant array may have at most ", kMaxConstantElements, " elements, not ", values.size(),
                       "; pass it as an argument");
  const Ref array = scratch(values.dtype, std::vector<Expr>(values.shape.begin(), values.shape.begin() + values.rank));
  const auto fill = [&](const Expr&) {
    for (int64_t number = 0; number < values.size(); ++number) {
      std::vector<Expr> position(values.rank, 0);
      int64_t offset = 0, rest = number;
      for (int axis = values.rank; axis-- > 0; rest /= values.shape[axis]) {
        position[axis] = rest % values.shape[axis];
        offset += rest % values.shape[axis] * values.strides[axis];
      }
      const ir::Scalar value =
          ir::read_element(static_cast<const char*>(values.data) + offset * bytes_of(values.dtype), values.dtype);
      array.set(position, tracer.constant(value, ir::computed_as(values.dtype)));
    }
  };
  grid(1, fill);
  return array;
}

}  // namespace zellige::lang
