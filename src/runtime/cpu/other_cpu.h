// For tests: a CPU that is not this machine's, such as an emulator, on which all generated code then runs.
#pragma once

#include <functional>

#include "runtime/executable.h"

namespace zellige::runtime {

struct OtherCpu {
  std::vector<std::string> targets;  // the best first
  std::function<std::unique_ptr<Executable>(const ir::Program&, const Target&, const std::string& object_file)> load;
};

// Call it before anything asks for a target.
void use_other_cpu(OtherCpu cpu);

// Adds a parameter's value to the arguments of a cpu::GridFunction.
void add_argument(std::vector<int64_t>& arguments, const ir::Frame& frame, ir::Value value, const ir::Type& type);

}  // namespace zellige::runtime
