// Scans and reductions with the user's operator, and sorting.
#include <algorithm>
#include <bit>

#include "ir/ir.h"
#include "language/extents.h"
#include "language/ranks.h"
#include "language/rearrange.h"
#include "language/tracer.h"
#include "support/check.h"
#include "zellige/algorithms.h"

namespace zellige::lang {
namespace {

using Parts = std::vector<Expr>;

Parts combined(const Combine& combine, const Parts& earlier, const Parts& later) {
  Parts result = combine(earlier, later);
  if (result.size() != later.size())
    fail<CompileError>("the operator takes elements of ", later.size(), " parts, but gives ", result.size());
  for (size_t i = 0; i < result.size(); ++i) {
    if (result[i].dtype() != later[i].dtype())
      fail<CompileError>("the operator takes ", name_of(later[i].dtype()), ", but gives ", name_of(result[i].dtype()));
    result[i] = whole(full(later[i].rows(), later[i].cols(), result[i]));
  }
  return result;
}

// Whether the element `a`, from the place `a_at`, is sorted before `b`.
Expr precedes(const Expr& a, const Expr& a_at, const Expr& b, const Expr& b_at, bool descending) {
  const Expr &low = descending ? b : a, &high = descending ? a : b;
  if (!is_float(a.dtype())) return (low < high) | ((a == b) & (a_at < b_at));
  return (low < high) | (isnan(high) & !isnan(low)) | (((a == b) | (isnan(a) & isnan(b))) & (a_at < b_at));
}

}  // namespace

// Each step combines with what lies twice as far back.
Parts scan(const Parts& tiles, int axis, const Combine& combine, bool reverse) {
  if (has_planes(tiles))
    return along_lines(tiles, axis, [&](const Parts& x, int along) { return scan(x, along, combine, reverse); });
  Parts parts = aligned("a scan", tiles, axis);
  const int side = parts[0].side(axis);
  const Extent along = extent_of(parts[0], axis), across = extent_of(parts[0], 1 - axis);
  const Expr position = positions_along(axis, side);
  for (Expr& part : parts) part = whole(part);
  for (int distance = 1; distance < side; distance *= 2) {
    Parts earlier;
    for (const Expr& part : parts)
      earlier.push_back(shuffle({part}, axis, position + (reverse ? distance : -distance)));
    const Expr has_earlier = reverse ? position + distance < clamp(along.end.value_or(side), 0, side)
                                     : position - distance >= clamp(along.first.value_or(0), 0, side);
    const Parts both = combined(combine, earlier, parts);
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = where(has_earlier, both[i], parts[i]);
  }
  for (Expr& part : parts) part = with_extents(part, axis, along, across);
  return parts;
}

// Each step combines neighbours, which keeps their order.
Parts reduce(const Parts& tiles, int axis, const Combine& combine) {
  if (has_planes(tiles))
    return along_lines(tiles, axis, [&](const Parts& x, int along) { return reduce(x, along, combine); });
  Parts parts = aligned("a reduction", tiles, axis);
  int side = parts[0].side(axis);
  const Extent along = extent_of(parts[0], axis), across = extent_of(parts[0], 1 - axis);
  const Expr is_empty = along.count(side) == 0;
  Expr first = clamp(along.first.value_or(0), 0, side), end = clamp(along.end.value_or(side), 0, side);
  while (side > 1) {
    side = (side + 1) / 2;
    const Expr even = positions_along(axis, side) * 2;
    Parts left, right;
    for (const Expr& part : parts) {
      left.push_back(shuffle({part}, axis, even));
      right.push_back(shuffle({part}, axis, even + 1));
    }
    const Parts both = combined(combine, left, right);
    for (size_t i = 0; i < parts.size(); ++i)
      parts[i] = where(even < first, right[i], where(even + 1 < end, both[i], left[i]));
    first = first >> 1;
    end = (end + 1) >> 1;
  }
  for (Expr& part : parts) part = with_extents(where(is_empty, constant(0, part.dtype()), part), axis, {}, across);
  return parts;
}

// A bitonic network in which every comparison puts the lesser first, so that positions past the end, as if greater
// than all, need never move. To merge two sorted runs, each position meets its mirror image, and then the positions a
// quarter, an eighth and so on of the whole away.
Sorted sort(const Expr& tile, int axis, bool descending) {
  require_tile_and_axis("sort", tile, axis);
  if (tile.rank() > 2) {
    const Parts both = along_lines(Parts{tile}, axis, [&](const Parts& x, int along) {
      const Sorted sorted = sort(x[0], along, descending);
      return Parts{sorted.values, sorted.places};
    });
    return {both[0], both[1]};
  }
  const int side = tile.side(axis);
  const Extent own = extent_of(tile, axis);
  const Expr first = cast(clamp(own.first.value_or(0), 0, side), DType::I32);
  const Expr count = cast(own.count(side), DType::I32), position = positions_along(axis, side);
  const Expr keys = cast(tile, tile.dtype() == DType::Bool ? DType::I32 : ir::computed_as(tile.dtype()));
  const Spilled values = Spilled::for_gathers(keys, axis);
  const Spilled places =
      Spilled::for_gathers(full(tile.rows(), tile.cols(), position + first - origin_of(tile, axis).value_or(0)), axis);
  if (own.first) values.store(values.run(axis, first, side));

  loop(1, std::bit_width(static_cast<unsigned>(side - 1)) + 1, [&](const Expr& level) {
    loop(0, level, [&](const Expr& step) {
      const Expr span = cast(1 << (level - step), DType::I32);
      const Expr partner = position ^ where(step == 0, span - 1, span >> 1);
      const Expr mine = values.run(axis, 0, side), my_place = places.run(axis, 0, side);
      const Expr theirs = values.at(axis, partner), their_place = places.at(axis, partner);
      const Expr swaps = (maximum(position, partner) < count) &
                         (precedes(theirs, their_place, mine, my_place, descending) == (position < partner));
      values.store(where(swaps, theirs, mine));
      places.store(where(swaps, their_place, my_place));
    });
  });
  // The elements go back between the padding, so that they line up with the slice that they came from.
  const Extent along{own.first, own.end, own.length, own.first ? Extent::kSortedAxis : own.axis};
  const Extent across = extent_of(tile, 1 - axis);
  return {with_extents(cast(values.run(axis, -first, side), tile.dtype()), axis, along, across),
          with_extents(places.run(axis, -first, side), axis, along, across)};
}

Sorted top_k(const Expr& tile, int axis, int k) {
  require_tile_and_axis("top_k", tile, axis);
  if (k < 1 || k > tile.side(axis)) fail<CompileError>("top_k takes a k from 1 to ", tile.side(axis), ", not ", k);
  const Sorted all = sort(tile, axis, true);
  const auto first_of = [&](const Expr& sorted) {
    const Expr best = slice(sorted, axis, 0, k);
    TileShape shape = TileShape::of(best);
    Extent& along = shape.extents[axis];
    if (along.axis < 0) along.axis = Extent::kRankedAxis;
    return shape.given_to(fill_outside(best, axis, along, 0));  // a store would write what the padding holds
  };
  return {first_of(all.values), first_of(all.places)};
}

}  // namespace zellige::lang
