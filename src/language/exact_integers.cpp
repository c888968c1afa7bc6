// Runs the scalar integers of a trace on intervals.
#include "zellige/exact_integers.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "language/spans.h"
#include "language/tracer.h"
#include "support/check.h"
#include "zellige/front_end.h"

namespace zellige::lang {

using ir::Op;
using ir::Value;
using enum ir::OpKind;

struct ExactIntegers::Notes {
  struct Loop {
    Value steps;
    bool is_unrollable;
  };

  std::optional<int> doubt;
  std::set<Value> exact, from_end, positions;
  std::map<Value, Loop> loops;  // by their counters
  bool has_unrollable_loop = false;
};

namespace {

constexpr int64_t kMostFromSizes = INT32_MAX;
constexpr int kStepsBeforeStrides = 2, kMostStepsFollowed = 64, kMostPasses = 200;
constexpr int64_t kMostOps = 1 << 24;  // deep nests take passes within passes

// The least predictable thing that a value comes from.
enum class Source : uint8_t { Launch, UnrollableLoop, TracedLoop, Data };

struct Bounds {
  Span values;
  Span plain;  // those that would be plain numbers with the loops unrolled
  bool is_exact = false;
  Source source = Source::Data;

  bool operator==(const Bounds&) const = default;
};

// An int64 whose bounds matter only where it limits an exact integer, as the `n` of `while p < n` does.
Bounds inexact(Source source, const Span& values = Span::within(INT64_MAX)) {
  const Span assumed = Span::within(source == Source::Data ? ExactIntegers::kMostFromData : kMostFromSizes);
  return {{std::clamp(values.low, assumed.low, assumed.high), std::clamp(values.high, assumed.low, assumed.high)},
          {},
          false,
          source};
}

Bounds either(const Bounds& a, const Bounds& b) {
  const Source source = std::max(a.source, b.source);
  return a.is_exact && b.is_exact ? Bounds{a.values | b.values, a.plain | b.plain, true, source} : inexact(source);
}

// Unrolling leaves a choice traced, unless it settles the condition.
Bounds chosen_by(Source condition, Bounds x) {
  if (condition != Source::UnrollableLoop) x.plain = {};
  x.source = std::max(x.source, condition);
  return x;
}

struct Doubt {
  Value value;
};

class Search {
 public:
  Search(const ir::Program& program, const ExactIntegers::Notes& notes, std::map<Value, int64_t> limits)
      : notes_(notes),
        program_(program),
        definitions_(ir::definitions(program)),
        limits_(std::move(limits)),
        bounds_(program.types.size(), inexact(Source::Data)) {
    for (const Value parameter : program.body.arguments) at(parameter) = known_at_launch(parameter);
  }

  // Throws Doubt.
  std::vector<Bounds> run(const ir::Block& block) {
    for (const Op& op : block.ops) {
      if (op.blocks.empty()) {
        if (op.results.size() == 1) at(op.result()) = compute(op);
        continue;
      }
      const std::vector<Bounds> results = op.kind == If ? branch(op) : op.kind == For ? loop(op) : run(op.blocks[0]);
      for (size_t i = 0; i < op.results.size(); ++i) at(op.results[i]) = results[i];
    }
    ops_ += std::ssize(block.ops);
    return all(block.yields);
  }

 private:
  Bounds& at(Value value) { return bounds_[value.id]; }
  bool is_integer_scalar(Value value) const { return program_.type(value).is_scalar() && !is_real(value); }
  bool is_real(Value value) const { return is_float(program_.type(value).dtype); }

  std::vector<Bounds> all(std::span<const Value> values) {
    std::vector<Bounds> found;
    for (const Value value : values) found.push_back(at(value));
    return found;
  }

  Bounds known_at_launch(Value value) const {
    const auto limit = limits_.find(value);
    return inexact(Source::Launch, Span::within(limit == limits_.end() ? INT64_MAX : limit->second));
  }

