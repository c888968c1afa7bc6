#include <cmath>

#include "ir/evaluate.h"
#include "language/function_reads.h"
#include "language/lists.h"
#include "passes/ranges.h"
#include "zellige/analysis.h"
#include "zellige/cache.h"

namespace zellige::analysis {
namespace {

using namespace lang;
using ir::Op;
using ir::Value;
using passes::Range;
using enum ir::OpKind;

constexpr int64_t kMostEntriesScanned = 1 << 16;
constexpr int64_t kLargestTerm = int64_t{1} << 48;  // sums of such do not overflow
constexpr int kMostParts = 512;
constexpr double kSlack = 1e-5;  // for the approximations of log2 and exp2, which differ between targets

Range hull_of(Range a, Range b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }
Range overlap_of(Range a, Range b) { return {std::max(a.low, b.low), std::min(a.high, b.high)}; }
bool is_modest(Range x) { return x.within(-kLargestTerm, kLargestTerm); }

// The entries in `box`, along the axes from `axis` on.
template <class Entry>
Range scan_entries(const ArrayView& table, std::span<const Range> box, int axis, const Entry* line) {
  if (axis == table.rank) return {*line, *line};
  Range found{INT64_MAX, INT64_MIN};
  for (int64_t index = box[axis].low; index <= box[axis].high; ++index) {
    const Entry* at = line + index * table.strides[axis];
    found = hull_of(found, axis + 1 == table.rank ? Range{*at, *at} : scan_entries(table, box, axis + 1, at));
  }
  return found;
}

// None for a dtype that indices seldom have.
std::optional<Range> scan_entries(const ArrayView& table, std::span<const Range> box) {
  if (table.dtype == DType::I64) return scan_entries(table, box, 0, static_cast<const int64_t*>(table.data));
  if (table.dtype == DType::I32) return scan_entries(table, box, 0, static_cast<const int32_t*>(table.data));
  return {};
}

// minuends * minuend + subtrahends * subtrahend + rest
struct Linear {
  int minuends = 0, subtrahends = 0;
  Range rest;

  bool is_difference() const { return std::abs(minuends) == 1 && minuends == -subtrahends && is_modest(rest); }
  Linear operator-() const {
    return is_modest(rest) ? Linear{-minuends, -subtrahends, {-rest.high, -rest.low}} : Linear{};
  }
  Linear operator+(const Linear& other) const {
    const int first = minuends + other.minuends, second = subtrahends + other.subtrahends;
    if (!is_modest(rest) || !is_modest(other.rest) || std::abs(first) > 1 || std::abs(second) > 1) return {};
    return {first, second, {rest.low + other.rest.low, rest.high + other.rest.high}};
  }
};

// Bounds on a float. None where it may be infinite or NaN.
using RealRange = std::optional<std::array<double, 2>>;

class Prover : FunctionReads {
 public:
  Prover(const Function& function, const Domain& domain)
      : FunctionReads(function), domain_(domain), ranges_(program.types.size()), forms_(program.types.size()) {
    const std::vector<Value>& arguments = program.body.arguments;
    for (int i = 0; i < data.parameters; ++i)
      set(arguments[i], i < domain.parameters.size() ? domain.parameters[i] : Range{0, 1});
    for (size_t i = 0; i < data.captures.size(); ++i)
      if (const auto* number = std::get_if<int64_t>(&data.captures[i]))
        set(arguments[data.parameters + i], {*number, *number});
    forms_[arguments[domain.minuend].id] = {1, 0, {0, 0}};
    forms_[arguments[domain.subtrahend].id] = {0, 1, {0, 0}};
  }

  bool prove() {
    reads_lists_ = true;
    if (bound_all()) return true;
    bool reads_indices = false;
    feeds_index_.resize(program.types.size());
    for (auto op = program.body.ops.rbegin(); op != program.body.ops.rend(); ++op) {
      const bool feeds_index = feeds_index_[op->result().id];
      reads_indices |= feeds_index && op->kind == Gather;
      if (!feeds_index && count_indices(*op) == 0) continue;
      for (const Value operand : op->operands) feeds_index_[operand.id] = true;
    }
    return reads_indices && bound_all();
  }

  bool prove_with_floats() {
    reals_.resize(program.types.size());
    for (size_t i = 0; i < data.captures.size(); ++i) {
      const Value capture = program.body.arguments[data.parameters + i];
      if (const auto* number = std::get_if<double>(&data.captures[i])) set_real(capture, *number, *number);
    }
    return bound_all();
  }

  Range difference_where_true() {
    bound_all();
    std::vector<Range> bands(program.types.size());
    for (const Op& op : program.body.ops)
      if (program.type(op.result()).dtype == DType::Bool) bands[op.result().id] = band_of(op, bands);
    return overlap_of(domain_.difference, bands[program.body.yields[0].id]);
  }

