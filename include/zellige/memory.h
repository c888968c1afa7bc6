// Memory for an op's host code, on whichever device. Nothing here waits for a GPU, except a copy from one to the host.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <vector>

#include "zellige/array.h"

namespace zellige {

// Dense and uninitialised, for one call. It may be dropped as soon as the kernels that use it have been launched. It
// comes from the stream's allocator, and while JAX traces, from XLA.
Array scratch_array(DType dtype, const std::vector<int64_t>& shape, Device device, const Stream& stream);
// A copy on `device` for one call, with the same strides. On the host it may be kept.
Array scratch_copy(const ArrayView& array, Device device, const Stream& stream);

// The bytes from an array's lowest element to the end of its highest; none for an empty one.
struct ByteSpan {
  char* begin = nullptr;
  size_t bytes = 0;
};
ByteSpan span_of(const ArrayView& array);
// Copies the array's span to `to`, on `device`, and gives the same view of the copy.
ArrayView copy_span(const ArrayView& array, void* to, Device device, const Stream& stream);

// A copy of a host array with the same strides, the same alignment and whatever lies in the gaps, so that a kernel
// takes the same path on it. For checking a GPU's results against the host's.
Array copy_to_gpu(const ArrayView& host, Device device, const Stream& stream);
// Waits for the stream, and copies such an array back, gaps included, if anything has changed.
void copy_back(const ArrayView& from, const ArrayView& host, const Stream& stream);

// For fresh host memory from any allocator, since its page faults can cost more than filling it. Ignores a small block.
void ask_for_huge_pages(void* data, size_t bytes);

// Whether the two may share memory. Views that interleave along any axis but the first count as doing so.
bool may_overlap(const ArrayView& a, const ArrayView& b);
// Whether two of its elements may share memory.
bool may_overlap_itself(const ArrayView& array);

// An element of a host array of integers or bools, and of one of floats. The indices are not checked.
int64_t integer_at(const ArrayView& array, std::initializer_list<int64_t> indices);
double float_at(const ArrayView& array, std::initializer_list<int64_t> indices);
// Gaps between the elements count too. False for an array on any other device.
bool is_all_zeros_on_host(const ArrayView& array);

// Memory on a GPU that outlasts its call. It is filled once, on one stream, and then read by any number of calls on any
// streams and threads, each under a Reading. Copies share it, and it is freed after the last reader's work.
class KeptBuffer {
 public:
  KeptBuffer(Device device, size_t bytes, const Stream& stream);

  void* data() const;
  // Keeps it alive, for an Array that lies in it.
  const std::shared_ptr<void>& owner() const { return buffer_; }
  // Call this after enqueuing the work that fills it, on the constructor's stream.
  void mark_filled() const;

 private:
  std::shared_ptr<void> buffer_;
};

// Lets the work that is enqueued on `stream` during its life read those buffers.
class Reading {
 public:
  Reading(std::vector<KeptBuffer> buffers, const Stream& stream);
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;
  ~Reading();

 private:
  std::vector<KeptBuffer> buffers_;
  void* stream_;
};

// Of the CUDA graph that the stream is being captured into, if any. A KeptBuffer that is made meanwhile is filled by
// that graph's replays, so no other work may read it.
std::optional<uint64_t> capture_id(Device device, const Stream& stream);

}  // namespace zellige
