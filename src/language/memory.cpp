// Loads, stores, gathers and scatters.
#include "ir/verify.h"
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
  Window(const Ref& array, const std::vector<Index>& indices) {
    std::vector<Expr> origin;
    for (int axis = 0; axis < indices.size(); ++axis) {
      const Index& index = indices[axis];
      origin.push_back(index.start);
      if (index.tile_axis < 0) continue;
      if (index.tile_axis > 1 || axes[index.tile_axis] != ir::kNoAxis)
        fail<CompileError>("a tile takes `rows` from at most one axis, and `cols` from at most one other");
      axes[index.tile_axis] = axis;
      sizes[index.tile_axis] = index.size;
      valid[index.tile_axis] = index.valid ? minimum(as_index(*index.valid), index.size) : as_index(index.size);
    }
    operands = array_and_indices(array, origin);
  }

  ir::Attributes attributes() const { return {.row_axis = axes[0], .col_axis = axes[1]}; }

  // A loaded tile, marked as padding past the valid extents and past the end of each axis.
  Expr padded(Expr tile, const std::vector<Index>& indices, const std::function<Expr(int)>& size_of) const {
    for (const int side : {0, 1}) {
      if (axes[side] == ir::kNoAxis) continue;
      const Expr left = size_of(axes[side]) - indices[axes[side]].start;
      tile = Tracer::current().with_valid(tile, side, minimum(valid[side], left));
    }
    return Tracer::with_zero_padding(tile);
  }

  std::vector<Value> operands;  // the array and the origin
  int axes[2] = {ir::kNoAxis, ir::kNoAxis};
  int sizes[2] = {1, 1};
  Expr valid[2] = {1, 1};
};

Expr stored_as(const Ref& array, const Expr& value) {
  if (is_float(value.dtype()) && !is_float(array.dtype()))
    fail<CompileError>("storing ", name_of(value.dtype()), " into ", name_of(array.dtype()), " needs a cast");
  return cast(value, array.dtype());
}

void write_tile(OpKind kind, const Ref& array, const std::vector<Index>& indices, const Expr& value) {
  Tracer& tracer = Tracer::current();
  Window window(array, indices);
  const Expr tile = full(window.sizes[0], window.sizes[1], stored_as(array, value));
  for (const int axis : {0, 1}) {
    const Expr& limit = window.valid[axis];
    window.operands.push_back(
        tracer.value_of(Tracer::has_padding(tile, axis) ? minimum(limit, tracer.valid(tile, axis)) : limit));
  }
  window.operands.push_back(tracer.value_of(tile));
  tracer.append({kind, window.operands, {}, window.attributes(), {}});
}

void write_elements(OpKind kind, const Ref& array, const std::vector<Expr>& indices, const Expr& value,
                    Expr condition) {
  Tracer& tracer = Tracer::current();
  std::vector<Expr> all = indices;
  all.insert(all.end(), {value, condition});
  for (const Expr& x : all) {
    if (Tracer::has_padding(x, 0)) condition = condition & (row_indices(x.rows()) < tracer.valid(x, 0));
    if (Tracer::has_padding(x, 1)) condition = condition & (col_indices(x.cols()) < tracer.valid(x, 1));
  }
  std::vector<Value> operands = array_and_indices(array, indices);
  operands.insert(operands.end(), {tracer.value_of(stored_as(array, value)), tracer.value_of(condition)});
  tracer.append({kind, std::move(operands), {}, {}, {}});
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

Expr Ref::size(int axis) const {
  Tracer& tracer = Tracer::current();
  const Value size = tracer.emit(OpKind::Size, {tracer.value_of(*this)}, ir::Type::scalar(DType::I32), {.axis = axis});
  const int64_t pinned = tracer.program().type(tracer.value_of(*this)).shape[axis];
  return pinned == ir::kDynamic ? cast(tracer.expr_of(size), DType::I64) : tracer.integer(pinned);
}

Expr Ref::load(const std::vector<Index>& indices) const {
  Tracer& tracer = Tracer::current();
  Window window(*this, indices);
  for (const Expr& limit : window.valid) window.operands.push_back(tracer.value_of(limit));
  const ir::Type type = ir::Type::tile(dtype_, window.sizes[0], window.sizes[1]);
  const Expr tile = tracer.expr_of(tracer.emit(OpKind::Load, window.operands, type, window.attributes()));
  return window.padded(tile, indices, [&](int axis) { return size(axis); });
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
  Window window(*this, indices);
  window.operands.erase(window.operands.begin() + 1);
  for (const Expr& limit : window.valid) window.operands.push_back(tracer.value_of(limit));
  window.operands.push_back(tracer.value_of(table));
  const ir::Type type = ir::Type::tile(dtype_, window.sizes[0], window.sizes[1]);
  const Expr tile = tracer.expr_of(tracer.emit(OpKind::LoadPages, window.operands, type, window.attributes()));
  return window.padded(tile, indices, [&](int axis) { return axis == 1 ? table.size(0) * slots : size(axis); });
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
  return tracer.inherit_padding(tracer.expr_of(tracer.emit(OpKind::Gather, operands, type)), indices);
}

void Ref::set(const std::vector<Expr>& indices, const Expr& value, const Expr& condition) const {
  write_elements(OpKind::Scatter, *this, indices, value, condition);
}

void Ref::add_at(const std::vector<Expr>& indices, const Expr& value, const Expr& condition) const {
  write_elements(OpKind::ScatterAdd, *this, indices, value, condition);
}

}  // namespace zellige::lang