  Bounds compute(const Op& op) {
    const Value result = op.result();
    if (op.kind == Size || limits_.contains(result)) return known_at_launch(result);
    if (op.kind == Constant) {
      const Span point = Span::of(op.attributes.value.as_int());
      return is_real(result) ? inexact(Source::Launch) : Bounds{point, point, true, Source::Launch};
    }
    if (!ir::is_elementwise(op.kind)) return inexact(Source::Data);
    Bounds x{{}, {}, true, Source::Launch};
    for (const Value operand : op.operands) x.source = std::max(x.source, at(operand).source);
    if (!is_integer_scalar(result) || is_real(op.operands.back())) return inexact(x.source);
    const Bounds &a = at(op.operands[op.kind == Select]), &b = at(op.operands.back());
    if (notes_.positions.contains(result) && a.plain.low < 0) throw Doubt{result};

    const bool is_bool = program_.type(result).dtype == DType::Bool;
    const bool counts_bool = op.kind == Cast && program_.type(op.operands[0]).dtype == DType::Bool;
    x.values = is_bool || counts_bool ? Span{0, 1} : span_of(op.kind, a.values, b.values);
    x.is_exact = a.is_exact && b.is_exact && (counts_bool || notes_.exact.contains(result));
    if (!x.is_exact) return inexact(x.source, x.values);
    if (!x.values.fits_int64()) throw Doubt{result};
    if (op.kind == Select) return chosen_by(at(op.operands[0]).source, either(a, b));
    const bool is_plain = is_bool ? x.source == Source::UnrollableLoop : notes_.from_end.contains(result);
    x.plain = is_plain ? x.values : span_of(op.kind, a.plain, b.plain);
    return x;
  }

  using Saved = std::vector<std::pair<Value, Bounds>>;

  void narrow(Value value, const Span& span, Saved& saved) {
    Bounds& x = at(value);
    if ((x.values & span).is_empty()) return;
    saved.emplace_back(value, x);
    x.values = x.values & span;
    x.plain = x.plain & span;
  }

  // Narrows what the condition compares.
  void assume(Value condition, bool holds, Saved& saved) {
    const Op* op = definitions_[condition.id];
    if (op == nullptr || op->operands.empty() || !is_integer_scalar(op->operands.back())) return;
    const Value a = op->operands.front(), b = op->operands.back();
    if (op->kind == Lt || op->kind == Le) {
      const Value less = holds ? a : b, greater = holds ? b : a;
      const int gap = (op->kind == Lt) == holds;
      narrow(less, {-INFINITY, at(greater).values.high - gap}, saved);
      narrow(greater, {at(less).values.low + gap, INFINITY}, saved);
    } else if (op->kind == (holds ? And : Or)) {
      for (const Value part : {a, b})
        if (program_.type(part).dtype == DType::Bool) assume(part, holds, saved);
    } else if (op->kind == If && op->results.size() == 1 && op->blocks[holds].yields[0] == a) {  // `and`, or `or`
      for (const Value part : {a, op->blocks[!holds].yields[0]}) assume(part, holds, saved);
    }
  }

  std::vector<Bounds> side(const Op& op, bool holds) {
    Saved saved;
    assume(op.operands[0], holds, saved);
    std::vector<Bounds> yields = run(op.blocks[!holds]);
    for (; !saved.empty(); saved.pop_back()) at(saved.back().first) = saved.back().second;
    return yields;
  }

  std::vector<Bounds> branch(const Op& op) {
    std::vector<Bounds> results = side(op, true);
    const std::vector<Bounds> others = side(op, false);
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = chosen_by(at(op.operands[0]).source, either(results[i], others[i]));
    return results;
  }

  std::vector<Bounds> step(const ir::Block& body, const std::vector<Bounds>& carried) {
    for (size_t i = 0; i < carried.size(); ++i) at(body.arguments[1 + i]) = carried[i];
    return run(body);
  }

  std::vector<Bounds> loop(const Op& op) {
    const ir::Block& body = op.blocks[0];
    std::vector<Bounds> initial = all(std::span(op.operands).subspan(2));
    const auto note = notes_.loops.find(body.arguments[0]);
    // The language's own loops carry no exact integer, but for the rounds around a loop that may be left.
    if (note == notes_.loops.end()) return step(body, initial);

    const auto [count, is_unrollable] = note->second;
    const Source source = is_unrollable ? Source::UnrollableLoop : std::max(at(count).source, Source::TracedLoop);
    Span steps = at(count).values;
    if (steps.high >= INT64_MAX) steps = {0, inexact(is_unrollable ? source : Source::Data).values.high};  // a `while`
    at(body.arguments[0]) = {{0, std::max(steps.high - 1, 0.0L)}, {}, source != Source::Data, source};
    for (Bounds& x : initial) x = chosen_by(source, x);
    std::vector<Bounds> results;
    try {
      results = settle(body, initial, steps.high, kStepsBeforeStrides);
    } catch (const Doubt&) {
      if (steps.high > kMostStepsFollowed || ops_ > kMostOps) throw;
      results = settle(body, initial, steps.high, kMostStepsFollowed);
    }
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = chosen_by(source, steps.low > 0 ? results[i] : either(initial[i], results[i]));
    return results;
  }

