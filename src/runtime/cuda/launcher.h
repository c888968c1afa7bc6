#pragma once

#include <memory>

#include "backend/cuda/module.h"
#include "runtime/executable.h"

namespace zellige::runtime::cuda {

// Compiles and loads the module that was generated from `program` for this device.
std::unique_ptr<Executable> make_launcher(const ir::Program& program, const zellige::cuda::Module& module,
                                          Device device);

}  // namespace zellige::runtime::cuda
