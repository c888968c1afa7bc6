// A tile that lies wholly inside its array, with dense rows, is read and written where it lies. Any other goes through
// the arena, and only its live part is copied. So the loops that use a tile never test a bound.
#include <array>

#include "backend/cpu/access_path.h"
#include "backend/cpu/steps.h"
#include "support/check.h"

namespace zellige::cpu {
namespace {

using ir::Op;

// Further from any array than a tile can reach, yet far from overflowing.
constexpr int64_t kFarAway = int64_t{1} << 32;

// LLVM's time grows as the square of a function's loops, so further loads and stores call a shared one.
constexpr int kMostRowCopies = 32;

struct Range {
  Expr begin, end;
};

// Of the first `count` positions from `start` on, those that lie in an axis of that size.
Range part_inside(Expr start, Expr count, Expr size) { return {at_least(-start, 0), at_most(count, size - start)}; }

// The part of an array that a load or a store covers.
class Window {
 public:
  Window(const Context& context, const Op& op)
      : context_(context),
        builder_(context.builder),
        op_(op),
        access_(op),
        adds_(op.kind == ir::OpKind::AtomicAdd),
        layout_(context.layout(access_.tile)),
        axes_{op.attributes.row_axis, op.attributes.col_axis},
        extents_{layout_.rows, layout_.cols},
        valid_{index(access_.valid_rows), index(access_.valid_cols)} {
    Expr offset = builder_.int64(0);
    pinned_inside_ = builder_.constant(builder_.type_of(DType::Bool), 1);
    for (int axis = 0; axis < access_.origin.size(); ++axis) {
      origin_.push_back(index(access_.origin[axis]));
      offset = offset + origin_[axis] * context.stride(access_.array, axis);
      if (axis != axes_[0] && axis != axes_[1]) pinned_inside_ = pinned_inside_ & below(origin_[axis], size(axis));
    }
    corner_ = builder_.advance(context.data(access_.array), offset);
  }

  View in_array() const { return {corner_, stride(0), layout_.element_bytes}; }

  // Whether so many of its rows and columns are inside the array.
  Expr is_interior(const std::array<Expr, 2>& counts) const {
    Expr interior = pinned_inside_;
    for (const int side : {0, 1}) {
      interior = interior & (valid_[side] >= counts[side]);
      if (const int axis = axes_[side]; axis != ir::kNoAxis) {
        interior = interior & (origin_[axis] >= 0) & (origin_[axis] <= size(axis) - counts[side]);
      }
    }
    return interior;
  }

  Expr suits_streaming() const {
    Expr bytes = builder_.int64(layout_.element_bytes);
    for (int axis = 0; axis < origin_.size(); ++axis) bytes = bytes * size(axis);
    const Expr start = builder_.cast(LLVMPtrToInt, corner_, bytes.type());
    const Expr misalignment =
        (layout_.rows > 1 ? start | stride(0) : start) & (layout_.lanes * layout_.element_bytes - 1);
    return (bytes >= kMinStreamedArrayBytes) & equal(misalignment, 0);
  }

  using Visitor = std::function<void(Expr in_array, Expr in_arena, Expr bytes)>;

  // Visits the live elements, a row at a time or one by one.
  void for_each_run(const View& arena, bool by_rows, const Visitor& visit) const {
    const Range rows = live_range(0), cols = live_range(1);
    const auto visit_row = [&](Expr row) {
      const auto visit_from = [&](Expr col, Expr count) {
        visit(builder_.advance(corner_, row * stride(0) + col * stride(1)), arena.at(row, col),
              count * layout_.element_bytes);
      };
      if (layout_.cols == 1) return visit_from(row.like(0), row.like(1));
      if (by_rows) return visit_from(cols.begin, cols.end - cols.begin);
      // The runtime classes an n x 1 array by its last axis, though its one column is usually dense too.
      const bool may_be_dense = layout_.rows == 1 && !adds_;
      builder_.either(
          may_be_dense ? equal(stride(1), layout_.element_bytes) : builder_.zero(DType::Bool),
          [&] { visit_from(cols.begin, cols.end - cols.begin); },
          [&] {
            const Expr rest = copy_every_other(arena, row, cols);
            builder_.loop(rest, cols.end, [&](Expr col) { visit_from(col, col.like(1)); });
          });
    };
    builder_.when(pinned_inside_ & (cols.begin < cols.end) & (rows.begin < rows.end), [&] {
      layout_.rows == 1 ? visit_row(builder_.int64(0)) : builder_.loop_at_least_once(rows.begin, rows.end, visit_row);
    });
  }

