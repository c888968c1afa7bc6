// A dot keeps a few rows by a few vectors of its result in registers while it walks the contracted axis. Each trip
// loads those vectors of the right operand, and broadcasts one element of the left for each row. So the left operand
// may have any strides, and is read wherever it lies.
#include <numeric>

#include "backend/cpu/dot_shape.h"
#include "backend/cpu/elementwise.h"
#include "backend/cpu/narrow_dot.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

constexpr int kFloatBytes = 4;

int unroll_for(int depth, const Target& target) { return std::gcd(depth, target.lanes == 8 ? kDepthGranule : 2); }

DotShape with_tile_of(const std::optional<NarrowProducts>& narrow, DotShape shape) {
  if (narrow) shape.tile.rows = narrow->rows_in_tile(shape);
  return shape;
}

class DotEmitter {
 public:
  DotEmitter(const Context& context, const Step& step, const std::optional<NarrowProducts>& narrow = {})
      : context_(context),
        builder_(context.builder),
        step_(step),
        op_(*step.op),
        narrow_(narrow),
        shape_(with_tile_of(narrow, {context.program, op_, context.target})),
        lanes_(shape_.result.lanes),
        bands_(ceil_div(shape_.result.rows, shape_.tile.rows)),
        unroll_(narrow ? kDepthGranule : unroll_for(shape_.depth, context.target)),
        is_packed_(context.fusion.is_packed(op_.operands[1])),
        by_bands_(is_packed_ && shape_.goes_by_bands()),
        left_(context.view(op_.operands[0])),
        right_(context.view(op_.operands[1])),
        rows_(context.demanded(op_.result(), 0)),
        cols_(context.demanded(op_.result(), 1)),
        trips_((context.reach(context.demands.depths[op_.result().id], shape_.depth, kDepthGranule) + (unroll_ - 1)) /
               unroll_) {
    if (!context.prefetches.of_steps.contains(&op_)) return;
    for (const WatchedLoad& load : context.prefetches.of_steps.at(&op_)) {
      if (load.load->kind == ir::OpKind::LoadPages)
        row_prefetchers_.emplace_back(context, load, bands_ * shape_.panels());
      else
        prefetchers_.emplace_back(context, load, bands_ * shape_.panels(), ceil_div(shape_.depth, unroll_));
    }
  }

  void emit() const {
    const auto for_each_band = [&](const Piece& piece) { split(shape_.result.rows, shape_.tile.rows, rows_, piece); };
    const auto for_each_panel = [&](const Piece& piece) {
      split(shape_.result.padded_cols(), shape_.panel_cols(), cols_, piece);
    };
    if (by_bands_) {
      for_each_band([&](Expr band, int rows) {
        for_each_panel([&](Expr panel, int cols) { emit_tile(band, panel, {rows, cols / lanes_}); });
      });
    } else {
      for_each_panel([&](Expr panel, int cols) {
        for_each_band([&](Expr band, int rows) { emit_tile(band, panel, {rows, cols / lanes_}); });
      });
    }
  }

 private:
  using Piece = std::function<void(Expr number, int size)>;

  // Covers `total` with a loop over pieces of `size`, and then a smaller piece, but stops once it has covered `needed`.
  void split(int total, int size, Expr needed, const Piece& piece) const {
    const int whole = total / size;
    builder_.repeat(at_most((needed + (size - 1)) / size, whole), 1, [&](Expr number) { piece(number, size); });
    if (total % size > 0) builder_.when(needed > whole * size, [&] { piece(builder_.int64(whole), total % size); });
  }

  Exprs rows_of_left(Expr first, int count) const {
    const bool may_stop_short = !context_.demands.of_tiles[op_.result().id][0].edges.empty();
    Exprs rows;
    for (int r = 0; r < count; ++r) {
      const Expr row = may_stop_short ? at_most(first + r, rows_ - 1) : first + r;
      // Seeing the rows a run-time pitch apart, LLVM would step one register through them, at an addition each.
      rows.push_back(op_.attributes.transpose_a ? left_.at(first.like(0), first + r)
                                                : builder_.opaque(left_.at(row, first.like(0))));
    }
    return rows;
  }

  void add_products(const Exprs& rows, Expr panel, Expr k, Exprs& sums) const {
    const Expr line = builder_.advance(panel, k * right_.pitch);
    const Expr along = op_.attributes.transpose_a ? k * left_.pitch : k * kFloatBytes;
    Exprs vectors(sums.size() / rows.size());
    for (int v = 0; v < vectors.size(); ++v) {
      vectors[v] = load_widened(context_.target, builder_.advance(line, v * lanes_ * right_.element_bytes),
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

  Exprs sums_of_tile(Expr row, Expr panel, RegisterTile tile, const std::function<void(Expr)>& on_each_trip) const {
    if (narrow_) return narrow_->sums_of_tile(row, panel, tile, trips_, on_each_trip);
    const Expr zero = builder_.int64(0);
    const Exprs rows = rows_of_left(row, tile.rows);
    const Expr vectors = is_packed_ ? right_.at(panel * rows_in_panel(shape_.depth), zero)
                                    : right_.at(zero, panel * shape_.panel_cols());
    const Exprs zeros(tile.rows * tile.vectors, builder_.zero(DType::F32, lanes_));
    return builder_.repeat(trips_, 1, zeros, [&](Expr trip, Exprs next) {
      on_each_trip(trip);
      for (int i = 0; i < unroll_; ++i) add_products(rows, vectors, trip * unroll_ + i, next);
      return next;
    });
  }

  // The accumulator joins last. No product then waits for it to be loaded, and a long sum gathers less error.
  void emit_tile(Expr band, Expr panel, RegisterTile tile) const {
    const Expr row = band * shape_.tile.rows, col = panel * shape_.panel_cols();
    const Expr pass = by_bands_ ? band * shape_.panels() + panel : panel * bands_ + band;
    for (const RowPrefetcher& prefetcher : row_prefetchers_) prefetcher.emit(pass);
    std::vector<std::pair<Expr, Expr>> strips;
    for (const DotPrefetcher& prefetcher : prefetchers_) {
      for (const Expr start : prefetcher.starts(pass)) strips.emplace_back(start, prefetcher.pitch());
    }
    const auto in_result = [&](int r, int v) { return context_.buffer(op_.result()).at(row + r, col + v * lanes_); };
    for (int r = 0; by_bands_ && r < tile.rows; ++r) {
      for (int v = 0; v < tile.vectors; v += kCacheLine / (lanes_ * kFloatBytes)) builder_.prefetch(in_result(r, v));
    }

    const Exprs sums = sums_of_tile(row, panel, tile, [&](Expr trip) {
      for (const auto& [start, pitch] : strips) builder_.prefetch(builder_.advance(start, trip * pitch));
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
  const int lanes_, bands_, unroll_;
  const bool is_packed_, by_bands_;
  const View left_, right_;
  const Expr rows_, cols_, trips_;  // as many as matter
  std::vector<DotPrefetcher> prefetchers_;
  std::vector<RowPrefetcher> row_prefetchers_;
};

}  // namespace

void emit_dot(const Context& context, const Step& step) {
  if (!instruction_of(*step.op, context.target)) return DotEmitter(context, step).emit();
  const NarrowProducts narrow(context, *step.op);
  context.builder.either(
      narrow.may_flush(), [&] { DotEmitter(context, step, narrow.without_flushing()).emit(); },
      [&] { DotEmitter(context, step, narrow).emit(); });
}

}  // namespace zellige::cpu
