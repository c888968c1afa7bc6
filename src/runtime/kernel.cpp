#include "zellige/kernel.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "backend/cpu/compile.h"
#include "backend/interpreter/interpreter.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "passes/passes.h"
#include "passes/sink_loads.h"
#include "passes/views.h"
#include "runtime/arguments.h"
#include "runtime/counters.h"
#include "runtime/dump.h"
#include "runtime/executable.h"
#include "runtime/inspect.h"
#include "runtime/kernel_access.h"
#include "runtime/memory.h"
#include "runtime/recorder.h"
#include "runtime/rehearsal.h"
#include "runtime/top_level.h"
#include "support/check.h"
#include "zellige/cache.h"
#include "zellige/named_arguments.h"
#include "zellige/precision.h"

namespace zellige {
namespace {

constexpr size_t kVariantsKept = 64;

void dump_after(std::string_view pass, const ir::Program& program) {
  if (runtime::dumping()) runtime::dump(concat(program.name, ".", pass, ".ir"), ir::print(program));
}

ir::Program optimize_and_dump(const ir::Program& program, bool for_gpu) {
  dump_after("specialize", program);
  const passes::TakesPages always = [](const ir::Program&, const ir::Op&) { return true; };
  return passes::optimize(program, dump_after, for_gpu ? always : cpu::takes_pages);
}

const char* precision_key() { return AllowTf32::is_allowed() ? " tf32" : ""; }

// One call of a program. Constructing it does all that can be refused, so that a refused call writes nothing.
class Call {
 public:
  Call(const ir::Program& program, Arguments arguments, Device device, const Stream& stream)
      : program_(program),
        frame_(runtime::evaluate_top_level(program, arguments, [&](DType dtype, const std::vector<int64_t>& shape) {
          return ArrayView(scratch_.emplace_back(scratch_array(dtype, shape, device, stream)));
        })) {}

  void launch(const runtime::Executable& executable, const Stream& stream) const {
    int number = 0;
    for (const ir::Op& op : program_.body.ops) {
      if (op.kind != ir::OpKind::Grid) continue;
      if (count_of(op) > 0) executable.run_grid(number, static_cast<int32_t>(count_of(op)), frame_, stream);
      ++number;
    }
    runtime::count(&Stats::launches);
  }

  void interpret(const Kernel::Observer& observer) const {
    // All ones is a NaN in every float dtype, so that reading what was never written shows.
    for (const Array& array : scratch_) std::memset(array.data, 0xFF, array.size() * bytes_of(array.dtype));
    interpreter::run(program_, frame_, observer);
  }

 private:
  int64_t count_of(const ir::Op& grid) const { return frame_.scalar(grid.operands[0]).as_int(); }

  const ir::Program& program_;
  std::vector<Array> scratch_;
  ir::Frame frame_;
};

}  // namespace

struct Kernel::State {
  struct Compiled {
    ir::Program program;
    std::unique_ptr<runtime::Executable> executable;
  };

  ir::Program program;
  std::string text;
  std::vector<uint64_t> name_hashes;          // of each parameter
  std::optional<passes::FoldedViews> folded;  // if it has views
  std::vector<bool> tiled;
  bool is_rare = false;
  runtime::DerivedArrays derived;
  LruCache<const Compiled> variants{kVariantsKept};
  LruCache<const bool> precompiled{kVariantsKept};

  const ir::Program& to_compile() const { return folded ? folded->program : program; }

  runtime::ArgumentClasses check(Arguments arguments) const {
    runtime::ArgumentClasses checked = runtime::check_arguments(to_compile(), arguments, tiled);
    checked.classes += derived.classes(to_compile(), arguments);
    return checked;
  }

  runtime::ArgumentClasses check_host_arguments(Arguments arguments) const {
    runtime::ArgumentClasses checked = check(arguments);
    if (!checked.device.is_cpu()) fail("[", program.name, "] needs host arrays here, not ", to_string(checked.device));
    return checked;
  }

  // A tensor map must not describe an array whose elements share memory. Any other access still gains from its
  // alignment, so that is given up only if the code would otherwise have such a map.
  ir::Program optimized(Arguments arguments, const std::string& classes, const Target& target) const {
    const bool for_gpu = target.is_gpu();
    dump_after("trace", program);
    if (folded) dump_after("fold_views", folded->program);
    ir::Program result = optimize_and_dump(derived.specialize(to_compile(), classes), for_gpu);
    const std::string cautious = runtime::unaligned_where_overlapping(classes);
    if (!for_gpu || cautious == classes) return result;
    const ir::Frame frame = runtime::evaluate_without_memory(result, arguments);
    const auto overlaps = [&](ir::Value array) { return may_overlap_itself(frame.array(array)); };
    if (std::ranges::none_of(runtime::mapped_arrays(result, target), overlaps)) return result;
    return optimize_and_dump(derived.specialize(to_compile(), cautious), for_gpu);
  }

  ir::Program optimized(Arguments arguments, const Target& target) const {
    return optimized(arguments, check(arguments).classes, target);
  }

  // `cpu_target` is null for the default one, and on a GPU.
  std::shared_ptr<const Compiled> load(Arguments arguments, runtime::ArgumentClasses checked,
                                       const Target* cpu_target) {
    const Device device = checked.device;
    if (!device.is_cuda()) {
      runtime::forget_alignment(checked.classes);
      if (cpu_target == nullptr) cpu_target = &runtime::default_cpu_target();
    }
    const std::string key =
        checked.classes + (device.is_cuda() ? to_string(device) + precision_key() : cpu_target->architecture);
    if (std::shared_ptr<const Compiled> found = variants.find(key)) {
      runtime::count(&Stats::cache_hits);
      return found;
    }
    auto fresh = std::make_shared<Compiled>();
    fresh->program =
        optimized(arguments, checked.classes, device.is_cuda() ? runtime::cuda_target(device) : *cpu_target);
    fresh->executable = device.is_cuda() ? runtime::make_cuda_executable(fresh->program, device)
                                         : runtime::make_cpu_executable(fresh->program, *cpu_target);
    return variants.insert(key, fresh);
  }

