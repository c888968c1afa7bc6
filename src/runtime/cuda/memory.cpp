#include "runtime/cuda/memory.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include "runtime/cuda/capture.h"
#include "runtime/cuda/driver.h"
#include "support/check.h"

namespace zellige::runtime::cuda {
namespace {

// The driver's default pool gives everything back at each synchronisation, which makes the next call slow.
constexpr uint64_t kPoolKeptBytes = 64 << 20;
constexpr size_t kSmallestStagingBytes = 64 << 10;
constexpr size_t kMaxStagingBytes = 256 << 20;

// Pinned host memory. It is never freed, since that would wait for the device.
struct Staging {
  void* data = nullptr;
  size_t bytes = 0;
  void* copied = nullptr;  // an event after its last use
};

// What each device has one of, made at first use.
struct DeviceMemory {
  std::mutex mutex;
  void* pool = nullptr;
  void* freeing_stream = nullptr;       // waits for every reader of a SharedBuffer
  void* side_stream = nullptr;          // does at once what a graph's replays rely on
  std::multimap<void*, void*> unfreed;  // by stream, what was dropped while that was being captured
  std::vector<Staging> staging;
  size_t staging_bytes = 0;
};

// The caller holds a ContextScope, which has checked the device's index.
DeviceMemory& memory_of(Device device) {
  static auto* const devices = new std::deque<DeviceMemory>(device_count());
  return (*devices)[device.index];
}

void* pool_of(const ContextScope& context, Device device) {
  DeviceMemory& memory = memory_of(device);
  const std::lock_guard lock(memory.mutex);
  if (!memory.pool) {
    const PoolProperties properties{.location_id = device.index};
    context->create_pool(&memory.pool, &properties);
    uint64_t kept = kPoolKeptBytes;
    context->set_pool_attribute(memory.pool, kPoolReleaseThreshold, &kept);
  }
  return memory.pool;
}

void* own_stream(const ContextScope& context, Device device, void* DeviceMemory::*which) {
  DeviceMemory& memory = memory_of(device);
  const std::lock_guard lock(memory.mutex);
  if (!(memory.*which)) context->create_stream(&(memory.*which), kStreamNonBlocking);
  return memory.*which;
}

void* allocate_from_pool(const ContextScope& context, Device device, size_t bytes, void* stream) {
  void* data = nullptr;
  const int result = context->allocate.attempt(&data, std::max<size_t>(bytes, 1), pool_of(context, device), stream);
  if (result != kSuccess) check(result, context->allocate.name(), concat(bytes, " bytes on GPU ", device.index));
  return data;
}

// Releasing fails only after a fork, at process exit or once the device has faulted, when there is nothing left to
// free.
template <class Release>
void release_quietly(Device device, const Release& release) noexcept {
  try {
    release(ContextScope(device));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

bool has_happened(const ContextScope& context, void* event) {
  const int result = context->query_event.attempt(event);
  if (result != kErrorNotReady) check(result, context->query_event.name());
  return result == kSuccess;
}

// For a stream that is not being captured.
void free_leftovers(const ContextScope& context, Device device, void* stream) {
  drop_released_objects();
  DeviceMemory& memory = memory_of(device);
  const std::lock_guard lock(memory.mutex);
  while (const auto entry = memory.unfreed.extract(stream)) context->free(entry.mapped(), stream);
}

// A capture can free only what it has allocated.
void free_outside_capture(const ContextScope& context, Device device, void* data, void* stream) {
  if (!Capture::of(context, stream)) return context->free(data, stream);
  DeviceMemory& memory = memory_of(device);
  const std::lock_guard lock(memory.mutex);
  memory.unfreed.emplace(stream, data);
}

// Memory that exists, with the host's `contents` if there are any, before any replay does.
void* allocate_at_once(const ContextScope& context, Device device, size_t bytes, const void* contents = nullptr) {
  drop_released_objects();
  void* side = own_stream(context, device, &DeviceMemory::side_stream);
  void* data = allocate_from_pool(context, device, bytes, side);
  if (contents) context->upload(data, contents, bytes, side);
  context->synchronize_stream(side);
  return data;
}

std::shared_ptr<void> freed_on(void* stream, Device device, void* data) {
  return {data, [device, stream](void* dropped) {
            release_quietly(
                device, [&](const ContextScope& context) { free_outside_capture(context, device, dropped, stream); });
          }};
}

// Null if too much is in flight already.
Staging* idle_staging(const ContextScope& context, DeviceMemory& memory, size_t bytes) {
  if (bytes > kMaxStagingBytes) return nullptr;
  Staging wanted{.bytes = std::bit_ceil(std::max(bytes, kSmallestStagingBytes))};
  for (Staging& staging : memory.staging) {
    if (staging.bytes == wanted.bytes && has_happened(context, staging.copied)) return &staging;
  }
  if (memory.staging_bytes + wanted.bytes > kMaxStagingBytes) return nullptr;
  context->allocate_pinned(&wanted.data, wanted.bytes, 0);
  context->create_event(&wanted.copied, kEventDisableTiming);
  memory.staging_bytes += wanted.bytes;
  return &memory.staging.emplace_back(wanted);
}

}  // namespace

std::optional<uint64_t> capture_id(Device device, void* stream) {
  const auto capture = Capture::of(ContextScope(device), stream);
  return capture ? std::optional(capture->id()) : std::nullopt;
}

std::shared_ptr<void> allocate(Device device, size_t bytes, void* stream) {
  const ContextScope context(device);
  const auto capture = Capture::of(context, stream);
  if (!capture) {
    free_leftovers(context, device, stream);
    return freed_on(stream, device, allocate_from_pool(context, device, bytes, stream));
  }
  // The graph may outlive the caller's pointer, and the stream too.
  const auto buffer = std::make_shared<SharedBuffer>(device, bytes, stream);
  return {buffer->data(), [buffer, stream](void*) {
            try {
              buffer->end_reading(stream);
            } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): as in release_quietly
            }
          }};
}

void* allocate_lasting_zeros(Device device, size_t words) {
  const std::vector<uint32_t> zeros(words);
  return allocate_at_once(ContextScope(device), device, words * sizeof(uint32_t), zeros.data());
}

std::shared_ptr<void> allocate_scratch(Device device, size_t bytes, const Stream& stream) {
  if (!stream.allocate) {
    const ContextScope context(device);
    if (!Capture::of(context, stream.handle)) return allocate(device, bytes, stream.handle);
    // These become nodes of the graph, whose later calls can then reuse the memory.
    return {allocate_from_pool(context, device, bytes, stream.handle), [device, handle = stream.handle](void* data) {
              release_quietly(device, [&](const ContextScope& scope) { scope->free(data, handle); });
            }};
  }
  void* data = stream.allocate(std::max<size_t>(bytes, 1));
  if (!data || reinterpret_cast<uintptr_t>(data) % 256 != 0) {
    fail("[cuda] Stream::allocate must return device memory that is aligned to 256 bytes, but for ", bytes,
         " bytes it returned the address ", reinterpret_cast<uintptr_t>(data));
  }
  return {std::shared_ptr<void>(), data};
}

void upload(Device device, void* to, const void* from, size_t bytes, void* stream) {
  if (bytes == 0) return;
  const ContextScope context(device);
  if (const auto capture = Capture::of(context, stream)) {
    void* frozen = allocate_at_once(context, device, bytes, from);
    capture->keep(context, freed_on(own_stream(context, device, &DeviceMemory::side_stream), device, frozen));
    return context->copy(to, frozen, bytes, stream);
  }
  DeviceMemory& memory = memory_of(device);
  std::unique_lock lock(memory.mutex);
  if (const Staging* staging = idle_staging(context, memory, bytes)) {
    std::memcpy(staging->data, from, bytes);
    context->upload(to, staging->data, bytes, stream);
    context->record_event(staging->copied, stream);
    return;
  }
  lock.unlock();
  // Waiting is better than pinning memory without bound.
  context->upload(to, from, bytes, stream);
  context->synchronize_stream(stream);
}

void copy(Device device, void* to, const void* from, size_t bytes, void* stream) {
  if (bytes > 0) ContextScope(device)->copy(to, from, bytes, stream);
}

void download(Device device, void* to, const void* from, size_t bytes, void* stream) {
  const ContextScope context(device);
  if (Capture::of(context, stream)) {
    fail<DeviceError>(
        "[cuda] This call cannot be captured in a CUDA graph, since the host must read an array on the GPU; "
        "make it outside the capture");
  }
  if (bytes > 0) context->download(to, from, bytes, stream);
  context->synchronize_stream(stream);
}

// The device's freeing stream is made to wait for the filling and for each stream's last reading. It outlives the
// callers' streams, so the memory can be freed on it at any later time.
struct SharedBuffer::State {
  Device device;
  void* first_stream = nullptr;
  void* last_stream = first_stream;  // once it is filled, the freeing stream
  void* data = nullptr;
  void* filled = nullptr;
  std::atomic<bool> known_filled = false;
  std::mutex mutex;  // for the next two
  void* read = nullptr;
  std::optional<StreamKey> reader;  // where `read` was last recorded. Nothing has waited for that yet
  std::optional<uint64_t> capture;  // that it was made in

