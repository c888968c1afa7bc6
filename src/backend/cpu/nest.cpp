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
constexpr int kCheapBody = 4;  // instructions; more are not worth spending on vectors past a short row's end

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

// Of a sum that stands for a dot, and so need not round its products.
const Op* product_in(const Step& step) {
  const bool is_dot = step.op->kind == OpKind::Reduce && step.op->attributes.text == kFromDot && !step.fused.empty();
  return is_dot && step.fused.back()->kind == OpKind::Mul ? step.fused.back() : nullptr;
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
    for (const int side : {0, 1}) {
      edges_[side] = context.demands.of_op(*steps[0]->op, side);
      for (const Step* step : steps) edges_[side] = furthest(edges_[side], context.demands.of_op(*step->op, side));
    }
    rows_ = context.reach(edges_[0], domain_.rows);
    cols_ = context.reach(edges_[1], domain_.cols);
    goes_down_ = !reductions_.empty() && reductions_[0]->attributes.axis == 0;
    unroll_ = vectors_per_trip();
    for (const Op* reduce : reductions_) {
      identities_.insert(identities_.end(), unroll_, reducer(*reduce).identity());
      const Edges& stop = context.demands.depths[reduce->result().id];
      stops_.push_back(stop.empty() ? Expr() : context.count(stop, goes_down_ ? domain_.rows : domain_.cols));
    }
  }

  void emit() const { goes_down_ ? go_down_columns() : go_along_rows(); }

 private:
  // Some neighbouring vectors of each row.
  struct Strip {
    Expr col;
    int vectors;
    bool may_be_last;
  };

  Reducer reducer(const Op& reduce) const { return {context_, reduce, domain_.lanes}; }

  bool is_short() const { return !edges_[1].empty(); }  // at times, along the lanes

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
    if (is_short() && has_dot(context_.program)) count = std::min(count, instructions > kCheapBody ? 1 : 2);
    const int period = period_of_shuffles();
    count = std::max(count / period, 1) * period;
    if (!reductions_.empty() && !goes_down_ && domain_.vectors() > 16 && !is_short()) return count;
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

  // What a reduction takes in at a point: nothing from past its stop, where the loops go further, or past the row's
  // end.
  Expr term_of(int number, const Point& point, Expr value, bool may_end_row) const {
    const Op& reduce = *reductions_[number];
    const Expr identity = reducer(reduce).identity();
    if (context_.demands.depths[reduce.result().id] == edges_[reduce.attributes.axis])
      return may_end_row && !goes_down_ ? select(point.is_live(), value, identity) : value;
    if (goes_down_) return select(point.row < stops_[number], value, identity);
    const Expr left = builder_.resize(stops_[number] - point.col, DType::I32);
    return select(builder_.lane_numbers(DType::I32, domain_.lanes) < left, value, identity);
  }

  // The loops take at least one step.
  Expr total_of(int number, Expr total) const {
    if (!stops_[number]) return total;
    const Expr identity = reducer(*reductions_[number]).identity();
    return select(stops_[number] > 0, total, total.lanes() == 1 ? builder_.lane(identity, 0) : identity);
  }

  // Each reduction has `unroll_` totals.
  Exprs visit(Expr row, const Strip& strip, const Point::Known& known, Exprs totals) const {
    for (const NestPrefetcher& prefetcher : prefetchers_)
      prefetcher.emit(row, strip.col, strip.vectors * domain_.lanes);
    int number = 0;
    for (const Step* step : steps_) {
      Trip trip;
      for (int i = 0; i < strip.vectors; ++i) {
        const Sweep sweep =
            Sweep::of_loop(strip.col, unroll_ * domain_.lanes, domain_.padded_cols(), i * domain_.lanes);
        Point point(context_, *step, row, strip.col + i * domain_.lanes, known, sweep, &trip);
        point.cols = cols_;
        const Expr value = visit_(point, *step->op);
        if (!step->reduce) continue;
        Expr& total = totals[number * unroll_ + i];
        const bool may_end_row = is_short() || (strip.may_be_last && i == strip.vectors - 1);
        const Expr term = term_of(number, point, value, may_end_row);
        const Op* product = term.ref == value.ref ? product_in(*step) : nullptr;
        total = product
                    ? builder_.multiply_add(point.read(product->operands[0]), point.read(product->operands[1]), total)
                    : reducer(*step->reduce).combine(total, term);
      }
      if (step->reduce) ++number;
    }
    return totals;
  }

  Exprs for_each_strip(const Exprs& initial, const std::function<Exprs(const Strip&, const Exprs&)>& body) const {
    const int lanes = domain_.lanes, width = unroll_ * lanes, rest = domain_.vectors() % unroll_;
    const int in_loop = (domain_.vectors() - rest) * lanes;
    const Expr end = rest == 0 ? rounded_up(cols_, width) : cols_.like(in_loop);
    const Exprs so_far = builder_.repeat(end, width, initial, [&](Expr col, const Exprs& carried) {
      return body({col, unroll_, rest == 0}, carried);
    });
    return rest == 0 ? so_far : body({end, rest, true}, so_far);
  }

  void go_down_columns() const {
    for_each_strip({}, [&](const Strip& strip, const Exprs&) {
      const Exprs totals = builder_.repeat(
          rows_, 1, identities_, [&](Expr row, const Exprs& so_far) { return visit(row, strip, {}, so_far); });
      for (int number = 0; number < reductions_.size(); ++number) {
        const View result = context_.buffer(reductions_[number]->result());
        for (int i = 0; i < strip.vectors; ++i) {
          builder_.store(result.at(strip.col.like(0), strip.col + i * domain_.lanes),
                         total_of(number, totals[number * unroll_ + i]));
        }
      }
      return Exprs();
    });
  }

  void go_along_rows() const {
    builder_.repeat(rows_, 1, [&](Expr row) {
      const Point::Known known = read_columns(row);
      const Exprs totals = for_each_strip(
          identities_, [&](const Strip& strip, const Exprs& so_far) { return visit(row, strip, known, so_far); });
      for (int number = 0; number < reductions_.size(); ++number) {
        const Reducer own = reducer(*reductions_[number]);
        Expr total = totals[number * unroll_];
        for (int i = 1; i < unroll_; ++i) total = own.combine(total, totals[number * unroll_ + i]);
        builder_.store(context_.buffer(reductions_[number]->result()).at(row, row.like(0)),
                       total_of(number, own.combine_lanes(total)));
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
  std::array<Edges, 2> edges_;
  Expr rows_, cols_;  // as many as matter
  Exprs identities_;
  Exprs stops_;  // of the reductions that have one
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
