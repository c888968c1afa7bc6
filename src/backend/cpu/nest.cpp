// Loops over the vectors of a tile. Each trip handles a few neighbouring vectors of one row, whose chains of
// instructions overlap.
#include <algorithm>
#include <cmath>

#include "backend/cpu/elementwise.h"
#include "backend/cpu/steps.h"
#include "ir/evaluate.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Reduction;

constexpr int kMaxUnroll = 4;
constexpr int kMaxUnrolledInstructions = 64;

int instructions_in(const Context& context, const Op& op) {
  const int halves = bytes_of(domain_of(context.program, op).dtype) == 8 ? 2 : 1;
  switch (op.kind) {
    using enum OpKind;
    case Exp2:
    case FloorDiv:
    case Mod:
    case TruncDiv:
    case Rem:
      return 10 * halves;
    case Log2:
    case Tanh:
    case Erf:
    case Gather:
    case Scatter:
    case ScatterAdd:
      return kMaxUnrolledInstructions;
    default:
      return halves;
  }
}

// It divides the row, so that no loop needs a remainder. A vector is too little work to be worth the compile time.
int vectors_per_trip(const Context& context, const std::vector<const Step*>& steps) {
  const Layout domain = context.domain(*steps[0]);
  if (domain.rows * domain.vectors() <= 16) return 1;
  int instructions = 0;
  for (const Step* step : steps) {
    instructions += instructions_in(context, *step->op);
    for (const Op* op : step->fused) instructions += instructions_in(context, *op);
  }
  int count = std::clamp(kMaxUnrolledInstructions / instructions, 1, kMaxUnroll);
  while (domain.vectors() % count != 0) --count;
  return count;
}

void visit_all(const Context& context, const std::vector<const Step*>& steps,
               const std::function<void(Point&, const Op&)>& visit) {
  const Layout domain = context.domain(*steps[0]);
  const int unroll = vectors_per_trip(context, steps);
  context.builder.repeat(domain.rows, 1, [&](Expr row) {
    context.builder.repeat(domain.padded_cols(), unroll * domain.lanes, [&](Expr col) {
      for (const Step* step : steps) {
        for (int i = 0; i < unroll; ++i) {
          Point point(context, *step, row, col + i * domain.lanes);
          visit(point, *step->op);
        }
      }
    });
  });
}

Expr compute_and_keep(Point& point, const Op& op) {
  Builder& builder = point.context.builder;
  const Expr value = builder.splat(point.compute(op), point.domain.lanes);
  builder.store(point.context.buffer(op.result()).at(point.row, point.col), value);
  return value;
}

class Reducer {
 public:
  Reducer(const Context& context, const Step& step)
      : context_(context),
        builder_(context.builder),
        step_(step),
        domain_(context.domain(step)),
        unroll_(vectors_per_trip(context, {&step})) {}

  void reduce_down_columns() const {
    builder_.repeat(domain_.padded_cols(), unroll_ * domain_.lanes, [&](Expr col) {
      const Exprs totals = builder_.repeat(domain_.rows, 1, Exprs(unroll_, identity()),
                                           [&](Expr row, const Exprs& so_far) { return accumulate(row, col, so_far); });
      for (int i = 0; i < unroll_; ++i) store_total(col.like(0), col + i * domain_.lanes, totals[i]);
    });
  }

  void reduce_along_rows() const {
    builder_.repeat(domain_.rows, 1, [&](Expr row) {
      const Exprs totals = builder_.repeat(domain_.padded_cols(), unroll_ * domain_.lanes, Exprs(unroll_, identity()),
                                           [&](Expr col, const Exprs& so_far) { return accumulate(row, col, so_far); });
      Expr total = totals[0];
      for (int i = 1; i < unroll_; ++i) total = combine(total, totals[i]);
      store_total(row, row.like(0), combine_lanes(total));
    });
  }

 private:
  DType reduced_dtype() const { return context_.type(step_.reduce->result()).dtype; }

  Expr identity() const {
    const DType dtype = reduced_dtype();
    const Reduction reduction = step_.reduce->attributes.reduction;
    const Expr zero = builder_.zero(dtype, domain_.lanes);
    if (reduction == Reduction::Sum) return zero;
    if (is_float(dtype)) return zero.like(reduction == Reduction::Min ? HUGE_VAL : -HUGE_VAL);
    return zero.like(reduction == Reduction::Min ? ir::highest(dtype) : ir::lowest(dtype));
  }

  Expr combine(Expr total, Expr value) const {
    const Reduction reduction = step_.reduce->attributes.reduction;
    if (reduction == Reduction::Sum) return total + value;
    if (reduction == Reduction::NanMax) return at_least(total, value);
    const OpKind kind = reduction == Reduction::Min ? OpKind::Min : OpKind::Max;
    return emit_elementwise(context_.target, kind, reduced_dtype(), reduced_dtype(), {total, value});
  }

  Expr combine_lanes(Expr vector) const {
    for (int half = vector.lanes() / 2; half > 0; half /= 2) {
      std::vector<int> partners(vector.lanes());
      for (int lane = 0; lane < partners.size(); ++lane) partners[lane] = lane ^ half;
      vector = combine(vector, builder_.shuffle(vector, vector, partners));
    }
    return builder_.lane(vector, 0);
  }

  Exprs accumulate(Expr row, Expr col, Exprs totals) const {
    for (int i = 0; i < unroll_; ++i) {
      const Op& op = *step_.op;
      Point point(context_, step_, row, col + i * domain_.lanes);
      Expr value = op.kind == OpKind::Reduce ? point.read_lanes(op.operands[0]) : compute_and_keep(point, op);
      const bool may_hold_padding = domain_.is_padded() && i == unroll_ - 1;
      if (may_hold_padding && step_.reduce->attributes.axis == 1) value = select(point.is_live(), value, identity());
      totals[i] = combine(totals[i], value);
    }
    return totals;
  }

  void store_total(Expr row, Expr col, Expr total) const {
    builder_.store(context_.buffer(step_.reduce->result()).at(row, col), total);
  }

  const Context& context_;
  Builder& builder_;
  const Step& step_;
  const Layout domain_;
  const int unroll_;
};

}  // namespace

void for_each_point(const Context& context, const Step& step, const std::function<void(Point&)>& visit) {
  visit_all(context, {&step}, [&](Point& point, const Op&) { visit(point); });
}

void emit_maps(const Context& context, const std::vector<const Step*>& steps) {
  visit_all(context, steps, compute_and_keep);
}

void emit_reduction(const Context& context, const Step& step) {
  const Reducer reducer(context, step);
  step.reduce->attributes.axis == 0 ? reducer.reduce_down_columns() : reducer.reduce_along_rows();
}

}  // namespace zellige::cpu
