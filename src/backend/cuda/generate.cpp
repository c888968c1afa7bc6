#include <algorithm>
#include <optional>

#include "backend/cuda/explain.h"
#include "backend/cuda/lower.h"
#include "backend/cuda/module.h"
#include "backend/cuda/primitives.h"
#include "backend/cuda/sink.h"
#include "backend/cuda/transposed_stores.h"
#include "ir/text.h"
#include "passes/passes.h"

namespace zellige::cuda {
namespace {

constexpr int kDefaultStages = 4, kDefaultCopyStages = 3;
constexpr int kMaxStages = 8;
constexpr int kStagingBytes = 16 * 1024;

// From the fastest to the smallest.
std::vector<Budget> budgets(const Facts& facts, bool mma) {
  const ir::GridSchedule& schedule = facts.grid().attributes.schedule;
  std::vector<Budget> all;
  const int usual = mma ? kDefaultCopyStages : kDefaultStages;
  for (int stages = schedule.stages > 0 ? std::min(schedule.stages, kMaxStages) : usual; stages > 0; --stages) {
    for (int staging : {kStagingBytes, kStagingBytes / 2, 0}) {
      if (!mma && staging == kStagingBytes)
        all.push_back({.stages = stages, .staging_bytes = staging, .alternates = true});
      if (!mma || staging == 0) all.push_back({.stages = stages, .staging_bytes = staging});
    }
  }
  all.push_back({.loads_ahead = false});
  const bool has_scratch = facts.has(ir::OpKind::Scratch);
  for (size_t i = 0, count = all.size(); has_scratch && i < count; ++i) all.emplace_back(Budget(all[i])).spill = true;
  all.push_back({.tensor_cores = false, .loads_ahead = false, .spill = has_scratch});
  return all;
}

void choose_launch(low::Kernel& kernel, const ir::GridSchedule& schedule, const Target& target) {
  KernelLaunch& launch = kernel.launch;
  launch.threads = kernel.threads;
  if (kernel.work == low::Kernel::Work::ThreadPerIndex) launch.blocks_per_multiprocessor = 8;
  if (launch.workspace_bytes) launch.blocks_per_multiprocessor = 2;
  if (!kernel.has_producer()) return;
  // Registers change hands only between whole warpgroups, and a single one has enough as it is.
  const bool alone = kernel.threads == kWarpgroup;
  launch.threads += alone ? kWarp : kWarpgroup;
  const int room = alone ? std::max(target.shared_bytes / (launch.shared_bytes + 1024), 1) : 1;
  launch.blocks_per_multiprocessor = std::min(room, schedule.blocks_at_once > 0 ? schedule.blocks_at_once : 2);
}

// Throws CompileError if the grid does not fit.
low::Kernel compile(const Facts& facts, const Placement& placement, const Budget& budget, const Target& target,
                    const std::string& name, const Observer& observe) {
  low::Kernel kernel = lower(facts, placement, budget, name);
  const auto run = [&](std::string_view stage, const auto& pass) {
    pass(kernel);
    if (observe) observe(stage, low::print(kernel));
  };
  if (observe) observe("lower", low::print(kernel));
  run("place_releases", low::place_releases);
  run("assign_rings", [&](low::Kernel& before) { low::assign_rings(before, budget.stages); });
  if (budget.alternates && kernel.has_producer() && kernel.threads > kWarpgroup) run("alternate", low::alternate);
  run("place_waits", low::place_waits);
  if (kernel.has_producer()) run("join_stages", low::join_stages);
  run("place_copy_waits", low::place_copy_waits);
  run("allocate_shared", low::allocate_shared);
  if (kernel.launch.shared_bytes > target.shared_bytes) {
    fail<CompileError>("the operands of its dots, and all else that threads exchange, need ",
                       kernel.launch.shared_bytes, " bytes of shared memory at once, and a block has ",
                       target.shared_bytes);
  }
  run("place_barriers", low::place_barriers);
  run("share_barriers", low::share_barriers);
  low::verify(kernel);
  choose_launch(kernel, facts.grid().attributes.schedule, target);
  return kernel;
}

// Sinking serves tensor cores, and can hold operands longer, so the last resort takes the grid as it was written.
void add_grid(const Facts& sunk, const Facts& as_written, const Target& target, Module& module, Products& products,
              const Observer& observe) {
  const std::string name = concat("zl_", sunk.program().name, "_", module.launches.size());
  std::string problem;
  std::optional<bool> hopeless;  // without tensor cores, budgets differ only in whether they spill
  for (const Budget& budget : budgets(sunk, suits_mma(sunk, target))) {
    if (hopeless == budget.spill) continue;
    const Facts& facts = budget.tensor_cores ? sunk : as_written;
    const Placement placement = place(facts, target, budget);
    try {
      const low::Kernel kernel = compile(facts, placement, budget, target, name, {});
      if (observe) compile(facts, placement, budget, target, name, observe);  // only the attempt that fits is shown
      module.kernels += concat(module.kernels.empty() ? "" : "\n", low::print_cuda(kernel));
      module.explanation += explain(facts, placement, kernel);
      module.launches.push_back(kernel.launch);
      products.wgmma.insert(kernel.products.wgmma.begin(), kernel.products.wgmma.end());
      products.mma |= kernel.products.mma;
      return;
    } catch (const CompileError& error) {
      problem = error.what();
      if (placement.tensor_dots.empty()) hopeless = budget.spill;
    }
  }
  fail<CompileError>("[", sunk.program().name, "] the tiles are too large for ", target.architecture, ": ", problem,
                     ". Use smaller tiles, and a loop over the pieces of a wide one.");
}

Module generate_as_given(const ir::Program& optimised, const Target& target, const Observer& observe) {
  const ir::Program folded = fold_transposed_stores(optimised, target), sunk = sink_to_uses(folded, target);
  if (observe) observe("fold_transposed_stores", ir::print(folded));
  if (observe) observe("sink_to_uses", ir::print(sunk));
  const std::vector<const ir::Op*> grids = ir::grids(folded), sunk_grids = ir::grids(sunk);
  Module module;
  Products products;
  for (size_t i = 0; i < grids.size(); ++i)
    add_grid(Facts(sunk, *sunk_grids[i], &optimised), Facts(folded, *grids[i], &optimised), target, module, products,
             observe);
  module.prelude = prelude(target, products);
  return module;
}

}  // namespace

// Scratch, unlike the buffer of a shuffle, can move to global memory.
Module generate(const ir::Program& optimised, const Target& target, const Observer& observe) {
  try {
    return generate_as_given(optimised, target, observe);
  } catch (const CompileError&) {
    bool shuffles = false;
    ir::walk(optimised.body, [&](const ir::Op& op) { shuffles |= op.kind == ir::OpKind::Shuffle; });
    if (!shuffles) throw;
    return generate_as_given(passes::expand_shuffles(optimised), target, observe);
  }
}

}  // namespace zellige::cuda
