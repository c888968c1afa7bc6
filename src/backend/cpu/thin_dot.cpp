// A dot of a few rows reads its right operand only once, so it runs at the speed at which that arrives. Both forms here
// go through it in the order of memory, a few rows at a time, and fetch the same rows of the next tile meanwhile.
#include <algorithm>
#include <bit>
#include <numeric>

#include "backend/cpu/dot_shape.h"
#include "backend/cpu/elementwise.h"
#include "backend/cpu/page_access.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

constexpr int kMaxVectorsInTrip = 4, kMaxRowsAtOnce = 8, kMaxUnrolledPasses = 8;

// How many rows of the left operand go together.
int band_for(const Target& target) { return std::max(target.lanes / 2, 4); }

bool is_in_page(const GridPlan& plan, ir::Value tile) {
  const ir::Op* load = plan.fusion.definitions[tile.id];
  return load != nullptr && load->kind == ir::OpKind::LoadPages && may_stay_in_page(plan, *load);
}

class ThinDotEmitter {
 public:
  ThinDotEmitter(const Context& context, const Step& step)
      : context_(context),
        builder_(context.builder),
        step_(step),
        op_(*step.op),
        right_type_(context.type(op_.operands[1])),
        lanes_(context.target.lanes),
        trip_(lanes_ * std::gcd(right_type_.cols() / lanes_, kMaxVectorsInTrip)),
        at_once_(rows_at_once(context.program, op_, context.target)),
        left_(context.view(op_.operands[0])),
        right_(context.view(op_.operands[1])),
        result_(context.buffer(op_.result())) {
    if (!context.prefetches.of_steps.contains(&op_)) return;
    for (const WatchedLoad& load : context.prefetches.of_steps.at(&op_)) {
      (load.load->result() == op_.operands[1] ? next_right_ : others_)
          .emplace_back(context, load, ceil_div(right_type_.rows(), at_once_));
    }
  }

  void emit() const {
    const int whole = right_type_.rows() / at_once_, rest = right_type_.rows() % at_once_;
    const Expr needed =
        op_.attributes.transpose_b ? context_.demanded(op_.result(), 1) : builder_.int64(right_type_.rows());
    // If one instruction walked down a page's rows, the hardware would go on to fetch those of some other page.
    const bool unrolls = is_in_page(context_.plan, op_.operands[1]) && whole <= kMaxUnrolledPasses;
    const int opening = unrolls ? whole : op_.attributes.transpose_b ? 0 : 1;
    for (int pass = 0; pass < opening; ++pass)
      builder_.when(needed > pass * at_once_, [&] { emit_pass(builder_.int64(pass), at_once_, pass == 0); });
    if (opening < whole) {
      builder_.repeat(at_most((needed + (at_once_ - 1)) / at_once_, whole) - opening, 1,
                      [&](Expr pass) { emit_pass(pass + opening, at_once_, false); });
    }
    if (rest > 0) builder_.when(needed > whole * at_once_, [&] { emit_pass(builder_.int64(whole), rest, false); });
  }

 private:
  // Some rows of the right operand, some of the left, and the rows to fetch meanwhile.
  struct Piece {
    Expr first;
    int count;
    int band, rows;
    Exprs fetched;
  };

  void emit_pass(Expr pass, int count, bool is_first) const {
    for (const RowPrefetcher& prefetcher : others_) prefetcher.emit(pass);
    const int rows = context_.type(op_.result()).rows();
    for (int band = 0; band < rows; band += band_for(context_.target)) {
      Piece piece{pass * at_once_, count, band, std::min(band_for(context_.target), rows - band), {}};
      for (int i = 0; band == 0 && !next_right_.empty() && i < count; ++i)
        piece.fetched.push_back(builder_.opaque(next_right_[0].start_of(piece.first + i)));
      op_.attributes.transpose_b ? sum_along_rows(piece) : add_scaled_rows(piece, is_first);
    }
  }

  // An 8-bit float is widened by way of 16 bits, of which a register holds twice as many.
  int widened_together(int vectors) const { return is_float8(right_type_.dtype) ? std::gcd(vectors, 2) : 1; }

  Exprs load_right(const Piece& piece, int row, Expr start, int offset, int count) const {
    const int bytes = right_.element_bytes, together = widened_together(count);
    Exprs vectors;
    for (int col = offset; col < offset + count * lanes_; col += together * lanes_) {
      if (col * bytes % kCacheLine == 0 && !piece.fetched.empty())
        builder_.prefetch(builder_.advance(builder_.advance(piece.fetched[row], start * bytes), col * bytes));
      const Expr wide = load_widened(context_.target, right_.at(piece.first + row, start + col), right_type_.dtype,
                                     together * lanes_);
      for (int i = 0; i < together; ++i) vectors.push_back(some_lanes(wide, i * lanes_, lanes_));
    }
    return vectors;
  }

