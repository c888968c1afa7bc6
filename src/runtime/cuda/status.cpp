#include "runtime/cuda/status.h"

#include "runtime/cuda/driver.h"
#include "runtime/cuda/nvrtc.h"
#include "support/check.h"

namespace zellige::runtime::cuda {

Status status() {
  Status status;
  int version = 0;
  try {
    version = driver_version();
    if (version) status.driver = concat("CUDA ", version / 1000, ".", version % 1000 / 10);
    for (int i = 0; i < device_count(); ++i) {
      const DeviceProperties& device = properties_of(Device::cuda(i));
      status.devices.push_back(
          concat(device.name, " (", device.target.architecture, ", ", device.multiprocessors, " multiprocessors)"));
    }
  } catch (const DeviceError& error) {
    status.problems.emplace_back(error.what());
  }
  try {
    const auto [major, minor, path] = nvrtc_version();
    status.nvrtc = concat(major, ".", minor, " (", path, ")");
    if (version) require_driver_for_nvrtc();
  } catch (const DeviceError& error) {
    status.problems.emplace_back(error.what());
  }
  return status;
}

}  // namespace zellige::runtime::cuda
