// Loads, stores, gathers and scatters.
#include <algorithm>

#include "ir/verify.h"
#include "language/extents.h"
#include "language/held.h"
#include "language/ranks.h"
#include "language/rearrange.h"
#include "language/tracer.h"
#include "support/check.h"

namespace zellige::lang {
namespace {

using ir::OpKind;
using ir::Value;

Expr as_index(const Expr& x) {
  if (!is_integer(x.dtype())) fail<CompileError>("an index must be an integer, not ", name_of(x.dtype()));
  return cast(x, DType::I64);
}

std::vector<Value> array_and_indices(const Ref& array, const std::vector<Expr>& indices) {
  if (indices.size() != array.rank())
    fail<CompileError>("an array of ", array.rank(), " axes needs as many indices, not ", indices.size());
  std::vector<Value> operands{Tracer::current().value_of(array)};
  for (const Expr& index : indices) operands.push_back(Tracer::current().value_of(as_index(index)));
  return operands;
}

// The planes of a tile of three or four axes, where they lie in an array.
struct PlanesInArray {
  std::vector<Index> indices;
  std::vector<Expr> limits;  // for each axis of the tile

  // Each position is inside its run, or else the plane has no valid rows.
  std::vector<Index> of(const Plane& plane) const {
    std::vector<Index> own;
    Expr is_live = true;
    for (const Index& index : indices) {
      const int axis = index.tile_axis;
      if (axis < 0) {
        own.push_back(index);
      } else if (plane.runs_along(axis)) {
        own.push_back(along(axis == plane.axes[0] ? 0 : 1, index.start, index.size, limits[axis]));
        own.back().extent = Extent{};
      } else {
        own.emplace_back(index.start + plane.positions[axis]);
        if (Tracer::current().known(limits[axis]) != index.size)
          is_live = is_live & (plane.positions[axis] < limits[axis]);
      }
    }
    if (Tracer::current().known(is_live) == 1) return own;
    // With no run in the plane, a position before the array's start says the same.
    const auto run = std::ranges::find_if(own, [](const Index& index) { return index.tile_axis >= 0; });
    if (run == own.end()) {
      own[0].start = where(is_live, own[0].start, -1);
    } else {
      run->valid = where(is_live, run->valid.value_or(run->size), 0);
    }
    return own;
  }
};

// The part of an array that a tile covers.
struct Window {
  // `size_of` gives the length of each of the array's axes.
  Window(const Ref& array, const std::vector<Index>& indices, std::function<Expr(int)> size_of)
      : indices(indices), size_of(std::move(size_of)) {
    std::vector<Expr> origin;
    for (int axis = 0; axis < indices.size(); ++axis) {
      const Index& index = indices[axis];
      origin.push_back(index.start);
      if (index.tile_axis < 0) continue;
      if (axes[index.tile_axis] != ir::kNoAxis)
        fail<CompileError>("a tile takes `rows` from at most one axis, `cols` from at most one other, and so on");
      sizes.resize(std::max<size_t>(sizes.size(), index.tile_axis + 1), 1);
      axes[index.tile_axis] = axis;
      sizes[index.tile_axis] = index.size;
      const Expr count = as_index(index.valid.value_or(index.size));
      counts[index.tile_axis] = index.extent ? count : minimum(count, index.size);
    }
    operands = array_and_indices(array, origin);
  }

  Window(const Ref& array, const std::vector<Index>& indices)
      : Window(array, indices, [&](int axis) { return array.size(axis); }) {}

  ir::Attributes attributes() const { return {.row_axis = axes[0], .col_axis = axes[1]}; }

  // How many positions of a side an access is told to take. TMA needs no help to stop at an array's end.
  Expr limit(int side) const {
    if (axes[side] == ir::kNoAxis) return counts[side];
    Tracer& tracer = Tracer::current();
    const Index& index = indices[axes[side]];
    const bool ends_with_array =
        index.valid && index.loop_end &&
        tracer.facts().are_equal(tracer.value_of(*index.loop_end), tracer.value_of(size_of(axes[side])));
    return ends_with_array ? Expr(sizes[side]) : counts[side];
  }

  int rank() const { return static_cast<int>(sizes.size()); }

  PlanesInArray planes() const {
    if (elements_in(sizes) > ir::kMaxTileElements)
      fail<CompileError>("a load or store may have at most ", ir::kMaxTileElements, " elements, unlike ",
                         described(sizes));
    PlanesInArray planes{indices, {}};
    for (int side = 0; side < rank(); ++side) planes.limits.push_back(limit(side));
    return planes;
  }

