#include "zellige/signature.h"

#include <algorithm>

#include "ir/evaluate.h"
#include "language/tracer.h"
#include "language/view_sizes.h"
#include "runtime/kernel_access.h"
#include "support/check.h"

namespace zellige::lang {
namespace {

// A result's sizes, from the arguments before it.
class StatedSizes {
 public:
  StatedSizes(const ir::Program& program, const std::vector<Argument>& arguments)
      : program_(program), arguments_(arguments) {}

  ir::Scalar operator()(ir::Value value) {
    if (const auto found = known_.find(value); found != known_.end()) return found->second;
    return known_[value] = evaluate(value);
  }

 private:
  const Argument* argument(ir::Value value) const {
    const size_t place = std::ranges::find(program_.body.arguments, value) - program_.body.arguments.begin();
    return place < arguments_.size() ? &arguments_[place] : nullptr;
  }

  // An argument of the wrong kind counts as 0 here; the launch then refuses it.
  ir::Scalar evaluate(ir::Value value) {
    const DType dtype = program_.type(value).dtype;
    if (const Argument* given = argument(value)) {
      if (const auto* real = std::get_if<double>(given))
        return ir::convert(ir::Scalar::from_float(*real), DType::F64, dtype);
      const auto* integer = std::get_if<int64_t>(given);
      return ir::convert(ir::Scalar::from_int(integer != nullptr ? *integer : 0), DType::I64, dtype);
    }
    const auto defines = [&](const ir::Op& op) { return !op.results.empty() && op.result() == value; };
    const ir::Op& op = *std::ranges::find_if(program_.body.ops, defines);
    if (op.kind == ir::OpKind::Constant) return op.attributes.value;
    if (op.kind == ir::OpKind::Size) {
      const Argument* given = argument(op.operands[0]);
      if (given == nullptr) fail<CompileError>("[", program_.name, "] a result's size comes from that of scratch");
      const auto* array = std::get_if<ArrayView>(given);
      return ir::Scalar::from_int(array != nullptr ? array->shape[op.attributes.axis] : 0);
    }
    std::vector<ir::Scalar> operands;
    for (const ir::Value operand : op.operands) operands.push_back((*this)(operand));
    return ir::evaluate(op.kind, program_.type(op.operands.back()).dtype, dtype, operands);
  }

  const ir::Program& program_;
  const std::vector<Argument>& arguments_;
  std::map<ir::Value, ir::Scalar> known_;
};

void require_known_names(const ir::Program& program, const std::map<std::string, Argument>& arguments) {
  const std::vector<ir::Parameter>& signature = program.signature;
  if (signature.size() != program.body.arguments.size() || std::ranges::count(signature, "", &ir::Parameter::name) > 0)
    fail("[", program.name, "] not all of its parameters have names, so call it by position");
  for (const auto& [name, argument] : arguments) {
    if (std::ranges::count(signature, name, &ir::Parameter::name) > 0) continue;
    std::string names;
    for (const ir::Parameter& parameter : signature) names += concat(names.empty() ? "" : ", ", parameter.name);
    fail("[", program.name, "] has no parameter `", name, "`; it takes ", names);
  }
}

}  // namespace

Ref input(const std::string& name, DType dtype, const std::vector<int64_t>& shape) {
  const Ref array = input(dtype, shape);
  Tracer::current().describe_last_parameter({name});
  return array;
}

Ref output(const std::string& name, DType dtype, const std::vector<int64_t>& shape) {
  const Ref array = output(dtype, shape);
  Tracer::current().describe_last_parameter({name});
  return array;
}

Expr parameter(const std::string& name, DType dtype) {
  const Expr number = parameter(dtype);
  Tracer::current().describe_last_parameter({name});
  return number;
}

Ref result(const std::string& name, DType dtype, const std::vector<Expr>& shape) {
  Tracer& tracer = Tracer::current();
  tracer.require_top_level_of_kernel("result");
  ViewSizes sizes;
  std::vector<int64_t> pinned;
  std::vector<Expr> settled;
  for (const Expr& size : shape) {
    const std::optional<int64_t> known = sizes.known(settled.emplace_back(sizes.settle(size)));
    if (known && *known < 0) fail<CompileError>("the result `", name, "` cannot have the size ", *known);
    pinned.push_back(known.value_or(kAnySize));
  }
  const Ref array = output(dtype, pinned);
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (pinned[axis] != kAnySize) continue;
    const Expr given = array.size(axis);
    require(given == settled[axis], concat("axis ", axis, " of `", name, "` must have the size {}, not {}"),
            {settled[axis], given});
  }
  tracer.describe_last_parameter({name, true, tracer.values_of(settled)});
  return array;
}

std::map<std::string, Array> call(const Kernel& kernel, const std::map<std::string, Argument>& arguments,
                                  const Stream& stream) {
  const ir::Program& program = runtime::KernelAccess::program_of(kernel);
  require_known_names(program, arguments);
  Device device;
  for (const auto& [name, argument] : arguments)
    if (const auto* array = std::get_if<ArrayView>(&argument)) device = array->device;

  std::map<std::string, Array> results;
  std::vector<Argument> in_order;
  StatedSizes size_of(program, in_order);
  for (const ir::Parameter& parameter : program.signature) {
    if (const auto given = arguments.find(parameter.name); given != arguments.end()) {
      in_order.push_back(given->second);
      continue;
    }
    if (!parameter.is_result) fail("[", program.name, "] needs the argument `", parameter.name, "`");
    std::vector<int64_t> shape;
    for (const ir::Value size : parameter.shape)
      if (shape.emplace_back(size_of(size).as_int()) < 0)
        fail("[", program.name, "] the result `", parameter.name, "` would have the size ", shape.back());
    const DType dtype = program.type(program.body.arguments[in_order.size()]).dtype;
    in_order.emplace_back(results[parameter.name] = Array::empty(dtype, shape, device, stream));
  }
  kernel(in_order, stream);
  return results;
}

}  // namespace zellige::lang
