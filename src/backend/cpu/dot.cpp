// A dot keeps a few rows by a few vectors of its result in registers while it walks the contracted axis. Each trip
// loads those vectors of the right operand, and broadcasts one element of the left for each row. So the left operand
// may have any strides, and is read wherever it lies.
#include <algorithm>

#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

constexpr int kMaxRows = 8;  // each may need a general register for its address
constexpr int kFloatBytes = 4;

// Half cycles for one trip, on a core with two multipliers of latency 4 and two load ports.
double cost_of_trip(int rows, int vectors) {
  const int products = rows * vectors, loads = rows + vectors;
  return products == 0 ? 0 : std::max({products, loads, 8}) + 0.25 * loads;
}

double cost_of_dot(const Layout& result, RegisterTile tile) {
  const auto cost_of_panel = [&](int vectors) {
    const int full_tiles = result.rows / tile.rows;
    return full_tiles * cost_of_trip(tile.rows, vectors) + cost_of_trip(result.rows % tile.rows, vectors);
  };
  const int full_panels = result.vectors() / tile.vectors;
  return full_panels * cost_of_panel(tile.vectors) + cost_of_panel(result.vectors() % tile.vectors);
}

class DotEmitter {
 public:
  DotEmitter(const Context& context, const Step& step)
      : context_(context),
        builder_(context.builder),
        step_(step),
        op_(*step.op),
        result_(context.domain(step)),
        depth_(context.type(op_.operands[1]).rows()),
        left_(context.view(op_.operands[0])),
        right_(context.view(op_.operands[1])) {}

  void emit() const {
    const RegisterTile tile = choose_register_tile(result_, context_.target);
    split(result_.vectors(), tile.vectors, [&](Expr vector, int vectors) {
      split(result_.rows, tile.rows, [&](Expr row, int rows) {
        emit_tile(row, vector * result_.lanes, {rows, vectors});
      });
    });
  }

 private:
  // Covers [0, total) with a loop over pieces of `size`, and then a smaller piece.
  void split(int total, int size, const std::function<void(Expr start, int size)>& piece) const {
    const int rest = total % size;
    builder_.repeat(total - rest, size, [&](Expr start) { piece(start, size); });
    if (rest > 0) piece(builder_.int64(total - rest), rest);
  }

  Expr initial_sum(Expr row, Expr col) const {
    if (op_.operands.size() < 3) return builder_.zero(DType::F32, result_.lanes);
    return Point(context_, step_, row, col).read_lanes(op_.operands[2]);
  }

  void emit_tile(Expr row, Expr col, RegisterTile tile) const {
    const int lanes = result_.lanes;
    const Expr element = builder_.int64(kFloatBytes);
    const Expr row_stride = op_.attributes.transpose_a ? element : left_.pitch;
    const Expr depth_stride = op_.attributes.transpose_a ? left_.pitch : element;

    Exprs sums;
    for (int r = 0; r < tile.rows; ++r) {
      for (int v = 0; v < tile.vectors; ++v) sums.push_back(initial_sum(row + r, col + v * lanes));
    }
    const Expr left = builder_.advance(left_.base, row * row_stride), right = right_.at(row.like(0), col);
    const int unroll = depth_ % 2 == 0 ? 2 : 1;
    sums = builder_.repeat(depth_, unroll, sums, [&](Expr first, Exprs next) {
      for (int i = 0; i < unroll; ++i) {
        const Expr k = first + i;
        const Expr column = builder_.advance(left, k * depth_stride), line = builder_.advance(right, k * right_.pitch);
        Exprs vectors;
        for (int v = 0; v < tile.vectors; ++v) {
          vectors.push_back(builder_.load(builder_.advance(line, v * lanes * kFloatBytes), DType::F32, lanes));
        }
        for (int r = 0; r < tile.rows; ++r) {
          const Expr factor =
              builder_.splat(builder_.load(builder_.advance(column, row_stride * r), DType::F32), lanes);
          for (int v = 0; v < tile.vectors; ++v) {
            Expr& sum = next[r * tile.vectors + v];
            sum = builder_.multiply_add(factor, vectors[v], sum);
          }
        }
      }
      return next;
    });
    const Expr corner = context_.buffer(op_.result()).at(row, col);
    for (int i = 0; i < sums.size(); ++i) {
      const int64_t offset = i / tile.vectors * result_.pitch() + i % tile.vectors * lanes * kFloatBytes;
      builder_.store(builder_.advance(corner, offset), sums[i]);
    }
  }

  const Context& context_;
  Builder& builder_;
  const Step& step_;
  const ir::Op& op_;
  const Layout result_;
  const int depth_;
  const View left_, right_;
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