  // Loads or stores the live part of dense rows. A load first clears so many bytes of the arena.
  void copy_by_call(const View& arena, Expr cleared) const {
    Exprs arguments{arena.base, arena.pitch, cleared, corner_, stride(0)};
    for (const int side : {0, 1}) {
      const int axis = axes_[side];
      const Expr none = builder_.int64(0), count = at_most(valid_[side], extents_[side]);
      arguments.insert(arguments.end(), {axis == ir::kNoAxis ? none : origin_[axis], select(pinned_inside_, count, 0),
                                         axis == ir::kNoAxis ? count : size(axis)});
    }
    const int bytes = layout_.element_bytes;
    const bool loads = op_.kind == ir::OpKind::Load;
    builder_.call(concat(loads ? "load" : "store", "_rows_", bytes), arguments, [&](const Exprs& given) {
      Builder& builder = *given[0].builder;
      const View in_arena{given[0], given[1], bytes}, in_array{given[3], given[4], bytes};
      const View &to = loads ? in_arena : in_array, &from = loads ? in_array : in_arena;
      const Range rows = part_inside(at_least(given[5], -kFarAway), given[6], given[7]);
      const Range cols = part_inside(at_least(given[8], -kFarAway), given[9], given[10]);
      if (loads) builder.clear_bytes(to.base, given[2]);
      builder.when(cols.begin < cols.end, [&] {
        builder.loop(rows.begin, rows.end, [&](Expr row) {
          builder.copy_bytes(to.at(row, cols.begin), from.at(row, cols.begin), (cols.end - cols.begin) * bytes);
        });
      });
    });
  }

 private:
  Expr index(ir::Value value) const { return builder_.resize(context_.scalar(value), DType::I64); }
  Expr size(int axis) const { return context_.size(access_.array, axis); }
  Expr stride(int side) const {
    return axes_[side] == ir::kNoAxis ? builder_.int64(0) : context_.stride(access_.array, axes_[side]);
  }

  // Of a row such as x[r, ::2], copies whole vectors, and gives the first column that is left.
  Expr copy_every_other(const View& arena, Expr row, const Range& cols) const {
    const int lanes = context_.plan.target.lanes, bytes = layout_.element_bytes;
    if (!may_move_every_other(context_.plan, op_)) return cols.begin;
    const DType dtype = bytes == 2 ? DType::I16 : DType::I32;
    const Expr vectors = select(equal(stride(1), 2 * bytes), (cols.end - cols.begin) / cols.end.like(lanes), 0);
    builder_.loop(vectors.like(0), vectors, [&](Expr number) {
      const Expr col = cols.begin + number * lanes;
      const Expr in_array = builder_.advance(corner_, row * stride(0) + col * (2 * bytes));
      op_.kind == ir::OpKind::Load
          ? builder_.store(arena.at(row, col), builder_.load_every_other(in_array, dtype, lanes))
          : builder_.store_every_other(in_array, builder_.load(arena.at(row, col), dtype, lanes));
    });
    return cols.begin + vectors * lanes;
  }

  Range live_range(int side) const {
    const Expr end = at_most(valid_[side], extents_[side]);
    const int axis = axes_[side];
    if (axis == ir::kNoAxis) return {end.like(0), end};
    const bool is_wide = context_.type(access_.origin[axis]).dtype == DType::I64;
    const Expr start = is_wide ? at_least(origin_[axis], -kFarAway) : origin_[axis];
    return part_inside(start, end, size(axis));
  }

