// Joins the CUDA back end to the runtime.
#include "runtime/executable.h"

#include <algorithm>

#include "backend/cuda/module.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/launcher.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/dump.h"
#include "runtime/inspect.h"
#include "support/check.h"
#include "support/system.h"
#include "zellige/precision.h"

namespace zellige::runtime {
namespace {

zellige::cuda::Module generate_for(const Target& gpu, const ir::Program& program) {
  zellige::cuda::Target target(gpu);
  target.allow_tf32 = AllowTf32::is_allowed();
  if (!dumping()) return zellige::cuda::generate(program, target);
  const std::string name = concat(program.name, '.', gpu.architecture, '.');
  zellige::cuda::Module module = zellige::cuda::generate(
      program, target,
      [&](std::string_view stage, const std::string& text) { dump(concat(name, stage, ".txt"), text); });
  dump(name + "cu", module.prelude + module.kernels);
  return module;
}

}  // namespace

// Whichever it is, NVRTC compiles the source for the GPU itself.
Target cuda_target(Device device) {
  static const std::string* const chosen = new std::string(environment("ZELLIGE_CUDA_TARGET"));
  const Target& own = cuda::properties_of(device).target;
  if (chosen->empty() || *chosen == own.architecture) return own;
  Target target(*chosen);
  if (!target.is_gpu() || chosen->ends_with('a') || target.capability > own.capability) {
    fail("[cuda] ZELLIGE_CUDA_TARGET is ", *chosen, ", which ", to_string(device), " (", own.architecture,
         ") cannot run; name an older GPU, such as sm_80, or unset it");
  }
  target.shared_bytes = std::min(target.shared_bytes, own.shared_bytes);
  return target;
}

std::vector<ir::Value> mapped_arrays(const ir::Program& program, const Target& target) {
  std::vector<ir::Value> arrays;
  if (!target.has_wgmma()) return arrays;
  for (const zellige::cuda::KernelLaunch& launch : generate_for(target, program).launches) {
    for (const zellige::cuda::Parameter& parameter : launch.parameters)
      if (parameter.kind == zellige::cuda::Parameter::Kind::TensorMap) arrays.push_back(parameter.value);
  }
  return arrays;
}

std::unique_ptr<Executable> make_cuda_executable(const ir::Program& program, Device device) {
  const zellige::cuda::Module module = generate_for(cuda_target(device), program);
  return cuda::make_launcher(program, module, device);
}

void precompile_for_cuda(const ir::Program& program, const Target& target) {
  const zellige::cuda::Module module = generate_for(target, program);
  if (!module.launches.empty()) cuda::precompile_cubin(module.prelude + module.kernels, target.architecture);
}

Listing list_for_cuda(const ir::Program& program, const Target& target) {
  const zellige::cuda::Module module = generate_for(target, program);
  return {module.prelude + module.kernels, module.explanation};
}

}  // namespace zellige::runtime