  void run(Arguments arguments, const runtime::ArgumentClasses& checked, const Target* cpu_target,
           const Stream& stream) {
    const std::shared_ptr<const Compiled> compiled = load(arguments, checked, cpu_target);
    Call(compiled->program, arguments, checked.device, stream).launch(*compiled->executable, stream);
  }

  void precompile(Arguments arguments, const std::string& classes) {
    for (const Target& target : runtime::rehearsal()->targets) {
      const bool gpu = target.is_gpu();
      std::string relevant = classes;
      if (!gpu) runtime::forget_alignment(relevant);
      precompiled.get(relevant + target.architecture + precision_key(), [&] {
        (gpu ? runtime::precompile_for_cuda : runtime::precompile_for_cpu)(optimized(arguments, relevant, target),
                                                                           target);
        return true;
      });
    }
  }

  ir::Program classed(Arguments arguments) const { return derived.specialize(to_compile(), check(arguments).classes); }
};

const std::vector<uint64_t>& runtime::KernelAccess::name_hashes_of(const Kernel& kernel) {
  return kernel.state_->name_hashes;
}

Kernel::Kernel(ir::Program program) : state_(std::make_shared<State>()) {
  ir::verify(program);
  if (!program.body.yields.empty()) fail<CompileError>("[", program.name, "] is a scalar function, not a kernel");
  state_->text = ir::print(program);
  if (passes::has_views(program)) state_->folded = passes::fold_views(program);
  const std::vector<ir::Value>& parameters = program.body.arguments;
  for (size_t i = 0; i < parameters.size(); ++i)
    state_->name_hashes.push_back(hash_of_name(i < program.signature.size() ? program.signature[i].name : ""));
  state_->is_rare =
      !parameters.empty() && program.type(parameters[0]).is_array() &&
      std::ranges::any_of(ir::grids(program), [](const ir::Op* op) { return op->attributes.schedule.rare; });
  state_->program = std::move(program);
  state_->tiled = runtime::tiled_arrays(state_->to_compile());
  state_->derived = runtime::DerivedArrays(state_->to_compile());
}

Kernel Kernel::parse(std::string_view text) { return Kernel(ir::parse(text)); }
const std::string& Kernel::text() const { return state_->text; }

std::vector<int> Kernel::loadable_parameters() const { return passes::loadable_parameters(state_->program); }

Kernel Kernel::load_parameters(const std::vector<int>& numbers) const {
  return Kernel(passes::load_parameters(state_->program, numbers));
}

void Kernel::operator()(Arguments arguments, const Stream& stream) const {
  const runtime::ArgumentClasses checked = state_->check(arguments);
  if (is_precompiling()) state_->precompile(arguments, checked.classes);
  if (checked.device.kind == Device::Kind::Abstract) return runtime::record_launch(*this, arguments, stream);
  if (state_->is_rare && is_all_zeros_on_host(std::get<ArrayView>(arguments[0]))) return;
  state_->run(arguments, checked, nullptr, stream);
}

const ir::Program& runtime::KernelAccess::program_of(const Kernel& kernel) { return kernel.state_->program; }
const std::string& runtime::KernelAccess::text_of(const Kernel& kernel) { return kernel.state_->text; }

void runtime::KernelAccess::load(const Kernel& kernel, Arguments arguments) {
  const ArgumentClasses checked = kernel.state_->check(arguments);
  kernel.state_->load(arguments, checked, nullptr);
}

Target Target::of(Device device, const Stream& stream) {
  const runtime::Rehearsal* rehearsal = runtime::rehearsal();
  if (rehearsal != nullptr && (!device.is_cuda() || rehearsal->targets[0].is_gpu())) return rehearsal->targets[0];
  if (device.is_cpu()) return runtime::default_cpu_target();
  return device.is_cuda() ? runtime::cuda_target(device) : runtime::recorded_target(stream);
}

void Kernel::precompile(Arguments arguments) const {
  if (is_precompiling()) state_->precompile(arguments, state_->check(arguments).classes);
}

void Kernel::run_on(const Target& target, Arguments arguments) const {
  state_->run(arguments, state_->check_host_arguments(arguments), &target, {});
}

void Kernel::interpret(Arguments arguments, const Observer& observer) const {
  state_->check_host_arguments(arguments);
  Call(state_->program, arguments, Device::cpu(), {}).interpret(observer);
}

std::string Kernel::ir(Arguments arguments) const { return ir::print(state_->optimized(arguments, "baseline")); }

KernelListing Kernel::list(Arguments arguments, const Target& target) const {
  const ir::Program program = state_->optimized(arguments, target);
  auto [source, explanation] = (target.is_gpu() ? runtime::list_for_cuda : runtime::list_for_cpu)(program, target);
  if (state_->folded) explanation += passes::explain_views(state_->classed(arguments), state_->folded->notes);
  return {ir::print(program), std::move(source), std::move(explanation)};
}

std::string Kernel::source(Arguments arguments, const Target& target) const { return list(arguments, target).source; }

std::string Kernel::explain(Arguments arguments, const Target& target) const {
  return list(arguments, target).explanation;
}

}  // namespace zellige
