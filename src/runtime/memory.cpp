#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include "ir/evaluate.h"
#include "runtime/cuda/memory.h"
#include "runtime/recorder.h"
#include "support/check.h"

namespace zellige {
namespace {

constexpr size_t kHugePage = 2 << 20;

std::shared_ptr<void> allocate_scratch(size_t bytes, Device device, const Stream& stream) {
  bytes = std::max<size_t>(bytes, 1);
  if (device.is_cpu()) return runtime::allocate_on_host(bytes);
  if (device.is_cuda()) return runtime::cuda::allocate_scratch(device, bytes, stream);
  return {runtime::record_allocation(bytes, stream), [](void*) {}};
}

uintptr_t start_of(ByteSpan span) { return reinterpret_cast<uintptr_t>(span.begin); }
uintptr_t end_of(ByteSpan span) { return start_of(span) + span.bytes; }

bool spans_meet(ByteSpan a, ByteSpan b) {
  return a.bytes != 0 && b.bytes != 0 && start_of(a) < end_of(b) && start_of(b) < end_of(a);
}

ByteSpan span_of_first_slice(ArrayView array) {
  array.shape[0] = 1;
  return span_of(array);
}

ir::Scalar element_at(const ArrayView& array, std::initializer_list<int64_t> indices) {
  int64_t offset = 0;
  for (int axis = 0; const int64_t index : indices) offset += index * array.strides[axis++];
  return ir::read_element(static_cast<const char*>(array.data) + offset * bytes_of(array.dtype), array.dtype);
}

}  // namespace

Array scratch_array(DType dtype, const std::vector<int64_t>& shape, Device device, const Stream& stream) {
  ArrayView view(nullptr, dtype, shape, device);
  std::shared_ptr<void> owner = allocate_scratch(view.size() * bytes_of(dtype), device, stream);
  view.data = owner.get();
  return {view, std::move(owner)};
}

ByteSpan span_of(const ArrayView& array) {
  int64_t low = 0, high = 0;
  for (int axis = 0; axis < array.rank; ++axis) {
    if (array.shape[axis] == 0) return {static_cast<char*>(array.data), 0};
    (array.strides[axis] < 0 ? low : high) += (array.shape[axis] - 1) * array.strides[axis];
  }
  const int width = bytes_of(array.dtype);
  return {static_cast<char*>(array.data) + low * width, static_cast<size_t>((high - low + 1) * width)};
}

bool may_overlap(const ArrayView& a, const ArrayView& b) {
  if (a.device != b.device || !spans_meet(span_of(a), span_of(b))) return false;
  // They may still take turns along the first axis, as the tables of a batch of plans do.
  const int64_t period = a.strides[0] * bytes_of(a.dtype);
  if (a.rank == 0 || b.rank == 0 || period <= 0 || period != b.strides[0] * bytes_of(b.dtype)) return true;
  const ByteSpan first = span_of_first_slice(a), second = span_of_first_slice(b);
  return spans_meet(first, second) ||
         std::max(end_of(first), end_of(second)) - std::min(start_of(first), start_of(second)) > period;
}

bool may_overlap_itself(const ArrayView& array) {
  // Each axis must step over all that the finer axes reach.
  for (int axis = 0; axis < array.rank; ++axis) {
    const int64_t step = std::abs(array.strides[axis]);
    int64_t reach = 0;
    for (int other = 0; other < array.rank; ++other)
      if (other != axis && std::abs(array.strides[other]) <= step)
        reach += (array.shape[other] - 1) * std::abs(array.strides[other]);
    if (array.shape[axis] > 1 && step <= reach) return array.size() > 0;
  }
  return false;
}

ArrayView copy_span(const ArrayView& array, void* to, Device device, const Stream& stream) {
  const ByteSpan span = span_of(array);
  ArrayView copy = array;
  copy.device = device;
  copy.data = static_cast<char*>(to) + (static_cast<char*>(array.data) - span.begin);
  if (span.bytes == 0) return copy;
  if (array.device.kind == Device::Kind::Abstract)
    fail("this needs the values of ", to_string(array), "; do it outside the trace");
  if (device.kind == Device::Kind::Abstract) {
    ZL_ASSERT(array.device.is_cpu());
    runtime::record_upload(to, span.begin, span.bytes, stream);
  } else if (device.is_cuda()) {
    (array.device.is_cuda() ? runtime::cuda::copy : runtime::cuda::upload)(device, to, span.begin, span.bytes,
                                                                           stream.handle);
  } else if (array.device.is_cuda()) {
    runtime::cuda::download(array.device, to, span.begin, span.bytes, stream.handle);
  } else {
    std::memcpy(to, span.begin, span.bytes);
  }
  return copy;
}

Array scratch_copy(const ArrayView& array, Device device, const Stream& stream) {
  const std::shared_ptr<void> owner = allocate_scratch(span_of(array).bytes, device, stream);
  return {copy_span(array, owner.get(), device, stream), owner};
}

int64_t integer_at(const ArrayView& array, std::initializer_list<int64_t> indices) {
  return element_at(array, indices).as_int();
}

double float_at(const ArrayView& array, std::initializer_list<int64_t> indices) {
  return element_at(array, indices).as_float();
}

bool is_all_zeros_on_host(const ArrayView& array) {
  if (!array.device.is_cpu()) return false;
  const ByteSpan span = span_of(array);
  return std::count(span.begin, span.begin + span.bytes, 0) == span.bytes;
}

void ask_for_huge_pages(void* data, size_t bytes) {
  if (bytes < 2 * kHugePage) return;
#ifdef MADV_HUGEPAGE
  const size_t before_first = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(static_cast<char*>(data) + before_first, bytes - before_first, MADV_HUGEPAGE);
#endif
}

std::shared_ptr<void> runtime::allocate_on_host(size_t bytes) {
  const bool huge = bytes >= 2 * kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : 64, std::max<size_t>(bytes, 1)) != 0) throw std::bad_alloc();
  ask_for_huge_pages(data, bytes);
  return {data, std::free};
}

Array copy_to_gpu(const ArrayView& host, Device device, const Stream& stream) {
  const ByteSpan span = span_of(host);
  const size_t skew = reinterpret_cast<uintptr_t>(span.begin) % 16;
  const std::shared_ptr<void> memory = runtime::cuda::allocate(device, skew + span.bytes, stream.handle);
  return {copy_span(host, static_cast<char*>(memory.get()) + skew, device, stream), memory};
}

void copy_back(const ArrayView& from, const ArrayView& host, const Stream& stream) {
  const ByteSpan source = span_of(from), target = span_of(host);
  ZL_ASSERT(source.bytes == target.bytes, to_string(from), " and ", to_string(host), " differ in layout");
  std::vector<char> bytes(source.bytes);
  runtime::cuda::download(from.device, bytes.data(), source.begin, source.bytes, stream.handle);
  // An input may lie in constant memory.
  if (!bytes.empty() && std::memcmp(target.begin, bytes.data(), bytes.size()) != 0) {
    std::memcpy(target.begin, bytes.data(), bytes.size());
  }
}

}  // namespace zellige
