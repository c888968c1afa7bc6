// A dot keeps a few rows by a few vectors of its result in registers while it walks the contracted axis. Each trip
// loads those vectors of the right operand, and broadcasts one element of the left for each row. So the left operand
// may have any strides, and is read wherever it lies.
#include <algorithm>
#include <numeric>

#include "backend/cpu/dot_shape.h"
#include "backend/cpu/elementwise.h"
#include "backend/cpu/narrow_dot.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

constexpr int kFloatBytes = 4;

// A depth that may be anything needs code for what is left of it too, unless this is 1.
int unroll_for(int depth, bool stops_anywhere, const Target& target) {
  if (stops_anywhere) return target.lanes == 8 ? 2 : 1;
  return std::gcd(depth, target.lanes == 8 ? kDepthGranule : 2);
}

// A dot's right operand.
struct Panels {
  Panels(const Context& context, ir::Value tile, const DotShape& shape)
      : first(context.view(tile)), pitch(context.builder.int64(shape.panel_cols() * first.element_bytes)) {
    if (!context.fusion.is_packed(tile)) return;
    const ir::Op& pack = *context.fusion.definitions[tile.id];
    const Expr skips = skips_pack(context, pack);
    const View unpacked = context.fusion.optional_packs.contains(&pack) ? context.view(pack.operands[0]) : first;
    pitch = select(skips, pitch, first.pitch * rows_in_panel(shape.depth));
    first.base = select(skips, unpacked.base, first.base);
    first.pitch = select(skips, unpacked.pitch, first.pitch);
  }

  View first;
  Expr pitch;  // from one to the next
};

class DotEmitter {
 public:
  DotEmitter(const Context& context, const Step& step, const std::optional<NarrowProducts>& narrow = {})
      : context_(context),
        builder_(context.builder),
        step_(step),
        op_(*step.op),
        narrow_(narrow),
        shape_(context.program, op_, context.target),
        lanes_(shape_.result.lanes),
        bands_(ceil_div(shape_.result.rows, fitted(shape_.tile).rows)),
        stop_(context.demands.depths[op_.result().id]),
        stops_anywhere_(std::ranges::any_of(stop_, [](const Edge& edge) { return edge.granule == 1; })),
        unroll_(narrow ? kDepthGranule : unroll_for(shape_.depth, stops_anywhere_, context.target)),
        by_bands_(context.fusion.is_packed(op_.operands[1]) && shape_.goes_by_bands()),
        left_(context.view(op_.operands[0])),
        right_(context, op_.operands[1], shape_),
        rows_(context.demanded(op_.result(), 0)),
        vectors_(whole_steps(context.demanded(op_.result(), 1) + (lanes_ - 1), lanes_)),
        depth_(context.count(stop_, shape_.depth)),
        trips_(whole_steps(narrow ? depth_ + (unroll_ - 1) : depth_, unroll_)),
        live_bands_(whole_steps(rows_ + (shape_.tile.rows - 1), shape_.tile.rows)) {
    if (!context.prefetches.of_steps.contains(&op_)) return;
    for (const WatchedLoad& load : context.prefetches.of_steps.at(&op_)) {
      if (load.load->kind == ir::OpKind::LoadPages)
        row_prefetchers_.emplace_back(context, load, bands_ * shape_.panels());
      else
        prefetchers_.emplace_back(context, load, bands_ * shape_.panels(), ceil_div(shape_.depth, unroll_), trips_);
    }
  }

  void emit() const { by_bands_ ? go_by_bands() : go_by_panels(); }

 private:
  // Of a register tile.
  struct Place {
    Expr row, panel;
    Expr vector;  // within the panel
    Expr pass;    // how many tiles came before it, roughly
  };

  RegisterTile fitted(RegisterTile tile) const {
    return {narrow_ ? narrow_->rows_in_tile(tile) : tile.rows, tile.vectors};
  }

  void count_to(Expr count, const std::function<void(Expr)>& body) const {
    count.is_constant() ? builder_.repeat(count, 1, body) : builder_.loop(count.like(0), count, body);
  }

  // Covers the `needed` part of `total` with pieces of `size`. If that leaves a smaller piece at the end of the total,
  // its code also serves wherever else so little is left.
  void split(int total, int size, Expr needed, const std::function<void(Expr number, int size)>& piece) const {
    const int last = total % size;
    const Expr whole = whole_steps(needed + (size - 1 - last), size);
    const auto whole_piece = [&](Expr number) { piece(number, size); };
    last == 0 ? builder_.repeat(whole, 1, whole_piece) : count_to(whole, whole_piece);
    if (last > 0) builder_.when(needed > whole * size, [&] { piece(whole, last); });
  }

