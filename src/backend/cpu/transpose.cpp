// Transposes four columns of as many rows as a vector has lanes. Vector i gathers the four elements of rows i, i + 4,
// ... as it is loaded, after which each group of four lanes holds a 4 x 4 matrix. Shuffles that stay within a group are
// the cheap ones on every CPU.
#include <array>
#include <numeric>

#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

constexpr int kGroup = 4;

// Picks count from 0 in a group of `a`, and from kGroup in the same group of `b`.
Expr shuffle_groups(Expr a, Expr b, std::array<int, kGroup> picks) {
  std::vector<int> all_picks;
  for (int start = 0; start < a.lanes(); start += kGroup) {
    for (const int pick : picks) all_picks.push_back(start + pick % kGroup + pick / kGroup * a.lanes());
  }
  return a.builder->shuffle(a, b, all_picks);
}

Exprs transpose_groups(const Exprs& rows) {
  Exprs columns;
  for (const std::array<int, kGroup> pairs : {std::array{0, 4, 1, 5}, std::array{2, 6, 3, 7}}) {
    const Expr top = shuffle_groups(rows[0], rows[1], pairs), bottom = shuffle_groups(rows[2], rows[3], pairs);
    columns.push_back(shuffle_groups(top, bottom, {0, 1, 4, 5}));
    columns.push_back(shuffle_groups(top, bottom, {2, 3, 6, 7}));
  }
  return columns;
}

Expr concatenate(Exprs pieces) {
  for (; pieces.size() > 1; pieces.resize(pieces.size() / 2)) {
    std::vector<int> picks(2 * pieces[0].lanes());
    std::iota(picks.begin(), picks.end(), 0);
    for (size_t i = 0; i < pieces.size() / 2; ++i) {
      pieces[i] = pieces[0].builder->shuffle(pieces[2 * i], pieces[2 * i + 1], picks);
    }
  }
  return pieces[0];
}

}  // namespace

void emit_transpose(const Context& context, const ir::Op& op) {
  Builder& builder = context.builder;
  const Layout source = context.layout(op.operands[0]);
  const View from = context.view(op.operands[0]), to = context.buffer(op.result());
  const int lanes = source.lanes;
  const DType dtype = context.type(op.result()).dtype, bits = dtype == DType::Bool ? DType::U8 : dtype;

  builder.repeat(round_up(source.rows, lanes), lanes, [&](Expr row) {
    Exprs starts;
    for (int i = 0; i < lanes; ++i) {
      // The padding lanes of the result repeat the last row.
      const bool may_overrun = source.rows % lanes != 0 && i >= source.rows % lanes;
      starts.push_back(from.at(may_overrun ? at_most(row + i, source.rows - 1) : row + i, row.like(0)));
    }
    const auto move_columns = [&](Expr col, int count) {
      Exprs rows;
      for (int i = 0; i < kGroup; ++i) {
        Exprs pieces;
        for (int r = i; r < lanes; r += kGroup) {
          pieces.push_back(builder.load(builder.advance(starts[r], col * source.element_bytes), bits, kGroup));
        }
        rows.push_back(concatenate(pieces));
      }
      const Exprs columns = transpose_groups(rows);
      for (int i = 0; i < count; ++i) builder.store(to.at(col + i, row), columns[i]);
    };
    const int rest = source.cols % kGroup;
    builder.repeat(source.cols - rest, kGroup, [&](Expr col) { move_columns(col, kGroup); });
    if (rest > 0) move_columns(builder.int64(source.cols - rest), rest);
  });
}

}  // namespace zellige::cpu
