// Transposes four columns of as many rows as a vector has lanes. Vector i gathers the four elements of rows i, i + 4,
// ... as it is loaded, after which each group of four lanes holds a 4 x 4 matrix. Shuffles that stay within a group are
// the cheap ones on every CPU.
#include <array>
#include <numeric>

#include "backend/cpu/dot_shape.h"
#include "backend/cpu/elementwise.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

static_assert(kDepthGranule % kGroup == 0);
constexpr int kRowsAhead = 8;  // the hardware does not prefetch from one row of a tile to the next

// Gives `store` each vector of the transpose, with its row and column there, for the first `rows` x `cols` of `tile`.
void transpose(const Context& context, ir::Value tile, DType as, Expr rows, Expr cols,
               const std::function<void(Expr row, Expr col, Expr vector)>& store) {
  Builder& builder = context.builder;
  const Layout source = context.layout(tile);
  const View from = context.view(tile);
  const int lanes = source.lanes;
  const DType dtype = context.type(tile).dtype, bits = dtype == DType::Bool ? DType::U8 : dtype;

  builder.repeat((rows + (lanes - 1)) / lanes * lanes, lanes, [&](Expr row) {
    // The padding lanes of the result repeat the last row.
    const bool may_overrun = !rows.is_constant() || LLVMConstIntGetSExtValue(rows.ref) % lanes != 0;
    Exprs starts = may_overrun ? from.rows_up_to(rows, row, lanes) : Exprs();
    for (Expr& start : starts) start = builder.opaque(start);
    for (int i = starts.size(); i < lanes; ++i) starts.push_back(from.at(row + i, row.like(0)));
    const auto move_columns = [&](Expr col, int count) {
      Exprs groups;
      for (int i = 0; i < kGroup; ++i) {
        Exprs pieces;
        for (int r = i; r < lanes; r += kGroup) {
          pieces.push_back(builder.load(builder.advance(starts[r], col * source.element_bytes), bits, kGroup));
        }
        groups.push_back(emit_cast(context.target, concatenate(pieces), dtype, as));
      }
      const Exprs columns = transpose_groups(groups);
      for (int i = 0; i < count; ++i) store(col + i, row, columns[i]);
    };
    const int rest = source.cols % kGroup;
    builder.repeat(cols - rest, kGroup, [&](Expr col) { move_columns(col, kGroup); });
    if (rest > 0) move_columns(cols - rest, rest);
  });
}

}  // namespace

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

void emit_transpose(const Context& context, const ir::Op& op) {
  Builder& builder = context.builder;
  const ir::Type& source = context.type(op.operands[0]);
  const View to = context.buffer(op.result());
  const Expr cols =
      source.cols() % kGroup == 0 ? context.demanded(op.result(), 0, kGroup) : builder.int64(source.cols());
  transpose(context, op.operands[0], source.dtype, context.demanded(op.result(), 1), cols,
            [&](Expr row, Expr col, Expr vector) { builder.store(to.at(row, col), vector); });
}

void emit_pack(const Context& context, const ir::Op& op) {
  Builder& builder = context.builder;
  const ir::Value tile = op.operands[0];
  const ir::Type& source = context.type(tile);
  const bool turns = op.attributes.transpose_a;
  const int width = context.type(op.result()).cols(), lanes = context.target.lanes;
  const int panel_rows = rows_in_panel(source.extent(turns));
  const auto& demand = context.demands.of_tiles[op.result().id];
  const Expr depth = context.reach(demand[0].edges, source.extent(turns), turns ? kGroup : 1);
  const Expr cols = context.reach(demand[1].edges, source.extent(!turns));
  const View from = context.view(tile), to = context.buffer(op.result());
  if (turns) {
    return transpose(context, tile, DType::F32, cols, depth, [&](Expr k, Expr col, Expr vector) {
      const Expr panel = col / width;
      builder.store(builder.advance(to.at(k, k.like(0)), panel * panel_rows * to.pitch + (col - panel * width) * 4),
                    vector);
    });
  }

  const int padded = context.layout(tile).padded_cols(), whole = padded / width;
  builder.repeat(depth, 1, [&](Expr k) {
    const auto move_row = [&](Expr panel, int count) {
      for (int col = 0; col < count; col += lanes) {
        const Expr address = from.at(k, panel * width + col);
        if (col * from.element_bytes % kCacheLine == 0)
          builder.prefetch(builder.advance(address, from.pitch * kRowsAhead));
        builder.store(to.at(panel * panel_rows + k, k.like(col)),
                      emit_cast(context.target, builder.load(address, source.dtype, lanes), source.dtype, DType::F32));
      }
    };
    builder.repeat(at_most((cols + (width - 1)) / width, whole), 1, [&](Expr panel) { move_row(panel, width); });
    if (padded % width > 0) builder.when(cols > whole * width, [&] { move_row(k.like(whole), padded % width); });
  });
}

}  // namespace zellige::cpu
