#include "backend/cpu/steps.h"

#include <algorithm>
#include <span>
#include <utility>

#include "backend/cpu/compile.h"
#include "backend/cpu/narrow_shape.h"
#include "backend/cpu/page_access.h"
#include "support/check.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

constexpr size_t kMaxStepsInLoop = 8;

// Control flow carries only scalars, since the tiles of one carried value all share a buffer.
Exprs scalars_among(const Context& context, std::span<const Value> values) {
  Exprs scalars;
  for (const Value value : values) {
    if (context.type(value).is_scalar()) scalars.push_back(context.scalar(value));
  }
  return scalars;
}

void bind_scalars(Context& context, std::span<const Value> values, const Exprs& scalars) {
  auto next = scalars.begin();
  for (const Value value : values) {
    if (context.type(value).is_scalar()) context.set_scalar(value, *next++);
  }
}

Exprs emit_block(Context& context, const Step& step, int block) {
  auto outside = context.known_counts;
  emit_steps(context, step.blocks[block]);
  context.known_counts = std::move(outside);
  return scalars_among(context, step.op->blocks[block].yields);
}

void emit_for(Context& context, const Step& step) {
  const Op& op = *step.op;
  const std::span arguments = op.blocks[0].arguments;
  const Expr begin = context.scalar(op.operands[0]), end = context.scalar(op.operands[1]);
  const Exprs initial = scalars_among(context, std::span(op.operands).subspan(2));
  context.open_loops.push_back(&op);
  bind_scalars(context, op.results, context.builder.loop(begin, end, initial, [&](Expr counter, const Exprs& carried) {
    context.builder.return_if_told(kInterruptWordSymbol, kMustStopSymbol);
    context.set_scalar(arguments[0], counter);
    bind_scalars(context, arguments.subspan(1), carried);
    return emit_block(context, step, 0);
  }));
  context.open_loops.pop_back();
}

void emit_if(Context& context, const Step& step) {
  const Exprs results = context.builder.branch(
      context.scalar(step.op->operands[0]), [&] { return emit_block(context, step, 0); },
      [&] { return emit_block(context, step, 1); });
  bind_scalars(context, step.op->results, results);
}

void emit_step(Context& context, const Step& step) {
  const Op& op = *step.op;
  switch (op.kind) {
    case OpKind::For:
      return emit_for(context, step);
    case OpKind::If:
      return emit_if(context, step);
    case OpKind::Dot:
      if (is_long_dot(context.plan, op)) return emit_long_dot(context, step);
      return is_thin_dot(context.plan, op) ? emit_thin_dot(context, step) : emit_dot(context, step);
    case OpKind::Transpose:
      return emit_transpose(context, op);
    case OpKind::Pack:
      if (instruction_of(op, context.target)) return emit_narrow_pack(context, op);
      return context.builder.when(~skips_pack(context, op), [&] { emit_pack(context, op); });
    case OpKind::Load:
      return emit_load(context, op);
    case OpKind::LoadPages:
      return emit_load_pages(context, op);
    case OpKind::Store:
    case OpKind::AtomicAdd:
      return emit_store(context, step);
    case OpKind::Scatter:
    case OpKind::ScatterAdd:
      return for_each_point(context, step, [&](Point& point) { emit_scatter(point, op); });
    default:
      ZL_UNREACHABLE("there is no code for ", name_of(op.kind));
  }
}

void prepare_counts(Context& context, const Op& op) {
  if (!op.blocks.empty() || op.kind == OpKind::Pack) return;
  const ir::Type domain = domain_of(context.program, op);
  for (const int side : {0, 1}) context.prepare_count(context.demands.of_op(op, side), domain.extent(side));
}

bool gives_scalar(const Context& context, const Op& op) {
  return op.blocks.empty() && !op.results.empty() && context.type(op.result()).is_scalar();
}

// Whether `step` can run in the loops of `earlier`, which cannot tell as long as each touches only the point that it is
// at. Only a reduction's result is written elsewhere.
bool can_share_loops(const Context& context, const Step& earlier, const Step& step) {
  if (earlier.shuffles() || step.shuffles()) return false;
  const ir::Type domain = domain_of(context.program, *step.op);
  if (domain_of(context.program, *earlier.op).shape != domain.shape) return false;
  if (context.demands.of_op(*earlier.op, 0) != context.demands.of_op(*step.op, 0)) return false;
  if (earlier.reduce && step.reduce && earlier.reduce->attributes.axis != step.reduce->attributes.axis) return false;
  const auto meets_total_of = [&](const Step& reader, const Step& reducer) {
    if (!reducer.reduce) return false;
    const auto is_total = [&](Value tile) {
      return context.shares_buffer(reducer.reduce->result(), context.fusion.source_of(tile));
    };
    return is_total(reader.op->result()) ||
           std::ranges::any_of(reader.ops(), [&](const Op* op) { return std::ranges::any_of(op->operands, is_total); });
  };
  // A total may take the place of a vector whose element has just been read for the last time, unless that is
  // transposed.
  return !meets_total_of(step, earlier) && !(domain.rows() == domain.cols() && meets_total_of(earlier, step));
}

}  // namespace

// Neighbouring maps and reductions share their loops where they can, which saves passes over the cache, and a loop
// costs more to compile than its body. Scalars depend on none of them, so they go ahead of those that wait.
void emit_steps(Context& context, const Steps& steps) {
  std::vector<const Step*> waiting;
  const auto flush = [&] {
    if (!waiting.empty()) emit_nest(context, std::exchange(waiting, {}));
  };
  for (const Step& step : steps) {
    const Op& op = *step.op;
    prepare_counts(context, op);
    if (gives_scalar(context, op)) {
      if (ir::writes_memory(op.kind)) flush();  // which a gather that waits must not see
      const Expr origin = context.builder.int64(0);
      context.set_scalar(op.result(), Point(context, step, origin, origin).compute(op));
    } else if (!step.is_map_or_reduction()) {
      flush();
      emit_step(context, step);
      leave_guess(context, op);
    } else if (op.kind != OpKind::Copy || !context.shares_bytes(op.result(), op.operands[0])) {
      const auto suits = [&](const Step* earlier) { return can_share_loops(context, *earlier, step); };
      if (waiting.size() == kMaxStepsInLoop || !std::ranges::all_of(waiting, suits)) flush();
      waiting.push_back(&step);
    }
  }
  flush();
}

}  // namespace zellige::cpu
