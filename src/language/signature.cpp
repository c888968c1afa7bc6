#include "zellige/signature.h"

#include <algorithm>

#include "language/tracer.h"
#include "language/view_sizes.h"
#include "runtime/kernel_access.h"
#include "runtime/top_level.h"
#include "support/check.h"

namespace zellige::lang {
namespace {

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
  for (const ir::Parameter& parameter : program.signature) {
    if (const auto given = arguments.find(parameter.name); given != arguments.end()) {
      in_order.push_back(given->second);
      continue;
    }
    if (!parameter.is_result) fail("[", program.name, "] needs the argument `", parameter.name, "`");
    const std::vector<int64_t> shape = runtime::evaluate_sizes(program, in_order, parameter.shape);
    for (const int64_t size : shape)
      if (size < 0) fail("[", program.name, "] the result `", parameter.name, "` would have the size ", size);
    const DType dtype = program.type(program.body.arguments[in_order.size()]).dtype;
    in_order.emplace_back(results[parameter.name] = Array::empty(dtype, shape, device, stream));
  }
  kernel(in_order, stream);
  return results;
}

}  // namespace zellige::lang
