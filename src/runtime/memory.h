// What only the runtime needs of arrays' memory. zellige/memory.h has the rest.
#pragma once

#include <memory>

#include "zellige/memory.h"

namespace zellige::runtime {

// Aligned to a cache line; large blocks ask for huge pages.
std::shared_ptr<void> allocate_on_host(size_t bytes);
// For fresh memory from any allocator, since its page faults can cost more than filling it. Ignores a small block.
void ask_for_huge_pages(void* data, size_t bytes);

// For tests. A copy of a host array with the same strides, the same alignment and whatever lies in the gaps.
Array copy_to_gpu(const ArrayView& host, Device device, const Stream& stream);
// Waits for the stream, and copies back, gaps included, if anything has changed.
void copy_back(const ArrayView& from, const ArrayView& host, const Stream& stream);

}  // namespace zellige::runtime
