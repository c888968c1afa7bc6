#include <algorithm>
#include <map>

#include "backend/cpu/elementwise.h"
#include "backend/cpu/page_access.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::Value;

constexpr int kMaxLinesInPass = 32;  // more would only wait for each other
constexpr int kMaxChain = 16;        // of ops between a counter and an index

// What scalars will be on the next trip of the loops around the code being emitted, as far as they follow from the
// counters. After an inner loop's last trip comes its first.
class NextTrip {
 public:
  explicit NextTrip(const Context& context) : context_(context) {
    Expr steps = context.builder.constant(context.builder.type_of(DType::Bool), 1);
    for (auto loop = context.open_loops.rbegin(); loop != context.open_loops.rend(); ++loop) {
      const Value counter = (*loop)->blocks[0].arguments[0];
      const Expr now = context.scalar(counter), next = select(steps, now + 1, now);
      steps = next >= context.scalar((*loop)->operands[1]);
      changed_[counter] = select(steps, context.scalar((*loop)->operands[0]), next);
    }
  }

  Expr scalar(Value value) {
    const Expr next = changed(value, kMaxChain);
    return next ? next : context_.scalar(value);
  }

 private:
  // None if it stays as it is.
  Expr changed(Value value, int depth) {
    const auto [found, is_new] = changed_.try_emplace(value);
    const Op* op = context_.fusion.definitions[value.id];
    if (!is_new || op == nullptr || !is_elementwise(op->kind) || depth == 0) return found->second;
    if (std::ranges::none_of(op->operands, [&](Value operand) { return bool{changed(operand, depth - 1)}; })) return {};
    Exprs operands;
    for (const Value operand : op->operands) operands.push_back(scalar(operand));
    return found->second = emit_elementwise(context_.target, op->kind, context_.type(op->operands.back()).dtype,
                                            context_.type(value).dtype, operands);
  }

  const Context& context_;
  std::map<Value, Expr> changed_;
};

}  // namespace

RowPrefetcher::RowPrefetcher(const Context& context, const WatchedLoad& watched, int passes) {
  const Layout tile = context.layout(watched.load->result());
  rows_ = tile.rows;
  lines_ = std::min<int>(ceil_div(tile.cols * tile.element_bytes, kCacheLine), kMaxLinesInPass);
  rows_in_pass_ = std::min<int>(ceil_div(rows_, passes), kMaxLinesInPass / lines_);
  if (watched.load->kind == ir::OpKind::Load) {
    View next = view_in_array(context, *watched.load);
    next.base = guess_next(next.base, context.arena(watched.history));
    address_of_ = [next](Expr row) { return next.at(row, row.like(0)); };
    return;
  }
  NextTrip next(context);
  const PagedRows rows(context, *watched.load, [&](Value value) { return next.scalar(value); });
  if (may_stay_in_page(context.plan, *watched.load)) {
    const PagedRows::Row top = rows.find(context.builder.int64(0));
    const Expr pitch = context.stride(watched.load->operands[0], watched.load->attributes.row_axis);
    const View in_page{select(top.is_live, top.address, context.arena(0)), select(top.is_live, pitch, 0)};
    address_of_ = [in_page](Expr row) { return in_page.at(row, row.like(0)); };
    return;
  }
  address_of_ = [rows, idle = context.arena(0)](Expr number) {
    const PagedRows::Row row = rows.find(number);
    return select(row.is_live, row.address, idle);
  };
}

void RowPrefetcher::emit(Expr pass) const {
  Builder& builder = *pass.builder;
  const Expr first = pass * rows_in_pass_;
  builder.loop(first, at_most(first + rows_in_pass_, rows_), [&](Expr row) {
    const Expr start = address_of_(row);
    for (int line = 0; line < lines_; ++line) builder.prefetch(builder.advance(start, line * kCacheLine));
  });
}

}  // namespace zellige::cpu