  const Context& context_;
  Builder& builder_;
  const Op& op_;
  const ir::TileAccess access_;
  const bool adds_;
  const Layout layout_;
  const std::array<int, 2> axes_, extents_;
  const std::array<Expr, 2> valid_;
  Exprs origin_;
  Expr pinned_inside_;  // on the axes that the tile does not span
  Expr corner_;
};

bool copies_by_call(Context& context, const Layout& layout, AccessPath path) {
  return layout.rows > 1 && path != AccessPath::Strided && ++context.row_copies > kMostRowCopies;
}

}  // namespace

View view_in_array(const Context& context, const Op& op) { return Window(context, op).in_array(); }

void emit_load(Context& context, const Op& op) {
  Builder& builder = context.builder;
  const ir::Value tile = op.result();
  const Layout layout = context.layout(tile);
  const Window window(context, op);
  const AccessPath path = path_of(context.plan, op);
  const View buffer = context.buffer(tile);
  const auto copy_live_part = [&] {
    window.for_each_run(buffer, path != AccessPath::Strided, [&](Expr in_array, Expr in_arena, Expr bytes) {
      builder.copy_bytes(in_arena, in_array, bytes);
    });
  };
  const auto read_along = [&](int side) {
    return context.demanded(tile, side, context.demands.of_tiles[tile.id][side].granule);
  };
  const std::array<Expr, 2> read = {read_along(0), read_along(1)};
  const auto clear = [&] { builder.clear_bytes(buffer.base, read[0] * layout.pitch()); };
  const bool calls = copies_by_call(context, layout, path);

  if (path != AccessPath::InPlace) {
    if (calls) {
      const Expr is_covered = layout.is_padded() ? builder.zero(DType::Bool) : window.is_interior(read);
      return window.copy_by_call(buffer, select(is_covered, builder.int64(0), read[0] * layout.pitch()));
    }
    layout.is_padded() || layout.rows == 1 ? clear() : builder.when(~window.is_interior(read), clear);
    return copy_live_part();
  }
  const View in_array = window.in_array();
  const Expr interior = window.is_interior(read);
  Expr in_place = interior;
  if (context.fusion.read_by_columns[tile.id]) in_place = in_place & unequal(in_array.pitch & (kCrowdingPitch - 1), 0);
  const Exprs chosen = builder.branch(
      in_place,
      [&] {
        return Exprs{in_array.base, in_array.pitch};
      },
      [&] {
        if (calls) {
          window.copy_by_call(buffer, read[0] * layout.pitch());
        } else {
          in_place.ref == interior.ref ? clear() : builder.when(~interior, clear);
          copy_live_part();
        }
        return Exprs{buffer.base, buffer.pitch};
      });
  context.set_view(tile, {chosen[0], chosen[1], layout.element_bytes});
}

void emit_store(Context& context, const Step& step) {
  Builder& builder = context.builder;
  const ir::Value tile = step.op->operands.back();
  const Layout layout = context.layout(tile);
  const Window window(context, *step.op);
  const AccessPath path = path_of(context.plan, *step.op);
  const bool adds = step.op->kind == ir::OpKind::AtomicAdd;

  const View staging = context.staging(layout);
  View destination = staging;
  Expr direct = builder.zero(DType::Bool);
  if (path == AccessPath::InPlace || path == AccessPath::Streamed) {
    const Expr rows = context.reach(context.demands.of_op(*step.op, 0), layout.rows);
    direct = window.is_interior({rows, rows.like(layout.cols)});
    destination.base = select(direct, window.in_array().base, staging.base);
    destination.pitch = select(direct, window.in_array().pitch, staging.pitch);
  }
  const Expr streams = path == AccessPath::Streamed ? direct & window.suits_streaming() : direct.like(0);
  for_each_point(context, step, [&](Point& point) {
    const Expr address = destination.at(point.row, point.col), vector = point.read_lanes(tile);
    builder.either(
        streams, [&] { builder.stream(address, vector); }, [&] { builder.store(address, vector); });
  });
  const DType dtype = context.type(tile).dtype;
  const bool by_rows = path != AccessPath::Strided && path != AccessPath::Contended;
  builder.when(~direct, [&] {
    if (!adds && copies_by_call(context, layout, path)) return window.copy_by_call(staging, builder.int64(0));
    window.for_each_run(staging, by_rows, [&](Expr in_array, Expr in_arena, Expr bytes) {
      if (!adds) return builder.copy_bytes(in_array, in_arena, bytes);
      if (by_rows) return emit_locked_add(context, in_array, in_arena, bytes, dtype);
      builder.atomic_add(in_array, builder.load(in_arena, dtype));
    });
  });
}

}  // namespace zellige::cpu
