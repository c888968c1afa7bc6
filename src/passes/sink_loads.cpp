#include "passes/sink_loads.h"

#include <algorithm>
#include <map>
#include <set>

#include "passes/passes.h"
#include "support/check.h"
#include "zellige/errors.h"

namespace zellige::passes {
namespace {

using ir::Op;
using ir::Value;
using enum ir::OpKind;

// The values that decide a grid's count, an allocation or a requirement.
std::set<Value> needed_by_host(const ir::Program& program) {
  std::set<Value> needed;
  for (auto op = program.body.ops.rbegin(); op != program.body.ops.rend(); ++op) {
    if (op->kind == Grid || op->kind == Alloc || op->kind == Require || needed.contains(op->result()))
      needed.insert(op->operands.begin(), op->operands.end());
  }
  return needed;
}

void prepend_copies(ir::Program& program, ir::Block& body, const std::vector<Op>& ops) {
  body.ops.insert(body.ops.begin(), ops.begin(), ops.end());
  std::map<Value, Value> fresh;
  for (const Op& op : ops) fresh[op.result()] = program.new_value(program.type(op.result()));
  const auto rename = [&](std::vector<Value>& values) {
    for (Value& value : values)
      if (const auto found = fresh.find(value); found != fresh.end()) value = found->second;
  };
  ir::walk_mutable(body, [&](Op& op) {
    rename(op.operands);
    rename(op.results);
    for (ir::Block& block : op.blocks) rename(block.yields);
  });
}

}  // namespace

ir::Program sink_loads(ir::Program program) {
  if (std::ranges::count(program.body.ops, Gather, &Op::kind) == 0) return program;
  const std::set<Value> needed = needed_by_host(program);
  std::set<Value> loaded;
  std::vector<Op> sunk, staying;
  for (Op& op : program.body.ops) {
    if (op.kind == Gather && needed.contains(op.result())) {
      fail<CompileError>(
          "a size depends on the value of an array, which is not known at launch; pass a Python number, "
          "and under jax.jit a static one");
    }
    if (op.kind == Gather && program.type(op.operands[0]).writable)
      fail<CompileError>("an array that the kernel writes can be read only inside a grid");
    if (op.kind == Grid) prepend_copies(program, op.blocks[0], sunk);
    const bool sinks =
        op.kind == Gather || std::ranges::any_of(op.operands, [&](Value x) { return loaded.contains(x); });
    if (sinks) loaded.insert(op.result());
    (sinks ? sunk : staying).push_back(std::move(op));
  }
  program.body.ops = std::move(staying);
  return remove_dead_code(program);
}

std::vector<int> loadable_parameters(const ir::Program& program) {
  const std::set<Value> needed = needed_by_host(program);
  std::vector<int> numbers;
  for (int number = 0; number < program.body.arguments.size(); ++number) {
    const Value parameter = program.body.arguments[number];
    if (program.type(parameter).is_scalar() && !needed.contains(parameter)) numbers.push_back(number);
  }
  return numbers;
}

ir::Program load_parameters(ir::Program program, const std::vector<int>& numbers) {
  for (const int number : numbers) {
    const Value scalar = program.body.arguments.at(number);
    ZL_ASSERT(program.type(scalar).is_scalar());
    const Value array = program.new_value(ir::Type::array(program.type(scalar).dtype, {}));
    program.body.arguments[number] = array;
    program.body.ops.insert(program.body.ops.begin(), Op{Gather, {array}, {scalar}});
  }
  return sink_loads(std::move(program));
}

}  // namespace zellige::passes
