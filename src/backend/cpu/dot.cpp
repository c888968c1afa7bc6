// A dot keeps a few rows by a few vectors of its result in registers while it walks the contracted axis. Each trip
// loads those vectors of the right operand, and broadcasts one element of the left for each row. So the left operand
// may have any strides, and is read wherever it lies.
#include <algorithm>
#include <numeric>

#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

constexpr int kMaxRows = 8;  // each may need a general register for its address
constexpr int kFloatBytes = 4;

// Half cycles for one trip, on a core with two multipliers and two load ports. Eight sums would only just cover the
// latency of the multipliers.
double cost_of_trip(int rows, int vectors) {
  const int products = rows * vectors, loads = rows + vectors;
  return products == 0 ? 0 : std::max({products, loads, 9}) + 0.25 * loads;
}

double cost_of_dot(const Layout& result, RegisterTile tile) {
  const auto cost_of_panel = [&](int vectors) {
    const int full_tiles = result.rows / tile.rows;
    return full_tiles * cost_of_trip(tile.rows, vectors) + cost_of_trip(result.rows % tile.rows, vectors);
  };
  const int full_panels = result.vectors() / tile.vectors;
  return full_panels * cost_of_panel(tile.vectors) + cost_of_panel(result.vectors() % tile.vectors);
}

int unroll_for(int depth, const Target& target) { return std::gcd(depth, target.lanes == 8 ? 4 : 2); }

class DotEmitter {
 public:
  DotEmitter(const Context& context, const Step& step)
      : context_(context),
        builder_(context.builder),
        step_(step),
        op_(*step.op),
        result_(context.domain(step)),
        tile_(choose_register_tile(result_, context.target)),
        row_tiles_(ceil_div(result_.rows, tile_.rows)),
        depth_(context.type(op_.operands[1]).rows()),
        unroll_(unroll_for(depth_, context.target)),
        left_(context.view(op_.operands[0])),
        right_(context.view(op_.operands[1])) {
    if (!context.prefetches.contains(&op_)) return;
    const int passes = row_tiles_ * ceil_div(result_.vectors(), tile_.vectors);
    for (const WatchedLoad& load : context.prefetches.at(&op_)) {
      prefetchers_.emplace_back(context, load, passes, depth_ / unroll_);
    }
  }

  // A panel of the right operand stays in the cache while all rows of the left pass it.
  void emit() const {
    split(result_.vectors(), tile_.vectors, [&](Expr panel, int vectors) {
      split(result_.rows, tile_.rows, [&](Expr band, int rows) {
        emit_tile(band * tile_.rows, panel * (tile_.vectors * result_.lanes), {rows, vectors},
                  panel * row_tiles_ + band);
      });
    });
  }

 private:
  // Covers `total` with a loop over pieces of `size`, and then a smaller piece.
  void split(int total, int size, const std::function<void(Expr number, int size)>& piece) const {
    builder_.repeat(total / size, 1, [&](Expr number) { piece(number, size); });
    if (total % size > 0) piece(builder_.int64(total / size), total % size);
  }

  Exprs initial_sums(Expr row, Expr col, RegisterTile tile) const {
    Exprs sums(tile.rows * tile.vectors, builder_.zero(DType::F32, result_.lanes));
    if (op_.operands.size() < 3) return sums;
    for (int r = 0; r < tile.rows; ++r) {
      for (int v = 0; v < tile.vectors; ++v) {
        sums[r * tile.vectors + v] =
            Point(context_, step_, row + r, col + v * result_.lanes).read_lanes(op_.operands[2]);
      }
    }
    return sums;
  }

  Exprs rows_of_left(Expr first, int count) const {
    Exprs rows;
    for (int r = 0; r < count; ++r) {
      // Seeing the rows a run-time pitch apart, LLVM would step one register through them, at an addition each.
      rows.push_back(op_.attributes.transpose_a ? left_.at(first.like(0), first + r)
                                                : builder_.opaque(left_.at(first + r, first.like(0))));
    }
    return rows;
  }

  void add_products(const Exprs& rows, Expr col, Expr k, Exprs& sums) const {
    const int lanes = result_.lanes;
    const Expr line = right_.at(k, col), along = op_.attributes.transpose_a ? k * left_.pitch : k * kFloatBytes;
    Exprs vectors(sums.size() / rows.size());
    for (int v = 0; v < vectors.size(); ++v) {
      vectors[v] = builder_.load(builder_.advance(line, v * lanes * kFloatBytes), DType::F32, lanes);
    }
    auto sum = sums.begin();
    for (const Expr row : rows) {
      const Expr factor = builder_.splat(builder_.load(builder_.advance(row, along), DType::F32), lanes);
      for (const Expr vector : vectors) {
        *sum = builder_.multiply_add(factor, vector, *sum);
        ++sum;
      }
    }
  }

  void emit_tile(Expr row, Expr col, RegisterTile tile, Expr pass) const {
    std::vector<std::pair<Expr, Expr>> strips;
    for (const Prefetcher& prefetcher : prefetchers_) {
      for (const Expr start : prefetcher.starts(pass)) strips.emplace_back(start, prefetcher.pitch());
    }
    const Exprs rows = rows_of_left(row, tile.rows);
    const Exprs sums = builder_.repeat(depth_ / unroll_, 1, initial_sums(row, col, tile), [&](Expr trip, Exprs next) {
      for (const auto& [start, pitch] : strips) builder_.prefetch(builder_.advance(start, trip * pitch));
      for (int i = 0; i < unroll_; ++i) add_products(rows, col, trip * unroll_ + i, next);
      return next;
    });
    const Expr corner = context_.buffer(op_.result()).at(row, col);
    for (int i = 0; i < sums.size(); ++i) {
      const int64_t offset = i / tile.vectors * result_.pitch() + i % tile.vectors * result_.lanes * kFloatBytes;
      builder_.store(builder_.advance(corner, offset), sums[i]);
    }
  }

  const Context& context_;
  Builder& builder_;
  const Step& step_;
  const ir::Op& op_;
  const Layout result_;
  const RegisterTile tile_;
  const int row_tiles_;
  const int depth_;
  const int unroll_;
  const View left_, right_;
  std::vector<Prefetcher> prefetchers_;
};

}  // namespace

RegisterTile choose_register_tile(const Layout& result, const Target& target) {
  RegisterTile best;
  for (int rows = 1; rows <= std::min(kMaxRows, result.rows); ++rows) {
    // The sums, a row of the right operand and one broadcast element must all fit.
    for (int vectors = 1; vectors <= result.vectors() && (rows + 1) * vectors + 1 <= target.registers; ++vectors) {
      if (cost_of_dot(result, {rows, vectors}) < cost_of_dot(result, best)) best = {rows, vectors};
    }
  }
  return best;
}

void emit_dot(const Context& context, const Step& step) { DotEmitter(context, step).emit(); }

}  // namespace zellige::cpu
