#include "backend/cpu/steps.h"

#include <span>
#include <utility>

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

constexpr size_t kMaxMapsInLoop = 8;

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
  emit_steps(context, step.blocks[block]);
  return scalars_among(context, step.op->blocks[block].yields);
}

void emit_for(Context& context, const Step& step) {
  const Op& op = *step.op;
  const std::span arguments = op.blocks[0].arguments;
  const Expr begin = context.scalar(op.operands[0]), end = context.scalar(op.operands[1]);
  const Exprs initial = scalars_among(context, std::span(op.operands).subspan(2));
  bind_scalars(context, op.results, context.builder.loop(begin, end, initial, [&](Expr counter, const Exprs& carried) {
    context.set_scalar(arguments[0], counter);
    bind_scalars(context, arguments.subspan(1), carried);
    return emit_block(context, step, 0);
  }));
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
      return emit_dot(context, step);
    case OpKind::Transpose:
      return emit_transpose(context, op);
    case OpKind::Load:
      return emit_load(context, op);
    case OpKind::Store:
    case OpKind::AtomicAdd:
      return emit_store(context, step);
    case OpKind::Scatter:
    case OpKind::ScatterAdd:
      return for_each_point(context, step, [&](Point& point) { emit_scatter(point, op); });
    default:
      return emit_reduction(context, step);
  }
}

bool gives_scalar(const Context& context, const Op& op) {
  return op.blocks.empty() && !op.results.empty() && context.type(op.result()).is_scalar();
}

bool is_map(const Step& step) {
  using enum OpKind;
  const OpKind kind = step.op->kind;
  return !step.reduce &&
         (is_elementwise(kind) || kind == Iota || kind == Broadcast || kind == UnpackBits || kind == Gather);
}

}  // namespace

// Neighbouring maps of one shape share a loop. None can tell, since each touches only the point that it is at, and a
// loop costs more to compile than its body. Scalars depend on no map, so they go ahead of those that wait.
void emit_steps(Context& context, const Steps& steps) {
  std::vector<const Step*> maps;
  const auto flush = [&] {
    if (!maps.empty()) emit_maps(context, std::exchange(maps, {}));
  };
  for (const Step& step : steps) {
    const Op& op = *step.op;
    if (gives_scalar(context, op)) {
      const Expr origin = context.builder.int64(0);
      context.set_scalar(op.result(), Point(context, step, origin, origin).compute(op));
    } else if (!is_map(step)) {
      flush();
      emit_step(context, step);
    } else if (!is_copy(context.program, op) || !context.shares_bytes(op.result(), op.operands[0])) {
      if (maps.size() == kMaxMapsInLoop ||
          (!maps.empty() && context.type(maps[0]->op->result()).shape != context.type(op.result()).shape))
        flush();
      maps.push_back(&step);
    }
  }
  flush();
}

}  // namespace zellige::cpu
