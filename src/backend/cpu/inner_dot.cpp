// A dot of a few rows with the rows of another tile. That tile is read once, so transposing it would cost more than the
// products. Instead the lanes run along the contracted axis, and each sum's lanes are added up at the end.
#include <algorithm>
#include <numeric>

#include "backend/cpu/dot_shape.h"
#include "backend/cpu/elementwise.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

constexpr int kGroup = 4;  // lanes, within which shuffles are cheap
constexpr int kMaxUnroll = 4;

// In each group: a0 + a1, a2 + a3, b0 + b1, b2 + b3.
Expr add_neighbours(Expr a, Expr b) {
  std::vector<int> even, odd;
  for (int lane = 0; lane < a.lanes(); ++lane) {
    even.push_back(lane / kGroup * kGroup + lane % 2 * 2 + lane / 2 % 2 * a.lanes());
    odd.push_back(even.back() + 1);
  }
  return a.builder->shuffle(a, b, even) + a.builder->shuffle(a, b, odd);
}

// The sum of each vector's lanes.
Exprs totals_of(Exprs vectors) {
  Builder& builder = *vectors[0].builder;
  Exprs totals;
  vectors.resize(round_up(std::ssize(vectors), kGroup), vectors[0]);
  for (auto next = vectors.begin(); next != vectors.end(); next += kGroup) {
    Expr four = add_neighbours(add_neighbours(next[0], next[1]), add_neighbours(next[2], next[3]));
    while (four.lanes() > kGroup) {
      std::vector<int> low(four.lanes() / 2), high(low.size());
      std::iota(low.begin(), low.end(), 0);
      std::iota(high.begin(), high.end(), low.size());
      four = builder.shuffle(four, four, low) + builder.shuffle(four, four, high);
    }
    for (int lane = 0; lane < kGroup; ++lane) totals.push_back(builder.lane(four, lane));
  }
  return totals;
}

class InnerDotEmitter {
 public:
  InnerDotEmitter(const Context& context, const ir::Op& op)
      : context_(context),
        builder_(context.builder),
        op_(op),
        result_(context.type(op.result())),
        block_(inner_block(result_, context.target)),
        left_(context.view(op.operands[0])),
        right_(context.view(op.operands[1])) {
    if (!context.prefetches.contains(&op)) return;
    for (const WatchedLoad& load : context.prefetches.at(&op))
      prefetchers_.emplace_back(context, load, ceil_div(result_.cols(), block_.cols));
  }

  void emit() const {
    const auto emit_cols = [&](Expr number, int cols) {
      for (const RowPrefetcher& prefetcher : prefetchers_) prefetcher.emit(number);
      const int rest = result_.rows() % block_.rows, whole = result_.rows() - rest;
      builder_.repeat(whole, block_.rows, [&](Expr row) {
        emit_block(row, number * block_.cols, {block_.rows, cols});
      });
      if (rest > 0) emit_block(builder_.int64(whole), number * block_.cols, {rest, cols});
    };
    const int whole = result_.cols() / block_.cols, rest = result_.cols() % block_.cols;
    const Expr needed = context_.demanded(op_.result(), 1);
    builder_.repeat(at_most((needed + (block_.cols - 1)) / block_.cols, whole), 1,
                    [&](Expr number) { emit_cols(number, block_.cols); });
    if (rest > 0) builder_.when(needed > whole * block_.cols, [&] { emit_cols(builder_.int64(whole), rest); });
  }

 private:
  void emit_block(Expr row, Expr col, InnerBlock block) const {
    const ir::Type& right = context_.type(op_.operands[1]);
    const int lanes = context_.target.lanes, step = lanes * std::gcd(right.cols() / lanes, kMaxUnroll);
    const Exprs zeros(block.rows * block.cols, builder_.zero(DType::F32, lanes));
    const Exprs totals = totals_of(builder_.repeat(right.cols(), step, zeros, [&](Expr first, Exprs sums) {
      for (int k = 0; k < step; k += lanes) {
        Exprs vectors;
        for (int c = 0; c < block.cols; ++c)
          vectors.push_back(load_widened(context_.target, right_.at(col + c, first + k), right.dtype, lanes));
        auto sum = sums.begin();
        for (int r = 0; r < block.rows; ++r) {
          const Expr factors = builder_.load(left_.at(row + r, first + k), DType::F32, lanes);
          for (const Expr vector : vectors) {
            *sum = builder_.multiply_add(factors, vector, *sum);
            ++sum;
          }
        }
      }
      return sums;
    }));
    for (int i = 0; i < zeros.size(); ++i)
      builder_.store(context_.buffer(op_.result()).at(row + i / block.cols, col + i % block.cols), totals[i]);
  }

  const Context& context_;
  Builder& builder_;
  const ir::Op& op_;
  const ir::Type& result_;
  const InnerBlock block_;
  const View left_, right_;
  std::vector<RowPrefetcher> prefetchers_;
};

}  // namespace

// Half of the registers hold sums.
InnerBlock inner_block(const ir::Type& result, const Target& target) {
  const int rows = std::min(result.rows(), 4);
  return {rows, std::min({target.registers / 2 / rows, 8, result.cols()})};
}

void emit_inner_dot(const Context& context, const ir::Op& op) { InnerDotEmitter(context, op).emit(); }

}  // namespace zellige::cpu
