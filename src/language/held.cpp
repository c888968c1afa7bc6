#include "language/held.h"

#include <algorithm>
#include <memory>
#include <set>
#include <utility>

#include "language/ranks.h"
#include "language/tracer.h"
#include "support/check.h"
#include "zellige/algorithms.h"
#include "zellige/front_end.h"

namespace zellige::lang {
namespace {

// A tile in a step's scratch. A plane is one block of it if both its axes have a stride of 1, and otherwise a gather.
class TileScratch {
 public:
  // With an axis for each of the tile's, so that every plane is a block.
  TileScratch(DType dtype, const Sides& sides) : sides_(sides) {
    std::vector<Expr> shape;
    for (const int side : sides) {
      steps_.push_back({std::max(0, static_cast<int>(shape.size()) - (side == 1)), 1});
      if (side > 1) shape.emplace_back(side);
    }
    allocate(dtype, shape.empty() ? std::vector<Expr>{1} : shape);
  }

  // As the matrix of `folded_at`.
  TileScratch(DType dtype, const Sides& sides, int boundary) : sides_(sides), steps_(sides.size()) {
    std::array<int, 2> shape{1, 1};
    for (int axis = static_cast<int>(sides.size()); axis-- > 0;) {
      const int array_axis = axis < boundary ? 0 : 1;
      steps_[axis] = {array_axis, shape[array_axis]};
      shape[array_axis] *= sides[axis];
    }
    allocate(dtype, {shape[0], shape[1]});
  }

  const Ref& array() const { return *array_; }

  Expr read(const Plane& plane) const {
    return is_block(plane) ? array_->load(block(plane)) : array_->at(elements(plane));
  }

  void write(const Plane& plane, const Expr& value) const {
    is_block(plane) ? array_->store(block(plane), whole(value)) : array_->set(elements(plane), whole(value));
  }

 private:
  struct Step {
    int array_axis = 0, stride = 1;
  };

  void allocate(DType dtype, const std::vector<Expr>& shape) {
    if (elements_in(sides_) > ir::kMaxTileElements) {
      fail<CompileError>("a tile of ", described(sides_), " must be kept here, and may then have at most ",
                         ir::kMaxTileElements, " elements; use smaller tiles");
    }
    array_ = scratch(dtype, shape);
  }

  bool spans(int axis) const { return axis != kNewAxis && sides_[axis] > 1; }

  bool is_block(const Plane& plane) const {
    const auto is_dense = [&](int axis) { return !spans(axis) || steps_[axis].stride == 1; };
    return std::ranges::any_of(plane.axes, [&](int axis) { return spans(axis); }) &&
           std::ranges::all_of(plane.axes, is_dense);
  }

  std::vector<Expr> origin(const Plane& plane) const {
    std::vector<Expr> origin(array_->rank(), 0);
    for (int axis = 0; axis < sides_.size(); ++axis) {
      const auto [array_axis, stride] = steps_[axis];
      if (spans(axis) && !plane.runs_along(axis))
        origin[array_axis] = origin[array_axis] + plane.positions[axis] * stride;
    }
    return origin;
  }

  std::vector<Index> block(const Plane& plane) const {
    const std::vector<Expr> first = origin(plane);
    std::vector<Index> indices(first.begin(), first.end());
    for (const int side : {0, 1}) {
      if (const int axis = plane.axes[side]; spans(axis))
        indices[steps_[axis].array_axis] = along(side, first[steps_[axis].array_axis], sides_[axis]);
    }
    return indices;
  }

  std::vector<Expr> elements(const Plane& plane) const {
    std::vector<Expr> indices = origin(plane);
    for (const int side : {0, 1}) {
      if (const int axis = plane.axes[side]; spans(axis)) {
        Expr& index = indices[steps_[axis].array_axis];
        index = index + (side == 0 ? row_indices(sides_[axis]) : col_indices(sides_[axis])) * steps_[axis].stride;
      }
    }
    return indices;
  }

