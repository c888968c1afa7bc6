// Interval arithmetic at run time. For `(j <= i) & (i - j < 256)` with i in [512, 575] and j in [320, 447]:
//
//   j <= i        447 <= 512 always       [1, 1]
//   i - j         [512 - 447, 575 - 320]  [65, 255]
//   ... < 256     255 < 256 always        [1, 1]
//
// so the function is true throughout. What does not depend on a varying parameter is simply computed. An op that might
// wrap, or that we have no rule for, may give anything: loose bounds cost time, and never a wrong answer.
//
// A list of blocks, or an index of a table's values, also tells where the next match is. To say that in terms of the
// wide parameters, a value has a *pace* if it never falls as they rise, and rises by at most 1 in that many of their
// steps. `j + 5` has a pace of 1, and `j // 64` one of 64. A pace of 0 says nothing.
#include <algorithm>
#include <map>

#include "language/inliner.h"
#include "language/intervals/reads.h"
#include "language/intervals/value_index.h"
#include "support/check.h"

namespace zellige::lang {
namespace intervals {

struct Summaries {
  std::map<Summary, Extremes> extremes;
  std::map<Summary, ValueIndex> indexes;
};

namespace {

using ir::Op;
using ir::Value;
using enum ir::OpKind;

constexpr size_t kRoomForBounds = ir::kMaxValues - 5000, kRoomForEachOp = 2;
constexpr int kMostValuesSought = 256;
// Paces hold for this many steps, in which a value of this many bits cannot wrap.
constexpr int kPaceBits = 30;
constexpr int64_t kFurthest = int64_t{1} << kPaceBits;

// How many steps a value with this pace takes at least, before it can pass from `high` to `next`.
Expr steps_between(const Expr& high, const Expr& next, const Expr& pace) {
  return minimum(clamp(next - high - 1, 0, kFurthest) * pace, kFurthest);
}

// One call of a RangeFunction.
class Bounder {
 public:
  Bounder(const Reads& reads, const Summaries& summaries, Inliner exact, const std::vector<Interval>& arguments)
      : reads_(reads),
        program_(reads.program),
        summaries_(summaries),
        exact_(std::move(exact)),
        facts_(program_.types.size()) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      const Value parameter = program_.body.arguments[i];
      if (is_float(dtype_of(parameter))) continue;
      facts_[parameter.id].bounds = {wide(arguments[i].low), wide(arguments[i].high)};
      if (reads.is_wide(parameter) && reads.can_look_ahead()) set_pace(parameter, 1);
    }
  }

  RangeFunction::Outlook run() {
    const Value result = program_.body.yields[0];
    // Bounds take many values for each op. A huge function goes without, and leaves room for inlining it in the kernel.
    const size_t needed = kRoomForEachOp * program_.body.ops.size();
    for (const Op& op : program_.body.ops) {
      if (Tracer::current().program().types.size() + needed > kRoomForBounds) return {anything(dtype_of(result)), 0};
      if (!reads_.varies(op.result())) {
        exact_.run(op);
        continue;
      }
      facts_[op.result().id].bounds = bound(op);
      note_pace(op);
      look_through(op);
    }
    return {of(result), facts_[result.id].stays_false.value_or(0)};
  }

 private:
  struct Facts {
    std::optional<Interval> bounds;  // none if it may be anything
    std::optional<Expr> pace;
    std::optional<Expr> stays_false;  // counts only if its bounds are false
  };

  DType dtype_of(Value value) const { return program_.type(value).dtype; }
  bool is_bounded(Value value) const { return !reads_.varies(value) || facts_[value.id].bounds; }
  Expr pace_of(Value value) const { return facts_[value.id].pace.value_or(0); }

  Interval of(Value value) const {
    if (!reads_.varies(value)) return point(exact_.expr(value));
    return facts_[value.id].bounds ? *facts_[value.id].bounds : anything(dtype_of(value));
  }

  std::vector<Interval> indices_of(const Op& read) const {
    std::vector<Interval> indices;
    for (const Value index : Reads::indices_of(read)) indices.push_back(of(index));
    return indices;
  }

