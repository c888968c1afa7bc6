#include <algorithm>
#include <cmath>

#include "ir/evaluate.h"
#include "language/function_reads.h"
#include "language/inliner.h"
#include "language/lists.h"
#include "support/check.h"
#include "zellige/analysis.h"
#include "zellige/cache.h"

namespace zellige::analysis {
namespace {

using namespace lang;
using ir::Op;
using ir::Value;
using enum ir::OpKind;

// A bool, or none for one that is plainly false.
using Maybe = std::optional<Expr>;

Maybe either(const Maybe& a, const Maybe& b) { return a && b ? *a | *b : a ? a : b; }
Maybe both(const Maybe& a, const Maybe& b) { return a && b ? Maybe(*a & *b) : std::nullopt; }
Maybe unless(const Maybe& a, const Maybe& b) { return a && b ? *a & ~*b : a; }

// Inlines a function, and beside each value whether it depends on a stray read.
class Tainter : FunctionReads {
 public:
  Tainter(const Function& function, Inliner& values)
      : FunctionReads(function), values_(values), taints_(program.types.size()), hides_(program.types.size()) {}

  // With `only`, all other reads count as sound.
  Expr run(const Op* only) {
    for (const Value capture : std::span(program.body.arguments).subspan(data.parameters))
      if (!program.type(capture).is_array()) hides_[capture.id] = is_minus_infinity(capture);
    for (const Op& op : program.body.ops) {
      values_.run(op);
      hides_[op.result().id] = hiding_of(op);
      taints_[op.result().id] = taint_of(op);
      if ((op.kind == Gather || op.kind == Listed) && (only == nullptr || only == &op))
        taints_[op.result().id] = either(taints_[op.result().id], is_outside(op));
    }
    return taints_[program.body.yields[0].id].value_or(false);
  }

 private:
  Maybe is_outside(const Op& gather) const {
    Maybe outside;
    for (int axis = 0; axis < count_indices(gather); ++axis) {
      const Expr index = values_.expr(index_of(gather, axis)), size = values_.ref(gather.operands[0]).size(axis);
      outside = either(outside, (index < -size) | (index >= size));
    }
    if (gather.kind != Listed) return outside;
    ListQuery query(values_.operands_of(gather));
    query.position = query.size * Tracer::current().integer(kStrayEntry);
    return either(outside, is_listed(values_.ref(gather.operands[0]), query));
  }

  Maybe taint_of(const Op& op) const {
    const auto taint = [&](int operand) { return taints_[op.operands[operand].id]; };
    Maybe any;
    for (const Value operand : op.operands) any = either(any, taints_[operand.id]);
    if (!any) return any;
    if (op.kind == Select) return either(taint(0), choose(op, taints_));
    for (int side = 0; side < 2 && op.operands.size() == 2; ++side)
      if (taint(1 - side)) any = unless(any, unless(decides(op, op.operands[side]), taint(side)));
    return any;
  }

  // Whether this operand gives the result whatever the other is.
  Maybe decides(const Op& op, Value operand) const {
    if (op.kind == Add) return hides_[operand.id];
    if (op.kind == Or && program.type(operand).dtype == DType::Bool) return values_.expr(operand);
    if (op.kind != And && op.kind != Mul) return {};
    while (program.type(operand).dtype != DType::Bool) {
      const Op* source = definitions[operand.id];
      if (source == nullptr || source->kind != Cast) return {};
      operand = source->operands[0];
    }
    return ~values_.expr(operand);
  }

  // Whether the value is -inf, as far as can be told without the parameters' floats.
  Maybe hiding_of(const Op& op) const {
    if (op.kind == Constant || op.kind == Gather) return is_minus_infinity(op.result());
    if (op.kind == Select) return choose(op, hides_);
    if (op.kind == Add) return either(hides_[op.operands[0].id], hides_[op.operands[1].id]);
    return op.kind == Cast && is_float(program.type(op.result()).dtype) ? hides_[op.operands[0].id] : std::nullopt;
  }

  Maybe is_minus_infinity(Value value) const {
    const Expr& x = values_.expr(value);
    return is_float(x.dtype()) ? Maybe(x == single(-INFINITY)) : std::nullopt;
  }

