#include "language/extents.h"

#include "language/tracer.h"
#include "language/view_sizes.h"
#include "support/check.h"
#include "zellige/language.h"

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

}  // namespace

Expr Extent::count(int side) const {
  const Expr last = end.value_or(side);
  return maximum(first ? last - *first : last, 0);
}

bool Extent::has_bounds_of(const Extent& other) const {
  return is_same_bound(first, other.first) && is_same_bound(end, other.end) && is_same_bound(length, other.length);
}

Extent extent_of(const Expr& tile, int axis) {
  if (axis != 0 && axis != 1) fail<CompileError>("a tile has axes 0 and 1, not ", axis);
  return Tracer::current().extent(tile, axis);
}

Expr with_extent(const Expr& tile, int axis, const Extent& extent) {
  if (tile.is_scalar()) return tile;
  const bool stays_zero = extent_of(tile, axis).has_bounds_of(extent) && Tracer::is_zero_padded(tile);
  return Tracer::with_zero_padding(Tracer::current().with_extent(tile, axis, extent), stays_zero);
}

int common_axis(int a, int b, int side) {
  if (a < b) std::swap(a, b);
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
    for (const int axis : {0, 1}) {
      if (operand.is_scalar() || operand.side(axis) != result.side(axis)) continue;
      if (Tracer::adds_no_extent(operand, result, axis)) continue;
      const Extent both = meet(tracer.extent(result, axis), tracer.extent(operand, axis), result.side(axis));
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

Expr is_within(const Extent& extent, int axis, int side) {
  const Expr position = axis == 0 ? row_indices(side) : col_indices(side);
  const Expr before_end = position < clamp(extent.end.value_or(side), 0, side);
  return extent.first ? before_end & (position >= clamp(*extent.first, 0, side)) : before_end;
}

Expr fill_outside(const Expr& tile, int axis, const Extent& extent, const Expr& filler) {
  if (!extent.first && !extent.end) return whole(tile);
  const int side = tile.side(axis);
  const Expr is_short = extent.end.value_or(side) < side;
  Var filled(whole(tile));
  when(extent.first ? is_short | (*extent.first > 0) : is_short,
       [&] { filled = where(is_within(extent, axis, side), filled, whole(cast(filler, tile.dtype()))); });
  return filled;
}

}  // namespace zellige::lang