  // What any step may yield. It follows the first steps one by one, and takes the rest to add no more than the last
  // pass did, until that is borne out. What grows faster than that ends in a Doubt.
  std::vector<Bounds> settle(const ir::Block& body, std::vector<Bounds> carried, long double steps, int followed) {
    std::vector<Bounds> base, strides(carried.size(), {Span::of(0), Span::of(0)});
    for (int pass = 0;; ++pass) {
      std::vector<Bounds> after = step(body, carried);
      if (pass <= followed && pass + 1 >= steps) return after;
      if (pass == followed) base = carried;
      bool is_settled = true;
      for (size_t i = 0; i < carried.size(); ++i) {
        Bounds next = either(carried[i], after[i]);
        if (pass >= followed && next.is_exact) {
          for (Span Bounds::*part : {&Bounds::values, &Bounds::plain}) {
            Span &stride = strides[i].*part, &start = base[i].*part;
            if (start.is_empty()) start = next.*part;
            stride = stride | (next.*part).beyond(carried[i].*part);
            next.*part = span_of(Add, start, span_of(Mul, stride, Span::of(steps - 1 - followed)));
          }
        }
        if (next == carried[i]) continue;
        if (next.is_exact && (pass == kMostPasses || ops_ > kMostOps)) throw Doubt{body.arguments[0]};
        carried[i] = next;
        is_settled = false;
      }
      if (is_settled) return after;
    }
  }

  const ExactIntegers::Notes& notes_;
  const ir::Program& program_;
  std::vector<const Op*> definitions_;
  std::map<Value, int64_t> limits_;
  std::vector<Bounds> bounds_;
  int64_t ops_ = 0;
};

[[noreturn]] void refuse_overflow() {
  fail<CompileError>(
      "this integer may pass 64 bits, where Python's would stay exact. For one that wraps, start it from `zl.full((), "
      "1)` or write `i.astype(zl.int64)`; for Python's own, give the loop constant bounds, as in "
      "`range(zl.static(n))`");
}

}  // namespace

ExactIntegers::ExactIntegers(std::optional<int> doubt) : notes_(std::make_shared<Notes>()) { notes_->doubt = doubt; }

Expr ExactIntegers::apply(std::string_view name, const std::vector<Expr>& operands) {
  const std::vector<ir::Type>& values = Tracer::current().program().types;
  const int first = static_cast<int>(values.size());
  const Expr result = lang::apply(name, operands);
  for (int id = first; id < values.size(); ++id) {
    if (id == notes_->doubt) refuse_overflow();
    notes_->exact.insert({id});
  }
  return result;
}

void ExactIntegers::note_loop(const Expr& counter, const Expr& steps, bool is_unrollable) {
  Tracer& tracer = Tracer::current();
  if (tracer.value_of(counter).id == notes_->doubt) refuse_overflow();
  notes_->loops[tracer.value_of(counter)] = {tracer.value_of(steps), is_unrollable};
  notes_->has_unrollable_loop |= is_unrollable;
}

void ExactIntegers::note_from_end(const Expr& x) { notes_->from_end.insert(Tracer::current().value_of(x)); }

void ExactIntegers::note_position(const Expr& x) {
  if (!notes_->has_unrollable_loop) return;
  // An op that nothing uses marks the place, where a condition may say more of the position.
  const Value place = Tracer::current().value_of(~x);
  if (place.id == notes_->doubt)
    fail<CompileError>("a step of a loop may make this position negative; to count from the end, add the length");
  notes_->positions.insert(place);
}

std::optional<int> ExactIntegers::find_doubt(const std::vector<std::pair<Expr, int64_t>>& limits) const {
  if (notes_->exact.empty() && notes_->positions.empty()) return {};
  Tracer& tracer = Tracer::current();
  std::map<Value, int64_t> by_value;
  for (const auto& [x, limit] : limits) by_value[tracer.value_of(x)] = limit;
  try {
    Search(tracer.program(), *notes_, std::move(by_value)).run(tracer.program().body);
  } catch (const Doubt& doubt) {
    return doubt.value.id;
  }
  return {};
}

}  // namespace zellige::lang
