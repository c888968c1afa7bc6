// New orders of a tile's axes, and new shapes.
#include <algorithm>
#include <numeric>

#include "language/held.h"
#include "language/ranks.h"
#include "language/tracer.h"
#include "language/view_sizes.h"
#include "support/check.h"

namespace zellige::lang {
namespace {

// The matrix as a tile of more axes.
Expr raised(const Expr& matrix, const std::vector<int>& order, const Sides& sides) {
  PlaneAxes axes{kNewAxis, kNewAxis};
  for (int axis = 0; axis < order.size(); ++axis)
    if (order[axis] != kNewAxis) axes[order[axis]] = axis;
  if (axes[1] == kNewAxis || axes[0] < axes[1]) return from_parts({whole(matrix)}, sides, axes);
  return from_parts({transpose(whole(matrix))}, sides, {axes[1], axes[0]});
}

Expr permuted(const Expr& tile, const std::vector<int>& order, const Sides& sides) {
  if (tile.rank() == 2 && order.size() > 2) return raised(tile, order, sides);
  if (tile.rank() == 2) return order[0] == 1 || order[1] == 0 ? transpose(whole(tile)) : whole(tile);
  const auto source = [=](PlaneReader& read, const Plane& plane) {
    Plane own{plane.axes, std::vector<Expr>(tile.rank(), 0)};
    for (int& axis : own.axes) axis = axis == kNewAxis ? kNewAxis : order[axis];
    for (size_t axis = 0; axis < order.size(); ++axis)
      if (order[axis] != kNewAxis) own.positions[order[axis]] = plane.positions[axis];
    return read(tile, own);
  };
  if (order.size() > 2) return from_recipe(tile.dtype(), sides, {tile}, source);
  PlaneReader read;
  return full(sides[0], sides[1], source(read, {{0, 1}, {0, 0}}));
}

// For `permute`, if the shapes differ only in sides of 1.
std::optional<std::vector<int>> order_between(const Sides& from, const Sides& to) {
  std::vector<int> order;
  size_t next = 0;
  for (const int side : to) {
    while (next < from.size() && from[next] == 1 && side != 1) ++next;
    const bool is_same = next < from.size() && from[next] == side;
    if (!is_same && side != 1) return {};
    order.push_back(is_same ? static_cast<int>(next++) : kNewAxis);
  }
  return order;
}

// Whether an axis always ends after whole groups of so many positions. For a loop's range, the launch checks that.
bool ends_after_groups(const Extent& extent, int64_t group) {
  if (group == 1) return true;
  Tracer& tracer = Tracer::current();
  const auto is_multiple = [&](const std::optional<Expr>& bound) {
    return !bound || tracer.facts().is_multiple(tracer.value_of(*bound), group);
  };
  if (is_multiple(extent.first) && is_multiple(extent.end) && is_multiple(extent.length)) return true;
  if (extent.axis < 0) return false;
  const Tracer::LoopAxis loop = tracer.loop_axes[extent.axis];
  ViewSizes sizes;
  if (!extent.has_bounds_of(loop.extent) || !sizes.is_known_at_launch(loop.length)) return false;
  sizes.require(maximum(loop.length, 0) % group == 0,
                concat("a reshape", tracer.line > 0 ? concat(" on line ", tracer.line) : "",
                       " cuts a range over {} positions into groups of ", group, ", which must divide it"),
                {loop.length});
  return true;
}

// Each run of axes that ends where a run of the other shape does may be short along its outermost axis alone.
TileShape reshaped(const Expr& tile, const Sides& to) {
  const Sides from = tile.sides();
  const auto refuse_padding = [&](int axis) {
    if (!Tracer::has_padding(tile, axis)) return;
    fail<CompileError>("a ", described(from), " tile may be short here, and its valid part would be no rectangle in ",
                       described(to), "; load that axis whole, with `:`, or reshape the array before loading");
  };
  TileShape shape{to, std::vector<Extent>(to.size())};
  for (int own = 0, other = 0; own < from.size();) {
    if (from[own] == 1) {
      refuse_padding(own++);
      continue;
    }
    while (to[other] == 1) ++other;
    const int outer = own++, other_outer = other++;
    int64_t inner = 1, other_inner = 1;
    while (inner * from[outer] != other_inner * to[other_outer]) {
      if (inner * from[outer] > other_inner * to[other_outer]) {
        other_inner *= to[other++];
      } else {
        refuse_padding(own);
        inner *= from[own++];
      }
    }
    const int64_t shared = std::gcd(inner, other_inner), group = other_inner / shared;
    Extent& extent = shape.extents[other_outer] = extent_of(tile, outer);
    if (!ends_after_groups(extent, group)) refuse_padding(outer);
    if (inner == 1 && other_inner == 1) continue;
    extent.axis = Extent::kAnyAxis;
    for (std::optional<Expr>* bound : {&extent.first, &extent.end, &extent.length})
      if (*bound) *bound = trunc_div(clamp(**bound, 0, from[outer]), group) * (inner / shared);
  }
  return shape;
}

// The last place in each shape, short of its end, before which both have as many elements.
std::pair<int, int> common_boundary(const Sides& from, const Sides& to) {
  const auto before = [](const Sides& sides, int axis) { return elements_in({sides.begin(), sides.begin() + axis}); };
  for (int own = static_cast<int>(from.size()); own-- > 0;)
    for (int other = static_cast<int>(to.size()); other-- > 0;)
      if (before(from, own) == before(to, other) && before(from, own) < elements_in(from)) return {own, other};
  return {0, 0};
}

Expr reshaped_matrix(const Expr& matrix, int64_t rows, int64_t cols) {
  if (matrix.rows() == rows) return matrix;
  if (std::min(matrix.rows(), matrix.cols()) == 1 && std::min(rows, cols) == 1) return transpose(matrix);
  Tracer& tracer = Tracer::current();
  const ir::Type type = ir::Type::tile(matrix.dtype(), rows, cols);
  return tracer.expr_of(tracer.emit(ir::OpKind::Reshape, {tracer.value_of(matrix)}, type));
}

}  // namespace

Expr permute(const Expr& tile, const std::vector<int>& order) {
  if (tile.is_scalar()) fail<CompileError>("permute needs a tile");
  TileShape shape;
  for (const int axis : order) {
    if (axis != kNewAxis && (axis < 0 || axis >= tile.rank() || std::ranges::count(order, axis) > 1))
      fail<CompileError>("a tile of ", tile.rank(), " axes cannot take axis ", axis, ", or take it twice");
    shape.sides.push_back(tile.side(axis));
    shape.extents.push_back(axis == kNewAxis ? Extent{} : extent_of(tile, axis));
  }
  require_tile_sides(shape.sides);
  if (elements_in(shape.sides) != elements_in(tile.sides()))
    fail<CompileError>("permute may leave out only sides of 1, unlike those of ", described(tile.sides()));
  return Tracer::with_zero_padding(shape.given_to(permuted(tile, order, shape.sides)), Tracer::is_zero_padded(tile));
}

Expr reshape(const Expr& tile, const std::vector<int>& sides) {
  require_tile_sides(sides);
  if (elements_in(sides) != elements_in(tile.sides())) {
    fail<CompileError>("a tile of ", described(tile.is_scalar() ? Sides{1, 1} : tile.sides()),
                       " cannot be reshaped to ", described(sides));
  }
  if (tile.is_scalar()) return broadcast_to(tile, sides);
  if (const std::optional<std::vector<int>> order = order_between(tile.sides(), sides)) return permute(tile, *order);

  const TileShape shape = reshaped(tile, sides);
  if (tile.rank() == 2 && sides.size() == 2) return shape.given_to(reshaped_matrix(whole(tile), sides[0], sides[1]));
  const auto [own, other] = common_boundary(tile.sides(), sides);
  const int64_t height = sides.size() == 2 ? sides[0] : elements_in({sides.begin(), sides.begin() + other});
  const Expr matrix =
      reshaped_matrix(tile.rank() == 2 ? whole(tile) : folded_at(tile, own), height, elements_in(sides) / height);
  return shape.given_to(sides.size() == 2 ? matrix : unfolded_at(matrix, sides, other));
}

Expr reshape(const Expr& tile, int rows, int cols) { return reshape(tile, Sides{rows, cols}); }

}  // namespace zellige::lang
