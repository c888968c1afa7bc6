#include <atomic>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/cpu/threads.h"
#include "runtime/cuda/memory.h"
#include "runtime/memory.h"
#include "runtime/xla/ffi_api.h"
#include "support/check.h"
#include "zellige/cache.h"
#include "zellige/recording.h"
#include "zellige/support.h"
#include "zellige/xla.h"

namespace zellige::xla {
namespace {

constexpr size_t kRecordingsKept = 512;
constexpr size_t kDeviceAlignment = 256;
// In place of a recording, this says that its text is the last operand. One executable then serves all the eager calls
// whose buffers have the same sizes. A GPU's host must wait for that operand, and can load no kernel ahead of the run.
constexpr std::string_view kInLastOperand = "operand";

int64_t bytes_in(const Buffer& buffer) {
  const auto times = [&](int64_t bytes) {
    for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.shape[axis];
    return bytes;
  };
  using enum ElementType;
  const ElementType type = buffer.type;
  if (type == Pred || type == S8 || type == U8 || type == F8E4M3FN || type == F8E5M2) return times(1);
  if (type == S16 || type == U16 || type == F16 || type == BF16) return times(2);
  if (type == S32 || type == U32 || type == F32) return times(4);
  if (type == S64 || type == F64) return times(8);
  fail("a buffer has XLA's element type ", static_cast<int>(type), ", which zellige cannot read");
}

struct Parsed {
  explicit Parsed(Recording recording) : recording(std::move(recording)) {}

  const Recording recording;
  std::atomic<uint64_t> loaded = 0;  // a bit for each GPU
};

// Null if it is in the last operand.
std::shared_ptr<Parsed> recording_of(const CallFrame& frame, int stage) {
  if (frame.stage != stage) fail("a handler for XLA's stage ", stage, " was called in stage ", frame.stage);
  if (frame.attributes.count != 1 || frame.attributes.kinds[0] != kStringAttribute)
    fail("the call must have a recording as its one attribute");
  const auto& attribute = *static_cast<const Text*>(frame.attributes.values[0]);
  const std::string text(attribute.data, attribute.size);
  if (text == kInLastOperand) return nullptr;
  static auto& recordings = *new LruCache<Parsed>(kRecordingsKept);
  return recordings.get(text, [&] { return Recording::parse(text); });
}

void run_recording(const CallFrame& frame, Device device, const Stream& stream) {
  const std::shared_ptr<Parsed> parsed = recording_of(frame, kExecuteStage);
  std::vector<Recording::Buffer> buffers;
  buffers.reserve(frame.operands.count + frame.results.count);
  for (const Buffers* list : {&frame.operands, &frame.results})
    for (const Buffer* buffer : std::span(list->items, list->count))
      buffers.push_back({buffer->data, bytes_in(*buffer)});
  if (parsed != nullptr) return parsed->recording.run(buffers, device, stream);

  if (frame.operands.count == 0) fail("the call must have a recording as its last operand");
  const auto last = buffers.begin() + frame.operands.count - 1;
  std::string_view text(static_cast<const char*>(last->data), last->bytes);
  std::string downloaded;
  if (device.is_cuda()) {
    downloaded.resize(text.size());
    runtime::cuda::download(device, downloaded.data(), last->data, text.size(), stream.handle);
    text = downloaded;
  }
  buffers.erase(last);
  Recording::parse(text).run(buffers, device, stream);
}

// Carries XLA's own error out of the handler, with its code and its message.
struct Refusal : std::exception {
  explicit Refusal(Error* error) : error(error) {}
  Error* error;
};

template <class Request>
void demand(const CallFrame& frame, Error* (*function)(Request*), Request& request) {
  request.context = frame.context;
  if (Error* error = function(&request)) throw Refusal(error);
}

// For what the call can do without.
template <class Request>
bool ask(const CallFrame& frame, Error* (*function)(Request*), Request& request) {
  request.context = frame.context;
  DestroyError refusal{.error = function(&request)};
  if (refusal.error != nullptr) frame.api->destroy_error(&refusal);
  return refusal.error == nullptr;
}

// XLA reuses freed memory only in the order of its stream, so it is given back as soon as the work is enqueued.
class DeviceScratch {
 public:
  explicit DeviceScratch(const CallFrame& frame) : frame_(frame) {}
  DeviceScratch(const DeviceScratch&) = delete;
  DeviceScratch& operator=(const DeviceScratch&) = delete;
  // Blocks are left only if the call has failed, and that first error is the one to report.
  ~DeviceScratch() {
    for (Free& block : blocks_) ask(frame_, frame_.api->free, block);
  }

