// The driver's functions, for a Hopper and two Amperes. They refuse what the real ones refuse. A kernel's fault
// surfaces at the next synchronisation, as the error's description.
#include "fake_driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "control.h"
#include "global_memory.h"
#include "host_compiler.h"
#include "launch.h"
#include "runtime/cuda/driver_api.h"
#include "streams.h"
#include "zellige/support.h"

namespace emulator {
namespace {

namespace api = zellige::runtime::cuda;

struct Model {
  const char* name;
  int major, minor;
  int shared_bytes;
};
constexpr std::array<Model, 3> kModels = {{{"Emulated Hopper", 9, 0, 227 * 1024},
                                           {"Emulated Ampere", 8, 0, 163 * 1024},
                                           {"Emulated small Ampere", 8, 6, 99 * 1024}}};
constexpr int kMultiprocessors = 2;  // few, so that persistent blocks loop even on small inputs
constexpr size_t kMaxAllocationBytes = size_t{1} << 31;
constexpr int kDefaultSharedBytes = 48 * 1024;
constexpr size_t kMaxParameterBytes = 4096;

struct Function {
  const Entry* entry;
  std::string description;
  int device;
  int max_shared_bytes = kDefaultSharedBytes;
};

struct Module {
  HostModule built;
  int device;
};

struct DeviceEvent : Event {
  int device;
};

struct State {
  std::mutex mutex;
  bool initialised = false;
  Streams streams;
  std::array<Stream*, 3> default_streams = {&streams.create(0), &streams.create(1), &streams.create(2)};
  std::array<int, 3> device_handles = {0, 1, 2};  // a context or a pool is the address of one of these
  std::deque<Stream*> stream_handles;  // a handle is the address of one; null once destroyed, and then reused
  std::deque<Module> modules;
  std::deque<Function> functions;
  std::map<const uint8_t*, std::vector<uint8_t>, std::greater<>> pinned;
  Counters counters;
  uint64_t seed = 0;
  int version = kDriverVersion;
  std::function<void(int)> load_observer;
};

State& state() {
  static auto* const instance = new State;
  return *instance;
}

thread_local std::array<int, 16> context_stack;
thread_local size_t context_depth = 0;
thread_local std::array<char, 8192> last_error;

int current_device() {
  require(context_depth > 0, "no context is current", kInvalidContext);
  return context_stack[context_depth - 1];
}

const Model& model_of(int device) {
  require(device >= 0 && device < kModels.size(), "no such device");
  return kModels[device];
}

void enqueue(void* handle, Task task) {
  std::vector<void*>& used = counters().streams;
  if (std::ranges::find(used, handle) == used.end()) used.push_back(handle);
  Stream& stream = stream_of(handle);
  if (stream.capture) return stream.capture->tasks.push_back(std::move(task));
  state().streams.enqueue(stream, std::move(task));
}

void wait_on_host(void* handle) {
  require_of_capture(stream_of(handle), !stream_of(handle).capture,
                     "the host waits for a stream that is being captured");
  check_unsafe_call();
  ++counters().host_waits;
  const std::string fault = state().streams.synchronize(stream_of(handle));
  if (!fault.empty()) throw Refusal{kLaunchFailed, fault};
}

const Event& uncaptured(void* handle) {
  const Event& event = *static_cast<Event*>(handle);
  require(event.capture == 0, "the event was recorded in a capture");
  check_unsafe_call();
  return event;
}

bool is_pinned(const void* host) {
  const auto* byte = static_cast<const uint8_t*>(host);
  const auto found = state().pinned.lower_bound(byte);
  return found != state().pinned.end() && byte < found->first + found->second.size();
}

enum class Side : uint8_t { Host, Device };

int copy(void* to, Side to_side, const void* from, Side from_side, size_t bytes, void* stream) {
  return guarded([&] {
    enqueue(stream, [=, device = current_device()] {
      void* target = to_side == Side::Host ? to : find_global(device, to, bytes);
      const void* source = from_side == Side::Host ? from : find_global(device, from, bytes);
      if (!target || !source) return "a copy reaches outside every allocation";
      std::memmove(target, source, bytes);
      return "";
    });
    if ((to_side == Side::Host && !is_pinned(to)) || (from_side == Side::Host && !is_pinned(from)))
      wait_on_host(stream);
  });
}

// A copy of a launch's arguments, which the caller may drop at once.
struct Arguments {
  struct alignas(128) Slot {
    uint8_t bytes[128];
  };
  std::vector<Slot> slots;
  std::vector<void*> addresses;

