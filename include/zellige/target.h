// The machine that a kernel is scheduled and compiled for.
#pragma once

#include <string>

#include "zellige/array.h"

namespace zellige {

struct Target {
  // A CPU such as "avx512" or "neon" (docs/cpu.md), or a GPU from "sm_70" on, named as NVRTC names it. This machine
  // need not have it.
  // A GPU's name is checked here, and a CPU's when code is generated for it.
  Target(std::string architecture);
  Target(const char* architecture) : Target(std::string(architecture)) {}

  // What to schedule a call on this device for. While JAX traces, that is the platform which it lowers for, and under
  // `zellige precompile` the machine that was named.
  static Target of(Device device, const Stream& stream = {});

  bool is_gpu() const { return capability != 0; }
  bool has_mma() const { return capability >= 80; }            // and ldmatrix and cp.async
  bool has_wgmma() const { return architecture == "sm_90a"; }  // and TMA
  // Whether a dot of two bfloat16 tiles is faster than one of float32, so that rounding an operand pays.
  bool has_bfloat16_products() const { return has_mma() || architecture.find("_bf16") != std::string::npos; }

  std::string architecture;
  // These are 0 for a CPU.
  int capability = 0;    // 86 for "sm_86"
  int shared_bytes = 0;  // the most that one block may have
  // Of the architecture's largest common GPU, so that a schedule, and with it a call's bits, is the same on all of
  // them.
  int multiprocessors = 0;

 protected:
  // A GPU as its driver describes it, however old.
  Target(std::string architecture, int shared_bytes);
};

// How many threads a launch from this thread may use on the CPU, and so should be scheduled for.
int cpu_threads();

// Whether `zellige precompile` started this process. Each kernel that it launches is then also compiled for the machine
// that was named. An op that skips a kernel because of its data or its sizes should launch it anyway, or pass it to
// Kernel::precompile, since that machine may need it.
bool is_precompiling();

}  // namespace zellige