  void* allocate(size_t bytes) {
    Allocate request{.bytes = bytes + kDeviceAlignment - kMaxAlignment, .alignment = kMaxAlignment};
    demand(frame_, frame_.api->allocate, request);
    blocks_.push_back({.bytes = request.bytes, .data = request.data});
    return reinterpret_cast<void*>(round_up(reinterpret_cast<uintptr_t>(request.data), kDeviceAlignment));
  }

  void give_back() {
    while (!blocks_.empty()) {
      Free block = blocks_.back();
      blocks_.pop_back();
      demand(frame_, frame_.api->free, block);
    }
  }

 private:
  const CallFrame& frame_;
  std::vector<Free> blocks_;
};

void execute_on_cpu(const CallFrame& frame) {
  int64_t threads = 1;
  CountThreads count{.count = &threads};
  if (!ask(frame, frame.api->count_threads, count)) threads = 1;
  const runtime::BorrowedThreads borrowed(static_cast<int>(threads), [&](void (*task)(void*), void* data) {
    Schedule request{.task = task, .data = data};
    return ask(frame, frame.api->schedule, request);
  });
  for (const Buffer* result : std::span(frame.results.items, frame.results.count))
    ask_for_huge_pages(result->data, bytes_in(*result));
  run_recording(frame, Device::cpu(), {});
}

Device gpu_of(const CallFrame& frame) {
  GetDevice device{};
  demand(frame, frame.api->get_device, device);
  return Device::cuda(device.ordinal);
}

// The buffers hold nothing yet, and inside a fusion their addresses are not those of the run, so none is looked at.
void initialize_on_cuda(const CallFrame& frame) {
  const std::shared_ptr<Parsed> parsed = recording_of(frame, kInitializeStage);
  if (parsed == nullptr) return;
  const Device device = gpu_of(frame);
  const uint64_t bit = device.index >= 0 && device.index < 64 ? uint64_t{1} << device.index : 0;
  if ((parsed->loaded & bit) != 0) return;
  parsed->recording.load(device);
  parsed->loaded |= bit;
}

void execute_on_cuda(const CallFrame& frame) {
  GetStream stream{};
  demand(frame, frame.api->get_stream, stream);
  DeviceScratch scratch(frame);
  run_recording(frame, gpu_of(frame), {stream.stream, [&](size_t bytes) { return scratch.allocate(bytes); }});
  scratch.give_back();
}

Error* handle(const CallFrame& frame, void (*execute)(const CallFrame&)) noexcept {
  if (Extension* extension = frame.header.extension; extension != nullptr && extension->type == kMetadataExtension) {
    // Without the trait for CUDA graphs, since a call may compile and allocate.
    Metadata& metadata = *reinterpret_cast<MetadataExtension*>(extension)->metadata;
    metadata.version = {{sizeof(Version)}, kMajorVersion, kMinorVersion};
    metadata.traits = 0;
    metadata.state_type = 0;
    return nullptr;
  }
  const auto error = [&](int code, const char* message) {
    CreateError request{.message = message, .code = code};
    return frame.api->create_error(&request);
  };
  try {
    execute(frame);
    return nullptr;
  } catch (const Refusal& refusal) {
    return refusal.error;
  } catch (const std::bad_alloc&) {
    return error(kResourceExhausted, "zellige ran out of memory on the host");
  } catch (const std::invalid_argument& fault) {
    return error(kInvalidArgument, fault.what());
  } catch (const std::exception& fault) {
    return error(kInternal, fault.what());
  } catch (...) {
    return error(kInternal, "zellige met an unknown exception");
  }
}

}  // namespace

Error* run_on_cpu(CallFrame* frame) noexcept { return handle(*frame, execute_on_cpu); }
Error* load_on_cuda(CallFrame* frame) noexcept { return handle(*frame, initialize_on_cuda); }
Error* run_on_cuda(CallFrame* frame) noexcept { return handle(*frame, execute_on_cuda); }

}  // namespace zellige::xla
