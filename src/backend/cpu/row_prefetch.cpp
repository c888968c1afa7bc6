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
constexpr int kStreams = 2;          // runs of memory that are fetched at once; 4 and 8 were slower
constexpr int kMaxChain = 16;        // of ops between a counter and an index

// What scalars would be if some loops' counters had other values, as far as they follow from those.
class OtherTrip {
 public:
  OtherTrip(const Context& context, std::map<Value, Expr> counters)
      : context_(context), changed_(std::move(counters)) {}

  bool changes(Value value) { return bool{changed(value, kMaxChain)}; }
  Expr scalar(Value value) { return changes(value) ? changed_.at(value) : context_.scalar(value); }
  PagedRows rows_of(const Op& load) {
    return {context_, load, [&](Value value) { return scalar(value); }};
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

Value counter_of(const Op* loop) { return loop->blocks[0].arguments[0]; }

// After an inner loop's last trip comes its first.
OtherTrip next_trip(const Context& context) {
  std::map<Value, Expr> counters;
  Expr steps = context.builder.constant(context.builder.type_of(DType::Bool), 1);
  for (size_t depth = context.open_loops.size(); depth-- > 0;) {
    const Op* loop = context.open_loops[depth];
    const Expr now = context.scalar(counter_of(loop)), next = select(steps, now + 1, now);
    steps = next >= context.scalar(loop->operands[1]);
    counters[counter_of(loop)] = select(steps, context.scalar(loop->operands[0]), next);
  }
  return {context, std::move(counters)};
}

// A tile that starts in a page is taken to stay in it.
View in_page(const Context& context, const Op& load, const PagedRows& rows) {
  const PagedRows::Row top = rows.find(context.builder.int64(0));
  const Expr pitch = context.stride(load.operands[0], load.attributes.row_axis);
  return {select(top.is_live, top.address, context.arena(0)), select(top.is_live, pitch, 0)};
}

// Whether the innermost loop, of a fixed length, goes across the same rows of a page, which an outer one moves on.
bool sweeps_page(const Context& context, const Op& load) {
  if (context.open_loops.size() < 2 || context.type(load.result()).rows() % kStreams != 0) return false;
  const Op* inner = context.open_loops.back();
  const Expr begin = context.scalar(inner->operands[0]), end = context.scalar(inner->operands[1]);
  if (!begin.is_constant() || !end.is_constant()) return false;
  const ir::PagedAccess access(load);
  OtherTrip other(context, {{counter_of(inner), begin}});
  const auto changes = [&](Value index) { return index && other.changes(index); };
  return !changes(access.origin[access.slot_axis]) && std::ranges::none_of(access.table_indices, changes) &&
         std::ranges::any_of(access.origin, changes);
}

// The trips of such a loop fetch between them all that its next run reads, but in the order of memory, which the
// hardware then follows too. Its loads from one array, and its trips, are taken to lie side by side.
std::function<Expr(Expr)> sweep(const Context& context, const Op& load) {
  Builder& builder = context.builder;
  const Op *inner = context.open_loops.back(), *outer = context.open_loops.end()[-2];
  int loads = 0, own = 0;
  ir::walk(inner->blocks[0], [&](const Op& op) {
    if (&op == &load) own = loads;
    loads += op.kind == ir::OpKind::LoadPages && op.operands[0] == load.operands[0];
  });
  const Expr begin = context.scalar(inner->operands[0]), later = context.scalar(counter_of(outer)) + 1;
  const auto rows_at = [&](Expr trip) {
    return OtherTrip(context, {{counter_of(inner), trip}, {counter_of(outer), later}}).rows_of(load);
  };
  const auto place = [&](const PagedRows& rows) {
    return builder.cast(LLVMPtrToInt, rows.corner(), builder.int_type(64));
  };
  const auto since_begin = [&](Value value) { return builder.resize(context.scalar(value) - begin, DType::I64); };
  const PagedRows first = rows_at(begin);
  const View page = in_page(context, load, first);
  const Layout tile = context.layout(load.result());
  const int depth = tile.rows / kStreams, row_bytes = tile.cols * tile.element_bytes;
  const Expr step = place(rows_at(begin + 1)) - place(first), trips = at_least(since_begin(inner->operands[1]), 1);
  const Expr done = (since_begin(counter_of(inner)) * loads + own) * depth;
  const Expr trip = builder.binary(LLVMUDiv, done, done.like(loads)), slot = builder.binary(LLVMUDiv, trip, trips);
  const Expr along = (trip - slot * trips) * step + (done - trip * loads - own) * row_bytes;
  const Expr start = builder.opaque(builder.advance(page.base, slot * page.pitch + along)), apart = page.pitch * depth;
  return [=, &builder](Expr row) {
    const Expr round = builder.binary(LLVMUDiv, row, row.like(kStreams));
    return builder.advance(start, (row - round * kStreams) * apart + round * row_bytes);
  };
}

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
  const Op& load = *watched.load;
  const bool stays = may_stay_in_page(context.plan, load);
  if (stays && sweeps_page(context, load)) {
    address_of_ = sweep(context, load);
    return;
  }
  const PagedRows rows = next_trip(context).rows_of(load);
  if (stays) {
    address_of_ = [page = in_page(context, load, rows)](Expr row) { return page.at(row, row.like(0)); };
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
