// Arrays' memory, on whichever device.
#pragma once

#include <memory>

#include "zellige/array.h"

namespace zellige::runtime {

// Aligned to a cache line; large blocks ask for huge pages.
std::shared_ptr<void> allocate_on_host(size_t bytes);
// For fresh memory from any allocator, since its page faults can cost more than filling it. Ignores a small block.
void ask_for_huge_pages(void* data, size_t bytes);

// Dense and uninitialised, for one call.
Array scratch_array(DType dtype, const std::vector<int64_t>& shape, Device device, const Stream& stream);

// The bytes from an array's lowest element to the end of its highest; none for an empty one.
struct Span {
  char* begin = nullptr;
  size_t bytes = 0;
};
Span span_of(const ArrayView& array);

// Whether the two may share memory. Views that interleave along any axis but the first count as doing so.
bool may_overlap(const ArrayView& a, const ArrayView& b);
// Whether two of its elements may share memory.
bool may_overlap_itself(const ArrayView& array);

// Copies the array's span to `to`, on `device`, and gives the same view of the copy. Only a copy from a GPU to the host
// waits for the stream.
ArrayView copy_span(const ArrayView& array, void* to, Device device, const Stream& stream);

// A copy on `device` for one call; on the host it may be kept.
Array scratch_copy(const ArrayView& array, Device device, const Stream& stream);

// For tests. A copy of a host array with the same strides, the same alignment and whatever lies in the gaps.
Array copy_to_gpu(const ArrayView& host, Device device, const Stream& stream);
// Waits for the stream, and copies back, gaps included, if anything has changed.
void copy_back(const ArrayView& from, const ArrayView& host, const Stream& stream);

}  // namespace zellige::runtime
