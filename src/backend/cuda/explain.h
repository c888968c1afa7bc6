#pragma once

#include <string>

#include "backend/cuda/low.h"
#include "backend/cuda/placement.h"

namespace zellige::cuda {

// In plain words: how a grid runs, which path each load, dot and store took, and why.
std::string explain(const Facts& facts, const Placement& placement, const low::Kernel& kernel);

}  // namespace zellige::cuda
