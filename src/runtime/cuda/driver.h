// NVIDIA's driver: libcuda.so.1, or the library that ZELLIGE_CUDA_DRIVER names, loaded at first use.
// Nothing here is ever torn down, so no destructor at process exit can find it gone.
#pragma once

#include <cstdint>
#include <string>
#include <thread>
#include <utility>

#include "backend/cuda/module.h"
#include "runtime/cuda/driver_api.h"
#include "zellige/array.h"

namespace zellige::runtime::cuda {

// Initialised. Throws DeviceError if there is no driver or no GPU, or in a child forked after its first use.
const Driver& driver();

// The newest CUDA that the driver runs, such as 12080 for 12.8, or 0 without a driver. Does not initialise it.
int driver_version();

struct DeviceProperties {
  int handle = 0;
  std::string name;
  zellige::cuda::Target target;
  int multiprocessors = 0;
};

int device_count();
const DeviceProperties& properties_of(Device device);

// Makes the device's primary context, the one that PyTorch and JAX use, current on this thread for a while. It also
// lifts the driver's ban on allocating, freeing and waiting during a capture, so whoever does those must mind graphs.
class ContextScope {
 public:
  explicit ContextScope(Device device);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

  const Driver* operator->() const { return &driver_; }

 private:
  const Driver& driver_;
  int capture_mode_ = kCaptureModeRelaxed;
};

// The driver reuses the handle of a stream that was destroyed, even while its work is pending, but never this. The
// stream must not be in a capture.
using StreamKey = std::pair<uint64_t, std::thread::id>;
StreamKey key_of(const ContextScope& context, void* stream);

}  // namespace zellige::runtime::cuda
