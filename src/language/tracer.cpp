#include "language/tracer.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "ir/evaluate.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "language/extents.h"
#include "language/ranks.h"
#include "passes/passes.h"
#include "support/check.h"

namespace zellige::lang {
namespace {

using ir::OpKind;
using ir::Value;

// A GPU kernel's parameters are few. A function with more numbers than this is a generated one, and compiles them in.
constexpr size_t kMaxCapturedNumbers = 128;
// Captured integers up to this size share one class, in which position arithmetic narrows to 32 bits.
constexpr int64_t kSmallInteger = 1 << 28;

thread_local Tracer* innermost = nullptr;
std::atomic<uint64_t> traces{0};

void find_uses(Tracer::FunctionData& data) {
  const ir::Program& program = data.program;
  const std::vector<Value>& arguments = program.body.arguments;
  std::vector<int> position(program.types.size(), -1);
  for (int i = 0; i < arguments.size(); ++i) position[arguments[i].id] = i;
  data.reads.assign(arguments.size(), false);
  const auto use = [&](const std::vector<Value>& values) {
    for (const Value value : values)
      if (position[value.id] >= 0) data.reads[position[value.id]] = true;
  };
  use(program.body.yields);
  for (const ir::Op& op : program.body.ops) use(op.operands);
}

}  // namespace

Tracer::Tracer(std::string name, Mode mode) : mode_(mode), id_(++traces), outer_(innermost), open_{&program_.body} {
  program_.name = std::move(name);
  innermost = this;
}

Tracer::~Tracer() { innermost = outer_; }

Tracer* Tracer::current_or_null() { return innermost; }

Tracer& Tracer::current() {
  if (innermost == nullptr)
    fail<CompileError>("traced values can be used only while a kernel, mask or score is traced");
  return *innermost;
}

Kernel Tracer::finish_kernel() {
  program_.signature.resize(program_.body.arguments.size());
  return Kernel(std::move(program_));
}

Function Function::parse(std::string_view text, const std::vector<std::variant<Array, int64_t, double>>& captures) {
  auto data = std::make_shared<Data>();
  data->program = ir::parse(text);
  const ir::Block& body = data->program.body;
  const auto is_simple = [](const ir::Op& op) { return op.results.size() == 1 && op.blocks.empty(); };
  if (body.yields.size() != 1 || captures.size() > body.arguments.size() || !std::ranges::all_of(body.ops, is_simple))
    fail<CompileError>("the text is not that of a function with ", captures.size(), " captures");
  data->parameters = static_cast<int>(body.arguments.size() - captures.size());
  for (size_t place = 0; place < captures.size(); ++place) {
    const ir::Type& type = data->program.type(body.arguments[data->parameters + place]);
    const auto* table = std::get_if<Array>(&captures[place]);
    const bool fits = table != nullptr
                          ? type == ir::Type::array(table->dtype, std::vector<int64_t>(table->rank, ir::kDynamic))
                          : !type.is_array() && is_float(type.dtype) == std::holds_alternative<double>(captures[place]);
    if (!fits) fail<CompileError>("capture ", place, " of the function must be ", ir::print(type));
    std::visit([&](const auto& value) { data->captures.emplace_back(value); }, captures[place]);
    data->owners.push_back(table != nullptr ? table->owner() : nullptr);
  }
  data->text = ir::print(data->program);
  find_uses(*data);
  return Function(std::move(data));
}

Function Tracer::finish_function(const Expr& result, int parameters) {
  program_.body.yields = {value_of(result)};
  ir::verify(program_);
  auto data = std::make_shared<FunctionData>();
  data->program = passes::remove_dead_code(program_);
  data->parameters = parameters;
  data->text = ir::print(data->program);
  data->captures = std::move(captures_);
  data->owners = std::move(owners_);
  find_uses(*data);
  return Function(std::move(data));
}

ir::Scalar Tracer::number_of(const Expr& x) {
  return is_float(x.dtype_) ? ir::Scalar::from_float(x.real_) : ir::Scalar::from_int(x.integer_);
}

// Constants stand at the top level, where every block sees them, so that equal ones are one value.
Expr Tracer::constant(ir::Scalar value, DType dtype) {
  const auto [found, is_new] = constants_.try_emplace({dtype, value.bits});
  if (is_new) {
    found->second = new_value(ir::Type::scalar(dtype));
    program_.body.ops.push_back({OpKind::Constant, {}, {found->second}, {.value = value}, {}});
    facts_.note(program_.body.ops.back());
  }
  return expr_of(found->second);
}

Expr Tracer::lift(const Expr& number, DType dtype) {
  if (mode_ == Mode::Kernel || dtype == DType::Bool) return lang::constant(number, dtype);
  const DType from = is_float(number.dtype()) ? DType::F64 : DType::I64;
  const ir::Scalar value = ir::convert(number_of(number), from, dtype);
  if (is_float(dtype)) return cast(capture(value.as_float(), dtype == DType::F64 ? dtype : DType::F32), dtype);
  if (value.as_int() < -kSmallInteger || value.as_int() > kSmallInteger)
    return cast(capture(value.as_int(), DType::I64), dtype);
  // The clamp changes nothing, but tells the optimiser the range.
  const Expr small = capture(value.as_int(), DType::I32);
  return cast(clamp(small, integer(-kSmallInteger, DType::I32), integer(kSmallInteger, DType::I32)), dtype);
}

Value Tracer::add_parameter(ir::Type type) { return program_.body.arguments.emplace_back(new_value(std::move(type))); }
Expr Tracer::add_scalar(DType dtype) { return expr_of(add_parameter(ir::Type::scalar(dtype))); }
Ref Tracer::add_array(ir::Type type) { return ref_of(add_parameter(std::move(type))); }

void Tracer::describe_last_parameter(ir::Parameter parameter) {
  if (parameter.name.empty() || std::ranges::count(program_.signature, parameter.name, &ir::Parameter::name) > 0)
    fail<CompileError>("each parameter needs a name of its own, unlike `", parameter.name, "`");
  program_.signature.resize(program_.body.arguments.size());
  program_.signature.back() = std::move(parameter);
}

std::optional<Expr> Tracer::stated_size(const Ref& array, int axis) const {
  for (size_t i = 0; i < program_.signature.size(); ++i)
    if (program_.signature[i].is_result && program_.body.arguments[i] == value_of(array))
      return expr_of(program_.signature[i].shape[axis]);
  return {};
}

Expr Tracer::capture(const Argument& number, DType dtype) {
  if (captures_.size() >= kMaxCapturedNumbers) {
    const auto* real = std::get_if<double>(&number);
    return real != nullptr ? constant(ir::Scalar::from_float(*real), dtype) : integer(std::get<int64_t>(number), dtype);
  }
  captures_.push_back(number);
  owners_.emplace_back();
  return add_scalar(dtype);
}

Ref Tracer::capture(const Array& table) {
  if (!is_function()) fail<CompileError>("a kernel takes its arrays from `input`; a Table is for functions");
  const size_t first_capture = program_.body.arguments.size() - captures_.size();
  size_t tables = 0;
  for (size_t i = 0; i < captures_.size(); ++i) {
    const auto* seen = std::get_if<ArrayView>(&captures_[i]);
    if (seen != nullptr && *seen == table) return ref_of(program_.body.arguments[first_capture + i]);
    tables += seen != nullptr;
  }
  if (tables == kMaxTables)
    fail<CompileError>("a function may read at most ", kMaxTables, " tables; stack some into one");
  captures_.emplace_back(ArrayView(table));
  owners_.push_back(table.owner());
  return add_array(ir::Type::array(table.dtype, std::vector<int64_t>(table.rank, ir::kDynamic)));
}

void Tracer::require_top_level_of_kernel(std::string_view what) const {
  if (is_function() || is_in_grid()) fail<CompileError>(what, " must stand in a kernel, outside any grid");
}

void Tracer::require_own(uint64_t trace) const {
  if (trace != id_) fail<CompileError>("a traced value is used outside the kernel, mask or score that made it");
}

Value Tracer::value_of(const Expr& x) {
  if (x.rank_ > 2) fail<CompileError>("a scalar or a matrix is needed here, not a tile of ", described(x.sides()));
  return token_of(x);
}

Value Tracer::token_of(const Expr& x) {
  if (is_number(x)) return {lang::constant(x, x.dtype_).id_};
  require_own(x.trace_);
  return {x.id_};
}

Value Tracer::value_of(const Ref& array) const {
  require_own(array.trace_);
  return {array.id_};
}

std::vector<Value> Tracer::values_of(const std::vector<Expr>& all) {
  std::vector<Value> values;
  values.reserve(all.size());
  for (const Expr& x : all) values.push_back(value_of(x));
  return values;
}

Expr Tracer::expr_of(Value value) const {
  const ir::Type& type = program_.type(value);
  Expr x = 0;
  x.dtype_ = type.dtype;
  x.trace_ = id_;
  x.id_ = value.id;
  x.rank_ = type.is_tile() ? 2 : 0;
  x.sides_[0] = type.rows();
  x.sides_[1] = type.cols();
  return x;
}

Expr Tracer::add_recipe(DType dtype, const Sides& sides, const std::vector<Expr>& operands, Recipe recipe) {
  if (!is_in_grid()) fail<CompileError>("a tile must stand inside a grid");
  ir::Op op{OpKind::Broadcast, {}, {}, {}, {}};
  for (const Expr& operand : operands) op.operands.push_back(token_of(operand));
  op.results = {new_value(ir::Type::scalar(dtype))};
  facts_.note(op);
  recipes_.emplace(op.result(), std::move(recipe));
  Expr tile = expr_of(op.result());
  tile.rank_ = static_cast<int>(sides.size());
  std::ranges::copy(sides, tile.sides_);
  return tile;
}

Ref Tracer::ref_of(Value value) const {
  Ref array;
  array.dtype_ = program_.type(value).dtype;
  array.rank_ = program_.type(value).rank();
  array.trace_ = id_;
  array.id_ = value.id;
  return array;
}

Value Tracer::new_value(ir::Type type) {
  if (program_.types.size() >= ir::kMaxValues)
    fail<CompileError>("[", program_.name, "] a program may have at most ", ir::kMaxValues, " values");
  return program_.new_value(std::move(type));
}

void Tracer::append(ir::Op op) {
  ir::verify_op(program_, op);
  op.line = line;
  facts_.note(op);
  open_.back()->ops.push_back(std::move(op));
}

Value Tracer::emit(OpKind kind, std::vector<Value> operands, ir::Type type, const ir::Attributes& attributes) {
  const Value result = new_value(std::move(type));
  append({kind, std::move(operands), {result}, attributes, {}});
  return result;
}

// So that a tile which is known to be whole has no padding. A function keeps its ops, for stray_reads.cpp to read.
std::optional<Expr> Tracer::fold(OpKind kind, const std::vector<Value>& operands, DType dtype) {
  if (is_function() || !ir::is_arithmetic(dtype)) return {};
  std::vector<ir::Scalar> numbers;
  for (const Value operand : operands) {
    const std::optional<ir::Scalar> number = facts_.constant(operand);
    if (!number) return {};
    numbers.push_back(*number);
  }
  return constant(ir::evaluate(kind, program_.type(operands.back()).dtype, dtype, numbers), dtype);
}

Expr Tracer::elementwise(OpKind kind, const std::vector<Expr>& operands, DType dtype) {
  std::vector<Value> values;
  values.reserve(operands.size());
  for (const Expr& x : operands) values.push_back(token_of(x));
  ir::Type type =
      kind == OpKind::Cast ? ir::broadcast_type(program_, values, dtype) : ir::elementwise_type(program_, kind, values);
  if (const std::optional<Expr> folded = fold(kind, values, type.dtype)) return *folded;
  const auto on_planes = [=](const std::vector<Expr>& planes) { return current().elementwise(kind, planes, dtype); };
  Expr result = has_planes(operands)
                    ? on_each_plane(type.dtype, operands, on_planes)
                    : inherit_extents(expr_of(emit(kind, std::move(values), std::move(type))), operands);
  result.zero_padded_ = kind == OpKind::Cast && operands[0].zero_padded_;
  return result;
}

ir::Block Tracer::block(std::vector<Value> arguments, const std::function<std::vector<Value>()>& body) {
  if (open_.size() > ir::kMaxNesting) fail<CompileError>("blocks may nest at most ", ir::kMaxNesting, " deep");
  ir::Block result{std::move(arguments), {}, {}};
  open_.push_back(&result);
  try {
    result.yields = body();
  } catch (...) {
    open_.pop_back();
    throw;
  }
  open_.pop_back();
  return result;
}

const ir::Op* Tracer::definition(Value value) const {
  for (const ir::Block* block : open_)
    for (const ir::Op& op : block->ops)
      if (std::ranges::find(op.results, value) != op.results.end()) return &op;
  return nullptr;
}

void Tracer::at_depth(size_t depth, const std::function<void()>& body) {
  if (depth > open_.size()) fail<CompileError>("a tile is used outside the loop or branch that made it");
  std::vector<ir::Block*> inner = open_;
  open_.resize(depth);
  try {
    body();
  } catch (...) {
    open_ = std::move(inner);
    throw;
  }
  open_ = std::move(inner);
}

std::optional<int64_t> Tracer::known(const Expr& integer) {
  const std::optional<ir::Scalar> number = facts_.constant(value_of(integer));
  return number ? std::optional(number->as_int()) : std::nullopt;
}

Extent Tracer::extent(const Expr& x, int axis) const {
  if (!is_number(x)) require_own(x.trace_);
  const auto bound = [&](int id) { return id < 0 ? std::nullopt : std::optional(expr_of({id})); };
  const Expr::Ids& ids = x.extents_[axis];
  return {bound(ids.first), bound(ids.end), bound(ids.length), ids.axis};
}

Expr Tracer::with_extent(Expr x, int axis, const Extent& extent) {
  if (extent.axis < Extent::kJoinedAxis || extent.axis >= std::ssize(loop_axes))
    fail<CompileError>("a tile range is used outside the kernel that made it");
  const auto id = [&](const std::optional<Expr>& bound, int unbounded) {
    if (!bound) return -1;
    if (!bound->is_scalar()) fail<CompileError>("the bound of a tile's extent must be a scalar");
    const Expr wide = cast(*bound, DType::I64);
    return known(wide) == unbounded ? -1 : value_of(wide).id;
  };
  const int side = x.side(axis);
  // A side of 1 broadcasts against any other.
  x.extents_[axis] = {id(extent.first, 0), id(extent.end, side), id(extent.length, side),
                      side == 1 ? Extent::kAnyAxis : extent.axis};
  return x;
}

Expr Tracer::with_zero_padding(Expr x, bool is_zero) {
  x.zero_padded_ = is_zero;
  return x;
}

Expr Tracer::without_extents(Expr x) {
  std::ranges::fill(x.extents_, Expr::Ids{});
  return x;
}

void substitute(ir::Block& block, const std::map<Value, Value>& replacements) {
  const auto replace = [&](std::vector<Value>& values) {
    for (Value& value : values)
      if (const auto found = replacements.find(value); found != replacements.end()) value = found->second;
  };
  replace(block.yields);
  for (ir::Op& op : block.ops) {
    replace(op.operands);
    for (ir::Block& inner : op.blocks) substitute(inner, replacements);
  }
}

}  // namespace zellige::lang