  Sides sides_;
  std::vector<Step> steps_;
  std::optional<Ref> array_;
};

// Scratch that is filled only if a plane is read from it, and then ahead of the loop that reads.
std::function<const TileScratch&()> when_first_read(std::function<TileScratch()> fill) {
  return [fill = std::move(fill), depth = Tracer::current().depth(),
          filled = std::make_shared<std::optional<TileScratch>>()]() -> const TileScratch& {
    if (!*filled) Tracer::current().at_depth(depth, [&] { *filled = fill(); });
    return **filled;
  };
}

// Its number among the planes along `axes`, in row-major order, if that is known while tracing.
std::optional<int64_t> number_of(const Plane& plane, const Sides& sides, PlaneAxes axes) {
  int64_t number = 0;
  for (int axis = 0; axis < sides.size(); ++axis) {
    if (axis == axes[0] || axis == axes[1]) continue;
    const std::optional<int64_t> position = Tracer::current().known(plane.positions[axis]);
    if (!position || *position < 0 || *position >= sides[axis]) return {};
    number = number * sides[axis] + *position;
  }
  return number;
}

PlaneAxes without_unit_sides(PlaneAxes axes, const Sides& sides) {
  for (int& axis : axes)
    if (axis != kNewAxis && sides[axis] == 1) axis = kNewAxis;
  return axes;
}

int last_long_axis(const Sides& sides, int begin, int end) {
  for (int axis = end; axis-- > begin;)
    if (sides[axis] > 1) return axis;
  return kNewAxis;
}

// The planes that are blocks of the folded matrix, unless those are too narrow to be worth a step each.
PlaneAxes axes_to_fold(const Sides& sides, int boundary) {
  const int col_axis = last_long_axis(sides, boundary, static_cast<int>(sides.size()));
  if (col_axis == kNewAxis || sides[col_axis] <= kMostUnrolledPlanes) return usual_axes(sides);
  return {last_long_axis(sides, 0, boundary), col_axis};
}

// Whether the tile is a matrix of short runs, such as pairs, which folding lays side by side in each row.
bool has_short_runs(const Sides& sides, int boundary) {
  return sides.size() == 3 && boundary == 1 && sides[2] <= kMostUnrolledPlanes;
}

int carried_boundary(const Sides& sides) { return last_long_axis(sides, 0, static_cast<int>(sides.size())); }

bool has_few_planes(const Sides& sides) { return count_planes(sides, usual_axes(sides)) <= kMostUnrolledPlanes; }

std::vector<Expr> planes_of(const Expr& tile, PlaneAxes axes) {
  std::vector<Expr> parts;
  for_each_plane(tile.sides(), axes, {}, [&](PlaneReader& read, const Plane& plane) {
    parts.push_back(plane.filled(tile.sides(), read(tile, plane)));
  });
  return parts;
}

}  // namespace

std::vector<Expr> from_planes(const TileShape& shape, PlaneAxes axes, const PlaneResults& compute) {
  const bool are_few = count_planes(shape.sides, axes) <= kMostUnrolledPlanes;
  std::vector<std::vector<Expr>> planes;
  const auto add_plane = [&](PlaneReader& read, const Plane& plane) { planes.push_back(compute(read, plane)); };
  // Of many planes, this one only shows the results' dtypes, sides and extents. It is dead code.
  for_each_plane(are_few ? shape.sides : Sides(shape.sides.size(), 1), axes, {}, add_plane);

  std::vector<Expr> tiles;
  std::vector<TileScratch> places;
  for (size_t i = 0; i < planes[0].size(); ++i) {
    const Expr& first = planes[0][i];
    TileShape own = shape;
    for (const int side : {0, 1}) {
      if (axes[side] == kNewAxis) continue;
      own.sides[axes[side]] = first.side(side);
      own.extents[axes[side]] = extent_of(first, side);
    }
    std::vector<Expr> parts;
    parts.reserve(planes.size());
    for (const std::vector<Expr>& results : planes) parts.push_back(results[i]);
    const auto from_scratch = [&] {
      return from_recipe(first.dtype(), own.sides, parts,
                         [place = places.emplace_back(first.dtype(), own.sides)](PlaneReader&, const Plane& plane) {
                           return place.read(plane);
                         });
    };
    tiles.push_back(own.given_to(are_few ? from_parts(parts, own.sides, axes) : from_scratch()));
  }
  if (are_few) return tiles;

  std::vector<std::optional<Expr>> lengths;
  lengths.reserve(shape.extents.size());
  for (const Extent& extent : shape.extents) lengths.push_back(extent.length);
  for_each_plane(shape.sides, axes, lengths, [&](PlaneReader& read, const Plane& plane) {
    const std::vector<Expr> results = compute(read, plane);
    for (size_t i = 0; i < places.size(); ++i) places[i].write(plane, results[i]);
  });
  return tiles;
}

Expr held(const Expr& tile) {
  return from_planes(TileShape::of(whole(tile)), usual_axes(tile.sides()), [&](PlaneReader& read, const Plane& plane) {
    return std::vector{plane.filled(tile.sides(), read(tile, plane))};
  })[0];
}

Expr from_parts(const std::vector<Expr>& parts, const Sides& sides, PlaneAxes axes) {
  const auto place = when_first_read([=] {
    TileScratch scratch(parts[0].dtype(), sides);
    auto part = parts.begin();
    for_each_plane(sides, axes, {}, [&](PlaneReader&, const Plane& plane) { scratch.write(plane, *part++); });
    return scratch;
  });
  const PlaneAxes own = without_unit_sides(axes, sides);
  return from_recipe(parts[0].dtype(), sides, parts, [=](PlaneReader&, const Plane& plane) {
    const bool is_turned = plane.axes != own && plane.axes == PlaneAxes{own[1], own[0]};
    const std::optional<int64_t> number = number_of(plane, sides, axes);
    if (!number || (plane.axes != own && !is_turned)) return place().read(plane);
    return is_turned ? transpose(parts[*number]) : parts[*number];
  });
}

Expr folded_at(const Expr& tile, int boundary) {
  const Sides sides = tile.sides();
  if (has_short_runs(sides, boundary)) return interleave(planes_of(tile, {0, 1}), 1);
  const TileScratch place(tile.dtype(), sides, boundary);
  for_each_plane(sides, axes_to_fold(sides, boundary), {},
                 [&](PlaneReader& read, const Plane& plane) { place.write(plane, read(tile, plane)); });
  const auto height = static_cast<int>(elements_in({sides.begin(), sides.begin() + boundary}));
  const Expr matrix = place.array().load({rows(0, height), cols(0, static_cast<int>(elements_in(sides) / height))});
  Tracer& tracer = Tracer::current();
  tracer.facts().note_read_from(tracer.value_of(matrix), tracer.token_of(tile));
  return whole(matrix);
}

Expr unfolded_at(const Expr& matrix, const Sides& sides, int boundary) {
  const auto place = when_first_read([matrix = whole(matrix), sides, boundary] {
    TileScratch scratch(matrix.dtype(), sides, boundary);
    scratch.array().store({rows(0, matrix.rows()), cols(0, matrix.cols())}, matrix);
    return scratch;
  });
  return from_recipe(matrix.dtype(), sides, {matrix}, [=, matrix = whole(matrix)](PlaneReader&, const Plane& plane) {
    if (has_short_runs(sides, boundary) && plane.axes == without_unit_sides({0, 1}, sides))
      if (const std::optional<int64_t> offset = number_of(plane, sides, {0, 1}))
        return slice(matrix, 1, static_cast<int>(*offset), sides[1], sides[2]);
    return place().read(plane);
  });
}

std::vector<Expr> carried_parts(const Expr& tile) {
  if (tile.rank() <= 2) return {tile};
  if (const std::vector<Expr>& parts = Tracer::current().recipe_of(tile).parts; !parts.empty()) return parts;
  const Sides sides = tile.sides();
  if (has_few_planes(sides)) return planes_of(tile, usual_axes(sides));
  return {folded_at(tile, carried_boundary(sides))};
}

Expr from_carried_parts(const std::vector<Expr>& parts, const Sides& sides) {
  if (sides.size() <= 2) return parts[0];
  const Expr tile = has_few_planes(sides) ? from_parts(parts, sides, usual_axes(sides))
                                          : unfolded_at(parts[0], sides, carried_boundary(sides));
  Tracer::current().recipe_of(tile).parts = parts;
  return tile;
}

Expr as_carried(const Expr& tile) {
  if (tile.rank() <= 2 || !Tracer::current().recipe_of(tile).parts.empty()) return tile;
  const TileShape shape = TileShape::of(tile);
  return shape.given_to(from_carried_parts(carried_parts(tile), shape.sides));
}

Expr as_loaded_now(const Expr& tile, const Ref& array) {
  const Sides sides = tile.sides();
  const Expr copy = held(tile);
  if (has_few_planes(sides)) return copy;
  return from_recipe(tile.dtype(), sides, {tile, copy}, [=](PlaneReader& read, const Plane& plane) {
    Tracer& tracer = Tracer::current();
    // A reader of its own, so that no other recipe shares the value that may be replaced.
    const Expr direct = plane.filled(sides, PlaneReader()(tile, plane));
    const Expr copied = plane.filled(sides, read(copy, plane));
    tracer.late_reads.push_back({tracer.value_of(array), tracer.value_of(direct), tracer.value_of(copied)});
    return direct;
  });
}

void settle_reads(ir::Block& grid) {
  Tracer& tracer = Tracer::current();
  if (tracer.late_reads.empty()) return;
  std::set<ir::Value> written;
  ir::walk(grid, [&](const ir::Op& op) {
    if (ir::writes_memory(op.kind)) written.insert(tracer.facts().memory_of(op.operands[0]));
  });
  std::map<ir::Value, ir::Value> copies;
  for (const auto& [array, direct, copied] : std::exchange(tracer.late_reads, {}))
    if (written.contains(tracer.facts().memory_of(array))) copies[direct] = copied;
  substitute(grid, copies);
}

}  // namespace zellige::lang
