// Loads, stores, gathers and scatters.
#include "ir/verify.h"
#include "language/extents.h"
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
      if (index.tile_axis > 1 || axes[index.tile_axis] != ir::kNoAxis)
        fail<CompileError>("a tile takes `rows` from at most one axis, and `cols` from at most one other");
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

  // Of a side that a range gives.
  std::optional<Extent> extent(int side) const {
    return axes[side] == ir::kNoAxis ? std::nullopt : indices[axes[side]].extent;
  }

  // A step's block may be written to a whole axis, and the other way round, unless it is just turned the wrong way.
  void require_lined_up(const Expr& tile) const {
    const auto loop_of = [&](int side) { return extent(side).value_or(Extent{}).axis; };
    for (const int side : {0, 1}) {
      const int own = loop_of(side), given = extent_of(tile, side).axis;
      const bool is_turned = given == loop_of(1 - side) && given != extent_of(tile, 1 - side).axis;
      if (given >= 0 && (own >= 0 || is_turned)) common_axis(own, given, sizes[side]);
    }
  }

  Expr with_extents(Expr tile) const {
    bool is_zero_padded = true;
    for (const int side : {0, 1}) {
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
  int axes[2] = {ir::kNoAxis, ir::kNoAxis};
  int sizes[2] = {1, 1};
  Expr counts[2] = {1, 1};
};

Expr stored_as(const Ref& array, const Expr& value) {
  if (is_float(value.dtype()) && !is_float(array.dtype()))
    fail<CompileError>("storing ", name_of(value.dtype()), " into ", name_of(array.dtype()), " needs a cast");
  return cast(value, array.dtype());
}

void write_tile(OpKind kind, const Ref& array, const std::vector<Index>& indices, const Expr& value) {
  Tracer& tracer = Tracer::current();
  Window window(array, indices);
  const Expr given = full(window.sizes[0], window.sizes[1], stored_as(array, value));
  window.require_lined_up(given);
  Expr tile = given;
  for (const int side : {0, 1}) {
    const Extent extent = extent_of(given, side);
    const std::optional<Extent> own = window.extent(side);
    Expr limit = window.limit(side);
    const Facts& facts = tracer.facts();
    if (extent.length && !facts.is_at_least(tracer.value_of(*extent.length), tracer.value_of(window.counts[side]))) {
      const bool was_asked_to_stop = !own && extent.axis < 0;  // by `valid` or `limit`
      if (was_asked_to_stop || kind == OpKind::AtomicAdd ||
          facts.is_loaded_from(tracer.value_of(given), tracer.value_of(array))) {
        limit = minimum(limit, *extent.length);
      } else {
        tile = fill_outside(tile, side, Extent::of_length(*extent.length), 0);
      }
    }
    window.operands.push_back(tracer.value_of(limit));
  }
  window.operands.push_back(tracer.value_of(tile));
  tracer.append({kind, window.operands, {}, window.attributes(), {}});
}

void write_elements(OpKind kind, const Ref& array, const std::vector<Expr>& indices, const Expr& value, Expr condition,
                    const ir::Attributes& attributes = {}) {
  Tracer& tracer = Tracer::current();
  std::vector<Expr> all = indices;
  all.insert(all.end(), {value, condition});
  for (const Expr& x : all) {
    for (const int axis : {0, 1})
      if (Tracer::has_padding(x, axis)) condition = condition & is_within(extent_of(x, axis), axis, x.side(axis));
  }
  for (const int axis : {0, 1}) {
    int shared = Extent::kAnyAxis;
    for (const Expr& x : all)
      if (const int own = extent_of(x, axis).axis; own >= 0) shared = common_axis(shared, own, x.side(axis));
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

Index run_of(int tile_axis, const Expr& start, int size, const std::optional<Expr>& valid) {
  Index index(start);
  index.tile_axis = tile_axis;
  index.size = size;
  index.valid = valid;
  return index;
}

}  // namespace

Index rows(const Expr& start, int size, const std::optional<Expr>& valid) { return run_of(0, start, size, valid); }
Index cols(const Expr& start, int size, const std::optional<Expr>& valid) { return run_of(1, start, size, valid); }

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