  std::optional<Interval> bound(const Op& op) {
    if (op.kind == Gather) return bound_entries(op);
    if (op.kind == Listed) return bound_listed(op);
    const DType dtype = dtype_of(op.result());
    if (op.kind == Select) {
      const Interval condition = of(op.operands[0]), a = of(op.operands[1]), b = of(op.operands[2]);
      return choose(is_point(condition), choose(condition.low == 1, a, b), hull(a, b));
    }
    const Value first = op.operands.front(), last = op.operands.back();
    const bool has_floats = is_float(dtype) || is_float(dtype_of(last));
    if (has_floats && !(is_bounded(first) && is_bounded(last))) return {};
    const auto apply = [&](ir::OpKind kind, const Interval& a, const Interval& b) {
      return has_floats ? bound_floats(kind, dtype, a, b) : bound_integers(kind, dtype, a, b);
    };
    if (op.kind == Mul && first == last && dtype != DType::Bool) {  // a square, as in a distance, is not negative
      const Interval size = *apply(Abs, of(first), of(first));
      return apply(Mul, size, size);
    }
    const std::optional<Interval> result = apply(op.kind, of(first), of(last));
    const std::optional<Reads::Match> match = reads_.match_of(op);
    if (!match) return result;
    const Expr may_match = bound_match(op, *match);
    return op.kind == Eq ? Interval{result->low, result->high & may_match}
                         : Interval{result->low | (1 - may_match), result->high};
  }

  std::optional<Interval> bound_entries(const Op& gather) const {
    const std::optional<Summary> summary = reads_.extremes_for(gather);
    const std::vector<Interval> indices = indices_of(gather);
    if (!reads_.may_read_few_entries(gather))
      return summary ? std::optional(summaries_.extremes.at(*summary).over(indices, true)) : std::nullopt;
    const Scanned box = scan_box(exact_.ref(gather.operands[0]), indices, reads_.varying_indices(gather));
    return choose(
        box.is_done, box.bounds,
        summary ? summaries_.extremes.at(*summary).over(indices, ~box.is_done) : anything(dtype_of(gather.result())));
  }

  // 0 if the index shows that no entry of the one read equals one of the other.
  Expr bound_match(const Op& op, const Reads::Match& match) {
    const Ref& table = exact_.ref(match.sought->operands[0]);
    const std::vector<Interval> sought = indices_of(*match.sought), among = indices_of(*match.among);
    const Lines lines{table, match.sought_axis, table.rank()};
    const Interval& run = sought[lines.axis];
    const auto each_run = [&](const std::function<void(const Expr&)>& look_up) {
      std::vector<Expr> place = low_ends(sought);
      Var before(constant(0, DType::I64));
      loop(run.low, run.high + 1, [&](const Expr& position) {
        place[lines.axis] = position;
        const Expr entry = wide(table.at(place));
        when((position == run.low) | (entry != before), [&] { look_up(entry); });
        before = entry;
      });
    };
    const Expr are_few = lines.are_inside(sought) & (run.high - run.low < kMostValuesSought);
    const Expr first = summaries_.indexes.at(match.index).first_occurrence(among, each_run, are_few);
    const Expr last = among[match.index.axis].high;
    if (op.kind == Eq) {
      const Expr steps = steps_between(last, first, pace_of(match.among->operands[1 + match.index.axis]));
      facts_[op.result().id].stays_false = where(first > last, steps, 0);
    }
    return wide(first <= last);
  }

  std::optional<Interval> bound_listed(const Op& op) {
    const auto [position, size, length] = std::array{op.operands.end()[-3], op.operands.end()[-2], op.operands.back()};
    if (reads_.varies(size) || reads_.varies(length)) return {};
    const std::vector<Interval> indices = indices_of(op);
    const ListQuery query({}, of(position).low, exact_.expr(size), exact_.expr(length));
    const Expr first_block = wide(query.block_of(query.position)), last_block = wide(query.block_of(of(position).high));
    std::optional<Expr>& stays_false = facts_[op.result().id].stays_false;

    Expr may_be_listed = true;
    if (const std::optional<Summary> index = reads_.index_for(op)) {
      const auto each_block = [&](const std::function<void(const Expr&)>& look_up) {
        loop(first_block, last_block + 1, look_up);
      };
      const Expr are_few = (first_block >= 0) & (last_block - first_block < kMostValuesSought);
      const Expr first = summaries_.indexes.at(*index).first_occurrence(indices, each_block, are_few);
      const Expr last = indices[index->axis].high;
      may_be_listed = first <= last;
      stays_false = where(may_be_listed, 0, steps_between(last, first, pace_of(op.operands[1 + index->axis])));
    }
    const ListBounds found = scan_lists(exact_.ref(op.operands[0]), query, indices, reads_.varying_indices(op),
                                        of(position).high, may_be_listed);
    if (std::ranges::none_of(Reads::indices_of(op), [&](Value index) { return reads_.is_wide(index); }))
      stays_false = steps_between(last_block, found.next_block, minimum(pace_of(position) * query.size, kFurthest));
    return Interval{found.bounds.low, where(may_be_listed, found.bounds.high, 0)};
  }

