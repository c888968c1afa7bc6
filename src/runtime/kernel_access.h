#pragma once

#include <string>

#include "zellige/kernel.h"

namespace zellige::runtime {

struct KernelAccess {
  // Its program, before any pass.
  static const ir::Program& program_of(const Kernel& kernel);
  static const std::vector<uint64_t>& name_hashes_of(const Kernel& kernel);  // of its parameters
  static const std::string& text_of(const Kernel& kernel);
  // Compiles and loads what a launch on these arguments would, without touching their memory.
  static void load(const Kernel& kernel, Arguments arguments);
};

}  // namespace zellige::runtime
