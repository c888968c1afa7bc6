#include "language/ranks.h"

#include <algorithm>

#include "language/arithmetic.h"
#include "language/extents.h"
#include "language/held.h"
#include "language/rearrange.h"
#include "language/tracer.h"
#include "support/check.h"
#include "zellige/algorithms.h"

namespace zellige::lang {
namespace {

// Only its planes, and what must be kept, are bound by the IR's limit.
constexpr int64_t kMostElementsOfARecipe = int64_t{1} << 30;

int give_one_rank(std::vector<Expr>& tiles) {
  const int rank = std::ranges::max(tiles, {}, &Expr::rank).rank();
  for (Expr& tile : tiles) tile = with_rank(tile.is_scalar() ? full(1, 1, tile) : tile, rank);
  return rank;
}

std::vector<Expr> matrices_of(const std::vector<Expr>& tiles, PlaneReader& read, const Plane& plane) {
  std::vector<Expr> matrices;
  matrices.reserve(tiles.size());
  for (const Expr& tile : tiles) matrices.push_back(read.matrix(tile, plane));
  return matrices;
}

Expr combined_by(ir::Reduction reduction, const Expr& total, const Expr& next) {
  switch (reduction) {
    case ir::Reduction::Sum:
      return total + next;
    case ir::Reduction::Min:
      return minimum(total, next);
    case ir::Reduction::Max:
      return maximum(total, next);
    default:
      return where(next > total, next, total);
  }
}

}  // namespace

int64_t elements_in(const Sides& sides) {
  int64_t count = 1;
  for (const int side : sides) count = std::min(count, kMostElementsOfARecipe + 1) * side;
  return count;
}

std::string described(const Sides& sides) {
  std::string text;
  for (const int side : sides) text += concat(text.empty() ? "" : " x ", side);
  return text;
}

void require_tile_sides(const Sides& sides) {
  if (sides.size() < 2 || sides.size() > kMaxTileRank || std::ranges::min(sides) < 1) {
    fail<CompileError>("a tile has 2 to ", kMaxTileRank, " axes and is not empty, so it cannot be ",
                       sides.empty() ? "without sides" : described(sides));
  }
  if (elements_in(sides) > kMostElementsOfARecipe)
    fail<CompileError>("a tile of ", described(sides), " has more than ", kMostElementsOfARecipe, " elements");
}

Expr with_rank(const Expr& tile, int rank) {
  if (tile.is_scalar() || tile.rank() == rank) return tile;
  std::vector<int> order(rank - tile.rank(), kNewAxis);
  for (int axis = 0; axis < tile.rank(); ++axis) order.push_back(axis);
  return permute(tile, order);
}

Expr broadcast_to(const Expr& value, const Sides& sides) {
  require_tile_sides(sides);
  if (sides.size() == 2) return full(sides[0], sides[1], value);
  if (value.sides() == sides) return value;
  const TileShape shape = TileShape::broadcast({TileShape::of(value), {sides, std::vector<Extent>(sides.size())}});
  if (shape.sides != sides)
    fail<CompileError>("a tile of ", described(value.sides()), " does not broadcast to ", described(sides));
  const Expr tile = with_rank(cast(value, value.dtype()), static_cast<int>(sides.size()));
  return shape.given_to(from_recipe(tile.dtype(), sides, {tile},
                                    [=](PlaneReader& read, const Plane& plane) { return read(tile, plane); }));
}

Expr full(const std::vector<TileSide>& sides, const Expr& value) {
  TileShape shape;
  for (const TileSide& side : sides) {
    shape.sides.push_back(side.size);
    shape.extents.push_back(side.extent);
  }
  return shape.given_to(broadcast_to(value, shape.sides));
}

Expr positions_in(const Expr& tile, int axis) {
  const int side = tile.side(axis);
  if (tile.rank() <= 2) return axis == 0 ? row_indices(side) : col_indices(side);
  Sides sides(tile.rank(), 1);
  sides[axis] = side;
  return from_recipe(DType::I64, sides, {}, [=](PlaneReader&, const Plane& plane) {
    if (!plane.runs_along(axis)) return cast(plane.positions[axis], DType::I64);
    return plane.axes[0] == axis ? row_indices(side) : col_indices(side);
  });
}

std::vector<Expr> along_lines(std::vector<Expr> tiles, int axis, const LineOp& op) {
  give_one_rank(tiles);
  require_tile_and_axis("an op along an axis", tiles[0], axis);
  std::vector<TileShape> shapes;
  shapes.reserve(tiles.size());
  for (const Expr& tile : tiles) shapes.push_back(TileShape::of(tile).without(axis));
  const TileShape shape = TileShape::broadcast(shapes);
  const std::vector<int> best = axes_by_merit(shape.sides);
  const int across = best[best[0] == axis ? 1 : 0];
  return from_planes(shape, {std::min(axis, across), std::max(axis, across)},
                     [&](PlaneReader& read, const Plane& plane) {
                       return op(matrices_of(tiles, read, plane), axis < across ? 0 : 1);
                     });
}

Expr along_lines(const Expr& tile, int axis, const std::function<Expr(const Expr&, int)>& op) {
  return along_lines(std::vector{tile}, axis, [&](const std::vector<Expr>& matrices, int along) {
    return std::vector{op(matrices[0], along)};
  })[0];
}

Expr reduce_planes(const Expr& tile, int axis, ir::Reduction reduction, const Expr& identity,
                   const std::function<Expr(const Expr&, int)>& reduce) {
  const Sides sides = tile.sides();
  const PlaneAxes axes = usual_axes(sides);
  const TileShape shape = TileShape::of(tile).without(axis);
  Sides line(sides.size(), 1);
  line[axis] = sides[axis];
  std::vector<std::optional<Expr>> counts(sides.size());
  counts[axis] = extent_of(tile, axis).end;
  const auto one_plane = [&](PlaneReader& read, const Plane& plane) -> std::vector<Expr> {
    if (plane.runs_along(axis)) return {reduce(plane.filled(sides, read(tile, plane)), axis == axes[0] ? 0 : 1)};
    Var total(plane.filled(sides, constant(identity, tile.dtype())));
    for_each_plane(line, axes, counts, [&](PlaneReader& read_next, const Plane& at) {
      total = combined_by(reduction, total, read_next(tile, plane.moved(axis, at.positions[axis])));
    });
    return {total};
  };
  return shape.given_to(from_planes(shape, axes, one_plane)[0]);
}

Expr multiply_planes(std::vector<Expr> operands) {
  const int rank = give_one_rank(operands);
  std::vector<TileShape> batches;
  batches.reserve(operands.size());
  for (const Expr& operand : operands) batches.push_back(TileShape::of(operand).without(rank - 2).without(rank - 1));
  return from_planes(TileShape::broadcast(batches), {rank - 2, rank - 1}, [&](PlaneReader& read, const Plane& plane) {
    const std::vector<Expr> matrices = matrices_of(operands, read, plane);
    return std::vector{matrices.size() == 2 ? dot(matrices[0], matrices[1])
                                            : dot(matrices[0], matrices[1], matrices[2])};
  })[0];
}

Expr pick_planes(const Expr& tile, int axis, const Expr& position) {
  if (!position.is_scalar() || !is_integer(position.dtype())) fail<CompileError>("pick needs an integer scalar");
  const TileShape shape = TileShape::of(tile).without(axis);
  const Extent extent = extent_of(tile, axis);
  const int side = tile.side(axis);
  const std::optional<Expr> origin = origin_of(tile, axis);
  const Expr place = origin ? cast(position, DType::I64) + *origin : cast(position, DType::I64);
  const Expr is_real =
      (place >= maximum(extent.first.value_or(0), 0)) & (place < minimum(extent.end.value_or(side), side));
  const Expr inside = clamp(place, 0, side - 1);
  const Expr picked = from_recipe(tile.dtype(), shape.sides, {tile}, [=](PlaneReader& read, const Plane& plane) {
    return read(tile, plane.moved(axis, inside));
  });
  const bool is_surely_real = Tracer::current().known(is_real) == 1;
  return shape.given_to(is_surely_real ? picked : where(is_real, picked, constant(0, tile.dtype())));
}

Expr concatenate_planes(const std::vector<Expr>& tiles, int axis) {
  for (const Expr& tile : tiles) {
    require_tile_and_axis("concatenate", tile, axis);
    if (TileShape::of(tile).without(axis).sides != TileShape::of(tiles[0]).without(axis).sides) {
      fail<CompileError>("tiles of ", described(tiles[0].sides()), " and ", described(tile.sides()),
                         " cannot be concatenated along axis ", axis);
    }
  }
  const auto is_one_plane = [&](const Expr& tile) { return tile.side(axis) == 1 && !Tracer::has_padding(tile, axis); };
  if (!std::ranges::all_of(tiles, is_one_plane)) {
    return along_lines(tiles, axis, [](const std::vector<Expr>& matrices, int along) {
      return std::vector{concatenate(matrices, along)};
    })[0];
  }
  // A stack. Where its planes are unrolled, each choice is made while compiling.
  Sides sides = tiles[0].sides();
  sides[axis] = static_cast<int>(tiles.size());
  Expr stack = broadcast_to(cast(tiles[0], common_dtype(tiles)), sides);
  const Expr position = positions_in(stack, axis);
  for (size_t i = 1; i < tiles.size(); ++i) stack = where(position == i, cast(tiles[i], stack.dtype()), stack);
  return stack;
}

Expr gather(const Expr& tile, const std::vector<Expr>& indices) {
  if (tile.is_scalar() || indices.size() != tile.rank())
    fail<CompileError>("a tile of ", tile.rank(), " axes needs as many indices, not ", indices.size());
  if (tile.rank() == 2 && !has_planes(indices)) return gather(tile, indices[0], indices[1]);
  const Sides sides = tile.sides();
  Expr zero_padded = whole(tile);
  std::vector<Index> all;
  for (int axis = 0; axis < tile.rank(); ++axis) {
    require_unsorted_origin(tile, axis);
    zero_padded = fill_outside(zero_padded, axis, extent_of(tile, axis), 0);
    all.push_back(along(axis, 0, sides[axis]));
  }
  const Ref spilled = scratch(tile.dtype(), {sides.begin(), sides.end()});
  spilled.store(all, zero_padded);
  return spilled.at(indices);
}

}  // namespace zellige::lang