 private:
  void set(Value value, Range range) {
    ranges_[value.id] = range;
    forms_[value.id] = {0, 0, range};
  }

  // Returns whether all reads are inside.
  bool bound_all() {
    bool all_inside = true;
    for (const Op& op : program.body.ops) {
      for (int axis = 0; axis < count_indices(op); ++axis) {
        const int64_t size = table_of(op).shape[axis];
        all_inside &= ranges_[index_of(op, axis).id].within(-size, size - 1);
      }
      if (op.kind == Listed) all_inside = all_inside && has_sound_lists(op);
      set(op.result(), op.kind == Gather && all_inside ? entries_of(op) : range_of(op));
      relate(op);
      if (!reals_.empty()) bound_floats(op);
    }
    return all_inside;
  }

  Range range_of(const Op& op) const {
    if (op.kind == Size) return {table_of(op).shape[op.attributes.axis], table_of(op).shape[op.attributes.axis]};
    if (op.kind == Select && ranges_[op.operands[0].id].is_point())
      return ranges_[op.operands[2 - ranges_[op.operands[0].id].low].id];
    return passes::range_of_result(program, op, 0, ranges_);
  }

  // A result that may have wrapped, or that comes from a float, has its dtype's whole range.
  void relate(const Op& op) {
    if (op.kind != Add && op.kind != Sub && op.kind != Neg && op.kind != Cast) return;
    const DType dtype = program.type(op.result()).dtype;
    Range& range = ranges_[op.result().id];
    if (!is_integer(dtype) || range.high == ir::highest(dtype)) return;
    const Linear &a = forms_[op.operands.front().id], &b = forms_[op.operands.back().id];
    const Linear form = op.kind == Add ? a + b : op.kind == Sub ? a + -b : op.kind == Neg ? -a : a;
    if (form.minuends == 0 && form.subtrahends == 0) return;
    forms_[op.result().id] = form;
    if (!form.is_difference()) return;
    const Linear difference{0, 0, domain_.difference};
    range = overlap_of(range, ((form.minuends == 1 ? difference : -difference) + Linear{0, 0, form.rest}).rest);
  }

  void set_real(Value value, double low, double high) {
    if (std::isfinite(low) && std::isfinite(high)) reals_[value.id] = {low, high};
  }

  void bound_floats(const Op& op) {
    const auto holds_floats = [&](Value value) { return is_float(program.type(value).dtype); };
    const Value result = op.result();
    if (op.kind == Constant && holds_floats(result)) {
      set_real(result, op.attributes.value.as_float(), op.attributes.value.as_float());
    } else if (op.kind == Select && ranges_[op.operands[0].id].is_point()) {
      reals_[result.id] = reals_[op.operands[2 - ranges_[op.operands[0].id].low].id];
    } else if (is_monotone(op) && (holds_floats(result) || holds_floats(op.operands[0]))) {
      bound_at_corners(op);
    }
  }

  // In each operand, within their bounds.
  bool is_monotone(const Op& op) const {
    if (op.kind == Cast) return program.type(op.result()).dtype != DType::Bool;
    if (op.kind == Div || op.kind == Abs) {
      const RealRange& last = reals_[op.operands.back().id];
      return last && ((*last)[0] > 0 || (*last)[1] < 0);
    }
    constexpr ir::OpKind kAlways[] = {Neg, Floor, Sqrt, Exp2, Log2, Add, Sub, Mul, Min, Max, Lt, Le};
    return std::ranges::count(kAlways, op.kind) > 0;
  }

  void bound_at_corners(const Op& op) {
    const DType from = program.type(op.operands[0]).dtype, to = program.type(op.result()).dtype;
    if (is_float(from) && std::ranges::any_of(op.operands, [&](Value x) { return !reals_[x.id]; })) return;
    const auto end_of = [&](Value x, int end) {
      return is_float(from) ? ir::Scalar::from_float((*reals_[x.id])[end])
                            : ir::Scalar::from_int(end == 0 ? ranges_[x.id].low : ranges_[x.id].high);
    };
    Range whole{INT64_MAX, INT64_MIN};
    double low = INFINITY, high = -low;
    for (int corner = 0; corner < 4; ++corner) {
      const std::array operands{end_of(op.operands.front(), corner % 2), end_of(op.operands.back(), corner / 2)};
      const ir::Scalar value = ir::evaluate(op.kind, from, to, std::span(operands).first(op.operands.size()));
      if (is_float(to) && std::isnan(value.as_float())) return;
      whole = hull_of(whole, {value.as_int(), value.as_int()});
      low = std::min(low, value.as_float());
      high = std::max(high, value.as_float());
    }
    if (!is_float(to)) return set(op.result(), whole);
    const double slack = op.kind == Exp2 || op.kind == Log2 ? kSlack : 0;
    set_real(op.result(), low - slack * (1 + std::abs(low)), high + slack * (1 + std::abs(high)));
  }

