#include "language/inliner.h"
#include "language/lists.h"
#include "support/check.h"

namespace zellige::lang {

using ir::OpKind;

namespace {

Captured capture_again(const Tracer::FunctionData& data, size_t place) {
  Tracer& tracer = Tracer::current();
  if (const auto* table = std::get_if<ArrayView>(&data.captures[place]))
    return tracer.capture(Array(*table, data.owners[place]));
  return tracer.capture(data.captures[place],
                        data.program.type(data.program.body.arguments[data.parameters + place]).dtype);
}

Expr as_table_index(const Expr& given) {
  if (!is_integer(given.dtype()))
    fail<CompileError>("a table's index must be an integer, not ", name_of(given.dtype()));
  return Tracer::is_number(given) ? Tracer::current().lift(given, DType::I64) : cast(given, DType::I64);
}

// A negative index counts from the end.
std::vector<Expr> wrapped(const Ref& table, const std::vector<Expr>& indices) {
  std::vector<Expr> result;
  for (int axis = 0; axis < indices.size(); ++axis) {
    const Expr index = as_table_index(indices[axis]), zero = Tracer::current().integer(0);
    // The minimum changes nothing, but shows that the sum fits 32 bits if the index does.
    result.push_back(where(index < zero, minimum(index, zero) + table.size(axis), index));
  }
  return result;
}

}  // namespace

Inliner::Inliner(const Function& function, const std::vector<Captured>& captures, const std::vector<Expr>& arguments)
    : program_(Tracer::data_of(function).program), values_(program_.types.size(), Expr(0)) {
  const std::vector<ir::Value>& parameters = program_.body.arguments;
  if (arguments.size() + captures.size() != parameters.size())
    fail<CompileError>("the function takes ", parameters.size() - captures.size(), " arguments, not ",
                       arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const DType dtype = program_.type(parameters[i]).dtype;
    if (is_float(arguments[i].dtype()) && !is_float(dtype))
      fail<CompileError>("argument ", i, " of the function is ", name_of(dtype), ", and cannot take a float");
    values_[parameters[i].id] = cast(arguments[i], dtype);
  }
  for (size_t i = 0; i < captures.size(); ++i) values_[parameters[arguments.size() + i].id] = captures[i];
}

std::vector<Expr> Inliner::operands_of(const ir::Op& op) const {
  std::vector<Expr> operands;
  for (const ir::Value operand : op.operands)
    if (!program_.type(operand).is_array()) operands.push_back(expr(operand));
  return operands;
}

void Inliner::run(const ir::Op& op, std::vector<Expr> operands) {
  Tracer& tracer = Tracer::current();
  const DType dtype = program_.type(op.result()).dtype;
  Captured& result = values_[op.result().id];
  switch (op.kind) {
    case OpKind::Constant:
      result = tracer.constant(op.attributes.value, dtype);
      break;
    case OpKind::Size:
      result = tracer.expr_of(
          tracer.emit(op.kind, {tracer.value_of(ref(op.operands[0]))}, ir::Type::scalar(dtype), op.attributes));
      break;
    case OpKind::Gather:
      for (int axis = 0; clamps_reads_ && axis < operands.size(); ++axis)
        operands[axis] = clamp(operands[axis], 0, ref(op.operands[0]).size(axis) - 1);
      result = ref(op.operands[0]).at(operands);
      break;
    case OpKind::Listed:
      result = is_listed(ref(op.operands[0]), ListQuery(operands));
      break;
    default:
      result = tracer.elementwise(op.kind, operands, dtype);
  }
}

Expr Inliner::run_all() {
  for (const ir::Op& op : program_.body.ops) run(op);
  return expr(program_.body.yields[0]);
}

std::vector<Captured> capture_all(const Function& function) {
  const Tracer::FunctionData& data = Tracer::data_of(function);
  std::vector<Captured> captures;
  captures.reserve(data.captures.size());
  for (size_t place = 0; place < data.captures.size(); ++place) captures.push_back(capture_again(data, place));
  return captures;
}

Expr inline_value(const Function& function, const std::vector<Expr>& arguments, ir::Value wanted,
                  const std::map<ir::Value, Expr>& known) {
  const Tracer::FunctionData& data = Tracer::data_of(function);
  const ir::Block& body = data.program.body;
  std::vector<bool> needed(data.program.types.size());
  needed[wanted.id] = true;
  const auto must_run = [&](const ir::Op& op) { return needed[op.result().id] && !known.contains(op.result()); };
  for (auto op = body.ops.rbegin(); op != body.ops.rend(); ++op) {
    if (!must_run(*op)) continue;
    for (const ir::Value operand : op->operands) needed[operand.id] = true;
  }
  std::vector<Captured> captures(data.captures.size(), Expr(0));
  for (size_t place = 0; place < captures.size(); ++place)
    if (needed[body.arguments[data.parameters + place].id]) captures[place] = capture_again(data, place);

  Inliner inliner(function, captures, arguments);
  for (const auto& [value, given] : known) inliner.set(value, given);
  for (const ir::Op& op : body.ops)
    if (must_run(op)) inliner.run(op);
  return inliner.expr(wanted);
}

Expr Table::at(const std::vector<Expr>& indices) const {
  if (indices.size() != array_.rank)
    fail<CompileError>("the table ", to_string(array_), " needs ", array_.rank, " indices, not ", indices.size());
  const Ref table = Tracer::current().capture(array_);
  return table.at(wrapped(table, indices));
}

Expr Table::lists(const std::vector<Expr>& indices, const Expr& position, int64_t size) const {
  if (!is_integer(array_.dtype) || indices.size() + 1 != array_.rank || size < 1 || size > kMaxAxisSize) {
    fail<CompileError>("the table ", to_string(array_), " cannot list blocks of ", size, " at ", indices.size(),
                       " indices; it needs integers, one axis more, and a size from 1 to 2^31 - 1");
  }
  Tracer& tracer = Tracer::current();
  const Ref table = tracer.capture(array_);
  return is_listed(
      table, {wrapped(table, indices), as_table_index(position), tracer.integer(size), tracer.integer(kNoLength)});
}

Function Function::trace(const std::vector<DType>& parameters, const Body& body) {
  Tracer tracer("function", Tracer::Mode::Function);
  std::vector<Expr> arguments;
  arguments.reserve(parameters.size());
  for (const DType dtype : parameters) arguments.push_back(tracer.add_scalar(dtype));
  return tracer.finish_function(body(arguments), static_cast<int>(parameters.size()));
}

Expr Function::operator()(const std::vector<Expr>& arguments) const {
  if (!Tracer::current().is_function()) fail<CompileError>("a kernel calls a function through its Captures");
  return Inliner(*this, capture_all(*this), arguments).run_all();
}

DType Function::result_dtype() const { return data_->program.type(data_->program.body.yields[0]).dtype; }
bool Function::reads(int parameter) const { return data_->reads.at(parameter); }
const std::string& Function::text() const { return data_->text; }
const std::vector<Argument>& Function::captures() const { return data_->captures; }

std::optional<int> Function::place_of(const ArrayView& table) const {
  for (int place = 0; place < data_->captures.size(); ++place)
    if (const auto* view = std::get_if<ArrayView>(&data_->captures[place]); view != nullptr && *view == table)
      return place;
  return {};
}

Function Tracer::with_captures_of(const Function& source, const Function& function) {
  auto data = std::make_shared<FunctionData>(*function.data_);
  data->captures = source.data_->captures;
  data->owners = source.data_->owners;
  return Function(std::move(data));
}

Function Function::with_tables(const std::function<Array(const Array&)>& replace) const {
  auto data = std::make_shared<Data>(*data_);
  for (size_t i = 0; i < data->captures.size(); ++i) {
    auto* view = std::get_if<ArrayView>(&data->captures[i]);
    if (view == nullptr) continue;
    const Array table = replace(Array(*view, data->owners[i]));
    if (table.dtype != view->dtype || table.rank != view->rank)
      fail("the table ", to_string(*view), " cannot be replaced by ", to_string(table));
    *view = table;
    data->owners[i] = table.owner();
  }
  return Function(std::move(data));
}

Captures::Captures(const Function& function) : function_(function) {
  Tracer& tracer = Tracer::current();
  tracer.require_top_level_of_kernel("Captures");
  const Tracer::FunctionData& data = Tracer::data_of(function);
  for (const ir::Value capture : std::span(data.program.body.arguments).subspan(data.parameters)) {
    const ir::Type& type = data.program.type(capture);
    captures_.push_back(type.is_array() ? Captured(tracer.add_array(type)) : Captured(tracer.add_scalar(type.dtype)));
  }
}

Expr Captures::operator()(const std::vector<Expr>& arguments) const {
  return Inliner(function_, captures_, arguments).run_all();
}

}  // namespace zellige::lang
