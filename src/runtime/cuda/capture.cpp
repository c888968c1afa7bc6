#include "runtime/cuda/capture.h"

#include <atomic>
#include <tuple>
#include <utility>

#include "support/check.h"

namespace zellige::runtime::cuda {
namespace {

struct Kept {
  std::shared_ptr<void> object;
  Kept* next = nullptr;
};

std::atomic<Kept*> released = nullptr;

void release(void* address) {
  auto* kept = static_cast<Kept*>(address);
  kept->next = released.load();
  while (!released.compare_exchange_weak(kept->next, kept)) {
  }
}

}  // namespace

std::optional<Capture> Capture::of(const ContextScope& context, void* stream) {
  Capture capture;
  int status = kCaptureNone;
  context->capture_info(stream, &status, &capture.id_, &capture.graph_, nullptr, nullptr);
  if (status == kCaptureNone) return std::nullopt;
  if (status != kCaptureActive)
    fail<DeviceError>("[cuda] An earlier error has spoilt the capture of this stream; end it and capture again");
  return capture;
}

void Capture::keep(const ContextScope& context, std::shared_ptr<void> object) const {
  void* handle = nullptr;
  auto kept = std::make_unique<Kept>(Kept{std::move(object)});
  context->create_user_object(&handle, kept.get(), release, 1, kUserObjectNoDestructorSync);
  std::ignore = kept.release();
  context->retain_user_object(graph_, handle, 1, kUserObjectMove);
}

void drop_released_objects() {
  for (Kept* kept = released.exchange(nullptr); kept;) delete std::exchange(kept, kept->next);
}

}  // namespace zellige::runtime::cuda