  // Of a side that a range gives.
  std::optional<Extent> extent(int side) const {
    return axes[side] == ir::kNoAxis ? std::nullopt : indices[axes[side]].extent;
  }

  // A step's block may be written to a whole axis, and the other way round, unless it is just turned the wrong way.
  void require_lined_up(const Expr& tile) const {
    const auto loop_of = [&](int side) { return extent(side).value_or(Extent{}).axis; };
    for (int side = 0; side < rank(); ++side) {
      const int own = loop_of(side), given = extent_of(tile, side).axis;
      bool is_turned = false;
      for (int other = 0; other < rank(); ++other)
        is_turned |= given == loop_of(other) && given != extent_of(tile, other).axis;
      if (given >= 0 && (own >= 0 || is_turned)) common_axis(own, given, sizes[side]);
    }
  }

  Expr with_extents(Expr tile) const {
    bool is_zero_padded = true;
    for (int side = 0; side < rank(); ++side) {
      if (axes[side] == ir::kNoAxis) continue;
      const Index& index = indices[axes[side]];
      is_zero_padded &= !index.extent || !index.extent->first;
      tile = with_extent(tile, side, index.extent ? *index.extent : slice_extent(index, size_of(axes[side])));
    }
    return Tracer::with_zero_padding(tile, is_zero_padded);
  }

