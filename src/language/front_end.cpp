#include "zellige/front_end.h"

#include <algorithm>
#include <iterator>

#include "ir/views.h"
#include "language/tracer.h"
#include "passes/passes.h"
#include "passes/sink_loads.h"

namespace zellige::lang {

Kernel trace_kernel_by_uses(const std::string& name, const std::function<std::vector<ArrayUse>()>& body) {
  const Tracer tracer(name, Tracer::Mode::Kernel);
  const std::vector<ArrayUse> uses = body();
  ir::Program program = tracer.program();
  std::vector<ir::Value>& parameters = program.body.arguments;
  for (const ArrayUse& use : uses) {
    const ir::Value value = tracer.value_of(use.array);
    const auto allocates = [&](const ir::Op& op) { return op.results == std::vector{value}; };
    const bool is_result = std::erase_if(program.body.ops, allocates) > 0;
    if (is_result) parameters.push_back(value);
    program.signature.resize(parameters.size());
    program.signature.at(std::ranges::find(parameters, value) - parameters.begin()) = {use.name, is_result};
    program.types[value.id] = ir::Type::array(use.array.dtype(), use.shape, use.is_written);
  }
  ir::retype_views(program);
  return Kernel(passes::sink_loads(passes::remove_dead_code(program)));
}

struct Branch::Data {
  std::vector<ir::Op> ops;
};

Branch::Branch() : data_(std::make_shared<Data>()) {}

void Branch::extend(const std::function<void()>& body) {
  ir::Block block = Tracer::current().block({}, [&] {
    body();
    return std::vector<ir::Value>();
  });
  std::ranges::move(block.ops, std::back_inserter(data_->ops));
}

void Branch::splice() {
  Tracer& tracer = Tracer::current();
  const int line = tracer.line;
  for (ir::Op& op : data_->ops) {
    tracer.line = op.line;
    tracer.append(std::move(op));
  }
  tracer.line = line;
  data_->ops.clear();
}

OwnVars::OwnVars() : live_(Tracer::current().vars) { live_.swap(older_); }
OwnVars::~OwnVars() { live_.swap(older_); }

int value_id(const Expr& x) { return Tracer::current().value_of(x).id; }
void set_line(int line) { Tracer::current().line = line; }

}  // namespace zellige::lang
