#include "runtime/cuda/driver.h"

#include <pthread.h>

#include <atomic>
#include <deque>
#include <mutex>

#include "support/check.h"
#include "support/system.h"

namespace zellige::runtime::cuda {
namespace {

constexpr std::string_view kForkAdvice =
    "CUDA cannot be used in a process that was forked after its parent used it; start workers with 'spawn'";

std::atomic<bool> forked_after_use = false;

Library open_driver() {
  const std::string chosen = environment("ZELLIGE_CUDA_DRIVER");
  return Library(chosen.empty() ? "libcuda.so.1" : chosen);
}

const Driver& loaded_driver() {
  static const Driver* const loaded = [] {
    const Library library = open_driver();
    if (!library) {
      fail<DeviceError>("[cuda] NVIDIA's driver cannot be loaded (", library.error(),
                        "). Install a driver for CUDA 12 or newer, or pass arrays that are on the CPU");
    }
    return new Driver{library};
  }();
  return *loaded;
}

struct DeviceState {
  DeviceProperties properties;
  std::mutex mutex;
  void* context = nullptr;  // made at first use, since it costs hundreds of megabytes
};

DeviceProperties query_properties(int index) {
  const Driver& api = driver();
  DeviceProperties properties;
  api.device(&properties.handle, index);
  const auto attribute = [&](int which) {
    int value = 0;
    api.device_attribute(&value, which, properties.handle);
    return value;
  };
  char name[256] = {};
  api.device_name(name, sizeof name - 1, properties.handle);
  properties.name = name;
  const int capability = attribute(kAttributeMajor) * 10 + attribute(kAttributeMinor);
  properties.target = {concat("sm_", capability, capability == 90 ? "a" : ""), attribute(kAttributeSharedBytesOptIn)};
  properties.multiprocessors = attribute(kAttributeMultiprocessors);
  return properties;
}

std::deque<DeviceState>& device_states() {
  const Driver& api = driver();
  static auto* const states = [&] {
    int count = 0;
    api.device_count(&count);
    auto made = std::make_unique<std::deque<DeviceState>>(count);
    for (int i = 0; i < count; ++i) (*made)[i].properties = query_properties(i);
    return made.release();
  }();
  return *states;
}

DeviceState& state_of(Device device) {
  ZL_ASSERT(device.is_cuda());
  std::deque<DeviceState>& states = device_states();
  if (device.index < 0 || device.index >= states.size()) {
    fail<DeviceError>("[cuda] There is no GPU ", device.index, ": the driver sees ", states.size());
  }
  return states[device.index];
}

void* primary_context(Device device) {
  DeviceState& state = state_of(device);
  const std::lock_guard lock(state.mutex);
  if (!state.context) driver().retain_primary_context(&state.context, state.properties.handle);
  return state.context;
}

}  // namespace

void check(int result, const char* call, std::string_view subject) {
  if (result == kSuccess) return;
  const char* name = nullptr;
  const char* meaning = nullptr;
  loaded_driver().error_name.attempt(result, &name);
  loaded_driver().error_string.attempt(result, &meaning);
  fail<DeviceError>("[cuda] ", call, subject.empty() ? "" : " for ", subject, " failed with ",
                    name ? name : concat("error ", result), meaning ? concat(": ", meaning) : "",
                    result == kErrorNotInitialized ? concat(". ", kForkAdvice) : "");
}

const Driver& driver() {
  if (forked_after_use) fail<DeviceError>("[cuda] ", kForkAdvice);
  static const Driver* const initialised = [] {
    loaded_driver().init(0);
    pthread_atfork(nullptr, nullptr, [] { forked_after_use = true; });
    return &loaded_driver();
  }();
  return *initialised;
}

int driver_version() {
  const Library library = open_driver();
  int version = 0;
  return library && library.function<int(int*)>("cuDriverGetVersion")(&version) == kSuccess ? version : 0;
}

int device_count() { return static_cast<int>(device_states().size()); }

const DeviceProperties& properties_of(Device device) { return state_of(device).properties; }

ContextScope::ContextScope(Device device) : driver_(driver()) {
  driver_.push_context(primary_context(device));
  driver_.exchange_capture_mode.attempt(&capture_mode_);
}

ContextScope::~ContextScope() {
  driver_.exchange_capture_mode.attempt(&capture_mode_);
  void* popped = nullptr;
  driver_.pop_context.attempt(&popped);
}

StreamKey key_of(const ContextScope& context, void* stream) {
  const bool is_per_thread = reinterpret_cast<uintptr_t>(stream) == kStreamPerThread;
  StreamKey key{0, is_per_thread ? std::this_thread::get_id() : std::thread::id()};
  context->stream_id(stream, &key.first);
  return key;
}

}  // namespace zellige::runtime::cuda
