// What the runtime asks of each back end's launcher.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/frame.h"
#include "ir/ir.h"
#include "zellige/target.h"

namespace zellige::runtime {

// An optimised program's machine code, loaded and ready. Safe to use from many threads.
class Executable {
 public:
  virtual ~Executable() = default;

  // Runs the program's grid number `grid` over `count` indices, at least 1. On a GPU it only enqueues the work.
  virtual void run_grid(int grid, int32_t count, const ir::Frame& frame, const Stream& stream) const = 0;
};

// In runtime/cpu.
// The targets that this machine can run, and if it has AVX2, stand-ins for "avx512" and "avx512_bf16" where it lacks
// them.
std::vector<std::string> cpu_targets_to_test();
// The best one, unless ZELLIGE_CPU_TARGET names another.
const Target& default_cpu_target();
std::unique_ptr<Executable> make_cpu_executable(const ir::Program& program, const Target& target);
// Adds the program to the precompiled folder. Any target serves, whether or not this machine can run it.
void precompile_for_cpu(const ir::Program& program, const Target& target);

// In runtime/cuda.
Target cuda_target(Device device);
// The arrays that the program's code would reach through tensor maps.
std::vector<ir::Value> mapped_arrays(const ir::Program& program, const Target& target);
std::unique_ptr<Executable> make_cuda_executable(const ir::Program& program, Device device);
void precompile_for_cuda(const ir::Program& program, const Target& target);

}  // namespace zellige::runtime
