#include "language/extents.h"

#include "language/ranks.h"
#include "language/tracer.h"
#include "language/view_sizes.h"
#include "support/check.h"
#include "zellige/front_end.h"

namespace zellige::lang {
namespace {

using Bound = std::optional<Expr>;

bool is_same_bound(const Bound& a, const Bound& b) {
  return a && b ? Tracer::current().value_of(*a) == Tracer::current().value_of(*b) : !a && !b;
}

Bound tighter(const Bound& a, const Bound& b, Expr (*choose)(const Expr&, const Expr&)) {
  return !a ? b : !b || is_same_bound(a, b) ? a : choose(*a, *b);
}

std::string on_line(int line) { return line > 0 ? concat(" on line ", line) : ""; }

void require_as_long(const Tracer::LoopAxis& loop, int side) {
  ViewSizes sizes;
  if (!sizes.is_known_at_launch(loop.length)) return;
  sizes.require(loop.length == side,
                concat("a tile range over {} positions meets a whole axis of ", side, on_line(Tracer::current().line),
                       ", and they do not line up; check for a missing `keepdims=True`, `[:, None]` or transpose. To "
                       "repeat the axis in each tile, load it as `:",
                       side, "`"),
                {loop.length});
}

Expr fill_planes_outside(const Expr& tile, int axis, const Extent& extent, const Expr& filler) {
  const Expr is_real = is_within(extent, tile, axis), other = with_rank(filler, tile.rank());
  return from_recipe(tile.dtype(), tile.sides(), {tile, other}, [=](PlaneReader& read, const Plane& plane) {
    const Expr own = read(tile, plane), outside = read(other, plane);
    if (!plane.runs_along(axis)) return where(read(is_real, plane), own, outside);
    return fill_outside(plane.filled(tile.sides(), own), axis == plane.axes[0] ? 0 : 1, extent, outside);
  });
}

}  // namespace

Expr Extent::count(int side) const {
  const Expr last = end.value_or(side);
  return maximum(first ? last - *first : last, 0);
}

bool Extent::has_bounds_of(const Extent& other) const {
  return is_same_bound(first, other.first) && is_same_bound(end, other.end) && is_same_bound(length, other.length);
}

Extent extent_of(const Expr& tile, int axis) {
  const int last = std::max(tile.rank(), 2) - 1;
  if (axis < 0 || axis > last) fail<CompileError>("this tile has axes 0 to ", last, ", not ", axis);
  return Tracer::current().extent(tile, axis);
}

Expr with_extent(const Expr& tile, int axis, const Extent& extent) {
  if (tile.is_scalar()) return tile;
  const bool stays_zero = extent_of(tile, axis).has_bounds_of(extent) && Tracer::is_zero_padded(tile);
  return Tracer::with_zero_padding(Tracer::current().with_extent(tile, axis, extent), stays_zero);
}

int common_axis(int a, int b, int side) {
  if (a < b) std::swap(a, b);
  if (b < Extent::kSortedAxis) return a >= 0 || a == Extent::kSortedAxis ? a : b;
  if (b == Extent::kSortedAxis) return b;
  if (a == b || b == Extent::kAnyAxis) return a;
  if (a == Extent::kAnyAxis) return b;
  const std::vector<Tracer::LoopAxis>& loops = Tracer::current().loop_axes;
  if (b == Extent::kWholeAxis) {
    require_as_long(loops[a], side);
    return a;
  }
  const bool are_apart = loops[a].line != loops[b].line;
  fail<CompileError>("these tiles do not line up: one axis runs along a range of the loop", on_line(loops[b].line),
                     ", and the axis that it meets along ", are_apart ? "a range of the loop" : "another range",
                     are_apart ? on_line(loops[a].line) : "",
                     "; check the order of the indices, and for a missing or stray transpose, `[:, None]` or "
                     "`keepdims=True`");
}

Extent meet(const Extent& a, const Extent& b, int side) {
  Extent both{
      tighter(a.first, b.first, maximum), tighter(a.end, b.end, minimum), {}, common_axis(a.axis, b.axis, side)};
  const bool ends_are_lengths = is_same_bound(a.end, a.length) && is_same_bound(b.end, b.length);
  both.length = ends_are_lengths ? both.end : tighter(a.length, b.length, minimum);
  return both;
}

Expr inherit_extents(Expr result, const std::vector<Expr>& operands) {
  if (result.is_scalar()) return result;
  Tracer& tracer = Tracer::current();
  for (const Expr& operand : operands) {
    for (int own = 0, axis = result.rank() - operand.rank(); own < operand.rank(); ++own, ++axis) {
      if (operand.side(own) != result.side(axis) || Tracer::adds_no_extent(operand, result, own)) continue;
      const Extent both = meet(tracer.extent(result, axis), tracer.extent(operand, own), result.side(axis));
      result = tracer.with_extent(result, axis, both);
    }
  }
  return result;
}

std::optional<Expr> origin_of(const Expr& tile, int axis) {
  const Extent extent = extent_of(tile, axis);
  if (extent.axis != Extent::kSortedAxis || !extent.first) return {};
  return cast(clamp(*extent.first, 0, tile.side(axis)), DType::I32);
}

void require_unsorted_origin(const Expr& tile, int axis) {
  if (!origin_of(tile, axis)) return;
  fail<CompileError>(
      "a tile cannot index a sorted slice that may start before its array; start the slice from "
      "`maximum(start, 0)`, or index `concatenate([tile], axis)`");
}

Expr is_within(const Extent& extent, const Expr& tile, int axis) {
  const int side = tile.side(axis);
  const Expr position = positions_in(tile, axis);
  const Expr before_end = position < clamp(extent.end.value_or(side), 0, side);
  return extent.first ? before_end & (position >= clamp(*extent.first, 0, side)) : before_end;
}

Expr fill_outside(const Expr& tile, int axis, const Extent& extent, const Expr& filler) {
  if (!extent.first && !extent.end) return whole(tile);
  if (tile.rank() > 2) return fill_planes_outside(whole(tile), axis, extent, whole(cast(filler, tile.dtype())));
  const int side = tile.side(axis);
  const Expr is_short = extent.end.value_or(side) < side;
  const OwnVars own;
  Var filled(whole(tile));
  when(extent.first ? is_short | (*extent.first > 0) : is_short,
       [&] { filled = where(is_within(extent, filled, axis), filled, whole(cast(filler, tile.dtype()))); });
  return filled;
}

}  // namespace zellige::lang