  void go_by_bands() const {
    const int height = fitted(shape_.tile).rows;
    split(shape_.result.rows, height, rows_, [&](Expr band, int rows) {
      split(shape_.result.vectors(), shape_.tile.vectors, vectors_, [&](Expr panel, int across) {
        emit_tile({band * height, panel, band.like(0), band * shape_.panels() + panel}, {rows, across});
      });
    });
  }

  // What is left of a short row goes by two vectors and by one.
  void go_by_panels() const {
    const int width = shape_.tile.vectors;
    const auto emit_panel = [&](Expr panel, int across) {
      emit_strip(panel, panel.like(0), {shape_.tile.rows, across});
    };
    if (vectors_.is_constant()) return split(LLVMConstIntGetSExtValue(vectors_.ref), width, vectors_, emit_panel);
    const Expr panels = whole_steps(vectors_, width), rest = vectors_ - panels * width;
    count_to(panels, [&](Expr panel) { emit_panel(panel, width); });
    if (width > 2) count_to(rest >> 1, [&](Expr pair) { emit_strip(panels, pair * 2, shape_.narrower_tile(2)); });
    if (width > 1) builder_.when(unequal(rest & 1, 0), [&] { emit_strip(panels, rest - 1, shape_.narrower_tile(1)); });
  }

  void emit_strip(Expr panel, Expr vector, RegisterTile tile) const {
    const Expr first_pass = (panel + (vector >> 1)) * live_bands_;
    tile = fitted(tile);
    split(shape_.result.rows, tile.rows, rows_, [&](Expr band, int rows) {
      emit_tile({band * tile.rows, panel, vector, first_pass + band}, {rows, tile.vectors});
    });
  }

  Exprs rows_of_left(Expr first, int count) const {
    const bool turned = op_.attributes.transpose_a;
    const ir::Op* source = context_.fusion.definitions[op_.operands[0].id];
    const bool may_end_short = !context_.demands.of_op(op_, 0).empty() && source && source->kind == ir::OpKind::Load;
    Exprs rows;
    if (may_end_short && !turned) rows = left_.rows_up_to(rows_, first, count);
    for (int r = rows.size(); r < count; ++r)
      rows.push_back(turned ? left_.at(first.like(0), first + r) : left_.at(first + r, first.like(0)));
    // Seeing the rows a run-time pitch apart, LLVM would step one register through them, at an addition each.
    for (Expr& row : rows) row = turned || left_.pitch.is_constant() ? row : builder_.opaque(row);
    return rows;
  }

  void add_products(const Exprs& rows, Expr panel, Expr k, Exprs& sums) const {
    const Expr line = builder_.advance(panel, k * right_.first.pitch);
    const Expr along = op_.attributes.transpose_a ? k * left_.pitch : k * kFloatBytes;
    Exprs vectors(sums.size() / rows.size());
    for (int v = 0; v < vectors.size(); ++v) {
      vectors[v] = load_widened(context_.target, builder_.advance(line, v * lanes_ * right_.first.element_bytes),
                                context_.type(op_.operands[1]).dtype, lanes_);
    }
    auto sum = sums.begin();
    for (const Expr row : rows) {
      const Expr factor = builder_.splat(builder_.load(builder_.advance(row, along), DType::F32), lanes_);
      for (const Expr vector : vectors) {
        *sum = builder_.multiply_add(factor, vector, *sum);
        ++sum;
      }
    }
  }

  Exprs sums_of_tile(const Place& at, RegisterTile tile, const std::function<void(Expr)>& on_each_trip) const {
    const Expr zero = builder_.int64(0), col = at.vector * lanes_;
    if (narrow_) return narrow_->sums_of_tile(at.row, at.panel, col, tile, trips_, on_each_trip);
    const Exprs rows = rows_of_left(at.row, tile.rows);
    const Expr vectors = builder_.advance(right_.first.at(zero, col), at.panel * right_.pitch);
    // The tiles for the end of a short row are not worth unrolling.
    const int unroll = tile.vectors < shape_.tile.vectors && !by_bands_ && !vectors_.is_constant() ? 1 : unroll_;
    const Expr trips = unroll == unroll_ ? trips_ : depth_;
    const auto take_trip = [&](Expr trip, Exprs sums) {
      on_each_trip(trip);
      for (int i = 0; i < unroll; ++i) add_products(rows, vectors, trip * unroll + i, sums);
      return sums;
    };
    const Exprs zeros(tile.rows * tile.vectors, builder_.zero(DType::F32, lanes_));
    if (!stops_anywhere_) return builder_.repeat(trips, 1, zeros, take_trip);
    Exprs so_far = builder_.loop(zero, trips, zeros, take_trip);
    if (unroll == 1) return so_far;
    const auto take_last = [&] {
      Exprs sums = so_far;
      add_products(rows, vectors, depth_ - 1, sums);
      return sums;
    };
    return builder_.branch(unequal(depth_ & 1, 0), take_last, [&] { return so_far; });
  }

