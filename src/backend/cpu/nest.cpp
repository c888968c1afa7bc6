// Loops over the vectors of a tile. Each trip handles a few neighbouring vectors of one row, whose chains of
// instructions overlap.
#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/cpu/elementwise.h"
#include "backend/cpu/steps.h"
#include "ir/evaluate.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Reduction;

constexpr int kMaxUnroll = 4;
constexpr int kMaxTotals = 8, kMaxKeptInRow = 4;  // in registers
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

// How a step's reduction starts and goes on.
class Reducer {
 public:
  Reducer(const Context& context, const Op& reduce, int lanes)
      : context_(context),
        dtype_(context.type(reduce.result()).dtype),
        reduction_(reduce.attributes.reduction),
        lanes_(lanes) {}

  Expr identity() const {
    const Expr zero = context_.builder.zero(dtype_, lanes_);
    if (reduction_ == Reduction::Sum) return zero;
    if (is_float(dtype_)) return zero.like(reduction_ == Reduction::Min ? HUGE_VAL : -HUGE_VAL);
    return zero.like(reduction_ == Reduction::Min ? ir::highest(dtype_) : ir::lowest(dtype_));
  }

  Expr combine(Expr total, Expr value) const {
    if (reduction_ == Reduction::Sum) return total + value;
    if (reduction_ == Reduction::NanMax) return at_least(total, value);
    const OpKind kind = reduction_ == Reduction::Min ? OpKind::Min : OpKind::Max;
    return emit_elementwise(context_.target, kind, dtype_, dtype_, {total, value});
  }

  Expr combine_lanes(Expr vector) const {
    for (int half = vector.lanes() / 2; half > 0; half /= 2) {
      std::vector<int> partners(vector.lanes());
      for (int lane = 0; lane < partners.size(); ++lane) partners[lane] = lane ^ half;
      vector = combine(vector, context_.builder.shuffle(vector, vector, partners));
    }
    return context_.builder.lane(vector, 0);
  }

 private:
  const Context& context_;
  DType dtype_;
  Reduction reduction_;
  int lanes_;
};

class Nest {
 public:
  using Visitor = std::function<Expr(Point&, const Op&)>;  // gives what a step's reduction takes in

  Nest(const Context& context, const std::vector<const Step*>& steps, Visitor visit)
      : context_(context),
        builder_(context.builder),
        steps_(steps),
        visit_(std::move(visit)),
        domain_(context.domain(*steps[0])) {
    for (const Step* step : steps) {
      if (step->reduce) reductions_.push_back(step->reduce);
      if (const auto found = context.prefetches.of_steps.find(step->op); found != context.prefetches.of_steps.end()) {
        for (const WatchedLoad& load : found->second) prefetchers_.emplace_back(context, load);
      }
    }
    goes_down_ = !reductions_.empty() && reductions_[0]->attributes.axis == 0;
    unroll_ = vectors_per_trip();
    for (const Op* reduce : reductions_) identities_.insert(identities_.end(), unroll_, reducer(*reduce).identity());
  }

  void emit() const { goes_down_ ? go_down_columns() : go_along_rows(); }

 private:
  Reducer reducer(const Op& reduce) const { return {context_, reduce, domain_.lanes}; }

  // It divides the row, so that no loop needs a remainder, unless a long reduction would then wait on its own total. A
  // vector is too little work to be worth the compile time.
  int vectors_per_trip() const {
    if (domain_.rows * domain_.vectors() <= 16 && !steps_[0]->shuffles()) return 1;
    int instructions = 0;
    for (const Step* step : steps_) {
      for (const Op* op : step->ops()) instructions += instructions_in(context_, *op);
    }
    const int most = kMaxTotals / std::max<int>(reductions_.size(), 1);
    int count = std::clamp(std::min(kMaxUnrolledInstructions / instructions, most), 1, kMaxUnroll);
    const int period = period_of_shuffles();
    count = std::max(count / period, 1) * period;
    if (!reductions_.empty() && !goes_down_ && domain_.vectors() > 16) return count;
    while (domain_.vectors() % count != 0) --count;
    return count;
  }

  // The longest that a trip can cover.
  int period_of_shuffles() const {
    int longest = 1;
    for (const Op* op : steps_[0]->ops()) {
      const int period = op->kind == OpKind::Shuffle ? context_.fusion.shuffles.at(op).period : 1;
      if (period <= kMaxUnroll) longest = std::max(longest, period);
    }
    return longest;
  }

  Edges rows_that_matter(const Op& op) const {
    if (op.kind == OpKind::Store || op.kind == OpKind::AtomicAdd) return edges_of(context_.program, op, 0);
    return op.results.empty() ? Edges() : context_.demands.of_tiles[op.result().id][0].edges;
  }

