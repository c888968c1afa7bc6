#pragma once

#include <string>

#include "zellige/kernel.h"

namespace zellige::runtime {

// A kernel's program, before any pass.
struct KernelAccess {
  static const ir::Program& program_of(const Kernel& kernel);
  static const std::string& text_of(const Kernel& kernel);
};

}  // namespace zellige::runtime