  Arguments(const Entry& entry, void** given) : slots(entry.parameter_count) {
    size_t total = 0;
    for (int i = 0; i < entry.parameter_count; ++i) {
      const size_t bytes = entry.parameter_bytes[i], alignment = std::min<size_t>(bytes, 64);
      require(bytes <= sizeof(Slot), "a parameter is too large for the emulator");
      addresses.push_back(std::memcpy(slots[i].bytes, given[i], bytes));
      total = zellige::round_up(total, alignment) + bytes;
    }
    require(total <= kMaxParameterBytes, "the parameters take more than 4096 bytes");
  }
};

}  // namespace

int guarded(const std::function<void()>& body) {
  const std::lock_guard lock(state().mutex);
  try {
    require(state().initialised, "cuInit has not been called", api::kErrorNotInitialized);
    body();
    return api::kSuccess;
  } catch (const Refusal& refusal) {
    std::snprintf(last_error.data(), last_error.size(), "%s", refusal.why.c_str());
    return refusal.code;
  }
}

bool has_tma() { return model_of(current_device()).major >= 9; }

Streams& streams() { return state().streams; }

Stream& stream_of(void* handle) {
  const auto number = reinterpret_cast<uintptr_t>(handle);
  if (number < api::kStreamPerThread) return *state().default_streams[current_device()];
  if (number == api::kStreamPerThread) {
    thread_local std::array<Stream*, kModels.size()> own_streams;
    Stream*& own = own_streams[current_device()];
    if (!own) own = &state().streams.create(current_device());
    return *own;
  }
  Stream* stream = *static_cast<Stream**>(handle);
  require(stream != nullptr, "the stream was destroyed", kInvalidHandle);
  require(stream->device == current_device(), "the stream belongs to another device");
  return *stream;
}

Counters& counters() { return state().counters; }
void set_seed(uint64_t seed) { state().seed = seed; }
void set_driver_version(int version) { state().version = version; }
void observe_loads(const std::function<void(int)>& observer) {
  guarded([&] { state().load_observer = observer; });
}
void drain() {
  guarded([] { state().streams.drain(); });
}
size_t allocated_bytes() { return live_global_bytes(); }

const char* library_path() {
  Dl_info info;
  dladdr(kModels.data(), &info);
  return info.dli_fname;
}

#pragma GCC visibility push(default)
extern "C" {

int cuInit(unsigned flags) {
  const std::lock_guard lock(state().mutex);
  state().initialised = true;
  return flags == 0 ? api::kSuccess : kInvalidValue;
}

int cuDriverGetVersion(int* version) {
  *version = state().version;
  return api::kSuccess;
}

int cuGetErrorName(int code, const char** name) {
  *name = code == kLaunchFailed ? "a fault in the emulator" : "a refusal by the emulator";
  return api::kSuccess;
}

int cuGetErrorString(int, const char** text) {
  *text = last_error.data();
  return api::kSuccess;
}

int cuDeviceGetCount(int* count) {
  return guarded([&] { *count = kModels.size(); });
}

int cuDeviceGet(int* device, int index) {
  return guarded([&] { model_of(*device = index); });
}

int cuDeviceGetName(char* name, int room, int device) {
  return guarded([&] { std::snprintf(name, room, "%s", model_of(device).name); });
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return guarded([&] {
    const std::map<int, int> values = {{api::kAttributeMultiprocessors, kMultiprocessors},
                                       {api::kAttributeMajor, model_of(device).major},
                                       {api::kAttributeMinor, model_of(device).minor},
                                       {api::kAttributeSharedBytesOptIn, model_of(device).shared_bytes}};
    require(values.contains(attribute), "unknown attribute");
    *value = values.at(attribute);
  });
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  return guarded([&] { model_of(device), *context = &state().device_handles[device]; });
}

int cuCtxPushCurrent_v2(void* context) {
  return guarded([&] {
    require(context && context_depth < context_stack.size(), "contexts are pushed and not popped", kInvalidContext);
    context_stack[context_depth++] = *static_cast<int*>(context);
  });
}

int cuCtxPopCurrent_v2(void** context) {
  return guarded([&] { *context = &state().device_handles[current_device()], --context_depth; });
}

int cuModuleLoadData(void** module, const void* image) {
  std::function<void(int)> observer;
  guarded([&] { observer = state().load_observer; });
  if (observer && context_depth > 0) observer(context_stack[context_depth - 1]);
  return guarded([&] {
    const std::string text = static_cast<const char*>(image);
    const Model& model = model_of(current_device());
    int capability = 0, cuda_major = 0;
    std::sscanf(text.c_str(), "sm_%d", &capability);
    std::sscanf(text.c_str(), "%*s %d", &cuda_major);
    require(capability / 10 == model.major && capability % 10 <= model.minor, "the code is for another architecture",
            kInvalidImage);
    require(cuda_major <= state().version / 1000, "the code is from a newer CUDA than the driver", kInvalidImage);
    HostModule built = compile_for_host(text.substr(text.find('\n') + 1), text.starts_with("sm_90a"));
    require(built.library != nullptr, built.error.c_str(), kInvalidImage);
    ++counters().loads;
    *module = &state().modules.emplace_back(Module{std::move(built), current_device()});
  });
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  return guarded([&] {
    const auto& [built, device] = *static_cast<Module*>(module);
    require(device == current_device(), "the module belongs to another device", kInvalidHandle);
    const auto* entry = static_cast<const Entry*>(dlsym(built.library, (std::string(name) + "_entry").c_str()));
    require(entry != nullptr, "the module has no such kernel");
    ++counters().loads;
    *function = &state().functions.emplace_back(Function{entry, name + (" in " + built.source_path), device});
  });
}

int cuFuncSetAttribute(void* function, int attribute, int value) {
  return guarded([&] {
    require(static_cast<Function*>(function)->device == current_device(), "the kernel belongs to another device");
    require(attribute == api::kFunctionMaxDynamicSharedBytes, "unknown attribute");
    require(value >= 0 && value <= model_of(current_device()).shared_bytes, "the device has less shared memory");
    static_cast<Function*>(function)->max_shared_bytes = value;
  });
}

int cuLaunchKernel(void* handle, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void* stream, void** given, void**) {
  return guarded([&] {
    const Function& function = *static_cast<Function*>(handle);
    require(function.device == current_device(), "the kernel belongs to another device");
    require(blocks_y * blocks_z * threads_y * threads_z == 1 && threads % 32 == 0, "this shape is not emulated");
    require(blocks >= 1 && blocks <= INT32_MAX, "the number of blocks is out of range");
    require(threads >= 1 && threads <= std::min(1024, function.entry->max_threads), "too many threads");
    require(shared_bytes <= function.max_shared_bytes, "more shared memory than the kernel was allowed");
    const auto arguments = std::make_shared<Arguments>(*function.entry, given);
    const Launch launch{
        function.entry, function.device, blocks, threads, shared_bytes, state().seed++, arguments->addresses.data()};
    ++counters().launches;
    enqueue(stream, [launch, arguments, &function] {
      const std::string fault = run(launch);
      return fault.empty() ? fault : function.description + ", " + fault;
    });
  });
}

int cuMemPoolCreate(void** pool, const api::PoolProperties* properties) {
  return guarded([&] {
    const api::PoolProperties usual{.location_id = properties->location_id};
    require(std::memcmp(properties, &usual, sizeof usual) == 0, "this kind of pool is not emulated");
    model_of(usual.location_id);
    check_unsafe_call();
    *pool = &state().device_handles[usual.location_id];
  });
}

int cuMemPoolSetAttribute(void*, int attribute, void*) {
  return guarded([&] { require(attribute == api::kPoolReleaseThreshold, "unknown attribute"); });
}

int cuMemAllocFromPoolAsync(void** data, size_t bytes, void* pool, void* stream) {
  return guarded([&] {
    require(bytes > 0 && *static_cast<int*>(pool) == stream_of(stream).device, "no bytes, or another device's pool");
    require(bytes <= kMaxAllocationBytes, "out of memory", api::kErrorOutOfMemory);
    Graph* graph = stream_of(stream).capture.get();
    if (!graph) check_unsafe_call();
    *data = allocate_global(current_device(), bytes);
    if (graph) return add_allocation(*graph, current_device(), *data, bytes);
    state().streams.enqueue_eagerly(stream_of(stream), [address = *data] { return map_global(address), ""; });
  });
}

int cuMemFreeAsync(void* data, void* stream) {
  return guarded([&] {
    if (Stream& freeing = stream_of(stream); freeing.capture) {
      return require_of_capture(freeing, std::erase(freeing.capture->allocations, data) == 1,
                                "a capture frees memory that it did not allocate");
    }
    check_unsafe_call();
    state().streams.enqueue_eagerly(stream_of(stream),
                                    [=] { return free_global(data) ? "" : "a bad address is freed"; });
  });
}

int cuMemHostAlloc(void** data, size_t bytes, unsigned) {
  return guarded([&] {
    current_device();
    check_unsafe_call();
    std::vector<uint8_t> memory(bytes);
    uint8_t* start = memory.data();
    state().pinned[start] = std::move(memory);
    *data = start;
    ++counters().pinned_allocations;
  });
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
  return copy(to, Side::Device, from, Side::Host, bytes, stream);
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
  return copy(to, Side::Device, from, Side::Device, bytes, stream);
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
  return copy(to, Side::Host, from, Side::Device, bytes, stream);
}

int cuStreamCreate(void** stream, unsigned flags) {
  return guarded([&] {
    require(flags == api::kStreamNonBlocking, "blocking streams are not emulated");
    std::deque<Stream*>& handles = state().stream_handles;
    const auto vacant = std::ranges::find(handles, nullptr);
    Stream*& handle = vacant != handles.end() ? *vacant : handles.emplace_back();
    handle = &state().streams.create(current_device());
    *stream = static_cast<void*>(&handle);
  });
}

// Its pending work still runs.
int cuStreamDestroy_v2(void* stream) {
  return guarded([&] {
    require(reinterpret_cast<uintptr_t>(stream) > api::kStreamPerThread && !stream_of(stream).capture,
            "a default stream, or one that is being captured", kInvalidHandle);
    *static_cast<Stream**>(stream) = nullptr;
  });
}

int cuStreamGetId(void* stream, uint64_t* id) {
  return guarded([&] {
    require_of_capture(stream_of(stream), !stream_of(stream).capture, "a stream is asked for its id during a capture");
    *id = reinterpret_cast<uintptr_t>(&stream_of(stream));
  });
}

int cuStreamSynchronize(void* stream) {
  return guarded([&] { wait_on_host(stream); });
}

int cuStreamWaitEvent(void* stream, void* handle, unsigned flags) {
  return guarded([&] {
    require(flags == 0, "this mode is not emulated");
    Stream& waiting = stream_of(stream);
    const Event& event = *static_cast<Event*>(handle);
    require_of_capture(waiting, event.capture == (waiting.capture ? waiting.capture->id : 0),
                       "a wait crosses the bounds of a capture");
    if (!waiting.capture) state().streams.wait(waiting, event);
  });
}

int cuEventCreate(void** event, unsigned) {
  return guarded([&] { *event = new DeviceEvent{{}, current_device()}; });
}

int cuEventRecord(void* event, void* stream) {
  return guarded([&] {
    Stream& at = stream_of(stream);
    require(static_cast<DeviceEvent*>(event)->device == at.device, "the event belongs to another device",
            kInvalidHandle);
    *static_cast<Event*>(event) = at.capture ? Event{.capture = at.capture->id} : at.end();
  });
}

int cuEventQuery(void* event) {
  return guarded([&] { require(uncaptured(event).has_happened(), "not ready", api::kErrorNotReady); });
}

int cuEventSynchronize(void* event) {
  return guarded([&] {
    ++counters().host_waits;
    state().streams.run_until(uncaptured(event));
  });
}

int cuEventDestroy_v2(void* event) {
  return guarded([&] { delete static_cast<DeviceEvent*>(event); });
}
}
#pragma GCC visibility pop

}  // namespace emulator
