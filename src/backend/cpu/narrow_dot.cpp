#include "backend/cpu/narrow_dot.h"

#include <algorithm>

#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

// A bfloat16 with an exponent field of e is a multiple of 2^(e - 134). If every product is a multiple of 2^-126, so is
// every sum, however it was rounded, and none is subnormal.
constexpr int kLeastSafeExponents = 2 * 134 - 126;

}  // namespace

NarrowProducts::NarrowProducts(const Context& context, const ir::Op& dot)
    : builder_(context.builder),
      left_(context.program, *context.fusion.definitions[dot.operands[0].id], context.target),
      right_(context.program, *context.fusion.definitions[dot.operands[1].id], context.target),
      instruction_(left_.instruction),
      left_start_(context.buffer(dot.operands[0]).base),
      right_start_(context.buffer(dot.operands[1]).base),
      emit_(instruction_.emit) {}

Expr NarrowProducts::may_flush() const {
  if (instruction_.emit_without_flushing == nullptr) return builder_.zero(DType::Bool);
  const Expr left = builder_.load(left_start_, DType::I32), right = builder_.load(right_start_, DType::I32);
  return (left + right < kLeastSafeExponents) | equal(at_most(left, right), 0);
}

NarrowProducts NarrowProducts::without_flushing() const {
  NarrowProducts other = *this;
  other.emit_ = instruction_.emit_without_flushing;
  return other;
}

int NarrowProducts::rows_in_tile(RegisterTile usual) const {
  return emit_ == instruction_.emit ? usual.rows : std::min(usual.rows, 2);
}

Exprs NarrowProducts::sums_of_tile(Expr row, Expr panel, Expr col_in_panel, RegisterTile tile, Expr trips,
                                   const std::function<void(Expr)>& on_each_trip) const {
  const int lanes = right_.lanes, block = instruction_.rows;
  const int down = ceil_div(tile.rows, block), across = tile.vectors * block;
  const int groups = kDepthGranule / instruction_.depth;
  const Expr rows = builder_.advance(left_start_, row * left_.width_pitch + NarrowPack::kStart);
  const Expr columns = builder_.advance(
      right_start_, panel * right_.panel_pitch + col_in_panel * right_.width_pitch + NarrowPack::kStart);
  const auto vector_at = [&](Expr line, int64_t offset, int v) {
    return builder_.load(builder_.advance(line, offset + v * 4 * lanes), DType::I32, lanes);
  };
  const auto factor_at = [&](Expr line, int64_t offset, int first) {
    Exprs pieces;
    for (int r = first; r < first + block; ++r) {
      const Expr address = builder_.advance(line, offset + std::min(r, tile.rows - 1) * left_.width_pitch);
      pieces.push_back(builder_.load(address, DType::I32, block));
    }
    return builder_.splat(concatenate(pieces), lanes);
  };

  Exprs first(down * across, builder_.zero(instruction_.sums, lanes));
  for (int i = 0; instruction_.offsets_left && i < first.size(); ++i)
    first[i] = i < across ? vector_at(columns, right_.first_sums, i) : first[i - across];
  Exprs totals = builder_.repeat(trips, 1, first, [&](Expr trip, Exprs sums) {
    on_each_trip(trip);
    const Expr left = builder_.advance(rows, trip * (groups * left_.group_pitch));
    const Expr right = builder_.advance(columns, trip * (groups * right_.group_pitch));
    for (int group = 0; group < groups; ++group) {
      Exprs vectors;
      for (int v = 0; v < across; ++v) vectors.push_back(vector_at(right, group * right_.group_pitch, v));
      for (int r = 0; r < down; ++r) {
        const Expr factor = factor_at(left, group * left_.group_pitch, r * block);
        for (int v = 0; v < across; ++v) sums[r * across + v] = emit_(sums[r * across + v], factor, vectors[v]);
      }
    }
    return sums;
  });
  for (Expr& total : totals) {
    if (!total.is_float()) total = builder_.cast(LLVMSIToFP, total, builder_.type_of(DType::F32));
  }
  return block == 1 ? totals : by_rows(totals, tile);
}

// From blocks of 2 x 2.
Exprs NarrowProducts::by_rows(const Exprs& sums, RegisterTile tile) const {
  Exprs rows;
  for (int r = 0; r < tile.rows; ++r) {
    for (int v = 0, own = r % 2 * 2; v < tile.vectors; ++v) {
      const int first = (r / 2 * tile.vectors + v) * 2;
      rows.push_back(builder_.shuffle(sums[first], sums[first + 1], {own, own + 1, own + 4, own + 5}));
    }
  }
  return rows;
}

}  // namespace zellige::cpu