  // With transpose_b, the lanes run along the contracted axis, and each sum's lanes are added up at the end.
  void sum_along_rows(const Piece& piece) const {
    const Expr band = builder_.int64(piece.band);
    const int together = widened_together(trip_ / lanes_);
    const Exprs zeros(piece.rows * piece.count, builder_.zero(DType::F32, lanes_));
    const Exprs totals = totals_of(builder_.repeat(right_type_.cols(), trip_, zeros, [&](Expr start, Exprs sums) {
      for (int offset = 0; offset < trip_; offset += together * lanes_) {
        std::vector<Exprs> right(piece.count);
        for (int i = 0; i < piece.count; ++i) right[i] = load_right(piece, i, start, offset, together);
        for (int v = 0; v < together; ++v) {
          for (int r = 0; r < piece.rows; ++r) {
            const Expr factors = builder_.load(left_.at(band + r, start + (offset + v * lanes_)), DType::F32, lanes_);
            for (int i = 0; i < piece.count; ++i)
              sums[r * piece.count + i] = builder_.multiply_add(factors, right[i][v], sums[r * piece.count + i]);
          }
        }
      }
      return sums;
    }));
    const int run = std::gcd(piece.count, lanes_);
    for (int i = 0; i < zeros.size(); i += run) {
      builder_.store(result_.at(band + i / piece.count, piece.first + i % piece.count),
                     some_lanes(totals[i / lanes_], i % lanes_, run));
    }
  }

  // Otherwise a few vectors of each sum stay in registers through the piece's rows.
  void add_scaled_rows(const Piece& piece, bool is_first) const {
    const Expr band = builder_.int64(piece.band);
    const int width = std::gcd(trip_ / lanes_, std::bit_floor<unsigned>(context_.target.registers / 2 / piece.rows));
    const auto factor = [&](Expr row, Expr k) {
      const Expr address = op_.attributes.transpose_a ? left_.at(k, row) : left_.at(row, k);
      return builder_.splat(builder_.load(address, DType::F32), lanes_);
    };
    const auto so_far = [&](Expr row, Expr col) {
      if (!is_first) return builder_.load(result_.at(row, col), DType::F32, lanes_);
      if (op_.operands.size() == 2) return builder_.zero(DType::F32, lanes_);
      return Point(context_, step_, row, col).read_lanes(op_.operands[2]);
    };
    builder_.repeat(right_type_.cols(), trip_, [&](Expr start) {
      for (int offset = 0; offset < trip_; offset += width * lanes_) {
        const auto col = [&](int v) { return start + (offset + v * lanes_); };
        Exprs sums;
        for (int i = 0; i < piece.rows * width; ++i) sums.push_back(so_far(band + i / width, col(i % width)));
        for (int k = 0; k < piece.count; ++k) {
          const Exprs vectors = load_right(piece, k, start, offset, width);
          for (int r = 0; r < piece.rows; ++r) {
            const Expr scale = factor(band + r, piece.first + k);
            for (int v = 0; v < width; ++v)
              sums[r * width + v] = builder_.multiply_add(scale, vectors[v], sums[r * width + v]);
          }
        }
        for (int i = 0; i < sums.size(); ++i) builder_.store(result_.at(band + i / width, col(i % width)), sums[i]);
      }
    });
  }

  const Context& context_;
  Builder& builder_;
  const Step& step_;
  const ir::Op& op_;
  const ir::Type& right_type_;
  const int lanes_, trip_, at_once_;  // a trip covers so many columns of the right operand
  const View left_, right_, result_;
  std::vector<RowPrefetcher> next_right_, others_;
};

}  // namespace

Expr some_lanes(Expr vector, int first, int count) {
  std::vector<int> picks(count);
  std::iota(picks.begin(), picks.end(), first);
  return count == 1 ? vector.builder->lane(vector, first) : vector.builder->shuffle(vector, vector, picks);
}

// Each round halves the number of vectors, first within groups of lanes and then across them.
Exprs totals_of(Exprs vectors) {
  Builder& builder = *vectors[0].builder;
  const int lanes = vectors[0].lanes();
  const auto fold = [&](const std::function<Expr(Expr, Expr, int half)>& pick) {
    if (vectors.size() % 2 != 0) vectors.push_back(Expr(vectors.back()));
    for (size_t i = 0; i < vectors.size(); i += 2)
      vectors[i / 2] = pick(vectors[i], vectors[i + 1], 0) + pick(vectors[i], vectors[i + 1], 1);
    vectors.resize(vectors.size() / 2);
  };
  fold([](Expr a, Expr b, int half) {
    return shuffle_groups(a, b, {2 * half, 2 * half + 4, 2 * half + 1, 2 * half + 5});
  });
  fold([](Expr a, Expr b, int half) {
    return shuffle_groups(a, b, {2 * half, 2 * half + 1, 2 * half + 4, 2 * half + 5});
  });
  for (int groups = lanes / kGroup; groups > 1; groups /= 2) {
    fold([&](Expr a, Expr b, int half) {
      std::vector<int> picks(lanes);
      for (int i = 0; i < lanes; ++i) picks[i] = (i / kGroup * 2 + half) * kGroup + i % kGroup;
      return builder.shuffle(a, b, picks);
    });
  }
  return vectors;
}

// Half of the registers hold sums. With transpose_b, each row has its own.
int rows_at_once(const ir::Program& program, const ir::Op& dot, const Target& target) {
  const int band = std::min(program.type(dot.result()).rows(), band_for(target));
  const int most = dot.attributes.transpose_b ? static_cast<int>(std::bit_floor<unsigned>(target.registers / 2 / band))
                                              : kMaxRowsAtOnce;
  return std::min({most, kMaxRowsAtOnce, program.type(dot.operands[1]).rows()});
}

// Rows in a page tend to lie a power of two apart, so that a walk down their columns would miss the cache at each step.
bool is_thin_dot(const GridPlan& plan, const ir::Op& dot) {
  return dot.attributes.transpose_b ||
         (plan.oriented.program.type(dot.result()).rows() <= kMaxThinRows && is_in_page(plan, dot.operands[1]));
}

void emit_thin_dot(const Context& context, const Step& step) { ThinDotEmitter(context, step).emit(); }

}  // namespace zellige::cpu
