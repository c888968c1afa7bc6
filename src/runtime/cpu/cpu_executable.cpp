#include <algorithm>
#include <cstdlib>
#include <deque>

#include "backend/cpu/compile.h"
#include "backend/cpu/narrow_shape.h"
#include "ir/evaluate.h"
#include "ir/text.h"
#include "runtime/binary_cache.h"
#include "runtime/cpu/jit.h"
#include "runtime/cpu/other_cpu.h"
#include "runtime/cpu/threads.h"
#include "runtime/dump.h"
#include "runtime/executable.h"
#include "runtime/inspect.h"
#include "runtime/precompiled.h"
#include "support/check.h"
#include "support/system.h"
#include "zellige/machine.h"

namespace zellige::runtime {
namespace {

std::string code_of(const ir::Program& program) { return concat(cpu::toolchain(), '\n', ir::print(program)); }

std::string find_or_compile(const ir::Program& program, const cpu::Target& asked) {
  const cpu::Target& target = cpu::plainest_target(program, asked);
  const std::string code = code_of(program);
  if (std::optional<std::string> found = find_precompiled(target.name, code)) return std::move(*found);
  require_leave_to_compile(program.name, asked.name);
  return cached_binary(concat(target.name, '\n', code), [&] { return cpu::compile(program, target); });
}

void dump_stages(const ir::Program& program, const cpu::Target& target) {
  const std::string name = concat(program.name, '.', target.name);
  const cpu::Stages stages = cpu::list_stages(program, target);
  dump(name + ".oriented.txt", stages.oriented);
  dump(name + ".steps.txt", stages.steps);
  dump(name + ".ll", cpu::llvm_ir(program, target));
}

std::string object_file_for(const ir::Program& program, const cpu::Target& target) {
  std::string object_file = find_or_compile(program, target);
  if (dumping()) {
    dump_stages(program, target);
    dump(concat(program.name, '.', target.name, ".o"), object_file);
  }
  return object_file;
}

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const ir::Program& program, const cpu::Target& target) : object_(object_file_for(program, target)) {
    for (const ir::Op* grid : ir::grids(program)) grids_.emplace_back(program, *grid, object_, grids_.size());
  }

  void run_grid(int number, int32_t count, const ir::Frame& frame, const Stream& /*stream*/) const override {
    const Grid& grid = grids_[number];
    std::vector<int64_t> arguments;
    arguments.reserve(grid.slots);
    for (const auto& [value, type] : grid.parameters) add_argument(arguments, frame, value, type);
    grid.runner.run(arguments.data(), count);
  }

 private:
  struct Grid {
    Grid(const ir::Program& program, const ir::Op& op, const LoadedObject& object, int number)
        : runner(reinterpret_cast<cpu::GridFunction*>(object.find(cpu::function_symbol(number))),
                 *static_cast<const int64_t*>(object.find(cpu::arena_symbol(number))), op) {
      for (const ir::Value value : cpu::parameters_of(op)) {
        parameters.emplace_back(value, program.type(value));
        slots += cpu::slots_of(program.type(value));
      }
    }

    GridRunner runner;
    std::vector<std::pair<ir::Value, ir::Type>> parameters;
    int slots = 0;
  };

  LoadedObject object_;
  std::deque<Grid> grids_;
};

constinit const OtherCpu* other_cpu = nullptr;

std::vector<std::string> runnable_targets() { return other_cpu != nullptr ? other_cpu->targets : cpu_targets(); }
bool can_run(std::string_view target) { return std::ranges::count(runnable_targets(), target) > 0; }

void require_runnable(const std::string& target, std::string_view asked_by) {
  const bool stands_in = target == cpu::kAvx512StandIn || target == cpu::kBf16StandIn;
  if (can_run(stands_in ? "avx2" : target)) return;
  std::string choices;
  for (const std::string& choice : runnable_targets()) choices += concat(choices.empty() ? "" : ", ", choice);
  fail(asked_by, " '", target, "' is not one that this CPU can run; choose one of ", choices);
}

}  // namespace

void use_other_cpu(OtherCpu cpu) { other_cpu = new OtherCpu(std::move(cpu)); }

void add_argument(std::vector<int64_t>& arguments, const ir::Frame& frame, ir::Value value, const ir::Type& type) {
  if (!type.is_array()) return ir::write_element(&arguments.emplace_back(), type.dtype, frame.scalar(value));
  const ArrayView& array = frame.array(value);
  arguments.push_back(reinterpret_cast<intptr_t>(array.data));
  arguments.insert(arguments.end(), array.shape.begin(), array.shape.begin() + array.rank);
  for (int axis = 0; axis < array.rank; ++axis) {
    // It may wrap: the stride of an axis of size 1 can be anything.
    arguments.push_back(static_cast<uint64_t>(array.strides[axis]) * bytes_of(type.dtype));
  }
}

std::vector<std::string> cpu_targets_to_test() {
  std::vector<std::string> targets = runnable_targets();
  if (can_run("avx2") && !can_run("avx512")) targets.emplace_back(cpu::kAvx512StandIn);
  if (can_run("avx2") && !can_run("avx512_bf16")) targets.emplace_back(cpu::kBf16StandIn);
  return targets;
}

const Target& default_cpu_target() {
  static const Target target = [] {
    std::string chosen = environment("ZELLIGE_CPU_TARGET");
    if (chosen.empty()) return runnable_targets().front();
    require_runnable(chosen, "ZELLIGE_CPU_TARGET");
    return chosen;
  }();
  return target;
}

std::unique_ptr<Executable> make_cpu_executable(const ir::Program& program, const Target& target) {
  require_runnable(target.architecture, "the target");
  const cpu::Target& found = cpu::find_target(target.architecture);
  if (other_cpu != nullptr) return other_cpu->load(program, target, object_file_for(program, found));
  return std::make_unique<CpuExecutable>(program, found);
}

void precompile_for_cpu(const ir::Program& program, const Target& target) {
  const cpu::Target& plainest = cpu::plainest_target(program, cpu::find_target(target.architecture));
  add_precompiled(plainest.name, code_of(program), [&] { return object_file_for(program, plainest); });
}

Listing list_for_cpu(const ir::Program& program, const Target& target) {
  const cpu::Target& found = cpu::find_target(target.architecture);
  if (dumping()) dump_stages(program, found);
  return {cpu::llvm_ir(program, found), cpu::explain(program, found)};
}

}  // namespace zellige::runtime