  ~State() {
    release_quietly(device, [&](const ContextScope& context) {
      if (reader) context->wait_for_event(last_stream, read, 0);
      if (data) context->free(data, last_stream);
      if (filled) context->destroy_event(filled);
      if (read) context->destroy_event(read);
    });
  }
};

SharedBuffer::SharedBuffer(Device device, size_t bytes, void* stream) : state_(new State{device, stream}) {
  const ContextScope context(device);
  context->create_event(&state_->filled, kEventDisableTiming);
  context->create_event(&state_->read, kEventDisableTiming);
  if (const auto capture = Capture::of(context, stream)) {
    state_->capture = capture->id();
    state_->last_stream = own_stream(context, device, &DeviceMemory::freeing_stream);
    state_->data = allocate_at_once(context, device, bytes);
    capture->keep(context, state_);
  } else {
    free_leftovers(context, device, stream);
    state_->data = allocate_from_pool(context, device, bytes, stream);
  }
}

SharedBuffer::~SharedBuffer() = default;

void* SharedBuffer::data() const { return state_->data; }

void SharedBuffer::mark_filled() {
  const ContextScope context(state_->device);
  context->record_event(state_->filled, state_->first_stream);
  if (state_->capture) return;
  void* freeing_stream = own_stream(context, state_->device, &DeviceMemory::freeing_stream);
  context->wait_for_event(freeing_stream, state_->filled, 0);
  state_->last_stream = freeing_stream;
}

void SharedBuffer::begin_reading(void* stream) {
  const ContextScope context(state_->device);
  const auto capture = Capture::of(context, stream);
  if (state_->capture) {
    if (!capture || capture->id() != state_->capture) {
      fail<DeviceError>(
          "[cuda] This plan was made while a CUDA graph was being captured, so only that graph can use it; "
          "plan again");
    }
    return context->wait_for_event(stream, state_->filled, 0);
  }
  if (capture) {
    // A graph cannot depend on work from before its capture.
    if (!state_->known_filled) context->synchronize_event(state_->filled);
    return capture->keep(context, state_);
  }
  drop_released_objects();
  if (state_->known_filled) return;
  if (has_happened(context, state_->filled)) {
    state_->known_filled = true;
  } else {
    context->wait_for_event(stream, state_->filled, 0);
  }
}

void SharedBuffer::end_reading(void* stream) {
  const ContextScope context(state_->device);
  if (Capture::of(context, stream)) return;
  const StreamKey reader = key_of(context, stream);
  const std::lock_guard lock(state_->mutex);
  // A later reading on the same stream stands for the earlier ones.
  if (state_->reader && state_->reader != reader) context->wait_for_event(state_->last_stream, state_->read, 0);
  context->record_event(state_->read, stream);
  state_->reader = reader;
}

}  // namespace zellige::runtime::cuda
