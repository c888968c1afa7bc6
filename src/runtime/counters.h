#pragma once

#include <cstdint>

#include "zellige/stats.h"

namespace zellige::runtime {

// Adds one, as in count(&Stats::compiles).
void count(int64_t Stats::*counter);

}  // namespace zellige::runtime