  const std::vector<Index>& indices;
  std::function<Expr(int)> size_of;
  std::vector<Value> operands;  // the array and the origin
  int axes[kMaxTileRank] = {ir::kNoAxis, ir::kNoAxis, ir::kNoAxis, ir::kNoAxis};
  Sides sizes{1, 1};
  Expr counts[kMaxTileRank] = {1, 1, 1, 1};
};

Expr stored_as(const Ref& array, const Expr& value) {
  if (is_float(value.dtype()) && !is_float(array.dtype()))
    fail<CompileError>("storing ", name_of(value.dtype()), " into ", name_of(array.dtype()), " needs a cast");
  return cast(value, array.dtype());
}

void write_tile(OpKind kind, const Ref& array, const std::vector<Index>& indices, const Expr& value) {
  Tracer& tracer = Tracer::current();
  const std::vector<Index> inside = moved_inside(indices, value);
  Window window(array, inside);
  const Expr given = broadcast_to(stored_as(array, value), window.sizes);
  window.require_lined_up(given);
  Expr tile = given;
  std::vector<Expr> limits;
  for (int side = 0; side < window.rank(); ++side) {
    const Extent extent = extent_of(given, side);
    const std::optional<Extent> own = window.extent(side);
    Expr limit = window.limit(side);
    const Facts& facts = tracer.facts();
    if (extent.length && !facts.is_at_least(tracer.value_of(*extent.length), tracer.value_of(window.counts[side]))) {
      const bool was_asked_to_stop = !own && extent.axis < 0;  // by `valid` or `limit`
      if (was_asked_to_stop || kind == OpKind::AtomicAdd ||
          facts.is_loaded_from(tracer.token_of(given), tracer.value_of(array))) {
        limit = minimum(limit, *extent.length);
      } else {
        tile = fill_outside(tile, side, Extent::of_length(*extent.length), 0);
      }
    }
    limits.push_back(cast(limit, limit.dtype()));
  }
  if (window.rank() > 2) {
    const PlanesInArray planes{inside, limits};
    for_each_plane(
        window.sizes, usual_axes(window.sizes), {limits.begin(), limits.end()},
        [&](PlaneReader& read, const Plane& plane) { write_tile(kind, array, planes.of(plane), read(tile, plane)); });
    return;
  }
  for (const Expr& operand : {limits[0], limits[1], tile}) window.operands.push_back(tracer.value_of(operand));
  tracer.append({kind, window.operands, {}, window.attributes(), {}});
}

void scatter_planes(std::vector<Expr> operands, const std::function<void(const std::vector<Expr>&)>& scatter) {
  std::vector<TileShape> shapes;
  shapes.reserve(operands.size());
  for (const Expr& x : operands) shapes.push_back(TileShape::of(whole(x)));
  const Sides sides = TileShape::broadcast(shapes).sides;
  for (Expr& x : operands) x = with_rank(x, static_cast<int>(sides.size()));
  for_each_plane(sides, usual_axes(sides), {}, [&](PlaneReader& read, const Plane& plane) {
    std::vector<Expr> planes;
    planes.reserve(operands.size());
    for (const Expr& x : operands) planes.push_back(read(x, plane));
    // An addition counts each element, also where all the operands are broadcast.
    planes.back() = plane.filled(sides, planes.back());
    scatter(planes);
  });
}

void write_elements(OpKind kind, const Ref& array, const std::vector<Expr>& indices, const Expr& value, Expr condition,
                    const ir::Attributes& attributes = {}) {
  Tracer& tracer = Tracer::current();
  std::vector<Expr> all = indices;
  all.insert(all.end(), {value, condition});
  for (const Expr& x : all) {
    for (int axis = 0; axis < x.rank(); ++axis)
      if (Tracer::has_padding(x, axis)) condition = condition & is_within(extent_of(x, axis), x, axis);
  }
  for (int from_end = 1; from_end <= kMaxTileRank; ++from_end) {
    int shared = Extent::kAnyAxis;
    for (const Expr& x : all) {
      const int axis = x.rank() - from_end;
      if (axis >= 0 && extent_of(x, axis).axis >= 0)
        shared = common_axis(shared, extent_of(x, axis).axis, x.side(axis));
    }
  }
  if (has_planes(all)) {
    all.back() = condition;
    return scatter_planes(all, [&](const std::vector<Expr>& planes) {
      write_elements(kind, array, {planes.begin(), planes.end() - 2}, planes.end()[-2], planes.back(), attributes);
    });
  }
  std::vector<Value> operands = array_and_indices(array, indices);
  operands.insert(operands.end(), {tracer.value_of(stored_as(array, value)), tracer.value_of(condition)});
  tracer.append({kind, std::move(operands), {}, attributes, {}});
}

ir::Attributes attributes_of(Atomic atomic, const Ref& array) {
  Tracer& tracer = Tracer::current();
  if (tracer.facts().is_step_scratch(tracer.value_of(array)))
    fail<CompileError>("a step's own scratch takes no atomic but a plain addition");
  using enum ir::Reduction;
  return {.reduction = atomic == Atomic::Add ? Sum : atomic == Atomic::Min ? Min : Max};
}

}  // namespace

Index along(int tile_axis, const Expr& start, int size, const std::optional<Expr>& valid) {
  if (tile_axis < 0 || tile_axis >= kMaxTileRank)
    fail<CompileError>("a tile has at most ", kMaxTileRank, " axes, and so no axis ", tile_axis);
  Index index(start);
  index.tile_axis = tile_axis;
  index.size = size;
  index.valid = valid;
  return index;
}

Index rows(const Expr& start, int size, const std::optional<Expr>& valid) { return along(0, start, size, valid); }
Index cols(const Expr& start, int size, const std::optional<Expr>& valid) { return along(1, start, size, valid); }

Extent slice_extent(const Index& slice, const Expr& axis_size) {
  Tracer& tracer = Tracer::current();
  const Expr start = as_index(slice.start);
  const Expr count = slice.valid ? minimum(as_index(*slice.valid), slice.size) : as_index(slice.size);
  Extent extent{{}, minimum(count, axis_size - start), count};
  if (!tracer.facts().is_not_negative(tracer.value_of(start))) extent.first = maximum(-start, 0);
  return extent;
}

Expr Ref::size(int axis) const {
  Tracer& tracer = Tracer::current();
  const Value size = tracer.emit(OpKind::Size, {tracer.value_of(*this)}, ir::Type::scalar(DType::I32), {.axis = axis});
  const int64_t pinned = tracer.program().type(tracer.value_of(*this)).shape[axis];
  if (const std::optional<Expr> stated = tracer.stated_size(*this, axis)) return *stated;
  return pinned == ir::kDynamic ? cast(tracer.expr_of(size), DType::I64) : tracer.integer(pinned);
}

Expr Ref::load(const std::vector<Index>& indices) const {
  Tracer& tracer = Tracer::current();
  Window window(*this, indices);
  if (window.rank() > 2) {
    const Expr tile = from_recipe(dtype_, window.sizes, {},
                                  [array = *this, planes = window.planes()](PlaneReader&, const Plane& plane) {
                                    return array.load(planes.of(plane));
                                  });
    return window.with_extents(as_loaded_now(tile, *this));
  }
  for (const int side : {0, 1}) window.operands.push_back(tracer.value_of(window.limit(side)));
  const ir::Type type = ir::Type::tile(dtype_, window.sizes[0], window.sizes[1]);
  const Expr tile = tracer.expr_of(tracer.emit(OpKind::Load, window.operands, type, window.attributes()));
  return window.with_extents(tile);
}

Expr Ref::load_pages(const Ref& table, const Index& positions, const std::vector<Index>& rest) const {
  Tracer& tracer = Tracer::current();
  if (rest.size() + 2 != rank_) {
    fail<CompileError>(
        "a load through pages takes an array [pages, slots, ...] and an index for each further axis, not ", rank_,
        " axes and ", rest.size(), " indices");
  }
  const int64_t slots = tracer.program().type(tracer.value_of(*this)).shape[1];
  if (slots < 1) fail<CompileError>("the size of a page (axis 1) must be known while tracing, and at least 1");
  if (table.rank() != 1 || (table.dtype() != DType::I32 && table.dtype() != DType::I64)) {
    fail<CompileError>("a table of pages has one axis of int32 or int64, not ", table.rank(), " of ",
                       name_of(table.dtype()), "; pick a row of it, or convert it");
  }
  if (positions.tile_axis < 0) fail<CompileError>("the positions in pages must be a run of them: `rows` or `cols`");

  std::vector<Index> indices{0, positions};
  indices.insert(indices.end(), rest.begin(), rest.end());
  Window window(*this, indices, [&](int axis) { return axis == 1 ? table.size(0) * slots : size(axis); });
  if (window.rank() > 2) {
    const PlanesInArray planes = window.planes();
    const int own = positions.tile_axis, across = window.rank() - (own == window.rank() - 1 ? 2 : 1);
    const auto one_plane = [&](PlaneReader&, const Plane& plane) {
      const std::vector<Index> at = planes.of(plane);
      return std::vector{whole(load_pages(table, at[1], {at.begin() + 2, at.end()}))};
    };
    const TileShape shape{window.sizes, std::vector<Extent>(window.rank())};
    return window.with_extents(from_planes(shape, {std::min(own, across), std::max(own, across)}, one_plane)[0]);
  }
  window.operands.erase(window.operands.begin() + 1);
  for (const int side : {0, 1}) window.operands.push_back(tracer.value_of(window.limit(side)));
  window.operands.push_back(tracer.value_of(table));
  const ir::Type type = ir::Type::tile(dtype_, window.sizes[0], window.sizes[1]);
  const Expr tile = tracer.expr_of(tracer.emit(OpKind::LoadPages, window.operands, type, window.attributes()));
  return window.with_extents(tile);
}

void Ref::store(const std::vector<Index>& indices, const Expr& tile) const {
  write_tile(OpKind::Store, *this, indices, tile);
}

void Ref::atomic_add(const std::vector<Index>& indices, const Expr& tile) const {
  write_tile(OpKind::AtomicAdd, *this, indices, tile);
}

Expr Ref::at(const std::vector<Expr>& indices) const {
  if (has_planes(indices)) {
    const Expr tile = on_each_plane(dtype_, indices, [array = *this](const auto& planes) { return array.at(planes); });
    return TileShape::of(tile).given_to(as_loaded_now(tile, *this));
  }
  Tracer& tracer = Tracer::current();
  const std::vector<Value> operands = array_and_indices(*this, indices);
  const ir::Type type = ir::broadcast_type(tracer.program(), std::span(operands).subspan(1), dtype_);
  return inherit_extents(tracer.expr_of(tracer.emit(OpKind::Gather, operands, type)), indices);
}

void Ref::set(const std::vector<Expr>& indices, const Expr& value, const Expr& condition) const {
  write_elements(OpKind::Scatter, *this, indices, value, condition);
}

void Ref::add_at(const std::vector<Expr>& indices, const Expr& value, const Expr& condition) const {
  write_elements(OpKind::ScatterAdd, *this, indices, value, condition);
}

void Ref::update_at(Atomic atomic, const std::vector<Expr>& indices, const Expr& value, const Expr& condition) const {
  write_elements(OpKind::ScatterAdd, *this, indices, value, condition, attributes_of(atomic, *this));
}

Expr Ref::fetch_and_update(Atomic atomic, const std::vector<Expr>& indices, const Expr& value) const {
  Tracer& tracer = Tracer::current();
  std::vector<Value> operands = array_and_indices(*this, indices);
  operands.insert(operands.end(), {tracer.value_of(stored_as(*this, value)), tracer.value_of(true)});
  return tracer.expr_of(
      tracer.emit(OpKind::ScatterAdd, operands, ir::Type::scalar(dtype_), attributes_of(atomic, *this)));
}

}  // namespace zellige::lang
