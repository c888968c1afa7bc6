#include "language/planes.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "language/extents.h"
#include "language/held.h"
#include "language/ranks.h"
#include "language/tracer.h"
#include "support/check.h"

namespace zellige::lang {
namespace {

// A longer recipe is run and its result kept, which bounds both the recursion and the work that readers repeat.
constexpr int kDeepestRecipe = 200;

int side_along(const Sides& sides, int axis) { return axis == kNewAxis ? 1 : sides[axis]; }

}  // namespace

Plane Plane::moved(int axis, const Expr& position) const {
  Plane other = *this;
  other.positions[axis] = position;
  return other;
}

Expr Plane::filled(const Sides& sides, const Expr& value) const {
  return full(side_along(sides, axes[0]), side_along(sides, axes[1]), value);
}

std::vector<int> axes_by_merit(const Sides& sides) {
  std::vector<int> axes(sides.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater(),
                    [&](int axis) { return std::tuple(sides[axis] > kMostUnrolledPlanes, sides[axis] > 1, axis); });
  return axes;
}

PlaneAxes usual_axes(const Sides& sides) {
  const std::vector<int> axes = axes_by_merit(sides);
  return {std::min(axes[0], axes[1]), std::max(axes[0], axes[1])};
}

int64_t count_planes(const Sides& sides, PlaneAxes axes) {
  return elements_in(sides) / side_along(sides, axes[0]) / side_along(sides, axes[1]);
}

Expr PlaneReader::operator()(const Expr& tile, Plane plane) {
  if (tile.is_scalar()) return tile;
  Tracer& tracer = Tracer::current();
  for (int& axis : plane.axes)
    if (tile.side(axis) == 1) axis = kNewAxis;
  if (plane.axes[1] != kNewAxis && plane.axes[0] > plane.axes[1])
    return transpose((*this)(tile, {{plane.axes[1], plane.axes[0]}, plane.positions}));

  const ir::Value token = tracer.token_of(tile);
  std::vector<int> key{token.id, plane.axes[0], plane.axes[1]};
  for (int axis = 0; axis < tile.rank(); ++axis) {
    if (tile.side(axis) == 1) plane.positions[axis] = 0;
    key.push_back(tracer.value_of(plane.positions[axis]).id);
  }
  if (const auto found = done_.find(key); found != done_.end()) return found->second;

  const Recipe& recipe = tracer.recipe_of(tile);
  const int line = std::exchange(tracer.line, recipe.line);
  const Expr result = whole(recipe.source(*this, plane));
  tracer.line = line;
  tracer.facts().note_read_from(tracer.value_of(result), token);
  return done_.emplace(key, result).first->second;
}

Expr PlaneReader::matrix(const Expr& tile, const Plane& plane) {
  Expr result = plane.filled(tile.sides(), (*this)(tile, plane));
  for (const int side : {0, 1}) result = with_extent(result, side, extent_of(tile, plane.axes[side]));
  return Tracer::with_zero_padding(result, Tracer::is_zero_padded(tile));
}

TileShape TileShape::of(const Expr& tile) {
  TileShape shape{tile.sides(), {}};
  for (int axis = 0; axis < tile.rank(); ++axis) shape.extents.push_back(extent_of(tile, axis));
  return shape;
}

TileShape TileShape::broadcast(const std::vector<TileShape>& shapes) {
  size_t rank = 0;
  for (const TileShape& shape : shapes) rank = std::max(rank, shape.sides.size());
  TileShape all{Sides(rank, 1), std::vector<Extent>(rank)};
  for (const TileShape& shape : shapes) {
    for (size_t own = 0, axis = rank - shape.sides.size(); axis < rank; ++own, ++axis) {
      const int side = shape.sides[own];
      if (side == all.sides[axis]) {
        all.extents[axis] = meet(all.extents[axis], shape.extents[own], side);
      } else if (all.sides[axis] == 1) {
        all.sides[axis] = side;
        all.extents[axis] = shape.extents[own];
      } else if (side != 1) {
        fail<CompileError>("tiles do not broadcast: their axis ", axis, " has sizes ", all.sides[axis], " and ", side);
      }
    }
  }
  return all;
}

TileShape TileShape::without(int axis) const {
  TileShape other = *this;
  other.sides[axis] = 1;
  other.extents[axis] = {};
  return other;
}

Expr TileShape::given_to(Expr tile) const {
  for (int axis = 0; axis < extents.size(); ++axis) tile = with_extent(tile, axis, extents[axis]);
  return tile;
}

Expr from_recipe(DType dtype, const Sides& sides, const std::vector<Expr>& operands, PlaneSource source) {
  Tracer& tracer = Tracer::current();
  require_tile_sides(sides);
  Recipe recipe{std::move(source), 0, tracer.line, {}};
  for (const Expr& operand : operands)
    if (operand.rank() > 2) recipe.depth = std::max(recipe.depth, tracer.recipe_of(operand).depth + 1);
  const bool is_too_deep = recipe.depth > kDeepestRecipe;
  const Expr tile = tracer.add_recipe(dtype, sides, operands, std::move(recipe));
  return is_too_deep ? held(tile) : tile;
}

Expr on_each_plane(DType dtype, std::vector<Expr> operands, const std::function<Expr(const std::vector<Expr>&)>& op) {
  std::vector<TileShape> shapes(operands.size());
  std::ranges::transform(operands, shapes.begin(), TileShape::of);
  const TileShape shape = TileShape::broadcast(shapes);
  for (Expr& operand : operands) operand = with_rank(operand, static_cast<int>(shape.sides.size()));
  return shape.given_to(from_recipe(dtype, shape.sides, operands, [=](PlaneReader& read, const Plane& plane) {
    std::vector<Expr> planes;
    planes.reserve(operands.size());
    for (const Expr& operand : operands) planes.push_back(read(operand, plane));
    return op(planes);
  }));
}

bool has_planes(const std::vector<Expr>& operands) {
  return std::ranges::any_of(operands, [](const Expr& x) { return x.rank() > 2; });
}

void for_each_plane(const Sides& sides, PlaneAxes axes, const std::vector<std::optional<Expr>>& counts,
                    const std::function<void(PlaneReader&, const Plane&)>& body) {
  const bool is_unrolled = count_planes(sides, axes) <= kMostUnrolledPlanes;
  const std::function<void(int, const Plane&)> from_axis = [&](int axis, const Plane& plane) {
    if (axis == std::ssize(sides)) {
      PlaneReader read;
      body(read, plane);
    } else if (plane.runs_along(axis) || sides[axis] == 1) {
      from_axis(axis + 1, plane);
    } else if (is_unrolled) {
      for (int position = 0; position < sides[axis]; ++position) from_axis(axis + 1, plane.moved(axis, position));
    } else {
      const Expr count = counts.empty() || !counts[axis] ? Expr(sides[axis]) : minimum(*counts[axis], sides[axis]);
      loop(0, count, [&](const Expr& position) { from_axis(axis + 1, plane.moved(axis, position)); });
    }
  };
  from_axis(0, {axes, std::vector<Expr>(sides.size(), 0)});
}

}  // namespace zellige::lang
