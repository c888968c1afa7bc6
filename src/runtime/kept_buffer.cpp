#include "runtime/cuda/memory.h"
#include "zellige/errors.h"
#include "zellige/memory.h"

namespace zellige {
namespace {

using runtime::cuda::SharedBuffer;

SharedBuffer& memory_of(const KeptBuffer& buffer) { return *static_cast<SharedBuffer*>(buffer.owner().get()); }

}  // namespace

KeptBuffer::KeptBuffer(Device device, size_t bytes, const Stream& stream) {
  if (!device.is_cuda()) throw std::invalid_argument("a KeptBuffer lies on a GPU, not on " + to_string(device));
  buffer_ = std::make_shared<SharedBuffer>(device, bytes, stream.handle);
}

void* KeptBuffer::data() const { return memory_of(*this).data(); }
void KeptBuffer::mark_filled() const { memory_of(*this).mark_filled(); }

Reading::Reading(std::vector<KeptBuffer> buffers, const Stream& stream)
    : buffers_(std::move(buffers)), stream_(stream.handle) {
  for (const KeptBuffer& buffer : buffers_) memory_of(buffer).begin_reading(stream_);
}

Reading::~Reading() {
  try {
    for (const KeptBuffer& buffer : buffers_) memory_of(buffer).end_reading(stream_);
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): a failed device fails the next call too
  }
}

std::optional<uint64_t> capture_id(Device device, const Stream& stream) {
  return device.is_cuda() ? runtime::cuda::capture_id(device, stream.handle) : std::nullopt;
}

}  // namespace zellige