  // The accumulator joins last. No product then waits for it to be loaded, and a long sum gathers less error.
  void emit_tile(const Place& at, RegisterTile tile) const {
    const Expr row = at.row, col = at.panel * shape_.panel_cols() + at.vector * lanes_, pass = at.pass;
    for (const RowPrefetcher& prefetcher : row_prefetchers_) prefetcher.emit(pass);
    std::vector<DotPrefetcher::Strip> strips;
    for (const DotPrefetcher& prefetcher : prefetchers_) prefetcher.add_strips(pass, strips);
    const auto in_result = [&](int r, int v) { return context_.buffer(op_.result()).at(row + r, col + v * lanes_); };
    for (int r = 0; by_bands_ && r < tile.rows; ++r) {
      for (int v = 0; v < tile.vectors; v += kCacheLine / (lanes_ * kFloatBytes)) builder_.prefetch(in_result(r, v));
    }

    const Exprs sums = sums_of_tile(at, tile, [&](Expr trip) {
      for (const auto& [start, step] : strips) builder_.prefetch(builder_.advance(start, trip * step));
    });
    for (int i = 0; i < sums.size(); ++i) {
      const int r = i / tile.vectors, v = i % tile.vectors;
      const auto accumulator = [&] { return Point(context_, step_, row + r, col + v * lanes_).read(op_.operands[2]); };
      builder_.store(in_result(r, v), op_.operands.size() > 2 ? sums[i] + accumulator() : sums[i]);
    }
  }

  const Context& context_;
  Builder& builder_;
  const Step& step_;
  const ir::Op& op_;
  const std::optional<NarrowProducts> narrow_;
  const DotShape shape_;
  const int lanes_, bands_;
  const Edges& stop_;
  const bool stops_anywhere_;
  const int unroll_;
  const bool by_bands_;
  const View left_;
  const Panels right_;
  const Expr rows_, vectors_, depth_, trips_, live_bands_;  // as many as matter
  std::vector<DotPrefetcher> prefetchers_;
  std::vector<RowPrefetcher> row_prefetchers_;
};

}  // namespace

// Packing gains nothing for a few rows, nor for a tile that is small, dense and aligned as it lies.
Expr skips_pack(const Context& context, const ir::Op& pack) {
  Builder& builder = context.builder;
  const auto found = context.fusion.optional_packs.find(&pack);
  Expr gains_nothing = builder.zero(DType::Bool);
  if (found == context.fusion.optional_packs.end()) return gains_nothing;
  const ir::Value tile = pack.operands[0], result = found->second->result();
  const bool may_have_few_rows = !context.demands.of_op(*found->second, 0).empty();
  const ir::Type& type = context.type(tile);
  const bool is_small = type.rows() * type.cols() <= kMaxElementsWithoutPacking;
  if (!may_have_few_rows && !is_small) return gains_nothing;

  const auto as_integer = [&](Expr address) {
    return builder.cast(LLVMPtrToInt, address, builder.type_of(DType::I64));
  };
  const View view = context.view(tile);
  const Expr start = as_integer(view.base);
  if (may_have_few_rows) gains_nothing = context.demanded(result, 0) <= kMaxRowsWithoutPacking;
  if (is_small) {
    const Expr is_aligned = equal(start & (context.target.lanes * kFloatBytes - 1), 0);
    gains_nothing = gains_nothing | (is_aligned & equal(view.pitch, type.cols() * kFloatBytes));
  }
  // A copy in the arena may not last until the dot.
  return gains_nothing & unequal(start, as_integer(context.buffer(tile).base));
}

void emit_dot(const Context& context, const Step& step) {
  if (!instruction_of(*step.op, context.target)) return DotEmitter(context, step).emit();
  const NarrowProducts narrow(context, *step.op);
  context.builder.either(
      narrow.may_flush(), [&] { DotEmitter(context, step, narrow.without_flushing()).emit(); },
      [&] { DotEmitter(context, step, narrow).emit(); });
}

}  // namespace zellige::cpu
