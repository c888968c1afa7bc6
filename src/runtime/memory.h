// What only the runtime needs of arrays' memory. zellige/memory.h has the rest.
#pragma once

#include <memory>

#include "zellige/memory.h"

namespace zellige::runtime {

// Aligned to a cache line; large blocks ask for huge pages.
std::shared_ptr<void> allocate_on_host(size_t bytes);

using zellige::copy_back;
using zellige::copy_to_gpu;

}  // namespace zellige::runtime
