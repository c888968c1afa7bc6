#include "fake_xla.h"

#include <bit>

#include "runtime/cuda/memory.h"
#include "support/check.h"
#include "zellige/xla.h"

namespace zellige::test {

struct FakeXla::Api {
  struct Status {
    int code;
    std::string message;
  };

  static constexpr int kUnimplemented = 12;
  static constexpr size_t kLargestAlignment = 16;
  static inline thread_local FakeXla* current = nullptr;

  static xla::Error* error(int code, std::string message) {
    ++current->live_errors_;
    return reinterpret_cast<xla::Error*>(new Status{code, std::move(message)});
  }

  static Status take(xla::Error* error) {
    --current->live_errors_;
    return *std::unique_ptr<Status>(reinterpret_cast<Status*>(error));
  }

  template <class Request, xla::Error* (*answer)(FakeXla&, Request&)>
  static xla::Error* serve(Request* request) {
    if (request->header.size < sizeof(Request)) return error(xla::kInvalidArgument, "a request is too short");
    return answer(*reinterpret_cast<FakeXla*>(request->context), *request);
  }

  static xla::Error* get_stream(FakeXla& self, xla::GetStream& request) {
    if (!self.gpu_) return error(kUnimplemented, "XLA has no GPU here");
    request.stream = self.gpu_->stream().handle;
    return nullptr;
  }

  static xla::Error* get_device(FakeXla& self, xla::GetDevice& request) {
    request.ordinal = self.gpu_ ? self.gpu_->device().index : 0;
    return nullptr;
  }

  static xla::Error* allocate(FakeXla& self, xla::Allocate& request) {
    if (!self.gpu_) return error(xla::kInvalidArgument, "XLA has no GPU here");
    if (!std::has_single_bit(request.alignment) || request.alignment > kLargestAlignment)
      return error(xla::kInvalidArgument, concat("XLA cannot align to ", request.alignment));
    if (request.bytes > self.room) return error(xla::kResourceExhausted, "XLA's allocator is full");
    // Aligned as little as was asked, with nothing to spare at its end.
    const std::shared_ptr<void> memory =
        runtime::cuda::allocate(self.gpu_->device(), request.alignment + request.bytes, self.gpu_->stream().handle);
    request.data = static_cast<char*>(memory.get()) + request.alignment;
    self.blocks_[request.data] = {request.bytes, memory};
    ++self.allocations;
    return nullptr;
  }

  static xla::Error* free(FakeXla& self, xla::Free& request) {
    const auto found = self.blocks_.find(request.data);
    if (found == self.blocks_.end() || found->second.bytes != request.bytes)
      return error(xla::kInternal, "XLA did not allocate this block");
    self.blocks_.erase(found);
    return nullptr;
  }

  static xla::Error* schedule(FakeXla& self, xla::Schedule& request) {
    if (self.gpu_ || !self.has_pool) return error(kUnimplemented, "XLA has no thread pool here");
    self.tasks.push_back(request);
    return nullptr;
  }

  static xla::Error* count_threads(FakeXla& self, xla::CountThreads& request) {
    if (self.gpu_ || !self.has_pool) return error(kUnimplemented, "XLA has no thread pool here");
    *request.count = 4;
    return nullptr;
  }

  static xla::Api table() {
    return {.create_error = [](xla::CreateError* request) { return error(request->code, request->message); },
            .destroy_error = [](xla::DestroyError* request) { take(request->error); },
            .get_stream = serve<xla::GetStream, get_stream>,
            .allocate = serve<xla::Allocate, allocate>,
            .free = serve<xla::Free, free>,
            .schedule = serve<xla::Schedule, schedule>,
            .count_threads = serve<xla::CountThreads, count_threads>,
            .get_device = serve<xla::GetDevice, get_device>};
  }
};

std::string FakeXla::initialize(const std::string& recording, const std::vector<Array>& arrays, int operands) {
  return call(xla::kInitializeStage, recording, arrays, operands);
}

std::string FakeXla::execute(const std::string& recording, const std::vector<Array>& arrays, int operands) {
  return call(xla::kExecuteStage, recording, arrays, operands);
}

std::string FakeXla::call(int stage, const std::string& recording, const std::vector<Array>& arrays, int operands) {
  const bool executes = stage == xla::kExecuteStage;
  std::vector<int64_t> sizes(arrays.size());
  std::vector<xla::Buffer> buffers(arrays.size());
  std::vector<xla::Buffer*> items(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    sizes[i] = arrays[i].size() * bytes_of(arrays[i].dtype);
    void* data = executes && sizes[i] > 0 ? arrays[i].data : nullptr;
    buffers[i] = {.type = xla::ElementType::U8, .data = data, .rank = 1, .shape = &sizes[i]};
    items[i] = &buffers[i];
  }
  xla::Text attribute{recording.data(), recording.size()};
  void* const value = &attribute;
  const xla::Api functions = Api::table();
  xla::CallFrame frame{.api = &functions,
                       .context = reinterpret_cast<xla::Context*>(this),
                       .stage = stage,
                       .operands = {.count = operands, .items = items.data()},
                       .results = {.count = std::ssize(arrays) - operands, .items = items.data() + operands},
                       .attributes = {.count = 1, .kinds = &xla::kStringAttribute, .values = &value}};
  Api::current = this;
  xla::Error* error = (!executes ? xla::load_on_cuda : gpu_ ? xla::run_on_cuda : xla::run_on_cpu)(&frame);
  const Api::Status status = error ? Api::take(error) : Api::Status{0, ""};
  code = status.code;
  return status.message;
}

}  // namespace zellige::test