  Expr rows_to_visit() const {
    const Edges edges = rows_that_matter(*steps_[0]->op);
    const bool agree =
        std::ranges::all_of(steps_, [&](const Step* step) { return rows_that_matter(*step->op) == edges; });
    return context_.reach(agree ? edges : Edges(), domain_.rows, kDepthGranule);
  }

  // What is the same along a row stays in registers. LLVM cannot tell that the loop's stores leave it alone.
  Point::Known read_columns(Expr row) const {
    Point::Known known;
    for (const Step* step : steps_) {
      for (const Op* op : step->ops()) {
        if (op->kind == OpKind::Shuffle || context_.fusion.is_under_shuffle(*op)) continue;
        for (const ir::Value operand : op->operands) {
          const ir::Type& type = context_.type(operand);
          if (!context_.fusion.in_memory[operand.id] || type.cols() > 1 || domain_.cols == 1) continue;
          if (known.size() == kMaxKeptInRow) return known;
          const Expr element =
              builder_.load(context_.view(operand).at(type.rows() > 1 ? row : row.like(0), row.like(0)), type.dtype);
          known[operand] = is_float(type.dtype) ? builder_.splat(element, domain_.lanes) : element;
        }
      }
    }
    return known;
  }

  // Each reduction has `unroll_` totals.
  Exprs visit(Expr row, Expr col, int vectors, bool may_end_row, const Point::Known& known, Exprs totals) const {
    for (const NestPrefetcher& prefetcher : prefetchers_) prefetcher.emit(row, col, vectors * domain_.lanes);
    auto total = totals.begin();
    for (const Step* step : steps_) {
      Trip trip;
      for (int i = 0; i < vectors; ++i) {
        const Sweep sweep = Sweep::of_loop(col, unroll_ * domain_.lanes, domain_.padded_cols(), i * domain_.lanes);
        Point point(context_, *step, row, col + i * domain_.lanes, known, sweep, &trip);
        Expr value = visit_(point, *step->op);
        if (!step->reduce) continue;
        const Reducer own = reducer(*step->reduce);
        if (may_end_row && domain_.is_padded() && i == vectors - 1)
          value = select(point.is_live(), value, own.identity());
        total[i] = own.combine(total[i], value);
      }
      if (step->reduce) total += unroll_;
    }
    return totals;
  }

  void go_down_columns() const {
    builder_.repeat(domain_.padded_cols(), unroll_ * domain_.lanes, [&](Expr col) {
      const Exprs totals = builder_.repeat(domain_.rows, 1, identities_, [&](Expr row, const Exprs& so_far) {
        return visit(row, col, unroll_, false, {}, so_far);
      });
      for (int i = 0; i < totals.size(); ++i) {
        const View result = context_.buffer(reductions_[i / unroll_]->result());
        builder_.store(result.at(col.like(0), col + i % unroll_ * domain_.lanes), totals[i]);
      }
    });
  }

  void go_along_rows() const {
    const int rest = domain_.vectors() % unroll_, in_loop = (domain_.vectors() - rest) * domain_.lanes;
    builder_.repeat(rows_to_visit(), 1, [&](Expr row) {
      const Point::Known known = read_columns(row);
      Exprs totals = builder_.repeat(in_loop, unroll_ * domain_.lanes, identities_, [&](Expr col, const Exprs& so_far) {
        return visit(row, col, unroll_, rest == 0, known, so_far);
      });
      if (rest > 0) totals = visit(row, row.like(in_loop), rest, true, known, totals);
      auto next = totals.begin();
      for (const Op* reduce : reductions_) {
        Expr total = *next++;
        for (int i = 1; i < unroll_; ++i) total = reducer(*reduce).combine(total, *next++);
        builder_.store(context_.buffer(reduce->result()).at(row, row.like(0)), reducer(*reduce).combine_lanes(total));
      }
    });
  }

  const Context& context_;
  Builder& builder_;
  const std::vector<const Step*> steps_;
  const Visitor visit_;
  const Layout domain_;
  std::vector<const Op*> reductions_;
  std::vector<NestPrefetcher> prefetchers_;
  bool goes_down_ = false;
  int unroll_ = 1;
  Exprs identities_;
};

}  // namespace

void for_each_point(const Context& context, const Step& step, const std::function<void(Point&)>& visit) {
  Nest(context, {&step}, [&](Point& point, const Op&) {
    visit(point);
    return Expr();
  }).emit();
}

void emit_nest(const Context& context, const std::vector<const Step*>& steps) {
  Nest(context, steps, [&](Point& point, const Op& op) {
    if (op.kind == OpKind::Reduce) return point.read_lanes(op.operands[0]);
    const Expr value = context.builder.splat(point.compute(op), point.domain.lanes);
    context.builder.store(context.buffer(op.result()).at(point.row, point.col), value);
    return value;
  }).emit();
}

}  // namespace zellige::cpu