  Maybe choose(const Op& select, const std::vector<Maybe>& facts) const {
    const Expr& condition = values_.expr(select.operands[0]);
    return either(both(facts[select.operands[1].id], condition), unless(facts[select.operands[2].id], condition));
  }

  Inliner& values_;
  std::vector<Maybe> taints_, hides_;
};

// `make(result, depends on a stray read)`. It declares the function's captures, but holds no values for them.
Function trace_beside(const Function& function, const Op* only, Expr (*make)(const Expr&, const Expr&)) {
  const Tracer::FunctionData& data = Tracer::data_of(function);
  Tracer tracer("function", Tracer::Mode::Function);
  std::vector<Expr> arguments;
  std::vector<Captured> captures;
  for (const Value argument : data.program.body.arguments) {
    const ir::Type& type = data.program.type(argument);
    if (arguments.size() < data.parameters) {
      arguments.push_back(tracer.add_scalar(type.dtype));
    } else {
      captures.push_back(type.is_array() ? Captured(tracer.add_array(type)) : Captured(tracer.add_scalar(type.dtype)));
    }
  }
  Inliner values(function, captures, arguments);
  const Expr taint = Tainter(function, values).run(only);
  return tracer.finish_function(make(values.expr(data.program.body.yields[0]), taint), data.parameters);
}

Expr just_the_taint(const Expr&, const Expr& taint) { return taint; }

// A sum, so that the slope reaches the function's arguments and tables and makes their gradients NaN too.
Expr result_or_nan(const Expr& result, const Expr& taint) { return result + where(taint, single(NAN), single(0)); }

template <Expr (*Make)(const Expr&, const Expr&)>
Function kept_beside(const Function& function) {
  static auto& kept = *new LruCache<const Function>(kKernelsKept);
  return Tracer::with_captures_of(function,
                                  *kept.get(function.text(), [&] { return trace_beside(function, nullptr, Make); }));
}

class PointEvaluator : public FunctionReads {
 public:
  using Known = std::optional<ir::Scalar>;

  PointEvaluator(const Function& function, Point point) : FunctionReads(function), values_(program.types.size()) {
    const std::vector<Value>& arguments = program.body.arguments;
    for (size_t i = 0; i < point.size(); ++i) {
      if (!point[i]) continue;
      const auto* real = std::get_if<double>(&*point[i]);
      values_[arguments[i].id] =
          real != nullptr ? ir::Scalar::from_float(*real) : ir::Scalar::from_int(std::get<int64_t>(*point[i]));
    }
    for (size_t i = 0; i < data.captures.size(); ++i) {
      Known& value = values_[arguments[data.parameters + i].id];
      if (const auto* integer = std::get_if<int64_t>(&data.captures[i])) value = ir::Scalar::from_int(*integer);
      if (const auto* real = std::get_if<double>(&data.captures[i])) value = ir::Scalar::from_float(*real);
    }
    for (const Op& op : program.body.ops) values_[op.result().id] = evaluate(op);
  }

  Known operator[](Value value) const { return values_[value.id]; }

  // What the operands of a Listed op come to.
  struct List {
    std::vector<int64_t> entries;
    int64_t wanted, blocks;

    bool is_stray(int64_t entry) const { return entry < kUnusedEntry || entry >= blocks; }
  };
  std::optional<List> list_of(const Op& op) const {
    const ArrayView& table = table_of(op);
    const auto operands = std::span(op.operands).subspan(1);
    if (!table.device.is_cpu() || std::ranges::any_of(operands, [&](Value x) { return !values_[x.id]; })) return {};
    const auto blocks_before = [&](ir::Scalar position) {
      const std::array pair{position, *values_[operands.end()[-2].id]};
      return ir::evaluate(FloorDiv, DType::I64, DType::I64, pair).as_int();
    };
    List list{{},
              blocks_before(*values_[operands.end()[-3].id]),
              blocks_before(ir::Scalar::from_int(values_[operands.back().id]->as_int() - 1)) + 1};
    const char* first = address_of(op);
    const int64_t step = table.strides[table.rank - 1] * bytes_of(table.dtype);
    for (int64_t slot = 0; first != nullptr && slot < table.shape[table.rank - 1]; ++slot)
      list.entries.push_back(ir::read_element(first + slot * step, table.dtype).as_int());
    return list;
  }