  Range band_of(const Op& op, const std::vector<Range>& bands) const {
    if (op.kind == And) return overlap_of(bands[op.operands[0].id], bands[op.operands[1].id]);
    if (op.kind == Or) return hull_of(bands[op.operands[0].id], bands[op.operands[1].id]);
    const Op* test = op.kind == Not ? definitions[op.operands[0].id] : &op;
    if (test == nullptr || (test->kind != Lt && test->kind != Le)) return {};
    // It says that lesser + gap <= greater.
    const bool is_negated = test != &op;
    const Value lesser = test->operands[is_negated], greater = test->operands[!is_negated];
    const int64_t gap = (test->kind == Lt) != is_negated;
    const auto bound = [&](const Linear& x) -> Range {
      const Linear excess = x + -forms_[greater.id] + Linear{0, 0, {gap, gap}};
      if (!excess.is_difference()) return {};
      return excess.minuends == 1 ? Range{INT64_MIN, -excess.rest.low} : Range{excess.rest.low, INT64_MAX};
    };
    const Op* source = definitions[lesser.id];
    if (source == nullptr || source->kind != Abs || ranges_[lesser.id].low < 0) return bound(forms_[lesser.id]);
    const Linear& inner = forms_[source->operands[0].id];
    return overlap_of(bound(inner), bound(-inner));
  }

  Range entries_of(const Op& gather) const {
    const ArrayView& table = table_of(gather);
    const Range any = passes::range_of_type(program.type(gather.result()));
    if (feeds_index_.empty() || !feeds_index_[gather.result().id] || !table.device.is_cpu()) return any;
    std::vector<Range> box;
    int64_t entries = 1;
    for (int axis = 0; axis < table.rank; ++axis) {
      box.push_back(overlap_of(ranges_[gather.operands[1 + axis].id], {0, table.shape[axis] - 1}));
      entries *= box.back().high - box.back().low + 1;
      if (entries <= 0 || entries > kMostEntriesScanned) return any;
    }
    return scan_entries(table, box).value_or(any);
  }

  // Whether all the lists that it may read name only blocks that exist.
  bool has_sound_lists(const Op& op) const {
    const ArrayView& table = table_of(op);
    const Range size = ranges_[op.operands.end()[-2].id], length = ranges_[op.operands.back().id];
    if (!reads_lists_ || !table.device.is_cpu() || size.low < 1 || length.low < 1) return false;
    std::vector<Range> box;
    for (int axis = 0; axis < table.rank; ++axis) {
      const Range all{0, table.shape[axis] - 1};
      box.push_back(axis + 1 < table.rank ? overlap_of(ranges_[op.operands[1 + axis].id], all) : all);
    }
    const std::optional<Range> entries = scan_entries(table, box);
    return entries && entries->within(kUnusedEntry, (length.low - 1) / size.high);
  }

  const Domain& domain_;
  std::vector<Range> ranges_;
  std::vector<Linear> forms_;
  std::vector<RealRange> reals_;   // empty unless floats are bounded
  std::vector<bool> feeds_index_;  // empty in the first attempt, which reads no entries
  bool reads_lists_ = false;
};

bool prove_parts(const Function& function, const Domain& domain, int& parts_left) {
  if (Prover(function, domain).prove_with_floats()) return true;
  if (domain.difference.is_point() || --parts_left == 0) return false;
  Domain lower = domain, upper = domain;
  lower.difference.high = domain.difference.low + (domain.difference.high - domain.difference.low) / 2;
  upper.difference.low = lower.difference.high + 1;
  return prove_parts(function, lower, parts_left) && prove_parts(function, upper, parts_left);
}

}  // namespace

bool stays_inside_by_parts(const Function& function, const Domain& domain) {
  std::string key = function.text();
  const auto add = [&](const auto& value) { key.append(reinterpret_cast<const char*>(&value), sizeof value); };
  add(std::array{domain.minuend, domain.subtrahend});
  add(domain.difference);
  for (const Range& range : domain.parameters) add(range);
  for (const Argument& capture : function.captures()) {
    if (const auto* table = std::get_if<ArrayView>(&capture)) add(table->shape);
    if (const auto* integer = std::get_if<int64_t>(&capture)) add(*integer);
    if (const auto* real = std::get_if<double>(&capture)) add(*real);
  }
  static auto& answers = *new LruCache<const bool>(kKernelsKept);
  return *answers.get(key, [&] {
    int parts_left = kMostParts;
    return domain.difference.low > domain.difference.high || prove_parts(function, domain, parts_left);
  });
}

bool stays_inside(const Function& function, const Domain& domain) {
  return domain.difference.low > domain.difference.high || Prover(function, domain).prove();
}

Range difference_where_true(const Function& function, const Domain& domain) {
  return Prover(function, domain).difference_where_true();
}

}  // namespace zellige::analysis
