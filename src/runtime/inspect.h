// Generated code as text, for any target, whether or not this machine can run it. Programs are optimised ones.
#pragma once

#include <string>

#include "ir/ir.h"
#include "zellige/target.h"

namespace zellige::runtime {

struct Listing {
  std::string source;       // LLVM IR or CUDA C++
  std::string explanation;  // in plain words
};

Listing list_for_cpu(const ir::Program& program, const Target& target);   // in runtime/cpu
Listing list_for_cuda(const ir::Program& program, const Target& target);  // in runtime/cuda

}  // namespace zellige::runtime