  void set_pace(Value value, const Expr& pace) {
    facts_[value.id].pace = where(has_bits(of(value), kPaceBits), clamp(wide(pace), 0, kFurthest), 0);
  }

  void note_pace(const Op& op) {
    const DType dtype = dtype_of(op.result());
    if (dtype != DType::I32 && dtype != DType::I64) return;
    const Value first = op.operands.front(), last = op.operands.back();
    const bool first_rises = facts_[first.id].pace && (op.kind == Cast || !reads_.varies(last));
    if (first_rises && (op.kind == Cast || op.kind == Add || op.kind == Sub)) set_pace(op.result(), pace_of(first));
    if (first_rises && op.kind == FloorDiv) set_pace(op.result(), pace_of(first) * clamp(of(last).low, 0, kFurthest));
    if (!facts_[last.id].pace) return;
    if (op.kind == Add && !reads_.varies(first)) set_pace(op.result(), pace_of(last));
    // As in `where(x < 0, x + size, x)`, once x has risen past the test.
    const Op* test = op.kind == Select ? reads_.definitions[first.id] : nullptr;
    if (test != nullptr && test->kind == Lt && test->operands[0] == last && !reads_.varies(test->operands[1]))
      set_pace(op.result(), where(of(first).high == 0, pace_of(last), 0));
  }

  // Passes on what the operands of `&` and `|` know of the next match.
  void look_through(const Op& op) {
    if ((op.kind != And && op.kind != Or) || dtype_of(op.result()) != DType::Bool || !reads_.is_wide(op.result()))
      return;
    const Value a = op.operands[0], b = op.operands[1];
    if (!facts_[a.id].stays_false && !facts_[b.id].stays_false) return;
    const auto steps = [&](Value x) {
      return where(of(x).high == 0, reads_.is_wide(x) ? facts_[x.id].stays_false.value_or(0) : Expr(kFurthest), 0);
    };
    facts_[op.result().id].stays_false = op.kind == And ? maximum(steps(a), steps(b)) : minimum(steps(a), steps(b));
  }

  const Reads& reads_;
  const ir::Program& program_;
  const Summaries& summaries_;
  Inliner exact_;
  std::vector<Facts> facts_;
};

}  // namespace
}  // namespace intervals

struct RangeFunction::Data {
  Data(const Captures& given, const std::vector<int>& varying, const std::vector<int>& wide)
      : function(given), reads(function.function_, varying, wide) {
    using intervals::Summary;
    for (const Summary& summary : reads.summaries()) {
      const Ref& table = std::get<Ref>(function.captures_[summary.place]);
      if (summary.kind == Summary::Kind::Extremes) {
        summaries.extremes.emplace(summary, wide.empty() ? intervals::Extremes::computed(table, summary.axis)
                                                         : intervals::Extremes::declared(table, summary.axis));
      } else {
        const int rank = table.rank() - (summary.kind == Summary::Kind::Lists);
        summaries.indexes.emplace(summary, intervals::Lines{table, summary.axis, rank});
      }
    }
  }

  Captures function;
  intervals::Reads reads;
  intervals::Summaries summaries;
};

RangeFunction::RangeFunction(const Captures& function, const std::vector<int>& varying)
    : RangeFunction(function, varying, {}) {}

RangeFunction::RangeFunction(const Captures& function, const std::vector<int>& varying, const std::vector<int>& wide)
    : data_(std::make_shared<Data>(function, varying, wide)) {}

std::vector<Array> RangeFunction::summarise(const Function& function, const std::vector<int>& varying,
                                            const std::vector<int>& wide, Device device, const Stream& stream) {
  using intervals::Summary;
  std::vector<Array> arrays;
  if (wide.empty()) return arrays;
  for (const Summary& summary : intervals::Reads(function, varying, wide).summaries()) {
    const auto& table = std::get<ArrayView>(function.captures()[summary.place]);
    if (summary.kind == Summary::Kind::Extremes) {
      arrays.push_back(intervals::Extremes::compute(table, summary.axis, device, stream));
      continue;
    }
    const bool has_lists = summary.kind == Summary::Kind::Lists;
    for (const Array& array : intervals::ValueIndex::compute(table, summary.axis, has_lists, device, stream))
      arrays.push_back(array);
  }
  return arrays;
}

RangeFunction::Outlook RangeFunction::look_ahead(const std::vector<Interval>& arguments) const {
  Inliner exact(data_->function.function_, data_->function.captures_, intervals::low_ends(arguments));
  return intervals::Bounder(data_->reads, data_->summaries, std::move(exact), arguments).run();
}

}  // namespace zellige::lang