 private:
  Known evaluate(const Op& op) const {
    const DType dtype = program.type(op.result()).dtype;
    if (op.kind == Constant) return op.attributes.value;
    if (op.kind == Size) return ir::Scalar::from_int(table_of(op).shape[op.attributes.axis]);
    if (op.kind == Gather) return read(op);
    if (op.kind == Listed) return search(op);
    if (const Known condition = values_[op.operands[0].id]; op.kind == Select && condition)
      return values_[op.operands[2 - condition->as_int()].id];
    std::array<ir::Scalar, 3> operands;
    size_t known = 0;
    for (const Value operand : op.operands) {
      const Known value = values_[operand.id];
      if (!value) continue;
      if (dtype == DType::Bool && (op.kind == And || op.kind == Or) && value->as_int() == (op.kind == Or)) return value;
      operands[known++] = *value;
    }
    if (known < op.operands.size()) return {};
    return ir::evaluate(op.kind, program.type(op.operands.back()).dtype, dtype, std::span(operands).first(known));
  }

  Known read(const Op& gather) const {
    const ArrayView& table = table_of(gather);
    const auto is_unknown = [&](Value index) { return !values_[index.id]; };
    if (!table.device.is_cpu() || std::ranges::any_of(std::span(gather.operands).subspan(1), is_unknown)) return {};
    const char* element = address_of(gather);
    return element != nullptr ? ir::read_element(element, table.dtype) : ir::Scalar{};
  }

  Known search(const Op& op) const {
    const std::optional<List> list = list_of(op);
    if (!list) return {};
    return ir::Scalar::from_int(std::ranges::any_of(
        list->entries, [&](int64_t entry) { return (list->is_stray(entry) ? kStrayEntry : entry) == list->wanted; }));
  }

  // Null outside the table. The op's indices are known.
  const char* address_of(const Op& op) const {
    const ArrayView& table = table_of(op);
    const char* element = static_cast<const char*>(table.data);
    for (int axis = 0; axis < count_indices(op); ++axis) {
      const int64_t index = values_[op.operands[1 + axis].id]->as_int();
      if (index < 0 || index >= table.shape[axis]) return nullptr;
      element += index * table.strides[axis] * bytes_of(table.dtype);
    }
    return element;
  }

  std::vector<Known> values_;
};

// None unless the op is known to stray.
std::optional<std::string> describe_read(const PointEvaluator& values, const Op& op) {
  for (int axis = 0; axis < FunctionReads::count_indices(op); ++axis) {
    const ArrayView& table = values.table_of(op);
    const std::optional<ir::Scalar> index = values[values.index_of(op, axis)];
    if (index && (index->as_int() < -table.shape[axis] || index->as_int() >= table.shape[axis]))
      return concat("index ", index->as_int(), " along axis ", axis, " of the table ", to_string(table));
  }
  const auto list = op.kind == Listed ? values.list_of(op) : std::nullopt;
  if (!list) return {};
  const auto stray = std::ranges::find_if(list->entries, [&](int64_t entry) { return list->is_stray(entry); });
  if (stray == list->entries.end()) return {};
  return concat("block ", *stray, " of ", list->blocks, " from the indices ", to_string(values.table_of(op)),
                ", in which an unused entry is -1");
}

}  // namespace

Function depends_on_stray(const Function& function) { return kept_beside<just_the_taint>(function); }
Function with_nan_for_strays(const Function& function) { return kept_beside<result_or_nan>(function); }

bool is_true_at(const Function& function, Point point) {
  const PointEvaluator values(function, point);
  return values[values.program.body.yields[0]] == ir::Scalar::from_int(1);
}

// Of two stray reads, as in `a[x] & b[x]`, it may be that neither matters by itself. Then it names the first.
std::string describe_stray(const Function& function, Point point) {
  const PointEvaluator values(function, point);
  std::optional<std::string> first;
  for (const Op& op : values.program.body.ops) {
    const std::optional<std::string> text = describe_read(values, op);
    if (!text) continue;
    if (is_true_at(Tracer::with_captures_of(function, trace_beside(function, &op, just_the_taint)), point))
      return *text;
    if (!first) first = text;
  }
  return first.value_or("beyond the end of a table");
}

}  // namespace zellige::analysis
